//! The worker: progress, wake-up and the news that callbacks left.

use std::cell::{RefCell, UnsafeCell};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;
use std::{mem, slice};

use memory::engine::lock;
use memory::{Error, Result};
use ucx_sys::*;

use super::context::Context;
use super::inbox::{DeferredMessage, FIRST, Handler, Inbox, Note, Route, on_message};
use super::request::blank_param;
use super::status::Status;
use super::unpinned::packed_datatype;

/// The number of message ids. The simulator, which makes workers by the thousand, uses none above
/// the control messages'.
const IDS: u32 = if cfg!(sim) { 1 << 12 } else { 1 << 16 };

/// The most that UCX puts after a message's header: a `ucp_am_first_ftr_t`.
const AM_FOOTER_BYTES: usize = 24;

/// A `ucp_worker_h`.
pub(crate) struct Worker {
    pub ucx: &'static Library,
    pub raw: ucp_worker_h,
    // `Rc` and `Vec`, unlike `Box`, may move while C holds pointers to their contents.
    pub(super) inbox: Rc<Inbox>,
    _routes: Vec<Route>,
    pub(super) param: UnsafeCell<ucp_request_param_t>,
    ports: RefCell<LocalPorts>,
    /// The datatype of `Local::packed`.
    pub(super) packed: ucp_datatype_t,
    pub context: Arc<Context>,
    /// The number of requests to let through, and the status with which to refuse the next.
    #[cfg(test)]
    pub fault: std::cell::Cell<Option<(usize, Status)>>,
}

// SAFETY: the worker is in serialized mode, so any thread may use it while no other does. The `Rc`
// is never cloned.
unsafe impl Send for Worker {}

/// Something that a callback reported.
pub(crate) enum Event {
    Failed {
        endpoint: usize,
        status: Status,
    },
    Completed(Completion),
    Requested {
        listener: u64,
        request: RawRequest,
    },
    Arrived(Box<DeferredMessage>),
    /// The handler of a message has panicked.
    Panicked,
}

/// The end of a request that was posted with `token`.
pub(crate) struct Completion {
    pub token: u64,
    pub status: Status,
    /// The bytes received, if the request was a receive.
    pub length: usize,
}

impl Completion {
    /// What stands for a failure outside UCX.
    pub fn failure(token: u64) -> Self {
        let (status, length) = (Status(UCS_ERR_IO_ERROR), 0);
        Self {
            token,
            status,
            length,
        }
    }
}

/// A `ucp_conn_request_h` that no listener has claimed yet.
pub(crate) struct RawRequest(pub(super) ucp_conn_request_h);

/// A request whose success has been taken.
#[must_use]
pub(crate) struct Success<'a>(&'a Worker, *mut std::ffi::c_void);

