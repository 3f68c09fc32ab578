//! What all of an engine's connections share.

use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use memory::engine::{Quarantine, RawBuffer, RawPool, Returned, Settler, lock, settlement};
use memory::{Error, ErrorKind, Result};
use proto::Expiry;

use super::bounce::Bounces;
use super::call::{Calls, PendingNotif};
use super::registry::Registry;
use super::store::Queue;
use crate::beacon::Beacon;
use crate::completions::{Outcome, Ticket, Value};
use crate::format::envelope::{AgentInfo, Metadata};
use crate::inbox::Arrival;
use crate::info::{Domains, MemoryKind};
use crate::native::{self, Desc, List, NotifMap, Options};
use crate::queues::Queues;
use crate::settings::{LIBFABRIC, Settings};

/// What [`Context::expire`] calls an operation that goes on for as long as its connection does.
pub(super) const NOTIFICATION: &str = "notification";

pub(super) struct Context {
    /// First, so that it is destroyed before the memory that it has registered.
    pub(super) native: native::Agent,
    pub(super) queues: Arc<Queues>,
    pub(super) settings: Settings,
    /// `None` if no backend reaches other agents.
    pub(super) network: Option<Network>,
    /// Whether a read that `cma` would make may go round NIXL.
    pub(super) reads_directly: bool,
    pub(super) bounces: Bounces,
    pub(super) calls: Calls,
    pub(super) registry: Registry,
    pub(super) lists: Lists,
    pub(super) notif_map: NotifMap,
    /// Scratch space for an outgoing message, and for a pull's selections.
    pub(super) frame: Vec<u8>,
    pub(super) selections: Vec<u8>,
    pub(super) deferred: Vec<Deferred>,
    pub(super) epoch: Instant,
    pub(super) now: Instant,
    /// The bytes of large transfers that may yet be posted before the lock is given up.
    pub(super) budget: usize,
    /// One for each backend, in their order.
    pub(super) storage_queues: Vec<Queue>,
    /// Work was done, so more is likely to follow.
    pub(super) active: bool,
    /// Something has changed that only the slow pass acts on.
    pub(super) dirty: bool,
    pub(super) serial: u64,
}

pub(super) struct Network {
    pub(super) metadata: Metadata,
    pub(super) options: Option<Options>,
    pub(super) probe_buffer: Desc,
    pub(super) is_ucx: bool,
    /// The host has an RDMA device, so registering memory may pin it for writing.
    pub(super) pins: bool,
    pub(super) beacon: Beacon,
    pub(super) _pool: RawPool,
}

