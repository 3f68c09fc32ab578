//! Orders transfers after the application's own work on the GPU.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::driver::Handle;
use super::gpu::Gpu;
use crate::error::Result;
use crate::lease::{Lease, SharedLease};
use crate::marker::{Device, Location, Visibility};
use crate::raw::cleanup::defer;
use crate::raw::dependency::{Action, Dependency};
use crate::raw::exit::unless_exiting;
use crate::raw::raw_lease::RawLease;
use crate::split::Piece;

/// A point in a CUDA stream that transfers can wait for. Clones are the same event.
///
/// Give it to [`Lease::wait_for`] when kernels still use the lease's blocks.
#[derive(Clone)]
#[doc(alias = "CUevent")]
pub struct Event(Arc<Recorded>);

struct Recorded {
    handle: Handle,
    happened: AtomicBool,
    owner: Option<Box<dyn Send + Sync>>,
}

struct EventDependency {
    event: Event,
    gpu: Gpu,
}

impl Event {
    /// Wraps a `CUevent` or `cudaEvent_t`, such as PyTorch's `Event.cuda_event`. `owner` keeps it
    /// alive, and is dropped, on any thread, when nothing waits for it any more.
    ///
    /// # Safety
    /// The event has been recorded outside any graph capture, and is valid until `owner` is
    /// dropped.
    pub unsafe fn from_raw(event: *mut c_void, owner: impl Send + Sync + 'static) -> Self {
        Self(Arc::new(Recorded {
            handle: Handle(event),
            happened: AtomicBool::new(false),
            owner: Some(Box::new(owner)),
        }))
    }
}

crate::impl_debug!(Event, |it| handle = it.0.handle.0);

impl Drop for Recorded {
    fn drop(&mut self) {
        let owner = self.owner.take();
        defer(move || unless_exiting(move || drop(owner)));
    }
}

impl Dependency for EventDependency {
    fn is_open(&self) -> Result<bool> {
        let (event, context) = (&self.event.0, &self.gpu.0.context);
        if event.happened.load(Ordering::Acquire) {
            return Ok(true);
        }
        let _bound = context.bind()?;
        // SAFETY: the event's owner keeps it valid.
        let status = unsafe { (context.driver.cuEventQuery)(event.handle) };
        let happened = context.driver.finished(status, "wait for a CUDA event")?;
        event.happened.fetch_or(happened, Ordering::Release);
        Ok(happened)
    }

    fn then(self: Arc<Self>, action: Action) {
        self.gpu.0.watch(self.clone(), action);
    }
}

impl<V: Visibility> Lease<V, Device> {
    /// Holds back every transfer of this lease until `event` has happened. No thread blocks for
    /// that. If the lease is dropped first, its blocks stay taken until then.
    #[doc(alias = "cuStreamWaitEvent")]
    pub fn wait_for(&mut self, event: &Event) -> Result<()> {
        wait_for(&mut self.raw, event)
    }
}

impl<V: Visibility> SharedLease<V, Device> {
    /// Like [`Lease::wait_for`], for this clone and those made from it.
    pub fn wait_for(&mut self, event: &Event) -> Result<()> {
        wait_for(&mut self.raw, event)
    }
}

impl<V: Visibility> Piece<V, Device> {
    /// Like [`Lease::wait_for`], for this piece alone, such as one layer that a kernel is writing.
    /// If the piece is dropped first, [`Split::join`](crate::Split::join) waits for the event.
    pub fn wait_for(&mut self, event: &Event) -> Result<()> {
        wait_for(&mut self.raw, event)
    }
}

fn wait_for(lease: &mut RawLease, event: &Event) -> Result<()> {
    if let Location::Cuda(ordinal) = lease.pool().location() {
        lease.add_dependency(Arc::new(EventDependency {
            event: event.clone(),
            gpu: Gpu::new(ordinal)?,
        }));
    }
    Ok(())
}
