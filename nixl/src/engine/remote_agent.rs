//! The native side of a connection: the ways between this agent and the peer, and whether any is left.

mod messages;
mod metadata;
mod probe;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use self::probe::Failure;
use super::context::Context;
use super::lanes::Lanes;
use super::sockets::Sockets;
use super::store::Store;
use super::thread_pool::PoolEndpoints;
use crate::beacon::BeaconView;
use crate::connection_info::ConnectionInfo;
use crate::format::control::Share;
use crate::format::envelope::{AgentInfo, Keys};
use crate::format::serdes::Entry;
use crate::host::Neighbour;
use crate::info::{MemoryKind, Transport};
use crate::native::{Desc, Endpoint, Request};
use crate::peer_memory::PeerMemory;

/// Each may be a mapping, of which a process has a limited number. NIXL reads with any further keys.
const MAX_MEMORIES: usize = 256;
/// The `sequence` in an adopted agent, whose user's own code makes endpoints too.
pub(super) const UNCOUNTED: u32 = u32::MAX;

pub(super) struct RemoteAgent {
    pub(super) connection: Arc<ConnectionInfo>,
    /// The peer's number for this connection, once it is known.
    pub(super) session: Option<u64>,
    /// How many endpoints this agent had made to the peer before this one.
    pub(super) sequence: u32,
    /// UCX pairs endpoints by that number. If the peer's differs, as after a connect that failed on
    /// one side, its writes come on queue pairs that are not this endpoint's.
    pub(super) is_paired: bool,
    pub(super) storage: Option<Store>,
    neighbour: Option<Neighbour>,
    /// Whether the settings of both sides allow `cma`.
    allows_cma: bool,
    /// Each set of keys that is loaded, and the device number that stands for the first.
    loaded: HashMap<Vec<Entry>, Option<u64>>,
    keys: usize,
    /// Loaded memory for requests of no bytes to name.
    target: Option<(MemoryKind, Desc)>,
    /// The pools that are read directly, by the numbers of their keys.
    pub(super) memories: BTreeMap<u64, PeerMemory>,
    probe: Option<Request>,
    /// How many probes have been posted, and which was the last to succeed.
    pub(super) probes: u64,
    pub(super) flushed: u64,
    failure: Failure,
    /// The peer's agent or process has ended.
    exited: bool,
    beacon: Option<BeaconView>,
    /// `None` until the peer is ready.
    pub(super) sockets: Option<Sockets>,
    /// NIXL has forgotten the peer, so nothing can be learnt from it any more.
    blind: bool,
    /// The weight of the requests in flight.
    pub(super) load: usize,
    /// A transfer or a message has failed.
    pub(super) faulty: bool,
    endpoint: Option<Endpoint>,
    pub(super) pooled: PoolEndpoints,
    pub(super) lanes: Lanes,
}

impl RemoteAgent {
    pub(super) fn new(connection: Arc<ConnectionInfo>) -> Self {
        Self {
            connection,
            session: None,
            sequence: 0,
            is_paired: true,
            storage: None,
            neighbour: None,
            allows_cma: false,
            loaded: HashMap::new(),
            keys: 0,
            target: None,
            memories: BTreeMap::new(),
            probe: None,
            probes: 0,
            flushed: 0,
            failure: Failure::None,
            beacon: None,
            sockets: None,
            exited: false,
            blind: false,
            load: 0,
            faulty: false,
            endpoint: None,
            pooled: PoolEndpoints::default(),
            lanes: Lanes::default(),
        }
    }

    /// Forgets the connection that has ended, and keeps what NIXL has loaded.
    pub(super) fn park(&mut self) {
        self.session = None;
        self.neighbour = None;
        self.beacon = None;
        self.memories.clear();
        self.sockets = None;
    }

    pub(super) fn watch_process(&mut self, own: &AgentInfo, peer: &AgentInfo) {
        self.neighbour = own.process.neighbour(&peer.process);
        self.allows_cma = own.process.offers_cma && peer.process.offers_cma;
    }

