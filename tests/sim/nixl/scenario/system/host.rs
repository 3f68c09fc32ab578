//! In place of the engine's `host` module.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use nixl_sys::system;
pub(crate) use nixl_sys::system::{addresses as fingerprint, has_rdma, shut_down};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) boot: u64,
    pub(crate) pid_namespace: u64,
    pub(crate) pid: u32,
    pub(crate) offers_cma: bool,
}

#[derive(Debug)]
pub(crate) struct Neighbour(u32);

impl Identity {
    pub(crate) fn this(offers_cma: bool) -> Self {
        Self {
            boot: system::host(system::newest()),
            pid_namespace: 1,
            pid: system::newest() as u32,
            offers_cma,
        }
    }

    pub(crate) fn neighbour(&self, other: &Self) -> Option<Neighbour> {
        (self.boot == other.boot).then_some(Neighbour(other.pid))
    }
}

impl Neighbour {
    pub(crate) fn has_exited(&self) -> bool {
        system::has_exited(self.0 as usize)
    }
}

pub(crate) fn is_read_only(_address: usize) -> bool {
    sim::one_in(3)
}

pub(crate) fn members(set: RawFd) -> io::Result<Vec<RawFd>> {
    Ok(system::members(set))
}

pub(crate) fn inode(socket: RawFd) -> Option<libc::ino_t> {
    system::is_open(socket).then_some(socket as _)
}

pub(crate) fn silence(socket: RawFd) -> Option<Duration> {
    Some(system::silence(socket))
}
