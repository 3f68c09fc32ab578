//! Checked reading and writing of bytes that cross between processes.
//!
//! Integers are little-endian. An envelope is `XFGD`, a four-byte tag, a `u16` version, a `u32`
//! payload length, the payload, and the CRC-32 of all that.

use std::cmp::Ordering;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

pub use super::codec::{Codec, NonZero};
pub use crate::codec;
use crate::error::{Error, ErrorKind, Result};

/// The bytes of an envelope before its payload.
pub const HEADER_BYTES: usize = 14;
const MAGIC: &[u8; 4] = b"XFGD";
const CHECKSUM_BYTES: usize = 4;

/// One kind of envelope.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// Tells this kind from the others.
    pub tag: [u8; 4],
    /// The version that is written, and the only one that is read.
    pub version: u16,
    /// What errors call it.
    pub name: &'static str,
    /// The largest payload.
    pub limit: usize,
}

/// Appends values to a vector.
#[derive(Debug)]
pub struct Writer<'a>(&'a mut Vec<u8>);

/// Takes values from the front of a slice. Running out is a `Malformed` error.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    name: &'static str,
    rest: &'a [u8],
}

/// A number that no other process or call will draw. Its hash key is from the operating system's
/// randomness, so a peer cannot guess it.
pub fn random_id() -> u64 {
    // These tell a forked child from its parent, whose hash keys it inherits. The process id would
    // too, but a simulator could not replay it.
    let mut fresh = [0_u8; 8];
    // SAFETY: the array has room for that many bytes.
    unsafe { libc::getrandom(fresh.as_mut_ptr().cast(), fresh.len(), libc::GRND_NONBLOCK) };
    RandomState::new().hash_one((fresh, SystemTime::now()))
}

/// Names this boot of this host's kernel.
pub fn boot_id() -> Option<u128> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u128::from_str_radix(&text.trim().replace('-', ""), 16).ok()
}

impl Format {
    /// An envelope round what `payload` writes. The caller keeps to [`limit`](Self::limit).
    pub fn seal(&self, payload: impl FnOnce(&mut Writer<'_>)) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(128);
        let mut writer = Writer(&mut bytes);
        payload(writer.raw(MAGIC).raw(&self.tag).u16(self.version).u32(0));
        let len = (bytes.len() - HEADER_BYTES) as u32;
        bytes[HEADER_BYTES - 4..HEADER_BYTES].copy_from_slice(&len.to_le_bytes());
        let checksum = crc32fast::hash(&bytes);
        Writer(&mut bytes).u32(checksum);
        bytes
    }

    /// An envelope round `value`.
    pub fn encode<'a>(&self, value: &impl Codec<'a>) -> Vec<u8> {
        self.seal(|writer| value.encode(writer))
    }

    /// Checks an envelope and reads the one value in it.
    pub fn decode<'a, T: Codec<'a>>(&self, bytes: &'a [u8]) -> Result<T> {
        self.open(bytes)?.only()
    }

    /// The same kind of envelope in another version.
    pub fn in_version(self, version: u16) -> Self {
        Self { version, ..self }
    }

    /// This version, or 1 if `bytes` are in that: for a kind whose payload is the same in both.
    pub fn or_first_version(self, bytes: &[u8]) -> Self {
        let first = self.in_version(1);
        first.envelope_bytes(bytes).map_or(self, |_| first)
    }

    /// Checks the header at the start of `bytes` and returns the size of the whole envelope.
    pub fn envelope_bytes(&self, bytes: &[u8]) -> Result<usize> {
        let mut header = Reader::new(self.name, bytes);
        if header.take(4)? != MAGIC {
            return Err(header.malformed("it is not an xferguard envelope"));
        }
        let tag = header.take(4)?;
        if tag != self.tag {
            let why = format!("it is an envelope of another kind, {}", tag.escape_ascii());
            return Err(header.malformed(&why));
        }
        let version = header.u16()?;
        header.check_version(version, self.version)?;
        let len = header.u32()? as usize;
        if len > self.limit {
            let why = format!("it claims {len} bytes, of at most {}", self.limit);
            return Err(header.malformed(&why));
        }
        Ok(HEADER_BYTES + len + CHECKSUM_BYTES)
    }

    /// Checks an envelope and returns a reader of its payload.
    pub fn open<'a>(&self, bytes: &'a [u8]) -> Result<Reader<'a>> {
        let len = self.envelope_bytes(bytes)?;
        let mut reader = Reader::new(self.name, bytes);
        let checked = reader.take(len - CHECKSUM_BYTES)?;
        // A fuzzer cannot guess checksums, and the parsers behind this one are its target.
        if reader.u32()? != crc32fast::hash(checked) && !cfg!(fuzzing) {
            return Err(reader.malformed("its checksum is wrong"));
        }
        reader.finish()?;
        Ok(Reader::new(self.name, &checked[HEADER_BYTES..]))
    }
}

