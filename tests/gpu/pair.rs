//! An owner of a pool in another process, and a reader in this one, over either engine.
//!
//! `ENGINE` is `ucx`, `nixl` or `nixl-pull`. `LIFETIME=transfer` sets the mapping lifetime.

use std::any::Any;
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{env, fs};

use memory::cuda::MappingLifetime;
use memory::engine::wire::{Reader as Wire, Writer};
use memory::{
    Access, Buffer, Device, Exposed, ExposedBuffer, Failure, Layout, Place, Pool, Result, Wait,
    Window,
};
use support::{Channel, Env, PATIENCE, Peer, pattern};

use crate::allocators;
use crate::harness::{download, filled, gpu};

pub type Transfer<B> = std::pin::Pin<Box<dyn Future<Output = Result<B, Failure<B>>>>>;

/// Revokes an export, from its first poll, and unregisters the pool.
pub type Revoke = std::pin::Pin<Box<dyn Future<Output = Result<()>>>>;

pub enum Engine {
    Ucx(ucx::Worker),
    Nixl(nixl::Agent),
}

/// A connection to the owner, and the key to its pool.
pub enum Link {
    Ucx(ucx::Endpoint, ucx::RemoteKey),
    Nixl(nixl::Peer, nixl::RemoteKey),
}

/// The owner's process. Each block starts out as the pattern of its id, or with `SPARSE=1`
/// each of the first 128.
pub struct Owner {
    pub process: Peer,
    pub contact: [Vec<u8>; 2],
}

pub fn is(name: &str, value: &str) -> bool {
    env::var(name).is_ok_and(|found| found == value)
}

/// What the owner's blocks `ids` hold at first.
pub fn original(layout: &Layout, ids: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let blocks = ids
        .into_iter()
        .map(|id| pattern::bytes(id.into(), layout.block_bytes()));
    blocks.collect::<Vec<_>>().concat()
}

/// A device pool whose blocks are like an owner's.
pub fn original_pool(layout: Layout) -> Pool<Exposed, Device> {
    let pool = gpu().pool(layout).unwrap();
    let filled = if is("SPARSE", "1") {
        128
    } else {
        layout.blocks() as u32
    };
    let ids: Vec<_> = (0..filled).collect();
    for ids in ids.chunks(512) {
        let bytes = original(&layout, ids.iter().copied());
        gpu().copy(bytes, pool.lease(ids).unwrap()).wait().unwrap();
    }
    pool
}

/// Fails unless this process can still allocate on the GPU and run a kernel there.
pub fn use_the_gpu() {
    let pool = gpu().pool::<Exposed>(Layout::paged(4, 4096)).unwrap();
    pattern::check(9, &download(filled(pool.lease(&[3, 1]).unwrap(), 9), 8192));
}

pub fn encode_ids(ids: &[u32]) -> Vec<u8> {
    ids.iter().flat_map(|id| id.to_le_bytes()).collect()
}

pub fn decode_ids(bytes: &[u8]) -> Vec<u32> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&id| u32::from_le_bytes(id))
        .collect()
}

impl Engine {
    pub fn new() -> Self {
        let lifetime = is("LIFETIME", "transfer").then_some(MappingLifetime::Transfer);
        if is("ENGINE", "ucx") {
            // SAFETY: the tests that kill a peer on an emulated path allow for the abort.
            let context = unsafe { ucx::Context::builder().allow_unguarded() }
                .mapping_lifetime(lifetime.unwrap_or_default())
                .build()
                .unwrap();
            let worker = context
                .worker()
                .heartbeat(Duration::from_millis(200), PATIENCE);
            return Self::Ucx(worker.build().unwrap());
        }
        let agent = nixl::Agent::builder(std::process::id().to_string());
        let agent = (lifetime.into_iter()).fold(agent, |agent, it| agent.mapping_lifetime(it));
        Self::Nixl(
            agent
                .heartbeat(Duration::from_millis(200), PATIENCE)
                .build()
                .unwrap(),
        )
    }

