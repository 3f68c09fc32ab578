//! The control messages of streams and served atomics.

use memory::Result;
use memory::engine::wire::{Reader, Writer};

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

impl Service {
    pub fn write<'w, 'v>(self, writer: &'w mut Writer<'v>) -> &'w mut Writer<'v> {
        match self {
            Self::Stream => writer.u8(32),
            Self::StreamCredit { bytes } => writer.u8(33).u32(bytes),
            Self::Atomic {
                ticket,
                holder,
                update,
            } => {
                writer.u8(34).u64(ticket).u64(holder);
                writer.u8(update.verb as u8).u8(update.bytes as u8);
                writer.u64(update.operand).u64(update.expected)
            }
            Self::Fetched {
                ticket,
                value,
                refusal,
            } => {
                writer.u8(35).u64(ticket).u64(value);
                writer.u8(refusal.map_or(0, |refusal| refusal as u8))
            }
        }
    }

    pub fn parse(kind: u8, reader: &mut Reader<'_>) -> Result<Self> {
        Ok(match kind {
            32 => Self::Stream,
            33 => Self::StreamCredit {
                bytes: reader.u32()?,
            },
            34 => Self::Atomic {
                ticket: reader.u64()?,
                holder: reader.u64()?,
                update: match (Verb::from_number(reader.u8()?), reader.u8()?) {
                    (Some(verb), bytes @ (4 | 8)) => Update {
                        verb,
                        bytes: bytes.into(),
                        operand: reader.u64()?,
                        expected: reader.u64()?,
                    },
                    _ => return Err(reader.malformed("its atomic operation is unknown")),
                },
            },
            35 => Self::Fetched {
                ticket: reader.u64()?,
                value: reader.u64()?,
                refusal: Refusal::read(reader)?,
            },
            _ => return Err(reader.malformed("its kind is unknown")),
        })
    }
}
