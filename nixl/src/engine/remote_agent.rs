//! The native side of a connection: what NIXL has loaded for it, and whether it still works.
//!
//! NIXL's C API reports a lost peer as it does any other failure, and an idle peer's loss not at
//! all. A write of no bytes shows it: NIXL refuses one on a failed endpoint, and otherwise follows
//! it with a flush, which ends once everything posted earlier has. This is the *probe*.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use memory::engine::hide_mismatched_loopback;
use memory::{ErrorKind, Result};

use super::context::Context;
use super::lanes::Lanes;
use super::sockets::Sockets;
use super::store::Store;
use super::thread_pool::PoolEndpoints;
use crate::beacon::BeaconView;
use crate::connection_info::ConnectionInfo;
use crate::format::control::{End, Frame, Message, Share};
use crate::format::envelope::{AgentInfo, Keys};
use crate::format::serdes::{Entry, RawMetadata};
use crate::host::Neighbour;
use crate::info::{MemoryKind, Transport};
use crate::native::{Desc, Direction, Endpoint, Request, Status, WorkerFlush};
use crate::peer_memory::PeerMemory;

/// NIXL cannot unload one key, so a connection's keys are counted until it ends.
const MAX_KEYS: usize = 1 << 18;
const SPARE_KEYS: usize = 1 << 10;
/// Each may be a mapping, of which a process has a limited number. NIXL reads with any further keys.
const MAX_MEMORIES: usize = 256;
/// The `sequence` in an adopted agent, whose user's own code makes endpoints too.
pub(super) const UNCOUNTED: u32 = u32::MAX;

