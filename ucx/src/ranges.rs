//! Gets and puts of range lists.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use memory::engine::{Geometry, RawBuffer, RemoteMemory, Run, RunTransfer, Runs, Share};
use memory::{BufferMut, Failure, Leased, RangeList, Result};

use crate::direct::Direction;
use crate::endpoint::Endpoint;
use crate::engine::Ticket;
use crate::future::Transfer;
use crate::remote::RemoteKey;

/// A get or put of a [`RangeList`] that is under way. It resolves to its leases.
///
/// # Cancel safety
/// As for [`Transfer`].
#[must_use = "the operation has started, but its result and leases would be lost"]
pub struct RangeTransfer<B> {
    runs: Runs<B, Transfer<Share>>,
    /// Ends the connection if the refusal of a put is dropped unread.
    refusal: Option<Ticket<()>>,
}

impl Endpoint {
    /// Fills the list's ranges of `leases` from its ranges of this endpoint's keys.
    pub fn get_ranges<B: Leased + BufferMut>(
        &self,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> RangeTransfer<B> {
        // SAFETY: the leases are writable.
        unsafe { self.start_ranges(Direction::Get, leases, list) }
    }

    /// Writes the list's ranges of `leases` to its ranges of this endpoint's keys. Success means
    /// that all have arrived. After a failure, any part of them may have.
    pub fn put_ranges<B: Leased>(
        &self,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> RangeTransfer<B> {
        // SAFETY: a put only reads the leases.
        unsafe { self.start_ranges(Direction::Put, leases, list) }
    }

    /// # Safety
    /// A get's leases are writable.
    unsafe fn start_ranges<B: Leased>(
        &self,
        direction: Direction,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> RangeTransfer<B> {
        let is_put = direction == Direction::Put;
        let admit = |key: &RemoteKey, lease: &RawBuffer| {
            let id = key.permits(&self.handle.shared, direction)?;
            self.lock()
                .route(self.connection, id, lease.pool())
                .map(drop)
        };
        let start = |run: Run<'_, RemoteKey>| {
            let remote = (run.key, &run.remote);
            // SAFETY: the caller's promise, and the ticket has the run's share.
            unsafe { self.start(direction, run.local, remote, |it| Transfer::new(it)) }
        };
        // SAFETY: the caller's promise, and each transfer resolves to its share.
        let runs = unsafe { Runs::start(list, leases, is_put, admit, start) };
        let refusal = runs.error().filter(|_| is_put).cloned();
        let refusal = refusal.map(|error| self.lock().refuse(Some(self.connection), error, None));
        RangeTransfer { runs, refusal }
    }
}

impl<B> RangeTransfer<B> {
    /// Fails with `TimedOut` unless it is done within `limit` from now.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.runs = self.runs.map(|run| run.timeout(limit));
        self
    }

    /// Fails with `Cancelled` unless it is done already. What has been sent stays sent.
    pub fn cancel(&self) {
        self.runs.cancel();
    }
}

impl<B: Leased> Future for RangeTransfer<B> {
    type Output = Result<Vec<B>, Failure<Vec<B>>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(mut refusal) = self.refusal.take() {
            _ = refusal.poll(context);
        }
        Pin::new(&mut self.runs).poll(context)
    }
}

memory::impl_debug!(RangeTransfer<B>);

impl RunTransfer for Transfer<Share> {
    fn cancel(&self) {
        Transfer::cancel(self);
    }
}

impl RemoteMemory for RemoteKey {
    fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    fn geometry(&self) -> &Geometry {
        &self.0.geometry
    }

    fn locate(&self, region: usize) -> (u64, u64) {
        (0, self.0.addresses[region])
    }
}
