use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use crate::error::{Error, ErrorKind, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const MADV_POPULATE_WRITE: i32 = 23;
const MADV_COLLAPSE: i32 = 25;

/// A range of the address space, unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and lends out no reference.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory of this process alone.
    pub fn anonymous(len: usize) -> Result<Self> {
        let mapping = Self::reserve(len)?;
        // A fixed `mmap` that runs out of memory may leave a hole, which another thread could fill
        // before the drop unmaps it.
        // SAFETY: the range is ours and unused.
        if unsafe { libc::mprotect(mapping.start.as_ptr().cast(), mapping.len, READ_WRITE) } != 0 {
            return Err(cannot_map(len));
        }
        mapping.advise(libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// The first `len` bytes of a file, shared with all who map it.
    pub fn file(file: BorrowedFd<'_>, len: usize, writable: bool) -> Result<Self> {
        let protection = if writable {
            READ_WRITE
        } else {
            libc::PROT_READ
        };
        let mapping = Self::reserve(len)?;
        let (start, fd) = (mapping.start.as_ptr().cast(), file.as_raw_fd());
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: this replaces only the reservation made above.
        if unsafe { libc::mmap(start, mapping.len, protection, flags, fd, 0) } == libc::MAP_FAILED {
            return Err(cannot_map(len));
        }
        mapping.advise(libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// An inaccessible range. A large one is aligned so that huge pages can back it.
    fn reserve(len: usize) -> Result<Self> {
        if len == 0 || len > isize::MAX as usize - 2 * HUGE_PAGE {
            let text = format!("cannot map {len} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let len = len.next_multiple_of(page_bytes());
        let align = if len < HUGE_PAGE {
            page_bytes()
        } else {
            HUGE_PAGE
        };
        let room = len + align - page_bytes();
        // SAFETY: the kernel picks an unused range.
        let base = unsafe { libc::mmap(ptr::null_mut(), room, libc::PROT_NONE, ANONYMOUS, -1, 0) };
        let base = NonNull::new(base.cast::<u8>())
            .filter(|_| base != libc::MAP_FAILED)
            .ok_or_else(|| cannot_map(len))?;
        let head = base.addr().get().next_multiple_of(align) - base.addr().get();
        // SAFETY: `head + len <= room`.
        let (start, end) = unsafe { (base.add(head), base.add(head + len)) };
        for (start, len) in [(base, head), (end, room - head - len)] {
            drop(Self { start, len });
        }
        Ok(Self { start, len })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Backs fresh shared memory with huge pages, which most kernels give it only on request.
    /// A peer that maps it then takes one fault for 2 MiB instead of one for every block.
    /// What gets no huge page gets small ones.
    pub fn commit(&mut self) {
        for offset in (0..self.len / HUGE_PAGE).map(|page| page * HUGE_PAGE) {
            // SAFETY: inside the mapping, which is still all zeros and unknown to anyone else.
            // The kernel collapses only ranges that hold a page.
            unsafe { self.start.add(offset).write_volatile(0) };
        }
        self.advise(MADV_COLLAPSE);
        self.advise(MADV_POPULATE_WRITE);
    }

    /// Gives the pages back but keeps the range mapped for good, so that a late access by a peer
    /// hits nothing else.
    pub fn retire(self) {
        let flags = ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
        let start = self.start.as_ptr().cast();
        // SAFETY: the range is ours and no reference into it is left. `MAP_FIXED` swaps the pages
        // in one step, so a concurrent access never finds a hole.
        unsafe { libc::mmap(start, self.len, READ_WRITE, flags, -1, 0) };
        std::mem::forget(self);
    }

    fn advise(&self, advice: i32) {
        // SAFETY: the range is ours, and the advice used here keeps its contents. A kernel that
        // refuses it costs speed only.
        unsafe { libc::madvise(self.start.as_ptr().cast(), self.len, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours and its last user has gone.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

pub(crate) fn page_bytes() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn cannot_map(len: usize) -> Error {
    let error = io::Error::last_os_error();
    Error::io(format_args!("cannot map {len} bytes"), error)
}
