//! Faults in the KV exchange: a consumer and two producers, each in a process of its own, meet
//! repeated requests, dropped futures, overload, reconnects and a shortage of descriptors.
//!
//! Every outcome is the right bytes or an error that the fault explains, and every block comes back.

mod consumer;
mod producer;

use std::collections::BTreeMap;
use std::thread;

use support::PATIENCE;
use xferguard::Pool;
use xferguard::kv::{Engine, Exchange, ExchangeBuilder, Shape};

use crate::finding::{is_wanted, number};

const LAYERS: usize = 4;
const BLOCKS: usize = 64;
/// For each engine and transport.
const FAULTS_PER_ROUND: u64 = 80;

#[test]
fn no_fault_makes_an_exchange_blend_hang_or_lose_a_block() {
    if !is_wanted("exchange") {
        return support::skip("other faults were asked for");
    }
    let seed = number("CHAOS_SEED").unwrap_or(1);
    let rounds = number("CHAOS_ROUNDS").unwrap_or(1);
    let mut tally = BTreeMap::<String, usize>::new();
    thread::scope(|scope| {
        let settings =
            ["ucx", "nixl"].map(|engine| [(engine, "all"), (engine, support::transport())]);
        let runs = settings
            .concat()
            .into_iter()
            .zip(0..)
            .map(|(setting, index)| {
                scope.spawn(move || run(setting, seed.wrapping_mul(4).wrapping_add(index), rounds))
            });
        for run in runs.collect::<Vec<_>>() {
            let faults = run.join().unwrap_or_else(|_| {
                panic!("replay: CHAOS_SEED={seed} CHAOS_ONLY=exchange scripts/chaos {rounds}")
            });
            for fault in faults {
                *tally.entry(fault).or_default() += 1;
            }
        }
    });
    let total: usize = tally.values().sum();
    println!("exchange: seed {seed}, {total} faults, no finding: {tally:?}");
}

/// Returns the names of the faults that it injected.
fn run((engine, transport): (&str, &str), seed: u64, rounds: u64) -> Vec<String> {
    let env = [("ENGINE", engine), ("UCX_TLS", transport)];
    let name = format!("{engine} on {transport}");
    let mut consumer = support::peer(&name, &env, consumer::main);
    let mut random = fastrand::Rng::with_seed(seed);
    let faults = (0..rounds * FAULTS_PER_ROUND).map(|_| {
        consumer.send(random.u64(..).to_string());
        // A wait in the consumer fails first, and says what it waited for.
        let fault = consumer.recv_timeout(3 * PATIENCE).expect("a finding");
        String::from_utf8(fault).unwrap()
    });
    let faults = faults.collect();
    consumer.send("end");
    consumer.join();
    faults
}

fn block_on(body: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap()
        .block_on(body);
}

/// One block is a small pull, which needs no read.
fn shape() -> Shape {
    Shape::new()
        .with_layers(LAYERS)
        .with_heads(4)
        .with_head_size(64)
        .with_tokens(8)
}

fn builder(name: &str) -> ExchangeBuilder {
    let builder = Exchange::builder(name, shape()).timeout(PATIENCE);
    builder
        .lease_duration(PATIENCE)
        .heartbeat(PATIENCE / 60, PATIENCE)
}

async fn build(builder: ExchangeBuilder) -> Exchange {
    let engine = match std::env::var("ENGINE").unwrap().as_str() {
        "ucx" => Engine::ucx(),
        _ => Engine::nixl(),
    };
    let pool = Pool::exposed(shape().layout(BLOCKS)).unwrap();
    builder.build(engine, &pool).await.unwrap()
}

async fn all_blocks_come_back(exchange: &Exchange) {
    let is_idle = || exchange.pool().free_blocks() == BLOCKS && exchange.quarantined().is_empty();
    support::eventually_async("every block is free", is_idle).await;
}

/// Polls `operation` up to `polls` times, and drops it if it has not ended by then. Each poll
/// follows a message or a completion, so this falls between any two steps.
async fn drop_after<F: IntoFuture>(polls: u8, operation: F) -> Option<F::Output> {
    use std::task::Poll;

    let (mut operation, mut left) = (std::pin::pin!(operation.into_future()), polls);
    std::future::poll_fn(|context| match operation.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if left <= 1 => Poll::Ready(None),
        Poll::Pending => {
            left -= 1;
            Poll::Pending
        }
    })
    .await
}
