//! The state behind a worker's lock, and the operations in its table.

use std::any::{Any, TypeId};
use std::cell::{Cell, OnceCell};
use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError, Weak};
use std::task::Waker;
use std::time::Instant;

use memory::cuda::Gpu;
use memory::cuda::engine::{Bound, Drain, bind};
use memory::engine::{Held, Quarantine, RawBuffer, Settler, lock, random_id};
use memory::{Error, ErrorKind, Result};

use super::message_queue::MessageQueue;
use super::queues::{Fences, Streams};
use super::records::{Connection, Export, Holder, Key, Listener, Request, Settings};
use super::slab::{Id, Map, Slab};
use super::tag_queue::Tags;
use crate::direct::{Direct, RevocationTable, Threads};
use crate::native::{self, Completion, Mapped, Status, exit, log};
use crate::wire::Address;

/// Room for the header of any control message, with a few segments.
const MIN_HEADER: usize = 128;

/// The most operations of callers. The table has as much room again for the worker's own.
pub(crate) const OPERATIONS: usize = 1 << 20;

/// One kind of request, as a state machine that the table drives under the lock.
///
/// The value is boxed, so UCX may point into it, and reused, so vectors in it keep their capacity.
/// `me` is its id in the table. It must drop nothing that can run user code: see [`Deferred`].
pub(crate) trait Operation: Any + Send {
    /// Does a bounded amount of work. It is called when the operation starts, after each
    /// completion and whenever it is scheduled, until it is `Done` or has failed. An error of kind
    /// `PeerLost` ends the connection.
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step>;

    /// Takes the result of one of its native requests, or a copy's failure, and returns the status that counts.
    fn completed(&mut self, completion: &Completion) -> Status {
        completion.status
    }

    /// It has failed or been called off, and will not be advanced again.
    fn abort(&mut self, _state: &mut State, _me: Id) {}

    /// Whether it goes on when its future is dropped, or is called off.
    fn outlives_its_future(&self) -> bool {
        true
    }

    /// Whether it has a message that must be given back if its future does not take it.
    fn holds_a_message(&self) -> bool {
        false
    }

    /// The connection from which its failure has taken a message.
    fn leaves_a_gap(&self) -> Option<Id> {
        None
    }

    /// It has failed, and its requests have ended. It may start a last copy.
    fn wind_down(&mut self, _state: &mut State, _me: Id) {}

    /// Whether its native requests name any memory.
    fn has_data(&self) -> bool {
        true
    }

    /// Whether, apart from its native requests, nothing more can happen on its behalf.
    fn is_settled(&self, _state: &State, _me: Id) -> bool {
        true
    }

    /// It has settled, and lets go of all but its output.
    fn finish(&mut self, _state: &mut State, _me: Id) {}

    /// It has left the table, and gives back any output that no future took.
    fn retire(&mut self, _state: &mut State) {}
}

/// What an operation needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Another turn, after others have had theirs.
    Again,
    /// A completion, a message or a [`Topic`].
    Wait,
    /// Nothing: it succeeds if its outstanding requests do.
    Done,
}

/// Something that operations can wait for a change in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// A connection's phase.
    Connection(Id),
    /// The operations and requests in flight on a connection.
    Work(Id),
    Key(Id),
    Export(Id),
    Listener(Id),
    Worker,
}

/// An operation and all that it owns until it has settled.
pub(crate) struct Entry {
    /// Absent while it is being called.
    pub operation: Option<Box<dyn Operation>>,
    pub buffer: Option<RawBuffer>,
    pub bytes: usize,
    /// The buffer's registration.
    pub mapped: Option<Arc<Mapped>>,
    pub connection: Option<Id>,
    /// It counts as work on its connection, which a close and a flush wait for.
    pub is_work: bool,
    pub key: Option<Id>,
    /// A put's connection, which it remembers after it has settled.
    pub puts_on: Option<Id>,
    pub topic: Option<Topic>,
    /// Native requests, or pieces with the copy threads.
    pub outstanding: usize,
    /// One of those is a copy on a GPU.
    pub on_gpu: bool,
    /// It waits behind a fence, and has not started.
    pub fenced: bool,
    pub scheduled: bool,
    pub done: bool,
    pub settled: bool,
    pub error: Option<Error>,
    pub claim: Claim,
    pub deadline: Option<Instant>,
    /// When it failed, or its future was dropped.
    pub draining_since: Option<Instant>,
    pub held: Option<Held>,
}

