//! A future's claim on an operation. Dropping or forgetting one harms nothing.

use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use memory::engine::{RawBuffer, Returned, failure, from_raw, settlement};
use memory::{Buffer, Error, ErrorKind, Failure, Result};

use super::operations::downcast;
use super::slab::Id;
use super::state::{Deferred, Entry, Guard, Operation, Shared, State};
use super::table::{Claim, Scope};

/// Resolves to an operation's output `T`, and its buffer if it had one.
pub(crate) struct Ticket<T>(ManuallyDrop<Inner<T>>);

enum Inner<T> {
    Ready(Result<T>, Option<RawBuffer>),
    Waiting(Arc<Shared>, Id, fn(&mut Entry) -> T),
    /// A send or put that was refused although its connection is open.
    Refused(Arc<Shared>, Id, Box<(Error, Option<RawBuffer>)>),
    Spent,
}

type Outcome<T> = (Result<T>, Option<Returned>);

/// Resolves when all its tickets have, to the first error if there is one.
pub(crate) struct Tickets {
    others: Vec<Ticket<()>>,
    last: Ticket<()>,
    error: Option<Error>,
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
        let put = admitted.as_ref().ok().and_then(Scope::puts_on);
        let shared = self.shared.upgrade().expect("the caller holds the worker");

        match admitted.and_then(|scope| self.insert(scope, claim, &mut buffer, prepare)) {
            Ok(id) => {
                self.step(id);
                self.wake_driver |= !self.operations[id].life.is_settled();
                self.active = true;
                Ticket::claim::<O>(shared, id)
            }
            Err(error) => self.refuse(put, error, buffer),
        }
    }

    /// The ticket of an operation that has failed at once. If it was to deliver something on a
    /// connection, dropping the ticket unread ends that.
    #[cold]
    pub fn refuse<T>(&self, to: Option<Id>, error: Error, buffer: Option<RawBuffer>) -> Ticket<T> {
        let open = to.filter(|&id| self.connection_error(id).is_none());
        match self.shared.upgrade().zip(open) {
            Some((shared, id)) => {
                Ticket::new(Inner::Refused(shared, id, Box::new((error, buffer))))
            }
            None => Ticket::ready(Err(error), buffer),
        }
    }
}

impl Ticket<()> {
    /// The one ticket for an operation with no state machine.
    #[inline]
    pub fn posted(shared: Arc<Shared>, id: Id) -> Self {
        Ticket::new(Inner::Waiting(shared, id, |_| ()))
    }

    /// For a get, put or send.
    ///
    /// # Safety
    /// The buffer was a `B`.
    #[inline(always)]
    pub unsafe fn poll_transfer<B: Buffer>(
        &mut self,
        context: &Context<'_>,
    ) -> Poll<Result<B, Failure<B>>> {
        if let Inner::Ready(Ok(()), buffer) = &mut *self.0
            && let Some(buffer) = buffer.take()
        {
            mem::forget(self.take());
            // SAFETY: the caller's promise.
            return Poll::Ready(Ok(unsafe { from_raw(buffer) }));
        }
        // SAFETY: the caller's promise.
        unsafe { self.poll_pending(context) }
    }

    /// # Safety
    /// The buffer was a `B`.
    #[inline(never)]
    unsafe fn poll_pending<B: Buffer>(
        &mut self,
        context: &Context<'_>,
    ) -> Poll<Result<B, Failure<B>>> {
        let outcome = if let Inner::Waiting(shared, id, output) = &*self.0 {
            let mut state = shared.lock();
            // SAFETY: the caller's promise, and the operation has settled.
            if let Some(buffer) = state.poll_flat(*id, |buffer| unsafe { from_raw(buffer) }) {
                state.unlock();
                // SAFETY: the ticket is overwritten with no drop, so this is moved.
                let shared = unsafe { ptr::read(shared) };
                self.0 = ManuallyDrop::new(Inner::Spent);
                drop(shared);
                return Poll::Ready(Ok(buffer));
            }
            let outcome = poll_entry(shared, state, *id, *output, context);
            self.spend_if(outcome)
        } else {
            self.poll_raw(context)
        };
        // SAFETY: the caller's promise.
        outcome.map(|outcome| unsafe { typed(outcome) }.map(|((), buffer)| buffer))
    }
}

