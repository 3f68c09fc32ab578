//! A future's claim on an operation. Dropping or forgetting one harms nothing.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use memory::engine::{RawBuffer, Returned, failure, from_raw, settlement};
use memory::{Buffer, Error, ErrorKind, Failure, Result};

use super::operations::{Scope, downcast};
use super::slab::Id;
use super::state::{Claim, Deferred, Operation, Shared, State};

/// Resolves to an operation's output `T`, and its buffer if it had one.
pub(crate) struct Ticket<T>(Inner<T>);

enum Inner<T> {
    Ready(Result<T>, Option<RawBuffer>),
    Waiting(Arc<Shared>, Id, fn(&mut dyn Operation) -> T),
    /// A send or put that was refused although its connection is open.
    Refused(Box<Refusal>),
    Spent,
}

struct Refusal {
    shared: Arc<Shared>,
    connection: Id,
    error: Error,
    buffer: Option<RawBuffer>,
}

/// An operation that succeeds with a value.
pub(crate) trait Output<T>: Operation {
    fn output(&mut self) -> T;
}

impl<O: Operation> Output<()> for O {
    fn output(&mut self) {}
}

impl State {
    /// Starts an operation for a future, if it was `admitted`, and advances it once.
    #[inline]
    pub fn submit<T, O: Output<T> + Default>(
        &mut self,
        admitted: Result<Scope>,
        mut buffer: Option<RawBuffer>,
        prepare: impl FnOnce(&mut O),
    ) -> Ticket<T> {
        let claim = Claim::Future(None);
        let shared = self.shared.upgrade().expect("the caller holds the worker");
        let admitted = admitted.and_then(|scope| self.admit_operation().map(|()| scope));
        match admitted.and_then(|scope| self.insert(scope, claim, &mut buffer, prepare)) {
            Ok(id) => {
                self.step(id);
                self.wake_driver |= !self.operations[id].settled;
                self.active = true;
                Ticket::claim::<O>(shared, id)
            }
            Err(error) => Ticket::ready(Err(error), buffer),
        }
    }
}

impl State {
    /// The ticket of a send that has failed at once. Dropping it unread ends the connection.
    #[cold]
    pub fn refuse_send(
        &self,
        connection: Id,
        error: Error,
        buffer: Option<RawBuffer>,
    ) -> Ticket<()> {
        match self.shared.upgrade() {
            Some(shared) if self.connection_error(connection).is_none() => {
                Ticket(Inner::Refused(Box::new(Refusal {
                    shared,
                    connection,
                    error,
                    buffer,
                })))
            }
            _ => Ticket::ready(Err(error), buffer),
        }
    }
}

impl Ticket<()> {
    /// Makes it a [refusal](State::refuse_send) if it has failed at once.
    #[inline]
    pub fn for_put(mut self, shared: &Shared, connection: Id) -> Self {
        match &mut self.0 {
            Inner::Ready(Err(error), buffer) => {
                (shared.lock()).refuse_send(connection, error.clone(), buffer.take())
            }
            _ => self,
        }
    }
}

impl<T> Ticket<T> {
    #[inline]
    pub fn ready(result: Result<T>, buffer: Option<RawBuffer>) -> Self {
        Self(Inner::Ready(result, buffer))
    }

    /// The one ticket for an `O` that is in the table for a future.
    #[inline]
    pub fn claim<O: Output<T>>(shared: Arc<Shared>, id: Id) -> Self {
        Self(Inner::Waiting(shared, id, |operation| {
            O::output(downcast(operation).expect("a ticket knows its operation's type"))
        }))
    }

    /// Fails the operation with `TimedOut` if it is not done in `limit` from now.
    pub fn set_timeout(&self, limit: Duration) {
        self.visit(|state, id| state.set_timeout(id, limit));
    }

    /// Fails the operation with `Cancelled`, unless it has ended.
    pub fn cancel(&self) {
        self.visit(State::cancel);
    }

    /// Calls `visit` under the lock, if the operation is in the table.
    pub fn visit(&self, visit: impl FnOnce(&mut State, Id)) {
        if let Inner::Waiting(shared, id, _) = &self.0 {
            visit(&mut shared.lock(), *id);
        }
    }

    /// For an operation with no buffer.
    #[inline]
    pub fn poll(&mut self, context: &Context<'_>) -> Poll<Result<T>> {
        self.poll_raw(context).map(|(result, _)| result)
    }

