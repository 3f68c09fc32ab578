//! What bindgen cannot translate: function-like macros, and the types that hold a `va_list`.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::bindings::{
    UCP_DATATYPE_CONTIG, UCP_DATATYPE_IOV, UCP_DATATYPE_SHIFT, UCS_ERR_LAST, UCS_INPROGRESS,
    ucp_datatype_t, ucs_log_component_config_t, ucs_log_func_rc_t, ucs_log_level_t,
    ucs_status_ptr_t, ucs_status_t,
};

/// A C `va_list` argument. Both x86-64 and AArch64 Linux pass it as a pointer.
pub type va_list = *mut c_void;

/// A handler for `ucs_log_push_handler`. Render its message with [`vsnprintf`].
pub type ucs_log_func_t = Option<
    unsafe extern "C" fn(
        file: *const c_char,
        line: c_uint,
        function: *const c_char,
        level: ucs_log_level_t,
        comp_conf: *const ucs_log_component_config_t,
        message: *const c_char,
        ap: va_list,
    ) -> ucs_log_func_rc_t,
>;

unsafe extern "C" {
    /// The C library's `vsnprintf`. It uses `ap` up, and UCX gives each log handler its own.
    pub fn vsnprintf(buffer: *mut c_char, size: usize, format: *const c_char, ap: va_list)
    -> c_int;
}

/// Whether a status pointer holds an error.
#[inline]
pub fn UCS_PTR_IS_ERR(pointer: ucs_status_ptr_t) -> bool {
    pointer.addr() >= UCS_ERR_LAST as usize
}

/// Whether a status pointer is a request.
#[inline]
pub fn UCS_PTR_IS_PTR(pointer: ucs_status_ptr_t) -> bool {
    !pointer.is_null() && !UCS_PTR_IS_ERR(pointer)
}

/// The status in a status pointer: `UCS_INPROGRESS` for a request.
#[inline]
pub fn UCS_PTR_STATUS(pointer: ucs_status_ptr_t) -> ucs_status_t {
    if UCS_PTR_IS_PTR(pointer) {
        UCS_INPROGRESS
    } else {
        pointer.addr() as ucs_status_t
    }
}

/// The datatype of contiguous elements of `size` bytes.
pub const fn ucp_dt_make_contig(size: usize) -> ucp_datatype_t {
    ((size as ucp_datatype_t) << UCP_DATATYPE_SHIFT) | UCP_DATATYPE_CONTIG as ucp_datatype_t
}

/// The datatype of an array of `ucp_dt_iov_t`.
pub const fn ucp_dt_make_iov() -> ucp_datatype_t {
    UCP_DATATYPE_IOV as ucp_datatype_t
}
