//! Spans and, with the `metrics` feature, the figures that `docs/kv.md` lists.
//!
//! No label's value comes from a peer's text or from a key, so the number of series is bounded.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::pin::Pin;

use tokio::time::Instant;
use tracing::Instrument;

use super::message::Moved;
use super::operation::Scope;
use super::progress::Progress;
use super::snapshot::OperationKind;
use crate::Result;

macro_rules! record {
    ($($statement:stmt;)*) => {
        #[cfg(feature = "metrics")]
        {
            $($statement)*
        }
    };
}

/// Runs an offer, pull, push or receive in its span.
pub(super) async fn transfer(
    scope: &Scope,
    blocks: usize,
    work: Pin<&mut impl Future<Output = Result<()>>>,
) -> Result<()> {
    let (operation, key, started) = (scope.kind.name(), &*scope.key, Instant::now());
    let span = tracing::info_span!("transfer", operation, key, blocks);
    let _listed = scope.list(blocks);
    #[cfg(feature = "metrics")]
    let _in_flight = {
        let gauge = metrics::gauge!("xferguard_transfers_in_flight", "operation" => operation);
        gauge.increment(1);
        super::watch_map::OnDrop(move || gauge.decrement(1))
    };
    let result = work.instrument(span.clone()).await;
    let (bytes, elapsed) = (scope.progress.bytes(), started.elapsed());
    match &result {
        Ok(()) => {
            tracing::debug!(parent: &span, bytes, ?elapsed, "transferred");
            record! { metrics::histogram!("xferguard_transfer_seconds", "operation" => operation).record(elapsed); }
        }
        Err(error) => {
            tracing::info!(parent: &span, %error, ?elapsed, "failed");
            record! { metrics::counter!("xferguard_transfer_failures_total", "operation" => operation, "kind" => format!("{:?}", error.kind())).increment(1); }
        }
    }
    result
}

/// Counts reads that the producer has confirmed. Each side does, with the reader's account of them.
pub(super) fn moved(kind: OperationKind, progress: &Progress, reads: &[Moved]) {
    for &Moved { way, bytes } in reads {
        progress.add_bytes(bytes);
        record! { metrics::counter!("xferguard_transfer_bytes_total", "operation" => kind.name(), "path" => way.path_name(), "transport" => way.medium.name()).increment(bytes); }
    }
}

pub(super) fn offer_expired() {
    record! { metrics::counter!("xferguard_offers_expired_total").increment(1); }
}

pub(super) fn peer_lost() {
    record! { metrics::counter!("xferguard_peers_lost_total").increment(1); }
}

pub(super) fn notification_expired() {
    record! { metrics::counter!("xferguard_notifications_expired_total").increment(1); }
}

#[cfg(feature = "metrics")]
pub(super) use gauges::report;

#[cfg(not(feature = "metrics"))]
pub(super) async fn report(_: &super::node::Node) {
    std::future::pending().await
}

#[cfg(feature = "metrics")]
mod gauges {
    use std::cell::LazyCell;
    use std::time::Duration;

    use metrics::{Gauge, IntoF64, counter, gauge};

    use crate::kv::engine::Way;
    use crate::kv::node::Node;
    use crate::kv::snapshot::OperationKind::*;
    use crate::kv::snapshot::Running;

    struct Gauges<'a> {
        node: &'a Node,
        /// Every way that a peer has had, so that its gauge falls to 0 when the last has gone.
        ways: Vec<Way>,
        is_open: bool,
    }

    /// A value that is worked out only if a recorder wants it.
    struct Lazy<F>(F);

    /// Sets the gauges every second, and to 0 when it is dropped.
    pub(in crate::kv) async fn report(node: &Node) {
        let (ways, is_open) = (Vec::new(), true);
        let mut gauges = Gauges {
            node,
            ways,
            is_open,
        };
        loop {
            gauges.sample();
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    impl Gauges<'_> {
        fn sample(&mut self) {
            let (node, is_open) = (self.node, self.is_open);
            let set = |gauge: Gauge, value: &dyn Fn() -> usize| {
                gauge.set(Lazy(|| if is_open { value() } else { 0 }));
            };
            macro_rules! gauge_of {
                ($name:literal $(, $label:literal => $value:expr)*) => {
                    gauge!($name, "exchange" => node.identity.name.clone() $(, $label => $value)*)
                };
            }
            for group in 0..node.pools.len() {
                let (free, leased) = node.free_and_leased(group);
                let (offered, label) = (|| node.requests.offered_blocks(group), group.to_string());
                let gauge = gauge_of!("xferguard_blocks_free", "group" => label.clone());
                set(gauge, &|| free);
                let gauge = gauge_of!("xferguard_blocks_leased", "group" => label.clone());
                set(gauge, &|| leased);
                let gauge = gauge_of!("xferguard_blocks_offered", "group" => label);
                set(gauge, &offered);
            }
            let quarantined = || node.planes.quarantined().bytes();
            set(gauge_of!("xferguard_quarantined_bytes"), &quarantined);

            let links = node.links();
            for link in &links {
                if !self.ways.contains(&link.ways[0]) {
                    self.ways.push(link.ways[0]);
                }
            }
            set(gauge_of!("xferguard_peers"), &|| links.len());
            for &way in &self.ways {
                let gauge = gauge_of!("xferguard_peers_by_path", "path" => way.path_name(), "transport" => way.medium.name());
                set(gauge, &|| {
                    links.iter().filter(|it| it.ways[0] == way).count()
                });
            }
            let parked = || links.iter().map(|link| link.parked()).sum();
            set(gauge_of!("xferguard_peer_operations_waiting"), &parked);

            let running = LazyCell::new(|| node.operations.items());
            for kind in [Offer, Hold, Pull, Push, Receive, Signal, Notifications] {
                let waits = |it: &&Running| it.kind == kind && !it.progress.is_moving();
                let gauge = gauge_of!("xferguard_operations_waiting", "operation" => kind.name());
                set(gauge, &|| running.iter().filter(waits).count());
            }
            // A rate misses a counter's first step unless the counter was there before.
            counter!("xferguard_offers_expired_total").increment(0);
            counter!("xferguard_peers_lost_total").increment(0);
            counter!("xferguard_notifications_expired_total").increment(0);
        }
    }

    impl Drop for Gauges<'_> {
        fn drop(&mut self) {
            self.is_open = false;
            self.sample();
        }
    }

    impl<F: FnOnce() -> usize> IntoF64 for Lazy<F> {
        fn into_f64(self) -> f64 {
            self.0() as f64
        }
    }
}