    /// For an operation with a buffer.
    ///
    /// # Safety
    /// The buffer was a `B`.
    #[inline(always)]
    pub unsafe fn poll_buffer<B: Buffer>(
        &mut self,
        context: &Context<'_>,
    ) -> Poll<Result<(T, B), Failure<B>>> {
        // SAFETY: the caller's promise, and the table gives a buffer up only once it has settled.
        self.poll_raw(context).map(|outcome| unsafe {
            match outcome {
                (Ok(output), Some(Returned::Now(buffer))) => Ok((output, from_raw(buffer))),
                (Err(error), Some(returned)) => Err(failure(error, returned)),
                (Err(error), None) => Err(failure(error, Returned::Later(settlement().1))),
                (Ok(_), _) => unreachable!("a success has its buffer"),
            }
        })
    }

    #[inline(always)]
    fn poll_raw(&mut self, context: &Context<'_>) -> Poll<(Result<T>, Option<Returned>)> {
        if let Inner::Ready(..) = self.0
            && let Inner::Ready(result, buffer) = mem::replace(&mut self.0, Inner::Spent)
        {
            return Poll::Ready((result, buffer.map(Returned::Now)));
        }
        self.poll_table(context)
    }

    fn poll_table(&mut self, context: &Context<'_>) -> Poll<(Result<T>, Option<Returned>)> {
        let Inner::Waiting(shared, id, output) = &self.0 else {
            let Inner::Refused(refusal) = mem::replace(&mut self.0, Inner::Spent) else {
                panic!("a future was polled after it had resolved");
            };
            return Poll::Ready((Err(refusal.error), refusal.buffer.map(Returned::Now)));
        };
        let (id, busy) = (*id, shared.settings.busy_poll);
        let mut guard = shared.lock();
        let state = &mut *guard;
        if busy {
            state.spin(&shared.contenders, |state| {
                let entry = &state.operations[id];
                entry.settled || entry.error.is_some()
            });
        }
        let entry = &mut state.operations[id];
        let outcome = if entry.settled {
            let result = match (entry.error.take(), &mut entry.operation) {
                (None, Some(operation)) => Ok(output(&mut **operation)),
                (error, _) => Err(error.unwrap_or_else(cancelled)),
            };
            let buffer = entry.buffer.take().map(Returned::Now);
            state.retire(id);
            (result, buffer)
        } else if let Some(error) = entry.error.clone() {
            let (settler, pending) = settlement();
            entry.claim = Claim::Failure(settler);
            (Err(error), Some(Returned::Later(pending)))
        } else if busy {
            drop(guard);
            context.waker().wake_by_ref();
            return Poll::Pending;
        } else {
            if let Claim::Future(waker) = &mut entry.claim
                && !waker
                    .as_ref()
                    .is_some_and(|old| old.will_wake(context.waker()))
            {
                let old = waker.replace(context.waker().clone());
                state.deferred.extend(old.map(Deferred::Waker));
            }
            return Poll::Pending;
        };
        drop(guard);
        self.0 = Inner::Spent;
        Poll::Ready(outcome)
    }
}

impl<T> Drop for Ticket<T> {
    #[inline]
    fn drop(&mut self) {
        match &self.0 {
            Inner::Waiting(shared, id, _) => shared.lock().abandon(*id),
            Inner::Refused(it) => it.shared.lock().lose_message(it.connection, &it.error),
            Inner::Ready(..) | Inner::Spent => {}
        }
    }
}

impl<T> Unpin for Ticket<T> {}

impl State {
    pub(super) fn set_timeout(&mut self, id: Id, limit: Duration) {
        if self.operations[id].error.is_none() && !self.operations[id].settled {
            self.set_deadline(id, Instant::now().checked_add(limit));
        }
    }

    pub(super) fn cancel(&mut self, id: Id) {
        self.fail(id, cancelled());
    }

    pub(super) fn abandon(&mut self, id: Id) {
        let entry = &mut self.operations[id];
        if let Claim::Future(Some(waker)) = mem::replace(&mut entry.claim, Claim::Nobody) {
            self.deferred.push(Deferred::Waker(waker));
        }
        if entry.settled && (entry.operation.as_ref()).is_some_and(|each| each.holds_a_message()) {
            // It fails after all, and so gives the message back.
            entry.settled = false;
            entry.error = None;
            self.fail(id, cancelled());
        } else if entry.settled {
            self.retire(id);
        } else if entry
            .operation
            .as_ref()
            .is_some_and(|each| each.outlives_its_future())
        {
            self.start_draining(id);
        } else {
            self.fail(id, cancelled());
        }
    }
}

#[cold]
fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was called off")
}
