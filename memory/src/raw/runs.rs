//! The transfers of a range list's runs, joined into one.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::raw_buffer::RawBuffer;
use crate::buffer::{Buffer, Convert, Leased, from_raw, into_raw};
use crate::error::{Error, Result};
use crate::failure::Failure;
use crate::ranges::{RangeList, RemoteMemory, Run};

/// A run's share of a lease. It keeps the blocks leased, whatever becomes of the lease itself.
#[derive(Debug)]
pub struct Share(pub RawBuffer);

/// An engine's transfer of one run.
pub trait RunTransfer: Future<Output = Result<Share, Failure<Share>>> + Unpin {
    /// Makes it resolve soon.
    fn cancel(&self);
}

/// Resolves once every run has. The first failure cancels the rest, and the leases come back when
/// every share has.
#[derive(Debug)]
pub struct Runs<B, T> {
    leases: Option<Vec<B>>,
    running: VecDeque<T>,
    error: Option<Error>,
    unsettled: Vec<Failure<Share>>,
}

impl Buffer for Share {}

impl Convert for Share {
    fn into_raw(self) -> RawBuffer {
        self.0
    }

    unsafe fn from_raw(raw: RawBuffer) -> Self {
        Self(raw)
    }
}

impl<B: Leased, T: RunTransfer> Runs<B, T> {
    /// Checks the whole list, with `admit` for each lease and key that it pairs, and only then has
    /// `start` begin each run.
    ///
    /// # Safety
    /// Each transfer resolves to the share of its run, which nothing else keeps, and writes it only
    /// if `B` is a `BufferMut` and `writes_remote` is false.
    pub unsafe fn start<K: RemoteMemory>(
        list: &RangeList<K>,
        leases: Vec<B>,
        writes_remote: bool,
        admit: impl FnMut(&K, &RawBuffer) -> Result<()>,
        start: impl FnMut(Run<'_, K>) -> T,
    ) -> Self {
        let raw: Vec<_> = leases.into_iter().map(into_raw).collect();
        let (running, error) = match list.runs(&raw, writes_remote, admit) {
            Ok(runs) => (runs.into_iter().map(start).collect(), None),
            Err(error) => (VecDeque::new(), Some(error)),
        };
        // SAFETY: they were `B`s, and are not used until their shares have come back.
        let leases = raw.into_iter().map(|raw| unsafe { from_raw(raw) });
        Self {
            leases: Some(leases.collect()),
            running,
            error,
            unsettled: Vec::new(),
        }
    }
}

impl<B, T: RunTransfer> Runs<B, T> {
    /// Why the list was refused, or has failed.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// Passes each run that is under way through `change`, such as to give it a deadline.
    #[must_use]
    pub fn map(mut self, change: impl FnMut(T) -> T) -> Self {
        self.running = self.running.into_iter().map(change).collect();
        self
    }

    /// Cancels each run that is under way.
    pub fn cancel(&self) {
        self.running.iter().for_each(T::cancel);
    }
}

impl<B: Leased, T: RunTransfer> Future for Runs<B, T> {
    type Output = Result<Vec<B>, Failure<Vec<B>>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        while let Some(run) = self.running.front_mut() {
            let result = ready!(Pin::new(run).poll(context));
            self.running.pop_front();
            if let Err(failure) = result {
                if self.error.is_none() {
                    self.error = Some(failure.error().clone());
                    self.cancel();
                }
                self.unsettled.push(failure);
            }
        }
        let leases = self.leases.take().expect("a transfer resolves once");
        let Some(error) = self.error.take() else {
            return Poll::Ready(Ok(leases));
        };
        let unsettled = std::mem::take(&mut self.unsettled);
        Poll::Ready(Err(Failure::settling_or_lost(error, async move {
            for failure in unsettled {
                failure.buffer().await?;
            }
            Some(leases)
        })))
    }
}
