//! Raw bindings to NIXL's C API, `libnixl_capi.so`, loaded at run time.
//!
//! Functions, types and constants have their C names, so `use nixl_sys::*` takes the place of an
//! `extern "C"` block. A structure's `Default` is all zeros.
//!
//! ```
//! use nixl_sys::*;
//!
//! let mut params = std::ptr::null_mut();
//! // SAFETY: the first call fills `params`, and the second is its last use.
//! unsafe {
//!     assert_eq!(nixl_capi_create_params(&mut params), NIXL_CAPI_SUCCESS);
//!     nixl_capi_destroy_params(params);
//! }
//! ```
//!
//! Nothing is linked, so the crate builds with no NIXL installed, and the first call loads it. If
//! there is no NIXL, or it lacks the function, the cause goes to standard error and the function
//! gives `NIXL_CAPI_ERROR_INVALID_STATE`. With no NIXL, `nixl_capi_is_stub` gives `true`.
//!
//! To get a typed error instead, call [`load`] first. It returns a table with a field for each
//! function, in which those that NIXL lacks before 1.5 are `Option`s.
//!
//! NIXL loads its own copy of UCX later, with a plugin. Hold a [`SignalGuard`] while you use the
//! table to create an agent or a backend, or to ask about plugins. The free functions hold one.
//!
//! The bindings are generated from NIXL's `wrapper.h`. With no header or no libclang, a snapshot
//! of the same output is used.

mod common;
mod config;
mod functions;
#[doc(hidden)]
pub mod handover;
mod home;
mod hooks;
mod library;
mod modules;
mod object;
mod plugin;
mod providers;
mod python;
mod rdma;
mod search;
mod signals;
mod sockets;
mod takeover;
mod watch;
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
    use crate::functions::functions;
    use crate::object::{MissingSymbol, Object};

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use bindings::*;
#[doc(hidden)]
pub use hooks::report_unmapped;
pub use library::{Library, MIN_VERSION, load};
#[doc(hidden)]
pub use plugin::{Created, Endpoint, PoolEndpoint, PoolFlush, WorkerFlush};
pub use rdma::RdmaUnusable;
pub use search::{LoadError, Rejection, Version};
pub use signals::SignalGuard;
#[doc(hidden)]
pub use takeover::Takeover;
