//! NIXL's containers. A handle is a box.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};

use real::{NIXL_CAPI_SUCCESS as OK, *};

use crate::library::functions;

/// NIXL's descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Desc {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) device: u64,
}

pub(crate) type List = Vec<Desc>;
pub(crate) type NotifMap = BTreeMap<CString, Vec<Vec<u8>>>;

impl Desc {
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.device == other.device
            && self.address <= other.address
            && other.address + other.len <= self.address + self.len
    }
}

/// # Safety
///
/// `result` can be written.
pub(crate) unsafe fn give<T>(result: *mut T, value: T) -> nixl_capi_status_t {
    // SAFETY: the caller's promise.
    unsafe { result.write(value) };
    OK
}

pub(crate) fn handle<T, H>(value: T) -> *mut H {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
///
/// `handle` is of a `T`, and this is its last use.
pub(crate) unsafe fn destroy<T>(handle: *mut impl Sized) -> nixl_capi_status_t {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(handle.cast::<T>()) });
    OK
}

functions! {
    fn nixl_capi_create_xfer_dlist(_kind: u32, list: *mut nixl_capi_xfer_dlist_t) {
        give(list, handle(List::new()))
    }
    fn nixl_capi_xfer_dlist_add_desc(
        list: nixl_capi_xfer_dlist_t, address: usize, len: usize, device: u64,
    ) {
        (*list.cast::<List>()).push(Desc { address, len, device });
        OK
    }
    fn nixl_capi_xfer_dlist_clear(list: nixl_capi_xfer_dlist_t) {
        (*list.cast::<List>()).clear();
        OK
    }
    fn nixl_capi_destroy_xfer_dlist(list: nixl_capi_xfer_dlist_t) { destroy::<List>(list) }

    fn nixl_capi_create_reg_dlist(_kind: u32, list: *mut nixl_capi_reg_dlist_t) {
        give(list, handle(List::new()))
    }
    fn nixl_capi_reg_dlist_add_desc(
        list: nixl_capi_reg_dlist_t, address: usize, len: usize, device: u64,
        _label: *const c_void, _label_len: usize,
    ) {
        (*list.cast::<List>()).push(Desc { address, len, device });
        OK
    }
    fn nixl_capi_destroy_reg_dlist(list: nixl_capi_reg_dlist_t) { destroy::<List>(list) }

    fn nixl_capi_create_notif_map(map: *mut nixl_capi_notif_map_t) {
        give(map, handle(NotifMap::new()))
    }
    fn nixl_capi_notif_map_size(map: nixl_capi_notif_map_t, size: *mut usize) {
        give(size, (*map.cast::<NotifMap>()).len())
    }
    fn nixl_capi_notif_map_get_agent_at(
        map: nixl_capi_notif_map_t, index: usize, name: *mut *const c_char,
    ) {
        give(name, (*map.cast::<NotifMap>()).keys().nth(index).unwrap().as_ptr())
    }
    fn nixl_capi_notif_map_get_notifs_size(
        map: nixl_capi_notif_map_t, name: *const c_char, size: *mut usize,
    ) {
        give(size, (&*map.cast::<NotifMap>())[CStr::from_ptr(name)].len())
    }
    fn nixl_capi_notif_map_get_notif(
        map: nixl_capi_notif_map_t, name: *const c_char, index: usize,
        data: *mut *const c_void, len: *mut usize,
    ) {
        let bytes = &(&*map.cast::<NotifMap>())[CStr::from_ptr(name)][index];
        give(data, bytes.as_ptr().cast());
        give(len, bytes.len())
    }
    fn nixl_capi_notif_map_clear(map: nixl_capi_notif_map_t) {
        (*map.cast::<NotifMap>()).clear();
        OK
    }
    fn nixl_capi_destroy_notif_map(map: nixl_capi_notif_map_t) { destroy::<NotifMap>(map) }

    // There is one backend, with no parameters and for host memory alone, so these hold nothing.
    fn nixl_capi_create_params(params: *mut nixl_capi_params_t) { give(params, handle(())) }
    fn nixl_capi_params_add(_params: nixl_capi_params_t, _key: *const c_char, _value: *const c_char) {
        OK
    }
    fn nixl_capi_params_create_iterator(
        _params: nixl_capi_params_t, iterator: *mut nixl_capi_param_iter_t,
    ) {
        give(iterator, handle(()))
    }
    fn nixl_capi_params_iterator_next(
        _iterator: nixl_capi_param_iter_t, _key: *mut *const c_char, _value: *mut *const c_char,
        has_next: *mut bool,
    ) {
        give(has_next, false)
    }
    fn nixl_capi_params_destroy_iterator(_iterator: nixl_capi_param_iter_t) { OK }
    fn nixl_capi_destroy_params(_params: nixl_capi_params_t) { OK }

    fn nixl_capi_mem_list_size(_list: nixl_capi_mem_list_t, size: *mut usize) { give(size, 1) }
    fn nixl_capi_mem_list_get(_list: nixl_capi_mem_list_t, _index: usize, kind: *mut u32) {
        give(kind, NIXL_CAPI_MEM_DRAM)
    }
    fn nixl_capi_destroy_mem_list(_list: nixl_capi_mem_list_t) { OK }

    fn nixl_capi_create_opt_args(options: *mut nixl_capi_opt_args_t) { give(options, handle(())) }
    fn nixl_capi_opt_args_add_backend(_options: nixl_capi_opt_args_t, _backend: nixl_capi_backend_t) {
        OK
    }
    fn nixl_capi_opt_args_set_custom_param(
        _options: nixl_capi_opt_args_t, _data: *const c_void, _len: usize,
    ) {
        OK
    }
    fn nixl_capi_destroy_opt_args(_options: nixl_capi_opt_args_t) { OK }
}
