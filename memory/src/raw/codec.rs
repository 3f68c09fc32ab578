//! The encoding of whole values, declared once for both directions.

use std::ops::Range;
use std::sync::Arc;

use super::wire::{Reader, Writer};
use crate::access::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::marker::Location;

/// A value with one encoding. It may borrow from the bytes that it is read from.
pub trait Codec<'a>: Sized {
    /// Appends the value.
    fn encode(&self, writer: &mut Writer<'_>);

    /// Takes the value from the front of `reader`.
    fn decode(reader: &mut Reader<'a>) -> Result<Self>;
}

/// An enum none of whose kinds is 0, so that a `u8` 0 in its place can stand for `None`.
pub trait NonZero {}

/// Implements [`Codec`] from a list of fields in their order on the wire.
///
/// A struct may give values to fields that do not travel, and name a check whose error makes the
/// bytes `Malformed`. An enum's variant follows a `u8` with its kind. One that is listed under
/// `nested` holds a value that reads and writes the kind itself.
#[doc(hidden)]
#[macro_export]
macro_rules! codec {
    (struct $type:ty { $($field:tt),* $(; $local:ident: $value:expr)? } $(checked by $check:path)?) => {
        impl<'a> $crate::engine::wire::Codec<'a> for $type {
            #[inline]
            fn encode(&self, writer: &mut $crate::engine::wire::Writer<'_>) {
                $(writer.put(&self.$field);)*
            }

            #[inline]
            fn decode(reader: &mut $crate::engine::wire::Reader<'a>) -> $crate::Result<Self> {
                let this = Self { $($field: reader.get()?,)* $($local: $value)? };
                $($check(&this).map_err(|why| reader.malformed(&why.to_string()))?;)?
                Ok(this)
            }
        }
    };
    (enum $type:ty {
        $($kind:literal => $variant:ident $({ $($field:ident),* })? $(($($item:ident),*))?,)*
    } $(nested { $($kinds:pat => $outer:ident,)* })?) => {
        impl<'a> $type {
            /// Reads the fields of the variant whose kind has been read.
            #[inline]
            fn decode_as(kind: u8, reader: &mut $crate::engine::wire::Reader<'a>) -> $crate::Result<Self> {
                match kind {
                    $($kind => {
                        $($(let $item = reader.get()?;)*)?
                        Ok(Self::$variant $({ $($field: reader.get()?),* })? $(($($item),*))?)
                    })*
                    _ => Err(reader.malformed(&format!("it has a value of the unknown kind {kind}"))),
                }
            }
        }

        impl<'a> $crate::engine::wire::Codec<'a> for $type {
            #[inline]
            fn encode(&self, writer: &mut $crate::engine::wire::Writer<'_>) {
                match self {
                    $(Self::$variant $({ $($field),* })? $(($($item),*))? => {
                        writer.u8($kind) $($(.put($field))*)? $($(.put($item))*)?
                    })*
                    $($(Self::$outer(inner) => writer.put(inner),)*)?
                };
            }

            #[inline]
            fn decode(reader: &mut $crate::engine::wire::Reader<'a>) -> $crate::Result<Self> {
                $($(if let Some($kinds) = reader.peek() {
                    return reader.get().map(Self::$outer);
                })*)?
                Self::decode_as(reader.u8()?, reader)
            }
        }
    };
}

/// Implements [`Codec`] with one expression for each direction.
macro_rules! primitives {
    (|$value:ident, $writer:ident, $reader:ident| $($type:ty: $encode:expr, $decode:expr;)*) => {$(
        impl<'a> Codec<'a> for $type {
            #[inline]
            fn encode(&self, $writer: &mut Writer<'_>) {
                let $value = self;
                $encode;
            }

            #[inline]
            fn decode($reader: &mut Reader<'a>) -> Result<Self> {
                $decode
            }
        }
    )*};
}

