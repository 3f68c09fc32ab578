//! Short messages that travel together, as the data of one control message.

use std::mem;

use memory::Result;
use memory::engine::Copier;
use memory::engine::wire::Reader;

/// The longest header, and the longest data, of a message in a batch.
pub(crate) const LONGEST_PART: usize = u8::MAX as usize;
/// A message's id and its two sizes.
const PREFIX: usize = 4;

/// The encoded messages of a batch that are yet to be read.
pub(crate) struct Batch<'a>(pub &'a [u8]);

/// An id, a header and data.
type Message<'a> = (u16, &'a [u8], &'a [u8]);

impl<'a> Batch<'a> {
    /// Appends a message with the `len` bytes at `data`, unless it is too long or the batch would
    /// pass `limit` bytes. Says whether it did.
    ///
    /// # Safety
    /// The data is readable, and the batch has a capacity of `limit`.
    #[inline(always)]
    pub unsafe fn push(
        batch: &mut Vec<u8>,
        limit: usize,
        id: u16,
        header: &[u8],
        (data, len): (*const u8, usize),
    ) -> bool {
        let end = batch.len() + PREFIX + header.len() + len;
        if end > limit || (header.len() | len) > LONGEST_PART {
            return false;
        }
        let prefix = u32::from(id) | (header.len() as u32) << 16 | (len as u32) << 24;
        // SAFETY: the caller's promise, and every byte up to `end` is written.
        unsafe {
            let target = batch.as_mut_ptr().add(batch.len());
            target.cast::<u32>().write_unaligned(prefix.to_le());
            if !header.is_empty() {
                (target.add(PREFIX)).copy_from_nonoverlapping(header.as_ptr(), header.len());
            }
            Copier::cached().copy(target.add(PREFIX + header.len()), data, len);
            batch.set_len(end);
        }
        true
    }

    #[inline(always)]
    fn split(bytes: &'a [u8]) -> Option<(Message<'a>, &'a [u8])> {
        let (&[low, high, header, data], rest) = bytes.split_first_chunk::<PREFIX>()?;
        let (header, rest) = rest.split_at_checked(header.into())?;
        let (data, rest) = rest.split_at_checked(data.into())?;
        Some(((u16::from_le_bytes([low, high]), header, data), rest))
    }

    #[cold]
    pub fn malformed(why: &str) -> memory::Error {
        Reader::new("peer's batch of messages", &[]).malformed(why)
    }
}

impl<'a> Iterator for Batch<'a> {
    type Item = Result<Message<'a>>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let bytes = Some(mem::take(&mut self.0)).filter(|bytes| !bytes.is_empty())?;
        let Some((message, rest)) = Self::split(bytes) else {
            return Some(Err(Self::malformed("its last message is cut short")));
        };
        self.0 = rest;
        Some(Ok(message))
    }
}
