//! The manual's snippets, each with what it takes for granted. They are compiled and not run, and
//! `manual` checks that each is here word for word.
#![allow(dead_code, unused_variables)]

use std::net::SocketAddr;
use std::time::Duration;

use nixl::{Agent, Descriptor, Metadata};
use xferguard::kv::{Element, Engine, Exchange, Shape};
use xferguard::{Access, Exposed, Layout, Pool, Result};

#[rustfmt::skip]
async fn kv_producer(addr: SocketAddr, key: &str, first_token: u32) -> Result<()> {
    let shape = Shape::new().with_layers(32).with_heads(8).with_head_size(128).with_tokens(16);
    let shape = shape.with_element(Element::Bf16);
    let pool = Pool::exposed(shape.layout(64))?;
    let exchange = Exchange::builder("prefill", shape).listen(addr).build(Engine::ucx(), &pool).await?;

    // For each request:
    let blocks = pool.reserve(10).await?; // and compute into them
    let offer = exchange.offer(key, blocks.into_shared()).payload(first_token.to_le_bytes());
    tokio::spawn(offer.into_future()); // it lets go of the blocks when it ends
    Ok(())
}

#[rustfmt::skip]
async fn kv_consumer(exchange: Exchange, pool: Pool<Exposed>, addr: &str, key: &str, cached: usize) -> Result<()> {
    let prefill = exchange.connect(addr).await?;

    // For each request, of which `cached` blocks are here already:
    let held = exchange.hold([&prefill], key).await?;
    let first_token = held.payload();
    let blocks = tokio::select! {
        blocks = pool.reserve(held.blocks() - cached) => blocks?, // for as long as that takes
        error = held.ended() => return Err(error),                // the producer gave up, or died
    };
    let blocks = held.pull(blocks).at(cached).await?;
    Ok(())
}

#[rustfmt::skip]
async fn kv_groups([full, sliding, mamba]: [Shape; 3], [pool, windows, states]: [Pool<Exposed>; 3], addr: &str, key: &str) -> Result<()> {
    let builder = Exchange::builder("decode", full).group(sliding, &windows).group(mamba, &states);
    let exchange = builder.build(Engine::ucx(), &pool).await?;
    let prefill = exchange.connect(addr).await?;

    let held = exchange.hold([&prefill], key).await?;
    let sizes = held.group_blocks();
    let leases = [pool.reserve(sizes[0]).await?, windows.reserve(sizes[1]).await?, states.reserve(sizes[2]).await?];
    let [blocks, window, state] = held.pull(leases).await?;
    Ok(())
}

#[rustfmt::skip]
async fn ucx_guide(addr: SocketAddr, descriptor: ucx::Descriptor, limit: Duration) -> Result<()> {
    let worker = ucx::Context::new()?.worker().build()?;

    // The owner
    let pool = worker.register(&Pool::exposed(Layout::paged(16_384, 32 << 10))?)?;
    let export = pool.export(Access::Read)?;              // send export.descriptor().to_bytes()

    // The reader
    let endpoint = worker.connect(addr).await?;           // or connect_to(&address)
    let remote = endpoint.import(&descriptor).await?;
    let local = worker.register(&Pool::new(*remote.layout())?)?;
    let blocks = endpoint.get(local.lease(&[7, 2])?, remote.blocks(&[3, 4])?).timeout(limit).await?;
    Ok(())
}

#[rustfmt::skip]
async fn nixl_guide(
    send: fn(Vec<u8>, Vec<u8>),
    (metadata, descriptor): (Vec<u8>, Vec<u8>),
    local: nixl::Registration<Exposed>,
    limit: Duration,
) -> Result<()> {
    // The owner.
    let agent = Agent::builder("prefill").build()?;
    let pool = agent.register(&Pool::exposed(Layout::paged(16_384, 32 << 10))?)?;
    let export = pool.export(Access::Read)?;
    send(agent.metadata()?.to_bytes(), export.descriptor().to_bytes());

    // The reader.
    let peer = agent.connect(&Metadata::from_bytes(&metadata)?).await?;
    let remote = peer.import(&Descriptor::from_bytes(&descriptor)?).await?;
    let lease = peer.read(local.lease(&[7, 2])?, remote.blocks(&[3, 4])?).timeout(limit).await?;
    Ok(())
}

