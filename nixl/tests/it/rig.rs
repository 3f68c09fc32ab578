//! An owner process that does as it is told, and this process's side of a connection to it.

use std::fmt::Debug;
use std::ptr::NonNull;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use nixl::{
    Access, Agent, AgentBuilder, Descriptor, Error, ErrorKind, Exposed, Layout, Metadata, Peer,
    Pool, Registration, RemoteKey, Wait,
};
use support::{Channel, PATIENCE, pattern};
pub use support::{is_pending, transport};

pub const BLOCK: usize = 32 << 10;
/// 24 MiB: more than the crate posts at once.
pub const LARGE: usize = 768;
/// A deadline that is meant to pass.
pub const BRIEF: Duration = Duration::from_millis(150);
const HEARTBEAT: Duration = Duration::from_millis(100);

/// The values of `UCX_TLS` for the same-host default, and for a test that is about TCP.
pub const CMA: &str = "all";
pub const TCP: &str = "tcp";

/// Has glibc overwrite what is freed, so that NIXL's use of it shows with no sanitizer.
pub const POISONED_HEAP: &[(&str, &str)] = &[(
    "GLIBC_TUNABLES",
    "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165",
)];

/// It never takes a peer that is slow for one that is frozen.
pub fn builder(name: &str, tls: &str) -> AgentBuilder {
    Agent::builder(name)
        .set("NET_DEVICES", support::devices())
        .set("TLS", tls)
        .heartbeat(HEARTBEAT, 10 * PATIENCE)
        .drain_timeout(PATIENCE)
}

/// Whether the loaded NIXL has memory views and request parameters.
pub fn has_nixl_1_5() -> bool {
    nixl::library().unwrap().version() >= Some(nixl::Version::new(1, 5, 0))
}

pub fn exposed(agent: &Agent, blocks: usize) -> Registration<Exposed> {
    agent
        .register(&Pool::exposed(Layout::paged(blocks, BLOCK)).unwrap())
        .unwrap()
}

pub fn address<V: nixl::Visibility>(pool: &Pool<V>) -> usize {
    pool.as_raw().next().unwrap().addr().get()
}

/// Returns once the agent's thread has taken every earlier call, sent a heartbeat, checked its peers
/// and made more passes, so it has done whatever it would do with no news from a peer. A revocation
/// resolves only at the end of a pass over every connection and operation.
pub fn catch_up(agent: &Agent) {
    let pool = exposed(agent, 1);
    let pass = || {
        let export = pool.export(Access::Read).unwrap();
        export.revoke().timeout(PATIENCE).wait().unwrap();
    };
    pass();
    // The next pass finds its timers due.
    std::thread::sleep(HEARTBEAT);
    (0..3).for_each(|_| pass());
}

/// Memory that tells when it is freed, and what it held at that moment.
pub struct Witness(Vec<u8>, Sender<Vec<u8>>);

// SAFETY: it owns the vector, and touches it only when dropped.
unsafe impl nixl::Memory for Witness {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut self.0[..])
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        _ = self.1.send(self.0.clone());
    }
}

pub fn witnessed(blocks: usize) -> (Pool<Exposed>, Receiver<Vec<u8>>) {
    let (sender, freed) = channel();
    let memory = Witness(vec![0; blocks * BLOCK], sender);
    (
        Pool::from_memory(Layout::paged(blocks, BLOCK), vec![memory]).unwrap(),
        freed,
    )
}

/// What the owner's blocks hold at first.
pub fn contents(ids: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let blocks: Vec<_> = ids
        .into_iter()
        .map(|id| pattern::bytes(id.into(), BLOCK))
        .collect();
    blocks.concat()
}

#[track_caller]
pub fn kind<T: Debug>(result: Result<T, impl Into<Error>>) -> ErrorKind {
    result.map_err(Into::into).unwrap_err().kind()
}

pub struct Owner {
    pub process: support::Peer,
    pub metadata: Metadata,
    /// Exports of one pool: to read and write, to read, and to write.
    pub descriptors: [Descriptor; 3],
}

/// A connection to an owner, with its first export imported and a pool as large as its.
pub struct Client {
    pub agent: Agent,
    pub local: Registration<Exposed>,
    pub peer: Peer,
    pub remote: RemoteKey,
}

pub fn pair(tls: &str, blocks: usize) -> (Owner, Client) {
    let owner = Owner::start(tls, blocks);
    let client = owner.client(builder("client", tls));
    (owner, client)
}

impl Owner {
    pub fn start(tls: &str, blocks: usize) -> Self {
        let process = support::peer(
            "owner",
            &[("UCX_TLS", tls), ("BLOCKS", &blocks.to_string())],
            own,
        );
        let metadata = Metadata::from_bytes(&process.recv()).unwrap();
        let descriptors = [(); 3].map(|()| Descriptor::from_bytes(&process.recv()).unwrap());
        Self {
            process,
            metadata,
            descriptors,
        }
    }

    pub fn client(&self, builder: AgentBuilder) -> Client {
        let agent = builder.build().unwrap();
        let local = exposed(&agent, self.descriptors[0].layout().blocks());
        let (peer, remote) = self.connect(&agent);
        Client {
            agent,
            local,
            peer,
            remote,
        }
    }

    /// Every read with the key is a NIXL READ.
    pub fn connect(&self, agent: &Agent) -> (Peer, RemoteKey) {
        let peer = agent
            .connect(&self.metadata)
            .timeout(PATIENCE)
            .wait()
            .unwrap();
        let remote = peer
            .import(&self.descriptors[0])
            .timeout(PATIENCE)
            .wait()
            .unwrap();
        // SAFETY: the owner is the test's own process.
        (peer, unsafe { remote.allow_emulated_reads() })
    }

