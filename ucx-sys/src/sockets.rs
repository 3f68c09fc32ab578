//! Mends how every copy of UCX in the process opens its sockets.
//!
//! UCX opens them without close-on-exec, so a child process would keep a dead parent's connections
//! open. And when `accept` finds no free descriptor, UCX closes its listening socket for good. It
//! has no setting for either, and makes both calls from `libucs`, whose imports are redirected here.
//!
//! Before 1.18, UCX also keeps a closed socket's pending event, and aborts if another worker has that
//! number by then. There, sockets take their numbers in turn.
//!
//! Both sys crates compile this file.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::mem::{self, ManuallyDrop};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{FromRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{io, ptr, slice};

use libc::{sockaddr, socklen_t};

use crate::object::{self, Loaded};

const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
/// The tags of each table of relocations and of its size: `DT_RELA`, then `DT_JMPREL`.
const RELOCATIONS: [(u64, u64); 2] = [(7, 8), (23, 2)];

/// A connection request starts with its length and a status of 0, padded to this size.
const REQUEST_HEADER: usize = 16;
/// UCX's default for `TCP_CM_PRIV_DATA_LEN` is 2048.
const LONGEST_REQUEST: usize = 8192;

/// A flag that means nothing to a socket, and marks a listener that is for this host alone. Either
/// sys crate's `accept` may be the one in use, so the mark cannot be in a table.
pub(crate) const LOCAL_ONLY: c_int = libc::O_APPEND;

/// A descriptor that is given up for a moment when there is no other.
static RESERVE: Mutex<Option<File>> = Mutex::new(None);

/// Whether a copy keeps the events of closed sockets.
static KEEPS_EVENTS: AtomicBool = AtomicBool::new(false);
/// How far a socket's number can then be above the lowest that is free.
const NUMBERS: c_int = 256;

/// Redirects the calls of each copy that has been loaded.
pub(crate) fn mend() {
    for ucs in &object::ucs_copies() {
        // SAFETY: each replacement has the type of its function.
        unsafe {
            redirect(ucs, c"socket", socket as *const ());
            redirect(ucs, c"accept", accept as *const ());
        }
        // SAFETY: the function, which came with UCX's own fix, is not called.
        let fix = (ucs.pin()).map(|it| unsafe { it.function::<fn()>(c"ucs_mpmc_queue_remove_if") });
        KEEPS_EVENTS.fetch_or(fix.is_some_and(|it| it.is_err()), Relaxed);
        keep_reserve();
    }
}

/// Moves a new socket to a number that no other has had lately, if that is needed and one is free.
fn renumber(socket: c_int) -> c_int {
    static NEXT: AtomicI32 = AtomicI32::new(0);
    if socket < 0 || !KEEPS_EVENTS.load(Relaxed) {
        return socket;
    }
    let least = Some(NEXT.load(Relaxed)).filter(|&next| next - socket <= NUMBERS);
    // SAFETY: the descriptor is new, and the calls take no pointer.
    unsafe {
        let moved = libc::fcntl(socket, libc::F_DUPFD_CLOEXEC, least.unwrap_or(0));
        NEXT.store(moved + 1, Relaxed);
        if moved < 0 {
            return socket;
        }
        libc::close(socket);
        moved
    }
}

fn keep_reserve() {
    let mut reserve = RESERVE.lock().unwrap_or_else(PoisonError::into_inner);
    *reserve = reserve.take().or_else(|| File::open("/dev/null").ok());
}

/// Makes one descriptor free for `call`, which closes what it opens.
pub(crate) fn with_reserve<T>(call: impl FnOnce() -> T) -> T {
    let mut reserve = RESERVE.lock().unwrap_or_else(PoisonError::into_inner);
    *reserve = None;
    let result = call();
    *reserve = File::open("/dev/null").ok();
    result
}

extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: the call takes no pointer.
    renumber(unsafe { libc::socket(domain, kind | libc::SOCK_CLOEXEC, protocol) })
}

/// Hangs up on a stray caller, or one for whom there is no descriptor, and reports that as nobody
/// calling.
unsafe extern "C" fn accept(listener: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int {
    // SAFETY: the arguments are those of UCX's own call.
    let accept = || unsafe { libc::accept4(listener, peer, len, libc::SOCK_CLOEXEC) };
    keep_reserve();
    let accepted = accept();
    let errno = match io::Error::last_os_error().raw_os_error() {
        _ if accepted >= 0 && !is_stray(listener, accepted) && !is_outsider(listener, accepted) => {
            return renumber(accepted);
        }
        _ if accepted >= 0 => {
            // SAFETY: the descriptor is new.
            unsafe { libc::close(accepted) };
            libc::EAGAIN
        }
        Some(libc::EMFILE | libc::ENFILE) => {
            with_reserve(|| {
                let turned_away = accept();
                if turned_away >= 0 {
                    // SAFETY: the descriptor is new.
                    unsafe { libc::close(turned_away) };
                }
            });
            libc::EAGAIN
        }
        Some(errno @ (libc::EBADF | libc::EINVAL | libc::ENOTSOCK)) => errno,
        // The rest concern one caller, or one moment.
        _ => libc::EAGAIN,
    };
    // SAFETY: this is the calling thread's `errno`.
    unsafe { *libc::__errno_location() = errno };
    -1
}

/// Whether the listener is for this host alone, and the caller has an address of another.
fn is_outsider(listener: c_int, caller: c_int) -> bool {
    // SAFETY: the call takes no pointer.
    if unsafe { libc::fcntl(listener, libc::F_GETFL) } & LOCAL_ONLY == 0 {
        return false;
    }
    // SAFETY: the stream is only asked for its addresses, and is not closed.
    let stream = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(caller) });
    let (Ok(local), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else {
        return true;
    };
    !(peer.ip().is_loopback() || peer.ip() == local.ip() || is_own(peer))
}

