use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use ::metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};

use super::*;

struct Figures;
struct Samples(Arc<AtomicU64>);

fn figure(name: &str) -> Arc<AtomicU64> {
    static FIGURES: LazyLock<Mutex<HashMap<String, Arc<AtomicU64>>>> =
        LazyLock::new(Mutex::default);
    FIGURES
        .lock()
        .unwrap()
        .entry(name.into())
        .or_insert_with(|| AtomicU64::new(0).into())
        .clone()
}

impl HistogramFn for Samples {
    fn record(&self, _: f64) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Recorder for Figures {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(figure(key.name()))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(figure(key.name()))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(Samples(figure(key.name()))))
    }
}

#[test]
fn transfers_and_losses_are_counted() {
    on_one_path(|| {
        run(async {
            ::metrics::set_global_recorder(Figures).ok().unwrap();
            let count = |name: &str| figure(&format!("xferguard_{name}")).load(Relaxed);
            let gauge = |name: &str| f64::from_bits(count(name));
            figure("xferguard_quarantined_bytes").store(f64::NAN.to_bits(), Relaxed);
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    exchange
                        .offer("r", filled(&exchange, &[1, 2], 1))
                        .await
                        .unwrap();
                    parent.recv();
                })
            })
            .await;
            let blocks = exchange
                .pull([&peer], "r", lease(&exchange, &[0, 1]))
                .await
                .unwrap();
            assert_eq!(
                (count("transfer_bytes_total"), count("transfer_seconds")),
                (blocks.len() as u64, 1)
            );

            let doomed = tokio::spawn(exchange.pull([&peer], "never", blocks).into_future());
            support::eventually("a pull in flight", || gauge("transfers_in_flight") == 1.0);
            // An answer to a later message shows that the pull has left.
            peer.notify("sync", []).await.unwrap();
            child.kill();
            doomed.await.unwrap().unwrap_err();
            assert_eq!(
                (
                    count("transfer_failures_total"),
                    gauge("transfers_in_flight")
                ),
                (1, 0.0)
            );
            support::eventually("the loss to be counted", || count("peers_lost_total") == 1);
            support::eventually("the quarantine to be reported", || {
                gauge("quarantined_bytes") == 0.0
            });
        })
    });
}
