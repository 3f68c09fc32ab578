//! A receive that waits outside the table.
//!
//! A busy-polling future needs no waker, and an entry costs more than a short message's whole trip
//! over shared memory. So the latest receive only reserves its id. It is promoted to the table as
//! soon as anything happens but the arrival of its eager message, and no caller can tell.

use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use memory::{Error, Result};

use super::message_queue::{Channel, FastReceive, Received};
use super::receive::Receive;
use super::slab::Id;
use super::state::{Guard, Shared, State};
use super::stop::Handle;

/// A future's claim on a message that needs no buffer. Dropping it leaves the message queued.
pub(crate) struct ReceiveTicket(ManuallyDrop<Stage>);

enum Stage {
    Arrived(Received, Arc<Handle>),
    /// It began as the fast receive, and may have been promoted since.
    Fast(Id, Arc<Handle>),
    /// It has no `Ticket`, with which moving the future would take a call to `memcpy`.
    InTable(Id, Arc<Handle>),
    Refused(Error),
    Spent,
}

impl ReceiveTicket {
    #[inline(always)]
    pub fn new(handle: &Arc<Handle>, wanted: Option<Id>, id: Channel) -> Self {
        let mut state = handle.shared.lock();
        let Some(place) = state.claim_queued(wanted, id) else {
            return Self::wait(handle, state, wanted, id);
        };
        let handle = handle.clone();
        let message = state.message_queue.take(place).message;
        Self(ManuallyDrop::new(Stage::Arrived(message, handle)))
    }

    #[inline(never)]
    fn wait(handle: &Arc<Handle>, mut state: Guard<'_>, wanted: Option<Id>, id: Channel) -> Self {
        let (handle, is_busy) = (handle.clone(), state.settings.busy_poll);
        if is_busy {
            state.gather();
        }
        let queued = is_busy.then(|| state.claim_queued(wanted, id));
        let stage = if let Some(Some(place)) = queued {
            Stage::Arrived(state.message_queue.take(place).message, handle)
        } else if let Some(operation) = state.post_fast_receive(wanted, id) {
            Stage::Fast(operation, handle)
        } else {
            match state.receive(wanted, id, None).into_id() {
                Ok(operation) => Stage::InTable(operation, handle),
                Err(error) => Stage::Refused(error),
            }
        };
        Self(ManuallyDrop::new(stage))
    }

    pub fn set_timeout(&self, limit: Duration) {
        self.visit(|state, id| state.set_timeout(id, limit));
    }

    pub fn cancel(&self) {
        self.visit(State::cancel);
    }

    fn visit(&self, visit: impl FnOnce(&mut State, Id)) {
        match &*self.0 {
            Stage::Fast(id, handle) => {
                let mut state = handle.shared.lock();
                state.promote_fast_receive();
                visit(&mut state, *id);
            }
            Stage::InTable(id, handle) => visit(&mut handle.shared.lock(), *id),
            _ => {}
        }
    }

    /// The message, and the handle that this was made with.
    #[inline(always)]
    pub fn poll(&mut self, context: &Context<'_>) -> Poll<Result<(Received, Arc<Handle>)>> {
        if !matches!(*self.0, Stage::Arrived(..)) {
            ready!(self.poll_arrival(context))?;
        }
        let Stage::Arrived(message, handle) = &*self.0 else {
            unreachable!("it has arrived");
        };
        // SAFETY: the stage is overwritten with no drop, so both are moved.
        let output = unsafe { (ptr::read(message), ptr::read(handle)) };
        self.0 = ManuallyDrop::new(Stage::Spent);
        Poll::Ready(Ok(output))
    }

