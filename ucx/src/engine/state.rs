//! The state behind a worker's lock, and the operations in its table.

use std::any::{Any, TypeId};
use std::cell::{Cell, OnceCell};
use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::Instant;

use memory::cuda::Gpu;
use memory::cuda::engine::{Bound, Drain, bind};
use memory::engine::{Quarantine, RawBuffer, Settler, random_id};
use memory::{Error, ErrorKind, Result};

use super::catalog::Catalog;
use super::connection::{Connection, Listener, Pipe, Request};
use super::grants::Grants;
use super::key::Key;
use super::lock::{Lock, Locked};

use super::message_queue::MessageQueue;

use super::registrations::Registrations;
use super::settings::Settings;
use super::slab::{Id, Map, Slab};
use super::table::{Slot, Table};
use super::tag_queue::Tags;
use super::unnamed::Unnamed;
use crate::direct::{Direct, Threads};
use crate::native::{self, Completion, Mapped, Status, exit, log};
use crate::wire::Address;

/// Room for the header of any control message, with a few segments.
const MIN_HEADER: usize = 128;

/// An operation of several steps, as a state machine that the table drives under the lock.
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

    /// Its error, when one of its requests has ended with `status`.
    fn explain(&self, status: Status) -> Error {
        status.request_error()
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
    /// A completion, a message or a change in a topic that it watches.
    Wait,
    /// Nothing: it succeeds if its outstanding requests do.
    Done,
}

pub(crate) type Entry = Slot<Box<dyn Operation>>;

/// What the parts of the engine must hear of from the table, before the lock is released.
pub(crate) enum Notice {
    /// Its operations have been failed with this error.
    ConnectionEnded(Id, Error),
    /// More is known about one that has ended.
    ConnectionChanged(Id),
    /// Work has settled on one that has closed.
    ConnectionIdle(Id),
    /// A user of a key has settled, which may be the last of one that has ended.
    KeyIdle(Id),
    /// A connection's peer is owed this much credit.
    CreditDue(Id, u64),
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
    pub native: Option<Box<native::Worker>>,
    pub shared: Weak<Shared>,
    pub settings: Settings,
    pub address: Address,
    pub max_header: usize,

    pub operations: Table<Box<dyn Operation>>,
    pub spare: Map<TypeId, Vec<Box<dyn Operation>>>,
    /// Where the header of a send is until it is known to need a slot.
    pub spare_header: Vec<u8>,
    pub notices: VecDeque<Notice>,
    pub deferred: Vec<Deferred>,
    /// Native requests in flight.
    pub requests: usize,
    pub quarantine: Quarantine,

    pub connections: Slab<Connection>,
    /// The connections that may have unflushed puts.
    pub owed_flushes: VecDeque<Id>,
    /// Those that may be in a burst.
    pub bursts: Vec<Id>,
    /// The batches of messages in the table.
    pub batches: usize,
    pub by_identity: Map<usize, Id>,
    /// The number of endpoints ever made to each worker's address.
    pub dialled: Map<u64, u32>,
    pub listeners: Slab<Listener>,
    pub incoming: Slab<Request>,
    /// Where the requests came from that its listeners gave to a connection, on any worker.
    pub clients: Vec<Weak<SocketAddr>>,
    pub registrations: Registrations,
    pub keys: Slab<Key>,
    pub grants: Grants,
    pub message_queue: MessageQueue,
    pub tags: Tags,
    pub unnamed: Unnamed,
    pub streams: Map<Id, Pipe>,
    /// In how many turns with work UCX is next asked for plain peers' data.
    pub plain_due: u8,
    pub has_plain_peer: bool,
    pub threads: Threads,
    /// The GPU's context is current on the thread that holds the lock.
    pub bound: bool,
    binding: Option<Binding>,
    pub orphaned_copies: OnceCell<Drain>,