impl Entry {
    /// Whether it is a caller's message, sent or received, that UCX has in hand.
    pub fn may_be_a_rendezvous(&self) -> bool {
        let callers = self.key.is_none() && !matches!(self.claim, Claim::Internal);
        callers
            && self.outstanding > 0
            && self.operation.as_ref().is_some_and(|each| each.has_data())
    }
}

/// Who gets an operation's result.
pub(crate) enum Claim {
    Future(Option<Waker>),
    /// The future has had the error, and this gets the buffer.
    Failure(Settler),
    /// The future was dropped, or has had the error and expects no buffer.
    Nobody,
    /// The worker started it.
    Internal,
}

/// What is put off until the lock is released, because it can run user code or take long.
#[allow(dead_code)] // Most payloads are here only to be dropped.
pub(crate) enum Deferred {
    Wake(Waker),
    Waker(Waker),
    Settle(Settler, RawBuffer),
    Buffer(RawBuffer),
    Mapped(Arc<Mapped>),
    Direct(Arc<Direct>),
    Other(Box<dyn Send>),
    Log(Box<dyn FnOnce() + Send>),
}

pub(crate) struct State {
    /// Absent during progress, so that a message's handler cannot call C, and once destroyed.
    pub native: Option<native::Worker>,
    pub shared: Weak<Shared>,
    pub settings: Settings,
    pub address: Address,
    /// Hides the ids of exports, so that a peer that was given no descriptor cannot guess one.
    pub export_mask: u64,
    pub max_header: usize,

    pub operations: Slab<Entry>,
    pub spare: Vec<(TypeId, Vec<Box<dyn Operation>>)>,
    pub ready: VecDeque<Id>,
    pub watchers: Map<Topic, Vec<Id>>,
    pub deferred: Vec<Deferred>,
    /// Native requests in flight.
    pub requests: usize,
    pub quarantine: Quarantine,

    pub connections: Slab<Connection>,
    /// The connections that may have unflushed puts.
    pub owed_flushes: Vec<Id>,
    pub by_identity: Map<usize, Id>,
    /// The number of endpoints ever made to each worker's address.
    pub dialled: Map<u64, u32>,
    pub listeners: Slab<Listener>,
    pub incoming: Slab<Request>,
    /// By pool id, with the number of handles.
    pub registrations: Map<u64, (Arc<Mapped>, usize)>,
    pub keys: Slab<Key>,
    pub exports: Slab<Export>,
    /// Why revoking proved nothing, for the exports that have left the table but have a handle.
    pub revoke_errors: Map<Id, Error>,
    pub holders: Slab<Holder>,
    pub leaving: Vec<Id>,
    pub revocations: Option<RevocationTable>,
    pub message_queue: MessageQueue,
    pub tags: Tags,
    pub fences: Fences,
    pub streams: Streams,
    pub threads: Threads,
    /// The GPU's context is current on the thread that holds the lock.
    pub bound: bool,
    pub orphaned_copies: OnceCell<Drain>,

    /// Wakes the driver, while it sleeps.
    pub sleeper: Option<Waker>,
    /// The driver has something new to look at.
    pub wake_driver: bool,
    /// Something has happened that more is likely to follow.
    pub active: bool,
    /// How often the native worker has been progressed.
    pub turns: u64,
    /// The last of those turns in which it had work.
    pub last_work: u64,
    /// The operations that look again after each turn, for one that is quiet.
    pub awaiting_quiet: Vec<Id>,
    /// The turns that futures have taken in busy-poll mode.
    pub busy_turns: u64,
    pub last_tick: Instant,
    pub next_deadline: Option<Instant>,
    /// When a worker that is shutting down stops waiting for its peers.
    pub stop_by: Option<Instant>,
    /// The shutdown gave up on work that had not drained.
    pub cut_short: bool,
    pub destroyed: bool,
}

/// A worker, as its handles, futures and driver share it.
pub(crate) struct Shared {
    state: Mutex<State>,
    /// Threads that wait for the lock. A spinning driver gives way to them.
    pub contenders: AtomicUsize,
    /// The first GPU whose memory the worker was given.
    pub gpu: OnceLock<Gpu>,
    pub settings: Settings,
}

/// The lock. Releasing it first runs what became ready, and then runs what was deferred.
pub(crate) struct Guard<'a>(ManuallyDrop<MutexGuard<'a, State>>, Option<Bound>);

