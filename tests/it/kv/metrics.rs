use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::time::sleep;
use xferguard::kv::TestNetwork;

use super::scheduler::{LEASE, dial, join, offer, spawn, two};
use super::*;

/// Longer than the time between two samples of the gauges.
const SAMPLE: Duration = Duration::from_millis(1100);

struct Figures(PrometheusHandle);

impl Figures {
    fn global() -> Self {
        Self(PrometheusBuilder::new().install_recorder().unwrap())
    }

    /// The sum of the series that have `name` and all of `labels`, as in `a=b c=d`.
    #[track_caller]
    fn get(&self, name: &str, labels: &str) -> usize {
        let (text, name) = (self.0.render(), format!("xferguard_{name}"));
        let labels = labels.split_whitespace();
        let labels = Vec::from_iter(labels.map(|it| it.replace('=', "=\"") + "\""));
        let values = text.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let is_meant = series.split('{').next() == Some(&name)
                && labels.iter().all(|label| series.contains(label));
            is_meant.then(|| value.parse::<usize>().unwrap())
        });
        let sum = values.reduce(|sum, value| sum + value);
        sum.unwrap_or_else(|| panic!("no {name} with {labels:?} in:\n{text}"))
    }
}

#[test]
fn both_sides_count_bytes_by_the_path_and_transport_that_they_took() {
    fn check(figures: &Figures, operations: [&str; 2], bytes: usize) {
        let is_ucx = std::env::var("ENGINE").unwrap() == "ucx";
        let way = match std::env::var("UCX_TLS").is_ok() {
            true if support::on_verbs() => "path=native transport=rdma",
            true => "path=served transport=tcp",
            false if is_ucx => "path=direct transport=mapped",
            false => "path=native transport=cma",
        };
        for operation in operations.map(|it| format!("operation={it}")) {
            let labels = format!("{operation} {way}");
            assert_eq!(figures.get("transfer_bytes_total", &labels), bytes);
            assert_eq!(figures.get("transfer_seconds_count", &operation), 1);
        }
        assert_eq!(figures.get("transfer_bytes_total", ""), 2 * bytes);
    }
    on_each_path(|| {
        run(async {
            let figures = Figures::global();
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let figures = Figures::global();
                    let exchange = producer(&parent).await;
                    let (blocks, to) = (filled(&exchange, &[1, 2], 1), exchange.peer("consumer"));
                    exchange.offer("r", blocks.clone()).await.unwrap();
                    let blocks = exchange.push(&to, "r", blocks).await.unwrap();
                    check(&figures, ["offer", "push"], blocks.len());
                })
            })
            .await;
            let pull = exchange.pull([&peer], "r", lease(&exchange, &[0, 1]));
            let blocks = exchange.receive("r", pull.await.unwrap()).await.unwrap();
            check(&figures, ["pull", "receive"], blocks.len());
            child.join();
        })
    });
}

#[test]
fn a_peer_is_lost_if_it_is_killed_and_not_if_it_leaves() {
    fn client(parent: Channel) {
        run(async {
            let exchange = build(builder("client")).await;
            let peer = exchange.connect(parent.recv_string()).await.unwrap();
            parent.send("connected");
            match &*parent.recv_string() {
                "shut down" => exchange.shutdown(PATIENCE).await.unwrap(),
                "hang up" => drop(peer),
                _ => return,
            }
            parent.recv();
        })
    }
    on_the_network(|| {
        // On one thread, the count is made before the loss is seen.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build().unwrap().block_on(async {
            let figures = Figures::global();
            let server = build(builder("server").listen(support::any_port())).await;
            for (ending, lost) in [("shut down", 0), ("hang up", 0), ("return", 0), ("", 1)] {
                let mut child = support::peer("client", &[], client);
                child.send(server.local_addr().unwrap().to_string());
                child.recv_async().await;
                let peer = server.peer("client");
                let gone = peer.lost();
                match ending {
                    "" => _ = child.kill(),
                    ending => child.send(ending),
                }
                gone.await;
                assert_eq!(figures.get("peers_lost_total", ""), lost, "{ending}");
            }
        })
    });
}

#[tokio::test(start_paused = true)]
async fn a_broken_connection_is_a_loss_on_both_sides() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = ::metrics::set_default_local_recorder(&recorder);
    let (figures, network) = (Figures(recorder.handle()), TestNetwork::new());
    let (_prefill, _decode, peer) = two(&network).await;
    network.disconnect("decode");
    peer.lost().await;
    sleep(SAMPLE).await;
    assert_eq!(figures.get("peers_lost_total", ""), 2);
}

