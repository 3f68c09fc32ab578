//! Sees the UCX objects that NIXL makes and does not give out.
//!
//! Two imports of NIXL's UCX plugin and its UCX are pointed at functions that pass the call on and
//! note its result. Before 1.5, two more keep NIXL from using an endpoint that it has closed. And one
//! keeps the target of an emulated put from aborting when the writer has died.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::common::printed;
use crate::object::{self, file_holding};
use crate::sockets::redirect;
use crate::watch::ErrorWatch;

/// The functions of the UCX that the plugin is bound to.
pub(crate) struct Ucx {
    create_endpoint: unsafe extern "C" fn(*mut c_void, *const c_void, *mut *mut c_void) -> i8,
    close_endpoint: unsafe extern "C" fn(*mut c_void, c_uint) -> *mut c_void,
    unpack_key: unsafe extern "C" fn(*mut c_void, *const c_void, *mut *mut c_void) -> i8,
    print_endpoint: unsafe extern "C" fn(*mut c_void, *mut libc::FILE),
    flush_worker: unsafe extern "C" fn(*mut c_void, *const c_void) -> *mut c_void,
    flush_endpoint: unsafe extern "C" fn(*mut c_void, *const c_void) -> *mut c_void,
    progress: unsafe extern "C" fn(*mut c_void) -> u32,
    request_status: unsafe extern "C" fn(*mut c_void) -> i8,
    free_request: unsafe extern "C" fn(*mut c_void),
    create_set: unsafe extern "C" fn(*mut *mut c_void) -> i8,
    pub(crate) set_descriptor: unsafe extern "C" fn(*mut c_void, *mut c_int) -> i8,
}

pub(crate) static UCX: OnceLock<Ucx> = OnceLock::new();

thread_local! {
    /// Where to note what is made, while this thread is inside `Created::by`.
    static NOTES: Cell<Option<NonNull<Created>>> = const { Cell::new(None) };
}

/// What NIXL's UCX made during a call. It is empty unless the plugin is a `libplugin_UCX.so`.
#[derive(Debug, Default)]
pub struct Created {
    /// The first endpoint, which is on the first worker.
    pub endpoint: Option<Endpoint>,
    /// The endpoints on the other workers.
    pub pooled: Vec<PoolEndpoint>,
    /// The epoll sets in which its TCP transport keeps its sockets.
    pub socket_sets: Vec<RawFd>,
}

/// A `ucp_ep_h` that NIXL owns.
#[derive(Debug)]
pub struct Endpoint {
    raw: NonNull<c_void>,
    pub(crate) worker: *mut c_void,
}

/// An endpoint on the worker of a thread of NIXL's pool. It stays valid if it fails.
#[derive(Debug)]
pub struct PoolEndpoint(Endpoint, ErrorWatch);

/// A flush of a [`PoolEndpoint`], or of its worker.
pub type PoolFlush = WorkerFlush;

/// A flush of one of NIXL's endpoints or workers. A worker's ends only after UCX has destroyed the
/// lanes of every endpoint that had failed before it.
#[derive(Debug)]
pub struct WorkerFlush(*mut c_void);

// SAFETY: their methods require the caller to have the agent to itself.
unsafe impl Send for Endpoint {}
// SAFETY: as above.
unsafe impl Send for PoolEndpoint {}
// SAFETY: as above.
unsafe impl Send for WorkerFlush {}

/// Values of `ucs_status_t`. UCX returns an error in place of a request as a small negative address.
const IN_PROGRESS: i8 = 1;
const CONNECTION_RESET: i8 = -25;
const LAST_ERROR: isize = -100;

/// How UCX acknowledges an emulated put over TCP: `UCP_AM_ID_CMPL`, a length of 8, and an id.
const PUT_ACK_ID: u8 = 22;
const PUT_ACK_BYTES: usize = 13;

/// A `ucp_request_param_t` whose mask names no field.
static NO_PARAMETERS: [u64; 32] = [0; 32];

impl Created {
    /// Runs `call`, and notes what is made on this thread. The plugin must have been loaded before.
    pub fn by<T>(call: impl FnOnce() -> T) -> (T, Self) {
        struct Restore(Option<NonNull<Created>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                NOTES.set(self.0);
            }
        }
        static HOOKED: OnceLock<()> = OnceLock::new();
        if HOOKED.get().is_none() && hook().is_some() {
            _ = HOOKED.set(());
        }
        let mut created = Self::default();
        let restore = Restore(NOTES.replace(Some(NonNull::from(&mut created))));
        let result = call();
        drop(restore);
        (result, created)
    }
}

