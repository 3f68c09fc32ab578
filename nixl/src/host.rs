//! What this host can tell about itself, and about a peer that runs on it.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io, process};

use crate::wakeup::owned;

/// Names a process, for another that shares its kernel and PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    /// Half of the kernel's boot id, or zero if unknown.
    pub(crate) boot: u64,
    pub(crate) pid_namespace: u64,
    pub(crate) pid: u32,
    /// Whether its UCX settings allow the `cma` transport.
    pub(crate) offers_cma: bool,
}

/// A process of this host.
#[derive(Debug)]
pub(crate) struct Neighbour {
    pid: libc::pid_t,
    handle: Option<OwnedFd>,
}

impl Identity {
    pub(crate) fn this(offers_cma: bool) -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .ok()
            .and_then(|id| u128::from_str_radix(&id.trim().replace('-', ""), 16).ok());
        Self {
            boot: boot.unwrap_or(0) as u64,
            pid_namespace: fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino()),
            pid: process::id(),
            offers_cma,
        }
    }

    /// The process `other`, if this one can see it.
    pub(crate) fn neighbour(&self, other: &Self) -> Option<Neighbour> {
        let near =
            self.boot != 0 && (self.boot, self.pid_namespace) == (other.boot, other.pid_namespace);
        let pid = libc::pid_t::try_from(other.pid)
            .ok()
            .filter(|&pid| near && pid > 0)?;
        // SAFETY: the call returns a new descriptor, which is close-on-exec, or an error.
        let handle = unsafe { owned(libc::syscall(libc::SYS_pidfd_open, pid, 0) as _) }.ok();
        Some(Neighbour { pid, handle })
    }
}

impl Neighbour {
    /// Whether all its threads have ended.
    pub(crate) fn has_exited(&self) -> bool {
        let Some(handle) = &self.handle else {
            // SAFETY: signal 0 only asks whether the process exists.
            let missing = unsafe { libc::kill(self.pid, 0) } != 0;
            return missing && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
        };
        let mut fd = libc::pollfd {
            fd: handle.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: the pointer is to one valid entry.
        unsafe { libc::poll(&mut fd, 1, 0) > 0 }
    }
}

/// Whether the page at `address` can be read but not written. Before Linux 5.14 it is never known.
pub(crate) fn is_read_only(address: usize) -> bool {
    // SAFETY: the advice maps in a page as an access would, and changes no byte.
    unsafe {
        let page = address - address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let allows = |advice| libc::madvise(page as *mut _, 1, advice) == 0;
        !allows(libc::MADV_POPULATE_WRITE) && allows(libc::MADV_POPULATE_READ)
    }
}

pub(crate) fn has_rdma() -> bool {
    fs::read_dir("/dev/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}
