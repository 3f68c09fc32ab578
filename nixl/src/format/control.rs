//! The messages that two agents of this crate exchange as NIXL notifications.
//!
//! They have no checksum, since they never leave the transport.

use std::os::fd::RawFd;

use memory::engine::wire::{Codec, NonZero, Reader, Writer, codec};
use memory::engine::{Process, ShareHandle};
use memory::{Access, Result};

use super::envelope::{Keys, Metadata, PROTOCOL};

/// A notification that starts otherwise is from a plain NIXL agent.
pub(crate) const MAGIC: &[u8; 8] = b"XFGDNXCT";
const VERSION: u8 = PROTOCOL as u8;

/// One end of one connection. A session of zero is not known yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct End {
    pub(crate) incarnation: u64,
    pub(crate) session: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Frame<'a> {
    pub(crate) from: End,
    pub(crate) to: End,
    pub(crate) message: Message<'a>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Message<'a> {
    Hello(Metadata),
    /// `consumed` is the total cost of the notifications that the sender's user has taken.
    Heartbeat {
        consumed: u64,
    },
    /// The sender's transfers have all settled, and it will start no more.
    Goodbye,
    Notify(&'a [u8]),
    Import {
        key: u64,
        export: u64,
    },
    Grant {
        key: u64,
        access: Access,
        keys: Keys,
        share: Option<Share>,
    },
    /// Takes a key back, or refuses an import.
    Revoke {
        key: u64,
    },
    /// The sender's transfers with the key have all settled.
    Release {
        key: u64,
    },
    /// A pool that later pulls will name as their destination.
    Target {
        target: u64,
        keys: Keys,
    },
    Forget {
        target: u64,
    },
    /// The two selections are the source's and the destination's. Only their layouts can check them.
    Pull {
        pull: u64,
        key: u64,
        target: u64,
        selections: &'a [u8],
    },
    Cancel {
        pull: u64,
    },
    /// No write of this pull can land any more.
    Done {
        pull: u64,
        verdict: Verdict,
    },
    /// The sender's lanes are all connected.
    Ready {
        /// Its descriptor of its beacon.
        beacon: RawFd,
        /// How many endpoints it had made to this agent before this connection's.
        sequence: u32,
        /// The fingerprints of its agent's sockets.
        sockets: Vec<u64>,
    },
    Ping(u64),
    /// The sender had not closed the connection when that ping came.
    Pong(u64),
    /// A goodbye from one whose endpoint has failed. Its bytes may still be in the sockets.
    Severed,
}

/// How a process on the owner's host can read a pool without NIXL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Share {
    /// One piece of shared memory, which the owner has at `base`, holds every region.
    Mapped {
        memory: ShareHandle,
        base: u64,
    },
    Process(Process),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Arrived,
    Cancelled,
    Stale,
    Forbidden,
    OutOfRange,
    Overloaded,
    Failed,
}

codec!(struct End { incarnation, session });
codec!(enum Share {
    1 => Mapped { memory, base },
    2 => Process(process),
});
impl NonZero for Share {}
codec!(enum Message<'a> {
    1 => Hello(metadata),
    2 => Heartbeat { consumed },
    3 => Goodbye,
    4 => Notify(bytes),
    5 => Import { key, export },
    6 => Grant { key, access, keys, share },
    7 => Revoke { key },
    8 => Release { key },
    9 => Target { target, keys },
    10 => Forget { target },
    11 => Pull { pull, key, target, selections },
    12 => Cancel { pull },
    13 => Done { pull, verdict },
    14 => Ready { beacon, sequence, sockets },
    15 => Ping(number),
    16 => Pong(number),
    17 => Severed,
});

impl<'a> Frame<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let reader = &mut Reader::new("control message", bytes);
        if reader.take(MAGIC.len())? != MAGIC {
            return Err(reader.malformed("it is of another format"));
        }
        let version = reader.u8()?;
        reader.check_version(version.into(), VERSION.into())?;
        let kind = reader.u8()?;
        let (from, to) = (reader.get()?, reader.get()?);
        let message = Message::decode_as(kind, reader)?;
        reader.finish()?;
        Ok(Self { from, to, message })
    }

    /// Replaces the contents of `bytes`.
    pub(crate) fn write(&self, bytes: &mut Vec<u8>) {
        bytes.clear();
        let writer = &mut Writer::new(bytes);
        writer.raw(MAGIC).u8(VERSION);
        writer.put(&self.from).put(&self.to).put(&self.message);
        // The message's kind goes before the two ends.
        bytes[MAGIC.len() + 1..][..2 * size_of::<End>() + 1].rotate_right(1);
    }
}

impl Codec<'_> for Metadata {
    fn encode(&self, writer: &mut Writer<'_>) {
        writer.raw(&self.to_bytes());
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        Self::from_bytes(reader.rest())
    }
}

impl Codec<'_> for Verdict {
    fn encode(&self, writer: &mut Writer<'_>) {
        writer.u8(*self as u8);
    }

    /// A code of a later version is some failure.
    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        use Verdict::*;
        let known = [Arrived, Cancelled, Stale, Forbidden, OutOfRange, Overloaded];
        Ok(*known.get(usize::from(reader.u8()?)).unwrap_or(&Failed))
    }
}