    pub fn register<P: Place>(&self, pool: &Pool<Exposed, P>) -> Result<Box<dyn Any>> {
        Ok(match self {
            Self::Ucx(worker) => Box::new(worker.register(pool)?),
            Self::Nixl(agent) => Box::new(agent.register(pool)?),
        })
    }

    /// Returns once the engine has run its periodic timers several times. Each round waits for what
    /// only its own thread resolves: a deadline in `ucx`, and a revocation in `nixl`.
    ///
    /// The caller keeps `pool` registered, because deregistering would wait for the GPU.
    pub fn catch_up<P: Place>(&self, pool: &Pool<Exposed, P>) {
        let period = Duration::from_millis(100);
        for _ in 0..4 {
            match self {
                Self::Ucx(worker) => drop(worker.receive(0).timeout(period).wait().unwrap_err()),
                Self::Nixl(agent) => {
                    std::thread::sleep(period);
                    let export = agent.register(pool).unwrap().export(Access::Read);
                    export.unwrap().revoke().wait().unwrap();
                }
            }
        }
    }

    /// Gives up on all that is under way.
    pub fn shut_down(&self) -> Result<()> {
        match self {
            Self::Ucx(worker) => worker.shutdown(Duration::ZERO).wait(),
            Self::Nixl(agent) => agent.shutdown(Duration::ZERO).wait(),
        }
    }

    /// `WANTED` is `direct`, `native` or `served` to force one of the paths of `ucx`.
    pub fn connect(&self, [address, descriptor]: &[Vec<u8>; 2]) -> Result<Link> {
        Ok(match self {
            Self::Ucx(worker) => {
                let endpoint = worker
                    .connect_to(&ucx::Address::from_bytes(address)?)
                    .wait()?;
                let import = endpoint.import(&ucx::Descriptor::from_bytes(descriptor)?);
                let paths = [ucx::Path::Direct, ucx::Path::Native, ucx::Path::Served];
                let wanted = paths
                    .into_iter()
                    .filter(|path| is("WANTED", &path.to_string()));
                Link::Ucx(endpoint, wanted.fold(import, ucx::Import::path).wait()?)
            }
            Self::Nixl(agent) => {
                let peer = agent
                    .connect(&nixl::Metadata::from_bytes(address)?)
                    .wait()?;
                let key = peer
                    .import(&nixl::Descriptor::from_bytes(descriptor)?)
                    .wait()?;
                Link::Nixl(peer, key)
            }
        })
    }

    /// Returns how to reach the pool.
    pub fn export<P: Place>(&self, pool: &Pool<Exposed, P>) -> ([Vec<u8>; 2], Revoke) {
        match self {
            Self::Ucx(worker) => {
                let export = worker
                    .register(pool)
                    .unwrap()
                    .export(Access::ReadWrite)
                    .unwrap();
                let contact = [
                    worker.address().unwrap().to_bytes(),
                    export.descriptor().to_bytes(),
                ];
                (contact, Box::pin(async move { export.revoke().await }))
            }
            Self::Nixl(agent) => {
                let export = agent
                    .register(pool)
                    .unwrap()
                    .export(Access::ReadWrite)
                    .unwrap();
                let contact = [
                    agent.metadata().unwrap().to_bytes(),
                    export.descriptor().to_bytes(),
                ];
                (contact, Box::pin(async move { export.revoke().await }))
            }
        }
    }
}

impl Link {
    /// The path of `ucx`, or the transport of `nixl`.
    pub fn path(&self) -> String {
        match self {
            Self::Ucx(_, key) => key.path().to_string(),
            Self::Nixl(_, key) => key.transport().to_string(),
        }
    }

    pub fn read<B: ExposedBuffer>(&self, buffer: B, ids: &[u32]) -> Transfer<B> {
        self.read_within(buffer, ids, Window::all(), PATIENCE)
    }

    pub fn read_within<B: ExposedBuffer>(
        &self,
        buffer: B,
        ids: &[u32],
        window: Window,
        limit: Duration,
    ) -> Transfer<B> {
        match self {
            Self::Ucx(endpoint, key) => {
                let blocks = key.blocks(ids).unwrap().window(window).unwrap();
                Box::pin(endpoint.get(buffer, blocks).timeout(limit))
            }
            Self::Nixl(peer, key) => {
                let blocks = key.blocks(ids).unwrap().window(window).unwrap();
                match is("ENGINE", "nixl-pull") {
                    true => Box::pin(peer.pull(buffer, blocks).timeout(limit)),
                    false => Box::pin(peer.read(buffer, blocks).timeout(limit)),
                }
            }
        }
    }