impl Shared {
    pub fn new(native: native::Worker, settings: Settings) -> Result<Arc<Self>> {
        let (packed, max_header) = native.query()?;
        if max_header < MIN_HEADER {
            let text = format!(
                "the transports take headers of {max_header} bytes, and {MIN_HEADER} are needed: \
                 check the SEG_SIZE settings"
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(Arc::new_cyclic(|shared| Self {
            contenders: AtomicUsize::new(0),
            gpu: OnceLock::new(),
            settings,
            state: Mutex::new(State {
                native: Some(native),
                shared: shared.clone(),
                settings,
                export_mask: random_id(),
                address: Address::new(random_id(), packed),
                max_header,
                operations: Slab::new("operations", 2 * OPERATIONS),
                spare: Vec::new(),
                ready: VecDeque::new(),
                watchers: Map::default(),
                deferred: Vec::new(),
                requests: 0,
                quarantine: Quarantine::new(settings.quarantine_limit),
                connections: Slab::new("endpoints", 1 << 16),
                owed_flushes: Vec::new(),
                by_identity: Map::default(),
                dialled: Map::default(),
                listeners: Slab::new("listeners", 1 << 10),
                incoming: Slab::new("unanswered connections", 1 << 16),
                registrations: Map::default(),
                keys: Slab::new("remote keys", 1 << 20),
                exports: Slab::new("exports", 1 << 20),
                revoke_errors: Map::default(),
                holders: Slab::new("holders", RevocationTable::HOLDERS),
                leaving: Vec::new(),
                revocations: None,
                message_queue: MessageQueue::default(),
                tags: Tags::default(),
                fences: Fences::default(),
                streams: Streams::default(),
                threads: Threads::new(settings.copy_threads),
                bound: false,
                orphaned_copies: OnceCell::new(),
                sleeper: None,
                wake_driver: false,
                active: false,
                turns: 0,
                last_work: 0,
                awaiting_quiet: Vec::new(),
                busy_turns: 0,
                last_tick: Instant::now(),
                next_deadline: None,
                stop_by: None,
                cut_short: false,
                destroyed: false,
            }),
        }))
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.contend(),
        };
        if exit::must_park() {
            drop(state);
            exit::park();
        }
        let bound = self.gpu.get().and_then(|gpu| bind(gpu).ok());
        state.bound = bound.is_some();
        Guard(ManuallyDrop::new(state), bound)
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, State> {
        self.contenders.fetch_add(1, Relaxed);
        let guard = lock(&self.state);
        self.contenders.fetch_sub(1, Relaxed);
        guard
    }
}

impl State {
    /// Emits a `tracing` event once the lock is released, since a subscriber is user code.
    #[cold]
    pub fn log(&mut self, emit: impl FnOnce() + Send + 'static) {
        self.deferred.push(Deferred::Log(Box::new(emit)));
    }
}

impl exit::Lock for Shared {
    fn is_free(&self) -> bool {
        !matches!(self.state.try_lock(), Err(TryLockError::WouldBlock))
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let state = unsafe { ManuallyDrop::take(&mut self.0) };
        let has_deferred = !state.deferred.is_empty() || log::is_pending();
        if state.is_behind() || state.wake_driver || has_deferred || self.1.is_some() {
            self.release(state);
        }
    }
}

impl Guard<'_> {
    fn release(&mut self, mut state: MutexGuard<'_, State>) {
        state.catch_up();
        self.1 = None;
        if log::is_pending() {
            state.log(log::flush);
        }
        if mem::take(&mut state.wake_driver)
            && let Some(driver) = state.sleeper.take()
        {
            state.deferred.push(Deferred::Wake(driver));
        }
        if !state.deferred.is_empty() {
            run_deferred(state);
        }
    }
}

fn run_deferred(mut state: MutexGuard<'_, State>) {
    // The vectors go round between the worker and its threads, so none is allocated anew.
    thread_local!(static SPARE: Cell<Vec<Deferred>> = const { Cell::new(Vec::new()) });
    let spare = SPARE.try_with(Cell::take).unwrap_or_default();
    let mut deferred = mem::replace(&mut state.deferred, spare);
    drop(state);
    for action in deferred.drain(..) {
        // A panic in user code has been reported, and must not stop the worker.
        let _ = catch_unwind(AssertUnwindSafe(|| match action {
            Deferred::Wake(waker) => waker.wake(),
            Deferred::Settle(settler, buffer) => settler.settle(buffer),
            Deferred::Log(emit) => emit(),
            other => drop(other),
        }));
    }
    let _ = SPARE.try_with(|spare| spare.set(deferred));
}
