//! The control messages of streams and served atomics.

use memory::Result;
use memory::engine::wire::{Codec, Reader, Writer, codec};

use super::refusal::Refusal;
use crate::update::{Update, Verb};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    /// The data is the stream's next bytes. None at all is its end.
    Stream,
    /// The sender has read this many more bytes of the stream.
    StreamCredit { bytes: u32 },
    /// The data is a list of one segment, which is the word.
    Atomic {
        ticket: u64,
        holder: u64,
        update: Update,
    },
    /// What the word held, or why it was left alone.
    Fetched {
        ticket: u64,
        value: u64,
        refusal: Option<Refusal>,
    },
}

codec!(enum Service {
    32 => Stream,
    33 => StreamCredit { bytes },
    34 => Atomic { ticket, holder, update },
    35 => Fetched { ticket, value, refusal },
});

impl Codec<'_> for Update {
    fn encode(&self, writer: &mut Writer<'_>) {
        writer.u8(self.verb as u8).u8(self.bytes as u8);
        writer.u64(self.operand).u64(self.expected);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        match (Verb::from_number(reader.u8()?), reader.u8()?) {
            (Some(verb), bytes @ (4 | 8)) => Ok(Self {
                verb,
                bytes: bytes.into(),
                operand: reader.u64()?,
                expected: reader.u64()?,
            }),
            _ => Err(reader.malformed("its atomic operation is unknown")),
        }
    }
}
