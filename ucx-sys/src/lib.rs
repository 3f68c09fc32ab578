//! Raw bindings to UCX's UCP API, loaded at run time.
//!
//! Nothing is linked, so the crate builds with no UCX installed. [`load`] finds the library and
//! returns a table with a field for each C function; those that UCX 1.13 lacks are `Option`s.
//! Types and constants have their C names, and a structure's `Default` is all zeros.
//!
//! ```
//! let ucx = ucx_sys::load()?;
//! // SAFETY: the function returns a static C string.
//! let text = unsafe { std::ffi::CStr::from_ptr((ucx.ucs_status_string)(ucx_sys::UCS_OK)) };
//! assert_eq!(text, c"Success");
//! # Ok::<(), ucx_sys::LoadError>(())
//! ```
//!
//! The bindings are generated from the installed headers. With no headers, headers older than
//! 1.22 or no libclang, a snapshot of the same output is used.

mod common;
mod hooks;
mod library;
mod macros;
mod modules;
mod object;
mod ports;
mod python;
mod rdma;
mod search;
mod signals;
mod sockets;
mod wireup;

#[allow(
    missing_docs,
    missing_debug_implementations,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals
)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    use libc::{FILE, sockaddr, sockaddr_storage, socklen_t};

    use crate::macros::ucs_log_func_t;
    use crate::object::{MissingSymbol, Object};

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use bindings::*;
pub use common::printed;
#[doc(hidden)]
pub use hooks::report_unmapped;
pub use library::{Library, MIN_VERSION, load};
pub use macros::*;
#[doc(hidden)]
pub use ports::{LocalPorts, screened};
pub use rdma::RdmaUnusable;
pub use search::{LoadError, Rejection, Version};
pub use signals::SignalGuard;
