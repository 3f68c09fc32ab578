//! In place of the engine's `peer_memory` module.

use std::ops::Range;

use memory::engine::{RawBuffer, Selection};
use memory::{Error, ErrorKind, Result};
use nixl_sys::system;

use crate::format::control::Share;
use crate::format::envelope::Keys;

/// Every pool has one region.
pub(crate) struct PeerMemory {
    owner: usize,
    start: usize,
}

impl PeerMemory {
    /// Half of the keys are left to NIXL.
    pub(crate) fn open(_share: &Share, keys: &Keys) -> Result<Self> {
        let start = keys.regions[0].0;
        let owner = system::owner_of(start).filter(|_| fastrand::bool());
        let memory = owner.map(|owner| Self { owner, start });
        memory.ok_or_else(|| Error::new(ErrorKind::NotFound, "cannot map the peer's memory"))
    }

    pub(crate) unsafe fn read(
        &self,
        target: &RawBuffer,
        source: &Selection,
        range: Range<usize>,
    ) -> Result<()> {
        sim::count("direct copies");
        let pairs = target.segments(range.clone()).pair(source.segments(range));
        let pieces = pairs.map(|(near, far)| {
            let local = target.address(near).expose_provenance();
            (local, self.start + far.offset, near.len)
        });
        let is_read = system::read_process(self.owner, pieces);
        (is_read.then_some(()))
            .ok_or_else(|| Error::new(ErrorKind::PeerLost, "the peer's memory is gone"))
    }
}
