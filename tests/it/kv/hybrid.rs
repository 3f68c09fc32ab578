//! Caches of several groups, and stages and ranks that the two sides cut differently.

use std::ops::Range;

use futures_util::future::try_join_all;
use xferguard::kv::{Element, Order};

use super::*;

/// Full attention, a sliding window in FP8, and a recurrent state.
pub fn groups() -> [Shape; 3] {
    let heads = Shape::new().with_heads(4).with_head_size(8);
    let full = heads.clone().with_layers(6).with_tokens(16);
    let sliding = heads.with_layers(3).with_tokens(4);
    let state = Shape::opaque(50).with_layers(2).with_heads(4);
    [
        full.with_element(Element::Bf16),
        (sliding.with_element(Element::F8E4M3)).with_order(Order::HeadsFirst),
        state.with_element(Element::F32),
    ]
}

/// The blocks that a request has in each group.
const SIZES: [usize; 3] = [5, 2, 1];

/// What a process with `shape` holds of a request's blocks. Each head of each token has its own bytes.
pub fn contents(shape: &Shape, seed: usize, blocks: Range<usize>) -> Vec<u8> {
    let mut cells = Vec::from_iter(
        (0..shape.tokens()).flat_map(|token| shape.shard().map(move |head| (head, token))),
    );
    if shape.order() == Order::HeadsFirst {
        cells.sort_unstable();
    }
    let parts = shape.stage().start * shape.tensors()..shape.stage().end * shape.tensors();
    let mut bytes = Vec::new();
    for (block, part) in blocks.flat_map(|block| parts.clone().map(move |part| (block, part))) {
        for &(head, token) in &cells {
            let cell = [seed, block, part, head, token]
                .iter()
                .fold(0, |all, it| all * 64 + it);
            let len = shape.head_size() * shape.element_bytes();
            bytes.extend(pattern::bytes(cell as u64, len));
        }
    }
    bytes
}

pub struct Rank {
    pub exchange: Exchange,
    pub pools: Vec<Pool<Exposed>>,
}

impl Rank {
    pub async fn new(
        name: &str,
        shapes: &[Shape],
        engine: Engine,
        settings: impl FnOnce(ExchangeBuilder) -> ExchangeBuilder,
    ) -> Self {
        let pools = Vec::from_iter(
            shapes
                .iter()
                .map(|it| Pool::exposed(it.layout(16)).unwrap()),
        );
        let mut builder = settings(Exchange::builder(name, shapes[0].clone()));
        for (shape, pool) in shapes.iter().zip(&pools).skip(1) {
            builder = builder.group(shape.clone(), pool);
        }
        let exchange = builder.build(engine, &pools[0]).await.unwrap();
        Self { exchange, pools }
    }

    fn shape(&self, group: usize) -> &Shape {
        &self.exchange.identity().shapes()[group]
    }

    /// The groups of which it has layers.
    fn groups(&self) -> impl Iterator<Item = usize> {
        (0..self.pools.len()).filter(|&group| !self.shape(group).stage().is_empty())
    }

    pub async fn reserve(&self, group: usize, count: usize) -> Lease<Exposed> {
        self.pools[group].reserve(count).await.unwrap()
    }

    pub async fn computed(
        &self,
        group: usize,
        seed: usize,
        blocks: Range<usize>,
    ) -> SharedLease<Exposed> {
        let mut lease = self.reserve(group, blocks.len()).await;
        lease
            .write(0, &contents(self.shape(group), seed, blocks))
            .unwrap();
        lease.into_shared()
    }

    #[track_caller]
    pub fn check(&self, lease: &Lease<Exposed>, seed: usize, blocks: Range<usize>) {
        let group = self.pools.iter().position(|pool| pool.owns(lease)).unwrap();
        let expected = contents(self.shape(group), seed, blocks);
        assert!(lease.to_vec() == expected, "in group {group}");
    }
}

