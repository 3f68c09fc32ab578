/* Moves `count` buffers of `size` bytes by op=put|get|tag|am, `window` at a time, from one source
 * buffer into `slots` slots in turn. Prints the millions of operations a second for each of
 * `samples` such runs. A run ends when the data has arrived. */
#include "pair.h"

#include <stdio.h>
#include <string.h>

enum operation { PUT, GET, TAG, AM };

#define DATA_TAG 1

struct stream {
    struct pair pair;
    enum operation operation;
    size_t size, count, window, slots;
    /* The source buffer on one side, and the slots on the other. */
    struct region region;
    struct remote remote;
    size_t arrived;
};

static enum operation chosen_operation(void)
{
    const char *names[] = {[PUT] = "put", [GET] = "get", [TAG] = "tag", [AM] = "am"};
    for (enum operation each = PUT; each <= AM; each++) {
        if (option_is("op", names[each])) {
            return each;
        }
    }
    fail("op is one of put, get, tag and am");
}

static size_t slot(const struct stream *stream, size_t index)
{
    return (index & (stream->slots - 1)) * stream->size;
}

static void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *, void *pair)
{
    pair_completed(request, status, pair);
}

static void on_fetched(void *request, ucs_status_t status, size_t, void *pair)
{
    pair_completed(request, status, pair);
}

static ucs_status_t on_data(void *argument, const void *, size_t, void *data, size_t length,
                            const ucp_am_recv_param_t *arrival)
{
    struct stream *stream = argument;
    char *target = stream->region.start + slot(stream, stream->arrived++);
    if (length != stream->size) {
        fail("a message of %zu bytes arrived", length);
    }
    if (!(arrival->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        memcpy(target, data, length);
        return UCS_OK;
    }
    ucp_request_param_t param = pair_param(&stream->pair, &stream->region);
    param.cb.recv_am = on_fetched;
    pair_track(&stream->pair,
               ucp_am_recv_data_nbx(stream->pair.peer.worker, data, target, length, &param));
    return UCS_INPROGRESS;
}

static ucs_status_ptr_t post(struct stream *stream, size_t index, const ucp_request_param_t *param)
{
    ucp_ep_h endpoint = stream->pair.endpoint;
    char *local = stream->region.start;
    struct remote remote = stream->remote;
    size_t size = stream->size, offset = slot(stream, index);
    switch (stream->operation) {
    case PUT:
        return ucp_put_nbx(endpoint, local, size, remote.start + offset, remote.key, param);
    case GET:
        return ucp_get_nbx(endpoint, local + offset, size, remote.start, remote.key, param);
    case TAG:
        return ucp_tag_send_nbx(endpoint, local, size, DATA_TAG, param);
    default:
        return ucp_am_send_nbx(endpoint, DATA_ID, NULL, 0, local, size, param);
    }
}

static void initiate(struct stream *stream)
{
    struct pair *pair = &stream->pair;
    ucp_request_param_t param = pair_param(pair, &stream->region), plain = {0};
    for (size_t i = 0; i < stream->count; i++) {
        pair_drain_to(pair, stream->window - 1);
        pair_track(pair, post(stream, i, &param));
    }
    pair_drain_to(pair, 0);
    if (stream->operation == PUT) {
        FINISH(&pair->peer, ucp_ep_flush_nbx(pair->endpoint, &plain));
    } else if (stream->operation != GET) {
        pair_await(pair);
    }
}

static void receive(struct stream *stream)
{
    struct pair *pair = &stream->pair;
    ucp_request_param_t param = pair_param(pair, &stream->region);
    param.cb.recv = on_tag;
    for (size_t i = 0; stream->operation == TAG && i < stream->count; i++) {
        char *target = stream->region.start + slot(stream, i);
        pair_drain_to(pair, stream->window - 1);
        pair_track(pair, ucp_tag_recv_nbx(pair->peer.worker, target, stream->size, DATA_TAG,
                                          UINT64_MAX, &param));
    }
    while (stream->operation == AM && stream->arrived < stream->count) {
        peer_progress(&pair->peer);
    }
    stream->arrived = 0;
    pair_drain_to(pair, 0);
    pair_signal(pair);
}

static void check_and_clear(struct stream *stream)
{
    for (size_t i = 0; i < stream->slots; i++) {
        pattern_check(stream->region.start + slot(stream, i), 0, stream->size);
    }
    memset(stream->region.start, 0, stream->slots * stream->size);
}

void stream_mode(void)
{
    struct stream stream = {
        .operation = chosen_operation(),
        .size = option_number("size", NULL),
        .count = option_number("count", NULL),
        .window = option_number("window", NULL),
        .slots = option_number("slots", NULL),
    };
    struct pair *pair = &stream.pair;
    int is_remote_access = stream.operation == PUT || stream.operation == GET;
    if (__builtin_popcountl(stream.slots) != 1) {
        fail("slots is a power of two");
    }
    pair_open(pair, is_remote_access ? UCP_FEATURE_RMA : stream.operation == TAG ? UCP_FEATURE_TAG : 0);
    pair_on_message(pair, DATA_ID, on_data, &stream);
    int is_source = pair->is_owner == (stream.operation == GET);
    stream.region =
        pair_allocate(pair, stream.slots * stream.size, pair->is_owner && is_remote_access);
    if (is_source) {
        pattern_fill(stream.region.start, 0, stream.size);
    }
    if (is_remote_access) {
        stream.remote = pair_share(pair, &stream.region);
    }

    for (size_t left = option_number("samples", NULL); left > 0; left--) {
        if (pair->is_owner) {
            pair_signal(pair);
            if (!is_remote_access) {
                receive(&stream);
            }
            pair_await(pair);
        } else {
            pair_await(pair);
            double start = seconds();
            initiate(&stream);
            printf("%.9f\n", stream.count / (seconds() - start) / 1e6);
            pair_signal(pair);
        }
        if (!is_source) {
            check_and_clear(&stream);
        }
    }
    pair_close(pair);
}
