//! What the agent's thread sleeps on.
//!
//! NIXL offers no descriptor for arrivals. But UCX's TCP transport keeps its sockets in an epoll
//! set, which is readable whenever there is something to do, so those sets are watched. This is
//! only a hint: without it the thread still wakes on its tick.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const WOKEN: u8 = 2;

#[derive(Debug)]
pub(crate) struct Wakeup {
    event: OwnedFd,
    traffic: OwnedFd,
    state: AtomicU8,
}

impl Wakeup {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: each call returns a new descriptor or an error.
        let (event, traffic) = unsafe {
            (
                owned(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK))?,
                owned(libc::epoll_create1(libc::EPOLL_CLOEXEC))?,
            )
        };
        Ok(Self {
            event,
            traffic,
            state: AtomicU8::new(AWAKE),
        })
    }

    /// Counts `fd` becoming readable as traffic, until it is closed.
    pub(crate) fn watch(&self, fd: RawFd) -> bool {
        // Edge-triggered, so that a descriptor which nobody drains cannot keep the thread awake.
        let mut event = libc::epoll_event {
            events: (libc::EPOLLIN | libc::EPOLLET) as u32,
            u64: 0,
        };
        // SAFETY: the event is valid for the call, which does nothing to `fd` itself.
        unsafe {
            libc::epoll_ctl(
                self.traffic.as_raw_fd(),
                libc::EPOLL_CTL_ADD,
                fd,
                &mut event,
            ) == 0
        }
    }

    /// Ends the present or the next `sleep`. It costs a system call only in the first case.
    pub(crate) fn wake(&self) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            // SAFETY: the descriptor is an open eventfd.
            unsafe { libc::eventfd_write(self.event.as_raw_fd(), 1) };
        }
    }

    /// Whether there has been traffic since the last call.
    pub(crate) fn take_traffic(&self) -> bool {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 16];
        // SAFETY: the array has room for as many events as are asked for.
        unsafe { libc::epoll_wait(self.traffic.as_raw_fd(), events.as_mut_ptr(), 16, 0) > 0 }
    }

    /// Sleeps until `wake` is called, `limit` has passed or, if `on_traffic`, there is traffic.
    pub(crate) fn sleep(&self, limit: Duration, on_traffic: bool) {
        if self.state.swap(ASLEEP, Ordering::AcqRel) != WOKEN {
            let mut fds = [&self.event, &self.traffic].map(|fd| libc::pollfd {
                fd: fd.as_raw_fd(),
                events: libc::POLLIN,
                revents: 0,
            });
            let limit = libc::timespec {
                tv_sec: limit.as_secs() as _,
                tv_nsec: limit.subsec_nanos() as _,
            };
            // SAFETY: the pointers are valid for the calls, and the count is within the array.
            unsafe {
                libc::ppoll(
                    fds.as_mut_ptr(),
                    if on_traffic { 2 } else { 1 },
                    &limit,
                    ptr::null(),
                );
                if fds[0].revents != 0 {
                    libc::eventfd_read(self.event.as_raw_fd(), &mut 0);
                }
            }
        }
        self.state.swap(AWAKE, Ordering::AcqRel);
    }
}

/// # Safety
///
/// `fd` is negative, or open with no other owner.
pub(crate) unsafe fn owned(fd: RawFd) -> io::Result<OwnedFd> {
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
