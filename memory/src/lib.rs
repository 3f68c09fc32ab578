//! Pools, leases and layouts for memory that UCX and NIXL transfer.
//!
//! A [`Pool`] owns memory that a [`Layout`] divides into blocks. A [`Lease`] gives sole use of
//! some of them and a [`SharedLease`] shared, read-only use. A transfer takes a lease, or any other
//! [`Buffer`], by value and gives it back when the native library has let go of it.
//!
//! ```
//! use memory::{ErrorKind, Layout, Pool};
//!
//! let pool = Pool::new(Layout::paged(128, 4096))?;
//! let mut lease = pool.lease(&[7, 2, 90])?;
//! lease.block_mut(0)?.fill(1);
//! assert_eq!(pool.share(&[7]).unwrap_err().kind(), ErrorKind::Busy);
//! drop(lease);
//! assert_eq!(pool.share(&[7])?.block(0)?, [1; 4096]);
//! # Ok::<(), memory::Error>(())
//! ```
//!
//! The `ucx` and `nixl` crates re-export everything here.

mod access;
mod adopt;
mod buffer;
pub mod cuda;
#[doc(hidden)]
pub mod engine;
mod error;
mod failure;
mod foreign;
mod layout;
mod lease;
mod marker;
mod pool;
mod ranges;
mod raw;
mod resize;
mod slices;
mod split;
mod wait;
mod window;

pub use user::*;

/// What the safe crates re-export.
#[doc(hidden)]
pub mod user {
    pub use crate::access::Access;
    pub use crate::buffer::{Buffer, BufferMut, ExposedBuffer, Leased};
    pub use crate::cuda;
    pub use crate::error::{Error, ErrorKind, NativeStatus, Result};
    pub use crate::failure::Failure;
    pub use crate::foreign::{Elements, Memory};
    pub use crate::layout::Layout;
    pub use crate::lease::{Lease, SharedLease};
    pub use crate::marker::{Device, Exposed, Host, Location, Place, Private, Visibility};
    pub use crate::pool::Pool;
    pub use crate::ranges::RangeList;
    pub use crate::raw::quarantine::Quarantined;
    pub use crate::resize::WeakLease;
    pub use crate::split::{Piece, SharedPiece, Split};
    pub use crate::wait::Wait;
    pub use crate::window::Window;
}