impl Endpoint {
    /// UCX's description of the endpoint, which has a line for each lane.
    ///
    /// # Safety
    ///
    /// The caller has the agent to itself, the peer is still loaded, and its endpoint has not failed.
    #[doc(alias = "ucp_ep_print_info")]
    pub unsafe fn describe(&self) -> Option<String> {
        let ucx = UCX.get()?;
        // SAFETY: the caller vouches for the endpoint.
        Some(printed(|stream| unsafe {
            (ucx.print_endpoint)(self.raw.as_ptr(), stream)
        }))
    }

    /// Starts a flush of the endpoint's worker.
    ///
    /// # Safety
    ///
    /// The agent is alive, and the caller has it to itself.
    #[doc(alias = "ucp_worker_flush_nbx")]
    pub unsafe fn flush_worker(&self) -> WorkerFlush {
        // SAFETY: a worker lives as long as its agent.
        WorkerFlush(unsafe {
            (UCX.wait().flush_worker)(self.worker, NO_PARAMETERS.as_ptr().cast())
        })
    }
}

impl PoolEndpoint {
    /// Whether UCX has reported its failure.
    pub fn has_failed(&self) -> bool {
        self.1.failure().is_some()
    }

    /// Runs its worker's transports until they are idle.
    ///
    /// # Safety
    ///
    /// The agent is alive, and was made with `NIXL_CAPI_THREAD_SYNC_RW`, so its workers have locks.
    #[doc(alias = "ucp_worker_progress")]
    pub unsafe fn progress(&self) {
        // SAFETY: the caller's promise.
        unsafe { progress(self.0.worker) }
    }

    /// Starts a flush of its worker.
    ///
    /// # Safety
    ///
    /// As for [`progress`](Self::progress).
    pub unsafe fn flush_worker(&self) -> PoolFlush {
        // SAFETY: the caller's promise.
        unsafe { self.0.flush_worker() }
    }

    /// Starts a flush of the endpoint.
    ///
    /// # Safety
    ///
    /// As for [`progress`](Self::progress), and the peer is still loaded.
    #[doc(alias = "ucp_ep_flush_nbx")]
    pub unsafe fn flush(&self) -> PoolFlush {
        let endpoint = self.0.raw.as_ptr();
        // SAFETY: the caller's promise.
        WorkerFlush(unsafe { (UCX.wait().flush_endpoint)(endpoint, NO_PARAMETERS.as_ptr().cast()) })
    }

    /// Tells NIXL if it has failed, so that NIXL closes it by force.
    ///
    /// # Safety
    ///
    /// The peer is still loaded, and has no request.
    pub unsafe fn release(self) {
        // SAFETY: the caller's promise.
        unsafe { self.1.pass_on(self.0.raw.as_ptr()) }
    }
}

/// # Safety
///
/// `worker` is live, and has a lock or no other user.
pub(crate) unsafe fn progress(worker: *mut c_void) {
    // SAFETY: the caller's promise.
    while unsafe { (UCX.wait().progress)(worker) } != 0 {}
}

impl WorkerFlush {
    /// Whether it has succeeded, or `None` until it has ended.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::flush_worker`].
    pub unsafe fn outcome(&self) -> Option<bool> {
        if !self.is_request() {
            return Some(self.0.is_null());
        }
        // SAFETY: the request has not been freed.
        let status = unsafe { (UCX.wait().request_status)(self.0) };
        (status != IN_PROGRESS).then_some(status == 0)
    }

    /// Leaves it to UCX, whether or not it has ended.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::flush_worker`].
    pub unsafe fn release(self) {
        if self.is_request() {
            // SAFETY: the request is ours, and is consumed.
            unsafe { (UCX.wait().free_request)(self.0) }
        }
    }

    fn is_request(&self) -> bool {
        !(LAST_ERROR..=0).contains(&self.0.addr().cast_signed())
    }
}

