//! The process's limits on file descriptors and threads.

use std::time::Duration;
use std::{fs, io, thread};

use crate::error::{Error, ErrorKind, Result};

/// What a new worker, agent, listener or connection must find free. It takes a few, and leaves the
/// rest to those that exist.
const HEADROOM: usize = 16;

/// Refuses a newcomer while descriptors are short. UCX would fail halfway, and blame the peer.
pub fn check_descriptors() -> Result<()> {
    let held: io::Result<Vec<_>> = (0..HEADROOM / 2).map(|_| io::pipe()).collect();
    held.map(drop).map_err(|error| {
        let text = format!(
            "the process has fewer than {HEADROOM} free descriptors; close some, or raise \
             `ulimit -n`: {error}"
        );
        Error::new(ErrorKind::LimitReached, text)
    })
}

/// Refuses a call that may start UCX's event thread, since UCX aborts if it cannot.
pub fn check_threads() -> Result<()> {
    let probe = thread::Builder::new().spawn(|| fs::canonicalize("/proc/thread-self"));
    let probe = probe.map_err(|error| Error::io("cannot get a thread for UCX", error))?;
    // A thread counts against the limit for a moment after it has been joined.
    if let Ok(Ok(task)) = probe.join() {
        for _ in (0..1000).take_while(|_| task.exists()) {
            thread::sleep(Duration::from_micros(100));
        }
    }
    Ok(())
}
