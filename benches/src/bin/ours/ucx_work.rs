//! Block pulls, small messages and many peers through `ucx`.

use std::time::Instant;

use ucx::{Access, Address, Context, Descriptor, Endpoint, Layout, Path, RemoteKey, Worker};
use xferguard_benches::Result;
use xferguard_benches::data::{self, Draw};
use xferguard_benches::side::Side;
use xferguard_benches::tensors::Tensors;

use crate::{blocks, leave};

pub const DATA: u16 = 0;
pub const SIGNAL: u16 = 1;

#[allow(unsafe_code)]
pub fn context(side: &Side) -> Result<Context> {
    if !side.has("unguarded") {
        return Ok(Context::new()?);
    }
    // SAFETY: no process of a benchmark dies before its peer has finished.
    Ok(unsafe { Context::builder().allow_unguarded() }.build()?)
}

fn worker(side: &Side) -> Result<Worker> {
    worker_in(&context(side)?, side)
}

pub fn worker_in(context: &Context, side: &Side) -> Result<Worker> {
    let mut builder = context.worker().busy_poll(side.has("busy"));
    if let Ok(threads) = side.number("threads") {
        builder = builder.copy_threads(threads);
    }
    Ok(builder.build()?)
}

pub async fn connect(side: &Side, worker: &Worker) -> Result<Endpoint> {
    if side.is_owner() {
        side.send(&worker.address()?.to_bytes())?;
        let greeting = worker.receive(SIGNAL).await?;
        return Ok(greeting.sender().ok_or("the greeting has no sender")?);
    }
    let address = Address::from_bytes(&side.received().await?)?;
    let endpoint = worker.connect_to(&address).await?;
    endpoint.send(SIGNAL, Vec::<u8>::new()).await?;
    Ok(endpoint)
}

/// Takes the native path if `path` says so, and otherwise checks that the crate chose `path`.
pub async fn import(side: &Side, endpoint: &Endpoint) -> Result<RemoteKey> {
    let import = endpoint.import(&Descriptor::from_bytes(&side.received().await?)?);
    let (key, expected) = match side.option("path") {
        Some("native") => (import.path(Path::Native).await?, Path::Native),
        Some("served") => (import.await?, Path::Served),
        _ => (import.await?, Path::Direct),
    };
    if key.path() != expected {
        return Err(format!("the path is {:?}", key.path()).into());
    }
    Ok(key)
}

pub async fn blocks(side: &Side) -> Result {
    let (worker, pools) = (worker(side)?, Draw::new(side)?);
    let endpoint = connect(side, &worker).await?;
    if side.is_owner() {
        let pool = worker.register(&pools.source()?)?;
        let export = pool.export(Access::Read)?;
        side.send(&export.descriptor().to_bytes())?;
        if side.has("busy") {
            endpoint.receive(SIGNAL).await?;
        }
        return leave(side).await;
    }
    let pool = worker.register(&pools.destination()?)?;
    let key = import(side, &endpoint).await?;
    blocks::sample(side, &pool, async |draw| {
        endpoint
            .get(pool.lease(draw.to())?, key.blocks(draw.from())?)
            .await?;
        Ok(())
    })
    .await?;
    endpoint.send(SIGNAL, Vec::<u8>::new()).await?;
    leave(side).await
}

pub async fn tensors(side: &Side) -> Result {
    let (tensors, worker) = (Tensors::new(side)?, worker(side)?);
    let endpoint = connect(side, &worker).await?;
    let pool = worker.register(&tensors.pool()?)?;
    if side.is_owner() {
        let export = pool.export(Access::Read)?;
        side.send(&export.descriptor().to_bytes())?;
        return leave(side).await;
    }
    let list = blocks::list(&tensors, &pool, &import(side, &endpoint).await?)?;
    let read = async || {
        endpoint.get_ranges(vec![pool.lease_all()?], &list).await?;
        Ok(())
    };
    tensors.sample(side, &pool, read).await?;
    leave(side).await
}

/// Prints the microseconds of one way, for each sample of `count` round trips.
pub async fn ping(side: &Side) -> Result {
    let endpoint = connect(side, &worker(side)?).await?;
    let (samples, count) = (side.number("samples")?, side.number("count")?);
    let (is_owner, mut counter, mut buffer) = (side.is_owner(), 0u64, vec![0; 8]);
    for _ in 0..samples {
        let start = Instant::now();
        for _ in 0..count {
            counter += 1;
            if is_owner {
                expect(&endpoint.receive(DATA).await?, counter)?;
            }
            buffer.copy_from_slice(&counter.to_ne_bytes());
            buffer = endpoint.send(DATA, buffer).await?;
            if !is_owner {
                expect(&endpoint.receive(DATA).await?, counter)?;
            }
        }
        if !is_owner {
            let elapsed = start.elapsed();
            println!("{}", elapsed.as_secs_f64() * 1e6 / 2.0 / count as f64);
        }
    }
    leave(side).await
}

/// Prints the millions of 8-byte messages a second, for each sample of `count`.
pub async fn rate(side: &Side) -> Result {
    let endpoint = connect(side, &worker(side)?).await?;
    let (count, mut buffer) = (side.number("count")? as u64, vec![0; 8]);
    for _ in 0..side.number("samples")? {
        if side.is_owner() {
            for counter in 0..count {
                expect(&endpoint.receive(DATA).await?, counter)?;
            }
            endpoint.send(SIGNAL, Vec::<u8>::new()).await?;
            continue;
        }
        let start = Instant::now();
        for counter in 0..count {
            buffer.copy_from_slice(&counter.to_ne_bytes());
            buffer = endpoint.send(DATA, buffer).await?;
        }
        endpoint.receive(SIGNAL).await?;
        println!("{}", count as f64 / start.elapsed().as_secs_f64() / 1e6);
    }
    leave(side).await
}

fn expect(message: &ucx::Message, counter: u64) -> Result {
    match message.data() == counter.to_ne_bytes() {
        true => Ok(()),
        false => Err("a counter arrived wrong".into()),
    }
}

/// The owner's process holds the peers. The initiator connects to each and reads a block from it.
pub async fn peers(side: &Side) -> Result {
    let layout = Layout::paged(1, 4096);
    if side.is_owner() {
        let (context, source, mut kept) = (context(side)?, data::source(layout)?, Vec::new());
        for _ in 0..side.number("peers")? {
            let worker = context.worker().build()?;
            let export = worker.register(&source)?.export(Access::Read)?;
            side.send(&worker.address()?.to_bytes())?;
            side.send(&export.descriptor().to_bytes())?;
            kept.push((worker, export));
        }
        return leave(side).await;
    }
    let worker = worker(side)?;
    let pool = worker.register(&data::destination(layout)?)?;
    let _peers = blocks::gather(side, async |address, descriptor| {
        let endpoint = worker.connect_to(&Address::from_bytes(address)?).await?;
        let key = endpoint
            .import(&Descriptor::from_bytes(descriptor)?)
            .await?;
        let mut block = endpoint.get(pool.lease(&[0])?, key.blocks(&[0])?).await?;
        data::check(&block, layout.block_bytes(), [0])?;
        block.fill(0);
        Ok((endpoint, key))
    })
    .await?;
    leave(side).await
}