#[tokio::test(start_paused = true)]
async fn gauges_follow_blocks_peers_and_waits_and_fall_to_zero() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = ::metrics::set_default_local_recorder(&recorder);
    let (figures, network) = (Figures(recorder.handle()), TestNetwork::new());
    let (prefill, decode, peer) = two(&network).await;
    let (shared, _unoffered) = (
        prefill.computed(0, 1, 0..3).await,
        prefill.reserve(0, 2).await,
    );
    let offers = ["a", "b"].map(|key| spawn(prefill.exchange.offer(key, shared.clone())));
    drop(shared);
    network.delay_reads("decode", 2 * SAMPLE);
    let pull = async |key| spawn((decode.exchange).pull([&peer], key, decode.reserve(0, 3).await));
    let (moving, waiting) = (pull("a").await, pull("never").await);
    sleep(SAMPLE).await;
    for (name, labels, value) in [
        ("blocks_free", "exchange=prefill group=0", 11),
        ("blocks_leased", "exchange=prefill group=0", 5),
        ("blocks_offered", "exchange=prefill group=0", 3),
        ("blocks_free", "exchange=prefill group=2", 16),
        ("blocks_offered", "exchange=decode", 0),
        ("peers", "exchange=prefill", 1),
        ("peers_by_path", "path=served transport=test", 2),
        ("transfers_in_flight", "operation=pull", 2),
        ("transfers_in_flight", "operation=offer", 2),
        ("operations_waiting", "exchange=decode operation=pull", 1),
        ("operations_waiting", "exchange=prefill operation=offer", 1),
        ("peer_operations_waiting", "exchange=prefill", 1),
        ("quarantined_bytes", "", 0),
        ("offers_expired_total", "", 0),
    ] {
        assert_eq!(figures.get(name, labels), value, "{name} {labels}");
    }

    moving.await.unwrap().unwrap();
    waiting.await.unwrap().unwrap_err();
    for (offer, is_pulled) in offers.into_iter().zip([true, false]) {
        assert_eq!(offer.await.unwrap().is_ok(), is_pulled);
    }
    drop((decode, peer));
    sleep(SAMPLE).await;
    for (name, labels, value) in [
        ("offers_expired_total", "", 1),
        ("transfer_failures_total", "kind=TimedOut", 2),
        ("transfer_failures_total", "operation=offer", 1),
        ("peers_lost_total", "", 0),
        ("transfers_in_flight", "", 0),
        ("blocks_offered", "", 0),
        ("peers", "", 0),
        ("peers_by_path", "", 0),
        ("blocks_free", "exchange=decode", 0),
        ("blocks_free", "exchange=prefill group=0", 14),
    ] {
        assert_eq!(figures.get(name, labels), value, "{name} {labels}");
    }
}

#[tokio::test(start_paused = true)]
async fn peers_and_keys_add_no_series_and_the_manual_lists_every_one() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = ::metrics::set_default_local_recorder(&recorder);
    let network = TestNetwork::new();
    let shapes = &super::hybrid::groups()[..1];
    let prefill = join(&network, "prefill", shapes).await;
    let mut counts = Vec::new();
    for name in ["odd\n\"1", "odd\n\"2"] {
        let consumer = join(&network, name, shapes).await;
        let peer = dial(&consumer, &prefill).await.unwrap();
        let (offered, blocks) = (offer(&prefill, name, 1).await, consumer.reserve(0, 4).await);
        let (offered, pulled) =
            tokio::join!(offered, consumer.exchange.pull([&peer], name, blocks));
        offered.and(pulled.map_err(Into::into)).unwrap();
        offer(&prefill, name, 1).await.await.unwrap_err();
        sleep(LEASE).await;
        // Only the consumer's own gauges have its name.
        let text = recorder.handle().render();
        let lines = text.lines().filter(|it| !it.contains("exchange=\"odd"));
        counts.push(lines.inspect(|it| assert!(!it.contains("odd"))).count());
    }
    assert_eq!(counts[0], counts[1]);

    let text = recorder.handle().render();
    let names = text.lines().filter_map(|it| it.strip_prefix("# TYPE "));
    let mut names = Vec::from_iter(names.map(|it| it.split(' ').next().unwrap()));
    let rows = include_str!("../../../docs/kv.md").lines();
    let rows = rows.filter(|it| it.starts_with("| `xferguard_"));
    let mut listed = Vec::from_iter(rows.map(|it| it.split('`').nth(1).unwrap()));
    names.sort_unstable();
    listed.sort_unstable();
    assert_eq!(names, listed);
}