    pub fn write<B: Buffer>(&self, buffer: B, ids: &[u32]) -> Transfer<B> {
        match self {
            Self::Ucx(endpoint, key) => Box::pin(
                endpoint
                    .put(buffer, key.blocks(ids).unwrap())
                    .timeout(PATIENCE),
            ),
            Self::Nixl(peer, key) => Box::pin(
                peer.write(buffer, key.blocks(ids).unwrap())
                    .timeout(PATIENCE),
            ),
        }
    }
}

impl Owner {
    /// `POOL` is `host` for host memory, or a kind of [`allocators::pool`].
    pub fn start(layout: Layout, env: Env) -> Self {
        let process = support::peer("owner", env, own);
        let mut bytes = Vec::new();
        Writer::new(&mut bytes).put(&layout);
        process.send(bytes);
        let contact = [process.recv(), process.recv()];
        Self { process, contact }
    }

    /// What these blocks hold now.
    pub fn blocks(&self, ids: &[u32]) -> Vec<u8> {
        self.process.send("show");
        self.process.send(encode_ids(ids));
        self.process.recv()
    }

    /// Has it revoke and free the pool, and keep its engine running.
    pub fn free(&self) {
        self.process.send("free");
        self.process.expect("freed");
    }

    /// Has it use its GPU, and exit with 0.
    pub fn finish(mut self) {
        self.process.send("finish");
        self.process.join();
    }
}

fn own(parent: Channel) {
    let layout = Wire::new("layout", &parent.recv()).get::<Layout>().unwrap();
    let all = || original(&layout, 0..layout.blocks() as u32);
    if is("POOL", "host") {
        let pool = Pool::exposed(layout).unwrap();
        pool.lease_all().unwrap().write(0, &all()).unwrap();
        serve(&parent, pool, |pool, ids| pool.share(ids).unwrap().to_vec());
        return;
    }
    let pool = match env::var("POOL") {
        Ok(kind) => {
            let pool = allocators::pool(&kind, layout);
            gpu().copy(all(), pool.lease_all().unwrap()).wait().unwrap();
            pool
        }
        Err(_) => original_pool(layout),
    };
    serve(&parent, pool, |pool, ids| {
        download(
            pool.share(ids).unwrap(),
            ids.len() * pool.layout().block_bytes(),
        )
    });
}

fn serve<P: Place>(
    parent: &Channel,
    pool: Pool<Exposed, P>,
    show: fn(&Pool<Exposed, P>, &[u32]) -> Vec<u8>,
) {
    let engine = Engine::new();
    let (contact, revoke) = engine.export(&pool);
    if is("HIDDEN", "1") {
        hide_shared_memory();
    }
    contact.iter().for_each(|part| parent.send(part));
    let mut exported = Some((pool, revoke));
    loop {
        match &*parent.recv_string() {
            "show" => parent.send(show(
                &exported.as_ref().unwrap().0,
                &decode_ids(&parent.recv()),
            )),
            "free" => {
                exported.take().unwrap().1.wait().unwrap();
                parent.send("freed");
            }
            _ => return use_the_gpu(),
        }
    }
}

/// Makes this process's shared memory as unreachable as it is from another container.
pub fn hide_shared_memory() {
    let nothing = fs::File::open("/dev/null").unwrap();
    for entry in fs::read_dir("/proc/self/fd").unwrap().map(Result::unwrap) {
        let target = fs::read_link(entry.path()).unwrap_or_default();
        if target.to_string_lossy().starts_with("/memfd:xferguard") {
            let descriptor = entry.file_name().to_str().unwrap().parse().unwrap();
            // SAFETY: the descriptor stays open, and the memory stays mapped.
            assert!(unsafe { libc::dup2(nothing.as_raw_fd(), descriptor) } >= 0);
        }
    }
}
