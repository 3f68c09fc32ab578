//! Block pulls, small reads and many peers through `nixl`.

use std::time::Instant;

use nixl::{Access, Agent, Descriptor, Exposed, Layout, Metadata, Peer, Pool, RemoteKey};
use xferguard_benches::Result;
use xferguard_benches::data::{self, Draw};
use xferguard_benches::side::Side;
use xferguard_benches::tensors::Tensors;

use crate::{blocks, leave};

/// Exports `source` from each of `count` agents, until the initiator is done.
async fn own(side: &Side, source: Pool<Exposed>, count: usize) -> Result {
    let mut kept = Vec::new();
    for index in 0..count {
        let agent = Agent::builder(format!("owner-{index}")).build()?;
        let export = agent.register(&source)?.export(Access::Read)?;
        side.send(&agent.metadata()?.to_bytes())?;
        side.send(&export.descriptor().to_bytes())?;
        kept.push((agent, export));
    }
    leave(side).await
}

async fn join(agent: &Agent, metadata: &[u8], descriptor: &[u8]) -> Result<(Peer, RemoteKey)> {
    let peer = agent.connect(&Metadata::from_bytes(metadata)?).await?;
    let key = peer.import(&Descriptor::from_bytes(descriptor)?).await?;
    Ok((peer, key))
}

/// With the option `emulated`, every read is a NIXL READ, on one host too.
async fn join_to_read(side: &Side, agent: &Agent) -> Result<(Peer, RemoteKey)> {
    let (peer, mut key) = join(agent, &side.receive()?, &side.receive()?).await?;
    #[allow(unsafe_code)]
    if side.has("emulated") {
        // SAFETY: the owner is the benchmark's own process.
        key = unsafe { key.allow_emulated_reads() };
    }
    Ok((peer, key))
}

/// Reads as the crate chooses to, unless an option asks for a `pull` or for UCX's `emulated` READ.
pub async fn blocks(side: &Side) -> Result {
    let pools = Draw::new(side)?;
    if side.is_owner() {
        return own(side, pools.source()?, 1).await;
    }
    let agent = Agent::builder("initiator").build()?;
    if side.has("pull") {
        let pool = agent.register(&Pool::exposed(pools.layout)?)?;
        let (peer, key) = join(&agent, &side.receive()?, &side.receive()?).await?;
        blocks::sample(side, &pool, async |draw| {
            peer.pull(pool.lease(draw.to())?, key.blocks(draw.from())?)
                .await?;
            Ok(())
        })
        .await?;
        return leave(side).await;
    }
    let pool = agent.register(&pools.destination()?)?;
    let (peer, key) = join_to_read(side, &agent).await?;
    blocks::sample(side, &pool, async |draw| {
        peer.read(pool.lease(draw.to())?, key.blocks(draw.from())?)
            .await?;
        Ok(())
    })
    .await?;
    leave(side).await
}

/// Reads if that needs nothing of the owner, and pulls otherwise.
pub async fn tensors(side: &Side) -> Result {
    let tensors = Tensors::new(side)?;
    if side.is_owner() {
        return own(side, tensors.pool()?, 1).await;
    }
    let agent = Agent::builder("initiator").build()?;
    let pool = agent.register(&tensors.pool::<Exposed>()?)?;
    let (peer, key) = join(&agent, &side.receive()?, &side.receive()?).await?;
    let list = blocks::list(&tensors, &pool, &key)?;
    let read = async || {
        match key.is_one_sided() {
            true => peer.read_ranges(vec![pool.lease_all()?], &list).await?,
            false => peer.pull_ranges(vec![pool.lease_all()?], &list).await?,
        };
        Ok(())
    };
    tensors.sample(side, &pool, read).await?;
    leave(side).await
}

/// Prints the microseconds of one READ, for each sample of `repeats`.
pub async fn latency(side: &Side) -> Result {
    let mut draw = Draw::new(side)?;
    if side.is_owner() {
        return own(side, data::source(draw.layout)?, 1).await;
    }
    let agent = Agent::builder("initiator").build()?;
    let pool = agent.register(&data::destination(draw.layout)?)?;
    let (peer, key) = join_to_read(side, &agent).await?;
    let repeats = side.number("repeats")?;
    for _ in 0..side.number("samples")? {
        draw.next(&pool)?;
        let mut lease = pool.lease(draw.to())?;
        let elapsed = if side.has("repost") {
            let mut prepared = peer.prepare_read(lease, key.blocks(draw.from())?)?;
            let start = Instant::now();
            for _ in 0..repeats {
                prepared = prepared.post().await?;
            }
            let elapsed = start.elapsed();
            drop(prepared);
            elapsed
        } else {
            let start = Instant::now();
            for _ in 0..repeats {
                lease = peer.read(lease, key.blocks(draw.from())?).await?;
            }
            let elapsed = start.elapsed();
            drop(lease);
            elapsed
        };
        println!("{}", elapsed.as_secs_f64() * 1e6 / repeats as f64);
        draw.check(&pool)?;
    }
    leave(side).await
}

/// The owner's process holds the peers. The initiator connects to each and reads a block from it.
pub async fn peers(side: &Side) -> Result {
    let layout = Layout::paged(1, 4096);
    if side.is_owner() {
        return own(side, data::source(layout)?, side.number("peers")?).await;
    }
    let agent = Agent::builder("initiator").build()?;
    let pool = agent.register(&data::destination(layout)?)?;
    let _peers = blocks::gather(side, async |metadata, descriptor| {
        let (peer, key) = join(&agent, metadata, descriptor).await?;
        let mut block = peer.read(pool.lease(&[0])?, key.blocks(&[0])?).await?;
        data::check(&block, layout.block_bytes(), [0])?;
        block.fill(0);
        Ok((peer, key))
    })
    .await?;
    leave(side).await
}
