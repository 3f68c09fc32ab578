//! The untyped layer that the `ucx` and `nixl` drivers are built on.
//!
//! Applications need none of it. It changes together with those crates and is outside the
//! compatibility promise.

pub(crate) mod budget;
pub(crate) mod cleanup;
pub(crate) mod copy;
pub(crate) mod gate;
pub(crate) mod mapping;
pub(crate) mod quarantine;
pub(crate) mod raw_buffer;
pub(crate) mod raw_lease;
pub(crate) mod raw_pool;
pub(crate) mod segments;
pub(crate) mod selection;
pub(crate) mod settle;
pub(crate) mod shared;
pub(crate) mod sync;
pub(crate) mod table;
pub mod wire;

pub use crate::buffer::{from_raw, into_raw};
pub use crate::failure::failure;
pub use crate::pool::{pool_from_raw, raw_pool};
pub use budget::check_fits_in_memory;
pub use cleanup::{Deferred, defer};
pub use copy::Copier;
pub use quarantine::{Held, Quarantine};
pub use raw_buffer::RawBuffer;
pub use raw_pool::{Exposure, RawPool, Region};
pub use segments::{Pairs, Segment, Segments};
pub use selection::Selection;
pub use settle::{Pending, Returned, Settler, settlement};
pub use shared::{ShareHandle, SharedMemory};
pub use sync::lock;
pub use wire::random_id;
