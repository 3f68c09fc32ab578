//! The life of an operation: admitted, advanced, perhaps failed, settled and retired.
//!
//! This calls no other part of the engine. What those must hear of, it leaves as a [`Notice`].

use std::any::{Any, TypeId};
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::Instant;

use memory::engine::{Quarantine, RawBuffer, RawPool};
use memory::{Error, ErrorKind, Result};
use proto::Phase;

use super::connection::Connection;
use super::slab::Id;
use super::state::{Deferred, Entry, Notice, Operation, State, Step};
use super::table::{Claim, Role, Scope, Topic};
use crate::native::{Completion, Mapped, Status};

/// The most boxes of one kind that are kept for reuse.
const SPARES: usize = 4096;

impl State {
    /// Refuses new work once the worker is shutting down or its quarantine is full.
    #[inline(always)]
    pub fn admit(&self) -> Result<()> {
        if self.stop_by.is_some() {
            return Err(Self::stopped());
        }
        self.quarantine.admit()
    }

    /// Refuses new work on a connection that has failed or is closing, with its first error.
    #[inline(always)]
    pub fn admit_on(&self, connection: Id) -> Result<&Connection> {
        let connection = (self.connections.get(connection)).ok_or_else(Connection::gone)?;
        match connection.life.error() {
            Some(error) => Err(error.clone()),
            None => self.admit().map(|()| connection),
        }
    }

    pub fn connection_error(&self, id: Id) -> Option<Error> {
        (self.connections.get(id))
            .map_or_else(|| Some(Connection::gone()), |it| it.life.error().cloned())
    }

    /// Whether a connection's operations have been failed.
    pub fn has_ended(&self, id: Id) -> bool {
        (self.connections.get(id)).is_none_or(|each| each.life.has_ended())
    }

    #[inline(always)]
    pub fn registration(&self, pool: &RawPool) -> Option<Arc<Mapped>> {
        self.registrations.find(self.native.as_deref(), pool)
    }

    /// Gives each flat operation its buffer's registration, for which it has relied on the worker.
    pub fn hold_registrations(&mut self) {
        if self.requests == 0 {
            return;
        }
        for id in (self.operations).select(|it| it.is_flat && it.mapped.is_none()) {
            let entry = &mut self.operations[id];
            let pool = entry.buffer.as_ref().and_then(RawBuffer::pool);
            entry.mapped = pool.and_then(|pool| self.registrations.get(pool.id()).cloned());
        }
    }

    /// Puts an operation of several steps in the table without advancing it. `prepare` sets every
    /// field of a used or default value. The buffer is taken only on success.
    #[inline]
    pub fn insert<O: Operation + Default>(
        &mut self,
        scope: Scope,
        claim: Claim,
        buffer: &mut Option<RawBuffer>,
        prepare: impl FnOnce(&mut O),
    ) -> Result<Id> {
        let id = self.operations.reserve(&claim)?;
        let spare = self.spares(TypeId::of::<O>()).pop();
        let mut machine = spare.unwrap_or_else(|| Box::new(O::default()));
        prepare(downcast(&mut *machine).expect("spares are sorted by type"));
        let lease = buffer.as_ref().and_then(RawBuffer::lease);
        let mapped = lease.and_then(|(pool, _)| self.registration(pool));
        let (entry, bytes) = (
            self.operations.insert(scope, claim),
            buffer.as_ref().map_or(0, RawBuffer::len),
        );
        entry.load(buffer.take(), bytes, mapped);
        entry.start(machine);
        if let Some(connection) = scope.connection.filter(|_| scope.role != Role::Waiter) {
            let connection = &mut self.connections[connection];
            connection.work += 1;
            if let Some(key) = scope.key {
                self.keys[key].life.acquire();
                if !connection.fences.enter(id) {
                    self.operations[id].fence();
                }
            }
        }
        Ok(id)
    }

    /// Makes an operation work on `connection` from now on.
    pub fn tie(&mut self, id: Id, connection: Id) {
        self.operations[id].scope = Scope::work(connection);
        self.connections[connection].work += 1;
    }

    #[inline]
    fn spares(&mut self, kind: TypeId) -> &mut Vec<Box<dyn Operation>> {
        self.spare.entry(kind).or_default()
    }

    /// Calls an unsettled operation, if `id` names one of type `O` that is not being called.
    #[inline]
    pub fn with<O: Operation, T>(
        &mut self,
        id: Id,
        call: impl FnOnce(&mut O, &mut State) -> T,
    ) -> Option<T> {
        self.operations.get(id).filter(|it| !it.life.is_settled())?;
        self.call(id, |machine, state| Some(call(downcast(machine)?, state)))?
    }

