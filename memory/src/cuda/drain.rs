//! Proves that copies which a native library has abandoned on its own streams have ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::driver::CAPTURE_UNSUPPORTED;
use super::gpu::Gpu;
use crate::error::NativeStatus::Cuda;
use crate::raw::cleanup::defer;

const CAPTURE_RETRY: Duration = Duration::from_millis(10);

/// A wait, on the cleanup thread, for all the work that this process had given its GPUs when the
/// wait began. That includes the application's, so it is for failures only.
#[derive(Debug)]
pub struct Drain(Arc<AtomicBool>);

impl Drain {
    /// Begins to wait.
    pub fn start() -> Self {
        let done = Arc::new(AtomicBool::new(false));
        let flag = done.clone();
        defer(move || {
            Self::block();
            flag.store(true, Ordering::Release);
        });
        Self(done)
    }

    /// Whether that work has ended.
    pub fn is_done(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    /// Waits on this thread instead.
    #[doc(alias = "cuCtxSynchronize")]
    pub fn block() {
        for context in Gpu::opened().iter().map(|gpu| gpu.0.context) {
            // SAFETY: the call takes nothing.
            let wait = || context.call("wait", |driver| unsafe { (driver.cuCtxSynchronize)() });
            // The driver refuses during a graph capture. Any other error has ended all work.
            while wait().is_err_and(|error| error.status() == Some(Cuda(CAPTURE_UNSUPPORTED))) {
                thread::sleep(CAPTURE_RETRY);
            }
        }
    }
}
