#define _GNU_SOURCE
#include "pair.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define HUGE_PAGE ((size_t)2 << 20)
/* MADV_COLLAPSE, which older headers lack. */
#define COLLAPSE 25

static void link_send(const void *bytes, uint32_t length)
{
    if (send(0, &length, sizeof length, 0) != sizeof length || send(0, bytes, length, 0) != length) {
        fail("cannot write to the other process: %m");
    }
}

static void *link_receive(void)
{
    uint32_t length;
    void *bytes = NULL;
    if (recv(0, &length, sizeof length, MSG_WAITALL) != sizeof length || !(bytes = malloc(length)) ||
        recv(0, bytes, length, MSG_WAITALL) != length) {
        fail("cannot read from the other process");
    }
    return bytes;
}

static void on_failure(void *argument, ucp_ep_h, ucs_status_t status)
{
    if (!((struct pair *)argument)->is_closing) {
        check_status(status, "the endpoint failed");
    }
}

static ucs_status_t on_signal(void *pair, const void *, size_t, void *, size_t,
                              const ucp_am_recv_param_t *)
{
    ((struct pair *)pair)->signals++;
    return UCS_OK;
}

void pair_open(struct pair *pair, uint64_t features)
{
    features |= UCP_FEATURE_AM | (option_is("wait", "sleep") ? UCP_FEATURE_WAKEUP : 0);
    *pair = (struct pair){.peer = peer_open(features), .is_owner = option_is("role", "owner")};
    pair_on_message(pair, SIGNAL_ID, on_signal, pair);

    ucp_worker_attr_t worker = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    CHECK(ucp_worker_query(pair->peer.worker, &worker));
    link_send(worker.address, worker.address_length);
    ucp_worker_release_address(pair->peer.worker, worker.address);

    void *address = link_receive();
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    if (!option_is("errors", "none")) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = (ucp_err_handler_t){.cb = on_failure, .arg = pair};
    }
    CHECK(ucp_ep_create(pair->peer.worker, &params, &pair->endpoint));
    free(address);
    pair_signal(pair);
    pair_await(pair);
}

/* Keeps making progress until the other process needs none either. */
void pair_close(struct pair *pair)
{
    pair->is_closing = 1;
    link_send("bye", 3);
    while (poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 0) == 0) {
        ucp_worker_progress(pair->peer.worker);
    }
    free(link_receive());
}

void pair_on_message(struct pair *pair, unsigned id, ucp_am_recv_callback_t handler, void *argument)
{
    ucp_am_handler_param_t params = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .cb = handler,
        .arg = argument,
    };
    CHECK(ucp_worker_set_am_recv_handler(pair->peer.worker, &params));
}

void pair_signal(struct pair *pair)
{
    ucp_request_param_t param = {0};
    FINISH(&pair->peer, ucp_am_send_nbx(pair->endpoint, SIGNAL_ID, NULL, 0, NULL, 0, &param));
}

void pair_await(struct pair *pair)
{
    while (pair->signals == 0) {
        peer_progress(&pair->peer);
    }
    pair->signals--;
}

void pair_completed(void *request, ucs_status_t status, void *pair)
{
    check_status(status, "a request failed");
    ((struct pair *)pair)->in_flight--;
    ucp_request_free(request);
}

ucp_request_param_t pair_param(struct pair *pair, const struct region *region)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND,
        .cb.send = pair_completed,
        .user_data = pair,
        .memh = region->handle,
    };
}

void pair_track(struct pair *pair, ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_PTR(request)) {
        pair->in_flight++;
    } else if (request != NULL) {
        check_status(UCS_PTR_STATUS(request), "cannot post");
    }
}

void pair_drain_to(struct pair *pair, size_t in_flight)
{
    while (pair->in_flight > in_flight) {
        peer_progress(&pair->peer);
    }
}

static char *huge_pages(size_t length, int shared)
{
    int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
    int file = shared ? memfd_create("c-peer", 0) : -1;
    char *room = mmap(NULL, length + HUGE_PAGE, PROT_NONE, anonymous, -1, 0);
    char *start = room + (-(uintptr_t)room & (HUGE_PAGE - 1));
    if (room == MAP_FAILED || (shared && ftruncate(file, length) != 0) ||
        mmap(start, length, PROT_READ | PROT_WRITE, MAP_FIXED | (shared ? MAP_SHARED : anonymous),
             file, 0) == MAP_FAILED) {
        fail("cannot map %zu bytes: %m", length);
    }
    madvise(start, length, MADV_HUGEPAGE);
    for (size_t offset = 0; offset < length; offset += HUGE_PAGE) {
        start[offset] = 0;
    }
    madvise(start, length, COLLAPSE);
    return start;
}

struct region pair_allocate(struct pair *pair, size_t length, int exposed)
{
    void *start = option_is("memory", "ucx") ? NULL : huge_pages(length, exposed);
    ucp_mem_h handle = peer_map(&pair->peer, &start, length);
    memset(start, 0, length);
    return (struct region){start, handle};
}

struct remote pair_share(struct pair *pair, const struct region *region)
{
    struct remote remote = {0};
    void *key;
    if (pair->is_owner) {
        size_t length;
        CHECK(ucp_rkey_pack(pair->peer.context, region->handle, &key, &length));
        link_send(key, length);
        link_send(&region->start, sizeof region->start);
        ucp_rkey_buffer_release(key);
        pair_await(pair);
        return remote;
    }
    /* The owner may still be waiting for the connection. */
    while (poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 0) == 0) {
        ucp_worker_progress(pair->peer.worker);
    }
    key = link_receive();
    uint64_t *start = link_receive();
    remote.start = *start;
    CHECK(ucp_ep_rkey_unpack(pair->endpoint, key, &remote.key));
    free(key);
    free(start);
    pair_signal(pair);
    return remote;
}

static uint64_t pattern_word(size_t index)
{
    return (index + 1) * 0x9e3779b97f4a7c15;
}

void pattern_fill(char *bytes, size_t offset, size_t length)
{
    for (size_t i = 0; i < length / 8; i++) {
        ((uint64_t *)bytes)[i] = pattern_word(offset / 8 + i);
    }
}

void pattern_check(const char *bytes, size_t offset, size_t length)
{
    for (size_t i = 0; i < length / 8; i++) {
        if (((const uint64_t *)bytes)[i] != pattern_word(offset / 8 + i)) {
            fail("byte %zu of the data is wrong", offset + i * 8);
        }
    }
}

double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}
