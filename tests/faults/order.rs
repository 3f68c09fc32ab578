//! What a stage tells its nodes: a verb, the link that it concerns, and arguments.

use memory::engine::wire::{Reader, Writer};

use crate::case::words;

words! {
    Verb {
        /// Makes a pool. Takes the case, a role, a board, the owner's pool and a port, and answers
        /// with a [`Card`].
        Prepare = "prepare",
        /// Connects to a card and, as the initiator, imports it.
        Join = "join",
        /// Keeps traffic going until `Stop`, or until an error other than a timeout.
        Start = "start",
        /// Waits for the result of every operation, and answers with the error that ended them.
        Stop = "stop",
        /// Does a few operations with no deadline.
        Burst = "burst",
        /// Waits until the connection is lost.
        Lost = "lost",
        /// Tries the descriptor and key of link 0 on this link.
        Stale = "stale",
        /// Does the case's fault to itself, and answers whether an operation was in flight.
        Act = "act",
        /// Starts a child process, and answers with its id.
        Spawn = "spawn",
        /// Revokes the export, checks the pool and paints it.
        Reclaim = "reclaim",
        /// Waits until every buffer is back.
        Settle = "settle",
        Close = "close",
        /// Waits for the quarantine to empty, and checks the canaries.
        Audit = "audit",
        Drop = "drop",
        /// Shuts the engine down and exits.
        Leave = "leave",
    }
}

/// The parts of an answer, or the text of a typed error.
pub type Answer = Result<Vec<Vec<u8>>, String>;

/// The indices of the answer to `Prepare`.
pub struct Card;

impl Card {
    /// A socket address, a worker address or an agent's metadata.
    pub const CONTACT: usize = 0;
    pub const DESCRIPTOR: usize = 1;
    /// Maps the pool behind the engine's back.
    pub const POOL: usize = 2;
    pub const PORT: usize = 3;
}

pub fn pack<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        Writer::new(&mut bytes).bytes(part);
    }
    bytes
}

pub fn unpack(bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut reader = Reader::new("order", bytes);
    std::iter::from_fn(|| reader.bytes().ok().map(Vec::from)).collect()
}

pub fn text(part: &[u8]) -> &str {
    str::from_utf8(part).unwrap()
}
