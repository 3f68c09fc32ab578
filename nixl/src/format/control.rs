//! The messages that two agents of this crate exchange as NIXL notifications.
//!
//! They have no checksum, since they never leave the transport.

use std::os::fd::RawFd;

use memory::engine::wire::{Reader, Writer};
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

impl<'a> Frame<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let reader = &mut Reader::new("control message", bytes);
        if reader.take(MAGIC.len())? != MAGIC {
            return Err(reader.malformed("it is of another format"));
        }
        let version = reader.u8()?;
        reader.check_version(version.into(), VERSION.into())?;
        let kind = reader.u8()?;
        let from = End {
            incarnation: reader.u64()?,
            session: reader.u64()?,
        };
        let to = End {
            incarnation: reader.u64()?,
            session: reader.u64()?,
        };
        let message = match kind {
            1 => Message::Hello(Metadata::from_bytes(reader.rest())?),
            2 => Message::Heartbeat {
                consumed: reader.u64()?,
            },
            3 => Message::Goodbye,
            4 => Message::Notify(reader.rest()),
            5 => Message::Import {
                key: reader.u64()?,
                export: reader.u64()?,
            },
            6 => Message::Grant {
                key: reader.u64()?,
                access: reader.access()?,
                keys: Keys::read(reader)?,
            },
            7 => Message::Revoke { key: reader.u64()? },
            8 => Message::Release { key: reader.u64()? },
            9 => Message::Target {
                target: reader.u64()?,
                keys: Keys::read(reader)?,
            },
            10 => Message::Forget {
                target: reader.u64()?,
            },
            11 => Message::Pull {
                pull: reader.u64()?,
                key: reader.u64()?,
                target: reader.u64()?,
                selections: reader.rest(),
            },
            12 => Message::Cancel {
                pull: reader.u64()?,
            },
            13 => Message::Done {
                pull: reader.u64()?,
                verdict: Verdict::from_code(reader.u8()?),
            },
            14 => Message::Ready {
                beacon: reader.u32()?.cast_signed(),
                sequence: reader.u32()?,
                sockets: (0..reader.u32()?)
                    .map(|_| reader.u64())
                    .collect::<Result<_>>()?,
            },
            15 => Message::Ping(reader.u64()?),
            16 => Message::Pong(reader.u64()?),
            17 => Message::Severed,
            _ => return Err(reader.malformed("it is of an unknown kind")),
        };
        reader.finish()?;
        Ok(Self { from, to, message })
    }

    /// Replaces the contents of `bytes`.
    pub(crate) fn write(&self, bytes: &mut Vec<u8>) {
        bytes.clear();
        let writer = &mut Writer::new(bytes);
        writer.raw(MAGIC).u8(VERSION).u8(self.message.kind());
        for end in [self.from, self.to] {
            writer.u64(end.incarnation).u64(end.session);
        }
        match &self.message {
            Message::Hello(metadata) => _ = writer.raw(&metadata.to_bytes()),
            Message::Goodbye | Message::Severed => {}
            Message::Ready {
                beacon,
                sequence,
                sockets,
            } => {
                writer.u32(beacon.cast_unsigned()).u32(*sequence);
                writer.u32(sockets.len() as u32);
                sockets.iter().for_each(|&socket| _ = writer.u64(socket));
            }
            Message::Notify(bytes) => _ = writer.raw(bytes),
            Message::Heartbeat { consumed: number }
            | Message::Ping(number)
            | Message::Pong(number)
            | Message::Revoke { key: number }
            | Message::Release { key: number }
            | Message::Forget { target: number }
            | Message::Cancel { pull: number } => _ = writer.u64(*number),
            Message::Import { key, export } => _ = writer.u64(*key).u64(*export),
            Message::Grant { key, access, keys } => keys.write(writer.u64(*key).access(*access)),
            Message::Target { target, keys } => keys.write(writer.u64(*target)),
            Message::Pull {
                pull,
                key,
                target,
                selections,
            } => _ = writer.u64(*pull).u64(*key).u64(*target).raw(selections),
            Message::Done { pull, verdict } => _ = writer.u64(*pull).u8(*verdict as u8),
        }
    }
}

impl Message<'_> {
    fn kind(&self) -> u8 {
        match self {
            Self::Hello(_) => 1,
            Self::Heartbeat { .. } => 2,
            Self::Goodbye => 3,
            Self::Notify(_) => 4,
            Self::Import { .. } => 5,
            Self::Grant { .. } => 6,
            Self::Revoke { .. } => 7,
            Self::Release { .. } => 8,
            Self::Target { .. } => 9,
            Self::Forget { .. } => 10,
            Self::Pull { .. } => 11,
            Self::Cancel { .. } => 12,
            Self::Done { .. } => 13,
            Self::Ready { .. } => 14,
            Self::Ping(_) => 15,
            Self::Pong(_) => 16,
            Self::Severed => 17,
        }
    }
}

impl Verdict {
    /// A code of a later version is some failure.
    fn from_code(code: u8) -> Self {
        use Verdict::*;
        let known = [Arrived, Cancelled, Stale, Forbidden, OutOfRange, Overloaded];
        known.get(usize::from(code)).copied().unwrap_or(Failed)
    }
}
