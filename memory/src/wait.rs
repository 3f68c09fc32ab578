use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

/// Blocks on this project's futures, for programs with no async runtime.
///
/// A worker or agent made outside a runtime runs on a thread of its own and keeps its deadlines
/// there. Do not call this on an executor's thread: it may be the one that the future needs.
pub trait Wait: IntoFuture + Sized {
    /// Sleeps until the future is ready, and returns its output.
    fn wait(self) -> Self::Output {
        thread_local!(static WAKER: Waker = unparker());
        // During a thread's exit its locals may be gone.
        let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| unparker());
        let mut future = pin!(self.into_future());
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => thread::park(),
            }
        }
    }
}

impl<F: IntoFuture> Wait for F {}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn unparker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}