/// How far UCX has got with failing the endpoint.
enum Failure {
    None,
    /// Its queue pairs may still move bytes, either way. UCX leaves one working for as long as its
    /// send queue is full, and only a flush of the worker waits for that.
    Discarding(Option<WorkerFlush>),
    Discarded,
}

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

    /// # Safety
    ///
    /// A NIXL agent made `address`.
    pub(super) unsafe fn open(
        &mut self,
        cx: &Context,
        backend: &str,
        address: &[u8],
    ) -> Result<()> {
        let mut address = address.to_vec();
        let own = cx.info().filter(|_| cx.is_ucx());
        let mismatch = own.and_then(|own| hide_mismatched_loopback(&own.address, &mut address));
        let blob = RawMetadata {
            name: self.alias(),
            addresses: vec![(backend.to_owned(), address)],
            entries: Vec::new(),
        };
        // SAFETY: the caller's promise.
        let loaded = unsafe { cx.native.load(&blob.to_bytes()) };
        loaded
            .map(|made| {
                (self.endpoint, self.pooled) = (made.endpoint, PoolEndpoints::new(made.pooled))
            })
            .and_then(|()| cx.native.make_connection(&self.connection.alias))
            .map_err(|_| self.connection.unreachable(mismatch))
    }

    /// Whether a later connection to the same incarnation of the peer could take this over. One that
    /// has loaded GPU memory is unloaded instead, so that the memory is unmapped.
    pub(super) fn is_reusable(&self) -> bool {
        self.connection.incarnation.is_some()
            && self.failure_cause().is_none()
            && self.keys <= SPARE_KEYS
            && self
                .loaded
                .keys()
                .flatten()
                .all(|entry| entry.kind == MemoryKind::Dram)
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

    /// Loads a pool's keys, and returns what to call each region.
    pub(super) fn load_pool(
        &mut self,
        cx: &mut Context,
        keys: &Keys,
    ) -> Result<Box<[(usize, u64)]>> {
        let entries = keys.entries(cx.info().map_or("", |info| &info.backend));
        let spans: Vec<_> = entries.iter().map(|entry| entry.span).collect();
        // SAFETY: `Keys` come from a peer of this crate, over the transport or under a checksum.
        let first = unsafe { self.load(cx, entries) }?;
        let region = |(span, index): (&Desc, u64)| {
            (span.address, first.map_or(span.device, |it| it + index))
        };
        Ok(spans.iter().zip(0..).map(region).collect())
    }

    /// Loads keys, and returns the first of the device numbers that they go by, if not by their own.
    ///
    /// NIXL finds a key by device and address. Given a new key for a range that it knows, it forgets
    /// the whole peer, transfers in flight and all; given an overlapping one, it may use the old.
    /// UCX and LIBFABRIC ignore a remote device number, so each key gets its own.
    ///
    /// # Safety
    ///
    /// The peer's NIXL made the keys.
    pub(super) unsafe fn load(
        &mut self,
        cx: &mut Context,
        mut entries: Vec<Entry>,
    ) -> Result<Option<u64>> {
        let is_ucx = cx.is_ucx();
        let renumbers = is_ucx || cx.is_libfabric();
        if !renumbers {
            let mut seen = HashSet::new();
            entries.retain(|entry| seen.insert((entry.kind, entry.span.address, entry.span.len)));
        }
        if let Some(&device) = self.loaded.get(&entries) {
            return Ok(device);
        }
        if self.keys + entries.len() > MAX_KEYS {
            let message =
                format!("a connection loads at most {MAX_KEYS} regions in its life: connect again");
            return Err(self.connection.error(ErrorKind::LimitReached, message));
        }
        let device = renumbers.then(|| cx.next_id());
        cx.serial += entries.len() as u64;
        let clashes = |old: &Entry| {
            entries
                .iter()
                .any(|new| (new.kind, new.span) == (old.kind, old.span) && new.key != old.key)
        };
        if device.is_none() && self.loaded.keys().flatten().any(clashes) {
            return Err(self.connection.error(
                ErrorKind::Stale,
                "the peer has registered this range anew: connect again",
            ));
        }
        self.check(cx);
        if let Some(cause) = self.failure_cause() {
            return Err(self.connection.error(ErrorKind::PeerLost, cause));
        }
        let mut blob = RawMetadata {
            name: self.alias(),
            addresses: Vec::new(),
            entries: entries.clone(),
        };
        for (entry, index) in blob.entries.iter_mut().zip(0..) {
            entry.span.device = device.map_or(entry.span.device, |first| first + index);
        }
        // SAFETY: the caller's promise.
        if unsafe { cx.native.load(&blob.to_bytes()) }.is_err() {
            self.blind = !cx.native.is_loaded(&self.connection.alias);
            self.faulty = true;
            return Err(self
                .connection
                .error(ErrorKind::PeerLost, "could not load the peer's keys"));
        }
        if is_ucx && self.target.is_none() {
            self.target = blob.entries.first().map(|entry| (entry.kind, entry.span));
        }
        self.keys += entries.len();
        self.loaded.insert(entries, device);
        Ok(device)
    }

    /// What to call the loaded range that holds `len` bytes at `address`, the newest first.
    pub(super) fn find(
        &self,
        kind: MemoryKind,
        address: usize,
        len: usize,
    ) -> Option<(usize, u64)> {
        let end = address.checked_add(len)?;
        let covers = |entry: &Entry| {
            entry.kind == kind
                && entry.span.address <= address
                && end <= entry.span.address + entry.span.len
        };
        let found = self.loaded.iter().filter_map(|(entries, device)| {
            let index = entries.iter().position(covers)?;
            Some(device.map_or(entries[index].span.device, |first| first + index as u64))
        });
        Some((address, found.max()?))
    }

    pub(super) fn send(&mut self, cx: &mut Context, message: Message<'_>) {
        self.send_for(cx, (self.connection.id, self.session), message);
    }

    /// Sends a message of the connection with these sessions, ours and the peer's.
    pub(super) fn send_for(
        &mut self,
        cx: &mut Context,
        sessions: (u64, Option<u64>),
        message: Message<'_>,
    ) {
        let (Some(network), Some(incarnation)) = (&cx.network, self.connection.incarnation) else {
            return;
        };
        // What a failed endpoint of the pool had sent could land after a `Done` or a goodbye.
        if self.is_severed() || self.exited || self.blind || self.pooled.has_failed() {
            return;
        }
        let end = |incarnation, session| End {
            incarnation,
            session,
        };
        let from = end(network.metadata.incarnation(), sessions.0);
        let to = end(incarnation, sessions.1.unwrap_or_default());
        Frame { from, to, message }.write(&mut cx.frame);
        let sent = cx.native.notify(&self.connection.alias, &cx.frame);
        self.record_send(cx, sent.is_ok());
    }

    /// Sends a user's bytes as they are, to a plain NIXL agent.
    pub(super) fn send_plain(&mut self, cx: &mut Context, bytes: &[u8]) {
        let sent = cx.native.notify(&self.connection.alias, bytes);
        self.record_send(cx, sent.is_ok());
    }

    fn record_send(&mut self, cx: &mut Context, sent: bool) {
        if !sent {
            self.faulty = true;
            cx.dirty = true;
        }
    }

    /// Looks at the peer's process, if it is on this host.
    pub(super) fn check_process(&mut self) {
        self.check_beacon();
        if self.exited || self.neighbour.as_ref().is_some_and(Neighbour::has_exited) {
            self.exited = true;
            self.cut_sockets();
        }
    }

    /// Looks at the endpoints.
    pub(super) fn check(&mut self, cx: &mut Context) {
        self.probe(cx);
        if !self.pooled.is_drained() && !self.blind {
            self.check_pool(cx);
        }
    }

    fn check_pool(&mut self, cx: &mut Context) {
        let is_lost = self.failure_cause().is_some();
        let may_use_rdma =
            self.lanes.may_use_rdma() && cx.network.as_ref().is_some_and(|it| it.pins);
        // SAFETY: the peer is loaded, and `cx` holds the agent under the engine's lock.
        unsafe { self.pooled.check(is_lost, may_use_rdma) };
        if self.pooled.has_failed() {
            // This fails the first endpoint too, which the peer notices.
            self.cut_sockets();
            cx.dirty |= !std::mem::replace(&mut self.faulty, true);
        }
    }

    /// Whether every endpoint has all its lanes, as far as can be known.
    pub(super) fn is_connected(&self) -> bool {
        !self.can_probe() || (self.flushed > 0 && !self.pooled.is_connecting())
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

    /// Polls the probe, and posts another if that one has ended.
    fn probe(&mut self, cx: &mut Context) {
        if self.is_severed() || self.blind {
            return self.await_discard(cx);
        }
        if let Some(probe) = self.probe.take() {
            let status = cx.native.status(&probe);
            self.record(cx, probe, status);
            if self.probe.is_some() {
                return;
            }
        }
        // One refusal might be for want of memory, and would prove nothing.
        for _ in usize::from(self.exited || self.faulty)..2 {
            let probe = match self.probe_request(cx) {
                Some(Ok(probe)) => probe,
                // Before 1.5, NIXL forgets a peer as soon as a request finds its endpoint failed.
                Some(Err(_)) if !cx.native.is_loaded(&self.connection.alias) => break,
                _ => return,
            };
            self.probes += 1;
            // SAFETY: the request is new and names no bytes.
            let status = unsafe { cx.native.post(&probe) };
            if self.record(cx, probe, status) {
                return;
            }
        }
        // UCX purges a failed endpoint's requests from its progress loop.
        cx.progress();
        // Nothing is exposed to a peer that has not answered, and only then are the lanes known.
        self.failure = match self.session.is_some() && self.lanes.may_use_rdma() {
            true => Failure::Discarding(None),
            false => Failure::Discarded,
        };
        self.await_discard(cx);
        self.cut_sockets();
        cx.dirty = true;
    }

    fn await_discard(&mut self, cx: &mut Context) {
        let (Failure::Discarding(flush), Some(endpoint)) = (&mut self.failure, &self.endpoint)
        else {
            return;
        };
        // SAFETY: `cx` holds the agent, under the engine's lock.
        unsafe {
            let started = flush.take().unwrap_or_else(|| endpoint.flush_worker());
            let Some(succeeded) = started.outcome() else {
                return *flush = Some(started);
            };
            started.release();
            if succeeded {
                self.failure = Failure::Discarded;
                cx.dirty = true;
            }
        }
    }

    #[inline]
    fn is_severed(&self) -> bool {
        !matches!(self.failure, Failure::None)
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

    fn record(&mut self, cx: &Context, probe: Request, status: Status) -> bool {
        match status {
            Status::InFlight => self.probe = Some(probe),
            Status::Done => {
                self.flushed = self.probes;
                cx.native.release(probe);
            }
            Status::Failed(_) => {
                cx.native.release(probe);
                return false;
            }
        }
        true
    }

    fn probe_request(&self, cx: &mut Context) -> Option<Result<Request>> {
        let ((kind, target), network) = (self.target?, cx.network.as_ref()?);
        let (local, remote) = cx.lists.cleared(MemoryKind::Dram, kind);
        let filled = local
            .push(Desc {
                len: 0,
                ..network.probe_buffer
            })
            .and(remote.push(Desc { len: 0, ..target }));
        let (alias, options) = (&self.connection.alias, network.options.as_ref());
        Some(
            filled.and_then(|()| {
                (cx.native).request(Direction::Write, local, remote, alias, options)
            }),
        )
    }

    pub(super) fn can_probe(&self) -> bool {
        self.target.is_some()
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

    /// Whether everything posted before probe number `probe` has ended.
    pub(super) fn has_flushed(&self, probe: u64) -> bool {
        (self.flushed >= probe || matches!(self.failure, Failure::Discarded))
            && self.pooled.is_drained()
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

    pub(super) fn release_probe(&mut self, cx: &Context) {
        // SAFETY: `cx` holds the agent.
        unsafe { self.pooled.release_flushes() };
        if let Some(probe) = self.probe.take() {
            cx.native.release(probe);
        }
        if let Failure::Discarding(flush) = &mut self.failure
            && let Some(flush) = flush.take()
        {
            // SAFETY: `cx` holds the agent, under the engine's lock.
            unsafe { flush.release() }
        }
    }

    /// # Safety
    ///
    /// Every transfer with this agent has settled, and its requests and views are released.
    pub(super) unsafe fn unload(mut self, cx: &Context) {
        self.release_probe(cx);
        // SAFETY: the caller's promise.
        unsafe {
            if !self.blind {
                self.pooled.release();
            }
            match &self.storage {
                Some(store) => {
                    cx.native
                        .deregister(store.kind, &[store.span], Some(&store.options))
                }
                None if cx.is_libfabric() => {}
                None => cx.native.invalidate(&self.connection.alias),
            }
        }
    }

    fn alias(&self) -> String {
        self.connection.alias.to_string_lossy().into_owned()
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
