//! The memory that a message is received into.
//!
//! UCX says nothing of a rendezvous until it has ended, and heartbeats queue up behind its data.
//! So a long target gets a mark every so often, and the data shows that it moves by erasing them.

use memory::Location;
use memory::engine::{Copier, RawBuffer};

/// The distance between marks. A link is alive if it moves this within the heartbeat's limit.
const STRIDE: usize = 64 << 10;

pub(super) struct Target<'a> {
    scratch: Option<*mut u8>,
    buffer: Option<&'a RawBuffer>,
    len: usize,
}

impl<'a> Target<'a> {
    /// The first `len` bytes of `scratch`'s capacity if there is one, or else of the buffer.
    pub fn new(scratch: &mut Option<Vec<u8>>, buffer: &'a Option<RawBuffer>, len: usize) -> Self {
        Self {
            scratch: scratch.as_mut().map(Vec::as_mut_ptr),
            buffer: (buffer.as_ref()).filter(|buffer| buffer.location() == Location::Host),
            len,
        }
    }

    /// Writes the marks, and returns their number. A GPU's memory gets none.
    ///
    /// # Safety
    /// The target is writable and long enough, and nothing else uses it.
    pub unsafe fn mark(&self) -> usize {
        // SAFETY: the caller's promise.
        let write = |(place, mark): (*mut u8, u8)| unsafe { place.write(mark) };
        self.marks().map(write).count()
    }

    /// # Safety
    /// The target has been marked.
    pub unsafe fn marks_left(&self) -> usize {
        // SAFETY: the byte is initialised. An adapter may be writing it, so the read is volatile.
        let is_left = |&(place, mark): &(*mut u8, u8)| unsafe { place.read_volatile() } == mark;
        self.marks().filter(is_left).count()
    }

    /// The marks differ from each other, so that data of one repeated byte still erases them.
    fn marks(&self) -> impl Iterator<Item = (*mut u8, u8)> {
        (1..self.len.div_ceil(STRIDE)).map_while(|index| {
            let offset = index * STRIDE;
            let place = match (self.scratch, self.buffer) {
                (Some(start), _) => start.wrapping_add(offset),
                (None, buffer) => buffer?.address(buffer?.segments(offset..offset + 1).next()?),
            };
            Some((place, (index as u8).wrapping_mul(167) ^ 0x5b))
        })
    }
}

/// Copies `data` to the bytes of a writable host buffer from `offset` on, as part of `total`.
pub(super) fn scatter(buffer: &RawBuffer, offset: usize, mut data: &[u8], total: usize) {
    assert!(buffer.location() == Location::Host);
    let copier = Copier::new(total);
    for segment in buffer.segments(offset..offset + data.len()) {
        // SAFETY: the table owns the buffer, which came from a `BufferMut` and holds the segment.
        unsafe { copier.copy(buffer.address(segment), data.as_ptr(), segment.len) };
        data = &data[segment.len..];
    }
}

/// Copies the first `len` bytes of a host buffer to `target`.
///
/// # Safety
/// `target` has room for them.
pub(super) unsafe fn gather(buffer: &RawBuffer, mut target: *mut u8, len: usize) {
    assert!(len == 0 || buffer.location() == Location::Host);
    let copier = Copier::cached();
    for segment in buffer.segments(0..len) {
        // SAFETY: the caller's promise, and the buffer holds the segment.
        unsafe { copier.copy(target, buffer.address(segment), segment.len) };
        target = target.wrapping_add(segment.len);
    }
}
