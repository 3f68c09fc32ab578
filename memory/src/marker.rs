//! The type parameters of pools and leases.

use std::fmt::Debug;

/// Whether peers can reach a pool: [`Private`] or [`Exposed`].
pub trait Visibility: sealed::Sealed + Debug + Send + Sync + Unpin + 'static {
    /// Whether the pool can be exported.
    const EXPOSED: bool;
}

/// Where a pool's memory is: [`Host`] or [`Device`].
pub trait Place: sealed::Sealed + Debug + Send + Sync + Unpin + 'static {
    /// Whether the memory is on a GPU.
    const ON_DEVICE: bool;
}

/// A pool that cannot be exported, so its leases lend out references.
#[derive(Debug)]
pub enum Private {}

/// A pool that can be exported. Its leases copy bytes in and out, and lend
/// [slices](crate::Lease::slice) only while no export lets a peer write it.
///
/// ```compile_fail,E0599
/// let pool = memory::Pool::exposed(memory::Layout::paged(1, 8)).unwrap();
/// pool.lease(&[0]).unwrap().block(0);
/// ```
#[derive(Debug)]
pub enum Exposed {}

/// Memory that the processor can address.
#[derive(Debug)]
pub enum Host {}

/// GPU memory. Host code cannot read or write it.
///
/// ```compile_fail,E0599
/// fn peek(lease: memory::Lease<memory::Private, memory::Device>) -> Vec<u8> {
///     lease.to_vec()
/// }
/// ```
#[derive(Debug)]
pub enum Device {}

/// Where memory is, at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Location {
    /// Memory that the processor can address.
    Host,
    /// The memory of the CUDA device with this ordinal.
    Cuda(u32),
}

impl Visibility for Private {
    const EXPOSED: bool = false;
}

impl Visibility for Exposed {
    const EXPOSED: bool = true;
}

impl Place for Host {
    const ON_DEVICE: bool = false;
}

impl Place for Device {
    const ON_DEVICE: bool = true;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Private {}
    impl Sealed for super::Exposed {}
    impl Sealed for super::Host {}
    impl Sealed for super::Device {}
}
