//! The untyped layer that the `ucx` and `nixl` drivers are built on.
//!
//! Applications need none of it. It changes together with those crates and is outside the
//! compatibility promise.

pub use crate::buffer::{from_raw, into_raw};
pub use crate::failure::failure;
pub use crate::pool::{pool_from_raw, raw_pool};
pub use crate::ranges::{RemoteMemory, Run};
pub use crate::raw::budget::{check_fits_in_memory, zeroed};
pub use crate::raw::cleanup::{Deferred, defer};
pub use crate::raw::config;
pub use crate::raw::copy::Copier;
pub use crate::raw::geometry::Geometry;
pub use crate::raw::headroom::{check_descriptors, check_threads};
pub use crate::raw::host_mapping::HostMapping;
pub use crate::raw::loopback::hide_mismatched_loopback;
pub use crate::raw::pinning::check_locked_memory;
pub use crate::raw::process_memory::{Process, ProcessMemory};
pub use crate::raw::quarantine::{Held, Quarantine};
pub use crate::raw::raw_buffer::RawBuffer;
pub use crate::raw::raw_pool::{Exposure, RawPool, Region, before_device_free};
pub use crate::raw::runs::{RunTransfer, Runs, Share};
pub use crate::raw::segments::{Pairs, Segment, Segments};
pub use crate::raw::selection::Selection;
#[cfg(feature = "serde")]
pub use crate::raw::serde::serialize;
pub use crate::raw::settle::{Pending, Returned, Settler, settlement};
pub use crate::raw::shared::{ShareHandle, SharedMemory};
pub use crate::raw::sync::lock;
pub use crate::raw::wire::{self, boot_id, random_id};
