//! A healthy peer behind a slow link.

use xferguard::{nixl, ucx};

use super::relay::Relay;
use super::*;

const LIMIT: Duration = Duration::from_secs(2);

/// Makes the loopback of the test's own network namespace carry 250 kB a second.
fn slow_down() {
    shell(
        "ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 2mbit burst 16k latency 100ms",
    );
}

fn in_namespaces(body: fn()) {
    for engine in ["ucx", "nixl"] {
        support::in_network_namespace(&[("ENGINE", engine), ("UCX_TLS", "tcp")], body);
    }
}

/// Its engine has a heartbeat of its own, with a limit that no test reaches.
async fn impatient(name: &str, block_bytes: usize, blocks: usize) -> Exchange {
    let engine = if std::env::var("ENGINE").unwrap() == "ucx" {
        let worker = ucx::Context::new().unwrap().worker().own_thread(true);
        Engine::from(worker.heartbeat(BRIEF, PATIENCE).build().unwrap())
    } else {
        Engine::from(
            nixl::Agent::builder(name)
                .heartbeat(BRIEF, PATIENCE)
                .build()
                .unwrap(),
        )
    };
    let shape = Shape::opaque(block_bytes);
    let pool = Pool::exposed(shape.layout(blocks)).unwrap();
    let builder = Exchange::builder(name, shape).heartbeat(BRIEF, LIMIT);
    let builder = builder.timeout(PATIENCE).listen(support::any_port());
    builder.build(engine, &pool).await.unwrap()
}

fn start_producer(block_bytes: usize, blocks: usize) -> support::Peer {
    let child = support::peer("producer", &[], |parent| {
        run(async {
            let [block_bytes, blocks] = [(); 2].map(|()| parent.recv_string().parse().unwrap());
            let exchange = impatient("producer", block_bytes, blocks).await;
            let mut blocks = exchange.pool().lease_all().unwrap();
            blocks.write(0, &pattern::bytes(1, blocks.len())).unwrap();
            let offer = exchange.offer("r", blocks.into_shared());
            let offer = begun(offer.lease_duration(PATIENCE));
            parent.send(exchange.local_addr().unwrap().to_string());
            offer.await.unwrap();
            parent.recv();
        })
    });
    child.send(block_bytes.to_string());
    child.send(blocks.to_string());
    child
}

#[test]
fn a_long_message_on_a_slow_link_is_a_sign_of_life() {
    /// Their ids take twice the limit to cross the link.
    const MANY: usize = 250_000;
    in_namespaces(|| {
        run(async {
            let child = start_producer(1, MANY);
            let exchange = impatient("consumer", 1, MANY).await;
            let peer = exchange.connect(child.recv_string()).await.unwrap();
            slow_down();
            let blocks = exchange.pull([&peer], "r", exchange.pool().lease_all().unwrap());
            pattern::check(1, &blocks.await.unwrap().to_vec());
        });
    });
}

#[test]
fn blocks_that_crowd_out_the_heartbeats_are_a_sign_of_life() {
    /// They take twice the limit to cross the link.
    const BYTES: usize = 1_000_000;
    fn carried() -> usize {
        let devices = std::fs::read_to_string("/proc/net/dev").unwrap();
        let mut counts = devices.split_once("lo:").unwrap().1.split_whitespace();
        counts.next().unwrap().parse().unwrap()
    }
    in_namespaces(|| {
        run(async {
            let child = start_producer(BYTES, 1);
            let exchange = impatient("consumer", BYTES, 1).await;
            let relay = Relay::to(child.recv_string()).await;
            let peer = exchange.connect(relay.addr).await.unwrap();
            slow_down();
            let pull = begun(exchange.pull([&peer], "r", lease(&exchange, &[0])));
            catch_up(&peer).await;
            relay.hold(b"KVCT");
            let (before, pull) = (carried(), tokio::spawn(pull));
            let nearly_there = || carried() > before + BYTES * 4 / 5 || pull.is_finished();
            support::eventually_async("most bytes have crossed", nearly_there).await;
            relay.release();
            pattern::check(1, &pull.await.unwrap().unwrap().to_vec());
        });
    });
}