#[rustfmt::skip]
async fn nixl_server(agent: Agent, pool: nixl::Registration<Exposed>, keys: Vec<String>, limit: Duration) -> Result<()> {
    use nixl::MemoryKind;

    let mut requests = agent.notifications();
    while let Some(request) = requests.receive().await {
        let peer = request.peer()?;
        let remote = peer.import(&Descriptor::from_bytes(request.data())?).await?;
        peer.write(pool.share(&[7, 2])?, remote.blocks(&[0, 1])?).notify("done").await?;
    }

    let answers = agent.query_many(MemoryKind::Object, &keys).timeout(limit).await?;
    let cached = answers.iter().take_while(|answer| answer.is_some()).count();
    Ok(())
}

#[rustfmt::skip]
#[allow(clippy::undocumented_unsafe_blocks)]
fn nixl_adoption(raw: nixl::sys::nixl_capi_agent_t, ucx: nixl::sys::nixl_capi_backend_t, request: nixl::sys::nixl_capi_xfer_req_t) -> Result<()> {
    // SAFETY: every other call on the agent is now within `with_raw`, and this crate destroys it.
    let agent = unsafe { Agent::builder("prefill").adopt(raw, &[("UCX", ucx)]) }?;
    let status = agent.with_raw(|raw| unsafe { nixl::sys::nixl_capi_get_xfer_status(raw, request) })?;
    Ok(())
}

#[cfg(feature = "cuda")]
#[rustfmt::skip]
async fn gpu_pool(worker: ucx::Worker, endpoint: ucx::Endpoint, descriptor: ucx::Descriptor) -> Result<()> {
    use ucx::cuda::Gpu;
    use ucx::{Exposed, Layout};

    let gpu = Gpu::new(0)?;
    let pool = gpu.pool::<Exposed>(Layout::paged(16_384, 32 << 10))?;
    let local = worker.register(&pool)?;
    let remote = endpoint.import(&descriptor).await?; // remote.path() says which path it takes
    let lease = endpoint.get(local.lease(&[7, 2, 90])?, remote.blocks(&[3, 4, 11])?).await?;
    let (lease, bytes) = gpu.copy(lease, vec![0; 3 * (32 << 10)]).await?;
    Ok(())
}

#[cfg(feature = "cuda")]
#[rustfmt::skip]
async fn gpu_order(
    mut lease: xferguard::Lease<Exposed, xferguard::Device>,
    stream: ucx::cuda::cudarc::driver::CudaStream,
    (endpoint, remote, ids): (ucx::Endpoint, ucx::RemoteKey, Vec<u32>),
) -> Result<()> {
    use ucx::cuda::Event;
    lease.wait_for(&Event::record(&stream)?)?; // or unsafe Event::from_raw(event, owner)
    endpoint.put(lease, remote.blocks(&ids)?).await?;
    Ok(())
}

#[rustfmt::skip]
async fn memory_ranges(
    (worker, endpoint, descriptor): (ucx::Worker, ucx::Endpoint, ucx::Descriptor),
    weights: Vec<Vec<f32>>,
) -> Result<()> {
    // The owner: one pool and one export for all the tensors.
    let export = worker.register(&Pool::from_tensors(weights)?)?.export(Access::Read)?;

    // The reader: the second half of tensor 7, and all of tensor 2.
    let key = endpoint.import(&descriptor).await?;
    let (seventh, second) = (key.block_range(7)?, key.block_range(2)?);
    let half = seventh.len() / 2;
    let local: Pool = Pool::from_tensors(vec![vec![0; half], vec![0; second.len()]])?;
    let mut list = ucx::RangeList::new();
    list.push((0, local.block_range(0)?), (&key, seventh.end - half..seventh.end));
    list.push((0, local.block_range(1)?), (&key, second));
    drop(endpoint.get_ranges(vec![local.lease_all()?], &list).await?);
    let tensors: Vec<Vec<u8>> = local.reclaim().await?;
    Ok(())
}

#[rustfmt::skip]
async fn memory_in_place(pool: Pool<Exposed>, exchange: Exchange, layer: usize) -> Result<()> {
    let mut blocks = pool.reserve(2).await?;
    blocks.slice_mut::<f32>(0, 2 * layer)?.fill(0.5);   // this layer's keys in the first block
    let shared = blocks.into_shared();
    exchange.offer("turn-1", shared.clone()).await?;
    let mut blocks = shared.into_exclusive().await?;    // once its readers have gone
    blocks.grow(1).await?;
    Ok(())
}
