//! The life of an operation: admitted, advanced, perhaps failed, settled and retired.

use std::any::{Any, TypeId};
use std::mem;
use std::time::Instant;

use memory::engine::{Quarantine, RawBuffer};
use memory::{Error, ErrorKind, Result};

use super::records::{Connection, Phase};
use super::slab::Id;
use super::state::{Claim, Deferred, Entry, OPERATIONS, Operation, State, Step, Topic};
use crate::native::{Completion, Status};

/// The most boxes of one kind that are kept for reuse.
const SPARES: usize = 4096;

/// The connection and key that an operation depends on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope {
    /// It fails when this connection ends.
    pub connection: Option<Id>,
    /// Closing the connection waits for it, instead of failing it.
    pub is_work: bool,
    /// This key's native parts live until it has settled.
    pub key: Option<Id>,
    /// It writes to the peer, so a failure that nobody sees ends the connection.
    pub is_put: bool,
}

impl Scope {
    pub fn work(connection: Id) -> Self {
        Self {
            connection: Some(connection),
            is_work: true,
            ..Self::default()
        }
    }
}

impl State {
    /// Refuses new work once the worker is shutting down or its quarantine is full.
    #[inline]
    pub fn admit(&self) -> Result<()> {
        if self.stop_by.is_some() {
            return Err(Self::stopped());
        }
        self.quarantine.admit()
    }

    /// Refuses new work on a connection that has failed or is closing, with its first error.
    #[inline(always)]
    pub fn admit_on(&self, connection: Id) -> Result<&Connection> {
        let connection = self
            .connections
            .get(connection)
            .ok_or_else(Connection::gone)?;
        match &connection.error {
            Some(error) => Err(error.clone()),
            None => self.admit().map(|()| connection),
        }
    }

    /// Refuses a caller's operation before the table is too full for heartbeats and answers.
    #[inline]
    pub fn admit_operation(&self) -> Result<()> {
        if self.operations.len() < OPERATIONS {
            return Ok(());
        }
        let text = format!("a worker can have no more than {OPERATIONS} operations");
        Err(Error::new(ErrorKind::LimitReached, text))
    }

    #[cold]
    pub fn stopped() -> Error {
        Error::new(ErrorKind::Closed, "the worker has shut down")
    }

    /// Puts an operation in the table without advancing it. `prepare` sets every field of a used or
    /// default value. The buffer is taken only on success.
    #[inline]
    pub fn insert<O: Operation + Default>(
        &mut self,
        scope: Scope,
        claim: Claim,
        buffer: &mut Option<RawBuffer>,
        prepare: impl FnOnce(&mut O),
    ) -> Result<Id> {
        self.operations.reserve()?;
        let spare = self.spares(TypeId::of::<O>()).pop();
        let mut operation = spare.unwrap_or_else(|| Box::new(O::default()));
        prepare(downcast(&mut *operation).expect("spares are sorted by type"));
        let buffer = buffer.take();
        let pool = buffer.as_ref().and_then(RawBuffer::lease);
        let mapped = pool.and_then(|(pool, _)| self.registration(pool));
        let id = self.operations.insert(Entry {
            operation: Some(operation),
            bytes: buffer.as_ref().map_or(0, RawBuffer::len),
            mapped,
            buffer,
            connection: scope.connection,
            is_work: scope.is_work,
            key: scope.key,
            puts_on: scope.connection.filter(|_| scope.is_put),
            topic: None,
            outstanding: 0,
            on_gpu: false,
            fenced: false,
            scheduled: false,
            done: false,
            settled: false,
            error: None,
            claim,
            deadline: None,
            draining_since: None,
            held: None,
        });
        if let Some(connection) = scope.connection.filter(|_| scope.is_work) {
            self.connections[connection].work += 1;
        }
        if let Some(key) = scope.key {
            self.keys[key].users += 1;
            self.enter_fence_queue(scope.connection, id);
        }
        Ok(id)
    }

    /// Makes an operation work on `connection` from now on.
    pub fn tie(&mut self, id: Id, connection: Id) {
        let entry = &mut self.operations[id];
        entry.connection = Some(connection);
        entry.is_work = true;
        self.connections[connection].work += 1;
    }

    #[inline]
    fn spares(&mut self, kind: TypeId) -> &mut Vec<Box<dyn Operation>> {
        let known = self.spare.iter().position(|(other, _)| *other == kind);
        let index = known.unwrap_or_else(|| {
            self.spare.push((kind, Vec::new()));
            self.spare.len() - 1
        });
        &mut self.spare[index].1
    }

