//! Reads that failed or were given up, and whose blocks the engine may still hold.

use std::sync::Mutex;

use memory::engine::lock;

use super::engine::Read;
use crate::{Exposed, Failure, Piece, Place, Result};

/// Only the engine knows when it will never let go of a piece, and it says so only to the read.
pub(super) struct Unsettled<P: Place>(Mutex<Vec<Ending<P>>>);

enum Ending<P: Place> {
    GivenUp(Read<P>),
    Failed(Failure<Piece<Exposed, P>>),
}

struct PendingRead<'a, P: Place> {
    read: Option<Read<P>>,
    unsettled: &'a Unsettled<P>,
}

impl<P: Place> Unsettled<P> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Awaits `read`, and keeps it if it fails or this future is dropped once polled.
    pub async fn run(&self, read: Read<P>) -> Result<()> {
        let mut running = PendingRead {
            read: None,
            unsettled: self,
        };
        let outcome = running.read.insert(read).await;
        running.read = None;
        outcome.map(drop).map_err(|failure| {
            let error = failure.error().clone();
            lock(&self.0).push(Ending::Failed(failure));
            error
        })
    }

    /// Waits for the engine to let go of every piece. `None` means that it never will.
    pub async fn settled(self) -> Option<()> {
        let endings = std::mem::take(&mut *lock(&self.0));
        for ending in endings {
            let failure = match ending {
                Ending::GivenUp(read) => read.await.err(),
                Ending::Failed(failure) => Some(failure),
            };
            if let Some(failure) = failure {
                failure.buffer().await?;
            }
        }
        Some(())
    }
}

impl<P: Place> Drop for PendingRead<'_, P> {
    fn drop(&mut self) {
        if let Some(read) = self.read.take() {
            lock(&self.unsettled.0).push(Ending::GivenUp(read));
        }
    }
}
