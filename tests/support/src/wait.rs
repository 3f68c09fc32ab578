//! Waiting for a condition, with or without an async runtime.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{panic, thread};

/// How long a test waits for something that should happen. It allows for a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) const TICK: Duration = Duration::from_millis(2);

/// Blocks until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(TICK);
    }
}

/// [`eventually`] for a task whose thread has other tasks to run.
pub async fn eventually_async(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        unblock(|| thread::sleep(TICK)).await;
    }
}

/// Polls `future` once. That it is pending means something only after a barrier which shows that
/// its engine has had the chance to resolve it.
pub fn is_pending(future: impl Future) -> bool {
    pin!(future)
        .poll(&mut Context::from_waker(Waker::noop()))
        .is_pending()
}

/// Runs blocking `work` on a thread of its own. Its panic becomes the caller's.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let shared = Arc::new(Mutex::new((None, Waker::noop().clone())));
    let theirs = Arc::clone(&shared);
    thread::spawn(move || {
        let result = panic::catch_unwind(panic::AssertUnwindSafe(work));
        let mut state = theirs.lock().unwrap();
        state.0 = Some(result);
        state.1.wake_by_ref();
    });
    let result = poll_fn(|cx| {
        let mut state = shared.lock().unwrap();
        state.1.clone_from(cx.waker());
        state.0.take().map_or(Poll::Pending, Poll::Ready)
    });
    result
        .await
        .unwrap_or_else(|payload| panic::resume_unwind(payload))
}
