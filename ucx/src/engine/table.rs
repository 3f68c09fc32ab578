//! The table of pending operations, and the order in which they are advanced.

use std::collections::VecDeque;
use std::mem;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use memory::engine::{Held, RawBuffer, Settler};
use memory::{Error, Result};

use super::slab::{Id, Map, grow, too_many};
use crate::native::Mapped;

/// The most operations of callers. The table has as much room again for the worker's own.
const OPERATIONS: usize = 1 << 20;

/// `M` is the state machine of an operation that takes several steps.
pub(crate) struct Table<M> {
    /// A vacant one counts as settled, and holds nothing.
    slots: Vec<Slot<M>>,
    free: Vec<u32>,
    ready: VecDeque<Id>,
    watchers: Map<Topic, Vec<Id>>,
}

/// An operation and all that it owns until it has settled.
pub(crate) struct Slot<M> {
    pub life: proto::Operation<Error>,
    pub claim: Claim,
    pub buffer: Option<RawBuffer>,
    pub bytes: usize,
    /// The buffer's registration, unless the operation is flat and its worker has that.
    pub mapped: Option<Arc<Mapped>>,
    pub scope: Scope,
    /// Native requests, a flush that it shares, or pieces with the copy threads.
    pub outstanding: usize,
    /// One of those is a copy on a GPU.
    pub on_gpu: bool,
    pub held: Option<Held>,
    /// Absent while it runs, and from one that is flat.
    pub machine: Option<M>,
    /// All its requests were made before it entered the table.
    pub is_flat: bool,
    id: Id,

    turn: Turn,
    topic: Option<Topic>,
}

/// The connection and key that an operation depends on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope {
    /// It fails when this connection ends.
    pub connection: Option<Id>,
    /// This key's native parts live until it has settled.
    pub key: Option<Id>,
    pub role: Role,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// Closing the connection fails it.
    #[default]
    Waiter,
    /// Closing or flushing the connection waits for it.
    Work,
    /// Work that writes to the peer, so a failure that nobody sees ends the connection.
    Put,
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

/// When an operation is next advanced.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    /// Not before its fence lets it start.
    Fenced,
    Waiting,
    Scheduled,
    /// Never: all is posted, or it has failed.
    Over,
    /// Never: it has failed behind its fence.
    Withheld,
}

impl Scope {
    #[inline]
    pub fn work(connection: Id) -> Self {
        Self {
            connection: Some(connection),
            key: None,
            role: Role::Work,
        }
    }

    /// The connection, if it is a put's.
    pub fn puts_on(&self) -> Option<Id> {
        self.connection.filter(|_| self.role == Role::Put)
    }
}

impl<M> Table<M> {
    pub fn new() -> Self {
        Self {
            slots: Vec::new(),
            free: Vec::new(),
            ready: VecDeque::new(),
            watchers: Map::default(),
        }
    }

    /// The id of the next operation. A caller's is refused before the table is too full for
    /// heartbeats and answers.
    #[inline(always)]
    pub fn reserve(&mut self, claim: &Claim) -> Result<Id> {
        if self.slots.len() - self.free.len() >= OPERATIONS && !matches!(claim, Claim::Internal) {
            return Err(too_many(OPERATIONS, "operations"));
        }
        let index = match self.free.last() {
            Some(&index) => index as usize,
            None => self.grow()?,
        };
        Ok(self.slots[index].id)
    }

    /// The slot of a caller's next operation, if there is room for one. It stays vacant.
    #[inline(always)]
    pub fn next_slot(&mut self) -> Option<&mut Slot<M>> {
        match self.free.last() {
            Some(&index) if self.slots.len() < OPERATIONS => self.slots.get_mut(index as usize),
            _ => self.next_slot_slowly(),
        }
    }

    #[cold]
    fn next_slot_slowly(&mut self) -> Option<&mut Slot<M>> {
        let id = self.reserve(&Claim::Nobody).ok()?;
        self.get_mut(id)
    }

    /// Counts that slot as used, once its operation has [begun](Slot::begin).
    #[inline(always)]
    pub fn take_next_slot(&mut self) {
        self.free.pop();
    }

    #[cold]
    fn grow(&mut self) -> Result<usize> {
        let (index, limit) = (self.slots.len(), 2 * OPERATIONS);
        let vacant = Slot::vacant(Id::first(index));
        grow(&mut self.slots, &mut self.free, "operations", limit, vacant).map(|()| index)
    }

