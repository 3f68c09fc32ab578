//! The headers of the active messages that workers send each other.

use memory::Result;
use memory::engine::Segment;
use memory::engine::wire::{Codec, Reader, Writer, codec};

use super::refusal::Refusal;
use super::service::Service;

/// The active-message id of all of them.
pub(crate) const CONTROL_ID: u16 = 4095;

/// The kind of a user's tagged message, which shares that id.
const TAGGED: u8 = 36;
/// The kind of a user's active message that has that very id.
const WRAPPED: u8 = 37;
/// The header of a [`Batch`](super::Batch) of users' messages.
pub(crate) const BATCH_HEADER: &[u8] = &[38];

pub(crate) fn wrap_header(header: &[u8]) -> Vec<u8> {
    [&[WRAPPED], header].concat()
}

/// The user's header, if this is a wrapped one.
#[inline]
pub(crate) fn unwrap_header(header: &[u8]) -> Option<&[u8]> {
    header.strip_prefix(&[WRAPPED])
}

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

codec!(enum Control<'a> {
    1 => Hello,
    2 => Goodbye { drained },
    3 => Ping,
    4 => Pong,
    5 => Credit { bytes },
    6 => Import { key, export },
    7 => Grant { key, holder },
    8 => Deny { key, refusal },
    9 => Waive { holder },
    10 => Revoke { key },
    11 => Release { holder },
    12 => Read { ticket, holder, offset },
    13 => Data { ticket, offset, whole },
    14 => Write { ticket, holder, total, last, segments },
    15 => Done { ticket, bytes, refusal },
} nested {
    32..=35 => Service,
    128.. => Optional,
});

impl<'a> Control<'a> {
    /// Replaces `header` with this message's.
    pub fn write(&self, header: &mut Vec<u8>) {
        header.clear();
        self.encode(&mut Writer::new(header));
    }

    pub fn parse(header: &'a [u8]) -> Result<Self> {
        Reader::new("peer's control message", header).only()
    }
}

impl<'a> Codec<'a> for SegmentList<'a> {
    fn encode(&self, writer: &mut Writer<'_>) {
        writer.raw(self.0.as_flattened());
    }

    fn decode(reader: &mut Reader<'a>) -> Result<Self> {
        Self::parse(reader.rest())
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
}
