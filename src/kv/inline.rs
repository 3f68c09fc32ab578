//! Small pulls, whose bytes come with the producer's first answer, on the control connection.
//!
//! That is one round trip where a read by the engine takes two or three. The producer copies the bytes
//! while its offer cannot end, so they need no confirmation.

use std::any::Any;
use std::iter::zip;

use memory::engine::Copier;

use super::engine::Medium;
use super::limits::MAX_INLINE_BYTES;
use super::link::Link;
use super::message::{Grant, Pick, Wanted};
use super::node::Node;
use crate::{Exposed, Host, Location, Piece, Place, Result};

/// Whether a pull of `bytes` of these groups from the peer of `link` asks for them inline.
pub(super) fn suits(
    node: &Node,
    link: &Link,
    mut groups: impl Iterator<Item = usize>,
    bytes: usize,
) -> bool {
    // The control connection may be on a far slower network than RDMA is, and a test network's
    // faults are those of reads.
    let suits = |group: usize| {
        let medium = link.ways[group].medium;
        matches!(medium, Medium::Tcp | Medium::Mapped | Medium::Cma)
            && link.locations[group] == Location::Host
            && node.pools[group].raw().location() == Location::Host
    };
    bytes <= MAX_INLINE_BYTES && !node.is_path_forced && groups.all(suits)
}

/// Copies what is wanted of a grant, if that is all there and small. Otherwise the consumer gets
/// the grant, and finds any fault itself. The caller keeps the offer from ending meanwhile.
#[expect(unsafe_code)]
pub(super) fn gather(
    node: &Node,
    picks: &[Pick],
    grant: &Grant,
    wanted: &[Wanted],
) -> Option<Vec<u8>> {
    let mut bytes = Vec::<u8>::new();
    for ((pick, granted), wanted) in zip(zip(picks, &*grant.groups), wanted) {
        granted.extent.check_holds(&wanted.extent).ok()?;
        let pool = node.pools.get(pick.group)?.raw();
        let window = node.identity.shapes[pick.group].window(&wanted.extent);
        let mut blocks = pool.geometry().blocks(&granted.blocks).ok()?;
        blocks.set_window(&window.ok()?).ok()?;
        if granted.blocks.len() != wanted.blocks
            || blocks.len() > MAX_INLINE_BYTES - bytes.len()
            || pool.location() != Location::Host
        {
            return None;
        }
        bytes.reserve_exact(blocks.len());
        for segment in blocks.segments(0..blocks.len()) {
            let target = &mut bytes.spare_capacity_mut()[..segment.len];
            // SAFETY: the segment was checked against the pool, which is host memory and alive, and
            // no reference into it is made. The copy fills the bytes that the vector then gains.
            unsafe {
                let source = pool.address(segment);
                Copier::cached().copy(target.as_mut_ptr().cast(), source, segment.len);
                bytes.set_len(bytes.len() + segment.len);
            }
        }
    }
    (wanted.len() == picks.len()).then_some(bytes)
}

/// Fills `piece`, which is in host memory, with as many bytes.
pub(super) fn scatter<P: Place>(mut piece: Piece<Exposed, P>, bytes: &[u8]) -> Result<()> {
    let piece = (&mut piece as &mut dyn Any).downcast_mut::<Piece<Exposed, Host>>();
    piece.expect("only host memory suits").write(0, bytes)
}
