use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use parking::Parker;

/// Blocks on this project's futures, for programs with no async runtime.
///
/// A worker or agent made outside a runtime runs on a thread of its own and keeps its deadlines
/// there. Do not call this on an executor's thread: it may be the one that the future needs.
pub trait Wait: IntoFuture + Sized {
    /// Sleeps until the future is ready, and returns its output.
    fn wait(self) -> Self::Output {
        // The usual `block_on`s allocate each time, cannot nest, or panic in a thread-local destructor.
        thread_local!(static SPARE: Cell<Option<(Parker, Waker)>> = const { Cell::new(None) });
        // A nested wait finds the spare taken. During a thread's exit its locals may be gone.
        let spare = SPARE.try_with(Cell::take).ok().flatten();
        let (parker, waker) = spare.unwrap_or_else(|| {
            let (parker, unparker) = parking::pair();
            (parker, unparker.into())
        });
        let mut future = pin!(self.into_future());
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                _ = SPARE.try_with(|spare| spare.set(Some((parker, waker))));
                return output;
            }
            parker.park();
        }
    }
}

impl<F: IntoFuture> Wait for F {}
