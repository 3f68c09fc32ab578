//! Takes memory and events from cudarc.

use std::ptr::NonNull;

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtrMut, DriverError};

use super::allocation::device_region;
use super::driver::{Status, driver};
use super::event::Event;
use super::gpu::{Gpu, bind};
use crate::adopt::blocks_of;
use crate::error::{Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::layout::Layout;
use crate::marker::{Device, Location, Visibility};
use crate::pool::{Pool, pool_from_raw};
use crate::raw::raw_pool::RawPool;

impl Gpu {
    /// Makes a pool of cudarc slices, one for each region, without a copy. It blocks until the
    /// work already queued on them has ended. With `None` for a layout it is a
    /// [tensor set](Pool::from_tensors).
    ///
    /// cudarc allocates in stream order, and CUDA gives such memory no IPC handle. Peers then use
    /// another path than the direct one, so prefer [`pool`](Self::pool) for what they read.
    pub fn pool_from_slices<V: Visibility, T: 'static>(
        &self,
        layout: impl Into<Option<Layout>>,
        mut slices: Vec<CudaSlice<T>>,
    ) -> Result<Pool<V, Device>, Failure<Vec<CudaSlice<T>>>> {
        let regions = slices
            .iter_mut()
            .map(|slice| self.settle(slice))
            .collect::<Result<Vec<_>>>()
            .and_then(|regions| Ok((blocks_of(layout.into(), &regions)?, regions)));
        let location = Location::Cuda(self.ordinal());
        match regions {
            // SAFETY: each slice owns its device memory, and the pool owns the slices.
            Ok((blocks, regions)) => Ok(unsafe {
                pool_from_raw(RawPool::adopt(
                    blocks,
                    location,
                    &regions,
                    true,
                    Box::new(slices),
                ))
            }),
            Err(error) => Err(Failure::new(error, slices)),
        }
    }

    fn settle<T>(&self, slice: &mut CudaSlice<T>) -> Result<NonNull<[u8]>> {
        if slice.context().cu_ctx().cast() != self.0.context.handle.0 {
            let text = format!("a slice is not of GPU {}'s primary context", self.ordinal());
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let (_bound, stream, len) = (bind(self)?, slice.stream().clone(), slice.num_bytes());
        // This makes `stream` wait for the slice's uses on other streams.
        let (address, _) = slice.device_ptr_mut(&stream);
        checked(stream.synchronize(), "wait for a slice's stream")?;
        match len {
            0 => Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0)),
            _ => device_region(address, len),
        }
    }
}

impl Event {
    /// Marks the work that has been queued on `stream` so far. Like any cudarc call, this makes
    /// the stream's context current on this thread.
    #[doc(alias = "cuEventRecord")]
    pub fn record(stream: &CudaStream) -> Result<Self> {
        checked(stream.record_event(None), "record a CUDA event").map(Self::from)
    }
}

impl From<CudaEvent> for Event {
    fn from(event: CudaEvent) -> Self {
        // SAFETY: the value owns its event. One that was never recorded counts as having happened,
        // and the driver refuses to query one that is being captured.
        unsafe { Self::from_raw(event.cu_event().cast(), event) }
    }
}

fn checked<T>(result: Result<T, DriverError>, what: &str) -> Result<T> {
    result.or_else(|error| Err(driver()?.error(Status(error.0 as u32), what)))
}
