//! A word of shared memory that tells the processes of this host whether an agent still exists.
//!
//! `cma` copies from a process whatever has become of the agent in it. An agent clears its word
//! before it lets go of any pool, so a copy is good if the word is still set after it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::wakeup::owned;

const NAME: &std::ffi::CStr = c"nixl-agent";

/// This agent's word, which holds its incarnation until this is dropped.
pub(crate) struct Beacon(File);

/// Another agent's word.
#[derive(Debug)]
pub(crate) struct BeaconView {
    word: NonNull<AtomicU64>,
    incarnation: u64,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for BeaconView {}

impl Beacon {
    pub(crate) fn new(incarnation: u64) -> io::Result<Self> {
        // SAFETY: the name is a C string, and the call returns a new descriptor or an error.
        let fd = unsafe { owned(libc::memfd_create(NAME.as_ptr(), libc::MFD_CLOEXEC)) }?;
        let mut file = File::from(fd);
        file.write_all(&incarnation.to_ne_bytes())?;
        Ok(Self(file))
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for Beacon {
    fn drop(&mut self) {
        // The page exists, so this needs nothing that could be short.
        _ = self.0.write_all_at(&[0; 8], 0);
        fence(Ordering::SeqCst);
    }
}

impl BeaconView {
    /// Maps the word behind descriptor `fd` of process `pid`. That takes the same right as `cma`.
    pub(crate) fn open(pid: u32, fd: RawFd, incarnation: u64) -> io::Result<Self> {
        // The agent may have ended, and the number have gone to another file.
        let path = format!("/proc/{pid}/fd/{fd}");
        let name = format!("/memfd:{}", NAME.to_string_lossy());
        if !fs::read_link(&path)?.to_string_lossy().starts_with(&name) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = File::open(path)?;
        file.read_exact_at(&mut [0; 8], 0)?;
        let (access, fd) = (libc::PROT_READ, file.as_raw_fd());
        // SAFETY: the mapping is a new one.
        let start = unsafe { libc::mmap(ptr::null_mut(), 8, access, libc::MAP_SHARED, fd, 0) };
        let word = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        let word = word.ok_or_else(io::Error::last_os_error)?;
        Ok(Self { word, incarnation })
    }

    /// Whether the agent has outlasted everything that this thread has done so far.
    #[inline]
    pub(crate) fn is_lit(&self) -> bool {
        fence(Ordering::Acquire);
        // SAFETY: the word is mapped and in its file, and a relaxed load needs no right to write.
        unsafe { self.word.as_ref() }.load(Ordering::Relaxed) == self.incarnation
    }
}

impl Drop for BeaconView {
    fn drop(&mut self) {
        // SAFETY: this is the mapping's last use.
        unsafe { libc::munmap(self.word.as_ptr().cast(), 8) };
    }
}
