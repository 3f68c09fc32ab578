//! Keeps this crate's threads out of the CUDA driver while `exit` tears it down.
//!
//! A pool that is dropped at the end of `main` is freed on the cleanup thread, at just that time.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result};

/// A call that waits for a kernel which never ends must not keep the process alive.
const PATIENCE: Duration = Duration::from_secs(2);

static EXITING: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// Marks a call of the CUDA driver, which `exit` waits for.
pub(crate) struct DriverCallGuard(());

/// Runs `release`, which may call the driver. Once `exit` has begun, it leaks what that holds.
pub(crate) fn unless_exiting(release: impl FnOnce()) {
    match DriverCallGuard::begin() {
        Ok(_call) => release(),
        Err(_) => std::mem::forget(release),
    }
}

/// Call this after the driver has started: exit handlers run last first.
pub(crate) fn watch() {
    extern "C" fn wait_for_calls() {
        EXITING.store(true, SeqCst);
        let deadline = Instant::now() + PATIENCE;
        while INSIDE.load(SeqCst) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler is a plain function, and this library is never unloaded.
    unsafe { libc::atexit(wait_for_calls) };
}

impl DriverCallGuard {
    pub fn begin() -> Result<Self> {
        INSIDE.fetch_add(1, SeqCst);
        let call = Self(());
        if EXITING.load(SeqCst) {
            return Err(Error::new(ErrorKind::Closed, "the process is exiting"));
        }
        Ok(call)
    }
}

impl Drop for DriverCallGuard {
    fn drop(&mut self) {
        INSIDE.fetch_sub(1, SeqCst);
    }
}