impl<T> Ticket<T> {
    #[inline(always)]
    fn new(inner: Inner<T>) -> Self {
        Self(ManuallyDrop::new(inner))
    }

    #[inline(always)]
    fn take(&mut self) -> Inner<T> {
        mem::replace(&mut self.0, Inner::Spent)
    }

    #[inline]
    pub fn ready(result: Result<T>, buffer: Option<RawBuffer>) -> Self {
        Ticket::new(Inner::Ready(result, buffer))
    }

    /// The one ticket for an `O` that is in the table for a future.
    #[inline]
    pub fn claim<O: Output<T>>(shared: Arc<Shared>, id: Id) -> Self {
        Ticket::new(Inner::Waiting(shared, id, output_of::<T, O>))
    }

    /// Gives up the ticket of a receive with no buffer. The caller must poll or abandon its id.
    pub fn into_id(mut self) -> Result<Id> {
        match self.take() {
            Inner::Waiting(_, id, _) => Ok(id),
            Inner::Ready(Err(error), None) => Err(error),
            _ => unreachable!("a receive is in the table, or has been refused"),
        }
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
        if let Inner::Waiting(shared, id, _) = &*self.0 {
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
        // SAFETY: the caller's promise.
        (self.poll_raw(context)).map(|outcome| unsafe { typed(outcome) })
    }

    #[inline]
    fn poll_raw(&mut self, context: &Context<'_>) -> Poll<Outcome<T>> {
        if let Inner::Waiting(shared, id, output) = &*self.0 {
            let outcome = poll_entry(shared, shared.lock(), *id, *output, context);
            return self.spend_if(outcome);
        }
        Poll::Ready(match self.take() {
            Inner::Ready(result, buffer) => (result, buffer.map(Returned::Now)),
            Inner::Refused(_, _, refusal) => (Err(refusal.0), refusal.1.map(Returned::Now)),
            _ => panic!("a future was polled after it had resolved"),
        })
    }

    #[inline]
    fn spend_if(&mut self, outcome: Poll<Outcome<T>>) -> Poll<Outcome<T>> {
        if outcome.is_ready() {
            drop(self.take());
        }
        outcome
    }
}

impl Shared {
    /// Polls an `O` with no buffer, which is in the table for a future that has no ticket.
    pub(super) fn poll_id<T, O: Output<T>>(
        &self,
        id: Id,
        context: &Context<'_>,
    ) -> Poll<Result<T>> {
        poll_entry(self, self.lock(), id, output_of::<T, O>, context).map(|(result, _)| result)
    }
}

fn output_of<T, O: Output<T>>(entry: &mut Entry) -> T {
    let machine = entry.machine.as_mut().and_then(|it| downcast(&mut **it));
    O::output(machine.expect("a future knows its operation's type"))
}

/// # Safety
/// The outcome's buffer was a `B`.
#[inline]
unsafe fn typed<T, B: Buffer>(outcome: Outcome<T>) -> Result<(T, B), Failure<B>> {
    // SAFETY: the caller's promise, and the table gives a buffer up only once it has settled.
    unsafe {
        match outcome {
            (Ok(output), Some(Returned::Now(buffer))) => Ok((output, from_raw(buffer))),
            (Err(error), Some(returned)) => Err(failure(error, returned)),
            (Err(error), None) => Err(failure(error, Returned::Later(settlement().1))),
            (Ok(_), _) => unreachable!("a success has its buffer"),
        }
    }
}

#[inline(never)]
fn poll_entry<T>(
    shared: &Shared,
    mut guard: Guard<'_>,
    id: Id,
    output: fn(&mut Entry) -> T,
    context: &Context<'_>,
) -> Poll<Outcome<T>> {
    let (state, busy) = (&mut *guard, shared.settings.busy_poll);
    if busy {
        state.spin(shared, |state| !state.operations[id].life.is_in_flight());
    }
    let entry = &mut state.operations[id];
    if !entry.life.is_settled() || entry.life.error().is_some() {
        let outcome = state.poll_unfinished(id, context);
        drop(guard);
        if busy && outcome.is_pending() {
            context.waker().wake_by_ref();
        }
        return outcome.map(|(error, buffer)| (Err(error), buffer));
    }
    let (value, buffer) = (output(entry), entry.buffer.take());
    match entry.is_flat {
        true => state.operations.free(id),
        false => state.retire(id),
    }
    guard.unlock();
    Poll::Ready((Ok(value), buffer.map(Returned::Now)))
}

impl<T> Drop for Ticket<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(*self.0, Inner::Spent) {
            self.take().abandon();
        }
    }
}

