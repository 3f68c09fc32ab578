/* Pulls `count` random blocks of `size` bytes from a pool of `pool`, with one get for each and at
 * most `window` in flight. Prints the milliseconds of each of `samples` pulls. */
#include "pair.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static size_t *every_id(size_t pool)
{
    size_t *ids = malloc(pool * sizeof *ids);
    if (ids == NULL) {
        fail("out of memory");
    }
    for (size_t i = 0; i < pool; i++) {
        ids[i] = i;
    }
    return ids;
}

static void draw(size_t *ids, size_t count, size_t pool)
{
    for (size_t i = 0; i < count; i++) {
        size_t other = i + random() % (pool - i), id = ids[other];
        ids[other] = ids[i];
        ids[i] = id;
    }
}

static void pull(struct pair *pair, const struct region *local, struct remote remote)
{
    size_t pool = option_number("pool", NULL), count = option_number("count", NULL);
    size_t size = option_number("size", NULL), window = option_number("window", NULL);
    size_t *from = every_id(pool), *to = every_id(pool);
    ucp_request_param_t param = pair_param(pair, local);
    srandom(getpid());
    for (size_t left = option_number("samples", NULL); left > 0; left--) {
        draw(from, count, pool);
        draw(to, count, pool);
        for (size_t i = 0; i < count; i++) {
            memset(local->start + to[i] * size, 0, size);
        }
        double start = seconds();
        for (size_t i = 0; i < count; i++) {
            pair_drain_to(pair, window - 1);
            pair_track(pair, ucp_get_nbx(pair->endpoint, local->start + to[i] * size, size,
                                         remote.start + from[i] * size, remote.key, &param));
        }
        pair_drain_to(pair, 0);
        printf("%f\n", (seconds() - start) * 1e3);
        for (size_t i = 0; i < count; i++) {
            pattern_check(local->start + to[i] * size, from[i] * size, size);
        }
    }
    free(from);
    free(to);
}

void blocks_mode(void)
{
    struct pair pair;
    size_t length = option_number("pool", NULL) * option_number("size", NULL);
    pair_open(&pair, UCP_FEATURE_RMA);
    struct region region = pair_allocate(&pair, length, pair.is_owner);
    if (pair.is_owner) {
        pattern_fill(region.start, 0, length);
        pair_share(&pair, &region);
        pair_await(&pair);
    } else {
        pull(&pair, &region, pair_share(&pair, NULL));
        pair_signal(&pair);
    }
    pair_close(&pair);
}