/// The layers that each stage has of each group, and the ranks in a stage.
type Cut = (&'static [[Range<usize>; 3]], usize);

const WHOLE: Cut = (&[[0..6, 0..3, 0..2]], 1);
const PREFILL: Cut = (&[[0..4, 0..2, 0..0], [4..6, 2..3, 0..2]], 2);
const DECODE: Cut = (
    &[[0..1, 0..1, 0..1], [1..5, 1..3, 1..1], [5..6, 3..3, 1..2]],
    1,
);

fn shapes((stages, ranks): Cut) -> Vec<Vec<Shape>> {
    let places = stages
        .iter()
        .flat_map(|stage| (0..ranks).map(move |rank| (stage, rank)));
    let cut = |(stage, rank): (&[Range<usize>; 3], usize)| {
        let groups = groups().into_iter().zip(stage.clone());
        Vec::from_iter(groups.map(|(it, layers)| it.with_stage(layers).with_shard(rank, ranks)))
    };
    places.map(cut).collect()
}

fn meet(one: &Shape, other: &Shape) -> bool {
    let meet = |a: Range<usize>, b: Range<usize>| a.start.max(b.start) < a.end.min(b.end);
    meet(one.stage(), other.stage()) && meet(one.shard(), other.shard())
}

/// The producers' cut and the consumers'.
fn cuts() -> (Cut, Cut) {
    match std::env::var("CUTS").unwrap().as_str() {
        "none" => (WHOLE, WHOLE),
        "fewer ranks" => (PREFILL, DECODE),
        _ => (DECODE, PREFILL),
    }
}

fn patient(builder: ExchangeBuilder) -> ExchangeBuilder {
    builder
        .timeout(PATIENCE)
        .lease_duration(PATIENCE)
        .heartbeat(BRIEF, PATIENCE)
}

/// Offers one request, and then pushes another a block at a time, the last block first.
async fn produce(rank: &Rank, consumers: &[Vec<Shape>]) {
    let shares = |theirs: &[Shape], group: usize| meet(rank.shape(group), &theirs[group]);
    let mut leases = Vec::new();
    for group in rank.groups() {
        leases.push(rank.computed(group, 1, 0..SIZES[group]).await);
    }
    let pulling = consumers
        .iter()
        .filter(|it| (0..3).any(|group| shares(it, group)));
    let offer = rank.exchange.offer("pulled", leases).payload("first token");
    offer.consumers(pulling.count()).await.unwrap();

    for group in rank.groups() {
        for at in (0..SIZES[group]).rev() {
            let chunk = rank.computed(group, 2, at..at + 1).await;
            for (index, _) in consumers
                .iter()
                .enumerate()
                .filter(|(_, it)| shares(it, group))
            {
                let consumer = rank.exchange.peer(&format!("decode-{index}"));
                let push = rank.exchange.push(&consumer, "pushed", chunk.clone());
                push.at(at).await.unwrap();
            }
        }
    }
}

fn producers(parent: Channel) {
    run(async {
        let (mut ranks, consumers) = (Vec::new(), shapes(cuts().1));
        for shapes in shapes(cuts().0) {
            let listening = |builder| patient(builder).listen(support::any_port());
            let rank = Rank::new("prefill", &shapes, engine(), listening).await;
            parent.send(rank.exchange.local_addr().unwrap().to_string());
            ranks.push(rank);
        }
        parent.expect("connected");
        futures_util::future::join_all(ranks.iter().map(|rank| produce(rank, &consumers))).await;
    });
}

async fn consume((rank, peers): &(Rank, Vec<Peer>)) -> xferguard::Result<()> {
    let held = rank.exchange.hold(peers, "pulled").await?;
    assert_eq!(held.payload(), b"first token");
    // It has the first two blocks of full attention already.
    let wanted = |group: usize| if group == 0 { 2 } else { 0 }..SIZES[group];
    let mut leases = Vec::new();
    for group in rank.groups() {
        assert_eq!(held.group_blocks()[group], SIZES[group]);
        leases.push(rank.reserve(group, wanted(group).len()).await);
    }
    let leases = held.pull(leases).group(0).at(2).await?;
    for (group, lease) in rank.groups().zip(&leases) {
        rank.check(lease, 1, wanted(group));
    }
    drop(leases);
    let mut leases = Vec::new();
    for group in rank.groups() {
        leases.push(rank.reserve(group, SIZES[group]).await);
    }
    let leases = rank.exchange.receive("pushed", leases).watch(peers).await?;
    for (group, lease) in rank.groups().zip(&leases) {
        rank.check(lease, 2, 0..SIZES[group]);
    }
    Ok(())
}

fn moves_a_request_each_way() {
    run(async {
        let mut child = support::peer("producers", &[], producers);
        let addrs = Vec::from_iter(shapes(cuts().0).iter().map(|_| child.recv_string()));
        let mut consumers = Vec::new();
        for (index, shapes) in shapes(cuts().1).iter().enumerate() {
            let rank = Rank::new(&format!("decode-{index}"), shapes, engine(), patient).await;
            let peers = try_join_all(addrs.iter().map(|addr| rank.exchange.connect(addr)));
            let peers = peers.await.unwrap();
            consumers.push((rank, peers));
        }
        child.send("connected");
        try_join_all(consumers.iter().map(consume)).await.unwrap();
        child.join();
    });
}

#[test]
fn a_hybrid_cache_moves_its_three_groups_under_one_key() {
    on_each_path(|| support::isolated(&[("CUTS", "none")], moves_a_request_each_way));
}

#[test]
fn stages_and_ranks_may_be_cut_differently_on_the_two_sides() {
    on_the_network(|| {
        for cuts in ["fewer ranks", "more ranks"] {
            support::isolated(&[("CUTS", cuts)], moves_a_request_each_way);
        }
    });
}
