use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use memory::engine::wire::Reader;
use nixl::Transport;
use ucx::Path;

use super::channel::Channel;
use super::choice::{Engine, Source};
use super::network::Network;
use crate::kv::heartbeat::Heartbeat;
use crate::kv::message::Keys;
use crate::{Access, Error, ErrorKind, Exposed, Place, Pool, Quarantined, Result};

/// The most connections that one client's UCX port answers at once. Further ones wait.
const MAX_CALLERS: usize = 16;

/// Whether UCX warns of a listed device that it cannot use, such as an RDMA port that is down.
const WARNS_OF_DEVICES: &str = "WARN_INVALID_CONFIG";

/// A running engine, with the pool exported for reading.
pub(in crate::kv) struct DataPlane {
    running: Running,
    path: Option<Path>,
    unguarded: bool,
    /// Whether the exchange started the engine, and so ends it.
    is_own: bool,
    _registration: Box<dyn Send + Sync>,
}

enum Running {
    Ucx(ucx::Worker, ucx::Export),
    Nixl(nixl::Agent, nixl::Export, TransportTo),
}

/// Tells what carries transfers between this side's pool and a peer's.
type TransportTo = Arc<dyn Fn(&nixl::RemoteKey) -> Transport + Send + Sync>;

/// One side's half of connecting two engines.
pub(in crate::kv) struct PendingConnect {
    side: Side,
    path: Option<Path>,
    unguarded: bool,
}

enum Side {
    /// UCX parses whatever reaches its port, so each vetted client gets a port that is open only
    /// until it has arrived.
    UcxServer(ucx::Listener, IpAddr),
    UcxClient(ucx::Worker, SocketAddr),
    Nixl(nixl::Agent, TransportTo),
}

impl DataPlane {
    pub(super) fn start<P: Place>(
        engine: Engine,
        network: &Network,
        name: &str,
        pool: &Pool<Exposed, P>,
        heartbeat: Heartbeat,
    ) -> Result<Self> {
        let is_own = engine.is_own();
        let Engine {
            source,
            path,
            unguarded,
        } = engine;
        let (running, registration): (_, Box<dyn Send + Sync>) = match source {
            Source::Ucx(worker) => {
                let worker =
                    worker.map_or_else(|| own_worker(unguarded, network, heartbeat), Ok)?;
                let registration = worker.register(pool)?;
                (
                    Running::Ucx(worker, registration.export(Access::Read)?),
                    Box::new(registration),
                )
            }
            Source::Nixl(agent) => {
                let agent = agent.map_or_else(|| own_agent(name, network, heartbeat), Ok)?;
                let registration = agent.register(pool)?;
                let local = registration.clone();
                let transport_to =
                    Arc::new(move |key: &nixl::RemoteKey| key.transport_with(&local));
                (
                    Running::Nixl(agent, registration.export(Access::Read)?, transport_to),
                    Box::new(registration),
                )
            }
        };
        Ok(Self {
            running,
            path,
            unguarded,
            is_own,
            _registration: registration,
        })
    }

    /// The server's keys and its half, for a client that reached it at `local` from `client`.
    pub fn server_half(
        &self,
        mut local: SocketAddr,
        client: SocketAddr,
    ) -> Result<(Keys, PendingConnect)> {
        let Running::Ucx(worker, export) = &self.running else {
            return self.client_half(client);
        };
        local.set_port(0);
        let listener = match worker.listen(for_ucx(local)) {
            Err(error) => worker.listen(over_ipv6(local, error)?)?,
            Ok(listener) => listener,
        };
        let keys = Keys {
            contact: listener.local_addr().port().to_le_bytes().into(),
            descriptor: export.descriptor().to_bytes(),
        };
        Ok((
            keys,
            self.pending(Side::UcxServer(listener, for_ucx(client).ip())),
        ))
    }

    /// The client's keys and its half.
    pub fn client_half(&self, server: SocketAddr) -> Result<(Keys, PendingConnect)> {
        let (contact, descriptor, side) = match &self.running {
            Running::Ucx(worker, export) => (
                Vec::new(),
                export.descriptor().to_bytes(),
                Side::UcxClient(worker.clone(), server),
            ),
            Running::Nixl(agent, export, transport_to) => (
                agent.metadata()?.to_bytes(),
                export.descriptor().to_bytes(),
                Side::Nixl(agent.clone(), transport_to.clone()),
            ),
        };
        let keys = Keys {
            contact,
            descriptor,
        };
        Ok((keys, self.pending(side)))
    }

    fn pending(&self, side: Side) -> PendingConnect {
        PendingConnect {
            side,
            path: self.path,
            unguarded: self.unguarded,
        }
    }

    pub fn quarantined(&self) -> Quarantined {
        match &self.running {
            Running::Ucx(worker, _) => worker.quarantined(),
            Running::Nixl(agent, ..) => agent.quarantined(),
        }
    }

    pub async fn shutdown(&self, timeout: Duration) -> Result<()> {
        match &self.running {
            Running::Ucx(worker, _) if self.is_own => worker.shutdown(timeout).await,
            Running::Nixl(agent, ..) if self.is_own => agent.shutdown(timeout).await,
            Running::Ucx(_, export) => export.revoke().timeout(timeout).await,
            Running::Nixl(_, export, _) => export.revoke().timeout(timeout).await,
        }
    }
}

