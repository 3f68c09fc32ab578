//! Raw bindings to UCX's UCP API, loaded at run time.
//!
//! Functions, types and constants have their C names, so `use ucx_sys::*` takes the place of an
//! `extern "C"` block. A structure's `Default` is all zeros.
//!
//! ```
//! use ucx_sys::*;
//!
//! // SAFETY: the function returns a static C string.
//! let text = unsafe { std::ffi::CStr::from_ptr(ucs_status_string(UCS_OK)) };
//! assert_eq!(text, c"Success");
//! ```
//!
//! Nothing is linked, so the crate builds with no UCX installed, and the first call loads it. If
//! there is no UCX, or it lacks the function, the cause goes to standard error. A function that
//! returns a status or a status pointer then gives `UCS_ERR_UNSUPPORTED`, and any other aborts
//! the process.
//!
//! To get a typed error instead, call [`load`] first. It returns a table with a field for each
//! function, in which those that UCX 1.13 lacks are `Option`s.
//!
//! The bindings are generated from the installed headers. With no headers, headers older than
//! 1.22 or no libclang, a snapshot of the same output is used.

mod common;
mod config;
mod functions;
#[doc(hidden)]
pub mod handover;
mod hooks;
mod library;
mod macros;
mod modules;
mod object;
mod ports;
mod prefixes;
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
    non_upper_case_globals,
    unreachable_code
)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    use libc::{FILE, sockaddr, sockaddr_storage, socklen_t};

    use crate::functions::functions;
    use crate::macros::ucs_log_func_t;
    use crate::object::{MissingSymbol, Object};

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use bindings::*;
pub use common::printed;
#[doc(hidden)]
pub use hooks::report_unmapped;
pub use library::{Library, MIN_VERSION, load, ucp_init};
pub use macros::*;
#[doc(hidden)]
pub use ports::{LocalPorts, screened};
pub use rdma::RdmaUnusable;
pub use search::{LoadError, Rejection, Version};
pub use signals::SignalGuard;
