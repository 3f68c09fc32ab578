//! The TCP sockets between this agent and one peer.
//!
//! UCX fails an endpoint when one of its sockets fails, and goes on taking writes from the others.
//! So only the end of them all shows that no more of a peer's bytes can land. UCX does not say whose
//! a socket is, but each side can list its own, and those that both have lead from one to the other.

use std::collections::HashSet;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::host::{fingerprint, inode, members, shut_down, silence};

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
            shut_down(socket.fd);
        }
        self.is_cut = true;
    }

    /// Whether they have been cut, and UCX may yet read from one.
    pub(super) fn are_draining(&self) -> bool {
        self.is_cut && self.open().next().is_some()
    }

    /// Whether bytes have arrived within the last `time`.
    pub(super) fn have_received_within(&self, time: Duration) -> bool {
        (self.open().filter_map(|socket| silence(socket.fd))).any(|silence| silence < time)
    }

    fn open(&self) -> impl Iterator<Item = &Socket> {
        (self.all.iter()).filter(|socket| inode(socket.fd) == Some(socket.inode))
    }
}
