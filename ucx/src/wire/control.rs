//! The headers of the active messages that workers send each other.

use memory::Result;
use memory::engine::Segment;
use memory::engine::wire::{Reader, Writer};

use super::refusal::Refusal;
use super::service::Service;

/// The active-message id of all of them. Users have the ids below it.
pub(crate) const CONTROL_ID: u16 = 4095;

/// The kind of a user's tagged message, which shares that id.
const TAGGED: u8 = 36;

#[inline]
pub(crate) fn tag_header(tag: u64) -> [u8; 9] {
    let mut header = [TAGGED; 9];
    header[1..].copy_from_slice(&tag.to_le_bytes());
    header
}

/// The tag, if the header is a tagged message's.
#[inline]
pub(crate) fn header_tag(header: &[u8]) -> Option<u64> {
    let tag = header.strip_prefix(&[TAGGED])?;
    Some(u64::from_le_bytes(tag.try_into().ok()?))
}

/// A `key` and a `ticket` are the importer's names, and a `holder` is the owner's name for a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control<'a> {
    /// The data is a [`Hello`](super::Hello).
    Hello,
    /// The sender has ended the connection; if `drained`, with nothing of its own in flight.
    Goodbye {
        drained: bool,
    },
    Ping,
    Pong,
    /// The sender has taken this much out of its receive queue.
    Credit {
        bytes: u64,
    },
    Import {
        key: u64,
        export: u64,
    },
    /// The data is a [`Grant`](super::Grant).
    Grant {
        key: u64,
        holder: u64,
    },
    Deny {
        key: u64,
        refusal: Refusal,
    },
    /// The holder has not unpacked the native keys, and never will.
    Waive {
        holder: u64,
    },
    Revoke {
        key: u64,
    },
    /// The holder's last access has ended.
    Release {
        holder: u64,
    },
    /// The data is a [`SegmentList`] to send back as the transfer's bytes from `offset` on.
    Read {
        ticket: u64,
        holder: u64,
        offset: u64,
    },
    /// The data is part of a read. If `whole`, it is all of one, and no `Done` follows.
    Data {
        ticket: u64,
        offset: u64,
        whole: bool,
    },
    /// The data goes to `segments`, as part of a transfer of `total` bytes.
    Write {
        ticket: u64,
        holder: u64,
        total: u64,
        last: bool,
        segments: SegmentList<'a>,
    },
    /// The owner has dealt with this many bytes of reads or writes.
    Done {
        ticket: u64,
        bytes: u64,
        refusal: Option<Refusal>,
    },
    Service(Service),
    /// A later release's message, which this one may ignore. It holds the whole header.
    Optional(&'a [u8]),
}

/// Encoded segments of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentList<'a>(&'a [[u8; SegmentList::ENTRY_BYTES]]);

impl<'a> Control<'a> {
    /// Replaces `header` with this message's.
    pub fn write(&self, header: &mut Vec<u8>) {
        header.clear();
        let mut writer = Writer::new(header);
        match *self {
            Self::Service(service) => service.write(&mut writer),
            Self::Optional(header) => writer.raw(header),
            Self::Hello => writer.u8(1),
            Self::Goodbye { drained } => writer.u8(2).u8(drained.into()),
            Self::Ping => writer.u8(3),
            Self::Pong => writer.u8(4),
            Self::Credit { bytes } => writer.u8(5).u64(bytes),
            Self::Import { key, export } => writer.u8(6).u64(key).u64(export),
            Self::Grant { key, holder } => writer.u8(7).u64(key).u64(holder),
            Self::Deny { key, refusal } => writer.u8(8).u64(key).u8(refusal as u8),
            Self::Waive { holder } => writer.u8(9).u64(holder),
            Self::Revoke { key } => writer.u8(10).u64(key),
            Self::Release { holder } => writer.u8(11).u64(holder),
            Self::Read {
                ticket,
                holder,
                offset,
            } => writer.u8(12).u64(ticket).u64(holder).u64(offset),
            Self::Data {
                ticket,
                offset,
                whole,
            } => writer.u8(13).u64(ticket).u64(offset).u8(whole.into()),
            Self::Write {
                ticket,
                holder,
                total,
                last,
                segments,
            } => {
                writer.u8(14).u64(ticket).u64(holder).u64(total);
                writer.u8(last.into()).raw(segments.0.as_flattened())
            }
            Self::Done {
                ticket,
                bytes,
                refusal,
            } => {
                writer.u8(15).u64(ticket).u64(bytes);
                writer.u8(refusal.map_or(0, |refusal| refusal as u8))
            }
        };
    }

