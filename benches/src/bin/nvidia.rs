//! The same work as `ours`, through NVIDIA's `nixl-sys` crate.
//!
//! With no options an agent has the crate's defaults. `polled` turns the progress thread off,
//! and `delay=MICROSECONDS` lets it sleep; with both, the initiator polls and the owner sleeps.
//! `prepared` prepares descriptor lists ahead, `repost` reuses one request, and `offload` posts on
//! a blocking thread.

use std::sync::Arc;
use std::time::Instant;

use memory::{Layout, Pool, Visibility};
use nvidia::{
    Agent, AgentConfig, MemType, MemoryRegion, NixlDescriptor, NixlError, NotificationMap,
    RegistrationHandle, XferDescList, XferOp, XferRequest,
};
use xferguard_benches::data::Draw;
use xferguard_benches::side::Side;
use xferguard_benches::tensors::Tensors;
use xferguard_benches::{Result, gauge};

const OWNER: &str = "owner";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let side = Side::new()?;
    match (side.work.as_str(), side.is_owner()) {
        ("nixl-idle", _) => idle(&side).await,
        ("nixl-tensors", _) => tensors(&side).await,
        (_, true) => own(&side).await,
        ("nixl-latency", _) => latency(&side).await,
        _ => pull(&side).await,
    }
}

#[derive(Debug, Clone, Copy)]
struct Region {
    start: usize,
    layout: Layout,
}

impl MemoryRegion for Region {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.start as _
    }

    fn size(&self) -> usize {
        self.layout.region_bytes()
    }
}

impl NixlDescriptor for Region {
    fn mem_type(&self) -> MemType {
        MemType::Dram
    }

    fn device_id(&self) -> u64 {
        0
    }
}

impl Region {
    fn list(self, ids: impl IntoIterator<Item = u32>) -> Result<XferDescList<'static>> {
        let (mut list, size) = (XferDescList::new(MemType::Dram)?, self.layout.block_bytes());
        for id in ids {
            list.add_desc(self.start + id as usize * size, size, 0);
        }
        Ok(list)
    }
}

fn polls(side: &Side) -> bool {
    side.has("polled") && !(side.is_owner() && side.has("delay"))
}

fn agent(side: &Side, name: &str) -> Result<Agent> {
    let config = AgentConfig {
        enable_prog_thread: !polls(side),
        pthr_delay_us: side.number("delay").unwrap_or(0) as u64,
        ..AgentConfig::default()
    };
    let agent = Agent::new_configured(name, &config)?;
    agent.create_backend("UCX", &agent.get_plugin_params("UCX")?.1)?;
    Ok(agent)
}

fn register<V: Visibility>(agent: &Agent, pool: &Pool<V>) -> Result<(Region, RegistrationHandle)> {
    let region = Region {
        start: pool.as_raw().next().ok_or("no region")?.addr().get(),
        layout: *pool.layout(),
    };
    Ok((region, agent.register_memory(&region, None)?))
}

/// Swaps metadata, and returns the other side's region.
fn introduce(side: &Side, agent: &Agent, region: Region) -> Result<Region> {
    side.send(&agent.get_local_md()?)?;
    side.send(region.start.to_string().as_bytes())?;
    agent.load_remote_md(&side.receive()?)?;
    let start = String::from_utf8(side.receive()?)?.parse()?;
    Ok(Region { start, ..region })
}

fn complete(agent: &Agent, request: &XferRequest) -> std::result::Result<(), NixlError> {
    if agent.post_xfer_req(request, None)? {
        while !agent.get_xfer_status(request)?.is_success() {}
    }
    Ok(())
}

/// Ends both processes before either tears down a connection that the other still polls.
async fn leave(side: &Side) -> Result {
    side.meet().await?;
    end()
}

/// Skips the exit handlers: where the verbs libraries are installed, NIXL's wheel crashes in them.
fn end() -> ! {
    // SAFETY: it has no preconditions, and every line has been printed.
    unsafe { libc::_exit(0) }
}

async fn own(side: &Side) -> Result {
    let pool = Draw::new(side)?.source()?;
    let agent = agent(side, OWNER)?;
    let (region, _registered) = register(&agent, &pool)?;
    introduce(side, &agent, region)?;
    serve(side, &agent).await
}

async fn serve(side: &Side, agent: &Agent) -> Result {
    let mut notifications = NotificationMap::new()?;
    while polls(side) && notifications.is_empty()? {
        agent.get_notifications(&mut notifications, None)?;
    }
    leave(side).await
}

