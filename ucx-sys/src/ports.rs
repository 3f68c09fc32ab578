//! Keeps strangers from the TCP ports on which UCX listens.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use crate::object;
use crate::sockets::{LOCAL_ONLY, inode, local_address, redirect, set_option};

/// The listening sockets of a worker, which take only what comes over loopback.
///
/// UCX listens on every device as soon as a worker is made, and parses whatever arrives there.
#[derive(Debug, Default)]
pub struct LocalPorts {
    sockets: Vec<(RawFd, libc::ino_t)>,
    are_open: bool,
}

thread_local!(static COLLECTED: RefCell<Option<LocalPorts>> = const { RefCell::new(None) });
thread_local!(static SCREENS: Cell<bool> = const { Cell::new(false) });

/// How long the kernel keeps a silent caller from a listener, in seconds.
const SILENCE: c_int = 3600;

/// Calls `create`, which makes a listener. Its callers then reach UCX only if their first bytes
/// can start a connection request. Others, such as a health check's, can make UCX abort.
pub fn screened<T>(create: impl FnOnce() -> T) -> T {
    redirect_listen();
    SCREENS.set(true);
    let created = create();
    SCREENS.set(false);
    created
}

fn redirect_listen() {
    for ucs in &object::ucs_copies() {
        // SAFETY: the replacement has the function's type.
        unsafe { redirect(ucs, c"listen", listen as *const ()) };
    }
}

impl LocalPorts {
    /// Calls `create`, and restricts the sockets on which UCX begins to listen within that call.
    pub fn of<T>(create: impl FnOnce() -> T) -> (T, Self) {
        redirect_listen();
        COLLECTED.set(Some(Self::default()));
        let created = create();
        (created, COLLECTED.take().unwrap_or_default())
    }

    /// Lets other hosts reach the ports from now on.
    pub fn open(&mut self) {
        if std::mem::replace(&mut self.are_open, true) {
            return;
        }
        for socket in self.live() {
            let _ = set_option(socket, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, &0_i32);
            mark_local(socket, false);
        }
    }

    /// Where the worker listens.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.live().filter_map(local_address).collect()
    }

    /// UCX closes those of the transports that it finds no use for.
    fn live(&self) -> impl Iterator<Item = RawFd> {
        let live = (self.sockets.iter()).filter(|&&(fd, was)| inode(fd) == Some(was));
        live.map(|&(fd, _)| fd)
    }
}

extern "C" fn listen(socket: c_int, backlog: c_int) -> c_int {
    if SCREENS.get() {
        // The redirected `accept` looks at the first bytes where this option has waited for them.
        let _ = set_option(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, &SILENCE);
    }
    let _ = COLLECTED.try_with(|collected| {
        if let Some(ports) = &mut *collected.borrow_mut() {
            // Recent kernels let only a privileged process filter a TCP socket.
            if restrict(socket).is_err() {
                mark_local(socket, true);
            }
            ports
                .sockets
                .extend(inode(socket).map(|inode| (socket, inode)));
        }
    });
    // SAFETY: the call takes no pointer.
    unsafe { libc::listen(socket, backlog) }
}

/// Has the redirected `accept` hang up on other hosts, or no longer.
fn mark_local(socket: RawFd, is_local: bool) {
    // SAFETY: neither call takes a pointer.
    unsafe {
        let others = libc::fcntl(socket, libc::F_GETFL) & !LOCAL_ONLY;
        libc::fcntl(
            socket,
            libc::F_SETFL,
            others | if is_local { LOCAL_ONLY } else { 0 },
        );
    }
}

/// Has the kernel drop every packet for `socket` that comes from another kind of device.
fn restrict(socket: RawFd) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, skip_if_false| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    };
    let device_type = (libc::SKF_AD_OFF + libc::SKF_AD_HATYPE) as u32;
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, device_type, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::ARPHRD_LOOPBACK.into(), 1),
        step(BPF_RET | BPF_K, u32::MAX, 0),
        step(BPF_RET | BPF_K, 0, 0),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}
