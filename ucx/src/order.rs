//! Ordering operations, and waiting for all of them.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use memory::Result;

use crate::endpoint::Endpoint;
use crate::engine::{Ticket, Tickets};
use crate::worker::Worker;

/// A flush of every endpoint. It resolves when all have ended, to the first error if any failed.
///
/// # Cancel safety
/// Dropping the future, or its timing out, stops only the waiting.
#[must_use = "the operation has started, but its result would be lost"]
pub struct FlushAll {
    tickets: Tickets,
}

impl Endpoint {
    /// Starts this endpoint's later gets, puts and atomics only when its earlier ones have ended,
    /// on whichever paths they take. It does not wait, and does not order messages.
    ///
    /// If an earlier one fails while later ones are held back, those fail with `Cancelled` and
    /// change nothing. One that was refused at once, such as for its range, holds nothing back.
    ///
    /// # Errors
    /// The endpoint's, if it has ended.
    #[doc(alias = "ucp_worker_fence")]
    pub fn fence(&self) -> Result<()> {
        self.lock().fence(self.connection)
    }
}

impl Worker {
    /// Does [`Endpoint::flush`] on every open endpoint, so one frozen peer holds it up.
    #[doc(alias = "ucp_worker_flush_nbx")]
    pub fn flush(&self) -> FlushAll {
        let mut state = self.lock();
        let open = state
            .connections
            .select(|each| each.life.has_opened() && each.life.error().is_none());
        let admitted = Ticket::ready(state.admit(), None);
        let flushes = open.into_iter().map(|id| state.flush(id)).collect();
        let tickets = Tickets::new(flushes, admitted);
        FlushAll { tickets }
    }
}

impl FlushAll {
    /// Fails with `TimedOut` unless it is done within `limit` from now.
    pub fn timeout(self, limit: Duration) -> Self {
        self.tickets.set_timeout(limit);
        self
    }
}

impl Future for FlushAll {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.tickets.poll(context)
    }
}

memory::impl_debug!(FlushAll);
