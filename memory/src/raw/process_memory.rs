//! A peer's host memory that cannot be mapped, read by the kernel with `process_vm_readv`.
//!
//! A process id can pass to a stranger at any moment. So each call also reads a random word of the
//! owner's, which proves whose memory it saw. Nothing could prove that before a write, so there is none.

use std::io;
use std::ops::Range;

use super::raw_buffer::RawBuffer;
use super::selection::Selection;
use super::wire::{codec, random_id};
use crate::error::{Error, ErrorKind, Result};

/// The most pieces that the kernel takes in one call, and well under the most bytes.
const PIECES: usize = libc::UIO_MAXIOV as usize;
const CALL_BYTES: usize = 1 << 30;

/// A process, which has the word `token` at `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pid: u32,
    address: u64,
    token: u64,
}

codec!(struct Process { pid, address, token });

/// A pool in another process, to be read.
#[derive(Debug)]
pub struct ProcessMemory {
    owner: Process,
    /// Where the owner has each region.
    regions: Vec<u64>,
}

impl Process {
    /// Names this process for as long as the word lives.
    pub fn this() -> (Self, Box<u64>) {
        let word = Box::new(random_id());
        let process = Self {
            pid: std::process::id(),
            address: (&raw const *word).expose_provenance() as u64,
            token: *word,
        };
        (process, word)
    }
}

fn piece(address: usize, len: usize) -> libc::iovec {
    libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(address),
        iov_len: len,
    }
}

impl ProcessMemory {
    /// Fails where the kernel does not let this process read the owner.
    pub fn open(owner: Process, starts: impl Iterator<Item = u64>) -> Result<Self> {
        let regions = starts.collect();
        let memory = Self { owner, regions };
        // SAFETY: there are no pieces to write.
        unsafe { memory.read(&mut Vec::new(), &mut Vec::new()) }.map(|()| memory)
    }

    /// Copies the bytes `range` of `source`, which is of the pool's geometry, to those of `target`.
    ///
    /// # Safety
    /// The buffer is on the host, and writable.
    #[inline(never)]
    pub unsafe fn copy(
        &self,
        target: &RawBuffer,
        source: &Selection,
        mut range: Range<usize>,
    ) -> Result<()> {
        let (mut local, mut remote) = (Vec::new(), Vec::new());
        while !range.is_empty() {
            let step = range.start..range.end.min(range.start + CALL_BYTES);
            let pairs = target.segments(step.clone()).pair(source.segments(step));
            for (here, there) in pairs.take(PIECES - 1) {
                local.push(piece(target.address(here).expose_provenance(), here.len));
                remote.push(piece(
                    self.regions[there.region] as usize + there.offset,
                    here.len,
                ));
                range.start += here.len;
            }
            // SAFETY: the caller's promise.
            unsafe { self.read(&mut local, &mut remote) }?;
        }
        Ok(())
    }

    /// Reads the pieces, and empties both lists.
    ///
    /// # Safety
    /// The local pieces are writable.
    unsafe fn read(
        &self,
        local: &mut Vec<libc::iovec>,
        remote: &mut Vec<libc::iovec>,
    ) -> Result<()> {
        let Process {
            pid,
            address,
            token,
        } = self.owner;
        let mut found = !token;
        // It comes last, and the kernel stops at the first fault, so finding it proves all the rest.
        local.push(piece(
            (&raw mut found).expose_provenance(),
            size_of::<u64>(),
        ));
        remote.push(piece(address as usize, size_of::<u64>()));
        let (count, pid) = (local.len() as _, pid.cast_signed());
        // SAFETY: the caller's promise, and both lists have `count` pieces.
        let read = unsafe {
            libc::process_vm_readv(pid, local.as_ptr(), count, remote.as_ptr(), count, 0)
        };
        let error = (read < 0).then(io::Error::last_os_error);
        local.clear();
        remote.clear();
        match error
            .filter(|error| !matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EFAULT)))
        {
            Some(error) => Err(Error::io("cannot read the peer's memory", error)),
            None if found == token => Ok(()),
            None => Err(Error::new(ErrorKind::PeerLost, "the peer's memory is gone")),
        }
    }
}

#[test]
fn another_process_with_the_owner_s_id_is_not_read_as_the_owner() {
    let (owner, mut word) = Process::this();
    let regions = Vec::new();
    let memory = ProcessMemory { owner, regions };
    // SAFETY: there are no pieces to write.
    let read = || unsafe { memory.read(&mut Vec::new(), &mut Vec::new()) };
    read().unwrap();
    *std::hint::black_box(&mut *word) ^= 1;
    assert_eq!(read().unwrap_err().kind(), ErrorKind::PeerLost);
}
