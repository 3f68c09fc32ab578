use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, ErrorKind, Result};

/// What a worker or agent holds because it cannot yet prove the transport finished with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quarantined {
    operations: usize,
    bytes: usize,
}

/// Counts, logs and caps what a driver holds past its deadline. Clones share the counts.
#[derive(Clone, Debug)]
pub struct Quarantine(Arc<Counts>);

/// One entry of a [`Quarantine`], counted until it is dropped.
#[derive(Debug)]
pub struct Held {
    counts: Arc<Counts>,
    bytes: usize,
    logs: bool,
}

#[derive(Debug)]
struct Counts {
    operations: AtomicUsize,
    bytes: AtomicUsize,
    limit: usize,
}

impl Quarantined {
    /// The number of unsettled operations.
    pub fn operations(&self) -> usize {
        self.operations
    }

    /// The size of their buffers.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether everything has settled.
    pub fn is_empty(&self) -> bool {
        self.operations == 0
    }
}

impl std::iter::Sum for Quarantined {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            operations: sum.operations + part.operations,
            bytes: sum.bytes + part.bytes,
        })
    }
}

impl Quarantine {
    /// The default cap in bytes: 16 GiB.
    pub const DEFAULT_LIMIT: usize = 16 << 30;
    /// The cap on entries, however small they are.
    pub const MAX_OPERATIONS: usize = 1 << 16;

    /// An empty quarantine that is full at `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Counts {
            operations: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            limit,
        }))
    }

    /// Refuses new work while the quarantine is full.
    #[inline(always)]
    pub fn admit(&self) -> Result<()> {
        match self.is_empty() {
            true => Ok(()),
            false => self.check_limits(),
        }
    }

    /// Whether it holds nothing, as a fast path hopes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.operations.load(Relaxed) == 0
    }

    #[cold]
    fn check_limits(&self) -> Result<()> {
        let Quarantined { operations, bytes } = self.usage();
        if bytes < self.0.limit && operations < Self::MAX_OPERATIONS {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::LimitReached,
            format!(
                "the quarantine is full with {bytes} bytes of {operations} unsettled operations: end the peers that do not answer, or raise the limit"
            ),
        ))
    }

    /// Counts a buffer of `bytes` that has not settled.
    pub fn hold(&self, bytes: usize) -> Held {
        let mut held = self.hold_silently(bytes);
        held.logs = true;
        Self::log_held(bytes);
        held
    }

    /// The same, for a caller that holds a lock and so emits the two events later.
    pub fn hold_silently(&self, bytes: usize) -> Held {
        self.0.bytes.fetch_add(bytes, Relaxed);
        self.0.operations.fetch_add(1, Relaxed);
        Held {
            counts: self.0.clone(),
            bytes,
            logs: false,
        }
    }

    /// Logs that a buffer has entered the quarantine.
    pub fn log_held(bytes: usize) {
        tracing::warn!(
            bytes,
            "quarantined a buffer that the transport may still use"
        );
    }

    /// Logs that it has left.
    pub fn log_settled(bytes: usize) {
        tracing::info!(bytes, "a quarantined buffer has settled");
    }

    /// What is held now.
    #[inline]
    pub fn usage(&self) -> Quarantined {
        Quarantined {
            operations: self.0.operations.load(Relaxed),
            bytes: self.0.bytes.load(Relaxed),
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.counts.bytes.fetch_sub(self.bytes, Relaxed);
        self.counts.operations.fetch_sub(1, Relaxed);
        if self.logs {
            Quarantine::log_settled(self.bytes);
        }
    }
}