/// What may run user code, and so waits until the engine is unlocked.
pub(crate) enum Deferred {
    Wake(Waker),
    /// An event for a `tracing` subscriber.
    Log(Box<dyn FnOnce() + Send>),
    Settle(Settler, RawBuffer),
    Outcome(#[expect(dead_code, reason = "held to be dropped")] Outcome),
    Pool(#[expect(dead_code, reason = "held to be dropped")] RawPool),
}

/// A list for each side and kind of memory, reused by every request.
pub(super) struct Lists([Vec<List>; 2]);

/// A buffer that NIXL or a peer may be using. If the engine loses track of it, it leaks.
pub(super) struct InFlightBuffer(mem::ManuallyDrop<RawBuffer>);

impl Context {
    /// A number that this engine gives out once.
    pub(super) fn next_id(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// What chooses the backend that reaches other agents.
    pub(super) fn options(network: &Option<Network>) -> Option<&Options> {
        network.as_ref()?.options.as_ref()
    }

    /// What this agent tells its peers.
    pub(super) fn info(&self) -> Option<&AgentInfo> {
        Some(&self.network.as_ref()?.metadata.0)
    }

    /// Whether UCX is what reaches other agents.
    pub(super) fn is_ucx(&self) -> bool {
        self.network.as_ref().is_some_and(|network| network.is_ucx)
    }

    pub(super) fn is_libfabric(&self) -> bool {
        self.info().is_some_and(|info| info.backend == LIBFABRIC)
    }

    pub(super) fn progress(&mut self) {
        if self.network.is_some() {
            self.native.progress(&mut self.notif_map);
        }
    }

    /// Applies an operation's deadlines, and returns the next. A dropped one is stopped once the drain
    /// timeout has passed.
    pub(super) fn expire(
        &mut self,
        ticket: Ticket,
        peer: Option<&str>,
        what: &'static str,
    ) -> Option<Instant> {
        let life = &mut self.calls.get_mut(ticket)?.life;
        if life.error().is_some() || (what == NOTIFICATION && !life.is_in_flight()) {
            return None;
        }
        let expiry = life.expire(self.now, self.settings.drain);
        let due = life.due(self.settings.drain);
        match expiry {
            None => {}
            Some(Expiry::Slow(waited)) => {
                let peer = peer.map(str::to_owned);
                self.log(move || {
                    tracing::warn!(peer, ?waited, "a dropped {what} is still draining")
                });
            }
            Some(Expiry::TimedOut | Expiry::Overdue(_)) => {
                let error = Error::new(ErrorKind::TimedOut, format!("the {what} timed out"));
                life.fail(peer.into_iter().fold(error, Error::with_peer), self.now);
            }
        }
        due
    }

    /// Gives the caller the error now, if there is one, and quarantines the buffer.
    pub(super) fn report(&mut self, ticket: Ticket, bytes: usize) {
        if let Some(call) = self.calls.get_mut(ticket)
            && call.reported.is_none()
            && let Some(error) = call.life.error().cloned()
        {
            let ((settler, pending), bytes) = (settlement(), call.bytes(bytes));
            call.reported = Some((settler, self.queues.quarantine.hold_silently(bytes)));
            self.log(move || Quarantine::log_held(bytes));
            self.resolve(ticket, Err(error), Value::Buffer(Returned::Later(pending)));
        }
    }

    /// Gives back a buffer that has settled. If a notification is to follow, that takes it over.
    #[inline]
    pub(super) fn settle(
        &mut self,
        ticket: Ticket,
        result: Result<()>,
        buffer: RawBuffer,
    ) -> Option<PendingNotif> {
        let Some(call) = self.calls.get_mut(ticket) else {
            self.resolve(ticket, result, Value::Buffer(Returned::Now(buffer)));
            return None;
        };
        // The slow pass stops and reports the other runs of a list.
        self.dirty |= result.is_err();
        let (result, buffer) = call.join(result, buffer)?;
        let (notice, bytes) = (call.notice.take(), call.bytes(buffer.len()));
        if let Some((settler, _held)) = call.reported.take() {
            self.calls.remove(ticket);
            self.log(move || Quarantine::log_settled(bytes));
            self.deferred.push(Deferred::Settle(settler, buffer));
            return None;
        }
        let value = Value::Buffer(Returned::Now(buffer));
        match notice {
            Some(bytes) if result.is_ok() => {
                return Some(PendingNotif {
                    ticket,
                    bytes,
                    value,
                });
            }
            _ => self.complete(ticket, result, value),
        }
        None
    }

    /// Ends an operation.
    #[inline]
    pub(super) fn complete(&mut self, ticket: Ticket, result: Result<()>, value: Value) {
        self.calls.remove(ticket);
        self.resolve(ticket, result, value);
    }

    /// Gives its future an outcome.
    #[inline]
    pub(super) fn resolve(&mut self, ticket: Ticket, result: Result<()>, value: Value) {
        match lock(&self.queues.completions).complete(ticket, Outcome { result, value }) {
            Ok(waker) => self.deferred.extend(waker.map(Deferred::Wake)),
            Err(unwanted) => {
                self.dirty |= unwanted.result.is_err();
                self.deferred.push(Deferred::Outcome(unwanted));
            }
        }
    }

    /// Emits an event once the engine is unlocked.
    #[cold]
    pub(super) fn log(&mut self, emit: impl FnOnce() + Send + 'static) {
        self.deferred.push(Deferred::Log(Box::new(emit)));
    }

    /// Fails an operation whose buffer never reached NIXL.
    pub(super) fn refuse(&mut self, ticket: Ticket, error: Error, buffer: RawBuffer) {
        self.settle(ticket, Err(error), buffer);
    }

    /// Whether registering memory may pin it for writing.
    pub(super) fn pins(&self) -> bool {
        self.network.as_ref().is_some_and(|network| network.pins)
    }

    /// Gives the pool one more handle.
    pub(super) fn register(&mut self, pool: &RawPool) -> Result<Domains> {
        let pins = self.pins();
        self.registry.register(&self.native, pool, pins)
    }

    pub(super) fn deliver(&mut self, notification: Arrival) -> bool {
        let mut inbox = lock(&self.queues.inbox);
        let queued = inbox.push(notification);
        let wakers = inbox.waiters.drain(..).map(|(_, waker)| waker);
        self.deferred.extend(wakers.map(Deferred::Wake));
        let dropped = inbox.dropped;
        drop(inbox);
        if !queued && dropped.is_power_of_two() {
            let text = "dropping notifications: nobody takes them from the full queue";
            self.log(move || tracing::warn!(dropped, "{text}"));
        }
        self.active = true;
        queued
    }

    #[inline]
    pub(super) fn release_pool(&mut self, pool: u64) {
        if let Some(pool) = self.registry.release(&self.native, pool) {
            self.deferred.push(Deferred::Pool(pool));
            self.dirty = true;
        }
    }

    /// Counts one holder of an export as gone.
    pub(super) fn release_export(&mut self, id: u64) {
        if let Some(export) = self.registry.exports.get_mut(&id) {
            export.life.release();
        }
        self.end_export(id);
    }

    /// Lets go of an export, if it has ended.
    pub(super) fn end_export(&mut self, id: u64) {
        if let Some(pool) = self.registry.end_export(id) {
            self.release_pool(pool);
            self.dirty = true;
        }
    }
}

impl Deferred {
    pub(crate) fn run(self) {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::Log(emit) => emit(),
            Self::Settle(settler, buffer) => settler.settle(buffer),
            Self::Outcome(_) | Self::Pool(_) => {}
        }
    }
}

impl Lists {
    pub(super) fn new(lib: native::Lib) -> Result<Self> {
        let side = || Result::from_iter(MemoryKind::ALL.map(|kind| List::new(lib, kind)));
        Ok(Self([side()?, side()?]))
    }

    /// An empty list for each side.
    #[inline]
    pub(super) fn cleared(
        &mut self,
        local: MemoryKind,
        remote: MemoryKind,
    ) -> (&mut List, &mut List) {
        let [locals, remotes] = &mut self.0;
        let (local, remote) = (&mut locals[local as usize], &mut remotes[remote as usize]);
        local.clear();
        remote.clear();
        (local, remote)
    }
}

impl InFlightBuffer {
    pub(super) fn new(buffer: RawBuffer) -> Self {
        Self(mem::ManuallyDrop::new(buffer))
    }

    pub(super) fn buffer(&self) -> &RawBuffer {
        &self.0
    }

    /// # Safety
    ///
    /// Neither NIXL nor a peer can touch the buffer any more.
    pub(super) unsafe fn settled(self) -> RawBuffer {
        mem::ManuallyDrop::into_inner(self.0)
    }
}