fn hook() -> Option<()> {
    let loaded = object::loaded();
    let plugin = (loaded.iter()).find(|each| each.is_named("libplugin_UCX.so"))?;
    let symbols = plugin.pin()?;
    crate::wireup::mend(&symbols);
    // SAFETY: every UCX declares the functions with these types, which the replacements have too.
    unsafe {
        _ = UCX.set(Ucx {
            create_endpoint: symbols.function(c"ucp_ep_create").ok()?,
            close_endpoint: symbols.function(c"ucp_ep_close_nb").ok()?,
            unpack_key: symbols.function(c"ucp_ep_rkey_unpack").ok()?,
            print_endpoint: symbols.function(c"ucp_ep_print_info").ok()?,
            flush_worker: symbols.function(c"ucp_worker_flush_nbx").ok()?,
            flush_endpoint: symbols.function(c"ucp_ep_flush_nbx").ok()?,
            progress: symbols.function(c"ucp_worker_progress").ok()?,
            request_status: symbols.function(c"ucp_request_check_status").ok()?,
            free_request: symbols.function(c"ucp_request_free").ok()?,
            create_set: symbols.function(c"ucs_event_set_create").ok()?,
            set_descriptor: symbols.function(c"ucs_event_set_fd_get").ok()?,
        });
        // In `libuct`, only the TCP transport makes such sets.
        let uct = file_holding(symbols.function(c"uct_iface_open").ok()?)?;
        let uct = loaded.iter().find(|each| each.file == uct)?;
        redirect(uct, c"ucs_event_set_create", create_set as *const ())?;
        let ucs = file_holding(symbols.function(c"ucs_event_set_create").ok()?)?;
        redirect(
            loaded.iter().find(|each| each.file == ucs)?,
            c"send",
            send as *const (),
        )?;
        redirect(plugin, c"ucp_ep_create", create_endpoint as *const ())?;
        redirect(plugin, c"ucp_ep_close_nb", close_endpoint as *const ())?;
        redirect(plugin, c"ucp_ep_rkey_unpack", unpack_key as *const ())
    }
}

unsafe extern "C" fn create_endpoint(
    worker: *mut c_void,
    parameters: *const c_void,
    endpoint: *mut *mut c_void,
) -> i8 {
    // SAFETY: these are the plugin's own arguments, and on success UCX has filled `endpoint`. The
    // notes are this thread's, and not otherwise in use. The parameters are a variable of the
    // plugin's that it does not read again.
    unsafe {
        let is_pooled = NOTES.get().is_some_and(|it| it.as_ref().endpoint.is_some());
        let watch = is_pooled.then(|| ErrorWatch::install(parameters.cast_mut()));
        let status = (UCX.wait().create_endpoint)(worker, parameters, endpoint);
        if status == 0 {
            closed().remove(&(*endpoint).addr());
        }
        if let (0, Some(mut notes)) = (status, NOTES.get()) {
            let made = NonNull::new(*endpoint).map(|raw| Endpoint { raw, worker });
            match watch {
                Some(watch) => {
                    let pooled = made
                        .zip(watch)
                        .map(|(made, watch)| PoolEndpoint(made, watch));
                    notes.as_mut().pooled.extend(pooled);
                }
                None => notes.as_mut().endpoint = made,
            }
        }
        status
    }
}

/// The endpoints that NIXL has closed on their failure, until UCX uses their addresses again.
fn closed() -> MutexGuard<'static, BTreeSet<usize>> {
    static CLOSED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    CLOSED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// NIXL calls this only before 1.5, from its error callback, and keeps the handle.
unsafe extern "C" fn close_endpoint(endpoint: *mut c_void, mode: c_uint) -> *mut c_void {
    closed().insert(endpoint.addr());
    // SAFETY: these are the plugin's own arguments.
    unsafe { (UCX.wait().close_endpoint)(endpoint, mode) }
}

unsafe extern "C" fn unpack_key(
    endpoint: *mut c_void,
    packed: *const c_void,
    key: *mut *mut c_void,
) -> i8 {
    if closed().contains(&endpoint.addr()) {
        return CONNECTION_RESET;
    }
    // SAFETY: these are the plugin's own arguments, and the endpoint has not been freed.
    unsafe { (UCX.wait().unpack_key)(endpoint, packed, key) }
}

/// UCX emulates puts of GPU memory over TCP, and aborts if it cannot acknowledge one. So that
/// message counts as sent, as it would have a moment earlier, and the next finds the socket broken.
unsafe extern "C" fn send(socket: c_int, bytes: *const c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: these are the arguments of UCX's own call, and `errno` is this thread's.
    unsafe {
        let sent = libc::send(socket, bytes, len, flags);
        let is_lost_ack = sent < 0
            && len == PUT_ACK_BYTES
            && bytes.cast::<u8>().read() == PUT_ACK_ID
            && !matches!(*libc::__errno_location(), libc::EAGAIN | libc::EINTR);
        if is_lost_ack { len.cast_signed() } else { sent }
    }
}

unsafe extern "C" fn create_set(set: *mut *mut c_void) -> i8 {
    let (ucx, mut fd) = (UCX.wait(), -1);
    // SAFETY: as in `create_endpoint`.
    unsafe {
        let status = (ucx.create_set)(set);
        if let (0, Some(mut notes)) = (status, NOTES.get())
            && (ucx.set_descriptor)(*set, &mut fd) == 0
        {
            notes.as_mut().socket_sets.push(fd);
        }
        status
    }
}
