//! The TCP sockets between this agent and one peer.
//!
//! UCX fails an endpoint when one of its sockets fails, and goes on taking writes from the others.
//! So only the end of them all shows that no more of a peer's bytes can land. UCX does not say whose
//! a socket is, but each side can list its own, and those that both have lead from one to the other.

use std::collections::HashSet;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::net::TcpStream;
use std::os::fd::{FromRawFd, RawFd};
use std::time::Duration;
use std::{fs, io};

/// UCX closes these only while the engine is locked, so one that is found open stays so meanwhile.
#[derive(Default)]
pub(super) struct Sockets {
    all: Vec<Socket>,
    is_cut: bool,
}

struct Socket {
    fd: RawFd,
    inode: libc::ino_t,
}

/// A fingerprint of each connection in the agent's epoll `sets`. It is the same at both ends.
pub(super) fn fingerprints(sets: &[RawFd]) -> io::Result<Vec<u64>> {
    let fds = sets.iter().map(|&set| members(set));
    let fds = fds.collect::<io::Result<Vec<_>>>()?.concat();
    Ok(fds.into_iter().filter_map(fingerprint).collect())
}

impl Sockets {
    /// Those in the agent's epoll `sets` that have one of the peer's fingerprints.
    pub(super) fn shared(sets: &[RawFd], theirs: &[u64]) -> io::Result<Self> {
        let theirs = HashSet::<u64>::from_iter(theirs.iter().copied());
        let mut sockets = Self::default();
        for &set in sets.iter().filter(|_| !theirs.is_empty()) {
            for fd in members(set)? {
                if fingerprint(fd).is_some_and(|ours| theirs.contains(&ours)) {
                    sockets
                        .all
                        .extend(inode(fd).map(|inode| Socket { fd, inode }));
                }
            }
        }
        Ok(sockets)
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// Has UCX come to the end of each, once it has read what is there already.
    pub(super) fn cut(&mut self) {
        for socket in self.open().filter(|_| !self.is_cut) {
            // SAFETY: the call takes no pointers. It fails only if the connection is over anyway.
            unsafe { libc::shutdown(socket.fd, libc::SHUT_RDWR) };
        }
        self.is_cut = true;
    }

    /// Whether they have been cut, and UCX may yet read from one.
    pub(super) fn are_draining(&self) -> bool {
        self.is_cut && self.open().next().is_some()
    }

    /// Whether bytes have arrived within the last `time`.
    pub(super) fn have_received_within(&self, time: Duration) -> bool {
        self.open().any(|socket| {
            let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
            let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
            let (level, name) = (libc::IPPROTO_TCP, libc::TCP_INFO);
            // SAFETY: the call writes at most `len` bytes, and any bytes are a `tcp_info`.
            unsafe {
                libc::getsockopt(socket.fd, level, name, info.as_mut_ptr().cast(), &mut len) == 0
                    && Duration::from_millis(info.assume_init().tcpi_last_data_recv.into()) < time
            }
        })
    }

    fn open(&self) -> impl Iterator<Item = &Socket> {
        (self.all.iter()).filter(|socket| inode(socket.fd) == Some(socket.inode))
    }
}

/// The descriptors in an epoll set.
fn members(set: RawFd) -> io::Result<Vec<RawFd>> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{set}"))?;
    let entries = info.lines().filter_map(|row| row.strip_prefix("tfd:"));
    let fds = entries.filter_map(|entry| entry.split_whitespace().next()?.parse().ok());
    Ok(fds.collect())
}

fn fingerprint(fd: RawFd) -> Option<u64> {
    // SAFETY: the stream is only asked for its addresses, and is not closed.
    let stream = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
    let ends = [stream.local_addr().ok()?, stream.peer_addr().ok()?];
    // An IPv6 scope is one host's own number, and is left out.
    let [a, b] = ends.map(|end| (end.port(), end.ip()));
    let (low, high) = (a.min(b), a.max(b));
    let hosts = crc32fast::hash(format!("{} {}", low.1, high.1).as_bytes());
    Some(u64::from(hosts) << 32 | u64::from(low.0) << 16 | u64::from(high.0))
}

fn inode(fd: RawFd) -> Option<libc::ino_t> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the call takes any number, and fills `status` if it succeeds.
    unsafe { (libc::fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init().st_ino) }
}