impl Worker {
    /// UCX drops an active message whose id has no handler, so all are set now.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let ucx = context.ucx;
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let packed = packed_datatype(ucx)?;
        let mut raw = ptr::null_mut();
        let _creation = lock(&context.creation);
        // SAFETY: the context is live, and the worker holds it.
        let create = || unsafe { (ucx.ucp_worker_create)(context.raw, &params, &mut raw) };
        let (outcome, ports) = LocalPorts::of(|| ucx.ucx_complaints(create));
        let complaints = context.check_worker(outcome)?;
        let inbox = Rc::<Inbox>::default();
        let mut routes = Vec::<Route>::with_capacity(1);
        let route = routes.as_mut_ptr();
        // SAFETY: the vector has room. Only the field is written, so the other pages cost nothing.
        unsafe { (&raw mut (*route).0).write(Rc::as_ptr(&inbox)) };
        let worker = Self {
            ucx,
            raw,
            _routes: routes,
            param: blank_param(&inbox).into(),
            inbox,
            ports: ports.into(),
            packed,
            context: context.clone(),
            #[cfg(test)]
            fault: None.into(),
        };
        context.check_taken(&complaints)?;
        let fields = UCP_AM_HANDLER_PARAM_FIELD_ID
            | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
            | UCP_AM_HANDLER_PARAM_FIELD_CB
            | UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let mut params = ucp_am_handler_param_t {
            field_mask: fields.into(),
            id: IDS,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: ptr::null_mut(),
        };
        // From the top, so that UCX sizes its table once.
        while params.id > 0 {
            params.id -= 1;
            params.arg = route.cast::<u8>().wrapping_add(params.id as usize).cast();
            // SAFETY: the route is freed after the worker is destroyed.
            match unsafe { (ucx.ucp_worker_set_am_recv_handler)(raw, &params) } {
                UCS_OK => {}
                status => Status(status).check("cannot set a message handler")?,
            }
        }
        Ok(worker)
    }

    /// Lets other hosts reach the TCP ports that UCX opened when it made the worker.
    pub fn open_ports(&self) {
        self.ports.borrow_mut().open();
    }

    pub fn tcp_addresses(&self) -> Vec<std::net::SocketAddr> {
        self.ports.borrow().addresses()
    }

    /// The packed address, and the largest header that an active message can have.
    pub fn query(&self) -> Result<(Vec<u8>, usize)> {
        let mut attr = ucp_worker_attr_t {
            field_mask: (UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)
                .into(),
            ..Default::default()
        };
        // SAFETY: on success UCX returns an address of the stated length, to be released.
        unsafe {
            Status((self.ucx.ucp_worker_query)(self.raw, &mut attr))
                .check("cannot get the worker's address")?;
            let address = slice::from_raw_parts(attr.address.cast(), attr.address_length).to_vec();
            (self.ucx.ucp_worker_release_address)(self.raw, attr.address);
            // UCX's figure leaves out its bounce buffer, which from 1.16 it fills unchecked.
            let room = self.context.bounce_bytes - AM_FOOTER_BYTES;
            Ok((address, attr.max_am_header.min(room)))
        }
    }

    /// A copy of the wake-up descriptor, which may outlive the worker, if the context has those.
    pub fn wake_up_descriptor(&self) -> Result<Option<OwnedFd>> {
        if !self.context.wakes {
            return Ok(None);
        }
        let mut fd = -1;
        // SAFETY: the worker is live.
        Status(unsafe { (self.ucx.ucp_worker_get_efd)(self.raw, &mut fd) })
            .check("cannot get the worker's wake-up descriptor")?;
        // SAFETY: it is open as long as the worker.
        unsafe { BorrowedFd::borrow_raw(fd) }
            .try_clone_to_owned()
            .map(Some)
            .map_err(|error| Error::io("cannot copy the worker's wake-up descriptor", error))
    }

    /// Whether the wake-up descriptor will now report the next event.
    pub fn arm(&self) -> bool {
        // SAFETY: the worker is live.
        unsafe { (self.ucx.ucp_worker_arm)(self.raw) == UCS_OK }
    }

    /// Progresses the transports until something happens, at most `polls` times. Says whether it did.
    #[inline(always)]
    pub fn progress(&mut self, polls: usize, handler: &mut Handler<'_>) -> bool {
        // SAFETY: only the lifetime changes, and the pointer is withdrawn before this returns.
        let handler = unsafe {
            mem::transmute::<NonNull<Handler<'_>>, NonNull<Handler<'static>>>(handler.into())
        };
        self.inbox.handler.set(Some(handler));
        // SAFETY: the worker is live.
        let progressed =
            (0..polls).any(|_| unsafe { (self.ucx.ucp_worker_progress)(self.raw) } != 0);
        self.inbox.handler.set(None);
        progressed
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        self.inbox.news.get() != 0
    }

    /// Takes the only event, if that is the success of the request that was posted with `token`.
    #[inline(always)]
    pub fn take_success(&self, token: u64) -> Option<Success<'_>> {
        let Inbox { news, first, .. } = &*self.inbox;
        // SAFETY: the flag says that it is a complete request of ours, which has its token.
        if news.get() != FIRST || unsafe { first.get().cast::<u64>().read_unaligned() } != token {
            return None;
        }
        news.set(0);
        Some(Success(self, first.get()))
    }

    /// The next event. Failures come first: when its peer dies, a flush reports success just before
    /// the error callback.
    #[inline(always)]
    pub fn next_event(&self) -> Option<Event> {
        let note = match self.inbox.news.get() {
            FIRST => self.inbox.take_first(),
            _ => match self.inbox.failures.borrow_mut().pop() {
                Some((endpoint, status)) => return Some(Event::Failed { endpoint, status }),
                None => self.inbox.take_note(),
            },
        };
        Some(match note? {
            Note::Completed {
                request,
                status,
                length,
            } => {
                // SAFETY: posting wrote the token into the request, which is complete and ours.
                let token = unsafe {
                    let token = request.cast::<u64>().read_unaligned();
                    (self.ucx.ucp_request_free)(request);
                    token
                };
                Event::Completed(Completion {
                    token,
                    status,
                    length,
                })
            }
            Note::Requested { listener, request } => Event::Requested {
                listener,
                request: RawRequest(request),
            },
            Note::Arrived(deferred) => Event::Arrived(deferred),
            Note::Panicked => Event::Panicked,
        })
    }

    /// Whether the worker can be destroyed with requests outstanding. Debian's 1.13 aborts on that.
    pub fn can_abandon_requests(&self) -> bool {
        self.ucx.version().minor >= 17
    }
}

impl Success<'_> {
    /// It comes last on a fast path, which then keeps nothing across the call.
    #[inline(always)]
    pub fn free(self) {
        // SAFETY: the request is complete and ours, and its event has been taken.
        unsafe { (self.0.ucx.ucp_request_free)(self.1) };
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: the engine has closed the endpoints and listeners and destroyed the keys.
        unsafe { (self.ucx.ucp_worker_destroy)(self.raw) }
    }
}
