//! Spans and, with the `metrics` feature, the figures that `docs/kv.md` lists.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::Instant;

use tracing::Instrument;

use super::watch_map::OnDrop;
use crate::{Quarantined, Result};

macro_rules! record {
    ($($statement:stmt;)*) => {
        #[cfg(feature = "metrics")]
        {
            $($statement)*
        }
    };
}

/// Runs one transfer in its span. `work` yields the bytes that it moved.
pub(super) async fn transfer(
    operation: &'static str,
    key: &str,
    blocks: usize,
    work: impl Future<Output = Result<usize>>,
) -> Result<()> {
    let span = tracing::info_span!("transfer", operation, key, blocks);
    let started = Instant::now();
    record! { metrics::gauge!("xferguard_transfers_in_flight", "operation" => operation).increment(1); }
    let _in_flight = OnDrop(|| {
        record! { metrics::gauge!("xferguard_transfers_in_flight", "operation" => operation).decrement(1); }
    });
    let result = work.instrument(span.clone()).await;
    let elapsed = started.elapsed();
    match &result {
        Ok(bytes) => {
            tracing::debug!(parent: &span, bytes, ?elapsed, "transferred");
            record! {
                metrics::counter!("xferguard_transfer_bytes_total", "operation" => operation).increment(*bytes as u64);
                metrics::histogram!("xferguard_transfer_seconds", "operation" => operation).record(elapsed);
            }
        }
        Err(error) => {
            tracing::info!(parent: &span, %error, ?elapsed, "failed");
            record! { metrics::counter!("xferguard_transfer_failures_total", "operation" => operation, "kind" => format!("{:?}", error.kind())).increment(1); }
        }
    }
    result.map(drop)
}

pub(super) fn quarantined(exchange: &str, held: Quarantined) {
    record! { metrics::gauge!("xferguard_quarantined_bytes", "exchange" => exchange.to_owned()).set(held.bytes() as f64); }
}

pub(super) fn peer_lost() {
    record! { metrics::counter!("xferguard_peers_lost_total").increment(1); }
}

pub(super) fn notification_expired() {
    record! { metrics::counter!("xferguard_notifications_expired_total").increment(1); }
}