    /// Sets an id aside for a receive that may never need its slot.
    #[inline]
    pub fn hold(&mut self) -> Result<Id> {
        self.reserve(&Claim::Nobody)
            .inspect(|_| _ = self.free.pop())
    }

    /// Makes a held id the next one.
    #[inline]
    pub fn unhold(&mut self, id: Id) {
        self.free.push(id.index() as u32);
    }

    /// Fills the slot that was reserved, for an operation that only waits for its requests.
    #[inline(always)]
    pub fn insert(&mut self, scope: Scope, claim: Claim) -> &mut Slot<M> {
        let slot = &mut self.slots[self.free.pop().expect("room was reserved") as usize];
        slot.scope = scope;
        slot.begin(claim);
        slot
    }

    /// Frees a settled slot, from which its buffer, machine, error and claim have been taken.
    #[inline(always)]
    pub fn free(&mut self, id: Id) {
        let slot = &mut self[id];
        slot.id = id.successor();
        slot.turn = Turn::Over;
        slot.is_flat = true;
        self.free.push(id.index() as u32);
    }

    /// Whether a future's own operation is flat and in flight. Its slot stays its own until it resolves.
    #[inline(always)]
    pub fn is_flat_in_flight(&self, id: Id) -> bool {
        (self.slots.get(id.index())).is_some_and(|it| it.is_flat && it.life.is_in_flight())
    }

    /// Frees the slot of a future's flat operation that is in flight and has no waker, if it has `succeeded`.
    /// The caller must take its buffer and registration.
    #[inline(always)]
    pub fn free_flat<T>(
        &mut self,
        id: Id,
        succeeded: impl FnOnce(&Slot<M>) -> Option<T>,
    ) -> Option<(&mut Slot<M>, T)> {
        let slot = (self.slots.get_mut(id.index())).filter(|it| it.life.is_in_flight())?;
        let success = succeeded(slot)?;
        slot.life.settle();
        slot.outstanding = 0;
        slot.id = id.successor();
        self.free.push(id.index() as u32);
        Some((slot, success))
    }

