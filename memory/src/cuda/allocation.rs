//! Memory that the driver allocates or pins.
//!
//! Dropping any of it may wait for all the GPU's work. A pool therefore drops it on the cleanup
//! thread.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use super::context::{Context, Stream};
use super::driver::{HOST_ALLOC_MAPPED, REGISTER_MAPPED, REGISTER_PORTABLE};
use crate::error::{Error, ErrorKind, Result};
use crate::raw::raw_pool::Region;

/// The driver packs smaller allocations together, and a peer that maps one gets its neighbours.
const GRANULE: usize = 2 << 20;

/// Device memory that a CUDA IPC handle can share.
pub(super) struct Allocation {
    context: Context,
    pub address: u64,
    len: usize,
}

/// Page-locked host memory that a kernel can address.
pub(super) struct Staging {
    context: Context,
    pub start: *mut u8,
    pub address: u64,
}

/// A pool's host memory, page-locked until this is dropped.
pub(super) struct Pinned {
    context: Context,
    start: *mut c_void,
    address: u64,
}

// SAFETY: these are addresses that the driver accepts on any thread.
unsafe impl Send for Staging {}
// SAFETY: as above.
unsafe impl Send for Pinned {}
// SAFETY: as above, and nothing changes through a shared reference.
unsafe impl Sync for Pinned {}

impl Allocation {
    pub fn new(context: Context, len: usize) -> Result<Self> {
        let (mut address, len) = (0, len.next_multiple_of(GRANULE));
        let what = format!("allocate {len} bytes on GPU {}", context.ordinal);
        // SAFETY: the pointer is to a live integer.
        context.call(&what, |driver| unsafe {
            (driver.cuMemAlloc_v2)(&mut address, len)
        })?;
        Ok(Self {
            context,
            address,
            len,
        })
    }

    /// Blocks until every byte is zero.
    pub fn clear(&self) -> Result<()> {
        let stream = Stream::new(self.context)?;
        // SAFETY: the range is this allocation, and the stream is waited for below.
        self.context.call("clear GPU memory", |driver| unsafe {
            (driver.cuMemsetD8Async)(self.address, 0, self.len, stream.handle)
        })?;
        stream.synchronize()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours and its last user has gone.
        self.context.release("free GPU memory", |driver| unsafe {
            (driver.cuMemFree_v2)(self.address)
        });
    }
}

impl Staging {
    pub fn new(context: Context, len: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: the pointer is to a live pointer.
        context.call("allocate pinned host memory", |driver| unsafe {
            (driver.cuMemHostAlloc)(&mut start, len, HOST_ALLOC_MAPPED)
        })?;
        let mut staging = Self {
            context,
            start: start.cast(),
            address: 0,
        };
        staging.address = device_address(context, start)?;
        Ok(staging)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours and its last user has gone.
        self.context
            .release("free pinned host memory", |driver| unsafe {
                (driver.cuMemFreeHost)(self.start.cast())
            });
    }
}

impl Pinned {
    /// # Safety
    /// The regions lie in order in one mapping, which outlives the value.
    pub unsafe fn new(context: Context, regions: &[Region]) -> Result<Self> {
        let (first, last) = (regions[0], regions[regions.len() - 1]);
        let start = first.start.as_ptr().cast::<c_void>();
        let len = last.start.addr().get() + last.len - start.addr();
        let what = format!("pin {len} bytes of host memory");
        // SAFETY: the caller's promise.
        context.call(&what, |driver| unsafe {
            (driver.cuMemHostRegister_v2)(start, len, REGISTER_PORTABLE | REGISTER_MAPPED)
        })?;
        let mut pinned = Self {
            context,
            start,
            address: 0,
        };
        pinned.address = device_address(context, start)?;
        Ok(pinned)
    }

    /// Where kernels of GPU `ordinal` find `region`, if it was pinned for that GPU.
    pub fn address(&self, ordinal: u32, region: &Region) -> Option<u64> {
        (ordinal == self.context.ordinal)
            .then(|| self.address + (region.start.addr().get() - self.start.addr()) as u64)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: `new` registered this address, which is still mapped.
        self.context.release("unpin host memory", |driver| unsafe {
            (driver.cuMemHostUnregister)(self.start)
        });
    }
}

/// A region of device memory in the form that a pool takes. The host never follows the pointer.
pub(super) fn device_region(address: u64, len: usize) -> Result<NonNull<[u8]>> {
    NonNull::new(ptr::with_exposed_provenance_mut(address as usize))
        .map(|start| NonNull::slice_from_raw_parts(start, len))
        .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "a GPU address is null"))
}

fn device_address(context: Context, start: *mut c_void) -> Result<u64> {
    let mut address = 0;
    // SAFETY: the pointer is to a live integer, and the driver checks `start`.
    context.call("map host memory on the GPU", |driver| unsafe {
        (driver.cuMemHostGetDevicePointer_v2)(&mut address, start, 0)
    })?;
    Ok(address)
}
