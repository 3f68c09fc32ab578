//! A peer's host memory, mapped here.

use std::ops::Range;

use memory::engine::{Copier, Segment, ShareHandle, SharedMemory};
use memory::{Error, ErrorKind, Result};

use super::{Batch, Direction};
use crate::wire::Grant;

pub(super) struct HostMapping {
    memory: SharedMemory,
    /// Where each region starts.
    offsets: Vec<usize>,
}

impl HostMapping {
    pub fn open(grant: &Grant, handle: &ShareHandle, base: u64) -> Result<Self> {
        let memory = SharedMemory::open(handle, grant.descriptor.access.can_write())?;
        let offsets = grant.regions.iter().enumerate().map(|(index, region)| {
            let last = (memory.size()).checked_sub(grant.descriptor.geometry.region_bytes(index));
            let offset = usize::try_from(region.address.checked_sub(base)?).ok()?;
            (offset <= last?).then_some(offset)
        });
        let offsets = offsets.collect::<Option<_>>().ok_or_else(|| {
            let text = "the owner's regions lie outside its memory";
            Error::new(ErrorKind::Malformed, text)
        })?;
        Ok(Self { memory, offsets })
    }

    /// Where a segment of the pool's layout is.
    #[inline]
    pub fn address(&self, segment: Segment) -> *mut u8 {
        let offset = self.offsets[segment.region] + segment.offset;
        self.memory.start().as_ptr().wrapping_add(offset)
    }

    /// # Safety
    /// As for [`Direct::copy`](super::Direct::copy).
    #[inline]
    pub unsafe fn copy(&self, batch: Batch<'_>, range: Range<usize>) {
        let copier = Copier::new(batch.remote.len());
        let pairs = batch.local.segments(range.clone());
        for (local, remote) in pairs.pair(batch.remote.segments(range)) {
            let (here, there) = (batch.local.address(local), self.address(remote));
            // SAFETY: `open` proved that every region of the layout lies inside the mapping, and
            // the caller vouches for the rest.
            unsafe {
                match batch.direction {
                    Direction::Get => copier.copy(here, there, local.len),
                    Direction::Put => copier.copy(there, here, local.len),
                }
            }
        }
    }
}
