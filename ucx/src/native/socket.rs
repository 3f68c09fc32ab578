//! Socket addresses in C's form.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::{fs, io, mem};

use libc::{sockaddr_in, sockaddr_in6, sockaddr_storage};
use ucx_sys::ucs_sock_addr_t;

pub(super) struct CSocketAddr {
    storage: sockaddr_storage,
    len: usize,
}

impl CSocketAddr {
    pub fn new(address: SocketAddr) -> Self {
        // SAFETY: all zeros is a valid, unspecified address.
        let mut storage: sockaddr_storage = unsafe { mem::zeroed() };
        let len = match address {
            SocketAddr::V4(address) => {
                // SAFETY: the storage is large and aligned enough for any family.
                let v4 = unsafe { &mut *(&raw mut storage).cast::<sockaddr_in>() };
                v4.sin_family = libc::AF_INET as _;
                v4.sin_port = address.port().to_be();
                v4.sin_addr.s_addr = address.ip().to_bits().to_be();
                size_of::<sockaddr_in>()
            }
            SocketAddr::V6(address) => {
                // SAFETY: as above.
                let v6 = unsafe { &mut *(&raw mut storage).cast::<sockaddr_in6>() };
                v6.sin6_family = libc::AF_INET6 as _;
                v6.sin6_port = address.port().to_be();
                v6.sin6_addr.s6_addr = address.ip().octets();
                v6.sin6_scope_id = address.scope_id();
                size_of::<sockaddr_in6>()
            }
        };
        Self { storage, len }
    }

    /// Points into `self`.
    pub fn as_ucs(&self) -> ucs_sock_addr_t {
        ucs_sock_addr_t {
            addr: (&raw const self.storage).cast(),
            addrlen: self.len as _,
        }
    }
}

pub(super) fn from_c(storage: &sockaddr_storage) -> Option<SocketAddr> {
    let any = std::ptr::from_ref(storage);
    match i32::from(storage.ss_family) {
        libc::AF_INET => {
            // SAFETY: the family says what the storage holds.
            let v4 = unsafe { &*any.cast::<sockaddr_in>() };
            let ip = Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr));
            Some((ip, u16::from_be(v4.sin_port)).into())
        }
        libc::AF_INET6 => {
            // SAFETY: as above.
            let v6 = unsafe { &*any.cast::<sockaddr_in6>() };
            let (ip, port) = (Ipv6Addr::from(v6.sin6_addr.s6_addr), v6.sin6_port);
            Some(SocketAddrV6::new(ip, u16::from_be(port), 0, v6.sin6_scope_id).into())
        }
        _ => None,
    }
}

/// The peer of each connected socket of this process that a listener on `address` may have
/// accepted, or `None` for one that has been reset. It only reads, so other code's are safe.
pub(super) fn accepted_on(address: SocketAddr) -> io::Result<Vec<Option<SocketAddr>>> {
    type Query = unsafe extern "C" fn(i32, *mut libc::sockaddr, *mut libc::socklen_t) -> i32;
    let ask = |query: Query, fd| {
        let mut len = size_of::<sockaddr_storage>() as _;
        // SAFETY: all zeros is an address of no family, which a failed call leaves.
        let mut storage: sockaddr_storage = unsafe { mem::zeroed() };
        // SAFETY: the storage has the stated size.
        unsafe { query(fd, (&raw mut storage).cast(), &mut len) };
        from_c(&storage)
    };
    let option = |fd, name| {
        let (mut value, mut len) = (0_i32, size_of::<i32>() as _);
        // SAFETY: the value has the stated size.
        unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_SOCKET,
                name,
                (&raw mut value).cast(),
                &mut len,
            )
        };
        value
    };
    let any = address.ip().is_unspecified();
    let here =
        |local: SocketAddr| local.port() == address.port() && (any || local.ip() == address.ip());
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    Ok(entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&fd| ask(libc::getsockname, fd).is_some_and(here))
        .filter(|&fd| {
            option(fd, libc::SO_TYPE) == libc::SOCK_STREAM && option(fd, libc::SO_ACCEPTCONN) == 0
        })
        .map(|fd| ask(libc::getpeername, fd))
        .collect())
}
