//! The native handles, for a program that still makes some calls itself.

use std::fmt;
use std::sync::Arc;

use memory::{Error, ErrorKind, Place, Result, Visibility};
use ucx_sys::{
    ucp_conn_request_h, ucp_context_h, ucp_ep_h, ucp_listener_h, ucp_mem_h, ucp_rkey_h,
    ucp_worker_h,
};

use crate::context::{Context, Library};
use crate::endpoint::Endpoint;
use crate::engine::{Guard, Shared, State};
use crate::listener::{Incoming, Listener};

use crate::registration::Registration;
use crate::remote::RemoteKey;
use crate::worker::Worker;

/// A worker's lock. While it is held the worker stands still, and its native handles are valid and
/// may be passed to C. Any of them can be destroyed once it is dropped.
///
/// ```
/// use ucx::{Context, Wait, sys};
///
/// let context = Context::builder().set("NET_DEVICES", "lo").build()?;
/// let (client, server) = (context.worker().build()?, context.worker().build()?);
/// let endpoint = client.connect_to(&server.address()?).wait()?;
///
/// let ucp = ucx::library()?.as_raw();
/// // SAFETY: only `as_raw` is called under the lock, the data is static, and the request is freed.
/// unsafe {
///     let lock = client.lock_raw();
///     let (raw, param) = (endpoint.as_raw(&lock)?, sys::ucp_request_param_t::default());
///     let request = (ucp.ucp_tag_send_nbx)(raw, b"old".as_ptr().cast(), 3, 7, &param);
///     if sys::UCS_PTR_IS_PTR(request) {
///         (ucp.ucp_request_free)(request);
///     }
/// }
/// assert_eq!(server.tag_receive_vec(7).wait()?.buffer(), b"old");
/// # Ok::<(), ucx::Error>(())
/// ```
pub struct RawLock<'a> {
    shared: &'a Arc<Shared>,
    state: Guard<'a>,
}

impl Library {
    /// The C functions of this very copy of UCX. Linking `libucp` would bring in another.
    pub fn as_raw(&self) -> &'static ucx_sys::Library {
        self.0
    }
}

impl Context {
    /// The native context, which lives as long as this one and may be used from any thread. It
    /// reserves the first 8 bytes of each request for whoever made the request.
    pub fn as_raw(&self) -> ucp_context_h {
        self.native.raw
    }
}

impl<V: Visibility, P: Place> Registration<V, P> {
    /// The memory handle of each region, valid as long as this registration.
    pub fn as_raw_handles(&self) -> &[ucp_mem_h] {
        self.inner.mapped.handles()
    }
}

impl Worker {
    /// Stops the worker so that its native handles can be used.
    ///
    /// # Safety
    /// While the lock is held, and in the callbacks of your requests, nothing of this worker's is
    /// used or dropped except through `as_raw`, and neither is an export or a connection request of
    /// its context. You close, destroy and reconfigure none of its handles, and keep the memory of
    /// your requests valid until they end. The worker takes every active and tagged message and all
    /// stream data, so receive those through it.
    pub unsafe fn lock_raw(&self) -> RawLock<'_> {
        let shared = &self.handle.shared;
        let mut state = shared.lock();
        state.native.iter().for_each(|native| native.open_ports());
        state.expect_strangers();
        state.end_bursts();
        // The caller's requests will need progress.
        state.keep_driving();
        RawLock { shared, state }
    }

    /// The native worker.
    ///
    /// # Errors
    /// `Closed` if it has shut down. Each `as_raw` gives `InvalidInput` for another worker's lock.
    pub fn as_raw(&self, lock: &RawLock<'_>) -> Result<ucp_worker_h> {
        Ok(lock.of(&self.handle.shared)?.worker()?.raw)
    }
}

impl Endpoint {
    /// The native endpoint, or its error if it takes no more work.
    pub fn as_raw(&self, lock: &RawLock<'_>) -> Result<ucp_ep_h> {
        let connection = lock.of(&self.handle.shared)?.admit_on(self.connection)?;
        Ok(connection.endpoint.as_ref().ok_or_else(State::stopped)?.raw)
    }
}

impl Listener {
    /// The native listener, or `Closed` if its worker has shut down.
    pub fn as_raw(&self, lock: &RawLock<'_>) -> Result<ucp_listener_h> {
        let listener = lock.of(&self.handle.shared)?.listeners.get(self.id);
        Ok(listener.ok_or_else(State::stopped)?.native.raw)
    }
}

impl Incoming {
    /// The native request, or `Closed` if its listener has gone.
    pub fn as_raw(&self, lock: &RawLock<'_>) -> Result<ucp_conn_request_h> {
        let request = lock.of(&self.handle.shared)?.incoming.get(self.id);
        let closed = || Error::new(ErrorKind::Closed, "the listener has been closed");
        request.map(|each| each.native.raw).ok_or_else(closed)
    }
}

impl RemoteKey {
    /// Each region's address in the peer, and its native key.
    ///
    /// # Errors
    /// The key's error if it has ended, and `Unsupported` unless it is on the native path.
    pub fn as_raw(&self, lock: &RawLock<'_>) -> Result<Vec<(u64, ucp_rkey_h)>> {
        let keys = lock.of(&self.0.key.shared)?.native_keys(self.0.key.id)?;
        Ok(Vec::from_iter(keys.iter().map(|(at, key)| (*at, key.raw))))
    }
}

impl RawLock<'_> {
    fn of(&self, shared: &Arc<Shared>) -> Result<&State> {
        if Arc::ptr_eq(self.shared, shared) {
            return Ok(&self.state);
        }
        let text = "the lock is another worker's";
        Err(Error::new(ErrorKind::InvalidInput, text))
    }
}

impl fmt::Debug for RawLock<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawLock").finish_non_exhaustive()
    }
}
