use tokio::signal::unix::{SignalKind, signal};
use xferguard::{Error, Result};

/// Takes over SIGINT and SIGTERM now, and resolves at the first of them.
pub fn stop() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).map_err(|error| Error::io("cannot handle signals", error));
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
