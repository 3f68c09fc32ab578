//! The consumer, which draws each fault from the seed that it is sent and judges the outcome.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join_all, try_join_all};
use support::{Channel, pattern};
use xferguard::ErrorKind::{self, Cancelled, LimitReached, PeerLost, Stale, TimedOut};
use xferguard::kv::{Exchange, MAX_PEER_OPERATIONS, Peer};
use xferguard::{Exposed, Failure, Lease};

use super::producer::{self, Work};
use super::{LAYERS, all_blocks_come_back, block_on, build, builder, drop_after};

#[derive(Clone, Copy, Debug)]
enum Fault {
    RepeatedPush,
    RepeatedOffer,
    RepeatedPull,
    DroppedPull,
    DroppedReceive,
    DroppedByProducer,
    Deadline,
    Reconnect,
    Overload,
    NoDescriptors,
}

struct Consumer {
    exchange: Exchange,
    producers: Vec<Producer>,
}

struct Producer {
    process: support::Peer,
    addr: String,
    /// Dropping this hangs up.
    dialled: Option<Peer>,
    peer: Peer,
}

type Outcome = Result<Lease<Exposed>, Failure<Lease<Exposed>>>;

/// Overload is the slowest, and so the rarest.
fn draw(random: &mut Rng) -> Fault {
    use Fault::*;
    let common = [
        RepeatedPush,
        RepeatedOffer,
        RepeatedPull,
        DroppedPull,
        DroppedReceive,
        DroppedByProducer,
        Deadline,
        Reconnect,
        NoDescriptors,
    ];
    match random.u8(..30) {
        0 => Overload,
        _ => random.choice(common).unwrap(),
    }
}

pub fn main(parent: Channel) {
    block_on(async {
        let mut consumer = Consumer::start().await;
        // UCX needs a descriptor for a moment when it first chooses a protocol.
        consumer
            .check_health("the start", &mut Rng::with_seed(0))
            .await;
        while let Ok(seed) = parent.recv_string().parse() {
            let mut random = Rng::with_seed(seed);
            let fault = draw(&mut random);
            // An error names its key, and so its fault.
            let key = format!("{fault:?} {seed}");
            consumer.inject(fault, &key, &mut random).await;
            consumer.check_health(&key, &mut random).await;
            parent.send(format!("{fault:?}"));
        }
        for producer in &mut consumer.producers {
            producer.process.send([]);
            producer.process.join();
        }
    });
}

/// Requires the whole pattern of one of `seeds`, or one of `errors`. Says whether it succeeded.
async fn judge(key: &str, outcome: Outcome, seeds: &[u8], errors: &[ErrorKind]) -> bool {
    match outcome {
        Ok(blocks) => {
            let bytes = blocks.to_vec();
            let is_right = |&seed: &u8| pattern::mismatch(seed.into(), &bytes).is_none();
            assert!(seeds.iter().any(is_right), "{key}: wrong bytes");
            true
        }
        Err(failure) => {
            assert!(errors.contains(&failure.kind()), "{key}: {failure:?}");
            let blocks = tokio::time::timeout(support::PATIENCE, failure.buffer()).await;
            assert!(
                matches!(blocks, Ok(Some(_))),
                "{key}: the blocks did not come back"
            );
            false
        }
    }
}

fn work(key: &str, random: &mut Rng) -> Work {
    Work {
        key: key.into(),
        is_push: false,
        blocks: random.u8(..=32).saturating_sub(8).max(1),
        seed: random.u8(..),
        layers: 0..LAYERS as u8,
        polls: None,
    }
}

impl Consumer {
    async fn start() -> Self {
        let (exchange, mut producers) = (build(builder("consumer")).await, Vec::new());
        for name in ["first", "second"] {
            let process = support::peer(name, &[], producer::main);
            process.send(name);
            let addr = process.recv_string();
            producers.push(Producer {
                dialled: Some(exchange.connect(&addr).await.unwrap()),
                peer: exchange.peer(name),
                process,
                addr,
            });
        }
        Self {
            exchange,
            producers,
        }
    }