    /// Leaves the stage as `Arrived` if it succeeds.
    #[inline(never)]
    fn poll_arrival(&mut self, context: &Context<'_>) -> Poll<Result<()>> {
        if let &Stage::Fast(id, ref handle) = &*self.0 {
            let Poll::Ready(message) = handle.shared.poll_fast_receive(id) else {
                context.waker().wake_by_ref();
                return Poll::Pending;
            };
            let handle = self.take_handle();
            if let Some(message) = message {
                self.0 = ManuallyDrop::new(Stage::Arrived(message, handle));
                return Poll::Ready(Ok(()));
            }
            self.0 = ManuallyDrop::new(Stage::InTable(id, handle));
        }
        let Stage::InTable(id, handle) = &*self.0 else {
            match mem::replace(&mut *self.0, Stage::Spent) {
                Stage::Refused(error) => return Poll::Ready(Err(error)),
                _ => panic!("a future was polled after it had resolved"),
            }
        };
        let result = ready!(handle.shared.poll_id::<Received, Receive>(*id, context));
        let handle = self.take_handle();
        self.0 = ManuallyDrop::new(Stage::Arrived(result?, handle));
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn take_handle(&mut self) -> Arc<Handle> {
        match mem::replace(&mut *self.0, Stage::Spent) {
            Stage::Fast(_, handle) | Stage::InTable(_, handle) => handle,
            _ => unreachable!("it waits"),
        }
    }

    #[inline(never)]
    fn abandon(&mut self) {
        match mem::replace(&mut *self.0, Stage::Spent) {
            Stage::Arrived(mut message, handle) => {
                message.charged = false;
                handle.shared.lock().give_back(message.into());
            }
            Stage::Fast(id, handle) => {
                let mut state = handle.shared.lock();
                state.promote_fast_receive();
                state.abandon(id);
            }
            Stage::InTable(id, handle) => handle.shared.lock().abandon(id),
            Stage::Refused(_) | Stage::Spent => {}
        }
    }
}

impl Drop for ReceiveTicket {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(*self.0, Stage::Spent) {
            self.abandon();
        }
    }
}

impl Shared {
    /// Polls for the fast receive's message. `None` means that `operation` has been promoted to the table.
    #[inline]
    fn poll_fast_receive(&self, operation: Id) -> Poll<Option<Received>> {
        let mut guard = self.lock();
        let state = &mut *guard;
        let is_mine = |fast_receive: &FastReceive| fast_receive.operation == operation;
        state.spin(self, |state| {
            let fast_receive = state.message_queue.fast_receive.as_ref();
            fast_receive
                .is_none_or(|fast_receive| !is_mine(fast_receive) || fast_receive.message.is_some())
        });
        let Some(fast_receive) = state
            .message_queue
            .fast_receive
            .as_mut()
            .filter(|each| is_mine(each))
        else {
            return Poll::Ready(None);
        };
        if let Some(message) = fast_receive.message.take() {
            state.message_queue.fast_receive = None;
            state.operations.unhold(operation);
            return Poll::Ready(Some(message));
        }
        if state.stop_by.is_none() && !state.message_queue.overflowed {
            return Poll::Pending;
        }
        state.promote_fast_receive();
        Poll::Ready(None)
    }
}

impl State {
    /// Starts a receive outside the table, if nothing is queued for it and no other receive is ahead.
    #[inline]
    fn post_fast_receive(&mut self, wanted: Option<Id>, id: Channel) -> Option<Id> {
        self.promote_fast_receive();
        let is_open =
            |id: Id| (self.connections.get(id)).is_some_and(|each| each.life.error().is_none());
        if !self.settings.busy_poll
            || !wanted.is_none_or(is_open)
            || self.message_queue.is_awaited(wanted, id)
            || self.message_queue.has_messages(wanted, id)
            || wanted.is_some_and(|connection| self.may_claim(connection, id))
        {
            return None;
        }
        let operation = self.operations.hold().ok()?;
        self.message_queue.fast_receive = Some(FastReceive {
            operation,
            wanted,
            id,
            message: None,
        });
        self.wake_driver |= self.sleeper.is_some();
        Some(operation)
    }

    /// Whether the fast receive is next for such a message.
    #[inline]
    pub(super) fn is_for_fast_receive(&self, source: Option<Id>, id: Channel) -> bool {
        self.message_queue
            .fast_receive
            .as_ref()
            .is_some_and(|fast_receive| {
                let is_next = match fast_receive.wanted {
                    None => source.is_none() || !self.message_queue.is_awaited(source, id),
                    wanted => wanted == source,
                };
                fast_receive.id == id && fast_receive.message.is_none() && is_next
            })
    }

    /// Puts the fast receive, if there is one, in the table.
    #[inline]
    pub fn promote_fast_receive(&mut self) {
        if self.message_queue.fast_receive.is_some() {
            self.promote();
        }
    }
}
