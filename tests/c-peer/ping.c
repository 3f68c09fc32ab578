/* Bounces a counter of 8 bytes as an active message. Prints the microseconds of one way, for each
 * of `samples` runs of `count` round trips. */
#include "pair.h"

#include <stdio.h>
#include <string.h>

static ucs_status_t on_counter(void *latest, const void *, size_t, void *data, size_t length,
                               const ucp_am_recv_param_t *)
{
    uint64_t counter = 0;
    if (length == sizeof counter) {
        memcpy(&counter, data, sizeof counter);
    }
    if (counter != ++*(uint64_t *)latest) {
        fail("a counter arrived wrong");
    }
    return UCS_OK;
}

void ping_mode(void)
{
    struct pair pair;
    size_t samples = option_number("samples", NULL), count = option_number("count", NULL);
    uint64_t sent = 0, received = 0;
    ucp_request_param_t param = {0};
    pair_open(&pair, 0);
    pair_on_message(&pair, DATA_ID, on_counter, &received);
    pair_signal(&pair);
    pair_await(&pair);

    for (; samples > 0; samples--) {
        double start = seconds();
        for (size_t i = 0; i < count; i++) {
            sent++;
            while (pair.is_owner && received < sent) {
                peer_progress(&pair.peer);
            }
            FINISH(&pair.peer, ucp_am_send_nbx(pair.endpoint, DATA_ID, NULL, 0, &sent, 8, &param));
            while (received < sent) {
                peer_progress(&pair.peer);
            }
        }
        if (!pair.is_owner) {
            printf("%f\n", (seconds() - start) * 1e6 / 2 / count);
        }
    }
    pair_close(&pair);
}
