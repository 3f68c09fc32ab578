//! What the engines' measurements have in common.

use std::time::Instant;

use memory::engine::RemoteMemory;
use memory::{Pool, RangeList, Visibility};
use xferguard_benches::data::Draw;
use xferguard_benches::side::Side;
use xferguard_benches::tensors::Tensors;
use xferguard_benches::{Result, gauge};

/// Prints a figure for each pull of a fresh draw or, with the option `memory`, the KiB that the
/// process has grown by after all of them.
pub async fn sample<V: Visibility>(
    side: &Side,
    pool: &Pool<V>,
    pull: impl AsyncFn(&Draw) -> Result,
) -> Result {
    let mut draw = Draw::new(side)?;
    let before = gauge::baseline_kib()?;
    for _ in 0..side.number("samples")? {
        draw.next(pool)?;
        let figure = gauge::of_transfer(side, pull(&draw)).await?;
        draw.check(pool)?;
        if !side.has("memory") {
            println!("{figure}");
        }
    }
    if side.has("memory") {
        println!("{}", gauge::private_kib()? - before);
    }
    Ok(())
}

/// Prints the milliseconds that it takes to `join` each peer in turn or, with the options `memory`
/// and `idle`, what holding them all costs.
pub async fn gather<T>(
    side: &Side,
    join: impl AsyncFn(&[u8], &[u8]) -> Result<T>,
) -> Result<Vec<T>> {
    let mut introductions = Vec::new();
    for _ in 0..side.number("peers")? {
        introductions.push((side.received().await?, side.received().await?));
    }
    let (before, start) = (gauge::baseline_kib()?, Instant::now());
    let mut peers = Vec::new();
    for (address, descriptor) in &introductions {
        peers.push(join(address, descriptor).await?);
    }
    let figure = if side.has("idle") {
        gauge::idle_percent().await
    } else if side.has("memory") {
        gauge::private_kib()? - before
    } else {
        start.elapsed().as_secs_f64() * 1e3
    };
    println!("{figure}");
    Ok(peers)
}

/// The ranges of `tensors`, between one lease of all of `pool` and `key`.
pub fn list<V: Visibility, K: RemoteMemory>(
    tensors: &Tensors,
    pool: &Pool<V>,
    key: &K,
) -> Result<RangeList<K>> {
    let mut list = RangeList::new();
    for range in tensors.in_pool(pool)? {
        list.push((0, range.clone()), (key, range));
    }
    Ok(list)
}
