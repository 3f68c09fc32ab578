//! The served path moves host memory, so GPU memory goes through a copy on the host at each end.

use memory::cuda::Gpu;
use memory::cuda::engine::Extent;
use memory::engine::{RawBuffer, RawPool, Segment, into_raw};
use memory::{Error, ErrorKind, Location, Result};

use crate::direct::Direction;
use crate::engine::slab::Id;
use crate::engine::state::{Deferred, State, Step};

/// The initiator's side. While the transfer runs, its entry's buffer is the host copy.
#[derive(Default)]
pub(super) struct StagedLease {
    lease: Option<RawBuffer>,
    copied: bool,
}

/// The owner's side: the bytes of one request.
#[derive(Default)]
pub(super) struct StagedSegments(Vec<u8>);

impl StagedLease {
    /// Whether the entry's buffer is on the host, with a put's bytes in it.
    #[inline]
    pub fn begin(&mut self, state: &mut State, me: Id, direction: Direction) -> Result<bool> {
        let entry = &mut state.operations[me];
        if entry.buffer().location() != Location::Host {
            self.lease = entry.buffer.replace(into_raw(zeroed(entry.bytes)?));
            if direction == Direction::Put {
                self.copy(state, me, direction)?;
            }
        }
        Ok(!state.operations[me].on_gpu)
    }

    /// The peer's part is done. A get's bytes have yet to go to the GPU.
    #[inline]
    pub fn end(&mut self, state: &mut State, me: Id, direction: Direction) -> Result<Step> {
        if self.lease.is_none() || self.copied {
            return Ok(Step::Done);
        }
        self.copy(state, me, direction).map(|()| Step::Wait)
    }

    /// Gives the entry of a settled transfer its lease back.
    #[inline]
    pub fn restore(&mut self, state: &mut State, me: Id) {
        if let Some(lease) = std::mem::take(self).lease {
            let staged = state.operations[me].buffer.replace(lease);
            state.deferred.extend(staged.map(Deferred::Buffer));
        }
    }

    fn copy(&mut self, state: &mut State, me: Id, direction: Direction) -> Result<()> {
        let lease = self.lease.as_ref().expect("the transfer is staged");
        let gpu = gpu_at(lease.location())?;
        let [device, host] = [lease, state.operations[me].buffer()]
            .map(|buffer| Extent::of_buffer(gpu.ordinal(), buffer, 0..buffer.len()));
        let (source, target) = match direction {
            Direction::Get => (host, device),
            Direction::Put => (device, host),
        };
        self.copied = true;
        // SAFETY: the operation keeps both buffers until it has settled.
        unsafe { state.copy_on_gpu(me, &gpu, source, target) }
    }
}

impl StagedSegments {
    /// Room for a read of `len` bytes.
    pub fn zeroed(len: usize) -> Result<Self> {
        zeroed(len).map(Self)
    }

    /// The bytes of a write.
    pub fn of(data: &[u8]) -> Self {
        Self(data.to_vec())
    }

    /// The first byte, unless nothing is staged.
    pub fn start(&mut self) -> Option<*mut u8> {
        (!self.0.is_empty()).then_some(self.0.as_mut_ptr())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Copies between these bytes and `segments` of the device pool that `me` holds.
    ///
    /// # Safety
    /// The segments are inside that pool, which is exposed, and `me` keeps `self` until it settles.
    pub unsafe fn copy(
        &mut self,
        state: &mut State,
        me: Id,
        direction: Direction,
        segments: impl Iterator<Item = Segment>,
    ) -> Result<()> {
        let pool = pool_of(state, me);
        let spans = segments.map(|segment| (pool.address(segment), segment.len));
        let device = Extent::of_spans(pool.location(), spans);
        let host = Extent::of_spans(Location::Host, [(self.0.as_mut_ptr(), self.0.len())]);
        let gpu = gpu_at(pool.location())?;
        let (source, target) = match direction {
            Direction::Get => (device, host),
            Direction::Put => (host, device),
        };
        // SAFETY: the caller's promise.
        unsafe { state.copy_on_gpu(me, &gpu, source, target) }
    }
}

/// The pool that an operation serves.
pub(super) fn pool_of(state: &State, me: Id) -> &RawPool {
    let mapped = state.operations[me].mapped.as_ref();
    mapped.expect("it holds the pool").pool()
}

/// The GPU of a device pool or lease that the worker has admitted.
fn gpu_at(location: Location) -> Result<Gpu> {
    let Location::Cuda(ordinal) = location else {
        let text = "the memory is not on a GPU";
        return Err(Error::new(ErrorKind::Unsupported, text));
    };
    Gpu::new(ordinal)
}

/// Fresh pages cost nothing until the transfer touches them, which is outside this call.
fn zeroed(len: usize) -> Result<Vec<u8>> {
    memory::engine::zeroed(len, "to stage GPU memory")
}
