//! A neighbour's pool, read without NIXL.
//!
//! UCX's `cma` makes a system call for each descriptor. A pool in shared memory needs none once it is
//! mapped, and any other takes one for many descriptors.

use std::ops::Range;

use memory::Result;
use memory::engine::{HostMapping, ProcessMemory, RawBuffer, Selection};

use crate::format::control::Share;
use crate::format::envelope::Keys;

pub(crate) enum PeerMemory {
    Mapped(HostMapping),
    Process(ProcessMemory),
}

impl PeerMemory {
    pub(crate) fn open(share: &Share, keys: &Keys) -> Result<Self> {
        let starts = keys.regions.iter().map(|&(start, _)| start as u64);
        match *share {
            Share::Mapped { ref memory, base } => {
                HostMapping::open((memory, base), &keys.geometry, starts, false).map(Self::Mapped)
            }
            Share::Process(owner) => ProcessMemory::open(owner, starts).map(Self::Process),
        }
    }

    /// Copies the bytes `range` of `source` to those of `target`. As with `cma`, they are the pool's
    /// only if its agent's beacon is still lit afterwards.
    ///
    /// # Safety
    ///
    /// `source` is of the pool's geometry, and `target` is writable host memory.
    #[inline]
    pub(crate) unsafe fn read(
        &self,
        target: &RawBuffer,
        source: &Selection,
        range: Range<usize>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Mapped(mapping) => mapping.copy(target, source, range, false),
                Self::Process(process) => process.copy(target, source, range)?,
            }
        }
        Ok(())
    }
}
