//! Gives UCX connected sockets, in place of those that it would dial or accept.
//!
//! UCX's TCP knows a device by one address, tells peers that address and a port of its own, and has
//! either side dial. So it fails behind an address translation or a firewall. A caller that can
//! make connections in another way hands them over here, and UCX then sends and receives on them as
//! on its own.
//!
//! Both sys crates compile this file, each for its own copy.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fs, io, mem, ptr};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use crate::object::Loaded;
use crate::sockets::{inode, local_address, wrap};

/// Aliases are in 127.128.0.0/9. UCX takes only 127.0.0.1 for loopback.
const ALIASES: (u32, u32) = (0x7f80_0000, 0xff80_0000);
const OK: i8 = 0;
const UNREACHABLE: i8 = -6;

/// What UCX sets on a socket before it connects it.
const OPTIONS: [(c_int, c_int); 6] = [
    (libc::IPPROTO_TCP, libc::TCP_NODELAY),
    (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE),
    (libc::IPPROTO_TCP, libc::TCP_KEEPINTVL),
    (libc::IPPROTO_TCP, libc::TCP_KEEPCNT),
    (libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT),
    (libc::SOL_SOCKET, libc::SO_KEEPALIVE),
];

/// Withdraws a socket when it is dropped, unless UCX has taken it.
#[derive(Debug)]
pub struct Offer {
    address: SocketAddr,
    socket: RawFd,
}

/// What UCX is told of a socket.
struct Guise {
    ends: [SocketAddr; 2],
    device: String,
}

/// The sockets for one address, of which any serves as well as another.
#[derive(Default)]
struct Offered {
    sockets: Vec<(TcpStream, Guise)>,
    offers: usize,
}

struct Table {
    offered: BTreeMap<SocketAddr, Offered>,
    /// An entry is void once its descriptor names another file.
    taken: BTreeMap<RawFd, (libc::ino_t, Guise)>,
}

static TABLE: Mutex<Table> = Mutex::new(Table {
    offered: BTreeMap::new(),
    taken: BTreeMap::new(),
});

thread_local!(static ALIAS: Cell<Option<Ipv4Addr>> = const { Cell::new(None) });

type Connect = unsafe extern "C" fn(c_int, *const sockaddr) -> i8;
type Accept = unsafe extern "C" fn(c_int, *mut sockaddr, *mut socklen_t, *mut c_int) -> i8;
type PeerOf = unsafe extern "C" fn(c_int, *mut sockaddr_storage, *mut socklen_t) -> i8;
type DeviceOf = unsafe extern "C" fn(c_int, *mut c_char, usize) -> i8;
type AddressOf = unsafe extern "C" fn(*const c_char, u16, *mut sockaddr, *mut sockaddr) -> i8;

static CONNECT: OnceLock<Connect> = OnceLock::new();
static ACCEPT: OnceLock<Accept> = OnceLock::new();
static PEER_OF: OnceLock<PeerOf> = OnceLock::new();
static DEVICE_OF: OnceLock<DeviceOf> = OnceLock::new();
static ADDRESS_OF: OnceLock<AddressOf> = OnceLock::new();

/// Calls `create`, which starts one worker, and returns where that listens on the loopback device.
///
/// The address there is an alias, made from `random`. Peers can tell it from every other worker's,
/// whatever addresses their hosts share. UCX reaches another's alias only through an [`offer`].
pub fn with_alias<T>(random: u32, create: impl FnOnce() -> T) -> (T, Option<SocketAddr>) {
    // The last address is for broadcasts.
    let alias = Ipv4Addr::from(ALIASES.0 | (random % !ALIASES.1));
    ALIAS.set(Some(alias));
    let created = create();
    ALIAS.set(None);
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let fds = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let listeners = fds.filter(|&fd| option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Some(1));
    let mut addresses = listeners.filter_map(local_address);
    (created, addresses.find(|address| address.ip() == alias))
}

/// Whether `address` is of the kind that [`with_alias`] gives a worker.
pub fn is_alias(address: SocketAddr) -> bool {
    matches!(address, SocketAddr::V4(it) if it.ip().to_bits() & ALIASES.1 == ALIASES.0)
}

