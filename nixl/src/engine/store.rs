//! Registered storage, and what each storage backend can be trusted with.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, mem};

use memory::{Error, ErrorKind, Result};

use super::job::{CHUNK_BYTES, CHUNK_DESCRIPTORS};
use crate::info::{Backend, MemoryKind};
use crate::native::{Desc, Options};

pub(super) struct Store {
    pub(super) kind: MemoryKind,
    pub(super) span: Desc,
    pub(super) options: Options,
    /// The index of its backend, and of that one's `Queue`.
    pub(super) backend: usize,
    pub(super) file: Option<File>,
}

/// A backend's queue of requests. NIXL fails a request that overfills one, and does not wait for
/// the part that fitted.
#[derive(Clone, Copy)]
pub(super) struct Queue {
    /// How many more requests it is sure to hold.
    pub(super) room: usize,
    /// The size of the largest request.
    pub(super) descriptors: usize,
    pub(super) bytes: usize,
    /// Whether the backend is known to report a failure only once the request has ended.
    pub(super) drains: bool,
}

pub(super) struct FileStatus {
    pub(super) len: u64,
    /// Seconds and nanoseconds.
    pub(super) modified: (i64, u32),
}

impl Queue {
    /// The defaults here are NIXL's.
    pub(super) fn of(backend: &Backend) -> Result<Self> {
        let unlimited = Self {
            room: usize::MAX,
            descriptors: CHUNK_DESCRIPTORS,
            bytes: CHUNK_BYTES,
            drains: false,
        };
        Ok(match backend.name() {
            "POSIX" => Self {
                room: posix_entries(backend)? / CHUNK_DESCRIPTORS,
                drains: true,
                ..unlimited
            },
            // A request is one batch, with an entry for each descriptor. With several batches,
            // NIXL gives the finished ones back to its pool again on every poll.
            "GDS" => Self {
                room: number(backend, "batch_pool_size", 1)?.unwrap_or(16),
                descriptors: number(backend, "batch_limit", 1)?.unwrap_or(128),
                bytes: number(backend, "max_request_size", 1)?
                    .map_or(CHUNK_BYTES, |bytes| bytes.min(CHUNK_BYTES)),
                drains: false,
            },
            "GDS_MT" | "OBJ" => Self {
                drains: true,
                ..unlimited
            },
            _ => unlimited,
        })
    }
}

fn posix_entries(backend: &Backend) -> Result<usize> {
    const LARGEST: usize = 1 << 16;
    let is_true = |text: &String| {
        let words = ["y", "yes", "on", "1", "true", "enable"];
        words.iter().any(|word| word.eq_ignore_ascii_case(text))
    };
    let parameters = backend.parameters();
    if parameters.get("use_posix_aio").is_some_and(is_true) {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "NIXL's use_posix_aio queue writes into buffers after it has failed their requests: \
             choose use_aio or use_uring",
        ));
    }
    // To NIXL, zero means the default.
    if number(backend, "ios_pool_size", 0)? == Some(0) {
        return Ok(LARGEST);
    }
    let given = number(backend, "ios_pool_size", CHUNK_DESCRIPTORS)?;
    Ok(given.map_or(LARGEST, |entries| entries.min(LARGEST)))
}

fn number(backend: &Backend, key: &str, least: usize) -> Result<Option<usize>> {
    let Some(text) = backend.parameters().get(key) else {
        return Ok(None);
    };
    match text.parse::<u32>() {
        Ok(value) if value as usize >= least => Ok(Some(value as usize)),
        _ => Err(Error::new(
            ErrorKind::InvalidInput,
            format!(
                "the {} parameter {key} must be a number, at least {least}, not {text:?}",
                backend.name()
            ),
        )),
    }
}

impl FileStatus {
    /// As the kernel has it cached, so that this waits for no file server.
    pub(super) fn of(file: &File) -> Result<Self> {
        let flags = libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC;
        let wanted = libc::STATX_SIZE | libc::STATX_MTIME;
        // SAFETY: the structure has only integers.
        let mut status: libc::statx = unsafe { mem::zeroed() };
        // SAFETY: the descriptor is open, and both pointers are valid for the call.
        if unsafe { libc::statx(file.as_raw_fd(), c"".as_ptr(), flags, wanted, &mut status) } != 0 {
            let error = io::Error::last_os_error();
            return Err(Error::io("could not check the file's size", error));
        }
        Ok(Self {
            len: status.stx_size,
            modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
        })
    }
}