impl<T> Inner<T> {
    #[inline(never)]
    fn abandon(self) {
        match self {
            Self::Waiting(shared, id, _) => shared.lock().abandon(id),
            Self::Refused(shared, id, refusal) => shared.lock().lose_message(id, &refusal.0),
            Self::Ready(..) | Self::Spent => {}
        }
    }
}

impl<T> Unpin for Ticket<T> {}

impl Tickets {
    #[inline]
    pub fn new(others: Vec<Ticket<()>>, last: Ticket<()>) -> Self {
        Self {
            others,
            last,
            error: None,
        }
    }

    pub fn set_timeout(&self, limit: Duration) {
        self.all().for_each(|each| each.set_timeout(limit));
    }

    pub fn cancel(&self) {
        self.all().for_each(Ticket::cancel);
    }

    #[inline]
    pub fn poll(&mut self, context: &Context<'_>) -> Poll<Result<()>> {
        while let Some(ticket) = self.others.last_mut() {
            let result = ready!(ticket.poll(context));
            self.others.pop();
            self.error = self.error.take().or(result.err());
        }
        let result = ready!(self.last.poll(context));
        Poll::Ready(self.error.take().map_or(result, Err))
    }

    fn all(&self) -> impl Iterator<Item = &Ticket<()>> {
        self.others.iter().chain([&self.last])
    }
}

impl State {
    /// The buffer of a flat operation that succeeds in its busy-polling future's first turn.
    #[inline(always)]
    fn poll_flat<B>(&mut self, id: Id, take: impl FnOnce(RawBuffer) -> B) -> Option<B> {
        if !(self.operations.is_flat_in_flight(id) && self.settings.busy_poll) {
            return None;
        }
        self.progress_busily();
        let buffer = self.complete_for_future(id, take);
        if buffer.is_none() {
            self.catch_up();
        }
        buffer
    }

    /// Gives a future its operation's error, or keeps its waker.
    #[inline(never)]
    fn poll_unfinished(
        &mut self,
        id: Id,
        context: &Context<'_>,
    ) -> Poll<(Error, Option<Returned>)> {
        let entry = &mut self.operations[id];
        let Some(error) = entry.life.error().cloned() else {
            if let Claim::Future(waker) = &mut entry.claim
                && !self.settings.busy_poll
                && !(waker.as_ref()).is_some_and(|old| old.will_wake(context.waker()))
            {
                let old = waker.replace(context.waker().clone());
                self.deferred.extend(old.map(Deferred::Waker));
            }
            return Poll::Pending;
        };
        if entry.life.is_settled() {
            let buffer = entry.buffer.take().map(Returned::Now);
            self.retire(id);
            return Poll::Ready((error, buffer));
        }
        let (settler, pending) = settlement();
        entry.claim = Claim::Failure(settler);
        Poll::Ready((error, Some(Returned::Later(pending))))
    }

    pub(super) fn set_timeout(&mut self, id: Id, limit: Duration) {
        (self.operations[id].life).set_deadline(Instant::now().checked_add(limit));
        self.set_timer(id);
    }

    pub(super) fn cancel(&mut self, id: Id) {
        self.fail(id, cancelled());
    }

    pub(super) fn abandon(&mut self, id: Id) {
        let entry = &mut self.operations[id];
        if let Claim::Future(Some(waker)) = mem::replace(&mut entry.claim, Claim::Nobody) {
            self.deferred.push(Deferred::Waker(waker));
        }
        if !entry.life.is_settled()
            && entry
                .machine
                .as_ref()
                .is_none_or(|it| it.outlives_its_future())
        {
            entry.life.abandon(Instant::now());
            return self.set_timer(id);
        }
        if entry.life.is_settled() {
            if !entry
                .machine
                .as_ref()
                .is_some_and(|it| it.holds_a_message())
            {
                return self.retire(id);
            }
            // It fails after all, and so gives the message back.
            entry.life = proto::Operation::default();
            entry.scope = Scope::default();
        }
        self.cancel(id);
    }
}

#[cold]
fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was called off")
}
