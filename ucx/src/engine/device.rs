//! What GPU memory adds to a worker: its context, CUDA events, mappings and copies.

use std::sync::Weak;

use memory::cuda::Gpu;
use memory::cuda::engine::{DeviceHandle, DeviceMapping, Drain, Extent, start_copy};
use memory::engine::{Geometry, RawBuffer, defer};
use memory::{Error, ErrorKind, Location, Result};

use super::key::GpuMap;
use super::slab::Id;
use super::state::{Shared, State};
use super::table::Topic;
use crate::native::Completion;

impl Shared {
    /// Prepares for memory at `location`. The first time for a GPU, this blocks to open it.
    pub fn admit_location(&self, location: Location) -> Result<()> {
        let Location::Cuda(ordinal) = location else {
            return Ok(());
        };
        let gpu = Gpu::new(ordinal)?;
        if !self.settings.cuda {
            return Err(no_cuda());
        }
        self.use_gpu(gpu);
        Ok(())
    }
}

impl State {
    /// Whether an operation's buffer may be used yet. If not, it is scheduled when that changes.
    #[inline]
    pub fn buffer_is_ready(&self, id: Id) -> Result<bool> {
        match &self.operations[id].buffer {
            Some(buffer) if buffer.location() != Location::Host => self.lease_is_ready(id),
            _ => Ok(true),
        }
    }

    fn lease_is_ready(&self, id: Id) -> Result<bool> {
        let (buffer, shared) = (self.operations[id].buffer(), self.shared.clone());
        if !self.bound {
            // Its pool was never registered, so the GPU is opened now, on a thread that may wait.
            let location = buffer.location();
            defer(move || {
                let admitted = shared
                    .upgrade()
                    .map(|shared| shared.admit_location(location));
                with_state(&shared, |state| match admitted {
                    Some(Ok(())) if state.bound => state.operations.schedule(id),
                    Some(Err(error)) => state.fail(id, error),
                    _ => state.fail(id, no_context()),
                });
            });
            return Ok(false);
        }
        let ready = buffer.is_ready()?;
        if !ready {
            buffer.when_ready(move || with_state(&shared, |state| state.operations.schedule(id)));
        }
        Ok(ready)
    }

    /// Starts a copy on a GPU as an outstanding request of `me`, which is stepped at its end.
    ///
    /// # Safety
    /// As for [`start_copy`], with memory that `me` keeps until it has settled.
    pub unsafe fn copy_on_gpu(
        &mut self,
        me: Id,
        gpu: &Gpu,
        source: Extent,
        target: Extent,
    ) -> Result<()> {
        // A strong reference, so that the table outlives the copy whatever else is dropped.
        let shared = self.shared.upgrade().ok_or_else(Self::stopped)?;
        let done = move |outcome: Result<()>| {
            let mut state = shared.lock();
            let entry = &mut state.operations[me];
            entry.outstanding -= 1;
            entry.on_gpu = false;
            match outcome {
                Ok(()) => state.step(me),
                Err(error) => {
                    if let Some(operation) = entry.machine.as_mut() {
                        operation.completed(&Completion::failure(me.0));
                    }
                    state.fail(me, error);
                }
            }
        };
        // SAFETY: the caller's promise, and an operation with a request outstanding cannot settle.
        unsafe { start_copy(gpu, source, target, done) }?;
        let entry = &mut self.operations[me];
        entry.outstanding += 1;
        entry.on_gpu = true;
        Ok(())
    }

    /// Maps a granted GPU pool on the cleanup thread. The key's import waits for the outcome.
    pub fn start_mapping(&mut self, key: Id, handle: &DeviceHandle, geometry: &Geometry) {
        self.keys[key].gpu_map = GpuMap::Opening;
        let shared = self.shared.clone();
        DeviceMapping::open(handle, geometry, move |outcome| {
            with_state(&shared, |state| {
                if let Some(each) = state.keys.get_mut(key)
                    && each.life.error().is_none()
                {
                    each.gpu_map = GpuMap::Opened(outcome);
                    state.operations.notify(Topic::Key(key));
                }
            })
        });
    }

    /// Whether the GPU has ended the copies of requests that will never complete. Call this only
    /// once UCX can start no more.
    pub fn gpu_has_drained(&self) -> bool {
        !self.bound || self.orphaned_copies.get_or_init(Drain::start).is_done()
    }
}

/// The GPU that holds a buffer which is ready, unless that is on the host.
pub(super) fn gpu_of(buffer: &RawBuffer) -> Result<Option<Gpu>> {
    match buffer.location() {
        Location::Cuda(ordinal) => Gpu::new(ordinal).map(Some),
        _ => Ok(None),
    }
}

fn with_state(shared: &Weak<Shared>, call: impl FnOnce(&mut State)) {
    if let Some(shared) = shared.upgrade() {
        call(&mut shared.lock());
    }
}

/// Without its CUDA module, UCX would treat a device address as the host's.
#[cold]
pub(super) fn no_cuda() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "this UCX context cannot handle GPU memory: use a UCX built with CUDA, and if TLS is set, \
         list cuda_copy in it",
    )
}

#[cold]
fn no_context() -> Error {
    Error::new(ErrorKind::Native, "cannot use the GPU's context")
}
