#include "peer.h"

#include <arpa/inet.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Some transports make progress that never signals the descriptor. */
#define SLEEP_LIMIT_MS 100

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("c-peer: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    fflush(stdout);
    _exit(1);
}

void check_status(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        fail("%s: %s", what, ucs_status_string(status));
    }
}

struct peer peer_open(uint64_t features)
{
    struct peer peer = {.wakeup = -1};
    ucp_params_t context = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_worker_params_t worker = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    CHECK(ucp_init(&context, NULL, &peer.context));
    CHECK(ucp_worker_create(peer.context, &worker, &peer.worker));
    if (features & UCP_FEATURE_WAKEUP) {
        CHECK(ucp_worker_get_efd(peer.worker, &peer.wakeup));
    }
    return peer;
}

static void on_error(void *unused, ucp_ep_h failed, ucs_status_t status)
{
    (void)unused, (void)failed;
    fail("the connection failed: %s", ucs_status_string(status));
}

static void on_knock(ucp_conn_request_h request, void *knock)
{
    *(ucp_conn_request_h *)knock = request;
}

ucp_ep_h peer_connect(struct peer *peer)
{
    ucp_conn_request_h knock = NULL;
    ucp_ep_h endpoint;
    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons(option_number("port", "0")),
        .sin_addr.s_addr = inet_addr(option("host", "127.0.0.1")),
    };
    ucs_sock_addr_t place = {(struct sockaddr *)&address, sizeof address};
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .err_mode = option_is("errors", "none") ? UCP_ERR_HANDLING_MODE_NONE
                                                : UCP_ERR_HANDLING_MODE_PEER,
        .err_handler.cb = on_error,
    };
    if (address.sin_port) {
        params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
        params.sockaddr = place;
    } else {
        ucp_listener_params_t listening = {
            .field_mask =
                UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
            .sockaddr = place,
            .conn_handler = {on_knock, &knock},
        };
        ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
        ucp_listener_h listener;
        CHECK(ucp_listener_create(peer->worker, &listening, &listener));
        CHECK(ucp_listener_query(listener, &bound));
        printf("listening on %d\n", ntohs(((struct sockaddr_in *)&bound.sockaddr)->sin_port));
        while (!knock) {
            peer_progress(peer);
        }
        params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
        params.conn_request = knock;
    }
    CHECK(ucp_ep_create(peer->worker, &params, &endpoint));
    return endpoint;
}

void peer_progress(struct peer *peer)
{
    if (ucp_worker_progress(peer->worker) != 0 || peer->wakeup < 0) {
        return;
    }
    ucs_status_t armed = ucp_worker_arm(peer->worker);
    if (armed != UCS_ERR_BUSY) {
        check_status(armed, "ucp_worker_arm");
        poll(&(struct pollfd){.fd = peer->wakeup, .events = POLLIN}, 1, SLEEP_LIMIT_MS);
    }
}

void peer_finish(struct peer *peer, ucs_status_ptr_t request, const char *what)
{
    if (!UCS_PTR_IS_PTR(request)) {
        check_status(UCS_PTR_STATUS(request), what);
        return;
    }
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        peer_progress(peer);
    }
    ucp_request_free(request);
    check_status(status, what);
}

ucp_mem_h peer_map(struct peer *peer, void **address, size_t length)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = *address,
        .length = length,
        .flags = *address ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_h memory;
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    CHECK(ucp_mem_map(peer->context, &params, &memory));
    if (*address == NULL) {
        CHECK(ucp_mem_query(memory, &attributes));
        *address = attributes.address;
    }
    return memory;
}