    /// Calls an unsettled operation, if `id` names one of type `O` that is not being called.
    #[inline]
    pub fn with<O: Operation, T>(
        &mut self,
        id: Id,
        call: impl FnOnce(&mut O, &mut State) -> T,
    ) -> Option<T> {
        self.operations.get(id).filter(|entry| !entry.settled)?;
        self.call(id, |operation, state| {
            Some(call(downcast(operation)?, state))
        })?
    }

    #[inline]
    fn call<T>(
        &mut self,
        id: Id,
        call: impl FnOnce(&mut dyn Operation, &mut State) -> T,
    ) -> Option<T> {
        let mut operation = self.operations.get_mut(id)?.operation.take()?;
        let result = call(&mut *operation, self);
        self.operations[id].operation = Some(operation);
        Some(result)
    }

    /// Has an operation advanced before the lock is released, or soon after.
    #[inline]
    pub fn schedule(&mut self, id: Id) {
        if let Some(entry) = self.operations.get_mut(id)
            && !mem::replace(&mut entry.scheduled, true)
        {
            self.ready.push_back(id);
        }
    }

    /// Advances an operation once, and settles it if it can be.
    pub fn step(&mut self, id: Id) {
        let Some(entry) = self.operations.get(id).filter(|entry| !entry.fenced) else {
            return;
        };
        if !entry.done {
            match self.buffer_is_ready(id) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return self.fail(id, error),
            }
            match self.call(id, |operation, state| operation.advance(state, id)) {
                None | Some(Ok(Step::Again)) => return self.schedule(id),
                // It may have been failed while it was being called.
                Some(Ok(Step::Wait)) => {}
                Some(Ok(Step::Done)) => self.operations[id].done = true,
                Some(Err(error)) => return self.report(id, error),
            }
        }
        self.try_settle(id);
    }

    /// Takes the end of a native request.
    pub fn complete(&mut self, completion: &Completion) {
        let id = Id(completion.token);
        self.requests -= 1;
        let entry = &mut self.operations[id];
        entry.outstanding -= 1;
        let is_callers = !matches!(entry.claim, Claim::Internal);
        self.active |= is_callers || entry.mapped.is_some();
        let status = (entry.operation.as_mut()).map_or(completion.status, |operation| {
            operation.completed(completion)
        });
        let done = entry.done;
        if let Some(connection_id) = entry.connection {
            let connection = &mut self.connections[connection_id];
            connection.requests -= 1;
            // A request that had to wait was let through by the peer.
            connection.heard |= status == Status::OK;
            connection.receiving |= is_callers;
            self.notify_work(connection_id);
        }
        if status != Status::OK && self.operations[id].error.is_none() {
            self.report(id, status.request_error());
        } else if done {
            self.try_settle(id);
        } else {
            self.schedule(id);
        }
    }

    /// Fails an operation, and with it the connection if the error says that the peer is lost.
    #[cold]
    pub fn report(&mut self, id: Id, error: Error) {
        match self.operations[id].connection {
            Some(connection) if error.kind() == ErrorKind::PeerLost => {
                let error = self.fail_connection(connection, error);
                self.fail(id, error);
            }
            _ => self.fail(id, error),
        }
    }

    /// Gives an operation its one error. It stays in the table until it has settled.
    #[cold]
    pub fn fail(&mut self, id: Id, mut error: Error) {
        let Some(entry) = self.operations.get_mut(id).filter(|entry| !entry.settled) else {
            return;
        };
        if entry.error.is_none() {
            if let Some(connection) = entry.connection.filter(|_| error.peer().is_none()) {
                error = error.with_peer(&self.connections[connection].label);
            }
            entry.error = Some(error);
            entry.done = true;
            self.call(id, |operation, state| operation.abort(state, id));
            self.wake(id);
            self.start_draining(id);
        }
        self.try_settle(id);
    }

    /// A message or put has failed with nobody to hear of it, so no later one may be delivered.
    #[cold]
    pub fn lose_message(&mut self, connection: Id, error: &Error) {
        let Some(record) = self.connections.get_mut(connection) else {
            return;
        };
        if error.kind() == ErrorKind::Cancelled {
            return;
        }
        let text =
            format!("the connection has ended, since a message or put on it was lost: {error}");
        let error = Error::new(ErrorKind::PeerLost, text);
        record.undelivered.get_or_insert_with(|| error.clone());
        if record.phase < Phase::Ended {
            self.fail_connection(connection, error);
        }
    }

    /// Starts the clock after which an unsettled operation is quarantined.
    pub fn start_draining(&mut self, id: Id) {
        if self.operations[id].draining_since.is_none() {
            let now = Instant::now();
            self.operations[id].draining_since = Some(now);
            self.set_drain_deadline(id, now);
        }
    }

    #[inline]
    fn wake(&mut self, id: Id) {
        if let Claim::Future(waker) = &mut self.operations[id].claim {
            self.deferred.extend(waker.take().map(Deferred::Wake));
        }
    }

    /// Releases what an operation holds, if nothing can touch it any more.
    #[inline]
    pub fn try_settle(&mut self, id: Id) {
        let Some(entry) = self.operations.get(id) else {
            return;
        };
        if !entry.done || entry.settled || entry.outstanding > 0 {
            return;
        }
        if entry.error.is_some() {
            self.call(id, |operation, state| operation.wind_down(state, id));
        }
        let entry = &self.operations[id];
        if entry.outstanding == 0
            && (entry.operation.as_ref()).is_some_and(|operation| operation.is_settled(self, id))
        {
            self.settle(id);
        }
    }

    pub fn settle(&mut self, id: Id) {
        self.call(id, |operation, state| operation.finish(state, id));
        self.unwatch(id);
        let entry = &mut self.operations[id];
        entry.settled = true;
        entry.deadline = None;
        if entry.held.take().is_some() {
            let bytes = entry.bytes;
            self.log(move || Quarantine::log_settled(bytes));
        }
        let entry = &mut self.operations[id];
        let (connection, is_work, key) = (entry.connection.take(), entry.is_work, entry.key.take());
        self.deferred
            .extend(entry.mapped.take().map(Deferred::Mapped));
        if let Some(key) = key {
            self.leave_fence_queue(connection, id);
            self.keys[key].users -= 1;
            self.tidy_key(key);
        }
        if let Some(connection) = connection.filter(|_| is_work) {
            self.connections[connection].work -= 1;
            self.notify_work(connection);
            if self.connections[connection].phase == Phase::Closed {
                self.tidy_connection(connection);
            }
        }
        if matches!(self.operations[id].claim, Claim::Future(_)) {
            self.active = true;
            self.wake(id);
        } else {
            self.retire(id);
        }
    }

    /// Takes a settled operation out of the table.
    pub fn retire(&mut self, id: Id) {
        let Some(entry) = self.operations.remove(id) else {
            return;
        };
        let unheard = entry.error.filter(|_| matches!(entry.claim, Claim::Nobody));
        match (entry.claim, entry.buffer) {
            (Claim::Failure(settler), Some(buffer)) => {
                self.deferred.push(Deferred::Settle(settler, buffer));
            }
            (Claim::Failure(settler), None) => {
                self.deferred.push(Deferred::Other(Box::new(settler)))
            }
            (claim, buffer) => {
                self.deferred.extend(buffer.map(Deferred::Buffer));
                if let Claim::Future(Some(waker)) = claim {
                    self.deferred.push(Deferred::Waker(waker));
                }
            }
        }
        if let Some(mut operation) = entry.operation {
            operation.retire(self);
            if let Some(error) = unheard
                && let Some(connection) = entry.puts_on.or(operation.leaves_a_gap())
            {
                self.lose_message(connection, &error);
            }
            let spares = self.spares((&*operation as &dyn Any).type_id());
            if spares.len() < SPARES {
                spares.push(operation);
            }
        }
    }

    /// Has an operation advanced at the next change in `topic`.
    pub fn watch(&mut self, id: Id, topic: Topic) {
        if self.operations[id].topic != Some(topic) {
            self.unwatch(id);
            self.operations[id].topic = Some(topic);
            self.watchers.entry(topic).or_default().push(id);
        }
        if let Topic::Work(connection) = topic {
            self.connections[connection].work_watched = true;
        }
    }

    #[inline]
    fn unwatch(&mut self, id: Id) {
        if let Some(topic) = self.operations[id].topic.take()
            && let Some(watchers) = self.watchers.get_mut(&topic)
        {
            watchers.retain(|&other| other != id);
            // A flush must not allocate, so that list stays as long as its connection.
            if watchers.is_empty() && !matches!(topic, Topic::Work(_)) {
                self.watchers.remove(&topic);
            }
        }
    }

    pub fn notify(&mut self, topic: Topic) {
        for &id in self.watchers.get(&topic).into_iter().flatten() {
            if !mem::replace(&mut self.operations[id].scheduled, true) {
                self.ready.push_back(id);
            }
        }
    }

    #[inline]
    fn notify_work(&mut self, connection: Id) {
        if mem::take(&mut self.connections[connection].work_watched) {
            self.notify(Topic::Work(connection));
        }
    }
}

#[inline]
pub(super) fn downcast<O: Operation>(operation: &mut dyn Operation) -> Option<&mut O> {
    (operation as &mut dyn Any).downcast_mut()
}