    async fn inject(&mut self, fault: Fault, key: &str, random: &mut Rng) {
        let (at, mut work) = (random.usize(..2), work(key, random));
        let (seed, rival, polls) = (work.seed, work.seed.wrapping_add(1), random.u8(1..=5));
        match fault {
            Fault::RepeatedPush | Fault::RepeatedOffer => {
                work.is_push = matches!(fault, Fault::RepeatedPush);
                let retry = Work {
                    seed: rival,
                    ..work.clone()
                };
                let again = if work.is_push { random.usize(..2) } else { at };
                tokio::join!(self.order(at, &work), self.order(again, &retry));
                judge(key, self.take(at, &work).await, &[seed, rival], &[]).await;
            }
            Fault::RepeatedPull => {
                self.order(at, &work).await;
                let pull =
                    async |_| judge(key, self.take(at, &work).await, &[seed], &[Stale]).await;
                assert!(join_all((0..3).map(pull)).await.contains(&true), "{key}");
            }
            Fault::DroppedPull | Fault::DroppedReceive => {
                work.is_push = matches!(fault, Fault::DroppedReceive);
                self.order(at, &work).await;
                match drop_after(polls, self.take(at, &work)).await {
                    Some(outcome) => _ = judge(key, outcome, &[seed], &[]).await,
                    None if work.is_push => {}
                    // The producer may have counted the pull that was dropped.
                    None => _ = judge(key, self.take(at, &work).await, &[seed], &[Stale]).await,
                }
            }
            Fault::DroppedByProducer => {
                work.is_push = random.bool();
                work.polls = Some(polls);
                self.order(at, &work).await;
                judge(
                    key,
                    self.take(at, &work).await,
                    &[seed],
                    &[Cancelled, Stale],
                )
                .await;
            }
            Fault::Deadline => {
                self.order(at, &work).await;
                let pull =
                    self.exchange
                        .pull([&self.producers[at].peer], key, self.reserve(&work).await);
                let pull = pull.timeout(Duration::from_micros(random.u64(..3000)));
                judge(key, pull.await, &[seed], &[TimedOut]).await;
            }
            Fault::Reconnect => {
                self.order(at, &work).await;
                let (peer, blocks) = (&self.producers[at].peer, self.reserve(&work).await);
                let mut pull = self.exchange.pull([peer], key, blocks).into_future();
                let early = drop_after(polls, &mut pull).await;
                let producer = &mut self.producers[at];
                producer.dialled = None;
                producer.dialled = Some(self.exchange.connect(&producer.addr).await.unwrap());
                let outcome = match early {
                    Some(outcome) => outcome,
                    None => pull.await,
                };
                judge(key, outcome, &[seed], &[ErrorKind::Closed, PeerLost]).await;
            }
            Fault::Overload => {
                // More pulls than may wait at the producer, for an offer that comes after them.
                let peer = &self.producers[at].peer;
                let pull = |_| {
                    let none = self.exchange.pool().lease(&[]).unwrap();
                    self.exchange
                        .pull([peer], key, none)
                        .blocks(&[])
                        .partial()
                        .into_future()
                };
                let early = try_join_all((0..MAX_PEER_OPERATIONS + 100).map(pull));
                let (early, ()) = tokio::join!(biased; early, self.order(at, &work));
                early.unwrap();
                judge(key, self.take(at, &work).await, &[seed], &[]).await;
            }
            Fault::NoDescriptors => {
                let Producer { process, addr, .. } = &self.producers[at];
                process.send([random.u8(..12)]);
                process.expect("done");
                let refusal = self.exchange.connect(addr).await.unwrap_err();
                assert_eq!(refusal.kind(), LimitReached, "{key}: {refusal}");
                self.order(at, &work).await;
                judge(key, self.take(at, &work).await, &[seed], &[]).await;
                process.send([u8::MAX]);
                process.expect("done");
            }
        }
        for producer in &self.producers {
            producer.peer.abort(key).await.unwrap();
        }
    }

    /// A pull from both producers, as the stages of a pipeline, works after every fault.
    async fn check_health(&self, fault: &str, random: &mut Rng) {
        let key = format!("after {fault}");
        let (mut work, split) = (work(&key, random), random.u8(1..LAYERS as u8));
        for (at, layers) in [0..split, split..LAYERS as u8].into_iter().enumerate() {
            work.layers = layers;
            self.order(at, &work).await;
        }
        let stages = self.producers.iter().map(|producer| &producer.peer);
        let pulled = self
            .exchange
            .pull(stages, &key, self.reserve(&work).await)
            .await;
        judge(&key, pulled, &[work.seed], &[]).await;
        all_blocks_come_back(&self.exchange).await;
    }

    async fn order(&self, at: usize, work: &Work) {
        self.producers[at]
            .peer
            .notify("work", work.to_bytes())
            .await
            .unwrap();
    }

    async fn reserve(&self, work: &Work) -> Lease<Exposed> {
        let mut blocks = self
            .exchange
            .pool()
            .reserve(work.blocks.into())
            .await
            .unwrap();
        blocks.fill(0xdd);
        blocks
    }

    async fn take(&self, at: usize, work: &Work) -> Outcome {
        let (peer, blocks) = (&self.producers[at].peer, self.reserve(work).await);
        match work.is_push {
            true => self.exchange.receive(&work.key, blocks).await,
            false => self.exchange.pull([peer], &work.key, blocks).await,
        }
    }
}