/// Whether this host would send to `address` from that very one. A bind proves nothing, since with
/// `ip_nonlocal_bind` any succeeds.
fn is_own(address: SocketAddr) -> bool {
    let any = match address {
        SocketAddr::V4(_) => SocketAddr::from(([0_u8; 4], 0)),
        SocketAddr::V6(_) => SocketAddr::from(([0_u8; 16], 0)),
    };
    let source = UdpSocket::bind(any).and_then(|it| it.connect(address).and(it.local_addr()));
    source.is_ok_and(|source| source.ip() == address.ip())
}

/// Whether a screened listener's caller has sent what no connection request starts with.
fn is_stray(listener: c_int, caller: c_int) -> bool {
    let (mut defers, mut size) = (0 as c_int, size_of::<c_int>() as socklen_t);
    let mut bytes = [0_u8; REQUEST_HEADER + LONGEST_REQUEST + 1];
    // SAFETY: each buffer has the stated size.
    let peeked = unsafe {
        let (level, name) = (libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT);
        libc::getsockopt(listener, level, name, (&raw mut defers).cast(), &mut size);
        if defers == 0 {
            return false;
        }
        let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
        libc::recv(caller, bytes.as_mut_ptr().cast(), bytes.len(), flags)
    };
    // With a full backlog the kernel does not wait for the first bytes.
    let Ok(peeked) = usize::try_from(peeked) else {
        return false;
    };
    let [length @ .., status] = *bytes.first_chunk::<9>().unwrap_or(&[0; 9]);
    let length = usize::from_ne_bytes(length);
    let is_header = status == 0 && (1..=LONGEST_REQUEST).contains(&length);
    !(is_header && (REQUEST_HEADER..=REQUEST_HEADER + length).contains(&peeked))
}

/// Has `object` call `replacement` in place of the function `name` that it imports.
///
/// # Safety
/// `replacement` is a function of the same type, which can stand in for it.
pub(crate) unsafe fn redirect(object: &Loaded, name: &CStr, replacement: *const ()) -> Option<()> {
    for word in imports(object, name)? {
        // SAFETY: the word holds the address of the function.
        unsafe { object.overwrite(word, replacement.expose_provenance() as u64) }?;
    }
    Some(())
}

/// Like [`redirect`], and keeps in `inner` what the replacement is to call. That is the other sys
/// crate's replacement, if both use this copy and the other came first.
///
/// # Safety
/// `F` is the type of the function.
pub(crate) unsafe fn wrap<F: Copy>(
    object: &Loaded,
    name: &'static CStr,
    inner: &OnceLock<F>,
    replacement: F,
) -> Option<()> {
    let word = *imports(object, name)?.first()?;
    // SAFETY: the caller's promise. The word holds a function's address, or points back into the
    // object if the dynamic linker has not bound it yet.
    unsafe {
        let current = ptr::with_exposed_provenance(word.read() as usize);
        let is_bound = object::file_holding(current).as_ref() != Some(&object.file);
        let current = match is_bound {
            true => mem::transmute_copy(&current),
            false => object.pin()?.function(name).ok()?,
        };
        inner.set(current).ok()?;
        redirect(object, name, mem::transmute_copy(&replacement))
    }
}

/// The words through which `object` calls the function `name`.
fn imports(object: &Loaded, name: &CStr) -> Option<Vec<*mut u64>> {
    object.pin()?;
    let mut words = Vec::new();
    // SAFETY: the object is pinned.
    let value = |tag| Some(unsafe { object.dynamic_entry(tag)?.read() } as usize);
    // Most dynamic linkers have added the base to these already.
    let base = object.base;
    let address = |tag| value(tag).map(|at| if at < base { at + base } else { at });
    let symbols = ptr::with_exposed_provenance::<libc::Elf64_Sym>(address(DT_SYMTAB)?);
    let names = ptr::with_exposed_provenance::<c_char>(address(DT_STRTAB)?);
    let tables = RELOCATIONS
        .iter()
        .filter_map(|&(table, size)| address(table).zip(value(size)));
    for (table, size) in tables {
        let table = ptr::with_exposed_provenance::<[u64; 3]>(table);
        // SAFETY: a relocation is the offset of a word, a symbol's index in the high half of the
        // next, and an addend. The word of an imported function holds its address.
        unsafe {
            for &[offset, info, _] in slice::from_raw_parts(table, size / size_of::<[u64; 3]>()) {
                let symbol = &*symbols.add((info >> 32) as usize);
                if CStr::from_ptr(names.add(symbol.st_name as usize)) == name {
                    words.push(ptr::with_exposed_provenance_mut(base + offset as usize));
                }
            }
        }
    }
    Some(words)
}

pub(crate) fn local_address(socket: RawFd) -> Option<SocketAddr> {
    // SAFETY: the stream is only asked for its address, and is not closed.
    let stream = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(socket) });
    stream.local_addr().ok()
}

pub(crate) fn set_option<T>(socket: RawFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (value, len) = (ptr::from_ref(value).cast(), size_of::<T>() as _);
    // SAFETY: the value has the stated size, and the kernel checks any pointer in it.
    match unsafe { libc::setsockopt(socket, level, name, value, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn inode(descriptor: RawFd) -> Option<libc::ino_t> {
    // SAFETY: all zeros is a valid `stat`, which the call fills.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        (libc::fstat(descriptor, &mut status) == 0).then_some(status.st_ino)
    }
}