    #[inline]
    fn call<T>(
        &mut self,
        id: Id,
        call: impl FnOnce(&mut dyn Operation, &mut State) -> T,
    ) -> Option<T> {
        let mut machine = self.operations.get_mut(id)?.machine.take()?;
        let result = call(&mut *machine, self);
        self.operations[id].machine = Some(machine);
        Some(result)
    }

    /// Advances an operation once, and settles it if it can be.
    pub fn step(&mut self, id: Id) {
        if self.operations.get(id).is_some_and(Entry::can_advance) {
            match self.buffer_is_ready(id) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return self.fail(id, error),
            }
            match self.call(id, |machine, state| machine.advance(state, id)) {
                None | Some(Ok(Step::Again)) => self.operations.schedule(id),
                // It may have been failed while it was being called.
                Some(Ok(Step::Wait)) => {}
                Some(Ok(Step::Done)) => self.operations[id].stop(),
                Some(Err(error)) => self.report(id, error),
            }
        }
        self.try_settle(id);
    }

    /// Takes the end of an operation's own native request.
    #[inline(always)]
    pub fn complete(&mut self, id: Id, completion: &Completion) {
        let entry = &mut self.operations[id];
        entry.outstanding -= 1;
        match completion.status == Status::OK && entry.outstanding == 0 && entry.is_flat {
            true => self.settle(id, true),
            false => self.complete_step(id, completion),
        }
    }

    /// Ends a flat operation that is in flight and gives its buffer to `take`, if the only news is
    /// the success of its last request and nothing but its future, which has no waker, waits for that.
    #[inline(always)]
    pub fn complete_for_future<B>(
        &mut self,
        id: Id,
        take: impl FnOnce(RawBuffer) -> B,
    ) -> Option<B> {
        let native = self.native.as_deref()?;
        let (entry, success) = self.operations.free_flat(
            id,
            #[inline(always)]
            |entry| {
                let connection = self.connections.get_mut(entry.scope.connection?)?;
                let key = self.keys.get_mut(entry.scope.key?)?;
                if connection.work_watched
                    || connection.fences.holds_back()
                    || entry.outstanding != 1
                    || key.life.error().is_some()
                {
                    return None;
                }
                let success = native.take_success(id.0)?;
                connection.work -= 1;
                connection.end_request(Status::OK, true);
                connection.fences.leave();
                key.life.release();
                self.requests -= 1;
                Some(success)
            },
        )?;
        // A panic must not drop it under the lock.
        let buffer = ManuallyDrop::new(take(entry.buffer.take().expect("a transfer has a buffer")));
        success.free();
        if entry.mapped.is_some() {
            let mapped = entry.mapped.take();
            self.release(mapped);
        }
        Some(ManuallyDrop::into_inner(buffer))
    }

    #[inline(never)]
    fn complete_step(&mut self, id: Id, completion: &Completion) {
        let entry = &mut self.operations[id];
        let is_callers = !entry.is_internal();
        self.active |= is_callers || entry.mapped.is_some();
        let status =
            (entry.machine.as_mut()).map_or(completion.status, |it| it.completed(completion));
        if let Some(connection) = entry.scope.connection {
            self.connections[connection].end_request(status, is_callers);
            self.notify_work(connection);
        }
        if status != Status::OK && self.operations[id].life.error().is_none() {
            let machine = self.operations[id].machine.as_ref();
            let error = machine.map_or_else(|| status.request_error(), |it| it.explain(status));
            return self.report(id, error);
        }
        self.operations.schedule(id);
        self.try_settle(id);
    }

    /// A connection's work or requests have become fewer.
    pub fn notify_work(&mut self, id: Id) {
        if mem::take(&mut self.connections[id].work_watched) {
            self.operations.notify(Topic::Work(id));
        }
    }

    /// Has an operation advanced when a connection's work or requests next become fewer.
    pub fn watch_work(&mut self, id: Id, connection: Id) {
        self.operations.watch(id, Topic::Work(connection));
        self.connections[connection].work_watched = true;
    }

    /// Advances the watchers of a topic now, since its subject is about to go.
    pub fn end_topic(&mut self, topic: Topic) {
        for watcher in self.operations.forget(topic) {
            self.step(watcher);
        }
    }

    /// Fails an operation, and with it the connection if the error says that the peer is lost.
    #[cold]
    pub fn report(&mut self, id: Id, mut error: Error) {
        if let Some(connection) = self.operations[id].scope.connection
            && error.kind() == ErrorKind::PeerLost
        {
            error = self.fail_connection(connection, error);
        }
        self.fail(id, error);
    }

    /// Gives an operation its one error. It stays in the table until it has settled.
    #[cold]
    pub fn fail(&mut self, id: Id, mut error: Error) {
        let Some(entry) = self.operations.get_mut(id) else {
            return;
        };
        let connection = entry.scope.connection.filter(|_| error.peer().is_none());
        if let Some(connection) = connection.and_then(|id| self.connections.get(id)) {
            error = error.with_peer(&connection.label);
        }
        if entry.life.fail(error, Instant::now()) {
            entry.stop();
            if let Claim::Future(waker) = &mut entry.claim {
                self.deferred.extend(waker.take().map(Deferred::Wake));
            }
            self.set_timer(id);
            self.call(id, |machine, state| machine.abort(state, id));
        }
        self.try_settle(id);
    }

    /// Has the timers run when an operation is next due.
    pub fn set_timer(&mut self, id: Id) {
        self.wake_at(self.operations[id].life.due(self.settings.drain_timeout));
    }

    /// Ends a connection and fails all that is on it. Returns the error that its operations get.
    /// This makes no native call.
    #[cold]
    pub fn fail_connection(&mut self, id: Id, error: Error) -> Error {
        let connection = &mut self.connections[id];
        let refused = !connection.life.has_opened() && !connection.by_address;
        let error = match error.status() {
            Some(status) if refused && error.kind() == ErrorKind::PeerLost => {
                let text = "nobody is listening there, or the connection was not accepted";
                Error::new(ErrorKind::Refused, text).with_status(status)
            }
            _ => error,
        };
        let error = error.with_peer(&connection.label);
        if !connection.life.fail(error.clone()) {
            self.notices.push_back(Notice::ConnectionChanged(id));
            return connection.life.error().cloned().unwrap_or(error);
        }
        connection.credit.clear();
        connection.ending.drained = !(self.keys.iter())
            .any(|(_, key)| key.connection == id && key.life.is_in_use() && !key.native.is_empty());
        let ours = self.operations.select(|it| it.scope.connection == Some(id));
        let is_unheard = |entry: &Entry| {
            entry.is_work() && entry.life.error().is_none() && matches!(entry.claim, Claim::Nobody)
        };
        if ours.iter().any(|&each| is_unheard(&self.operations[each])) {
            connection.life.lose(error.clone());
        }
        (self.notices).push_back(Notice::ConnectionEnded(id, error.clone()));
        for operation in ours {
            self.fail(operation, error.clone());
        }
        error
    }

    /// The error of a request that has no operation, which ends the connection if the peer is lost.
    #[cold]
    pub fn request_error(&mut self, connection: Id, status: Status) -> Error {
        match status.request_error() {
            error if error.kind() == ErrorKind::PeerLost => self.fail_connection(connection, error),
            error => error.with_peer(&self.connections[connection].label),
        }
    }

    /// Ends the connection of a failed operation that the peer depends on.
    pub fn fail_its_connection(&mut self, id: Id) {
        let Entry { scope, life, .. } = &self.operations[id];
        if let Some((connection, error)) = scope.connection.zip(life.error().cloned()) {
            self.fail_connection(connection, error);
        }
    }

    /// A message or put has failed with nobody to hear of it, so no later one may be delivered.
    #[cold]
    pub fn lose_message(&mut self, id: Id, error: &Error) {
        if let Some(connection) = self.connections.get_mut(id)
            && error.kind() != ErrorKind::Cancelled
        {
            let text =
                format!("the connection has ended, since a message or put on it was lost: {error}");
            let error = Error::new(ErrorKind::PeerLost, text);
            connection.life.lose(error.clone());
            self.fail_connection(id, error);
        }
    }

    /// Releases what an operation holds, if nothing can touch it any more.
    pub fn try_settle(&mut self, id: Id) {
        if let Some(entry) = self.operations.get(id).filter(|entry| entry.is_idle())
            && (entry.machine.is_none() || self.finish_machine(id))
        {
            self.settle(id, false);
        }
    }

    /// Says whether the state machine of an idle operation is done with all that it holds.
    fn finish_machine(&mut self, id: Id) -> bool {
        let finish = |machine: &mut dyn Operation, state: &mut State| {
            if state.operations[id].life.error().is_some() {
                machine.wind_down(state, id);
            }
            let is_settled = state.operations[id].outstanding == 0 && machine.is_settled(state, id);
            if is_settled {
                machine.finish(state, id);
                state.operations.unwatch(id);
            }
            is_settled
        };
        self.call(id, finish) == Some(true)
    }

    /// `completed` says that its last request has just succeeded.
    #[inline(always)]
    fn settle(&mut self, id: Id, completed: bool) {
        let entry = &mut self.operations[id];
        entry.life.settle();
        let mut has_news = entry.held.is_some();
        if let Some(owner) = entry.scope.connection.filter(|_| entry.is_work()) {
            let connection = &mut self.connections[owner];
            connection.work -= 1;
            if completed {
                connection.end_request(Status::OK, true);
            }
            has_news = has_news || connection.work_watched || connection.life.has_ended();
            if let Some(key) = entry.scope.key {
                let key = &mut self.keys[key].life;
                key.release();
                if !entry.was_withheld() {
                    connection.fences.leave();
                }
                has_news = has_news || key.can_be_returned() || connection.fences.holds_back();
            }
        }
        let (mapped, is_awaited) = (entry.mapped.take(), matches!(entry.claim, Claim::Future(_)));
        if let Claim::Future(waker @ Some(_)) = &mut entry.claim {
            self.deferred.extend(waker.take().map(Deferred::Wake));
        }
        self.active |= is_awaited;
        self.release(mapped);
        if has_news {
            self.announce_settled(id);
        }
        if !is_awaited {
            self.retire(id);
        }
    }

    /// Tells whatever waits for an operation that has just settled.
    #[inline(never)]
    fn announce_settled(&mut self, id: Id) {
        let entry = &mut self.operations[id];
        let (scope, bytes, is_work) = (entry.scope, entry.bytes, entry.is_work());
        if entry.held.take().is_some() {
            self.log(move || Quarantine::log_settled(bytes));
        }
        let Some(owner) = scope.connection.filter(|_| is_work) else {
            return;
        };
        self.notify_work(owner);
        if let Some(key) = scope.key {
            self.notices.push_back(Notice::KeyIdle(key));
            self.pass_fence(owner, id);
        }
        if self.connections[owner].life.phase() == Phase::Closed {
            self.notices.push_back(Notice::ConnectionIdle(owner));
        }
    }

    /// Starts or cancels what was held back, now that the operation `id` has settled.
    fn pass_fence(&mut self, connection: Id, id: Id) {
        let (entry, fences) = (
            &self.operations[id],
            &mut self.connections[connection].fences,
        );
        let cancelled = match entry.life.error() {
            Some(_) => fences.cancel_after(Some(id).filter(|_| entry.was_withheld())),
            None => Vec::new(),
        };
        fences.release(|next| self.operations.unfence(next));
        for id in cancelled {
            let text = "the operation was not started: one before its fence had failed";
            let error = (self.connection_error(connection))
                .filter(|error| error.kind() != ErrorKind::Closed)
                .unwrap_or_else(|| Error::new(ErrorKind::Cancelled, text));
            self.fail(id, error);
        }
    }

    /// Takes a settled operation out of the table, with whatever no future has taken.
    pub fn retire(&mut self, id: Id) {
        let entry = &mut self.operations[id];
        let is_unheard = matches!(entry.claim, Claim::Nobody);
        let unheard = entry.life.error().filter(|_| is_unheard).cloned();
        let mut gap = entry.scope.puts_on();
        entry.life = proto::Operation::default();
        entry.life.settle();
        match (
            mem::replace(&mut entry.claim, Claim::Nobody),
            entry.buffer.take(),
        ) {
            (Claim::Failure(settler), Some(buffer)) => {
                self.deferred.push(Deferred::Settle(settler, buffer));
            }
            (Claim::Failure(settler), None) => self.deferred.push(Deferred::other(settler)),
            (_, buffer) => self.deferred.extend(buffer.map(Deferred::Buffer)),
        }
        let machine = entry.machine.take();
        self.operations.free(id);
        if let Some(mut machine) = machine {
            machine.retire(self);
            gap = gap.or(machine.leaves_a_gap());
            let spares = self.spares((&*machine as &dyn Any).type_id());
            if spares.len() < SPARES {
                spares.push(machine);
            }
        }
        if let Some((connection, error)) = gap.zip(unheard) {
            self.lose_message(connection, &error);
        }
    }
}

#[inline]
pub(super) fn downcast<O: Operation>(machine: &mut dyn Operation) -> Option<&mut O> {
    (machine as &mut dyn Any).downcast_mut()
}
