/* What the modes of the plain-C UCX peer share. Any failure prints its cause and exits 1. */
#ifndef PEER_H
#define PEER_H

#include <stddef.h>
#include <stdint.h>
#include <ucp/api/ucp.h>

/* The modes. Each reads its NAME=VALUE arguments with the functions below. */
void blocks_mode(void);
void ping_mode(void);
void stream_mode(void);
void interop_mode(void);
void echo_mode(void);
void version_mode(void);

/* The value of the argument NAME=VALUE, or `fallback`. With NULL for that, it is required. */
const char *option(const char *name, const char *fallback);
size_t option_number(const char *name, const char *fallback);
int option_is(const char *name, const char *value);

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void check_status(ucs_status_t status, const char *what);
#define CHECK(call) check_status((call), #call)

/* A context with `features`, configured by the environment, and its single-threaded worker. */
struct peer {
    ucp_context_h context;
    ucp_worker_h worker;
    /* The wake-up descriptor with UCP_FEATURE_WAKEUP, and otherwise -1. */
    int wakeup;
};

struct peer peer_open(uint64_t features);

/* Connects to the arguments host= and port=, by default on loopback. With no port it listens, prints
 * its own and accepts one peer. The error mode is PEER unless errors=none. */
ucp_ep_h peer_connect(struct peer *peer);

/* Makes progress once. If there was none and the peer has a wake-up descriptor, sleeps on it. */
void peer_progress(struct peer *peer);

/* Waits for what a ucp_*_nbx call returned, and frees it. */
void peer_finish(struct peer *peer, ucs_status_ptr_t request, const char *what);
#define FINISH(peer, call) peer_finish((peer), (call), #call)

/* Registers memory, or with NULL has UCX allocate it. `*address` is where it is. */
ucp_mem_h peer_map(struct peer *peer, void **address, size_t length);

#endif