    #[inline(always)]
    pub fn get(&self, id: Id) -> Option<&Slot<M>> {
        self.slots.get(id.index()).filter(|slot| slot.id == id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut Slot<M>> {
        self.slots.get_mut(id.index()).filter(|slot| slot.id == id)
    }

    /// The operations that have not settled.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &Slot<M>)> {
        let unsettled = self.slots.iter().filter(|slot| !slot.life.is_settled());
        unsettled.map(|slot| (slot.id, slot))
    }

    /// Those on a connection.
    pub fn on(&self, connection: Id) -> impl Iterator<Item = (Id, &Slot<M>)> {
        (self.iter()).filter(move |(_, slot)| slot.scope.connection == Some(connection))
    }

    /// The ids of those that are `wanted`, for a loop that changes the table.
    pub fn select(&self, mut wanted: impl FnMut(&Slot<M>) -> bool) -> Vec<Id> {
        self.iter()
            .filter_map(|(id, slot)| wanted(slot).then_some(id))
            .collect()
    }

    /// Has an operation advanced before the lock is released, or soon after.
    #[inline]
    pub fn schedule(&mut self, id: Id) {
        if self.get_mut(id).is_some_and(Slot::schedule) {
            self.ready.push_back(id);
        }
    }

    /// Lets an operation start that was behind a fence.
    pub fn unfence(&mut self, id: Id) {
        if self[id].turn == Turn::Fenced {
            self[id].turn = Turn::Waiting;
            self.schedule(id);
        }
    }

    /// The operations that are scheduled, in their order.
    #[inline]
    pub fn ready(&self) -> &VecDeque<Id> {
        &self.ready
    }

    /// Takes the first of them.
    pub fn pop_ready(&mut self) -> Option<Id> {
        let id = self.ready.pop_front()?;
        if let Some(slot) = self.get_mut(id).filter(|slot| slot.is_scheduled()) {
            slot.turn = Turn::Waiting;
        }
        Some(id)
    }

    /// Has an operation scheduled at each change in `topic`, in place of any other.
    pub fn watch(&mut self, id: Id, topic: Topic) {
        if self[id].topic != Some(topic) {
            self.unwatch(id);
            self[id].topic = Some(topic);
            self.watchers.entry(topic).or_default().push(id);
        }
    }

    pub fn unwatch(&mut self, id: Id) {
        if let Some(topic) = self[id].topic.take()
            && let Some(watchers) = self.watchers.get_mut(&topic)
        {
            watchers.retain(|&other| other != id);
            // A flush must not allocate, so that list stays until it is forgotten.
            if watchers.is_empty() && !matches!(topic, Topic::Work(_)) {
                self.watchers.remove(&topic);
            }
        }
    }

    pub fn notify(&mut self, topic: Topic) {
        for &id in self.watchers.get(&topic).into_iter().flatten() {
            if self.slots[id.index()].schedule() {
                self.ready.push_back(id);
            }
        }
    }

    /// Returns the watchers of a topic whose subject is about to go.
    pub fn forget(&mut self, topic: Topic) -> Vec<Id> {
        self.watchers.remove(&topic).unwrap_or_default()
    }
}

impl<M> Slot<M> {
    fn vacant(id: Id) -> Self {
        let mut life = proto::Operation::default();
        life.settle();
        Self {
            life,
            claim: Claim::Nobody,
            buffer: None,
            bytes: 0,
            mapped: None,
            scope: Scope::default(),
            outstanding: 0,
            on_gpu: false,
            held: None,
            id,
            machine: None,
            is_flat: true,
            turn: Turn::Over,
            topic: None,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> Id {
        self.id
    }

    /// Gives a vacant slot an operation.
    #[inline(always)]
    pub fn begin(&mut self, claim: Claim) {
        // Neither holds anything in a vacant slot.
        mem::forget(mem::take(&mut self.life));
        mem::forget(mem::replace(&mut self.claim, claim));
    }

    /// Forgets the buffer of an operation that has not begun, and returns its registration.
    #[inline(always)]
    pub fn unload(&mut self) -> Option<Arc<Mapped>> {
        mem::forget(self.buffer.take());
        self.mapped.take()
    }

    /// Gives a new operation its buffer and that one's registration.
    #[inline(always)]
    pub fn load(&mut self, buffer: Option<RawBuffer>, bytes: usize, mapped: Option<Arc<Mapped>>) {
        self.bytes = bytes;
        // A vacant slot has neither, and dropping them would cost more than the rest.
        mem::forget(mem::replace(&mut self.buffer, buffer));
        mem::forget(mem::replace(&mut self.mapped, mapped));
    }

    /// Gives a new operation steps to take.
    pub fn start(&mut self, machine: M) {
        self.turn = Turn::Waiting;
        self.is_flat = false;
        self.machine = Some(machine);
    }

    pub fn fence(&mut self) {
        self.turn = Turn::Fenced;
    }

    /// It is not advanced again.
    #[inline]
    pub fn stop(&mut self) {
        self.turn = match self.turn {
            Turn::Fenced => Turn::Withheld,
            _ => Turn::Over,
        };
    }

    #[inline]
    pub fn was_withheld(&self) -> bool {
        self.turn == Turn::Withheld
    }

    #[inline]
    pub fn can_advance(&self) -> bool {
        matches!(self.turn, Turn::Waiting | Turn::Scheduled)
    }

    #[inline]
    pub fn is_scheduled(&self) -> bool {
        self.turn == Turn::Scheduled
    }

    pub fn is_watching(&self) -> bool {
        self.topic.is_some()
    }

    /// Whether it is unsettled, and will neither post more nor hear of what it has posted.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.outstanding == 0
            && matches!(self.turn, Turn::Over | Turn::Withheld)
            && (self.is_flat || self.machine.is_some())
            && !self.life.is_settled()
    }

    #[inline]
    pub fn is_work(&self) -> bool {
        self.scope.role != Role::Waiter
    }

    #[inline]
    pub fn is_internal(&self) -> bool {
        matches!(self.claim, Claim::Internal)
    }

    /// The buffer of an operation that has one.
    #[inline]
    pub fn buffer(&self) -> &RawBuffer {
        self.buffer.as_ref().expect("the operation has a buffer")
    }

    #[inline]
    fn schedule(&mut self) -> bool {
        let was_waiting = self.turn == Turn::Waiting;
        if was_waiting {
            self.turn = Turn::Scheduled;
        }
        was_waiting
    }
}

impl<M> Index<Id> for Table<M> {
    type Output = Slot<M>;

    #[inline(always)]
    fn index(&self, id: Id) -> &Slot<M> {
        self.get(id).expect("the id is live")
    }
}

impl<M> IndexMut<Id> for Table<M> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut Slot<M> {
        self.get_mut(id).expect("the id is live")
    }
}
