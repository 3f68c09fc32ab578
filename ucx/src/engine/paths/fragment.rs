//! One message's worth of a served transfer.
//!
//! A fragment fits one TCP segment, so that its receiver copies it straight from the socket's
//! buffer and UCX never has to reassemble it.

use memory::engine::Copier;
use memory::{Location, Result};

use crate::engine::post::Post;
use crate::native::{Iov, Local};
use crate::wire::{CONTROL_ID, Control};

/// What UCX's headers and ours take of a segment.
const HEADERS: usize = 160;
/// With more pieces than this UCX would split the message, so they are copied together instead.
const ZERO_COPY_PIECES: usize = 12;
/// Below this, a copy costs less than describing the pieces.
const ZERO_COPY_BYTES: usize = 8 << 10;
/// The bytes that one step of a served transfer sends.
pub(super) const STEP_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Fragment {
    header: Vec<u8>,
    pieces: Vec<Iov>,
    staged: Vec<u8>,
    must_copy: bool,
    pub len: usize,
}

/// The most data in a fragment.
pub(super) fn capacity(segment: usize) -> usize {
    segment.saturating_sub(HEADERS).clamp(1024, 1 << 20) / 64 * 64
}

impl Fragment {
    /// Starts the next fragment. The last one's request must have ended.
    pub fn clear(&mut self) {
        self.pieces.clear();
        self.len = 0;
        self.must_copy = false;
    }

    /// Keeps UCX from seeing the pieces themselves.
    pub fn copy(&mut self) {
        self.must_copy = true;
    }

    pub fn push(&mut self, start: *mut u8, len: usize) {
        self.pieces.push(Iov::new(start, len));
        self.len += len;
    }

    /// Whether [`send`](Self::send) will have read the pieces by the time that it returns.
    pub fn is_copied(&self) -> bool {
        self.must_copy || self.pieces.len() > ZERO_COPY_PIECES || self.len <= ZERO_COPY_BYTES
    }

    /// Sends the fragment, and says whether its request is still in flight.
    ///
    /// # Safety
    /// The pieces are host memory. They and `self` stay as they are until the request ends.
    pub unsafe fn send(&mut self, post: &mut Post<'_>, control: Control<'_>) -> Result<bool> {
        control.write(&mut self.header);
        let data = match self.pieces[..] {
            _ if self.is_copied() => {
                self.staged.reserve(self.len);
                let (copier, start) = (Copier::cached(), self.staged.as_mut_ptr());
                self.pieces.iter().fold(start, |target, piece| {
                    let (source, len) = piece.parts();
                    // SAFETY: the caller's promise, and the vector has room for every piece.
                    unsafe { copier.copy(target, source, len) };
                    target.wrapping_add(len)
                });
                Local::new(start, self.len, Location::Host)
            }
            [only] => Local::new(only.parts().0, self.len, Location::Host),
            _ => Local::vectored(&self.pieces, Location::Host),
        };
        let id = (CONTROL_ID, true);
        // SAFETY: the caller's promise.
        post.track(unsafe {
            post.worker
                .send(post.endpoint, post.token, id, &self.header, data)
        })
    }
}