    pub fn parse(header: &'a [u8]) -> Result<Self> {
        let reader = &mut Reader::new("peer's control message", header);
        let control = match reader.u8()? {
            1 => Self::Hello,
            2 => Self::Goodbye {
                drained: flag(reader)?,
            },
            3 => Self::Ping,
            4 => Self::Pong,
            5 => Self::Credit {
                bytes: reader.u64()?,
            },
            6 => Self::Import {
                key: reader.u64()?,
                export: reader.u64()?,
            },
            7 => Self::Grant {
                key: reader.u64()?,
                holder: reader.u64()?,
            },
            8 => Self::Deny {
                key: reader.u64()?,
                refusal: Refusal::read(reader)?.ok_or_else(|| reader.malformed("no reason"))?,
            },
            9 => Self::Waive {
                holder: reader.u64()?,
            },
            10 => Self::Revoke { key: reader.u64()? },
            11 => Self::Release {
                holder: reader.u64()?,
            },
            12 => Self::Read {
                ticket: reader.u64()?,
                holder: reader.u64()?,
                offset: reader.u64()?,
            },
            13 => Self::Data {
                ticket: reader.u64()?,
                offset: reader.u64()?,
                whole: flag(reader)?,
            },
            14 => Self::Write {
                ticket: reader.u64()?,
                holder: reader.u64()?,
                total: reader.u64()?,
                last: flag(reader)?,
                segments: SegmentList::parse(reader.rest())?,
            },
            15 => Self::Done {
                ticket: reader.u64()?,
                bytes: reader.u64()?,
                refusal: Refusal::read(reader)?,
            },
            128.. => return Ok(Self::Optional(header)),
            kind => Self::Service(Service::parse(kind, reader)?),
        };
        reader.finish()?;
        Ok(control)
    }
}

fn flag(reader: &mut Reader<'_>) -> Result<bool> {
    match reader.u8()? {
        value @ 0..=1 => Ok(value == 1),
        _ => Err(reader.malformed("a flag is neither 0 nor 1")),
    }
}

impl<'a> SegmentList<'a> {
    pub const ENTRY_BYTES: usize = 16;
    /// The most segments in one message.
    pub const MAX: usize = 1024;

    /// Appends a segment, which is shorter than 4 GiB, to an encoded list.
    pub fn push(list: &mut Vec<u8>, segment: Segment) {
        let mut writer = Writer::new(list);
        writer.u32(segment.region as u32).u32(segment.len as u32);
        writer.usize(segment.offset);
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match bytes.as_chunks() {
            (entries, []) if entries.len() <= Self::MAX => Ok(Self(entries)),
            _ => Err(Reader::new("peer's list of segments", bytes).malformed("its size is wrong")),
        }
    }

    pub fn iter(self) -> impl Iterator<Item = Segment> + 'a {
        self.0.iter().map(|&entry| {
            let entry = u128::from_le_bytes(entry);
            Segment {
                region: entry as u32 as usize,
                len: (entry >> 32) as u32 as usize,
                offset: usize::try_from(entry >> 64).unwrap_or(usize::MAX),
            }
        })
    }

    /// The bytes in all the segments.
    pub fn bytes(self) -> usize {
        self.iter().map(|segment| segment.len).sum()
    }

    /// Whether every segment lies within `regions` regions of `len` bytes.
    pub fn fits(self, regions: usize, len: usize) -> bool {
        self.iter().all(|segment| {
            let end = segment.offset.checked_add(segment.len);
            segment.region < regions && end.is_some_and(|end| end <= len)
        })
    }
}
