//! Random transfers between tensor-parallel sizes, against a plain element-by-element copy.

use std::ops::Range;

use fastrand::Rng;
use futures_util::future::try_join_all;
use xferguard::Layout;
use xferguard::kv::Order;

use super::*;

const SIZES: [usize; 3] = [1, 2, 4];
const CASES: u64 = 90;
const POOL: usize = 6;
const LAYERS: usize = 3;
const TOKENS: usize = 5;
const HEAD_BYTES: usize = 6;
const UNTOUCHED: u8 = 0;

/// Both processes draw the same case from its seed.
struct Case {
    sizes: [usize; 2],
    rank: usize,
    ids: [Vec<u32>; 2],
    layers: Range<usize>,
    heads: Range<usize>,
    push: bool,
}

impl Case {
    fn draw(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let sizes = [SIZES[seed as usize % 3], SIZES[seed as usize / 3 % 3]];
        let (rank, count) = (random.usize(..sizes[1]), random.usize(1..=POOL));
        let ids = [(); 2].map(|()| {
            let mut ids = Vec::from_iter(0..POOL as u32);
            random.shuffle(&mut ids);
            ids.split_off(POOL - count)
        });
        let mut some_of = |all: Range<usize>| {
            let start = random.usize(all.clone());
            if random.bool() {
                all
            } else {
                start..random.usize(start + 1..=all.end)
            }
        };
        let (layers, heads) = (some_of(0..LAYERS), some_of(sharded(rank, sizes[1]).shard()));
        Self {
            sizes,
            rank,
            ids,
            layers,
            heads,
            push: random.bool(),
        }
    }
}

/// With two heads, the four ranks hold each twice.
fn sharded(rank: usize, size: usize) -> Shape {
    let (order, heads) = match &*std::env::var("MODEL").unwrap() {
        "tokens first" => (Order::TokensFirst, 8),
        "heads first" => (Order::HeadsFirst, 8),
        _ => (Order::TokensFirst, 2),
    };
    let shape = Shape::new()
        .with_layers(LAYERS)
        .with_heads(heads)
        .with_head_size(HEAD_BYTES / 2);
    shape
        .with_tokens(TOKENS)
        .with_order(order)
        .with_shard(rank, size)
}

/// One block of a shard, with `byte(layer, head, rest)` in each place.
fn block(shape: &Shape, byte: impl Fn(usize, usize, usize) -> u8) -> Vec<u8> {
    let (mut bytes, shard) = (Vec::new(), shape.shard());
    for part in 0..2 * LAYERS {
        for cell in 0..TOKENS * shard.len() {
            let (token, head) = match shape.order() {
                Order::TokensFirst => (cell / shard.len(), cell % shard.len()),
                _ => (cell % TOKENS, cell / TOKENS),
            };
            bytes.extend((0..HEAD_BYTES).map(|at| {
                byte(
                    part / 2,
                    shard.start + head,
                    ((part % 2) * TOKENS + token) * HEAD_BYTES + at,
                )
            }));
        }
    }
    bytes
}

fn value(id: u32, layer: usize, head: usize, rest: usize) -> u8 {
    Rng::with_seed((((id as usize * 64 + layer) * 64 + head) * 1024 + rest) as u64).u8(1..)
}

/// The ranks of each size, each size with another arrangement of its memory.
async fn ranks(side: &str) -> Vec<Vec<Exchange>> {
    let mut groups = Vec::new();
    for (index, size) in SIZES.into_iter().enumerate() {
        let mut group = Vec::new();
        for rank in 0..size {
            let shape = sharded(rank, size);
            let part = shape.layout(POOL).part_bytes();
            let layout = match (index + side.len()) % 3 {
                0 => shape.layout(POOL),
                1 => Layout::paged(POOL, part).with_regions(2 * LAYERS),
                _ => Layout::paged(POOL, part)
                    .with_parts(2 * LAYERS)
                    .with_strides(2 * LAYERS * (part + 3), part + 3),
            };
            let builder = Exchange::builder(format!("{side}-{rank}-{size}"), shape)
                .timeout(PATIENCE)
                .heartbeat(PATIENCE / 2, PATIENCE)
                .lease_duration(PATIENCE);
            group.push(
                builder
                    .listen(support::any_port())
                    .build(engine(), &Pool::exposed(layout).unwrap())
                    .await
                    .unwrap(),
            );
        }
        groups.push(group);
    }
    groups
}

