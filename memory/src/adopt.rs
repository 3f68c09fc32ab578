//! Pools of memory that was allocated elsewhere, and taking it back.

use std::any::type_name;
use std::future::poll_fn;
use std::ptr::NonNull;

use crate::error::{Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::foreign::Memory;
use crate::layout::Layout;
use crate::marker::{Host, Location, Place, Visibility};
use crate::pool::{Pool, raw_pool};
use crate::raw::geometry::Geometry;
use crate::raw::raw_pool::RawPool;
use crate::raw::table::Table;

impl<V: Visibility> Pool<V, Host> {
    /// Makes a pool of memory allocated elsewhere, one value for each region, without a copy.
    /// Peers cannot map it, so the direct path only reads it, and only if it is exported to read.
    pub fn from_memory<M: Memory>(
        layout: Layout,
        regions: Vec<M>,
    ) -> Result<Self, Failure<Vec<M>>> {
        Self::own(Some(layout), regions)
    }

    /// Makes a *tensor set* without a copy: a pool whose block `i` is all of `tensors[i]`, whatever
    /// its size. It is one registration, one export and one import.
    ///
    /// [`block_range`](Self::block_range) tells each size, and the [`layout`](Self::layout) only
    /// their number. Its leases take no window but [`Window::bytes`](crate::Window::bytes).
    pub fn from_tensors<M: Memory>(tensors: Vec<M>) -> Result<Self, Failure<Vec<M>>> {
        Self::own(None, tensors)
    }

    fn own<M: Memory>(layout: Option<Layout>, mut owners: Vec<M>) -> Result<Self, Failure<Vec<M>>> {
        let is_writable = owners.iter().all(Memory::is_writable);
        let regions: Vec<_> = owners.iter_mut().map(Memory::bytes).collect();
        match blocks_of(layout, &regions) {
            // SAFETY: `Memory` vouches for each region, and moving the vector moves no value.
            Ok(blocks) => Ok(Self::wrap(unsafe {
                let owner = Box::new(owners);
                RawPool::adopt(blocks, Location::Host, &regions, is_writable, owner)
            })),
            Err(error) => Err(Failure::new(error, owners)),
        }
    }
}

impl<V: Visibility, P: Place> Pool<V, P> {
    /// Makes a pool of foreign pointers, such as a framework's tensors. `owner` keeps them alive, and
    /// is dropped, on any thread, when no lease, registration or peer can use them any more.
    ///
    /// With `None` for a layout it is a [tensor set](Self::from_tensors), with a block for each region.
    ///
    /// # Safety
    /// The regions are disjoint, initialised, readable and writable memory at `location` until
    /// `owner` is dropped. Other code may read a block only while no transfer writes it, and write
    /// one only while it holds the block's [`Lease`](crate::Lease) and no reference into it.
    pub unsafe fn from_raw_parts(
        layout: impl Into<Option<Layout>>,
        location: Location,
        regions: &[NonNull<[u8]>],
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let blocks = blocks_of(layout.into(), regions)?;
        if P::ON_DEVICE == (location == Location::Host) {
            let text = format!("a pool of this type cannot hold {location:?} memory");
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        // SAFETY: the caller's promise, and the blocks are those of the regions.
        Ok(Self::wrap(unsafe {
            RawPool::adopt(blocks, location, regions, true, Box::new(owner))
        }))
    }

    /// Gives up this handle, and resolves to what the pool adopted once every other handle, lease,
    /// registration and export has gone. `T` is the vector or the owner that it was made from.
    ///
    /// Another `T` is a `Mismatch`, and a second claim `Busy`; both give the handle back. If a peer
    /// never let go of an export, the memory stays allocated for good, and the error is `PeerLost`.
    ///
    /// Cancel safe: dropping the future frees the memory when it would have come back.
    pub async fn reclaim<T: 'static>(self) -> Result<T, Failure<Self>> {
        let pending = match raw_pool(&self).claim_owner::<T>() {
            Ok(pending) => pending,
            Err(error) => {
                let error = error.context(format!("cannot reclaim a {}", type_name::<T>()));
                return Err(Failure::new(error, self));
            }
        };
        drop(self);
        let owner = poll_fn(|context| pending.poll(context)).await;
        let owner = owner.and_then(|owner| owner.downcast().ok());
        owner.map(|owner| *owner).ok_or_else(|| {
            let text = "the memory is kept for good: a peer never acknowledged its revocation";
            Failure::settling_or_lost(Error::new(ErrorKind::PeerLost, text), async { None })
        })
    }
}

/// Does all that can fail before a pool takes these regions, so that their owner can be given back.
pub(crate) fn blocks_of(
    layout: Option<Layout>,
    regions: &[NonNull<[u8]>],
) -> Result<(Geometry, Table)> {
    let geometry = geometry_of(layout, regions)?;
    Table::new(geometry.layout().blocks()).map(|table| (geometry, table))
}

/// Checks that these regions can hold `layout`, or with none, makes each a tensor.
fn geometry_of(layout: Option<Layout>, regions: &[NonNull<[u8]>]) -> Result<Geometry> {
    let sizes = regions.iter().map(|region| region.len());
    let Some(layout) = layout else {
        return Geometry::tensors(sizes);
    };
    layout.check_usable()?;
    let (count, needed) = (layout.regions(), layout.region_bytes());
    let (given, smallest) = (regions.len(), sizes.min().unwrap_or(0));
    if given != count || smallest < needed {
        let text = format!(
            "the layout needs {count} regions of {needed} bytes, but was given {given}, the smallest of {smallest}"
        );
        return Err(Error::new(ErrorKind::Mismatch, text));
    }
    Ok(Geometry::uniform(layout))
}