async fn release_owner(side: &Side, agent: &Agent) -> Result {
    agent.send_notification(OWNER, b"done", None)?;
    side.send(&[])?;
    let mut notifications = NotificationMap::new()?;
    let poll = async {
        loop {
            agent.get_notifications(&mut notifications, None)?;
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        left = side.received() => left?,
        failed = poll => return failed,
    };
    end()
}

async fn pull(side: &Side) -> Result {
    let mut draw = Draw::new(side)?;
    let pool = draw.destination()?;
    let agent = agent(side, "initiator")?;
    let (local, _registered) = register(&agent, &pool)?;
    let remote = introduce(side, &agent, local)?;
    let every = || 0..draw.layout.blocks() as u32;
    let prepared = match side.has("prepared") {
        true => Some((
            agent.prepare_xfer_dlist("", &local.list(every())?, None)?,
            agent.prepare_xfer_dlist(OWNER, &remote.list(every())?, None)?,
        )),
        false => None,
    };
    for _ in 0..side.number("samples")? {
        draw.next(&pool)?;
        let indices = |ids: &[u32]| ids.iter().map(|&id| id as i32).collect::<Vec<_>>();
        let (to, from) = (indices(draw.to()), indices(draw.from()));
        let transfer = async {
            let request = match &prepared {
                Some((here, there)) => {
                    agent.make_xfer_req(XferOp::Read, here, &to, there, &from, None)?
                }
                None => {
                    let here = local.list(draw.to().iter().copied())?;
                    let there = remote.list(draw.from().iter().copied())?;
                    agent.create_xfer_req(XferOp::Read, &here, &there, OWNER, None)?
                }
            };
            if side.has("offload") {
                let (agent, request) = (agent.clone(), Arc::new(request));
                tokio::task::spawn_blocking(move || complete(&agent, &request)).await??;
            } else if side.has("ticker") {
                let mut running = agent.post_xfer_req(&request, None)?;
                while running {
                    tokio::task::yield_now().await;
                    running = !agent.get_xfer_status(&request)?.is_success();
                }
            } else {
                complete(&agent, &request)?;
            }
            Ok(())
        };
        println!("{}", gauge::of_transfer(side, transfer).await?);
        draw.check(&pool)?;
    }
    release_owner(side, &agent).await
}

/// Each tensor is a registration. The lists are built once, and the request for each sample.
async fn tensors(side: &Side) -> Result {
    let tensors = Tensors::new(side)?;
    let pool: Pool = tensors.pool()?;
    let agent = agent(side, side.role())?;
    let (mut starts, mut registered) = (Vec::new(), Vec::new());
    for tensor in pool.as_raw() {
        let (start, layout) = (tensor.addr().get(), Layout::paged(1, tensor.len()));
        registered.push(agent.register_memory(&Region { start, layout }, None)?);
        starts.push(start);
    }
    if side.is_owner() {
        side.send(&agent.get_local_md()?)?;
        side.send(&serde_json::to_vec(&starts)?)?;
        agent.load_remote_md(&side.receive()?)?;
        return serve(side, &agent).await;
    }
    agent.load_remote_md(&side.receive()?)?;
    let theirs: Vec<usize> = serde_json::from_slice(&side.receive()?)?;
    side.send(&agent.get_local_md()?)?;
    let (mut here, mut there) = (
        XferDescList::new(MemType::Dram)?,
        XferDescList::new(MemType::Dram)?,
    );
    for (tensor, bytes) in &tensors.ranges {
        here.add_desc(starts[*tensor as usize] + bytes.start, bytes.len(), 0);
        there.add_desc(theirs[*tensor as usize] + bytes.start, bytes.len(), 0);
    }
    let read = async || {
        let request = agent.create_xfer_req(XferOp::Read, &here, &there, OWNER, None)?;
        Ok(complete(&agent, &request)?)
    };
    tensors.sample(side, &pool, read).await?;
    release_owner(side, &agent).await
}

async fn latency(side: &Side) -> Result {
    let mut draw = Draw::new(side)?;
    let pool = draw.destination()?;
    let agent = agent(side, "initiator")?;
    let (local, _registered) = register(&agent, &pool)?;
    let remote = introduce(side, &agent, local)?;
    let repeats = side.number("repeats")?;
    for _ in 0..side.number("samples")? {
        draw.next(&pool)?;
        let here = local.list(draw.to().iter().copied())?;
        let there = remote.list(draw.from().iter().copied())?;
        let create = || agent.create_xfer_req(XferOp::Read, &here, &there, OWNER, None);
        let kept = side.has("repost").then(create).transpose()?;
        let start = Instant::now();
        for _ in 0..repeats {
            match &kept {
                Some(request) => complete(&agent, request)?,
                None => complete(&agent, &create()?)?,
            }
        }
        println!("{}", start.elapsed().as_secs_f64() * 1e6 / repeats as f64);
        draw.check(&pool)?;
    }
    release_owner(side, &agent).await
}

/// The owner's process holds the peers, which only answer connections.
async fn idle(side: &Side) -> Result {
    let peers = side.number("peers")?;
    if side.is_owner() {
        let config = AgentConfig {
            pthr_delay_us: 1_000_000,
            ..AgentConfig::default()
        };
        let mut agents = Vec::new();
        for index in 0..peers {
            let agent = Agent::new_configured(&format!("peer-{index}"), &config)?;
            agent.create_backend("UCX", &agent.get_plugin_params("UCX")?.1)?;
            side.send(&agent.get_local_md()?)?;
            agents.push(agent);
        }
        return leave(side).await;
    }
    let agent = agent(side, "initiator")?;
    for _ in 0..peers {
        let name = agent.load_remote_md(&side.receive()?)?;
        agent.make_connection(&name, None)?;
    }
    println!("{}", gauge::idle_percent().await);
    leave(side).await
}
