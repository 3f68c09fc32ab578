//! Configuration, contexts and registered memory.

use std::ffi::{c_char, c_uint, c_void};

use real::*;

use super::{handle, index, print};
use crate::control::Transport;
use crate::network::{Life, with};
use crate::requests::USER_BYTES;

/// The set of memory domains, and the start and end of the memory.
pub type PackedKey = [usize; 3];

pub fn fill(table: &mut Functions) {
    table.ucs_status_string = status_string;
    table.ucs_log_push_handler = push_log_handler;
    table.ucs_global_opts_set_value = set_global_option;
    table.ucp_config_read = config_read;
    table.ucp_config_modify = config_modify;
    table.ucp_config_release = config_release;
    table.ucp_init_version = init;
    table.ucp_cleanup = cleanup;
    table.ucp_context_print_info = print_info;
    table.ucp_dt_create_generic = create_generic;
    table.ucp_mem_map = mem_map;
    table.ucp_mem_unmap = mem_unmap;
    table.ucp_rkey_pack = rkey_pack;
    table.ucp_rkey_buffer_release = rkey_buffer_release;
}

extern "C" fn status_string(_: ucs_status_t) -> *const c_char {
    c"a simulated status".as_ptr()
}

extern "C" fn push_log_handler(_: ucs_log_func_t) {}

extern "C" fn set_global_option(_: *const c_char, _: *const c_char) -> ucs_status_t {
    UCS_OK
}

extern "C" fn config_read(
    _: *const c_char,
    _: *const c_char,
    _: *mut *mut ucp_config_t,
) -> ucs_status_t {
    UCS_OK
}

extern "C" fn config_modify(
    _: *mut ucp_config_t,
    _: *const c_char,
    _: *const c_char,
) -> ucs_status_t {
    UCS_OK
}

extern "C" fn config_release(_: *mut ucp_config_t) {}

unsafe extern "C" fn init(
    _major: c_uint,
    _minor: c_uint,
    params: *const ucp_params_t,
    _: *const ucp_config_t,
    context: *mut ucp_context_h,
) -> ucs_status_t {
    // SAFETY: the header's contract.
    let (params, context) = unsafe { (&*params, &mut *context) };
    assert!(params.request_size <= USER_BYTES);
    with(|network| {
        *context = handle(network.contexts.len());
        network.contexts.push(true);
    });
    UCS_OK
}

extern "C" fn cleanup(context: ucp_context_h) {
    with(|network| {
        let context = index(context);
        let mut own = network.workers.iter().filter(|it| it.context == context);
        let is_used = own.any(|worker| worker.life == Life::Running);
        assert!(!is_used, "a worker outlives its context");
        network.contexts[context] = false;
    });
}

extern "C" fn print_info(_: ucp_context_h, stream: *mut libc::FILE) {
    let resources: &[_] = match with(|network| network.settings.transport) {
        Transport::Tcp => &["tcp/lo"],
        Transport::Rc => &["tcp/lo", "rc_verbs/sim0:1"],
        Transport::Shm => &["tcp/lo", "posix/memory", "cma/memory"],
    };
    for resource in resources {
        print(stream, &format!("# resource 0 : md 0 {resource}\n"));
    }
}

unsafe extern "C" fn create_generic(
    _: *const ucp_generic_dt_ops_t,
    _: *mut c_void,
    datatype: *mut ucp_datatype_t,
) -> ucs_status_t {
    // The crate's one generic datatype is an array of `ucp_dt_iov_t`. Knowing so lets the ledger
    // see its memory.
    // SAFETY: the header's contract.
    unsafe { *datatype = ucp_dt_make_iov() };
    UCS_OK
}

unsafe extern "C" fn mem_map(
    _: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    memory: *mut ucp_mem_h,
) -> ucs_status_t {
    // SAFETY: the header's contract.
    let (params, memory) = unsafe { (&*params, &mut *memory) };
    assert!(!params.address.is_null(), "allocation is not simulated");
    let start = params.address.expose_provenance();
    with(|network| {
        *memory = handle(network.memory.len());
        network.memory.push(Some(start..start + params.length));
    });
    UCS_OK
}

extern "C" fn mem_unmap(_: ucp_context_h, memory: ucp_mem_h) -> ucs_status_t {
    with(|network| {
        let memory = index(memory);
        let is_used = (network.requests.values()).any(|each| each.call.memory == Some(memory));
        assert!(!is_used, "a memory handle is destroyed under a request");
        (network.memory[memory].take()).expect("a memory handle is destroyed twice");
    });
    UCS_OK
}

unsafe extern "C" fn rkey_pack(
    _: ucp_context_h,
    memory: ucp_mem_h,
    packed: *mut *mut c_void,
    len: *mut usize,
) -> ucs_status_t {
    let range = with(|network| network.memory[index(memory)].clone());
    let range = range.expect("a key is packed for a memory handle that was destroyed");
    let key: PackedKey = [usize::MAX, range.start, range.end];
    // SAFETY: the header's contract.
    unsafe {
        *packed = Box::into_raw(Box::new(key)).cast();
        *len = size_of::<PackedKey>();
    }
    UCS_OK
}

unsafe extern "C" fn rkey_buffer_release(packed: *mut c_void) {
    // SAFETY: it came from `rkey_pack`.
    drop(unsafe { Box::from_raw(packed.cast::<PackedKey>()) });
}
