//! The calls that start and free requests.

use std::ffi::{c_uint, c_void};
use std::ops::Range;
use std::{ptr, slice};

use real::*;

use super::index;
use crate::network::with;
use crate::requests::{Call, Slot};

type Param = *const ucp_request_param_t;

pub fn fill(table: &mut Functions) {
    table.ucp_am_send_nbx = send;
    table.ucp_am_recv_data_nbx = fetch;
    table.ucp_am_data_release = decline;
    table.ucp_put_nbx = put;
    table.ucp_get_nbx = get;
    table.ucp_ep_flush_nbx = flush;
    table.ucp_worker_flush_nbx = flush_worker;
    table.ucp_request_free = free;
}

fn span(start: *const c_void, len: usize) -> Range<usize> {
    start.expose_provenance()..start.addr() + len
}

/// # Safety
/// `param` is valid, and describes `count` elements at `buffer`.
unsafe fn decode(buffer: *const c_void, count: usize, param: Param) -> Call {
    // SAFETY: the caller's promise.
    let param = unsafe { *param };
    let has = |attribute| param.op_attr_mask & attribute != 0;
    let (spans, elements) = if has(UCP_OP_ATTR_FIELD_DATATYPE) {
        assert_eq!(param.datatype, ucp_dt_make_iov());
        // SAFETY: the caller's promise.
        let list = unsafe { slice::from_raw_parts(buffer.cast::<ucp_dt_iov_t>(), count) };
        let spans = list.iter().map(|each| span(each.buffer, each.length));
        (spans.collect(), Some(span(buffer, size_of_val(list))))
    } else {
        (Vec::from([span(buffer, count)]), None)
    };
    let memory = has(UCP_OP_ATTR_FIELD_MEMH).then(|| index(param.memh));
    if let Some(memory) = memory {
        let range = with(|network| network.memory[memory].clone());
        let range = range.expect("a request names a memory handle that was destroyed");
        let is_inside = |span: &Range<usize>| range.start <= span.start && span.end <= range.end;
        assert!(spans.iter().all(is_inside), "the handle is of other memory");
    }
    Call {
        param,
        spans,
        elements,
        memory,
        key: None,
    }
}

unsafe extern "C" fn send(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_len: usize,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    // SAFETY: the header's contract.
    let mut call = unsafe { decode(buffer, count, param) };
    call.spans.insert(0, span(header, header_len));
    with(|network| network.post_message(network.endpoint_of(ep), id as usize, call))
}

unsafe extern "C" fn fetch(
    worker: ucp_worker_h,
    descriptor: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    // SAFETY: the header's contract.
    let call = unsafe { decode(buffer, count, param) };
    with(|network| {
        network.worker_of(worker);
        network.post_fetch(index(descriptor), call)
    })
}

extern "C" fn decline(worker: ucp_worker_h, descriptor: *mut c_void) {
    with(|network| {
        network.worker_of(worker);
        network.decline(index(descriptor));
    });
}

unsafe extern "C" fn put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: ucp_rkey_h,
    param: Param,
) -> ucs_status_ptr_t {
    // SAFETY: the header's contract.
    let mut call = unsafe { decode(buffer, count, param) };
    call.key = Some(index(key));
    with(|network| network.post_put(network.endpoint_of(ep), address as usize, call))
}

unsafe extern "C" fn get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    address: u64,
    key: ucp_rkey_h,
    param: Param,
) -> ucs_status_ptr_t {
    // SAFETY: the header's contract.
    let mut call = unsafe { decode(buffer, count, param) };
    call.key = Some(index(key));
    with(|network| network.post_get(network.endpoint_of(ep), address as usize, call))
}

unsafe extern "C" fn flush(ep: ucp_ep_h, param: Param) -> ucs_status_ptr_t {
    // SAFETY: the header's contract.
    let call = unsafe { decode(ptr::null(), 0, param) };
    with(|network| network.post_flush(network.endpoint_of(ep), call))
}

unsafe extern "C" fn flush_worker(worker: ucp_worker_h, param: Param) -> ucs_status_ptr_t {
    // SAFETY: the header's contract.
    let call = unsafe { decode(ptr::null(), 0, param) };
    with(|network| network.post_worker_flush(network.worker_of(worker), call))
}

unsafe extern "C" fn free(request: *mut c_void) {
    // SAFETY: a request's slot is never freed.
    let slot = unsafe { &mut *request.cast::<Slot>() };
    assert!(slot.is_complete, "a request is freed in flight");
    assert!(!slot.is_freed, "a request is freed twice");
    slot.is_freed = true;
}
