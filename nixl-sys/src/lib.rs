//! Raw bindings to NIXL's C API, `libnixl_capi.so`, loaded at run time.
//!
//! Nothing is linked, so the crate builds with no NIXL installed. [`load`] finds the library and
//! returns a table with a field for each C function. Types and constants have their C names, and
//! a structure's `Default` is all zeros.
//!
//! ```
//! let nixl = nixl_sys::load()?;
//! let mut params = std::ptr::null_mut();
//! // SAFETY: the first call fills `params`, and the second is its last use.
//! unsafe {
//!     assert_eq!((nixl.nixl_capi_create_params)(&mut params), nixl_sys::NIXL_CAPI_SUCCESS);
//!     (nixl.nixl_capi_destroy_params)(params);
//! }
//! # Ok::<(), nixl_sys::LoadError>(())
//! ```
//!
//! NIXL loads its own copy of UCX later, with a plugin. Hold a [`SignalGuard`] while creating an
//! agent, asking about a plugin or creating a backend.
//!
//! The bindings are generated from NIXL's `wrapper.h`. With no header or no libclang, a snapshot
//! of the same output is used.

mod common;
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
    use crate::object::{MissingSymbol, Object};

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use bindings::*;
#[doc(hidden)]
pub use hooks::report_unmapped;
pub use library::{Library, MIN_VERSION, load};
#[doc(hidden)]
pub use plugin::{Created, Endpoint, WorkerFlush};
pub use rdma::RdmaUnusable;
pub use search::{LoadError, Rejection, Version};
pub use signals::SignalGuard;
