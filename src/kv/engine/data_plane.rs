use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use futures_util::stream::FuturesUnordered;
use memory::engine::wire::Reader;
use nixl::Transport;
use proto::Heartbeat;
use ucx::Path;

use super::channel::{Channel, NixlKey};
use super::choice::{Engine, Library};
use super::network::Network;
use super::pool::{AnyPool, NixlExport, UcxExport};
use crate::kv::message::Keys;
use crate::kv::shape::agree;
use crate::{Error, ErrorKind, Quarantined, Result};

/// The most connections that one client's UCX port answers at once. Further ones wait.
const MAX_CALLERS: usize = 16;

/// Whether UCX warns of a listed device that it cannot use, such as an RDMA port that is down.
const WARNS_OF_DEVICES: &str = "WARN_INVALID_CONFIG";

/// A running engine, with the pools exported for reading.
pub(in crate::kv) struct DataPlane {
    started: Started,
    engine: Engine,
}

enum Started {
    Ucx(ucx::Worker, Vec<UcxExport>),
    Nixl(nixl::Agent, Vec<NixlExport>),
}

impl DataPlane {
    pub(super) fn start(
        engine: Engine,
        network: &Network,
        name: &str,
        pools: &[Arc<dyn AnyPool>],
        heartbeat: Heartbeat,
    ) -> Result<Self> {
        let unguarded = engine.unguarded;
        let started = match engine.library.clone() {
            Library::Ucx(worker) => {
                let worker =
                    worker.map_or_else(|| own_worker(unguarded, network, heartbeat), Ok)?;
                let exports = pools.iter().map(|pool| pool.export_to_ucx(&worker));
                let exports = exports.collect::<Result<_>>()?;
                Started::Ucx(worker, exports)
            }
            Library::Nixl(agent) => {
                let agent = agent.map_or_else(|| own_agent(name, network, heartbeat), Ok)?;
                let exports = pools.iter().map(|pool| pool.export_to_nixl(&agent));
                let exports = exports.collect::<Result<_>>()?;
                Started::Nixl(agent, exports)
            }
            Library::Test(_) => unreachable!("a test network has its own handshake"),
        };
        Ok(Self { started, engine })
    }

    /// For a server that a client has reached at `local`. UCX parses whatever reaches its port, so
    /// each vetted client gets a port that is open only until it has arrived. NIXL needs none.
    pub fn listen(&self, mut local: SocketAddr) -> Result<Option<ucx::Listener>> {
        let Started::Ucx(worker, _) = &self.started else {
            return Ok(None);
        };
        local.set_port(0);
        let listener = worker.listen(for_ucx(local));
        listener
            .or_else(|error| worker.listen(over_ipv6(local, error)?))
            .map(Some)
    }

    /// What the peer needs to connect and to read the pool.
    pub fn keys(&self, listener: Option<&ucx::Listener>) -> Result<Keys> {
        let port = listener.map(|listener| listener.local_addr().port().to_le_bytes().into());
        Ok(match &self.started {
            Started::Ucx(_, exports) => Keys {
                contact: port.unwrap_or_default(),
                descriptors: exports
                    .iter()
                    .map(|it| it.export.descriptor().to_bytes())
                    .collect(),
            },
            Started::Nixl(agent, exports) => Keys {
                contact: agent.metadata()?.to_bytes(),
                descriptors: exports
                    .iter()
                    .map(|it| it.export.descriptor().to_bytes())
                    .collect(),
            },
        })
    }

    /// Connects to the engine of the peer at `addr`, and imports its pool.
    pub async fn join(
        &self,
        listener: Option<ucx::Listener>,
        mut addr: SocketAddr,
        theirs: Keys,
    ) -> Result<Channel> {
        let groups = match &self.started {
            Started::Ucx(_, exports) => exports.len(),
            Started::Nixl(_, exports) => exports.len(),
        };
        agree(
            "the number of pools",
            groups,
            "the peer",
            theirs.descriptors.len(),
        )?;
        match (&self.started, listener) {
            (Started::Ucx(..), Some(listener)) => {
                accept(&listener, for_ucx(addr).ip(), &theirs, self.engine.path).await
            }
            (Started::Ucx(worker, _), None) => {
                addr.set_port(Reader::new("server's UCX port", &theirs.contact).u16()?);
                let endpoint = match worker.connect(for_ucx(addr)).await {
                    Err(error) => worker.connect(over_ipv6(addr, error)?).await?,
                    Ok(endpoint) => endpoint,
                };
                import(endpoint, &theirs, self.engine.path).await
            }
            (Started::Nixl(agent, exports), _) => {
                let metadata = nixl::Metadata::from_bytes(&theirs.contact)?;
                let peer = agent.connect(&metadata).await?;
                let mut keys = Vec::new();
                for (ours, descriptor) in exports.iter().zip(&*theirs.descriptors) {
                    let key = peer
                        .import(&nixl::Descriptor::from_bytes(descriptor)?)
                        .await?;
                    keys.push(self.nixl_key((ours.transport_to)(&key), key)?);
                }
                Ok(Channel::Nixl(peer, keys.into()))
            }
        }
    }

    fn nixl_key(&self, transport: Transport, key: nixl::RemoteKey) -> Result<NixlKey> {
        let (path, key) = match (self.engine.path, transport.is_one_sided()) {
            (None | Some(Path::Native), true) => (Path::Native, key),
            #[expect(unsafe_code)]
            (Some(Path::Native), false) if self.engine.unguarded => {
                // SAFETY: the caller of `Engine::allow_unguarded` has accepted the risk.
                (Path::Native, unsafe { key.allow_emulated_reads() })
            }
            (Some(Path::Native), false) => {
                let text = format!(
                    "UCX would emulate the native path over {transport}, and abort the producer if this \
                     process died: leave the path automatic, or accept that with Engine::allow_unguarded"
                );
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            _ => (Path::Served, key),
        };
        Ok((key, path, transport))
    }

    pub fn quarantined(&self) -> Quarantined {
        match &self.started {
            Started::Ucx(worker, _) => worker.quarantined(),
            Started::Nixl(agent, ..) => agent.quarantined(),
        }
    }

    pub async fn shutdown(&self, timeout: Duration) -> Result<()> {
        match &self.started {
            Started::Ucx(worker, _) if self.engine.is_own() => worker.shutdown(timeout).await,
            Started::Nixl(agent, ..) if self.engine.is_own() => agent.shutdown(timeout).await,
            Started::Ucx(_, exports) => {
                let revoked = exports
                    .iter()
                    .map(|it| it.export.revoke().timeout(timeout).into_future());
                join_all(revoked).await.into_iter().collect()
            }
            Started::Nixl(_, exports) => {
                let revoked = exports
                    .iter()
                    .map(|it| it.export.revoke().timeout(timeout).into_future());
                join_all(revoked).await.into_iter().collect()
            }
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
        context = context.set("NET_DEVICES", devices);
        context = context.set(WARNS_OF_DEVICES, "n");
    }
    let Heartbeat { interval, limit } = heartbeat;
    let worker = context.build()?.worker().own_thread(true);
    worker.heartbeat(interval, limit).build()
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
    let imports = theirs.descriptors.iter().map(|descriptor| async {
        let import = endpoint.import(&ucx::Descriptor::from_bytes(descriptor)?);
        match path {
            Some(path) => import.path(path).await,
            None => import.await,
        }
    });
    let keys = try_join_all(imports).await?;
    Ok(Channel::Ucx(endpoint, keys.into()))
}
