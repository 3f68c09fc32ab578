//! A peer's memory mapped into this process, and the means to copy to and from it.
//!
//! [`Mapping`] is the seam: a new kind of memory implements it and joins [`Direct::open`].

mod atomic;
mod gate;
mod host;
mod threads;

use std::ops::Range;

use memory::engine::{RawBuffer, RawPool, Segment, Selection};
use memory::{Error, ErrorKind, Location, Result};

use crate::wire::{Grant, Refusal, Share};
pub(crate) use gate::Gate;
use gate::Pass;
use host::HostMapping;
pub(crate) use threads::{Job, Threads};

/// Which way a transfer goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Direction {
    #[default]
    Get,
    Put,
}

/// A whole transfer: a buffer, and as many bytes of the mapped pool.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub direction: Direction,
    pub local: &'a RawBuffer,
    pub remote: &'a Selection,
}

/// A mapped pool. Dropping it unmaps it.
pub(crate) trait Mapping: Send + Sync {
    /// Whether it can copy to and from memory at `local`.
    fn reaches(&self, local: Location) -> bool;

    /// The size of the pieces in which `threads` copy threads should take `batch`, or `None` if it
    /// is so quick that the caller should copy it.
    fn piece_bytes(&self, batch: Batch<'_>, threads: usize) -> Option<usize>;

    /// Where a segment of the pool is, if the processor can reach it.
    fn address(&self, _segment: Segment) -> Option<*mut u8> {
        None
    }

    /// Copies the bytes `range` of `batch`, and returns when other threads can see them.
    ///
    /// # Safety
    /// The selection is of the mapped pool's layout, the mapping reaches the buffer, and the target
    /// is writable.
    unsafe fn copy(&self, batch: Batch<'_>, range: Range<usize>) -> Result<()>;
}

/// A mapping, with the owner's leave to use it.
pub(crate) struct Direct {
    pub mapping: Box<dyn Mapping>,
    /// Dropped last: its going tells the owner that the mapping has gone.
    pass: Pass,
}

/// How a peer on this host can map `pool`.
pub(crate) fn share(pool: &RawPool) -> Option<Share> {
    pool.shared().map(|memory| Share::Host {
        memory: memory.handle(),
        base: memory.start().addr().get() as u64,
    })
}

impl Direct {
    /// Maps what `grant` offers to `holder`.
    pub fn open(grant: &Grant, holder: u64) -> Result<Self> {
        let Some((gate, share)) = &grant.direct else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the owner offers no mapping: its pool is not from Pool::exposed, or its TLS \
                 setting excludes shared memory",
            ));
        };
        let pass = Pass::open(gate, holder)?;
        let mapping = match share {
            Share::Host { memory, base } => Box::new(HostMapping::open(grant, memory, *base)?),
        };
        Ok(Self { mapping, pass })
    }

    /// Copies the bytes `range` of `batch`. The owner cannot stop a copy, so one that overlaps a
    /// revocation is reported as stale afterwards.
    ///
    /// # Safety
    /// As for [`Mapping::copy`].
    pub unsafe fn copy(&self, batch: Batch<'_>, range: Range<usize>) -> Result<()> {
        let check = || match self.pass.is_valid() {
            true => Ok(()),
            false => Err(Refusal::Stale.error()),
        };
        check()?;
        // SAFETY: the caller's promise.
        unsafe { self.mapping.copy(batch, range) }?;
        check()
    }
}
