use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use memory::engine::random_id;
use nixl::Transport;
use proto::Heartbeat;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use ucx::{Pairing, Path};

use super::channel::{Channel, NixlKey};
use super::choice::{Engine, Library};
use super::handover::{Handover, LANE_SOCKETS, Listener};
use super::network::{Network, device_of};
use super::pool::{AnyPool, NixlExport, UcxExport};
use crate::kv::message::{Contact, Keys};
use crate::kv::shape::agree;
use crate::kv::stream::{Barrier, broken};
use crate::kv::token::Nonce;
use crate::{Error, ErrorKind, Quarantined, Result};

/// Whether UCX warns of a listed device that it cannot use, such as an RDMA port that is down.
const WARNS_OF_DEVICES: &str = "WARN_INVALID_CONFIG";

/// A running engine, with the pools exported for reading.
pub(in crate::kv) struct DataPlane {
    started: Started,
    engine: Engine,
    /// Where its TCP transport listens, as far as a handshake needs to know.
    ports: Vec<SocketAddr>,
    listener: Option<Listener>,
}

/// What the control connection says of the way to a peer.
pub(in crate::kv) struct Meeting {
    pub local: IpAddr,
    pub remote: SocketAddr,
    /// Whether both engines do without ports of their own.
    pub shares_port: bool,
    pub is_client: bool,
    pub ticket: Nonce,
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
        listens: bool,
    ) -> Result<Self> {
        let unguarded = engine.unguarded;
        let (mut ports, mut listener) = (Vec::new(), None);
        let started = match engine.library.clone() {
            Library::Ucx(worker) => {
                let worker =
                    worker.map_or_else(|| own_worker(unguarded, network, heartbeat), Ok)?;
                ports = worker.contact().1;
                if listens && !ports.is_empty() {
                    listener = Some(Listener::new(&worker)?);
                }
                let exports = pools.iter().map(|pool| pool.export_to_ucx(&worker));
                let exports = exports.collect::<Result<_>>()?;
                Started::Ucx(worker, exports)
            }
            Library::Nixl(agent) => {
                let own = || own_agent(name, network, heartbeat, &mut ports);
                let agent = agent.map_or_else(own, Ok)?;
                let exports = pools.iter().map(|pool| pool.export_to_nixl(&agent));
                let exports = exports.collect::<Result<_>>()?;
                Started::Nixl(agent, exports)
            }
            Library::Test(_) => unreachable!("a test network has its own handshake"),
        };
        Ok(Self {
            started,
            engine,
            ports,
            listener,
        })
    }

    /// The TCP port that is on the control connection's device, or else the likeliest.
    fn port(&self, meeting: &Meeting) -> Option<SocketAddr> {
        if meeting.shares_port {
            return self.ports.first().copied();
        }
        let device = device_of(meeting.local);
        let ports = self.ports.iter().copied();
        let usable = ports.filter(|port| meeting.local.is_loopback() || !port.ip().is_loopback());
        usable.min_by_key(|port| device_of(port.ip()) != device)
    }

    /// Both sides' TCP ports, unless one has none and so the engines connect by address alone.
    fn ends(&self, meeting: &Meeting, theirs: &Contact) -> Option<[SocketAddr; 2]> {
        Some([self.port(meeting)?, theirs.tcp.parse().ok()?])
    }

    /// What the peer needs to connect and to read the pool.
    pub fn keys(&self, meeting: &Meeting) -> Result<Keys> {
        let (address, descriptors) = match &self.started {
            Started::Ucx(worker, exports) => {
                let address = match meeting.shares_port || meeting.local.is_loopback() {
                    true => worker.contact().0,
                    // This lets other hosts reach its ports.
                    false => worker.address()?,
                };
                let descriptors = exports.iter().map(|it| it.export.descriptor().to_bytes());
                (address.to_bytes(), descriptors.collect())
            }
            Started::Nixl(agent, exports) => {
                let descriptors = exports.iter().map(|it| it.export.descriptor().to_bytes());
                (agent.metadata()?.to_bytes(), descriptors.collect())
            }
        };
        let tcp = self.port(meeting).map(|port| port.to_string());
        let contact = Contact {
            address,
            tcp: tcp.unwrap_or_default(),
            ticket: meeting.ticket,
        };
        Ok(Keys {
            contact,
            descriptors,
        })
    }

    /// Those of the lanes, and then one over which two UCX workers find each other.
    pub fn sockets_needed(&self, meeting: &Meeting, theirs: &Contact) -> usize {
        let lanes = usize::from(meeting.shares_port) * 2 * LANE_SOCKETS;
        let request = usize::from(matches!(self.started, Started::Ucx(..)));
        self.ends(meeting, theirs).map_or(0, |_| lanes) + request
    }

    /// Connects to the peer's engine over `sockets`, and imports its pool.
    pub async fn join(
        &self,
        meeting: &Meeting,
        theirs: Keys,
        mut sockets: Vec<TcpStream>,
        handover: &mut Handover,
        barrier: &mut Barrier<'_>,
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
        let ends = self.ends(meeting, &theirs.contact);
        let request = sockets.pop_if(|_| matches!(self.started, Started::Ucx(..)));
        if let Some(ends @ [here, there]) = ends {
            // UCX would overrun its heap.
            if here.is_ipv4() != there.is_ipv4() {
                let text = format!(
                    "one side's UCX is at {here} and the other's at {there}: give both the same \
                     UCX_TCP_AF_PRIO, or unset UCX_NET_DEVICES"
                );
                return Err(Error::new(ErrorKind::Mismatch, text));
            }
            if meeting.shares_port {
                let number = u16::from_le_bytes([meeting.ticket[0], meeting.ticket[1]]);
                (handover.lanes(ends, sockets, number, meeting.is_client, barrier)).await?;
            }
        }
        match &self.started {
            Started::Ucx(worker, _) => {
                let socket = request.expect("`sockets_needed` has counted it");
                let endpoint = match ends {
                    Some(ends) => {
                        let device = device_of(ends[0].ip()).unwrap_or_default();
                        match self.listener.as_ref().filter(|_| !meeting.is_client) {
                            Some(it) => it.accept(handover, socket, ends[1], &device).await?,
                            None => handover.connect(worker, socket, ends, &device).await?,
                        }
                    }
                    None => connect_by_address(worker, &theirs.contact, socket).await?,
                };
                endpoint.set_label(meeting.remote.to_string());
                let imports = theirs.descriptors.iter().map(|descriptor| async {
                    let import = endpoint.import(&ucx::Descriptor::from_bytes(descriptor)?);
                    match self.engine.path {
                        Some(path) => import.path(path).await,
                        None => import.await,
                    }
                });
                let keys = try_join_all(imports).await?;
                // UCX takes a shared port's sockets for loopback's.
                let device = meeting.shares_port.then(|| device_of(meeting.local));
                Ok(Channel::Ucx(endpoint, keys.into(), device.flatten()))
            }
            Started::Nixl(agent, exports) => {
                let metadata = nixl::Metadata::from_bytes(&theirs.contact.address)?;
                let peer = agent.connect(&metadata).await?;
                let mut keys = Vec::new();
                for (ours, descriptor) in exports.iter().zip(&*theirs.descriptors) {
                    let key = peer
                        .import(&nixl::Descriptor::from_bytes(descriptor)?)
                        .await?;
                    keys.push(self.nixl_key((ours.transport_to)(&key), key)?);
                }
                Ok(Channel::Nixl((agent.clone(), peer), keys.into()))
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

/// UCX joins two endpoints that two workers make at once, though they are for different links. So
/// of two workers the same one always dials, and tells the other which connection to take.
async fn connect_by_address(
    worker: &ucx::Worker,
    theirs: &Contact,
    mut socket: TcpStream,
) -> Result<ucx::Endpoint> {
    let address = ucx::Address::from_bytes(&theirs.address)?;
    if worker.contact().0.incarnation() <= address.incarnation() {
        let endpoint = worker.connect_paired(&address, Pairing::New).await?;
        let sequence = endpoint.sequence().unwrap_or(u32::MAX);
        socket.write_u32(sequence).await.map_err(broken)?;
        return Ok(endpoint);
    }
    match socket.read_u32().await {
        Ok(sequence) => (worker.connect_paired(&address, Pairing::Sequence(sequence))).await,
        // The control connection brings the cause.
        Err(_) => std::future::pending().await,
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
    // Requests come over the handshake's sockets, whatever the lanes are.
    context = context.set("SOCKADDR_TLS_PRIORITY", "tcp");
    let shares_port = matches!(network, Network::SharedPort { .. });
    if shares_port {
        context = context.set("TCP_AF_PRIO", "inet");
    }
    let worker = context.build()?.worker().own_thread(true);
    let build = || worker.heartbeat(interval, limit).build();
    match shares_port {
        true => ucx_sys::handover::with_alias(random_id() as u32, build).0,
        false => build(),
    }
}

fn own_agent(
    name: &str,
    network: &Network,
    heartbeat: Heartbeat,
    ports: &mut Vec<SocketAddr>,
) -> Result<nixl::Agent> {
    let mut agent = nixl::Agent::builder(name);
    if let Some(devices) = network.devices() {
        // No other parameter can hold commas. NIXL appends `:1` to it, which the last name absorbs.
        let backend = nixl::Backend::new("UCX").parameter("device_list", devices + ",none");
        agent = agent.backend(backend).set(WARNS_OF_DEVICES, "n");
    }
    let build = || agent.heartbeat(heartbeat.interval, heartbeat.limit).build();
    let Network::SharedPort { .. } = network else {
        return build();
    };
    let (agent, port) = nixl_sys::handover::with_alias(random_id() as u32, build);
    ports.extend(port);
    agent
}
