//! Atomic operations on a mapped pool.

use memory::Result;
use memory::engine::Segment;

use super::{Direct, Mapping};
use crate::update::Update;
use crate::wire::Refusal;

impl Direct {
    /// Like a copy, one that overlaps a revocation is reported as stale afterwards.
    ///
    /// # Safety
    /// `word` lies in the pool's layout and has the update's size, and the mapping is writable.
    pub unsafe fn atomic(&self, word: Segment, update: Update) -> Result<u64> {
        let check = || self.pass.is_valid().then_some(()).ok_or(Refusal::Stale);
        let apply = || {
            let Mapping::Host(mapping) = &self.mapping else {
                return Err(Refusal::Unsupported);
            };
            check()?;
            // SAFETY: the caller's promise, and no reference into a mapping exists.
            let found =
                unsafe { update.apply(mapping.address(word)) }.ok_or(Refusal::OutOfRange)?;
            check().map(|()| found)
        };
        apply().map_err(Refusal::error)
    }
}
