//! A peer's host memory, mapped here.

use std::ops::Range;

use super::copy::Copier;
use super::geometry::Geometry;
use super::raw_buffer::RawBuffer;
use super::segments::Segment;
use super::selection::Selection;
use super::shared::{ShareHandle, SharedMemory};
use crate::error::{Error, ErrorKind, Result};

/// A pool in another process's [`SharedMemory`]. Dropping it unmaps it.
#[derive(Debug)]
pub struct HostMapping {
    memory: SharedMemory,
    /// Where each region starts.
    offsets: Vec<usize>,
}

impl HostMapping {
    /// Maps the memory that its owner has at `base`, with the regions of `geometry` at `starts`.
    pub fn open(
        (handle, base): (&ShareHandle, u64),
        geometry: &Geometry,
        starts: impl Iterator<Item = u64>,
        writable: bool,
    ) -> Result<Self> {
        let memory = SharedMemory::open(handle, writable)?;
        let offsets = starts.enumerate().map(|(index, start)| {
            let last = memory.size().checked_sub(geometry.region_bytes(index));
            let offset = usize::try_from(start.checked_sub(base)?).ok()?;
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

    /// Copies the bytes `range` of `remote` to those of `local` or, if it `writes`, the other way.
    ///
    /// # Safety
    /// `remote` is of the pool's geometry, the buffer is on the host, and the target is writable.
    #[inline]
    pub unsafe fn copy(
        &self,
        local: &RawBuffer,
        remote: &Selection,
        range: Range<usize>,
        writes: bool,
    ) {
        let copier = Copier::new(remote.len());
        for (near, far) in local.segments(range.clone()).pair(remote.segments(range)) {
            let (here, there) = (local.address(near), self.address(far));
            // SAFETY: `open` proved that every region of the layout lies inside the mapping, and
            // the caller vouches for the rest.
            unsafe {
                match writes {
                    false => copier.copy(here, there, near.len),
                    true => copier.copy(there, here, near.len),
                }
            }
        }
    }
}