primitives! {
    |value, writer, reader|
    u32: writer.u32(*value), reader.u32();
    i32: writer.u32(value.cast_unsigned()), reader.u32().map(u32::cast_signed);
    u64: writer.u64(*value), reader.u64();
    usize: writer.usize(*value), reader.usize();
    bool: writer.u8((*value).into()), reader.flag();
    [u8; 32]: writer.raw(value), reader.array();
    Range<usize>: writer.usize(value.start).usize(value.end), Ok(reader.usize()?..reader.usize()?);
    String: writer.bytes(value.as_bytes()), reader.str().map(String::from);
    Vec<u8>: writer.bytes(value), reader.bytes().map(Vec::from);
    Vec<u64>: writer.list(value), Ok(reader.list()?.map(u64::from_le_bytes).collect());
    Arc<[u32]>: writer.list(value), Ok(reader.list()?.map(u32::from_le_bytes).collect());
    // A borrowed slice is all that is left, so it has no length and comes last.
    &'a [u8]: writer.raw(value), Ok(reader.rest());
}

codec!(enum Access {
    1 => Read,
    2 => Write,
    3 => ReadWrite,
});

/// A `u8`, 0 for the host and 1 for CUDA, and a `u32` device ordinal.
impl Codec<'_> for Location {
    fn encode(&self, writer: &mut Writer<'_>) {
        match *self {
            Self::Host => writer.u8(0).u32(0),
            Self::Cuda(ordinal) => writer.u8(1).u32(ordinal),
        };
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        match (reader.u8()?, reader.u32()?) {
            (0, 0) => Ok(Self::Host),
            (1, ordinal) => Ok(Self::Cuda(ordinal)),
            _ => Err(reader.malformed("its kind of memory is unknown")),
        }
    }
}

impl<'a, T: Codec<'a> + NonZero> Codec<'a> for Option<T> {
    fn encode(&self, writer: &mut Writer<'_>) {
        match self {
            Some(value) => writer.put(value),
            None => writer.u8(0),
        };
    }

    fn decode(reader: &mut Reader<'a>) -> Result<Self> {
        match reader.peek() {
            Some(0) => reader.u8().map(|_| None),
            _ => reader.get().map(Some),
        }
    }
}

impl Codec<'_> for () {
    fn encode(&self, _: &mut Writer<'_>) {}

    fn decode(_: &mut Reader<'_>) -> Result<Self> {
        Ok(())
    }
}

/// The most of an error's text that travels.
const MAX_ERROR_BYTES: usize = 4096;

/// An error's kind travels as its position here, from 1. Add only at the end.
const KINDS: [ErrorKind; 19] = {
    use ErrorKind::*;
    [
        Native,
        PeerLost,
        TimedOut,
        Cancelled,
        Stale,
        InvalidInput,
        OutOfRange,
        Forbidden,
        Busy,
        Malformed,
        Unsupported,
        LibraryMissing,
        OutOfMemory,
        LimitReached,
        Closed,
        Refused,
        Mismatch,
        NotFound,
        Io,
    ]
};

/// A `u8` 0 and the value, or the error's kind and text.
impl<'a, T: Codec<'a>> Codec<'a> for Result<T> {
    fn encode(&self, writer: &mut Writer<'_>) {
        match self {
            Ok(value) => writer.u8(0).put(value),
            Err(error) => {
                let index = KINDS.iter().position(|&kind| kind == error.kind());
                let text = error.to_string();
                let cut = (0..=MAX_ERROR_BYTES).rev().find_map(|end| text.get(..end));
                let text = cut.unwrap_or_default();
                writer
                    .u8(index.unwrap_or(0) as u8 + 1)
                    .bytes(text.as_bytes())
            }
        };
    }

    fn decode(reader: &mut Reader<'a>) -> Result<Self> {
        let Some(index) = reader.u8()?.checked_sub(1) else {
            return reader.get().map(Ok);
        };
        let kind = match KINDS.get(usize::from(index)) {
            // The peer has closed, so to this side it is lost.
            Some(ErrorKind::Closed) => ErrorKind::PeerLost,
            kind => kind.copied().unwrap_or(ErrorKind::Native),
        };
        let text = format!("the peer reports: {}", reader.str()?);
        Ok(Err(Error::new(kind, text)))
    }
}
