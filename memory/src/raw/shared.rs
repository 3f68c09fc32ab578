use std::ffi::c_int;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::ptr::NonNull;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::budget::{check_file_size_limit, check_fits_in_memory};
use super::mapping::Mapping;
use super::wire::{codec, random_id};
use crate::error::{Error, ErrorKind, Result};

/// Memory that another process of the same user on this host can map.
///
/// It is a sealed memfd: it cannot shrink under a reader, it stays valid after its creator dies,
/// and nothing is left behind when the last process that maps it ends.
#[derive(Debug)]
pub struct SharedMemory {
    mapping: Mapping,
    handle: ShareHandle,
    file: Option<File>,
}

/// What another process needs to map a [`SharedMemory`]. It works while the creator holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareHandle {
    pid: u32,
    fd: u32,
    token: u64,
    len: usize,
}

impl SharedMemory {
    /// Allocates `len` zeroed bytes.
    pub fn create(len: usize) -> Result<Self> {
        check_fits_in_memory(len)?;
        check_file_size_limit(len)?;
        let token = random_id();
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = File::from(memfd_create(file_name(token), flags)?);
            file.set_len(len as u64)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok(file)
        };
        let what = format!("cannot create {len} bytes of shared memory");
        let file = create().map_err(|error| Error::io(what, error))?;
        let mut mapping = Mapping::file(file.as_fd(), len, true)?;
        mapping.commit();
        Ok(Self {
            mapping,
            handle: ShareHandle {
                pid: std::process::id(),
                fd: file.as_raw_fd() as u32,
                token,
                len,
            },
            file: Some(file),
        })
    }

    /// Maps the memory that `handle` names. This fails if its creator is on another host, in
    /// another process namespace, of another user, or has dropped it.
    pub fn open(handle: &ShareHandle, writable: bool) -> Result<Self> {
        Self::map(handle, writable, None)
    }

    /// Like [`open`](Self::open), and holds `byte` until the mapping or the process has gone.
    /// The kernel keeps the hold, so [`is_held`](Self::is_held) proves either to the creator.
    pub fn open_holding(handle: &ShareHandle, writable: bool, byte: usize) -> Result<Self> {
        Self::map(handle, writable, Some(byte))
    }

    /// Whether another mapping holds `byte`. Only the creator can tell; anyone else is told yes.
    pub fn is_held(&self, byte: usize) -> bool {
        self.file.as_ref().is_none_or(|file| {
            !lock_byte(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)
                .is_ok_and(|found| found == libc::F_UNLCK)
        })
    }

    fn map(handle: &ShareHandle, writable: bool, held: Option<usize>) -> Result<Self> {
        let failed = |error| Error::io("cannot map the peer's memory", error);
        // The numbers may name any file of an unrelated process. `O_PATH` pins that file without
        // opening it, and only the token in its name proves that it is the peer's.
        let pinned = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(format!("/proc/{}/fd/{}", handle.pid, handle.fd))
            .map_err(failed)?;
        let link = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        let expected = format!("/memfd:{} (deleted)", file_name(handle.token));
        if fs::read_link(&link).map_err(failed)?.as_os_str() != expected.as_str()
            || pinned.metadata().map_err(failed)?.len() != handle.len as u64
        {
            let text = "cannot map the peer's memory: it is not on this host, or is gone";
            return Err(Error::new(ErrorKind::NotFound, text));
        }
        let file = File::options()
            .read(true)
            .write(writable)
            .open(link)
            .map_err(failed)?;
        if let Some(byte) = held {
            // The lock belongs to the open file, which the mapping keeps after `file` is closed.
            lock_byte(&file, libc::F_OFD_SETLK, libc::F_RDLCK, byte).map_err(failed)?;
        }
        Ok(Self {
            mapping: Mapping::file(file.as_fd(), handle.len, writable)?,
            handle: *handle,
            file: None,
        })
    }

    /// The first byte, aligned to a page.
    pub fn start(&self) -> NonNull<u8> {
        self.mapping.start()
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.handle.len
    }

    /// What another process needs to map this memory.
    pub fn handle(&self) -> ShareHandle {
        self.handle
    }

    pub(crate) fn into_mapping(self) -> Mapping {
        self.mapping
    }
}

codec!(struct ShareHandle { pid, fd, token, len });

/// Sets or asks about a lock on one byte, and returns the kind of lock that the kernel reports.
fn lock_byte(file: &File, command: c_int, kind: c_int, byte: usize) -> io::Result<c_int> {
    // SAFETY: the structure is integers only.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as _;
    lock.l_start = byte as _;
    lock.l_len = 1;
    // SAFETY: the descriptor is open, and the command takes a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn file_name(token: u64) -> String {
    format!("xferguard-{token:016x}")
}
