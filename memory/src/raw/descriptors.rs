//! The process's limit on file descriptors.

use std::io;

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
