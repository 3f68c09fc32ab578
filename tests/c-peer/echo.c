/* Sends each active message back, until its connection ends:
 * echo [host=ADDRESS] [port=PORT] [errors=none] [id=ID] [reply=no] [rendezvous=no]
 *
 * It follows a message that has no data with a tagged one, which shows that the echoes have arrived.
 */
#include "peer.h"

#include <stdlib.h>
#include <string.h>

struct message {
    struct message *next;
    void *rendezvous;
    size_t header_length, length;
    /* The header, and then the data. */
    char bytes[];
};

static struct message *first, **last = &first;

static ucs_status_t on_message(void *unused, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    (void)unused;
    int is_rendezvous = !!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    if (is_rendezvous && option_is("rendezvous", "no")) {
        return UCS_ERR_UNSUPPORTED;
    }
    struct message *message = malloc(sizeof *message + header_length + length);
    *message = (struct message){NULL, is_rendezvous ? data : NULL, header_length, length};
    memcpy(message->bytes, header, header_length);
    memcpy(message->bytes + header_length, data, is_rendezvous ? 0 : length);
    *last = message;
    last = &message->next;
    return is_rendezvous ? UCS_INPROGRESS : UCS_OK;
}

void echo_mode(void)
{
    struct peer self = peer_open(UCP_FEATURE_AM | UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP);
    unsigned id = option_number("id", "0");
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
        .id = id,
        .cb = on_message,
    };
    ucp_request_param_t plain = {0}, send = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = option_is("reply", "no") ? 0 : UCP_AM_SEND_FLAG_REPLY,
    };
    CHECK(ucp_worker_set_am_recv_handler(self.worker, &handler));
    ucp_ep_h endpoint = peer_connect(&self);
    for (;;) {
        while (!first) {
            peer_progress(&self);
        }
        struct message *message = first;
        char *data = message->bytes + message->header_length;
        if (!(first = message->next)) {
            last = &first;
        }
        if (message->rendezvous) {
            FINISH(&self, ucp_am_recv_data_nbx(self.worker, message->rendezvous, data,
                                               message->length, &plain));
        }
        FINISH(&self, ucp_am_send_nbx(endpoint, id, message->bytes, message->header_length, data,
                                      message->length, &send));
        if (message->length == 0) {
            FINISH(&self, ucp_tag_send_nbx(endpoint, NULL, 0, 0, &plain));
        }
        free(message);
    }
}
