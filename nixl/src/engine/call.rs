//! The caller's side of an operation: its deadline, its error, and the return of its buffer.

use std::time::{Duration, Instant};

use bytes::Bytes;
use memory::engine::{Held, RawBuffer, Returned, Settler, settlement};
use memory::{Error, ErrorKind, Result};

use super::context::{Context, Deferred};
use crate::completions::{Ticket, Value};
use crate::connection::Connection;
use crate::queues::OpUpdate;

const WARNING_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Call {
    pub(super) ticket: Ticket,
    deadline: Option<Instant>,
    /// To send once the transfer has succeeded.
    notice: Option<Bytes>,
    /// Since when it has been draining with no future, and when to say so next.
    abandoned: Option<(Instant, Instant)>,
    /// Whether it is stopped once it has been without a future for the drain timeout.
    drains: bool,
    /// Once set, nothing more is posted.
    pub(super) error: Option<Error>,
    /// The caller has the error, and the buffer is in quarantine.
    reported: Option<(Settler, Held)>,
}

/// A notification that waits for room in the peer's window.
pub(super) struct PendingNotif {
    pub(super) call: Call,
    pub(super) bytes: Bytes,
    /// The buffer of the transfer that it announces.
    pub(super) value: Value,
}

impl Call {
    #[inline]
    pub(super) fn new(ticket: Ticket) -> Self {
        Self {
            ticket,
            deadline: None,
            notice: None,
            abandoned: None,
            drains: true,
            error: None,
            reported: None,
        }
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.error.get_or_insert_with(|| error.clone());
    }

    pub(super) fn update(&mut self, cx: &mut Context, update: OpUpdate) {
        match update {
            OpUpdate::Deadline(deadline) => self.deadline = Some(deadline),
            OpUpdate::Notify(bytes, _) => self.notice = Some(bytes),
            OpUpdate::Cancel => self.fail(&Error::new(
                ErrorKind::Cancelled,
                "the operation was cancelled",
            )),
            OpUpdate::Abandon => {
                cx.now = Instant::now();
                self.abandoned = Some((cx.now, cx.now + WARNING_INTERVAL));
            }
        }
    }

    /// Has it go on without a future for as long as its connection does.
    pub(super) fn outlast_drain(&mut self) {
        self.drains = false;
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.abandoned.is_some()
    }

    /// Applies the deadlines, and returns the caller's own if that is still to come.
    pub(super) fn expire(
        &mut self,
        cx: &mut Context,
        connection: Option<&Connection>,
        what: &'static str,
    ) -> Option<Instant> {
        if self.error.is_some() {
            return None;
        }
        let peer = connection.map(|connection| connection.name.as_str());
        let mut late = self.deadline.is_some_and(|deadline| deadline <= cx.now);
        if let Some((since, warning)) = self.abandoned.as_mut().filter(|_| self.drains) {
            let waited = cx.now.saturating_duration_since(*since);
            late |= waited >= cx.settings.drain;
            if *warning <= cx.now {
                *warning = cx.now + WARNING_INTERVAL;
                let peer = peer.map(str::to_owned);
                cx.log(move || tracing::warn!(peer, ?waited, "a dropped {what} is still draining"));
            }
        }
        if late {
            let error = Error::new(ErrorKind::TimedOut, format!("the {what} timed out"));
            self.error = Some(peer.into_iter().fold(error, Error::with_peer));
        }
        self.deadline
    }

    /// Gives the caller the error now, if there is one, and quarantines the buffer.
    pub(super) fn report(&mut self, cx: &mut Context, bytes: usize) {
        if let (Some(error), None) = (&self.error, &self.reported) {
            let (settler, pending) = settlement();
            self.reported = Some((settler, cx.queues.quarantine.hold(bytes)));
            cx.complete(
                self.ticket,
                Err(error.clone()),
                Value::Buffer(Returned::Later(pending)),
            );
        }
    }

    /// Gives back the buffer of a call that has been reported.
    pub(super) fn into_settlement(self, buffer: RawBuffer) -> Deferred {
        Deferred::Settle(
            self.reported
                .map_or_else(|| settlement().0, |(settler, _)| settler),
            buffer,
        )
    }

    /// Gives back a buffer that has settled. If a notification is to follow, that takes it over.
    #[inline]
    pub(super) fn settle(
        mut self,
        cx: &mut Context,
        result: Result<()>,
        buffer: RawBuffer,
    ) -> Option<PendingNotif> {
        if self.reported.is_some() {
            cx.deferred.push(self.into_settlement(buffer));
            return None;
        }
        let value = Value::Buffer(Returned::Now(buffer));
        match self.notice.take() {
            Some(bytes) if result.is_ok() => {
                return Some(PendingNotif {
                    call: self,
                    bytes,
                    value,
                });
            }
            _ => cx.complete(self.ticket, result, value),
        }
        None
    }
}
