//! A receive that waits outside the table.
//!
//! A busy-polling future needs no waker, and an entry costs more than a short message's whole trip
//! over shared memory. So the latest receive only reserves its id. It is enrolled in the table as
//! soon as anything happens but the arrival of its eager message, and no caller can tell.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use memory::Result;

use super::mailbox::{Lookout, Received};
use super::slab::Id;
use super::state::{Shared, State};
use super::stop::Handle;
use super::ticket::Ticket;
use crate::wire::CONTROL_ID;

/// A future's claim on a message that needs no buffer. Dropping it leaves the message queued.
pub(crate) struct Reception {
    handle: Option<Arc<Handle>>,
    stage: Stage,
}

enum Stage {
    Arrived(Received),
    /// It began as the lookout, and may have been enrolled since.
    Looking(Id),
    Enrolled(Ticket<Received>),
    Spent,
}

impl Reception {
    #[inline]
    pub fn new(handle: &Arc<Handle>, wanted: Option<Id>, id: u16) -> Self {
        let handle = handle.clone();
        let mut state = handle.shared.lock();
        let stage = match state.take_queued(wanted, id) {
            Some(message) => Stage::Arrived(message),
            None => match state.post_lookout(wanted, id) {
                Some(operation) => Stage::Looking(operation),
                None => Stage::Enrolled(state.receive(wanted, id, None)),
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
            (&Stage::Looking(id), Some(handle)) => {
                let mut state = handle.shared.lock();
                state.enrol_lookout();
                visit(&mut state, id);
            }
            (Stage::Enrolled(ticket), _) => ticket.visit(visit),
            _ => {}
        }
    }

    /// The message, and the handle that this was made with.
    #[inline]
    pub fn poll(&mut self, context: &Context<'_>) -> Poll<Result<(Received, Arc<Handle>)>> {
        if let (&Stage::Looking(id), Some(handle)) = (&self.stage, &self.handle) {
            match handle.shared.look(id) {
                Poll::Ready(Some(message)) => return Poll::Ready(Ok(self.end(message))),
                Poll::Ready(None) => self.stage = Stage::Enrolled(handle.shared.claim_receive(id)),
                Poll::Pending => {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        if let Stage::Enrolled(ticket) = &mut self.stage {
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
            Stage::Looking(id) => {
                let mut state = shared.lock();
                state.enrol_lookout();
                state.abandon(id);
            }
            Stage::Enrolled(_) | Stage::Spent => {}
        }
    }
}

impl Drop for Reception {
    #[inline]
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            self.abandon(&handle.shared);
        }
    }
}

impl Shared {
    /// Polls for the lookout's message. `None` means that `operation` has been enrolled.
    #[inline]
    fn look(&self, operation: Id) -> Poll<Option<Received>> {
        let mut guard = self.lock();
        let state = &mut *guard;
        let is_mine = |lookout: &Lookout| lookout.operation == operation;
        state.spin(&self.contenders, |state| {
            let lookout = state.mailbox.lookout.as_ref();
            lookout.is_none_or(|lookout| !is_mine(lookout) || lookout.message.is_some())
        });
        let Some(lookout) = state.mailbox.lookout.as_mut().filter(|each| is_mine(each)) else {
            return Poll::Ready(None);
        };
        if let Some(message) = lookout.message.take() {
            state.mailbox.lookout = None;
            state.operations.unhold(operation);
            return Poll::Ready(Some(message));
        }
        if state.stop_by.is_none() && !state.mailbox.overflowed {
            return Poll::Pending;
        }
        state.enrol_lookout();
        Poll::Ready(None)
    }
}

impl State {
    /// Makes a receive the lookout, if it has only to wait and is first in its line.
    #[inline]
    fn post_lookout(&mut self, wanted: Option<Id>, id: u16) -> Option<Id> {
        self.enrol_lookout();
        let is_open = |id: Id| (self.connections.get(id)).is_some_and(|each| each.error.is_none());
        if !self.settings.busy_poll
            || id >= CONTROL_ID
            || !wanted.is_none_or(is_open)
            || self.mailbox.is_awaited(wanted, id)
            || self.mailbox.has_letters(wanted, id)
        {
            return None;
        }
        let operation = self.operations.hold().ok()?;
        self.mailbox.lookout = Some(Lookout {
            operation,
            wanted,
            id,
            message: None,
        });
        self.kick |= self.sleeper.is_some();
        Some(operation)
    }

    /// Whether the lookout is next for such a message.
    #[inline]
    pub(super) fn is_for_lookout(&self, source: Option<Id>, id: u16) -> bool {
        self.mailbox.lookout.as_ref().is_some_and(|lookout| {
            let is_next = match lookout.wanted {
                None => source.is_none() || !self.mailbox.is_awaited(source, id),
                wanted => wanted == source,
            };
            lookout.id == id && lookout.message.is_none() && is_next
        })
    }

    /// Puts the lookout, if there is one, in the table.
    #[inline]
    pub fn enrol_lookout(&mut self) {
        if self.mailbox.lookout.is_some() {
            self.enrol();
        }
    }
}
