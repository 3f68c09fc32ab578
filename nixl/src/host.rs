//! What this host can tell about itself, its sockets, and a peer that runs on it.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;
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
        Self {
            boot: memory::engine::boot_id().unwrap_or(0) as u64,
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

/// The descriptors in an epoll set.
pub(crate) fn members(set: RawFd) -> io::Result<Vec<RawFd>> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{set}"))?;
    let entries = info.lines().filter_map(|row| row.strip_prefix("tfd:"));
    let fds = entries.filter_map(|entry| entry.split_whitespace().next()?.parse().ok());
    Ok(fds.collect())
}

pub(crate) fn fingerprint(fd: RawFd) -> Option<u64> {
    // SAFETY: the stream is only asked for its addresses, and is not closed.
    let stream = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
    let ends = [stream.local_addr().ok()?, stream.peer_addr().ok()?];
    // The two sides of an address translation see different ends.
    let ends = nixl_sys::handover::ends(fd).unwrap_or(ends);
    // An IPv6 scope is one host's own number, and is left out.
    let [a, b] = ends.map(|end| (end.port(), end.ip()));
    let (low, high) = (a.min(b), a.max(b));
    let hosts = crc32fast::hash(format!("{} {}", low.1, high.1).as_bytes());
    Some(u64::from(hosts) << 32 | u64::from(low.0) << 16 | u64::from(high.0))
}

pub(crate) fn inode(fd: RawFd) -> Option<libc::ino_t> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the call takes any number, and fills `status` if it succeeds.
    unsafe { (libc::fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init().st_ino) }
}

pub(crate) fn shut_down(socket: RawFd) {
    // SAFETY: the call takes no pointers. It fails only if the connection is over anyway.
    unsafe { libc::shutdown(socket, libc::SHUT_RDWR) };
}

/// How long ago a TCP socket last received bytes.
pub(crate) fn silence(socket: RawFd) -> Option<Duration> {
    let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    let (level, name) = (libc::IPPROTO_TCP, libc::TCP_INFO);
    // SAFETY: the call writes at most `len` bytes, and any bytes are a `tcp_info`.
    unsafe {
        (libc::getsockopt(socket, level, name, info.as_mut_ptr().cast(), &mut len) == 0)
            .then(|| Duration::from_millis(info.assume_init().tcpi_last_data_recv.into()))
    }
}
