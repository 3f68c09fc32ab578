//! Each test runs in a process of its own, with the other side in another.

mod accidents;
mod cancel;
mod exposure;
mod forgery;
mod handshake;
mod hybrid;
mod inline;
mod limits;
mod metrics;
mod networks;
mod notifications;
mod offload;
mod parallel;
mod peers;
mod pull;
mod push;
mod ranks;
mod relay;
mod repeats;
mod scheduler;
mod settings;
mod shortage;
mod slow;
mod stages;
mod tokens;
mod waits;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures_util::FutureExt;
use support::{Channel, PATIENCE, pattern, shell};
use tokio::runtime::{Handle, RuntimeFlavor};
use xferguard::kv::{Engine, Exchange, ExchangeBuilder, Peer, Shape};
use xferguard::{Exposed, Lease, Pool, SharedLease};

const BLOCKS: usize = 64;
const BRIEF: Duration = Duration::from_millis(300);
const TOKEN: &str = "XFERGUARD_TOKEN";

/// Runs `body` with each engine, on shared memory and on the network.
fn on_each_path(body: fn()) {
    // Shared memory is the same on a host with RDMA.
    for engine in ["ucx", "nixl"].into_iter().filter(|_| !support::on_verbs()) {
        support::isolated(&[("ENGINE", engine)], body);
    }
    on_the_network(body);
}

/// Runs `body` with each engine on the network alone.
fn on_the_network(body: fn()) {
    for engine in ["ucx", "nixl"] {
        support::isolated(
            &[("ENGINE", engine), ("UCX_TLS", support::transport())],
            body,
        );
    }
}

/// Runs `body` with each engine over TCP, where a frozen producer serves no read.
fn over_tcp(body: fn()) {
    for engine in ["ucx", "nixl"] {
        support::on_loopback(&[("ENGINE", engine), ("UCX_TLS", "tcp")], body);
    }
}

/// For what does not depend on the engine.
fn on_one_path(body: fn()) {
    support::isolated(&[("ENGINE", "ucx")], body);
}

fn run<T>(body: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build();
    runtime.unwrap().block_on(body)
}

fn engine() -> Engine {
    if std::env::var("ENGINE").unwrap() == "ucx" {
        Engine::ucx()
    } else {
        Engine::nixl()
    }
}

fn shape() -> Shape {
    Shape::new()
        .with_layers(4)
        .with_heads(4)
        .with_head_size(64)
        .with_tokens(16)
}

fn builder(name: &str) -> ExchangeBuilder {
    Exchange::builder(name, shape())
        .timeout(PATIENCE)
        .lease_duration(PATIENCE)
        .heartbeat(BRIEF, PATIENCE)
}

async fn build(builder: ExchangeBuilder) -> Exchange {
    builder
        .build(engine(), &Pool::exposed(shape().layout(BLOCKS)).unwrap())
        .await
        .unwrap()
}

/// In a child: starts listening, on `PORT` if that is set, and tells the parent where.
async fn listen(builder: ExchangeBuilder, parent: &Channel) -> Exchange {
    let port = std::env::var("PORT").map_or(0, |port| port.parse().unwrap());
    let exchange = build(builder.listen((support::host(), port))).await;
    parent.send(exchange.local_addr().unwrap().to_string());
    exchange
}

async fn producer(parent: &Channel) -> Exchange {
    listen(builder("producer"), parent).await
}

/// Starts a producer process and connects to it. The test's own future may block on the child,
/// because the exchange's tasks have another thread.
async fn pair(producer: fn(Channel)) -> (support::Peer, Exchange, Peer) {
    let child = support::peer("producer", &[], producer);
    let exchange = build(builder("consumer")).await;
    let peer = exchange.connect(child.recv_string()).await.unwrap();
    (child, exchange, peer)
}

fn filled(exchange: &Exchange, ids: &[u32], seed: u64) -> SharedLease<Exposed> {
    let mut lease = exchange.pool().lease(ids).unwrap();
    lease.write(0, &pattern::bytes(seed, lease.len())).unwrap();
    lease.into_shared()
}

fn lease(exchange: &Exchange, ids: &[u32]) -> Lease<Exposed> {
    exchange.pool().lease(ids).unwrap()
}

/// Runs an operation up to its first wait, and no further until it is awaited.
fn begun<F: IntoFuture<IntoFuture: Unpin>>(operation: F) -> F::IntoFuture {
    let (mut future, _held) = (operation.into_future(), hold_the_worker());
    assert!(
        tokio::task::unconstrained(&mut future)
            .now_or_never()
            .is_none()
    );
    future
}

/// Keeps the worker thread of [`run`] from moving messages until this is dropped. On a busy machine
/// answers could otherwise arrive within one poll, which would then run past the first wait.
fn hold_the_worker() -> std::sync::mpsc::SyncSender<()> {
    let (hold, held) = std::sync::mpsc::sync_channel(0);
    let is_threaded = |it: &Handle| it.runtime_flavor() == RuntimeFlavor::MultiThread;
    if let Some(runtime) = Handle::try_current().ok().filter(is_threaded) {
        runtime.spawn(async move { held.iter().count() });
        hold.send(()).unwrap();
    }
    hold
}

/// Returns when the peer has answered the calls made before, as far as it can.
async fn catch_up(peer: &Peer) {
    for _ in 0..2 {
        peer.abort("nothing").await.unwrap();
    }
}

async fn all_free(exchange: &Exchange) {
    support::eventually_async("every block to be free", || {
        exchange.pool().free_blocks() == BLOCKS
    })
    .await;
}

/// Where anything in this network namespace listens for TCP over IPv4.
fn listening() -> Vec<SocketAddr> {
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table
        .lines()
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    let number = |hex| u32::from_str_radix(hex, 16).unwrap();
    rows.filter(|row| row[3] == "0A")
        .map(|row| row[1].split_once(':').unwrap())
        .map(|(ip, port)| {
            (
                Ipv4Addr::from(number(ip).to_ne_bytes()),
                number(port) as u16,
            )
                .into()
        })
        .collect()
}
