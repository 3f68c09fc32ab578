//! Drives the UCX worker of an agent that other code has made.
//!
//! Such an agent usually has NIXL's progress thread, which would run UCX's callbacks at any moment.
//! Only that thread arms the worker, so it is made to wait there. The worker's epoll sets were made
//! unseen, and are noted as it polls them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::object::{self, file_holding};
use crate::plugin::{Created, UCX, progress};
use crate::sockets::redirect;

const PATIENCE: Duration = Duration::from_secs(10);

type WaitForSet =
    unsafe extern "C" fn(*mut c_void, *mut c_uint, c_int, *const c_void, *mut c_void) -> i8;

struct Wakeups {
    arm: unsafe extern "C" fn(*mut c_void) -> i8,
    signal: unsafe extern "C" fn(*mut c_void) -> i8,
    descriptor: unsafe extern "C" fn(*mut c_void, *mut c_int) -> i8,
    wait_for_set: WaitForSet,
}

static WAKEUPS: OnceLock<Wakeups> = OnceLock::new();
static RELEASED: Condvar = Condvar::new();

thread_local! {
    /// Where to note the sets, while this thread is inside `Takeover::progress`.
    static SETS: Cell<Option<NonNull<Vec<RawFd>>>> = const { Cell::new(None) };
}

/// A worker that no thread of NIXL's drives, until this is dropped. Drop it before destroying the
/// agent, which waits for that thread.
#[derive(Debug)]
pub struct Takeover(*mut c_void);

// SAFETY: its method requires the caller to have the agent to itself.
unsafe impl Send for Takeover {}

impl Takeover {
    /// Takes the worker on which `connect` makes an endpoint. It fails if the plugin is not a
    /// `libplugin_UCX.so`, or if the progress thread does not stop.
    ///
    /// # Safety
    ///
    /// The caller has the worker's agent to itself.
    pub unsafe fn of(connect: impl FnOnce()) -> Option<Self> {
        static HOOKED: OnceLock<Option<()>> = OnceLock::new();
        let worker = Created::by(connect).1.endpoint?.worker;
        (*HOOKED.get_or_init(hook))?;
        taken().insert(worker.addr(), false);
        let (this, ucx, mut fd) = (Self(worker), WAKEUPS.wait(), -1);
        // SAFETY: the worker lives as long as its agent. NIXL gives it a descriptor only for the thread.
        let has_thread = unsafe { (ucx.descriptor)(worker, &mut fd) } == 0 && fd >= 0;
        let deadline = Instant::now() + PATIENCE;
        while has_thread && !taken()[&worker.addr()] {
            (Instant::now() < deadline).then_some(())?;
            // SAFETY: any thread may signal a worker that has a descriptor.
            unsafe { (ucx.signal)(worker) };
            thread::sleep(Duration::from_micros(200));
        }
        Some(this)
    }

    /// Runs the transports until they are idle, and adds the epoll sets of TCP to `socket_sets`.
    ///
    /// # Safety
    ///
    /// The agent is alive, and the caller has it to itself.
    pub unsafe fn progress(&self, socket_sets: &mut Vec<RawFd>) {
        SETS.set(Some(NonNull::from(socket_sets)));
        // SAFETY: the caller's promise.
        unsafe { progress(self.0) };
        SETS.set(None);
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        taken().remove(&self.0.addr());
        RELEASED.notify_all();
    }
}

/// The workers that are taken, and whether the thread of each is waiting.
fn taken() -> MutexGuard<'static, BTreeMap<usize, bool>> {
    static TAKEN: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());
    TAKEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn hook() -> Option<()> {
    let loaded = object::loaded();
    let plugin = (loaded.iter()).find(|each| each.is_named("libplugin_UCX.so"))?;
    let symbols = plugin.pin()?;
    // SAFETY: every UCX declares the functions with these types, which the replacements have too.
    unsafe {
        _ = WAKEUPS.set(Wakeups {
            arm: symbols.function(c"ucp_worker_arm").ok()?,
            signal: symbols.function(c"ucp_worker_signal").ok()?,
            descriptor: symbols.function(c"ucp_worker_get_efd").ok()?,
            wait_for_set: symbols.function(c"ucs_event_set_wait").ok()?,
        });
        let uct = file_holding(symbols.function(c"uct_iface_open").ok()?)?;
        let uct = loaded.iter().find(|each| each.file == uct)?;
        redirect(uct, c"ucs_event_set_wait", wait_for_set as *const ())?;
        redirect(plugin, c"ucp_worker_arm", arm as *const ())
    }
}

unsafe extern "C" fn arm(worker: *mut c_void) -> i8 {
    let is_taken = |taken: &mut BTreeMap<usize, bool>| {
        (taken.get_mut(&worker.addr()).map(|waits| *waits = true)).is_some()
    };
    drop(RELEASED.wait_while(taken(), is_taken));
    // SAFETY: this is the plugin's own argument, and it joins this thread before it destroys that.
    unsafe { (WAKEUPS.wait().arm)(worker) }
}

unsafe extern "C" fn wait_for_set(
    set: *mut c_void,
    count: *mut c_uint,
    timeout: c_int,
    handler: *const c_void,
    argument: *mut c_void,
) -> i8 {
    let mut fd = -1;
    // SAFETY: these are UCX's own arguments. The sets are this thread's, and not otherwise in use.
    unsafe {
        if let Some(mut sets) = SETS.get()
            && (UCX.wait().set_descriptor)(set, &mut fd) == 0
            && !sets.as_ref().contains(&fd)
        {
            sets.as_mut().push(fd);
        }
        (WAKEUPS.wait().wait_for_set)(set, count, timeout, handler, argument)
    }
}