    pub fn ask(&self, command: &str) -> Vec<u8> {
        self.process.send(command);
        self.process.recv()
    }

    /// Has it return from `main`, and requires status 0.
    pub fn finish(mut self) {
        self.process.send("exit");
        self.process.join();
    }
}

impl Client {
    pub fn all(&self) -> nixl::RemoteBlocks {
        self.remote
            .slice(0..self.remote.layout().blocks() * BLOCK)
            .unwrap()
    }

    /// A READ, a WRITE or a pull of the whole pool.
    pub fn start(&self, way: Way) -> nixl::Transfer<nixl::Lease<Exposed>> {
        way.start(&self.peer, self.local.lease_all().unwrap(), self.all())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Read,
    Write,
    Pull,
}

pub const WAYS: [Way; 3] = [Way::Read, Way::Write, Way::Pull];

impl Way {
    /// One that a frozen owner holds up. An RDMA card would serve a read by itself.
    pub fn stalling() -> Self {
        if support::on_verbs() {
            Self::Pull
        } else {
            Self::Read
        }
    }

    pub fn start<B: nixl::ExposedBuffer>(
        self,
        peer: &Peer,
        buffer: B,
        blocks: nixl::RemoteBlocks,
    ) -> nixl::Transfer<B> {
        match self {
            Self::Read => peer.read(buffer, blocks),
            Self::Write => peer.write(buffer, blocks),
            Self::Pull => peer.pull(buffer, blocks),
        }
    }
}

fn own(parent: Channel) {
    let blocks: usize = std::env::var("BLOCKS").unwrap().parse().unwrap();
    let agent = builder("owner", CMA).build().unwrap();
    let local = exposed(&agent, blocks);
    for id in 0..blocks as u32 {
        local
            .lease(&[id])
            .unwrap()
            .write(0, &contents([id]))
            .unwrap();
    }
    parent.send(agent.metadata().unwrap().to_bytes());
    let exports = [Access::ReadWrite, Access::Read, Access::Write]
        .map(|access| local.export(access).unwrap());
    exports
        .iter()
        .for_each(|export| parent.send(export.descriptor().to_bytes()));
    let mut notifications = agent.notifications();
    loop {
        let command = parent.recv_string();
        let (verb, argument) = command.split_once(' ').unwrap_or((&command, "0"));
        let number: u32 = argument.parse().unwrap();
        match verb {
            "block" => parent.send(local.lease(&[number]).unwrap().to_vec()),
            "revoke" => parent.send(format!(
                "{:?}",
                exports[number as usize]
                    .revoke()
                    .wait()
                    .map_err(|error| error.kind())
            )),
            "start-revoking" => {
                let revoke = exports[number as usize].revoke().timeout(BRIEF);
                assert_eq!(kind(revoke.wait()), ErrorKind::TimedOut);
                parent.send("");
            }
            "catch-up" => {
                catch_up(&agent);
                parent.send("");
            }
            "notification" => parent.send(notifications.receive().wait().unwrap().data()),
            "pending" => parent.send([u8::from(notifications.try_receive().is_some())]),
            "shutdown" => parent.send(format!("{:?}", agent.shutdown(PATIENCE).wait())),
            "protect" => {
                let block = address(&local) + number as usize * BLOCK;
                // SAFETY: the block is whole pages of the pool, which this process leaves alone from here on.
                let status = unsafe { libc::mprotect(block as *mut _, BLOCK, libc::PROT_NONE) };
                assert_eq!(status, 0);
                parent.send("");
            }
            "exit" => return,
            _ => panic!("unknown command {command}"),
        }
    }
}

/// A process that has imported `export`. It transfers the whole pool when told to, and
/// answers with the result.
pub fn holder(agent: &Agent, export: &nixl::Export, tls: &str) -> support::Peer {
    let process = support::peer("holder", &[("UCX_TLS", tls)], |parent| {
        let agent = builder("holder", CMA).build().unwrap();
        let peer = agent
            .connect(&Metadata::from_bytes(&parent.recv()).unwrap())
            .wait()
            .unwrap();
        let remote = peer
            .import(&Descriptor::from_bytes(&parent.recv()).unwrap())
            .wait()
            .unwrap();
        let local = exposed(&agent, remote.layout().blocks());
        let all = remote.slice(0..remote.layout().blocks() * BLOCK).unwrap();
        parent.send("ready");
        loop {
            let (way, rounds) = match &*parent.recv_string() {
                "read" => (Way::Read, 1),
                "write" => (Way::Write, 1),
                "pull" => (Way::Pull, 1),
                "keep writing" => (Way::Write, 10_000),
                "keep reading" => (Way::Read, 10_000),
                "keep pulling" => (Way::Pull, 10_000),
                "notify" => {
                    peer.notify("last").wait().unwrap();
                    continue;
                }
                _ => return,
            };
            let result = (1..=rounds).try_for_each(|round: u32| {
                let mut lease = local.lease_all().unwrap();
                lease.fill(round as u8 | 1);
                let transfer = way.start(&peer, lease, all.clone());
                if round == 2 {
                    parent.send("under way");
                }
                transfer.wait().map(drop).map_err(|failure| failure.kind())
            });
            parent.send(format!("{result:?}"));
        }
    });
    process.send(agent.metadata().unwrap().to_bytes());
    process.send(export.descriptor().to_bytes());
    process.expect("ready");
    process
}