/// Has UCX get `socket` when it next dials `address` or accepts from there.
///
/// It is then told that the socket is on `device`, and has these local and remote `ends`.
pub fn offer(
    address: SocketAddr,
    socket: TcpStream,
    ends: [SocketAddr; 2],
    device: &str,
) -> io::Result<Offer> {
    // `take` peeks at it under the table's lock.
    socket.set_nonblocking(true)?;
    let (fd, device) = (socket.as_raw_fd(), device.into());
    let mut table = table();
    let offered = table.offered.entry(address).or_default();
    offered.sockets.push((socket, Guise { ends, device }));
    offered.offers += 1;
    Ok(Offer {
        address,
        socket: fd,
    })
}

/// The ends that were given with a socket that UCX has taken.
pub fn ends(socket: RawFd) -> Option<[SocketAddr; 2]> {
    guise(socket, |guise| guise.ends)
}

impl Drop for Offer {
    fn drop(&mut self) {
        let mut table = table();
        let Some(Offered { sockets, offers }) = table.offered.get_mut(&self.address) else {
            return;
        };
        *offers -= 1;
        // If UCX took another offer's socket in place of this one, that offer needs this one.
        if sockets.len() > *offers {
            let own = (sockets.iter()).position(|(each, _)| each.as_raw_fd() == self.socket);
            sockets.remove(own.unwrap_or(0));
        }
        if *offers == 0 {
            table.offered.remove(&self.address);
        }
    }
}

pub(crate) fn mend(uct: &Loaded) -> Option<()> {
    // SAFETY: every supported release declares the functions with these types.
    unsafe {
        wrap(uct, c"ucs_socket_connect", &CONNECT, connect)?;
        wrap(uct, c"ucs_socket_accept", &ACCEPT, accept)?;
        wrap(uct, c"ucs_socket_getpeername", &PEER_OF, peer_of)?;
        wrap(uct, c"ucs_sockaddr_get_ifname", &DEVICE_OF, device_of)?;
        wrap(uct, c"ucs_netif_get_addr", &ADDRESS_OF, address_of)
    }
}

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn guise<T>(socket: RawFd, read: impl FnOnce(&Guise) -> T) -> Option<T> {
    let table = table();
    let (was, guise) = table.taken.get(&socket)?;
    (inode(socket) == Some(*was)).then(|| read(guise))
}

/// Makes UCX's descriptor `fd` name a socket that is offered for `address`, if there is one.
fn take(address: SocketAddr, fd: RawFd, prepare: impl FnOnce(RawFd)) -> Option<()> {
    let mut table = table();
    let sockets = &mut table.offered.get_mut(&address)?.sockets;
    let has_ended = |socket: &TcpStream| match socket.peek(&mut [0]) {
        Ok(len) => len == 0,
        Err(error) => error.kind() != io::ErrorKind::WouldBlock,
    };
    let last = sockets.len().checked_sub(1)?;
    let live = sockets.iter().position(|(socket, _)| !has_ended(socket));
    let (socket, guise) = sockets.remove(live.unwrap_or(last));
    prepare(socket.as_raw_fd());
    // SAFETY: `fd` is a socket that UCX has just made, and has put in no epoll set yet.
    (unsafe { libc::dup3(socket.as_raw_fd(), fd, libc::O_CLOEXEC) } == fd).then_some(())?;
    table.taken.insert(fd, (inode(fd)?, guise));
    Some(())
}

unsafe extern "C" fn connect(fd: c_int, peer: *const sockaddr) -> i8 {
    // SAFETY: UCX passes a whole IP socket address.
    let address = unsafe { from_c(peer) };
    if take(address, fd, |socket| copy_options(fd, socket)).is_some() {
        return OK;
    }
    // Something else may have that port on this host. Only NIXL dials its own alias.
    if is_alias(address) && ALIAS.get().is_none_or(|own| own != address.ip()) {
        return UNREACHABLE;
    }
    // SAFETY: these are UCX's own arguments.
    unsafe { CONNECT.wait()(fd, peer) }
}

unsafe extern "C" fn accept(
    listener: c_int,
    peer: *mut sockaddr,
    len: *mut socklen_t,
    accepted: *mut c_int,
) -> i8 {
    // SAFETY: these are UCX's own arguments, and a success has filled `peer` and `accepted`.
    unsafe {
        let status = ACCEPT.wait()(listener, peer, len, accepted);
        if status == OK {
            // UCX would keep an unused one for ever if the peer's host went.
            let keep_alive =
                |socket| set_option(socket, libc::SOL_SOCKET, libc::SO_KEEPALIVE, Some(1));
            take(from_c(peer), *accepted, keep_alive);
        }
        status
    }
}

