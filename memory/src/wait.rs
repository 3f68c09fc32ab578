use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

/// Blocks on this project's futures, for programs with no async runtime.
///
/// A worker or agent made outside a runtime runs on a thread of its own and keeps its deadlines
/// there. Do not call this on an executor's thread: it may be the one that the future needs.
pub trait Wait: IntoFuture + Sized {
    /// Sleeps until the future is ready, and returns its output.
    fn wait(self) -> Self::Output {
        thread_local!(static SPARE: Cell<Option<Arc<Signal>>> = const { Cell::new(None) });
        // A nested wait finds the spare taken. During a thread's exit its locals may be gone.
        let signal = SPARE
            .try_with(Cell::take)
            .ok()
            .flatten()
            .unwrap_or_else(Signal::new);
        let waker = Waker::from(signal.clone());
        let mut future = pin!(self.into_future());
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                _ = SPARE.try_with(|spare| spare.set(Some(signal)));
                return output;
            }
            while !signal.woken.swap(false, Ordering::Acquire) {
                thread::park();
            }
        }
    }
}

impl<F: IntoFuture> Wait for F {}

/// The thread's own token is not enough: anything that parks during a poll would consume it.
struct Signal {
    thread: Thread,
    woken: AtomicBool,
}

impl Signal {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            thread: thread::current(),
            woken: AtomicBool::new(false),
        })
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}
