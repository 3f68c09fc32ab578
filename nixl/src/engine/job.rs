//! One READ or WRITE, posted as a window of native requests, or a direct read, copied chunk by chunk.
//!
//! `cma` copies inside the post call, so a request's size bounds how long the engine is locked. It
//! also bounds how much can still land after a transfer has been stopped.

mod backlog;
mod guard;
mod plan;
mod request;
mod storage;

use std::mem;
use std::sync::Arc;

use memory::engine::{RawPool, Selection};
use memory::{Error, Location};

pub(super) use self::backlog::Backlog;
pub(super) use self::guard::RegistrationGuard;
pub(super) use self::plan::Plan;
pub(super) use self::request::RemoteSide;
use self::storage::Evidence;
use super::context::{Context, InFlightBuffer};
use super::device::OrphanedCopies;
use super::remote_agent::RemoteAgent;
use crate::completions::Ticket;
use crate::format::control::Verdict;
use crate::info::{MemoryKind, Transport};
use crate::native::{Direction, Request, Status};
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

struct Flight {
    /// The request, or its index in the plan.
    request: Result<Request, usize>,
    /// What it counts for against `CONNECTION_BYTES`.
    weight: usize,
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
        // A job with more to post may be stopped before it does, and then settles as it is.
        let needs_confirming = self.fence.is_none() && (self.doubtful || self.posted == self.len());
        if needs_confirming && self.flights.iter().all(Option::is_none) {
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
