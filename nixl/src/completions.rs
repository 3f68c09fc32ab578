//! Where the engine leaves each operation's outcome for its future.

use std::any::Any;
use std::mem;
use std::task::Waker;

use memory::engine::{Returned, settlement};
use memory::{Error, ErrorKind, Result};

use crate::connection_info::shut_down;

/// All that a future holds of its operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket {
    index: u32,
    generation: u32,
}

pub(crate) struct Outcome {
    pub(crate) result: Result<()>,
    pub(crate) value: Value,
}

pub(crate) enum Value {
    None,
    Buffer(Returned),
    Handle(Box<dyn Any + Send>),
}

/// Whatever leaves a slot may run user code when dropped or woken, so it is handed to the caller,
/// who does that after unlocking.
#[derive(Default)]
pub(crate) struct CompletionTable {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// The errors of deliveries that nobody saw, each with its connection.
    pub(crate) undelivered: Vec<(u64, Error)>,
}

#[derive(Default)]
struct Slot {
    generation: u32,
    open: bool,
    outcome: Option<Outcome>,
    waker: Option<Waker>,
    abandoned: bool,
    /// If it has been abandoned, the connection on which it delivers a notification or a write.
    delivers: Option<u64>,
    /// A notification is on its way to the engine, and the outcome must wait for it.
    held: bool,
}

impl Value {
    pub(crate) fn into_handle<T: 'static>(self) -> Option<T> {
        match self {
            Self::Handle(handle) => handle.downcast().ok().map(|handle| *handle),
            _ => None,
        }
    }

    /// The buffer, or one that never comes if the engine could not give it back.
    #[inline]
    pub(crate) fn into_buffer(self) -> Returned {
        match self {
            Self::Buffer(returned) => returned,
            _ => Returned::Later(settlement().1),
        }
    }
}

impl CompletionTable {
    #[inline]
    pub(crate) fn open(&mut self) -> Ticket {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        slot.open = true;
        Ticket {
            index,
            generation: slot.generation,
        }
    }

    /// Returns the task to wake, or the outcome if nobody wants it.
    #[inline]
    pub(crate) fn complete(
        &mut self,
        ticket: Ticket,
        outcome: Outcome,
    ) -> Result<Option<Waker>, Outcome> {
        match self.get(ticket) {
            Some(slot) if slot.held || !slot.abandoned => {
                slot.outcome = Some(outcome);
                Ok(slot.waker.take())
            }
            Some(slot) => {
                let delivers = slot.delivers;
                slot.outcome = None;
                self.record_unseen(delivers, &outcome);
                self.close(ticket);
                Err(outcome)
            }
            None => Err(outcome),
        }
    }

    #[cold]
    fn record_unseen(&mut self, delivers: Option<u64>, outcome: &Outcome) {
        use ErrorKind::{Cancelled, Closed, PeerLost, Stale};
        // These are what the user or the peer has asked for, or the connection's own end.
        if let (Some(connection), Err(error)) = (delivers, &outcome.result)
            && !matches!(error.kind(), Cancelled | Closed | PeerLost | Stale)
        {
            self.undelivered.push((connection, error.clone()));
        }
    }

    /// Whether the engine has yet to give the outcome.
    pub(crate) fn is_pending(&mut self, ticket: Ticket) -> bool {
        self.get(ticket).is_some_and(|slot| slot.outcome.is_none())
    }

    pub(crate) fn is_ready(&mut self, ticket: Ticket) -> bool {
        self.get(ticket)
            .is_some_and(|slot| !slot.held && slot.outcome.is_some())
    }

    /// Takes the outcome, or else swaps `waker` with the stored one.
    #[inline]
    pub(crate) fn take(&mut self, ticket: Ticket, waker: &mut Option<Waker>) -> Option<Outcome> {
        let slot = self.get(ticket)?;
        if slot.held || slot.outcome.is_none() {
            mem::swap(&mut slot.waker, waker);
            return None;
        }
        self.close(ticket);
        self.slots[ticket.index as usize].outcome.take()
    }

    /// Like `take`, for a future that is being dropped.
    pub(crate) fn abandon(
        &mut self,
        ticket: Ticket,
        delivers: Option<u64>,
        waker: &mut Option<Waker>,
    ) -> Option<Outcome> {
        let slot = self.get(ticket)?;
        slot.abandoned = true;
        slot.delivers = delivers;
        let outcome = self.take(ticket, waker)?;
        self.record_unseen(delivers, &outcome);
        Some(outcome)
    }

    pub(crate) fn hold(&mut self, ticket: Ticket) {
        if let Some(slot) = self.get(ticket) {
            slot.held = true;
        }
    }

    /// Ends a hold. An outcome that had come meanwhile is taken out, to be completed again.
    pub(crate) fn resume(&mut self, ticket: Ticket) -> Option<Outcome> {
        let slot = self.get(ticket)?;
        slot.held = false;
        slot.outcome.take()
    }

    /// Fails whatever the engine has left unfinished, and returns the tasks to wake.
    pub(crate) fn fail_all(&mut self) -> Vec<Waker> {
        let open = self.slots.iter_mut().filter(|slot| slot.open);
        let unfinished = open.filter(|slot| slot.outcome.is_none());
        let fail = |slot: &mut Slot| {
            slot.outcome = Some(Outcome {
                result: Err(shut_down()),
                value: Value::None,
            });
            slot.waker.take()
        };
        unfinished.filter_map(fail).collect()
    }

    #[inline]
    fn get(&mut self, ticket: Ticket) -> Option<&mut Slot> {
        Some(&mut self.slots[ticket.index as usize])
            .filter(|slot| slot.generation == ticket.generation)
    }

    /// The caller sees to its outcome.
    #[inline]
    fn close(&mut self, ticket: Ticket) {
        let slot = &mut self.slots[ticket.index as usize];
        slot.generation = ticket.generation.wrapping_add(1);
        (slot.open, slot.abandoned, slot.held) = (false, false, false);
        (slot.waker, slot.delivers) = (None, None);
        self.free.push(ticket.index);
    }
}