fn own_worker(unguarded: bool, network: &Network, heartbeat: Heartbeat) -> Result<ucx::Worker> {
    let mut context = match unguarded {
        #[expect(unsafe_code)]
        // SAFETY: the caller of `Engine::allow_unguarded` has accepted the risk.
        true => unsafe { ucx::Context::builder().allow_unguarded() },
        false => ucx::Context::builder(),
    };
    if let Some(devices) = network.devices() {
        context = context
            .set("NET_DEVICES", devices)
            .set(WARNS_OF_DEVICES, "n");
    }
    let worker = context.build()?.worker().own_thread(true);
    worker
        .heartbeat(heartbeat.interval, heartbeat.limit)
        .build()
}

fn own_agent(name: &str, network: &Network, heartbeat: Heartbeat) -> Result<nixl::Agent> {
    let mut agent = nixl::Agent::builder(name);
    if let Some(devices) = network.devices() {
        // No other parameter can hold commas. NIXL appends `:1` to it, which the last name absorbs.
        let backend = nixl::Backend::new("UCX").parameter("device_list", devices + ",none");
        agent = agent.backend(backend).set(WARNS_OF_DEVICES, "n");
    }
    agent.heartbeat(heartbeat.interval, heartbeat.limit).build()
}

/// UCX knows a device by one address, so all of loopback is 127.0.0.1.
fn for_ucx(mut addr: SocketAddr) -> SocketAddr {
    addr.set_ip(match addr.ip().to_canonical() {
        ip if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
        ip => ip,
    });
    addr
}

/// What to try after `error`, which a worker whose TCP uses IPv6 gives for 127.0.0.1.
fn over_ipv6(addr: SocketAddr, error: Error) -> Result<SocketAddr> {
    if error.kind() != ErrorKind::Unsupported || !for_ucx(addr).ip().is_loopback() {
        return Err(error);
    }
    Ok((Ipv6Addr::LOCALHOST, addr.port()).into())
}

impl PendingConnect {
    /// Connects to the peer's engine and imports its pool.
    pub async fn join(self, theirs: Keys) -> Result<Channel> {
        let endpoint = match self.side {
            Side::Nixl(agent, transport_to) => {
                let peer = agent
                    .connect(&nixl::Metadata::from_bytes(&theirs.contact)?)
                    .await?;
                let key = peer
                    .import(&nixl::Descriptor::from_bytes(&theirs.descriptor)?)
                    .await?;
                let transport = transport_to(&key);
                let path = self.path.unwrap_or(match transport.is_one_sided() {
                    true => Path::Native,
                    false => Path::Served,
                });
                let key = match path == Path::Native && !transport.is_one_sided() {
                    false => key,
                    #[expect(unsafe_code)]
                    // SAFETY: the caller of `Engine::allow_unguarded` has accepted the risk.
                    true if self.unguarded => unsafe { key.allow_emulated_reads() },
                    true => {
                        let text = format!(
                            "UCX would emulate the native path over {transport}, and abort the producer if this \
                             process died: leave the path automatic, or accept that with Engine::allow_unguarded"
                        );
                        return Err(Error::new(ErrorKind::Unsupported, text));
                    }
                };
                return Ok(Channel::Nixl(peer, key, path, transport));
            }
            Side::UcxServer(listener, client) => {
                return accept(&listener, client, &theirs, self.path).await;
            }
            Side::UcxClient(worker, mut server) => {
                server.set_port(Reader::new("server's UCX port", &theirs.contact).u16()?);
                match worker.connect(for_ucx(server)).await {
                    Err(error) => worker.connect(over_ipv6(server, error)?).await?,
                    Ok(endpoint) => endpoint,
                }
            }
        };
        import(endpoint, &theirs, self.path).await
    }
}

/// Waits for the worker whose keys are `theirs`. Another from the same host can import nothing,
/// having no descriptor, and loses its connection as soon as it has said who it is.
async fn accept(
    listener: &ucx::Listener,
    client: IpAddr,
    theirs: &Keys,
    path: Option<Path>,
) -> Result<Channel> {
    let mut callers = FuturesUnordered::new();
    loop {
        tokio::select! {
            incoming = listener.accept(), if callers.len() < MAX_CALLERS => {
                let incoming = incoming?;
                if for_ucx(incoming.peer_addr()).ip() == client {
                    callers.push(async move {
                        // If this is the client's, the client reports the failure.
                        let endpoint = incoming.accept().await.ok()?;
                        match import(endpoint, theirs, path).await {
                            Err(error) if error.kind() == ErrorKind::Stale => None,
                            outcome => Some(outcome),
                        }
                    });
                }
            }
            Some(caller) = callers.next() => {
                if let Some(outcome) = caller {
                    return outcome;
                }
            }
        }
    }
}

async fn import(endpoint: ucx::Endpoint, theirs: &Keys, path: Option<Path>) -> Result<Channel> {
    let import = endpoint.import(&ucx::Descriptor::from_bytes(&theirs.descriptor)?);
    let key = match path {
        Some(path) => import.path(path).await?,
        None => import.await?,
    };
    Ok(Channel::Ucx(endpoint, key))
}
