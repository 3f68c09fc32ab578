//! What a peer's handles share with the engine.

use std::ffi::CString;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use memory::{Error, ErrorKind};

use crate::info::Transport;

/// One connection to a peer, or one piece of storage. It outlives the engine's record of it.
#[derive(Debug)]
pub(crate) struct ConnectionInfo {
    pub(crate) id: u64,
    pub(crate) name: String,
    /// What NIXL calls the peer. No two incarnations share one, so an old incarnation that still has
    /// transfers in flight, or whose metadata failed to load, never stands in a new one's way.
    pub(crate) alias: CString,
    /// `None` for a plain NIXL agent and for storage.
    pub(crate) incarnation: Option<u64>,
    pub(crate) transport: OnceLock<Transport>,
    /// The first error, which refuses all new work.
    pub(crate) error: OnceLock<Error>,
    /// The failure of a notification or write that nobody awaited.
    pub(crate) undelivered: OnceLock<Error>,
    /// The total cost of its notifications that have left the agent's queue.
    pub(crate) consumed: AtomicU64,
}

impl ConnectionInfo {
    pub(crate) fn transport(&self) -> Transport {
        self.transport.get().copied().unwrap_or(Transport::Unknown)
    }

    #[cold]
    pub(crate) fn error(&self, kind: ErrorKind, message: impl Into<String>) -> Error {
        Error::new(kind, message).with_peer(&self.name)
    }

    /// Why no endpoint could be made. `mismatch` says which side is older, if that ruled loopback out.
    #[cold]
    pub(crate) fn unreachable(&self, mismatch: Option<&str>) -> Error {
        let Some(mismatch) = mismatch else {
            let message = "cannot reach the peer: it has gone, or the two share no transport";
            return self.error(ErrorKind::PeerLost, message);
        };
        let message = format!(
            "{mismatch}: a connection over loopback would crash the older one, and they share no other device. Use the same NIXL on both sides, or allow both another device in UCX_NET_DEVICES"
        );
        self.error(ErrorKind::Unsupported, message)
    }

    /// The result of its close.
    pub(crate) fn closed(&self) -> Result<(), Error> {
        self.undelivered.get().cloned().map_or(Ok(()), Err)
    }

    /// Why it takes no more work.
    #[cold]
    pub(crate) fn ended(&self) -> Error {
        self.error.get().cloned().unwrap_or_else(shut_down)
    }

    /// The same, for a prepared transfer, which no later connection can carry.
    #[cold]
    pub(crate) fn outlived(&self) -> Error {
        let cause = self.ended();
        if cause.kind() != ErrorKind::PeerLost {
            return cause;
        }
        Error::new(
            ErrorKind::Stale,
            format!(
                "the transfer was prepared for a connection that has ended, so prepare it again on a new one: {cause}"
            ),
        )
    }
}

#[cold]
pub(crate) fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "the agent has shut down")
}
