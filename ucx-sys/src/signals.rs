//! Gives back the signals that UCX takes when it is loaded.
//!
//! Both sys crates compile this file.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use crate::object::{Object, file_holding};
use crate::{hooks, modules, sockets};

/// When dropped, undoes every signal handler that a copy of UCX has installed since it was made.
///
/// UCX's constructor takes SIGHUP, and in some builds SIGSEGV, SIGBUS, SIGILL and SIGFPE. Hold a
/// guard over any call that may load it. Handlers that the program installs meanwhile are left
/// alone, and guards may nest or overlap on different threads.
///
/// A copy also takes the `munmap` hook from any before it, whose registration cache would go stale.
/// Dropping the guard has the new copy pass those events on. A guard also keeps the modules of
/// a UCX from binding to those of NIXL's copy, and has each copy open its later sockets with
/// close-on-exec and survive a shortage of descriptors.
#[derive(Debug)]
#[must_use = "the handlers are restored when the guard is dropped"]
pub struct SignalGuard {
    before: [libc::sighandler_t; STANDARD_SIGNALS],
}

const STANDARD_SIGNALS: usize = 31;

/// Each copy of UCX in the process may have put its handler on top of another's.
const MAX_COPIES: usize = 4;

impl SignalGuard {
    /// Notes the present handlers.
    pub fn new() -> Self {
        modules::hide_nixls();
        Self {
            before: std::array::from_fn(|index| handler(index as c_int + 1)),
        }
    }
}

impl Default for SignalGuard {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        for (signal, before) in (1..).zip(self.before) {
            for _ in 0..MAX_COPIES {
                let now = handler(signal);
                if now == before || give_back(signal, now).is_none() {
                    break;
                }
            }
        }
        hooks::chain();
        sockets::mend();
        modules::hide_nixls();
    }
}

fn handler(signal: c_int) -> libc::sighandler_t {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// If `handler` is UCX's, has that copy put back the action it displaced. UCX knows that exactly;
/// what a guard noted may be the handler of a copy that another thread was loading just then.
fn give_back(signal: c_int, handler: libc::sighandler_t) -> Option<()> {
    let file = file_holding(handler as *const c_void)?;
    if !file.file_name()?.to_str()?.starts_with("libucs") {
        return None;
    }
    let ucs = Object::open(&file, libc::RTLD_LAZY).ok()?;
    // SAFETY: this is the function's signature in ucs/debug/debug.h. It takes any signal number.
    unsafe {
        let disable: unsafe extern "C" fn(c_int) =
            ucs.function(c"ucs_debug_disable_signal").ok()?;
        disable(signal);
    }
    Some(())
}
