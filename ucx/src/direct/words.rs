//! Reaching a mapped pool in place: atomic operations, and its addresses.

use std::ptr::NonNull;

use memory::Result;
use memory::engine::Segment;

use super::{Direct, Mapping};
use crate::update::Update;
use crate::wire::Refusal;

impl Direct {
    /// Where a region of the layout starts, if it is host memory.
    pub fn region(&self, region: usize) -> Option<NonNull<u8>> {
        let Mapping::Host(mapping) = &self.mapping else {
            return None;
        };
        let start = Segment {
            region,
            ..Segment::default()
        };
        NonNull::new(mapping.address(start))
    }

    /// Like a copy, one that overlaps a revocation is reported as stale afterwards.
    ///
    /// # Safety
    /// `word` lies in the pool's layout and has the update's size, and the mapping is writable.
    pub unsafe fn atomic(&self, word: Segment, update: Update) -> Result<u64> {
        let Mapping::Host(mapping) = &self.mapping else {
            return Err(Refusal::Unsupported.error());
        };
        self.check()?;
        // SAFETY: the caller's promise, and no reference into a mapping exists.
        let found = unsafe { update.apply(mapping.address(word)) };
        self.check()?;
        found.ok_or_else(|| Refusal::OutOfRange.error())
    }
}
