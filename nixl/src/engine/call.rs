//! The caller's side of an operation: its deadline, its error, and the return of its buffer.

use std::mem;
use std::time::Instant;

use bytes::Bytes;
use memory::engine::{Held, RawBuffer, Settler};
use memory::{Error, ErrorKind, Result};
use proto::Operation;
use rustc_hash::FxHashMap;

use crate::completions::{Ticket, Value};
use crate::queues::OpUpdate;

/// Range lists, and the operations that something has happened to. Any other is never here.
#[derive(Default)]
pub(super) struct Calls(FxHashMap<Ticket, Call>);

#[derive(Default)]
pub(super) struct Call {
    pub(super) life: Operation<Error>,
    /// To send once the transfer has succeeded.
    pub(super) notice: Option<Bytes>,
    /// The caller has the error, and the buffer is in quarantine.
    pub(super) reported: Option<(Settler, Held)>,
    list: Option<Box<List>>,
}

/// How far the runs of a range list have got.
struct List {
    runs: usize,
    bytes: usize,
    /// The buffers of those that have settled.
    settled: Vec<RawBuffer>,
    has_failed: bool,
}

/// A notification that waits for room in the peer's window.
pub(super) struct PendingNotif {
    pub(super) ticket: Ticket,
    pub(super) bytes: Bytes,
    /// The buffer of the transfer that it announces.
    pub(super) value: Value,
}

impl Call {
    /// The size of the whole transfer, of which a run has `bytes`.
    pub(super) fn bytes(&self, bytes: usize) -> usize {
        self.list.as_ref().map_or(bytes, |list| list.bytes)
    }

    /// Takes in a run that has settled. Returns the transfer's result and buffer if it was the last.
    pub(super) fn join(
        &mut self,
        result: Result<()>,
        buffer: RawBuffer,
    ) -> Option<(Result<()>, RawBuffer)> {
        let Some(list) = &mut self.list else {
            return Some((result, buffer));
        };
        if let Err(error) = result {
            list.has_failed = true;
            self.life.fail(error, Instant::now());
        }
        list.settled.push(buffer);
        if list.settled.len() < list.runs {
            return None;
        }
        let error = self.life.error().filter(|_| list.has_failed).cloned();
        let buffer = RawBuffer::bundle(mem::take(&mut list.settled));
        Some((error.map_or(Ok(()), Err), buffer))
    }
}

impl Calls {
    /// Has the operation end only once this many runs have.
    pub(super) fn open_list(&mut self, ticket: Ticket, runs: usize, bytes: usize) {
        self.0.entry(ticket).or_default().list = Some(Box::new(List {
            runs,
            bytes,
            settled: Vec::with_capacity(runs),
            has_failed: false,
        }));
    }

    #[inline]
    pub(super) fn get_mut(&mut self, ticket: Ticket) -> Option<&mut Call> {
        self.0.get_mut(&ticket)
    }

    #[inline]
    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Call> {
        (!self.0.is_empty()).then(|| self.0.remove(&ticket))?
    }

    /// Once an operation has an error, nothing more is posted for it.
    #[inline]
    pub(super) fn error(&self, ticket: Ticket) -> Option<&Error> {
        self.0.get(&ticket)?.life.error()
    }

    /// Whether it has failed or lost its future.
    pub(super) fn is_given_up(&self, ticket: Ticket) -> bool {
        (self.0.get(&ticket)).is_some_and(|call| !call.life.is_in_flight())
    }

    #[cold]
    pub(super) fn fail(&mut self, ticket: Ticket, error: &Error) {
        let life = &mut self.0.entry(ticket).or_default().life;
        life.fail(error.clone(), Instant::now());
    }

    pub(super) fn update(&mut self, ticket: Ticket, update: OpUpdate) {
        let call = self.0.entry(ticket).or_default();
        match update {
            OpUpdate::Deadline(deadline) => call.life.set_deadline(Some(deadline)),
            OpUpdate::Notify { bytes, .. } => call.notice = Some(bytes),
            OpUpdate::Abandon => call.life.abandon(Instant::now()),
            OpUpdate::Cancel => {
                let error = Error::new(ErrorKind::Cancelled, "the operation was cancelled");
                self.fail(ticket, &error);
            }
        }
    }
}
