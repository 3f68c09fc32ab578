//! What a prepared transfer keeps between its jobs.

use memory::engine::Selection;

use crate::native::{Direction, Request};

/// The requests of a prepared transfer.
pub(in crate::engine) struct Plan {
    pub(in crate::engine) direction: Direction,
    pub(in crate::engine) pool: u64,
    pub(in crate::engine) local: Selection,
    /// With the bytes of each. There are none if either side is not registered.
    pub(in crate::engine) requests: Vec<(Request, usize)>,
    /// Whether one has several descriptors.
    pub(in crate::engine) is_scattered: bool,
}

impl Plan {
    /// Whether `local` has the bytes of its pool that it was made for.
    #[inline]
    pub(in crate::engine) fn is_for(&self, local: &Selection) -> bool {
        let flat = |it: &Selection| Some((it.flat_offset()?, it.len()));
        flat(local).is_some_and(|it| Some(it) == flat(&self.local))
            || local.has_same_bytes(&self.local)
    }
}
