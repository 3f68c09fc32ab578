//! GPU memory: device pools, pinned host pools, copies and stream order.
//!
//! This needs the `cuda` feature and, at run time, NVIDIA's driver for CUDA 12.0 or later. No
//! toolkit is needed. Without either, or without a GPU, [`Gpu::new`] and [`devices`] return an
//! error that says which is missing.
//!
//! ```no_run
//! use memory::cuda::Gpu;
//! use memory::{Layout, Private, Wait};
//!
//! let gpu = Gpu::new(0)?;
//! let pool = gpu.pool::<Private>(Layout::paged(1024, 4096))?;
//! let (_, lease) = gpu.copy(vec![7; 8192], pool.lease(&[90, 2])?).wait()?;
//! let (_, bytes) = gpu.copy(lease, vec![0; 8192]).wait()?;
//! assert_eq!(bytes, [7; 8192]);
//! # Ok::<(), memory::Error>(())
//! ```

mod allocation;
mod context;
mod copy;
mod copy_engine;
mod drain;
mod driver;
mod event;
mod extent;
mod gpu;
mod info;
#[cfg(feature = "cuda")]
mod interop;
mod ipc;
mod plan;
mod slot;
mod transport;

pub use copy::Copying;
#[cfg(feature = "cuda")]
pub use cudarc;
pub use event::Event;
pub use gpu::Gpu;
pub use info::{DeviceInfo, devices, driver_version};
pub use transport::MappingLifetime;

/// What the `ucx` and `nixl` drivers need for GPU memory. Like the rest of the untyped layer, it
/// is outside the compatibility promise.
#[doc(hidden)]
pub mod engine {
    pub use super::context::Bound;
    pub use super::copy::RawCopy;
    pub use super::drain::Drain;
    pub use super::extent::Extent;
    pub use super::gpu::{bind, start_copy};
    pub use super::ipc::{DeviceHandle, DeviceMapping, DeviceShare};
    pub use super::transport::{allows_cuda_ipc, ucx_defaults};
}
