use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use super::raw_buffer::RawBuffer;
use super::sync::lock;

/// The buffer of a failed operation.
#[derive(Debug)]
pub enum Returned {
    /// The native library has let go of it.
    Now(RawBuffer),
    /// The driver keeps it until it has settled.
    Later(Pending),
}

/// The driver's end of a buffer that is returned later.
///
/// Dropping it tells the other end that the buffer will never come. Both that and
/// [`settle`](Self::settle) wake a task, so do them with no lock held.
#[derive(Debug)]
pub struct Settler(Arc<Mutex<Slot>>);

/// The caller's end of a buffer that is returned later.
#[derive(Debug)]
pub struct Pending(Arc<Mutex<Slot>>);

#[derive(Debug, Default)]
struct Slot {
    buffer: Option<RawBuffer>,
    ended: bool,
    waiter: Option<Waker>,
}

/// The two ends through which a buffer returns after its operation has failed.
pub fn settlement() -> (Settler, Pending) {
    let slot = Arc::<Mutex<Slot>>::default();
    (Settler(slot.clone()), Pending(slot))
}

impl Settler {
    /// Hands over the buffer, or drops it if the caller has gone.
    pub fn settle(self, buffer: RawBuffer) {
        lock(&self.0).buffer = Some(buffer);
    }
}

impl Drop for Settler {
    fn drop(&mut self) {
        let mut slot = lock(&self.0);
        slot.ended = true;
        let waiter = slot.waiter.take();
        drop(slot);
        if let Some(waker) = waiter {
            waker.wake();
        }
    }
}

impl Pending {
    pub(crate) fn poll(&self, context: &Context<'_>) -> Poll<Option<RawBuffer>> {
        let waker = context.waker().clone();
        let mut slot = lock(&self.0);
        if slot.ended {
            return Poll::Ready(slot.buffer.take());
        }
        let replaced = slot.waiter.replace(waker);
        drop((slot, replaced));
        Poll::Pending
    }
}
