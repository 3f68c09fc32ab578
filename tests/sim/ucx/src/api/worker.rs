//! Workers and their progress.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::LazyLock;

use real::*;

use super::{handle, index};
use crate::network::{Life, Network, Worker, with};

const MAX_HEADER: usize = 1024;

pub fn fill(table: &mut Functions) {
    table.ucp_worker_create = create;
    table.ucp_worker_destroy = destroy;
    table.ucp_worker_query = query;
    table.ucp_worker_release_address = release_address;
    table.ucp_worker_set_am_recv_handler = set_handler;
    table.ucp_worker_get_efd = get_efd;
    table.ucp_worker_arm = arm;
    table.ucp_worker_progress = progress;
    table.ucp_stream_worker_poll = poll_streams;
    table.ucp_tag_probe_nb = probe_tags;
}

impl Network {
    pub(super) fn worker_of(&self, handle: ucp_worker_h) -> usize {
        let is_destroyed = self.workers[index(handle)].life == Life::Destroyed;
        assert!(!is_destroyed, "a worker is used after its destruction");
        index(handle)
    }
}

unsafe extern "C" fn create(
    context: ucp_context_h,
    _: *const ucp_worker_params_t,
    worker: *mut ucp_worker_h,
) -> ucs_status_t {
    with(|network| {
        // SAFETY: the header's contract.
        unsafe { *worker = handle(network.workers.len()) };
        network.workers.push(Worker {
            context: index(context),
            ..Worker::default()
        });
    });
    UCS_OK
}

extern "C" fn destroy(worker: ucp_worker_h) {
    with(|network| {
        let worker = network.worker_of(worker);
        let is_own = |endpoint: usize| network.endpoints[endpoint].worker == worker;
        let has_key = (network.keys.iter().flatten()).any(|key| is_own(key.endpoint));
        assert!(!has_key, "a key outlives its worker");
        let has_message = (network.descriptors.iter().flatten()).any(|it| is_own(it.endpoint));
        assert!(!has_message, "a rendezvous message outlives its worker");
        let has_endpoint = (network.handles.iter().flatten())
            .any(|&each| is_own(each) && network.endpoints[each].on_error.is_some());
        assert!(!has_endpoint, "an endpoint outlives its worker");
        let has_listener =
            (network.listeners.iter()).any(|each| each.worker == worker && !each.is_destroyed);
        assert!(!has_listener, "a listener outlives its worker");
        network.end_worker(worker, Life::Destroyed);
    });
}

/// A worker's address is its number.
unsafe extern "C" fn query(worker: ucp_worker_h, attr: *mut ucp_worker_attr_t) -> ucs_status_t {
    let worker = with(|network| network.worker_of(worker));
    // SAFETY: the header's contract.
    let attr = unsafe { &mut *attr };
    attr.address = Box::into_raw(Box::new(worker)).cast();
    attr.address_length = size_of::<usize>();
    attr.max_am_header = MAX_HEADER;
    UCS_OK
}

unsafe extern "C" fn release_address(_: ucp_worker_h, address: *mut ucp_address_t) {
    // SAFETY: it came from `query`.
    drop(unsafe { Box::from_raw(address.cast::<usize>()) });
}

unsafe extern "C" fn set_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    // SAFETY: the header's contract.
    let param = unsafe { &*param };
    with(|network| {
        let (handlers, id) = (
            &mut network.workers[index(worker)].handlers,
            param.id as usize,
        );
        if handlers.len() <= id {
            handlers.resize(id + 1, (None, ptr::null_mut()));
        }
        handlers[id] = (param.cb, param.arg);
    });
    UCS_OK
}

/// Nothing waits on the descriptor: the simulator asks the network.
unsafe extern "C" fn get_efd(_: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    // SAFETY: the call takes no pointer.
    static EVENT: LazyLock<c_int> = LazyLock::new(|| unsafe { libc::eventfd(0, 0) });
    // SAFETY: the header's contract.
    unsafe { *fd = *EVENT };
    UCS_OK
}

extern "C" fn arm(worker: ucp_worker_h) -> ucs_status_t {
    match with(|network| network.workers[network.worker_of(worker)].has_work()) {
        true => UCS_ERR_BUSY,
        false => UCS_OK,
    }
}

extern "C" fn progress(worker: ucp_worker_h) -> c_uint {
    let has_work = with(|network| {
        let worker = network.worker_of(worker);
        let worker = &mut network.workers[worker];
        assert!(
            !worker.has_dangling_key,
            "a key is destroyed under a request"
        );
        worker.progresses += 1;
        worker.has_work()
    });
    if !has_work {
        return 0;
    }
    let batch = 0..if fastrand::bool() {
        64
    } else {
        fastrand::u8(1..4)
    };
    let taken = batch.take_while(|_| with(|network| network.progress(index(worker))));
    taken.count() as c_uint
}

/// Only plain peers, which are not simulated, send UCX's own streams and tagged messages.
extern "C" fn poll_streams(
    _: ucp_worker_h,
    _: *mut ucp_stream_poll_ep_t,
    _: usize,
    _: c_uint,
) -> isize {
    0
}

extern "C" fn probe_tags(
    _: ucp_worker_h,
    _: ucp_tag_t,
    _: ucp_tag_t,
    _: c_int,
    _: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    ptr::null_mut()
}
