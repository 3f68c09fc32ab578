//! Socket addresses in C's form.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fs, io};

use socket2::{SockAddr, SockAddrStorage, SockRef, Type};
use ucx_sys::ucs_sock_addr_t;

/// Points into `address`.
pub(super) fn as_ucs(address: &SockAddr) -> ucs_sock_addr_t {
    ucs_sock_addr_t {
        addr: address.as_ptr().cast(),
        addrlen: address.len(),
    }
}

pub(super) fn from_c(address: &libc::sockaddr_storage) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    let len = storage.size_of();
    // SAFETY: the storage is a `sockaddr_storage`, whose family says what it holds.
    unsafe {
        *storage.view_as() = *address;
        SockAddr::new(storage, len).as_socket()
    }
}

/// The peer of each connected socket of this process that a listener on `address` may have
/// accepted, or `None` for one that has been reset.
pub(super) fn accepted_on(address: SocketAddr) -> io::Result<Vec<Option<SocketAddr>>> {
    let peer_of = |fd| {
        // SAFETY: the descriptor is only asked questions, so it may be other code's, or be closed.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        let socket = SockRef::from(&fd);
        let given = ucx_sys::handover::ends(fd.as_raw_fd());
        let local = given.map(|[local, _]| local);
        let local = local.or_else(|| socket.local_addr().ok()?.as_socket())?;
        let is_accepted = local.port() == address.port()
            && (address.ip().is_unspecified() || local.ip() == address.ip())
            && socket.r#type().ok()? == Type::STREAM
            && !socket.is_listener().ok()?;
        let peer = || socket.peer_addr().ok()?.as_socket();
        is_accepted.then(|| peer().map(|peer| given.map_or(peer, |[_, given]| given)))
    };
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    let fds = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(fds.filter_map(peer_of).collect())
}
