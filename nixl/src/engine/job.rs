//! One READ or WRITE, posted as a window of native requests, or a direct read, copied chunk by chunk.
//!
//! `cma` copies inside the post call, so a request's size bounds how long the engine is locked. It
//! also bounds how much can still land after a transfer has been stopped.

mod backlog;
mod storage;

use std::mem;
use std::sync::Arc;

use memory::engine::{RawBuffer, RawPool, Segment, Segments, Selection};
use memory::{Error, ErrorKind, Location, Result};

pub(super) use self::backlog::Backlog;
use self::backlog::FEW_REGIONS;
use self::storage::Evidence;
use super::bounce::Bounce;

use super::context::{Context, InFlightBuffer};
use super::device::OrphanedCopies;
use super::registry::{self, Registry};
use super::remote_agent::RemoteAgent;
use super::thread_pool::fill_for_pool;
use crate::completions::Ticket;
use crate::format::control::Verdict;
use crate::format::envelope::place;
use crate::info::{MemoryKind, Transport};
use crate::native::{Desc, Direction, Request, Status};
use crate::queues::{Key, Token};

/// The largest transfer that a caller's thread posts and polls itself.
pub(crate) const SMALL: usize = 64 << 10;
const WINDOW: usize = 4;
pub(super) const CHUNK_BYTES: usize = 4 << 20;
pub(super) const CHUNK_DESCRIPTORS: usize = 256;
/// A direct read takes less time for each.
const DIRECT_PIECES: usize = 1000;
/// Only `fill_for_pool` may make a request that NIXL gives to its threads.
const _: () = assert!(CHUNK_DESCRIPTORS < crate::settings::POOL_DESCRIPTORS);
/// A connection's large transfers wait while this much is in flight, so heartbeats get through.
const CONNECTION_BYTES: usize = WINDOW * CHUNK_BYTES;

pub(super) struct Job {
    pub(super) client: Client,
    direction: Direction,
    pub(super) key: Arc<Key>,
    remote: Selection,
    pub(super) plan: Option<(Arc<Token>, Box<Plan>)>,
    /// The bytes and the requests posted so far.
    posted: usize,
    requests: usize,
    backlog: Backlog,
    /// It is posted whatever the turn's budget and the connection's load.
    is_small: bool,
    /// It is a read of one of the connection's `memories`, and makes no requests.
    pub(super) is_direct: bool,
    flights: [Option<Flight>; WINDOW],
    /// A request has failed, so nothing is known to have ended before this probe has.
    fence: Option<u64>,
    /// Whether a request's success needs confirming.
    doubtful: bool,
    orphaned_copies: OrphanedCopies,
    evidence: Evidence,
}

pub(super) enum Client {
    Caller(Ticket, InFlightBuffer, RegistrationGuard),
    /// The peer, for whom this writes an export.
    Peer {
        pull: u64,
        export: u64,
        source: (RawPool, Selection),
        /// Only for bounce buffers: the export keeps the pool.
        hold: RegistrationGuard,
        verdict: Option<Verdict>,
    },
}

/// What keeps a caller's buffer registered.
pub(super) enum RegistrationGuard {
    Pool(u64),
    /// The buffer is in no pool. Each element has a device number to itself, counted from `first`,
    /// since NIXL would confuse two registrations of the same bytes.
    Loose {
        first: u64,
        spans: Vec<Desc>,
    },
    /// It cannot be registered, or is being gathered, so each slot of the window sends copies.
    Copied {
        pool: Option<u64>,
        bounces: Box<[Option<Bounce>; WINDOW]>,
    },
    /// It is in no pool, and waits far back in the queue. NIXL takes time for each registration that
    /// it has whenever it ends one, so this is made when the job's turn comes.
    Later,
    /// Its plan does, or NIXL never sees it.
    None,
}