    /// Finds the peer's sockets and its beacon, from what it has said of them.
    pub(super) fn on_ready(
        &mut self,
        cx: &Context,
        peer: &AgentInfo,
        beacon: RawFd,
        sockets: &[u64],
    ) -> io::Result<()> {
        self.sockets = Some(Sockets::shared(&cx.native.socket_sets, sockets)?);
        if self.is_severed() || self.exited {
            self.cut_sockets();
        }
        if self.may_bypass_connection() {
            match BeaconView::open(peer.process.pid, beacon, peer.incarnation) {
                Ok(beacon) => self.beacon = Some(beacon),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(error),
                // The peer has ended, or this process has no right to `cma` either.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Has the reads with a key that `cma` reaches be direct, if they can be.
    pub(super) fn open_memory(&mut self, cx: &mut Context, key: u64, share: &Share, keys: &Keys) {
        let is_watched = self.may_use_cma() && self.beacon.is_some();
        if is_watched && cx.reads_directly && self.memories.len() < MAX_MEMORIES {
            match PeerMemory::open(share, keys) {
                Ok(memory) => _ = self.memories.insert(key, memory),
                Err(error) => cx.log(move || tracing::debug!(%error, "leaving reads to NIXL")),
            }
        }
    }

    pub(super) fn cut_sockets(&mut self) {
        self.sockets.iter_mut().for_each(Sockets::cut);
    }

    /// Looks at the peer's process, if it is on this host.
    pub(super) fn check_process(&mut self) {
        self.check_beacon();
        if self.exited || self.neighbour.as_ref().is_some_and(Neighbour::has_exited) {
            self.exited = true;
            self.cut_sockets();
        }
    }

    /// Host memory for a request's empty descriptors to name, if NIXL's pool may take the request.
    ///
    /// A peer of this crate cannot tell when a queue pair of the pool has stopped. So where RDMA may
    /// carry the request, that peer must be one that sees this process end.
    #[cold]
    pub(super) fn pool_target(&self) -> Option<Desc> {
        let is_plain = self.connection.incarnation.is_none();
        let is_provable = is_plain || !self.lanes.may_use_rdma() || self.may_use_cma();
        let (kind, target) = self.target?;
        (is_provable && kind == MemoryKind::Dram).then_some(target)
    }

    /// Finds out whether a transfer that has just ended may have been with an agent that is no more.
    #[inline]
    pub(super) fn confirm(&mut self) {
        self.check_beacon();
        self.faulty |= self.beacon.is_none() && self.connection.transport() == Transport::Cma;
    }

    #[inline]
    fn check_beacon(&mut self) {
        if self.beacon.as_ref().is_some_and(|beacon| !beacon.is_lit()) {
            self.exited = true;
            self.cut_sockets();
        }
    }

    /// Why the connection is of no more use, if so.
    #[inline]
    pub(super) fn failure_cause(&self) -> Option<&'static str> {
        if self.exited {
            Some("the peer's agent or process has ended")
        } else if self.is_severed() || self.faulty {
            Some("the connection to the peer has failed")
        } else {
            None
        }
    }

    /// Whether the peer could reach this process's memory without the connection. A killed one's
    /// copies on the GPU may go on after its sockets have closed.
    pub(super) fn may_bypass_connection(&self) -> bool {
        self.may_use_cma() || (self.neighbour.is_some() && self.lanes.has_cuda_ipc())
    }

    pub(super) fn may_use_cma(&self) -> bool {
        self.neighbour.is_some() && self.allows_cma
    }

    /// Whether the peer's bytes may come on a socket that was not recognised, as behind a NAT.
    pub(super) fn has_unknown_sockets(&self) -> bool {
        (self.sockets.as_ref()).is_some_and(|sockets| sockets.len() < self.lanes.tcp_lanes())
    }

    /// Whether it is proved that no access by the peer can land here any more.
    pub(super) fn is_gone(&self) -> bool {
        if self.has_unknown_sockets() || self.sockets.as_ref().is_some_and(Sockets::are_draining) {
            return false;
        }
        if self.exited && self.connection.transport() == Transport::Cma {
            return true;
        }
        let has_other_way =
            self.may_bypass_connection() || (!self.is_paired && self.lanes.may_use_rdma());
        matches!(self.failure, Failure::Discarded) && (self.exited || !has_other_way)
    }

    /// Asks UCX for the endpoint's lanes, which are settled once the peer has answered.
    pub(super) fn classify(&mut self, cx: &mut Context, peer: &AgentInfo) {
        self.check(cx);
        let endpoint = self
            .endpoint
            .as_ref()
            .filter(|_| self.failure_cause().is_none());
        // SAFETY: the peer is loaded, and the probe has just found its endpoint sound.
        let description = endpoint.and_then(|endpoint| unsafe { endpoint.describe() });
        self.lanes = Lanes::parse(&description.unwrap_or_default());
        _ = (self.connection.transport).set(self.transport_to(cx, &peer.probe_buffer));
    }

    pub(super) fn transport_to(&self, cx: &Context, keys: &Keys) -> Transport {
        match self.lanes.transport(keys) {
            lane if lane.is_one_sided() && !cx.settings.ucx.has_default_protocols() => {
                Transport::Unknown
            }
            lane => lane,
        }
    }
}

#[test]
fn a_failed_endpoint_is_no_proof_while_the_peer_may_have_another_way_in() {
    let is_gone = |transport: &str, change: fn(&mut RemoteAgent)| {
        let connection = super::connect::connection(1, "peer", "peer#1", Some(1)).unwrap();
        let mut peer = RemoteAgent::new(connection);
        let lane = format!("# lane[0]: 2:{transport}/a.0 md[2] -> md[4]/b rma_bw#0");
        peer.lanes = Lanes::parse(&lane);
        peer.failure = Failure::Discarded;
        change(&mut peer);
        peer.is_gone()
    };
    assert!(is_gone("rc_verbs", |_| {}));
    assert!(!is_gone("rc_verbs", |peer| peer.failure = Failure::Discarding(None)));
    assert!(!is_gone("rc_verbs", |peer| peer.is_paired = false));
    assert!(is_gone("tcp", |peer| peer.is_paired = false));
    assert!(!is_gone("tcp", |peer| peer.sockets = Some(Sockets::default())));
}
