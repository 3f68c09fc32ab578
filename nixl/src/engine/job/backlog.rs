//! The order of descriptors, where a pool has many regions.
//!
//! NIXL finds a descriptor's registration by bisection if it ranks below the one before, and
//! otherwise by walking on from that one's. In the caller's order, a transfer of tensors would take
//! time for their number squared. So a request takes pieces that are neighbours here, and lists
//! them by falling rank there.

use std::cmp::Reverse;

use crate::native::Desc;

/// Up to this many regions, the walk costs less than the sorting.
pub(super) const FEW_REGIONS: usize = 512;
const LOOK_AHEAD: usize = 1 << 16;

/// Local and remote descriptors that have been taken from a transfer's segments and not yet posted.
#[derive(Default)]
pub(in crate::engine) struct Backlog(Vec<(Desc, Desc)>);

impl Backlog {
    /// Takes one request's pieces, within these limits. `rest` is looked at only if the backlog is
    /// empty, and is then all that is left of the transfer.
    pub(super) fn take(
        &mut self,
        rest: impl Iterator<Item = (Desc, Desc)>,
        (mut room, descriptors): (usize, usize),
        remote_regions: usize,
    ) -> Vec<(Desc, Desc)> {
        if self.0.is_empty() {
            self.0.extend(rest.take(LOOK_AHEAD));
            (self.0).sort_unstable_by_key(|(near, _)| Reverse(near.rank()));
        }
        let mut pieces = Vec::new();
        while room > 0
            && pieces.len() < descriptors
            && let Some((near, far)) = self.0.pop()
        {
            let len = near.len.min(room);
            let tail = |desc: Desc| Desc {
                address: desc.address + len,
                len: desc.len - len,
                ..desc
            };
            (self.0).extend((len < near.len).then(|| (tail(near), tail(far))));
            pieces.push((Desc { len, ..near }, Desc { len, ..far }));
            room -= len;
        }
        if remote_regions > FEW_REGIONS {
            pieces.sort_unstable_by_key(|(_, far)| Reverse(far.rank()));
        }
        pieces
    }
}
