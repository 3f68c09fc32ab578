/* One side of a conversation that uses every kind of UCP traffic: interop [host=ADDRESS] [port=PORT] */
#include "peer.h"

#include <stdlib.h>
#include <string.h>

enum { TAG_ECHO = 1, TAG_REGION, TAG_WORKER, TAG_STEP, MESSAGE_ID = 7 };
enum { ROUNDS = 3, STREAM_BYTES = 3 << 20, BLOCK = 256 << 10, BLOCKS = 3 };

static struct peer self;
static ucp_ep_h endpoint;
static const ucp_request_param_t PLAIN;

static struct {
    int arrived;
    char header[64];
    size_t header_length, length;
    void *data, *rendezvous;
} message;

static ucs_status_t on_message(void *unused, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    (void)unused;
    if (header_length > sizeof message.header || param->reply_ep != endpoint) {
        fail("a message has a long header, or cannot be replied to");
    }
    memcpy(message.header, header, header_length);
    message.header_length = header_length;
    message.length = length;
    message.data = malloc(length + 1);
    message.arrived = 1;
    message.rendezvous = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV ? data : NULL;
    if (message.rendezvous) {
        return UCS_INPROGRESS;
    }
    memcpy(message.data, data, length);
    return UCS_OK;
}

static void tag_send(ucp_tag_t tag, const void *data, size_t length)
{
    FINISH(&self, ucp_tag_send_nbx(endpoint, data, length, tag, &PLAIN));
}

/* The caller frees the result. */
static void *tag_receive(ucp_tag_t tag, size_t *length)
{
    ucp_tag_recv_info_t info;
    ucp_tag_message_h found;
    while (!(found = ucp_tag_probe_nb(self.worker, tag, UINT64_MAX, 1, &info))) {
        peer_progress(&self);
    }
    void *data = malloc(info.length + 1);
    FINISH(&self, ucp_tag_msg_recv_nbx(self.worker, data, info.length, found, &PLAIN));
    if (length) {
        *length = info.length;
    }
    return data;
}

static void echo_tags(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        size_t length;
        void *data = tag_receive(TAG_ECHO, &length);
        tag_send(TAG_ECHO, data, length);
        FINISH(&self, ucp_tag_send_sync_nbx(endpoint, data, length, TAG_ECHO, &PLAIN));
        free(data);
    }
}

static void echo_stream(void)
{
    ucp_request_param_t all = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_STREAM_RECV_FLAG_WAITALL,
    };
    size_t length;
    void *data = malloc(STREAM_BYTES);
    FINISH(&self, ucp_stream_recv_nbx(endpoint, data, STREAM_BYTES, &length, &all));
    FINISH(&self, ucp_stream_send_nbx(endpoint, data, STREAM_BYTES, &PLAIN));
    free(data);
}

static void echo_messages(void)
{
    ucp_request_param_t reply = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_AM_SEND_FLAG_REPLY,
    };
    for (int round = 0; round < ROUNDS; round++) {
        while (!message.arrived) {
            peer_progress(&self);
        }
        /* The next message may arrive before this one's reply has ended. */
        __typeof__(message) taken = message;
        message.arrived = 0;
        if (taken.rendezvous) {
            FINISH(&self, ucp_am_recv_data_nbx(self.worker, taken.rendezvous, taken.data,
                                               taken.length, &PLAIN));
        }
        FINISH(&self, ucp_am_send_nbx(endpoint, MESSAGE_ID, taken.header, taken.header_length,
                                      taken.data, taken.length, &reply));
        free(taken.data);
    }
}

/* Sends the address of a new region, and then its key. */
static void offer_region(void)
{
    void *region = NULL, *key;
    size_t length;
    ucp_mem_h memory = peer_map(&self, &region, BLOCKS * BLOCK);
    uint64_t address = (uintptr_t)region;
    memset(region, 0, BLOCKS * BLOCK);
    CHECK(ucp_rkey_pack(self.context, memory, &key, &length));
    tag_send(TAG_REGION, &address, sizeof address);
    tag_send(TAG_REGION, key, length);
    ucp_rkey_buffer_release(key);
}

static void copy_first_block_to_second(uint64_t address, const void *packed)
{
    ucp_rkey_h key;
    void *block = malloc(BLOCK);
    CHECK(ucp_ep_rkey_unpack(endpoint, packed, &key));
    FINISH(&self, ucp_get_nbx(endpoint, block, BLOCK, address, key, &PLAIN));
    FINISH(&self, ucp_put_nbx(endpoint, block, BLOCK, address + BLOCK, key, &PLAIN));
    FINISH(&self, ucp_ep_flush_nbx(endpoint, &PLAIN));
    ucp_rkey_destroy(key);
    free(block);
}

/* Adds 5 to a 64-bit word and swaps 6 into the 32-bit one after it, and sends what they held.
 * Current releases have atomics only in error mode NONE, so this takes a second endpoint. */
static void change_words(uint64_t address, const void *packed)
{
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    void *worker = tag_receive(TAG_WORKER, NULL);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = worker};
    ucp_ep_h unguarded;
    ucp_rkey_h key;
    CHECK(ucp_ep_create(self.worker, &params, &unguarded));
    CHECK(ucp_ep_rkey_unpack(unguarded, packed, &key));

    uint64_t five = 5, wide;
    uint32_t six = 6, narrow;
    ucp_request_param_t fetch = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(sizeof wide),
        .reply_buffer = &wide,
    };
    FINISH(&self, ucp_atomic_op_nbx(unguarded, UCP_ATOMIC_OP_ADD, &five, 1, address, key, &fetch));
    fetch.datatype = ucp_dt_make_contig(sizeof narrow);
    fetch.reply_buffer = &narrow;
    FINISH(&self,
           ucp_atomic_op_nbx(unguarded, UCP_ATOMIC_OP_SWAP, &six, 1, address + 8, key, &fetch));
    tag_send(TAG_STEP, &wide, sizeof wide);
    tag_send(TAG_STEP, &narrow, sizeof narrow);
    ucp_rkey_destroy(key);
    free(worker);

    CHECK(ucp_worker_query(self.worker, &own));
    tag_send(TAG_WORKER, own.address, own.address_length);
    ucp_worker_release_address(self.worker, own.address);
}

void interop_mode(void)
{
    self = peer_open(UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                     UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_message,
    };
    CHECK(ucp_worker_set_am_recv_handler(self.worker, &handler));
    endpoint = peer_connect(&self);

    echo_tags();
    echo_stream();
    echo_messages();

    offer_region();
    uint64_t *address = tag_receive(TAG_REGION, NULL);
    void *key = tag_receive(TAG_REGION, NULL);
    copy_first_block_to_second(*address, key);
    change_words(*address + 2 * BLOCK, key);

    /* Waiting serves the other side's puts, gets and atomics. */
    free(tag_receive(TAG_STEP, NULL));
    ucp_request_param_t force = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_EP_CLOSE_FLAG_FORCE,
    };
    FINISH(&self, ucp_ep_close_nbx(endpoint, &force));
    free(address);
    free(key);
}
