//! The one part of a UCX worker address on which releases disagree.
//!
//! A loopback device's address names the host and the network namespace. UCX 1.22, which came with
//! NIXL 1.4, cut the namespace from 8 bytes to 4. The newer side still finds the older one reachable
//! and connects. The older side reads past the address, finds no way back, and crashes as it fails
//! an endpoint that has no lanes.

/// Flags, an address family, the host's id, and the low half of the namespace's.
const COMMON_BYTES: usize = 14;
const LOOPBACK_FLAG: u8 = 1;
/// Set in the last byte of the host's id if a namespace follows.
const NAMESPACE_FLAG: u8 = 0x80;
/// What follows the common bytes: the checksum of the name `tcp`, after the rest of the namespace.
const NEW: &[u8] = b"\xcf\x19";
const OLD: &[u8] = b"\0\0\0\0\xcf\x19";

/// If `peer` has the loopback device of `own` in the other form, changes it to one of another host,
/// so that UCX chooses among the other devices. Returns why.
pub fn hide_mismatched_loopback(own: &[u8], peer: &mut [u8]) -> Option<&'static str> {
    let forms = [(NEW, OLD, PEER_IS_OLDER), (OLD, NEW, PEER_IS_NEWER)];
    forms.into_iter().find_map(|(ours, theirs, cause)| {
        let device = own.windows(COMMON_BYTES + ours.len()).find(|it| {
            it[0] == LOOPBACK_FLAG && it[9] & NAMESPACE_FLAG != 0 && it.ends_with(ours)
        })?;
        let wanted = [&device[..COMMON_BYTES], theirs].concat();
        let start = peer.windows(wanted.len()).position(|it| it == wanted)?;
        peer[start + 2] ^= 1;
        Some(cause)
    })
}

const PEER_IS_OLDER: &str =
    "the peer's UCX is 1.21 or older, as in NIXL 1.3, and this side's is newer";
const PEER_IS_NEWER: &str =
    "this side's UCX is 1.21 or older, as in NIXL 1.3, and the peer's is newer";