/// The requests of a prepared transfer.
pub(super) struct Plan {
    pub(super) direction: Direction,
    pub(super) pool: u64,
    pub(super) local: Selection,
    /// With the bytes of each. There are none if either side is not registered.
    pub(super) requests: Vec<(Request, usize)>,
    /// Whether one has several descriptors.
    pub(super) is_scattered: bool,
}

impl Plan {
    /// Whether `local` has the bytes of its pool that it was made for.
    #[inline]
    pub(super) fn is_for(&self, local: &Selection) -> bool {
        let flat = |it: &Selection| Some((it.flat_offset()?, it.len()));
        flat(local).is_some_and(|it| Some(it) == flat(&self.local))
            || local.has_same_bytes(&self.local)
    }
}

struct Flight {
    /// The request, or its index in the plan.
    request: Result<Request, usize>,
    /// What it counts for against `CONNECTION_BYTES`.
    weight: usize,
}

impl RegistrationGuard {
    pub(super) fn take(
        cx: &mut Context,
        buffer: &RawBuffer,
        direction: Direction,
        remote_agent: &RemoteAgent,
    ) -> Result<Self> {
        if let Some((pool, _)) = buffer.lease() {
            if !cx.registry.acquire(pool.id())?.is_copied {
                return Ok(Self::Pool(pool.id()));
            }
            if remote_agent.storage.is_none() {
                return Ok(Self::copied(Some(pool.id())));
            }
            cx.release_pool(pool.id());
            let text = "an RDMA device cannot pin the read-only pool, so this backend lacks it too";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let first = cx.next_id();
        let span = |segment: Segment| Desc {
            address: buffer.address(segment).expose_provenance(),
            len: segment.len,
            device: first + segment.region as u64,
        };
        let spans: Vec<_> = buffer.segments(0..buffer.len()).map(span).collect();
        let Some(last) = spans.last() else {
            return Ok(Self::None);
        };
        cx.serial = last.device;
        let may_copy = cx.pins() && direction == Direction::Write && remote_agent.storage.is_none();
        // SAFETY: the job owns the buffer until it has released this guard.
        match unsafe { registry::try_register(&cx.native, MemoryKind::Dram, &spans, may_copy) }? {
            true => Ok(Self::Loose { first, spans }),
            false => Ok(Self::copied(None)),
        }
    }

    /// For a pool that a plan or an export keeps.
    #[inline]
    pub(super) fn kept(registry: &Registry, pool: &RawPool) -> Self {
        match registry.is_copied(pool) {
            true => Self::copied(None),
            false => Self::None,
        }
    }

    pub(super) fn copied(pool: Option<u64>) -> Self {
        let bounces = Box::default();
        Self::Copied { pool, bounces }
    }

    /// # Safety
    ///
    /// The job has settled.
    #[inline]
    pub(super) unsafe fn release(self, cx: &mut Context) {
        match self {
            Self::Pool(pool) => cx.release_pool(pool),
            // SAFETY: the caller's promise, and no other job knows these device numbers.
            Self::Loose { spans, .. } => unsafe {
                cx.native.deregister(MemoryKind::Dram, &spans, None)
            },
            Self::Copied { pool, bounces } => {
                pool.into_iter().for_each(|pool| cx.release_pool(pool));
                for bounce in bounces.into_iter().flatten() {
                    // SAFETY: the caller's promise.
                    unsafe { cx.bounces.put(&cx.native, bounce) }
                }
            }
            Self::Later | Self::None => {}
        }
    }
}

impl Job {
    #[inline]
    pub(super) fn new(
        client: Client,
        direction: Direction,
        key: Arc<Key>,
        remote: Selection,
        is_small: bool,
    ) -> Self {
        Self {
            client,
            direction,
            key,
            remote,
            plan: None,
            posted: 0,
            requests: 0,
            backlog: Backlog::default(),
            is_small,
            is_direct: false,
            flights: [const { None }; WINDOW],
            fence: None,
            doubtful: false,
            orphaned_copies: OrphanedCopies::default(),
            evidence: Evidence::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.remote.len()
    }

    pub(super) fn ticket(&self) -> Option<Ticket> {
        match self.client {
            Client::Caller(ticket, ..) => Some(ticket),
            Client::Peer { .. } => None,
        }
    }

    /// Posts no more. The caller gets `error`, or a pulling peer `verdict`.
    pub(super) fn stop(&mut self, cx: &mut Context, error: &Error, reason: Verdict) {
        match &mut self.client {
            Client::Caller(ticket, ..) => cx.calls.fail(*ticket, error),
            Client::Peer { verdict, .. } => _ = verdict.get_or_insert(reason),
        }
    }

    #[inline]
    fn is_stopped(&self, cx: &Context) -> bool {
        self.fence.is_some()
            || match &self.client {
                Client::Caller(ticket, ..) => cx.calls.error(*ticket).is_some(),
                Client::Peer { verdict, .. } => verdict.is_some(),
            }
    }

    /// Whether every byte has arrived, given that the job has settled.
    pub(super) fn has_succeeded(&self) -> bool {
        self.posted == self.len() && self.fence.is_none()
    }

    /// Whether NIXL has let go of the memory and nothing more is to be posted.
    #[inline]
    pub(super) fn has_settled(&self, cx: &Context, remote_agent: &RemoteAgent) -> bool {
        (self.posted == self.len() || self.is_stopped(cx))
            && self.flights.iter().all(Option::is_none)
            && self.fence.is_none_or(|probe| {
                remote_agent.has_flushed(probe)
                    && (!self.uses_gpu() || self.orphaned_copies.have_ended())
            })
    }

    fn uses_gpu(&self) -> bool {
        let local = match &self.client {
            Client::Caller(_, in_flight, _) => in_flight.buffer().location(),
            Client::Peer { source, .. } => source.0.location(),
        };
        local != Location::Host || self.key.kind == MemoryKind::Vram
    }

    /// Whether the CUDA events that the caller's lease waits for have happened.
    #[inline]
    fn is_ready(&self, cx: &mut Context) -> bool {
        let Client::Caller(ticket, in_flight, _) = &self.client else {
            return true;
        };
        in_flight.buffer().is_ready().unwrap_or_else(|error| {
            cx.calls.fail(*ticket, &error);
            false
        })
    }

    /// Collects the requests that have ended, and posts one more if there is room.
    #[inline]
    pub(super) fn advance(&mut self, cx: &mut Context, remote_agent: &mut RemoteAgent) {
        if !self.is_stopped(cx)
            && let Client::Caller(ticket, in_flight, hold @ RegistrationGuard::Later) =
                &mut self.client
        {
            match RegistrationGuard::take(cx, in_flight.buffer(), self.direction, remote_agent) {
                Ok(taken) => *hold = taken,
                Err(error) => {
                    cx.calls.fail(*ticket, &error);
                    cx.dirty = true;
                }
            }
        }
        if let Some(store) = &remote_agent.storage {
            let mut load = remote_agent.load;
            self.advance_storage(cx, remote_agent, store, &mut load);
            return remote_agent.load = load;
        }
        // No more slots than requests have been used.
        for slot in 0..WINDOW.min(self.requests) {
            if let Some(flight) = self.flights[slot].take() {
                let status = cx.native.status(self.request_of(&flight));
                self.land(cx, remote_agent, slot, flight, status);
            }
        }
        if self.posted < self.len()
            && !self.is_stopped(cx)
            && remote_agent.failure_cause().is_none()
            && self.is_ready(cx)
            && (self.is_small || (cx.budget > 0 && remote_agent.load < CONNECTION_BYTES))
            && let Some(slot) = self.flights.iter().position(Option::is_none)
        {
            match self.is_direct {
                true => self.copy(cx, remote_agent),
                false => self.post(cx, remote_agent, slot),
            }
        }
        if self.has_succeeded() && self.flights.iter().all(Option::is_none) {
            // NIXL looks only at a request's last descriptor and its flush, and UCX's flush can
            // succeed on an endpoint that has failed with puts unsent.
            let doubtful = mem::take(&mut self.doubtful);
            remote_agent.confirm();
            // A mapping outlives its owner, whose death a READ would have shown.
            if self.is_direct {
                remote_agent.check_process();
            }
            if doubtful {
                remote_agent.check(cx);
            }
            if (doubtful || remote_agent.may_use_cma()) && remote_agent.failure_cause().is_some() {
                self.fence = Some(remote_agent.probes + 1);
                cx.dirty = true;
            }
        }
    }

    /// Moves the next chunk of a direct read.
    fn copy(&mut self, cx: &mut Context, remote_agent: &mut RemoteAgent) {
        let memory = self.key.id.and_then(|id| remote_agent.memories.get(&id));
        let (Client::Caller(_, in_flight, _), Some(memory)) = (&self.client, memory) else {
            unreachable!("a key is given back only once its reads have settled");
        };
        let (buffer, start) = (in_flight.buffer(), self.posted);
        let most = start..self.len().min(start + CHUNK_BYTES);
        let pieces = (buffer.segments(most.clone())).pair(self.remote.segments(most));
        let bytes: usize = pieces.take(DIRECT_PIECES).map(|(it, _)| it.len).sum();
        // SAFETY: the selection is of the key's geometry, and the job owns the buffer, which is on
        // the host and, being a read's, writable.
        match unsafe { memory.read(buffer, &self.remote, start..start + bytes) } {
            Ok(()) => self.posted += bytes,
            Err(_) => self.fail(cx, remote_agent),
        }
        cx.budget = cx.budget.saturating_sub(bytes.max(SMALL));
        cx.active = true;
    }

    #[cold]
    fn fail(&mut self, cx: &mut Context, remote_agent: &mut RemoteAgent) {
        self.fence = Some(remote_agent.probes + 1);
        remote_agent.faulty = true;
        cx.dirty = true;
    }

    #[inline]
    fn post(&mut self, cx: &mut Context, remote_agent: &mut RemoteAgent, slot: usize) {
        let made = match &self.plan {
            Some((_, plan)) if !plan.requests.is_empty() => {
                let several = plan.is_scattered || self.len() > SMALL;
                Ok((Err(self.requests), plan.requests[self.requests].1, several))
            }
            _ => self
                .next_request(cx, remote_agent)
                .map(|(request, bytes, count)| (Ok(request), bytes, count > 1)),
        };
        let (request, bytes, several) = match made {
            Ok(made) => made,
            Err(error) => {
                let error = error.with_peer(&remote_agent.connection.name);
                return self.stop(cx, &error, Verdict::Failed);
            }
        };
        let remote_put = self.direction == Direction::Write
            && (remote_agent.connection.transport() != Transport::Cma || self.uses_gpu());
        self.doubtful |= several || remote_put;
        let flight = Flight {
            request,
            weight: bytes.min(CHUNK_BYTES),
        };
        self.posted += bytes;
        self.requests += 1;
        remote_agent.load += flight.weight;
        cx.budget = cx.budget.saturating_sub(flight.weight.max(SMALL));
        cx.active = true;
        // SAFETY: the request is idle. The job holds the memory and its registration, and its connection
        // keeps the peer loaded, until `has_settled`.
        let status = unsafe { cx.native.post(self.request_of(&flight)) };
        self.land(cx, remote_agent, slot, flight, status);
    }

    #[inline(never)]
    fn next_request(
        &mut self,
        cx: &mut Context,
        remote_agent: &RemoteAgent,
    ) -> Result<(Request, usize, usize)> {
        let range = self.posted..self.len();
        let far = RemoteSide {
            remote_agent,
            key: &self.key,
            direction: self.direction,
            segments: self.remote.segments(range.clone()),
            backlog: Some(&mut self.backlog),
        };
        let slot = || self.flights.iter().position(Option::is_none);
        match &mut self.client {
            Client::Peer {
                source: (pool, selection),
                hold: RegistrationGuard::Copied { bounces, .. },
                ..
            } => {
                let segments = selection.segments(range.clone());
                let source = segments.map(|it| (pool.address(it), it.len));
                // SAFETY: the slot's last request has ended, and the pool is on the host.
                unsafe { far.request_for_copy(cx, bounces, slot(), source, range.len()) }
            }
            Client::Peer {
                source: (pool, selection),
                ..
            } => far.request_for_pool(cx, pool, selection.segments(range)),
            Client::Caller(_, in_flight, RegistrationGuard::Copied { bounces, .. }) => {
                let buffer = in_flight.buffer();
                let source =
                    (buffer.segments(range.clone())).map(|it| (buffer.address(it), it.len));
                // SAFETY: the slot's last request has ended, and the job owns the buffer.
                unsafe { far.request_for_copy(cx, bounces, slot(), source, range.len()) }
            }
            Client::Caller(_, in_flight, RegistrationGuard::Loose { first, .. }) => {
                let buffer = in_flight.buffer();
                let locate = |it: Segment| (buffer.address(it), *first + it.region as u64);
                far.request(cx, (MemoryKind::Dram, 1), buffer.segments(range), locate)
            }
            Client::Caller(_, in_flight, _) => {
                let (pool, selection) = in_flight.buffer().lease().expect("any other is loose");
                far.request_for_pool(cx, pool, selection.segments(range))
            }
        }
    }

    #[inline]
    fn land(
        &mut self,
        cx: &mut Context,
        remote_agent: &mut RemoteAgent,
        slot: usize,
        flight: Flight,
        status: Status,
    ) {
        match status {
            Status::InFlight => return self.flights[slot] = Some(flight),
            Status::Done => {}
            // NIXL abandons the descriptors before the one that failed, in flight or not.
            Status::Failed(_) => self.fail(cx, remote_agent),
        }
        remote_agent.load -= flight.weight;
        cx.active = true;
        if let Ok(request) = flight.request {
            cx.native.release(request);
        }
    }

    #[inline]
    fn request_of<'a>(&'a self, flight: &'a Flight) -> &'a Request {
        match (&flight.request, &self.plan) {
            (Ok(request), _) => request,
            (Err(index), Some((_, plan))) => &plan.requests[*index].0,
            (Err(_), None) => unreachable!("a job keeps its plan until it has settled"),
        }
    }

    /// For an agent that is about to be destroyed, which is the only way to stop a transfer.
    pub(super) fn release_requests(&mut self, cx: &Context) {
        let flights = self.flights.iter_mut().filter_map(Option::take);
        let planned = self.plan.take().into_iter().flat_map(|(_, it)| it.requests);
        (flights.filter_map(|flight| flight.request.ok()))
            .chain(planned.map(|(request, _)| request))
            .for_each(|request| cx.native.release(request));
    }
}

/// The far side of what is left of a transfer.
pub(super) struct RemoteSide<'a> {
    pub(super) remote_agent: &'a RemoteAgent,
    pub(super) key: &'a Key,
    pub(super) direction: Direction,
    pub(super) segments: Segments<'a>,
    /// `None` if the bytes must go in their order.
    pub(super) backlog: Option<&'a mut Backlog>,
}

impl<'a> RemoteSide<'a> {
    #[inline]
    pub(super) fn request_for_pool(
        self,
        cx: &mut Context,
        pool: &RawPool,
        near: Segments<'a>,
    ) -> Result<(Request, usize, usize)> {
        let locate = |it: Segment| (pool.address(it), registry::device(pool, it.region));
        let memory = (place(pool.location()).0, pool.regions().len());
        self.request(cx, memory, near, locate)
    }

