//! A producer, which offers and pushes what its consumer's notifications ask for.

use std::fs::File;
use std::ops::Range;

use futures_util::future::join_all;
use support::{Channel, pattern};
use xferguard::kv::Exchange;
use xferguard::{Error, ErrorKind, Window};

use super::{LAYERS, all_blocks_come_back, block_on, build, builder, drop_after};

/// What a notification under the key `work` asks for.
#[derive(Clone)]
pub struct Work {
    pub key: String,
    pub is_push: bool,
    pub blocks: u8,
    /// The seed of the blocks' pattern.
    pub seed: u8,
    /// The layers that an offer has.
    pub layers: Range<u8>,
    /// After how many polls the operation is dropped, if it is.
    pub polls: Option<u8>,
}

impl Work {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Range { start, end } = self.layers;
        let polls = self.polls.unwrap_or(u8::MAX);
        let fields = [
            self.is_push.into(),
            self.blocks,
            self.seed,
            start,
            end,
            polls,
        ];
        [&fields, self.key.as_bytes()].concat()
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        let (&[is_push, blocks, seed, start, end, polls], key) = bytes.split_first_chunk().unwrap();
        Self {
            key: String::from_utf8(key.into()).unwrap(),
            is_push: is_push == 1,
            blocks,
            seed,
            layers: start..end,
            polls: (polls != u8::MAX).then_some(polls),
        }
    }
}

pub fn main(parent: Channel) {
    // A panic in a task is a finding too.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    block_on(async {
        let exchange = build(builder(&parent.recv_string()).listen(support::any_port())).await;
        parent.send(exchange.local_addr().unwrap().to_string());
        tokio::spawn(take_work(exchange.clone()));
        limit_descriptors(support::Probe::this().descriptors() + 200);
        let mut files = Vec::new();
        loop {
            let order = parent.recv_timeout(std::time::Duration::from_secs(3600));
            match order.unwrap()[..] {
                [] => break,
                [spare] => {
                    files.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
                    files.truncate(files.len().saturating_sub(spare.into()));
                }
                _ => panic!("an order is the number of descriptors to leave, or nothing"),
            }
            parent.send("done");
        }
        all_blocks_come_back(&exchange).await;
    });
}

fn limit_descriptors(count: usize) {
    let limit = libc::rlimit {
        rlim_cur: count as u64,
        rlim_max: count as u64,
    };
    // SAFETY: the pointer is valid for the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
}

async fn take_work(exchange: Exchange) {
    let next = || {
        exchange
            .notifications("work", 1)
            .timeout(std::time::Duration::MAX)
    };
    while let Ok(orders) = next().await {
        tokio::spawn(work(exchange.clone(), Work::from_bytes(orders[0].data())));
    }
}

async fn work(exchange: Exchange, work: Work) {
    let (key, consumer) = (&work.key, exchange.peer("consumer"));
    let mut blocks = exchange.pool().reserve(work.blocks.into()).await.unwrap();
    blocks
        .write(0, &pattern::bytes(work.seed.into(), blocks.len()))
        .unwrap();
    let parts = |layers: Range<u8>| 2 * usize::from(layers.start)..2 * usize::from(layers.end);
    for absent in [0..work.layers.start, work.layers.end..LAYERS as u8] {
        blocks
            .set_window(Window::all().parts(parts(absent)))
            .unwrap();
        blocks.fill(0);
    }
    blocks
        .set_window(Window::all().parts(parts(work.layers.clone())))
        .unwrap();
    let ids: Vec<_> = blocks.ids().collect();
    let blocks = blocks.into_shared();
    let operation = async {
        if !work.is_push {
            return vec![exchange.offer(key, blocks).await];
        }
        let push = async |layer| {
            let push = exchange.push(&consumer, key, blocks.clone());
            push.layers(layer..layer + 1)
                .await
                .map(drop)
                .map_err(Error::from)
        };
        // The rest follows even if the first layer is refused.
        let first = push(0).await;
        [vec![first], join_all((1..LAYERS).map(push)).await].concat()
    };
    let outcomes = match work.polls {
        Some(polls) => drop_after(polls, operation).await,
        None => Some(operation.await),
    };
    // A read that outlives the operation must not pass these bytes on.
    if let Ok(mut reused) = exchange.pool().lease(&ids) {
        reused.fill(0xee);
    }
    let Some(outcomes) = outcomes else {
        // The consumer may have gone on to its next fault, and hung up.
        return drop(consumer.abort(key).await);
    };
    for error in outcomes.into_iter().filter_map(Result::err) {
        use ErrorKind::*;
        assert!(
            matches!(error.kind(), Busy | Cancelled | Stale | PeerLost),
            "{key}: {error:?}"
        );
    }
}