unsafe extern "C" fn peer_of(fd: c_int, peer: *mut sockaddr_storage, len: *mut socklen_t) -> i8 {
    // SAFETY: these are UCX's own arguments, and `peer` has room for any address.
    unsafe {
        let status = PEER_OF.wait()(fd, peer, len);
        if let (OK, Some([_, remote])) = (status, ends(fd)) {
            *len = to_c(remote, peer.cast());
        }
        status
    }
}

unsafe extern "C" fn device_of(fd: c_int, name: *mut c_char, room: usize) -> i8 {
    // SAFETY: these are UCX's own arguments, and `name` has `room` bytes.
    unsafe {
        let Some(device) = guise(fd, |it| it.device.clone()).filter(|it| it.len() < room) else {
            return DEVICE_OF.wait()(fd, name, room);
        };
        name.copy_from(device.as_ptr().cast(), device.len());
        name.add(device.len()).write(0);
        OK
    }
}

unsafe extern "C" fn address_of(
    device: *const c_char,
    family: u16,
    address: *mut sockaddr,
    mask: *mut sockaddr,
) -> i8 {
    // SAFETY: these are UCX's own arguments. Each is null, or a string or room for any address.
    unsafe {
        let is_loopback = || !device.is_null() && CStr::from_ptr(device) == c"lo";
        let Some(alias) = ALIAS.get().filter(|_| is_loopback() && !address.is_null()) else {
            return ADDRESS_OF.wait()(device, family, address, mask);
        };
        let status = ADDRESS_OF.wait()(device, libc::AF_INET as u16, address, mask);
        to_c((alias, 0).into(), address);
        status
    }
}

fn copy_options(from: RawFd, to: RawFd) {
    for (level, name) in OPTIONS {
        set_option(to, level, name, option(from, level, name));
    }
    // Setting a buffer's size stops the kernel's tuning, so only one that UCX has set is copied.
    // SAFETY: the call takes no pointer, and the descriptor is new.
    let Some(fresh) = (unsafe {
        let fd = libc::socket(libc::AF_INET, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))
    }) else {
        return;
    };
    for name in [libc::SO_SNDBUF, libc::SO_RCVBUF] {
        let size = |fd| option(fd, libc::SOL_SOCKET, name);
        let chosen = size(from).filter(|&it| Some(it) != size(fresh.as_raw_fd()));
        // The kernel reports twice what it was given.
        set_option(to, libc::SOL_SOCKET, name, chosen.map(|size| size / 2));
    }
}

fn option(socket: RawFd, level: c_int, name: c_int) -> Option<c_int> {
    let (mut value, mut len) = (0, size_of::<c_int>() as socklen_t);
    // SAFETY: the value has the stated size.
    let result =
        unsafe { libc::getsockopt(socket, level, name, (&raw mut value).cast(), &mut len) };
    (result == 0).then_some(value)
}

fn set_option(socket: RawFd, level: c_int, name: c_int, value: Option<c_int>) {
    if let Some(value) = value {
        _ = crate::sockets::set_option(socket, level, name, &value);
    }
}

/// # Safety
/// `address` is a whole IP socket address.
unsafe fn from_c(address: *const sockaddr) -> SocketAddr {
    // SAFETY: the caller's promise. UCX does not align all of them.
    unsafe {
        let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
        let port = u16::from_be(v4.sin_port);
        if c_int::from(v4.sin_family) == libc::AF_INET {
            return (v4.sin_addr.s_addr.to_ne_bytes(), port).into();
        }
        let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
        (v6.sin6_addr.s6_addr, port).into()
    }
}

/// Returns the size of what it has written.
///
/// # Safety
/// `to` has room for an address of that family, and is aligned for it.
unsafe fn to_c(address: SocketAddr, to: *mut sockaddr) -> socklen_t {
    // SAFETY: the caller's promise, and all zeros is a valid address of either family.
    unsafe {
        match address {
            SocketAddr::V4(address) => {
                let mut v4: libc::sockaddr_in = mem::zeroed();
                (v4.sin_family, v4.sin_port) = (libc::AF_INET as _, address.port().to_be());
                v4.sin_addr.s_addr = u32::from_ne_bytes(address.ip().octets());
                ptr::write(to.cast(), v4);
                size_of_val(&v4) as _
            }
            SocketAddr::V6(address) => {
                let mut v6: libc::sockaddr_in6 = mem::zeroed();
                (v6.sin6_family, v6.sin6_port) = (libc::AF_INET6 as _, address.port().to_be());
                v6.sin6_addr.s6_addr = address.ip().octets();
                ptr::write(to.cast(), v6);
                size_of_val(&v6) as _
            }
        }
    }
}
