//! Futures that are polled only when they have been woken, so that a lost wake-up shows as a hang.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

/// A waker that only remembers having been woken. It starts so.
#[derive(Debug)]
pub struct Flag(AtomicBool);

/// A future, and whether it has been woken.
pub struct Task<T> {
    future: Pin<Box<dyn Future<Output = T>>>,
    flag: Arc<Flag>,
}

impl Flag {
    /// A flag that is set.
    pub fn new() -> Arc<Self> {
        Arc::new(Self(true.into()))
    }

    /// Whether it has been woken since it was last taken.
    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Clears it, and says whether it was set.
    pub fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl<T> Task<T> {
    /// A task that is ready for its first poll.
    pub fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self {
            future: Box::pin(future),
            flag: Flag::new(),
        }
    }

    /// Whether [`poll`](Self::poll) would run the future.
    pub fn is_woken(&self) -> bool {
        self.flag.is_set()
    }

    /// Runs the future if it has been woken.
    pub fn poll(&mut self) -> Poll<T> {
        if !self.flag.take() {
            return Poll::Pending;
        }
        let waker = Waker::from(self.flag.clone());
        self.future.as_mut().poll(&mut Context::from_waker(&waker))
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.flag).finish()
    }
}