    /// Makes a request that sends a copy of the start of `source`, which has `left` bytes.
    ///
    /// # Safety
    ///
    /// As for `Bounce::fill`, on the bounce buffer of `slot`.
    #[cold]
    unsafe fn request_for_copy(
        self,
        cx: &mut Context,
        bounces: &mut [Option<Bounce>; WINDOW],
        slot: Option<usize>,
        source: impl Iterator<Item = (*mut u8, usize)>,
        left: usize,
    ) -> Result<(Request, usize, usize)> {
        let len = left.min(Bounce::MAX_BYTES);
        let bounce = match &mut bounces[slot.expect("the request has a slot")] {
            Some(bounce) => bounce,
            unused => {
                let device = cx.next_id();
                unused.insert(cx.bounces.take(&cx.native, len, device)?)
            }
        };
        let (Bounce { pool, span }, backlog) = (&*bounce, None);
        let locate = |segment| (pool.address(segment), span.device);
        let far = RemoteSide { backlog, ..self };
        let made = far.request(cx, (MemoryKind::Dram, 1), Segments::flat(0..len), locate)?;
        // SAFETY: the caller's promise.
        unsafe { bounce.fill(source, made.1) };
        Ok(made)
    }

    /// Makes a request for the next chunk of local memory that has this kind and so many regions,
    /// and counts its bytes and descriptors.
    #[inline]
    fn request(
        self,
        cx: &mut Context,
        (kind, regions): (MemoryKind, usize),
        near: Segments<'a>,
        locate: impl Fn(Segment) -> (*mut u8, u64),
    ) -> Result<(Request, usize, usize)> {
        // A GPU copies after the post has returned, and is slowed by small pieces.
        let on_device = (kind, self.key.kind) == (MemoryKind::Vram, MemoryKind::Vram)
            && self.key.transport.is_one_sided();
        let store = self.remote_agent.storage.as_ref();
        let queue = store.map(|store| cx.storage_queues[store.backend]);
        // An object moves in one request.
        let room = if on_device || self.key.kind == MemoryKind::Object {
            usize::MAX
        } else {
            queue.map_or(CHUNK_BYTES, |queue| queue.bytes)
        };
        let descriptors = queue.map_or(CHUNK_DESCRIPTORS, |queue| queue.descriptors);
        let (local, remote) = cx.lists.cleared(kind, self.key.kind);
        let (mut bytes, mut count) = (0, 0);
        let describe = |(near, far): (Segment, Segment)| {
            let ((here, near_device), (there, device)) =
                (locate(near), self.key.regions[far.region]);
            let near = Desc {
                address: here.expose_provenance(),
                len: near.len,
                device: near_device,
            };
            let address = there + far.offset;
            (
                near,
                Desc {
                    address,
                    device,
                    ..near
                },
            )
        };
        let (pieces, remote_regions) = (near.pair(self.segments), self.key.regions.len());
        match self.backlog {
            Some(backlog) if regions.max(remote_regions) > FEW_REGIONS => {
                let limits = (room, descriptors);
                for (near, far) in backlog.take(pieces.map(describe), limits, remote_regions) {
                    local.push(near).and(remote.push(far))?;
                    bytes += near.len;
                    count += 1;
                }
            }
            _ => {
                for piece in pieces {
                    let (near, far) = describe(piece);
                    let len = near.len.min(room - bytes);
                    local.push(Desc { len, ..near })?;
                    remote.push(Desc { len, ..far })?;
                    bytes += len;
                    count += 1;
                    if bytes == room || count == descriptors {
                        break;
                    }
                }
            }
        }
        if self.remote_agent.pooled.is_ready()
            && bytes > SMALL
            && (kind, self.key.kind) == (MemoryKind::Dram, MemoryKind::Dram)
            && let (Some(network), Some(target)) = (&cx.network, self.remote_agent.pool_target())
        {
            count = fill_for_pool((local, remote), (network.probe_buffer, target), count)?;
        }
        let options = match store {
            Some(store) => Some(&store.options),
            None => Context::options(&cx.network),
        };
        let alias = &self.remote_agent.connection.alias;
        let request = (cx.native).request(self.direction, local, remote, alias, options)?;
        Ok((request, bytes, count))
    }
}
