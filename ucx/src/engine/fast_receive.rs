//! A receive that waits outside the table.
//!
//! A busy-polling future needs no waker, and an entry costs more than a short message's whole trip
//! over shared memory. So the latest receive only reserves its id. It is promoted to the table as
//! soon as anything happens but the arrival of its eager message, and no caller can tell.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use memory::Result;

use super::message_queue::{Channel, FastReceive, Received};
use super::slab::Id;
use super::state::{Shared, State};
use super::stop::Handle;
use super::ticket::Ticket;

/// A future's claim on a message that needs no buffer. Dropping it leaves the message queued.
pub(crate) struct ReceiveTicket {
    handle: Option<Arc<Handle>>,
    stage: Stage,
}

enum Stage {
    Arrived(Received),
    /// It began as the fast receive, and may have been promoted since.
    Fast(Id),
    InTable(Ticket<Received>),
    Spent,
}

impl ReceiveTicket {
    #[inline]
    pub fn new(handle: &Arc<Handle>, wanted: Option<Id>, id: Channel) -> Self {
        let handle = handle.clone();
        let mut state = handle.shared.lock();
        let stage = match state.take_queued(wanted, id) {
            Some(message) => Stage::Arrived(message),
            None => match state.post_fast_receive(wanted, id) {
                Some(operation) => Stage::Fast(operation),
                None => Stage::InTable(state.receive(wanted, id, None)),
            },
        };
        drop(state);
        let handle = Some(handle);
        Self { handle, stage }
    }

    pub fn set_timeout(&self, limit: Duration) {
        self.visit(|state, id| state.set_timeout(id, limit));
    }

    pub fn cancel(&self) {
        self.visit(State::cancel);
    }

    fn visit(&self, visit: impl FnOnce(&mut State, Id)) {
        match (&self.stage, &self.handle) {
            (&Stage::Fast(id), Some(handle)) => {
                let mut state = handle.shared.lock();
                state.promote_fast_receive();
                visit(&mut state, id);
            }
            (Stage::InTable(ticket), _) => ticket.visit(visit),
            _ => {}
        }
    }

    /// The message, and the handle that this was made with.
    #[inline]
    pub fn poll(&mut self, context: &Context<'_>) -> Poll<Result<(Received, Arc<Handle>)>> {
        if let (&Stage::Fast(id), Some(handle)) = (&self.stage, &self.handle) {
            match handle.shared.poll_fast_receive(id) {
                Poll::Ready(Some(message)) => return Poll::Ready(Ok(self.end(message))),
                Poll::Ready(None) => self.stage = Stage::InTable(handle.shared.claim_receive(id)),
                Poll::Pending => {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        if let Stage::InTable(ticket) = &mut self.stage {
            return ticket.poll(context).map_ok(|message| self.end(message));
        }
        match mem::replace(&mut self.stage, Stage::Spent) {
            Stage::Arrived(message) => Poll::Ready(Ok(self.end(message))),
            _ => panic!("a future was polled after it had resolved"),
        }
    }

    #[inline]
    fn end(&mut self, message: Received) -> (Received, Arc<Handle>) {
        (message, self.handle.take().expect("it resolves once"))
    }

    fn abandon(&mut self, shared: &Shared) {
        match mem::replace(&mut self.stage, Stage::Spent) {
            Stage::Arrived(message) => shared.lock().give_back(message.into()),
            Stage::Fast(id) => {
                let mut state = shared.lock();
                state.promote_fast_receive();
                state.abandon(id);
            }
            Stage::InTable(_) | Stage::Spent => {}
        }
    }
}

impl Drop for ReceiveTicket {
    #[inline]
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            self.abandon(&handle.shared);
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
        state.spin(&self.contenders, |state| {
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
