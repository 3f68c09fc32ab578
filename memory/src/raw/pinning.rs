//! Refuses to use RDMA under a limit on locked memory that UCX would run into.
//!
//! UCX pins its buffers when the first peer comes. If that fails it logs and tries again without
//! end, so the process looks healthy and serves nobody.

use std::{fs, io, ptr};

use rustix::process::{Resource, getrlimit};

use crate::error::{Error, ErrorKind, Result};

/// Kept free for UCX's buffers, of which one worker pinned 80 MiB on RC with UD beside it.
const BUFFERS: usize = 128 << 20;

/// Checks that `len` more bytes can be pinned, with room left for UCX's buffers.
pub fn check_locked_memory(len: usize) -> Result<()> {
    let Some(limit) = getrlimit(Resource::Memlock).current else {
        return Ok(());
    };
    let needed = pinned().saturating_add(len).saturating_add(BUFFERS);
    if may_lock(needed) {
        return Ok(());
    }
    let text = format!(
        "RDMA needs {} MiB of locked memory here, and the limit (RLIMIT_MEMLOCK) is {} KiB: raise it \
         with `ulimit -l unlimited`, LimitMEMLOCK=infinity under systemd or IPC_LOCK in a \
         container, or do without RDMA by UCX_TLS=^ib",
        needed.div_ceil(1 << 20),
        limit >> 10,
    );
    Err(Error::new(ErrorKind::LimitReached, text))
}

/// The bytes that adapters have pinned for this process.
fn pinned() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| {
        let number = line.strip_prefix("VmPin:")?.strip_suffix("kB")?;
        number.trim().parse::<usize>().ok()
    });
    kibibytes.unwrap_or(0) << 10
}

/// Asks the kernel, which alone knows whether this process's capabilities lift the limit.
fn may_lock(len: usize) -> bool {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_LOCKED;
    // SAFETY: the mapping is new, gets no pages since it is inaccessible, and goes at once.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
        if start == libc::MAP_FAILED {
            let code = io::Error::last_os_error().raw_os_error();
            return !matches!(code, Some(libc::EAGAIN | libc::EPERM));
        }
        libc::munmap(start, len);
    }
    true
}
