//! Memory that the driver allocates or pins.
//!
//! Dropping any of it may wait for all the GPU's work. A pool therefore drops it on the cleanup
//! thread.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use super::context::{Context, Owned, Stream};
use super::driver::{HOST_ALLOC_MAPPED, REGISTER_MAPPED, REGISTER_PORTABLE};
use crate::error::{Error, ErrorKind, Result};
use crate::raw::raw_pool::Region;

/// The driver packs smaller allocations together, and a peer that maps one gets its neighbours.
const GRANULE: usize = 2 << 20;

/// Page-locked host memory that a kernel can address.
pub(super) struct Pinned {
    memory: Owned<*mut c_void>,
    pub address: u64,
}

/// Device memory that a CUDA IPC handle can share.
pub(super) fn allocate(context: Context, len: usize) -> Result<Owned<u64>> {
    let len = len.next_multiple_of(GRANULE);
    let what = format!("allocate {len} bytes on GPU {}", context.ordinal);
    // SAFETY: the pointer is to a live integer, and a pool or a launch slot keeps the memory.
    unsafe {
        context.create(&what, context.driver.cuMemFree_v2, |driver, address| {
            (driver.cuMemAlloc_v2)(address, len)
        })
    }
}

/// Like [`allocate`], and blocks until every byte is zero.
pub(super) fn allocate_zeroed(context: Context, len: usize) -> Result<Owned<u64>> {
    let (memory, stream) = (allocate(context, len)?, Stream::new(context)?);
    // SAFETY: the range is this allocation, and the stream is waited for below.
    context.call("clear GPU memory", |driver| unsafe {
        (driver.cuMemsetD8Async)(memory.raw, 0, len.next_multiple_of(GRANULE), stream.raw)
    })?;
    stream.synchronize().map(|()| memory)
}

impl Pinned {
    pub fn allocate(context: Context, len: usize) -> Result<Self> {
        let free = context.driver.cuMemFreeHost;
        // SAFETY: the pointer is to a live pointer, and a launch slot keeps the memory.
        Self::map(unsafe {
            context.create("allocate pinned host memory", free, |driver, start| {
                (driver.cuMemHostAlloc)(start, len, HOST_ALLOC_MAPPED)
            })?
        })
    }

    /// Pins a pool's memory until the value is dropped.
    ///
    /// # Safety
    /// The regions lie in order in one mapping, which outlives the value.
    pub unsafe fn register(context: Context, regions: &[Region]) -> Result<Self> {
        let (first, last) = (regions[0], regions[regions.len() - 1]);
        let len = last.start.addr().get() + last.len - first.start.addr().get();
        let what = format!("pin {len} bytes of host memory");
        let unpin = context.driver.cuMemHostUnregister;
        // SAFETY: the caller's promise.
        Self::map(unsafe {
            context.create(&what, unpin, |driver, start| {
                *start = first.start.as_ptr().cast();
                (driver.cuMemHostRegister_v2)(*start, len, REGISTER_PORTABLE | REGISTER_MAPPED)
            })?
        })
    }

    fn map(memory: Owned<*mut c_void>) -> Result<Self> {
        let (context, mut address) = (memory.context, 0);
        // SAFETY: the pointer is to a live integer, and the memory is page-locked.
        context.call("map host memory on the GPU", |driver| unsafe {
            (driver.cuMemHostGetDevicePointer_v2)(&mut address, memory.raw, 0)
        })?;
        Ok(Self { memory, address })
    }

    pub fn start(&self) -> *mut u8 {
        self.memory.raw.cast()
    }

    /// Where kernels of GPU `ordinal` find `region`, if it was pinned for that GPU.
    pub fn address(&self, ordinal: u32, region: &Region) -> Option<u64> {
        (ordinal == self.memory.context.ordinal)
            .then(|| self.address + (region.start.addr().get() - self.start().addr()) as u64)
    }
}

/// A region of device memory in the form that a pool takes. The host never follows the pointer.
pub(super) fn device_region(address: u64, len: usize) -> Result<NonNull<[u8]>> {
    NonNull::new(ptr::with_exposed_provenance_mut(address as usize))
        .map(|start| NonNull::slice_from_raw_parts(start, len))
        .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "a GPU address is null"))
}
