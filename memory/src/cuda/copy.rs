use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use super::extent::Extent;
use super::gpu::{Gpu, start_copy};
use crate::buffer::{Buffer, BufferMut, from_raw, into_raw};
use crate::error::Result;
use crate::failure::Failure;
use crate::raw::raw_buffer::RawBuffer;
use crate::raw::sync::lock;

/// A copy by a GPU, from [`Gpu::copy`]. It resolves to its source and its target.
///
/// Cancel safe: the copy goes on if this is dropped, and both buffers are dropped when it ends.
#[derive(Debug)]
#[must_use = "the copy runs anyway, but its buffers and its error are lost"]
pub struct Copying<S, T> {
    raw: RawCopy,
    buffers: PhantomData<fn() -> (S, T)>,
}

/// A [`Copying`] without its types.
#[derive(Debug)]
pub struct RawCopy(Arc<Mutex<CopyState>>);

#[derive(Debug)]
struct CopyState {
    buffers: Option<[RawBuffer; 2]>,
    outcome: Option<Result<()>>,
    waiter: Option<Waker>,
}

impl Gpu {
    /// Copies `source` into `target`, which holds as many bytes: host to device, device to host,
    /// or within the device. At least one is a lease of this GPU's memory or of a pool pinned for
    /// it.
    ///
    /// The copy starts now, or once the events that its leases wait for have happened. It is one
    /// kernel launch however the blocks are scattered; host memory that is not pinned is staged,
    /// 2 MiB a launch. When it resolves, the bytes are visible to work on any stream.
    #[doc(alias = "cuMemcpy")]
    pub fn copy<S: Buffer, T: BufferMut>(&self, source: S, target: T) -> Copying<S, T> {
        Copying {
            // SAFETY: the target is a `BufferMut`.
            raw: unsafe { RawCopy::start(self, into_raw(source), into_raw(target)) },
            buffers: PhantomData,
        }
    }
}

impl RawCopy {
    /// As [`Gpu::copy`].
    ///
    /// # Safety
    /// The target may be written.
    pub unsafe fn start(gpu: &Gpu, source: RawBuffer, target: RawBuffer) -> Self {
        let shared = Arc::new(Mutex::new(CopyState {
            buffers: Some([source, target]),
            outcome: None,
            waiter: None,
        }));
        advance(gpu, &shared);
        Self(shared)
    }

    /// Gives the outcome, the source and the target, once. Until then, `waker` is woken at the end.
    pub fn poll(&self, waker: &Waker) -> Option<(Result<()>, [RawBuffer; 2])> {
        let waker = waker.clone();
        let mut state = lock(&self.0);
        let ended = state.outcome.take();
        let ended = ended.and_then(|outcome| Some((outcome, state.buffers.take()?)));
        let replaced = ended.is_none().then(|| state.waiter.replace(waker));
        drop((state, replaced));
        ended
    }
}

impl<S: Buffer, T: BufferMut> Future for Copying<S, T> {
    type Output = Result<(S, T), Failure<(S, T)>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some((outcome, [source, target])) = self.raw.poll(context.waker()) else {
            return Poll::Pending;
        };
        // SAFETY: `Gpu::copy` erased these types, and the GPU has finished with both buffers.
        let buffers = unsafe { (from_raw(source), from_raw(target)) };
        Poll::Ready(match outcome {
            Ok(()) => Ok(buffers),
            Err(error) => Err(Failure::new(error, buffers)),
        })
    }
}

fn advance(gpu: &Gpu, shared: &Arc<Mutex<CopyState>>) {
    if let Err(error) = start_when_ready(gpu, shared) {
        finish(shared, Err(error));
    }
}

fn start_when_ready(gpu: &Gpu, shared: &Arc<Mutex<CopyState>>) -> Result<()> {
    let (state, shared) = (lock(shared), shared.clone());
    let Some(buffers) = &state.buffers else {
        return Ok(());
    };
    for buffer in buffers {
        if !buffer.is_ready()? {
            let gpu = gpu.clone();
            buffer.when_ready(move || advance(&gpu, &shared));
            return Ok(());
        }
    }
    let [source, target] = buffers
        .each_ref()
        .map(|buffer| Extent::of_buffer(gpu.ordinal(), buffer, 0..buffer.len()));
    drop(state);
    // SAFETY: the callback keeps the buffers, which leave only once there is an outcome.
    unsafe { start_copy(gpu, source, target, move |outcome| finish(&shared, outcome)) }
}

fn finish(shared: &Mutex<CopyState>, outcome: Result<()>) {
    let mut state = lock(shared);
    state.outcome = Some(outcome);
    let waiter = state.waiter.take();
    drop(state);
    if let Some(waker) = waiter {
        waker.wake();
    }
}
