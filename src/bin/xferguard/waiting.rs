//! How long the command's clients wait for a server.

use std::time::Duration;

use xferguard::kv::Exchange;
use xferguard::{Error, ErrorKind, Place, Result};

/// The result is in hand by then, so a peer that does not answer is not waited for.
const PARTING: Duration = Duration::from_secs(1);

/// The outcome of `work`, or `TimedOut` after `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(limit, work).await;
    outcome.unwrap_or_else(|_| {
        let text = format!("no answer within {limit:?}");
        Err(Error::new(ErrorKind::TimedOut, text))
    })
}

/// Shuts down an exchange that has done its work.
pub async fn leave<P: Place>(exchange: &Exchange<P>) {
    if let Err(error) = exchange.shutdown(PARTING).await {
        tracing::debug!(%error, "leaving without the peer's answer");
    }
}
