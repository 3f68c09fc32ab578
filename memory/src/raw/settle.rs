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
pub struct Settler<T = RawBuffer>(Arc<Mutex<Slot<T>>>);

/// The caller's end of a buffer that is returned later.
#[derive(Debug)]
pub struct Pending<T = RawBuffer>(Arc<Mutex<Slot<T>>>);

#[derive(Debug)]
struct Slot<T> {
    buffer: Option<T>,
    ended: bool,
    waiter: Option<Waker>,
}

/// The two ends through which a buffer returns after its operation has failed.
pub fn settlement<T>() -> (Settler<T>, Pending<T>) {
    let slot = Arc::new(Mutex::new(Slot {
        buffer: None,
        ended: false,
        waiter: None,
    }));
    (Settler(slot.clone()), Pending(slot))
}

impl<T> Settler<T> {
    /// Hands over the buffer, or drops it if the caller has gone.
    pub fn settle(self, buffer: T) {
        lock(&self.0).buffer = Some(buffer);
    }
}

impl<T> Drop for Settler<T> {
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

impl<T> Pending<T> {
    pub(crate) fn poll(&self, context: &Context<'_>) -> Poll<Option<T>> {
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