    /// Wakes the driver, while it sleeps.
    pub sleeper: Option<Waker>,
    /// Wakes the thread that stands in for the driver's task, which a burst's sender may block.
    pub stand_in: Option<Waker>,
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
    state: Lock<State>,
    /// The first GPU whose memory the worker was given.
    gpu: OnceLock<Gpu>,
    /// It has one, or the process is exiting, so taking the lock involves more.
    is_special: AtomicBool,
    pub settings: Settings,
}

/// The lock. Releasing it first runs what became ready, and then runs what was deferred.
pub(crate) struct Guard<'a>(ManuallyDrop<Locked<'a, State>>);

/// A GPU's context, made current for one hold of the lock.
struct Binding(#[allow(dead_code)] Bound);

// SAFETY: the thread that made it drops it, before it releases the lock.
unsafe impl Send for Binding {}

impl Shared {
    pub fn new(
        native: native::Worker,
        settings: Settings,
        catalog: Arc<Catalog>,
    ) -> Result<Arc<Self>> {
        let (packed, max_header) = native.query()?;
        if max_header < MIN_HEADER {
            let text = format!(
                "the transports take headers of {max_header} bytes, and {MIN_HEADER} are needed: \
                 check the SEG_SIZE settings"
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let id = random_id();
        Ok(Arc::new_cyclic(|shared| Self {
            gpu: OnceLock::new(),
            is_special: false.into(),
            settings,
            state: Lock::new(State {
                native: Some(Box::new(native)),
                shared: shared.clone(),
                settings,

                address: Address::new(id, packed),
                max_header,
                operations: Table::new(),
                spare: Map::default(),
                spare_header: Vec::new(),
                notices: VecDeque::new(),
                deferred: Vec::new(),
                requests: 0,
                quarantine: Quarantine::new(settings.quarantine_limit),
                connections: Slab::new("endpoints", 1 << 16),
                owed_flushes: VecDeque::new(),
                bursts: Vec::new(),
                batches: 0,
                by_identity: Map::default(),
                dialled: Map::default(),
                listeners: Slab::new("listeners", 1 << 10),
                incoming: Slab::new("unanswered connections", 1 << 16),
                clients: Vec::new(),
                registrations: Registrations::default(),
                keys: Slab::new("remote keys", 1 << 20),
                grants: Grants::new(catalog, id),
                message_queue: MessageQueue::default(),
                tags: Tags::default(),
                unnamed: Unnamed::default(),
                streams: Map::default(),
                plain_due: 1,
                has_plain_peer: false,
                threads: Threads::new(settings.copy_threads),
                bound: false,
                binding: None,
                orphaned_copies: OnceCell::new(),
                sleeper: None,
                stand_in: None,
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
        let mut state = self.state.lock();
        if self.is_special.load(SeqCst) {
            state = self.park_or_bind(state);
        }
        Guard(ManuallyDrop::new(state))
    }

    #[cold]
    fn park_or_bind<'a>(&self, mut state: Locked<'a, State>) -> Locked<'a, State> {
        if exit::must_park() {
            drop(state);
            exit::park();
        }
        if let Some(gpu) = self.gpu.get() {
            state.bind(gpu);
        }
        state
    }

    /// Has each later hold of the lock make `gpu` current. Says whether it is the worker's first.
    pub fn use_gpu(&self, gpu: Gpu) -> bool {
        self.is_special.store(true, SeqCst);
        self.gpu.set(gpu).is_ok()
    }

    /// Calls `both` with this worker and another locked. What either defers runs once neither is.
    pub fn lock_with<T>(&self, other: &Self, both: impl FnOnce(&mut State, &mut State) -> T) -> T {
        // Every thread takes the two locks in the same order.
        let is_first = ptr::from_ref(self) < ptr::from_ref(other);
        let (first, second) = if is_first {
            (self, other)
        } else {
            (other, self)
        };
        let (mut outer, mut inner) = (first.lock(), second.lock());
        let result = match is_first {
            true => both(&mut outer, &mut inner),
            false => both(&mut inner, &mut outer),
        };
        inner.catch_up();
        inner.binding = None;
        // SAFETY: the guard is not dropped, so the field is not used again.
        drop(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(inner).0) });
        drop(outer);
        drop(second.lock());
        result
    }

    /// Whether a thread waits for the lock. A spinning driver or future gives way to those.
    #[inline]
    pub fn is_contended(&self) -> bool {
        self.state.is_contended()
    }
}

impl State {
    /// Emits a `tracing` event once the lock is released, since a subscriber is user code.
    #[cold]
    pub fn log(&mut self, emit: impl FnOnce() + Send + 'static) {
        self.deferred.push(Deferred::log(emit));
    }

    #[cold]
    pub fn stopped() -> Error {
        Error::new(ErrorKind::Closed, "the worker has shut down")
    }

    #[cold]
    fn bind(&mut self, gpu: &Gpu) {
        self.binding = bind(gpu).ok().map(Binding);
        self.bound = self.binding.is_some();
    }

    /// The native worker, unless it has been destroyed.
    pub fn worker(&self) -> Result<&native::Worker> {
        self.native.as_deref().ok_or_else(Self::stopped)
    }

    /// Lets go of a registration. Unregistering is slow, and waits until the lock is released.
    #[inline(always)]
    pub fn release(&mut self, mapped: Option<Arc<Mapped>>) {
        if let Some(last) = mapped.and_then(Arc::into_inner) {
            self.deferred.push(Deferred::other(last));
        }
    }

    /// When the timers next have something to do.
    pub fn next_timer(&self) -> Instant {
        let tick = self.last_tick + self.settings.heartbeat.period();
        self.next_deadline
            .map_or(tick, |deadline| deadline.min(tick))
    }

    /// Makes the timers run no later than `deadline`.
    pub fn wake_at(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = deadline
            && self.next_deadline.is_none_or(|next| deadline < next)
        {
            self.wake_driver |= deadline < self.next_timer();
            self.next_deadline = Some(deadline);
        }
    }

    /// Has the driver take turns for a while, since something will need them.
    pub fn keep_driving(&mut self) {
        self.wake_driver = true;
        self.active = true;
    }
}

impl Deferred {
    #[cold]
    pub fn log(emit: impl FnOnce() + Send + 'static) -> Self {
        Self::Log(Box::new(emit))
    }

    #[cold]
    pub fn other(value: impl Send + 'static) -> Self {
        Self::Other(Box::new(value))
    }
}

impl exit::Lock for Shared {
    fn alert(&self) {
        self.is_special.store(true, SeqCst);
    }

    fn is_at_rest(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else {
            return false;
        };
        if !state.has_batches() {
            return true;
        }
        let _binding = self.gpu.get().map(|gpu| {
            state.bind(gpu);
            state.binding.take()
        });
        // What this defers is never run, since it is the user's code.
        state.end_bursts();
        if state.has_batches() {
            state.turn();
        }
        !state.has_batches()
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
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unlock(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Guard<'_> {
    /// The same as dropping it, inlined for a fast path.
    #[inline(always)]
    pub fn unlock(self) {
        // SAFETY: the guard is not dropped, so the field is not used again.
        unlock(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) });
    }
}

#[inline(always)]
fn unlock(state: Locked<'_, State>) {
    let has_more = (state.backlog() | state.deferred.len()) > 0 || state.has_events();
    let wakes = || state.sleeper.is_some() && state.wake_driver;
    if has_more || wakes() || log::is_pending() || state.binding.is_some() {
        return release(state);
    }
    drop(state);
}

#[inline(never)]
fn release(mut state: Locked<'_, State>) {
    // Taken first, so that a panic drops it on this thread too.
    let binding = state.binding.take();
    state.catch_up();
    drop(binding);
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

fn run_deferred(mut state: Locked<'_, State>) {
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