macro_rules! integers {
    ($($int:ident)*) => {
        impl Writer<'_> {$(
            #[doc = concat!("Writes a `", stringify!($int), "`.")]
            #[inline]
            pub fn $int(&mut self, value: $int) -> &mut Self {
                self.raw(&value.to_le_bytes())
            }
        )*}
        impl Reader<'_> {$(
            #[doc = concat!("Reads a `", stringify!($int), "`.")]
            #[inline]
            pub fn $int(&mut self) -> Result<$int> {
                self.array().map($int::from_le_bytes)
            }
        )*}
    };
}
integers!(u8 u16 u32 u64);

impl<'a> Writer<'a> {
    /// Appends to `bytes`.
    pub fn new(bytes: &'a mut Vec<u8>) -> Self {
        Self(bytes)
    }

    /// Writes `bytes` with no length.
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Writes any value that has an encoding.
    #[inline]
    pub fn put<'v>(&mut self, value: &impl Codec<'v>) -> &mut Self {
        value.encode(self);
        self
    }

    /// Writes a `u32` count and the items.
    pub fn list<'v>(&mut self, items: &[impl Codec<'v>]) -> &mut Self {
        items.iter().fold(self.u32(items.len() as u32), Self::put)
    }

    /// Writes a size as a `u64`.
    #[inline]
    pub fn usize(&mut self, value: usize) -> &mut Self {
        self.u64(value as u64)
    }

    /// Writes a `u32` length and `bytes`.
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.u32(bytes.len() as u32).raw(bytes)
    }
}

impl<'a> Reader<'a> {
    /// Reads `bytes`, which errors call `name`.
    pub fn new(name: &'static str, bytes: &'a [u8]) -> Self {
        Self { name, rest: bytes }
    }

    /// Takes `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest
            .split_off(..len)
            .ok_or_else(|| self.malformed("it is truncated"))
    }

    /// Takes `N` bytes.
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.as_chunks().0[0])
    }

    /// The next byte, which stays.
    #[inline]
    pub fn peek(&self) -> Option<u8> {
        self.rest.first().copied()
    }

    /// Reads what [`Writer::put`] wrote.
    #[inline]
    pub fn get<T: Codec<'a>>(&mut self) -> Result<T> {
        T::decode(self)
    }

    /// Reads a value after which nothing may follow.
    #[inline]
    pub fn only<T: Codec<'a>>(mut self) -> Result<T> {
        let value = self.get()?;
        self.finish().map(|()| value)
    }

    /// Reads what [`Writer::list`] wrote, of items of `N` bytes.
    pub fn list<const N: usize>(&mut self) -> Result<impl Iterator<Item = [u8; N]>> {
        let count = self.u32()? as usize;
        Ok(self.take(count * N)?.as_chunks().0.iter().copied())
    }

    /// Reads a `u8` that is 0 or 1.
    #[inline]
    pub fn flag(&mut self) -> Result<bool> {
        match self.u8()? {
            flag @ (0 | 1) => Ok(flag == 1),
            _ => Err(self.malformed("a flag is neither 0 nor 1")),
        }
    }

    /// Takes all that is left.
    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.rest)
    }

    /// Reads what [`Writer::usize`] wrote.
    #[inline]
    pub fn usize(&mut self) -> Result<usize> {
        usize::try_from(self.u64()?)
            .map_err(|_| self.malformed("a size is beyond the address space"))
    }

    /// Reads what [`Writer::bytes`] wrote.
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.u32()?;
        self.take(len as usize)
    }

    /// Reads what [`Writer::bytes`] wrote, as UTF-8.
    pub fn str(&mut self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| self.malformed("a name is not UTF-8"))
    }

    /// Refuses any version but `known`, and says which side is the older.
    #[inline]
    pub fn check_version(&self, version: u16, known: u16) -> Result<()> {
        let older = match version.cmp(&known) {
            Ordering::Equal => return Ok(()),
            _ if version == 0 => return Err(self.malformed("it claims version 0")),
            Ordering::Less => "at the peer",
            Ordering::Greater => "here",
        };
        let text = format!(
            "the {} is in format version {version} and this build reads version {known}: \
             upgrade xferguard {older}",
            self.name
        );
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// Fails if bytes are left over.
    pub fn finish(&self) -> Result<()> {
        if self.rest.is_empty() {
            Ok(())
        } else {
            Err(self.malformed("bytes follow its end"))
        }
    }

    /// A `Malformed` error that names what is being read.
    #[cold]
    pub fn malformed(&self, why: &str) -> Error {
        let text = format!("cannot read the {}: {why}", self.name);
        Error::new(ErrorKind::Malformed, text)
    }
}