fn of_size<T>(groups: &[Vec<T>], size: usize) -> &[T] {
    groups.iter().find(|group| group.len() == size).unwrap()
}

async fn produce(parent: Channel) {
    let groups = ranks("prefill").await;
    for exchange in groups.iter().flatten() {
        let mut all = exchange.pool().lease_all().unwrap();
        let shape = exchange.identity().shape();
        let bytes = (0..POOL as u32)
            .flat_map(|id| block(shape, |layer, head, rest| value(id, layer, head, rest)));
        all.write(0, &bytes.collect::<Vec<_>>()).unwrap();
        tokio::spawn(
            exchange
                .offer("all", all.into_shared())
                .consumers(usize::MAX)
                .into_future(),
        );
        parent.send(exchange.local_addr().unwrap().to_string());
    }
    for (seed, case) in (0..CASES)
        .map(Case::draw)
        .enumerate()
        .filter(|(_, case)| case.push)
    {
        let consumer = format!("decode-{}-{}", case.rank, case.sizes[1]);
        let (mut pushes, mut next_head) = (Vec::new(), case.heads.start);
        for exchange in of_size(&groups, case.sizes[0]) {
            // Of the ranks that hold a head, one sends it.
            let heads = next_head..case.heads.end.min(exchange.identity().shape().shard().end);
            for layer in case.layers.clone().filter(|_| !heads.is_empty()) {
                let blocks = exchange.pool().share(&case.ids[0]).unwrap();
                let push = exchange.push(&exchange.peer(&consumer), &seed.to_string(), blocks);
                pushes.push(
                    push.layers(layer..layer + 1)
                        .heads(heads.clone())
                        .into_future(),
                );
            }
            next_head = next_head.max(heads.end);
        }
        try_join_all(pushes).await.unwrap();
    }
    parent.recv();
}

async fn consume() {
    let mut child = support::peer("prefill", &[], |parent| run(produce(parent)));
    let groups = ranks("decode").await;
    let addrs: Vec<_> = groups
        .iter()
        .flatten()
        .map(|_| child.recv_string())
        .collect();
    let mut connections = Vec::new();
    for exchange in groups.iter().flatten() {
        connections.push(
            try_join_all(addrs.iter().map(|addr| exchange.connect(addr)))
                .await
                .unwrap(),
        );
    }
    for seed in 0..CASES {
        let Case {
            sizes,
            rank,
            ids,
            layers,
            heads,
            push,
        } = Case::draw(seed);
        let exchange = &of_size(&groups, sizes[1])[rank];
        let mut blocks = lease(exchange, &ids[1]);
        blocks.fill(UNTOUCHED);
        let blocks = if push {
            exchange
                .receive(&seed.to_string(), blocks)
                .layers(layers.clone())
                .heads(heads.clone())
                .await
        } else {
            let producers: Vec<_> = (0..sizes[0])
                .map(|rank| exchange.peer(&format!("prefill-{rank}-{}", sizes[0])))
                .collect();
            exchange
                .pull(&producers, "all", blocks)
                .blocks(&ids[0])
                .layers(layers.clone())
                .heads(heads.clone())
                .await
        };
        let expected = ids[0].iter().flat_map(|&id| {
            block(exchange.identity().shape(), |layer, head, rest| {
                if layers.contains(&layer) && heads.contains(&head) {
                    value(id, layer, head, rest)
                } else {
                    UNTOUCHED
                }
            })
        });
        assert!(
            blocks.unwrap().to_vec().into_iter().eq(expected),
            "seed {seed}"
        );
    }
    child.send("done");
    child.join();
}

#[test]
fn transfers_between_tensor_parallel_sizes_agree_with_a_plain_copy() {
    on_each_path(|| support::isolated(&[("MODEL", "tokens first")], || run(consume())));
}

#[test]
fn so_do_those_with_heads_first_and_with_replicated_heads() {
    on_one_path(|| {
        for model in ["heads first", "replicated"] {
            support::isolated(&[("MODEL", model)], || run(consume()));
        }
    });
}
