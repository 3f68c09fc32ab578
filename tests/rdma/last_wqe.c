/* Preloaded in the guests. Soft-RoCE can report "last WQE reached" twice for one queue pair, and
 * UCX crashes on the second report. This passes on the first alone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>

/* By queue pair number. Soft-RoCE has under 2^20, and reuses one only after all the others. */
static atomic_flag reported[1 << 20];

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    /* The process may have two copies of libibverbs, and the caller links the right one. */
    Dl_info caller;
    dladdr(__builtin_return_address(0), &caller);
    void *module = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    __typeof__(ibv_get_async_event) *next_event = dlsym(module, "ibv_get_async_event");
    __typeof__(ibv_ack_async_event) *acknowledge = dlsym(module, "ibv_ack_async_event");

    int status = next_event(context, event);
    if (status == 0 && event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED &&
        atomic_flag_test_and_set(&reported[event->element.qp->qp_num % (1 << 20)])) {
        acknowledge(event);
        errno = EAGAIN;
        return -1;
    }
    return status;
}
