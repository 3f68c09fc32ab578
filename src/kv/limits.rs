use crate::{Error, ErrorKind, Result};

/// The longest key, exchange name or model name, in bytes.
pub const MAX_NAME_BYTES: usize = 256;
/// The longest notification, label or credential, in bytes.
pub const MAX_NOTIFICATION_BYTES: usize = 4096;
/// The longest payload of an offer, in bytes.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 10;
/// The most groups in one exchange.
pub const MAX_GROUPS: usize = 32;
/// The most offers held at one peer, and reservations that watch it. Further ones wait their turn.
pub const MAX_PEER_HOLDS: usize = 4096;
/// The most blocks in one pull or push.
pub const MAX_TRANSFER_BLOCKS: usize = 1 << 20;
/// The most bytes of a pull that come with the producer's answer, on the control connection.
pub const MAX_INLINE_BYTES: usize = 32 << 10;
/// The most operations that run towards one peer at once. Further ones wait their turn.
pub const MAX_PEER_OPERATIONS: usize = 1024;
/// The most notifications kept for keys that nobody awaits yet. Further senders wait.
pub const MAX_EARLY_NOTIFICATIONS: usize = 4096;

pub(super) fn at_most(what: &str, size: usize, limit: usize) -> Result<()> {
    if size > limit {
        let text = format!("{what} is {size}, and at most {limit} is allowed");
        return Err(Error::new(ErrorKind::LimitReached, text));
    }
    Ok(())
}
