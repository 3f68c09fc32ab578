/* Two processes of one benchmark, role=owner and role=initiator, joined by a socket on stdin.
 *
 * Arguments: errors=peer|none is the endpoint's error mode, and wait=poll|sleep how to wait.
 * Memory and data are as in benches/src/data.rs. */
#ifndef PAIR_H
#define PAIR_H

#include "peer.h"

enum { DATA_ID, SIGNAL_ID };

struct pair {
    struct peer peer;
    ucp_ep_h endpoint;
    int is_owner;
    int is_closing;
    size_t signals;
    /* Requests that were passed to `pair_track` and have not completed. */
    size_t in_flight;
};

struct region {
    char *start;
    ucp_mem_h handle;
};

struct remote {
    uint64_t start;
    ucp_rkey_h key;
};

void pair_open(struct pair *pair, uint64_t features);
void pair_close(struct pair *pair);
void pair_on_message(struct pair *pair, unsigned id, ucp_am_recv_callback_t handler, void *argument);

/* An empty message, and the wait for one. */
void pair_signal(struct pair *pair);
void pair_await(struct pair *pair);

/* Parameters whose callback counts `in_flight` down, for the requests given to `pair_track`. */
ucp_request_param_t pair_param(struct pair *pair, const struct region *region);
void pair_track(struct pair *pair, ucs_status_ptr_t request);
void pair_completed(void *request, ucs_status_t status, void *pair);
void pair_drain_to(struct pair *pair, size_t in_flight);

/* Registered huge pages: of a shared file if `exposed`, and otherwise private. With the argument
 * memory=ucx, UCX allocates the memory instead, which lets a peer on this host map them. */
struct region pair_allocate(struct pair *pair, size_t length, int exposed);

/* The owner passes its region, and the initiator gets the way to it. */
struct remote pair_share(struct pair *pair, const struct region *region);

/* `offset` is where in the endless pattern the bytes start. Both sizes are multiples of 8. */
void pattern_fill(char *bytes, size_t offset, size_t length);
void pattern_check(const char *bytes, size_t offset, size_t length);

double seconds(void);

#endif
