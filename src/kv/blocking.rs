//! Work that blocks. Tokio's own pool for it panics when no thread can be had.

use tokio::sync::oneshot;

use crate::{Error, ErrorKind, Result};

/// Starts `work` on a thread of its own. It runs to its end even if the future is dropped.
pub(super) fn spawn<T: Send + 'static>(
    what: &'static str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
    async move {
        thread.map_err(|error| {
            let text = format!("cannot get a thread to {what}: {error}");
            Error::new(ErrorKind::LimitReached, text)
        })?;
        let panicked = |_| Error::new(ErrorKind::Closed, format!("cannot {what}: it panicked"));
        outcome.await.map_err(panicked)?
    }
}
