//! The calls that start a request.
//!
//! Each takes a token, which comes back in the request's completion. A new kind of request builds
//! its parameters with [`Worker::param`] and makes its call inside [`Worker::post`].

use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use memory::{Access, Location};
use ucx_sys::*;

use super::endpoint::Endpoint;
use super::inbox::{Inbox, Rendezvous, on_received, on_sent};
use super::memory::{Handle, Mapped, Rkey, memory_type};
use super::status::Status;
use super::worker::Worker;

type Param = *const ucp_request_param_t;

/// What became of a call that starts a request.
#[must_use]
pub(crate) enum Posted {
    Done,
    /// A completion will follow.
    Pending,
    Failed(Status),
}

/// Which way a transfer goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Direction {
    #[default]
    Get,
    Put,
}

impl Posted {
    /// The end of a call that was to make no request, unless it has done nothing.
    #[inline(always)]
    pub(super) fn at_once(self) -> Option<Self> {
        match self {
            Self::Failed(Status(UCS_ERR_NO_RESOURCE)) | Self::Pending => None,
            ended => Some(ended),
        }
    }
}

impl Direction {
    #[inline]
    pub fn is_permitted(self, access: Access) -> bool {
        match self {
            Self::Get => access.can_read(),
            Self::Put => access.can_write(),
        }
    }
}

/// One element of a vectored buffer.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Iov(ucp_dt_iov_t);

// SAFETY: it is an address and a size; using them is unsafe on any thread.
unsafe impl Send for Iov {}

/// This side's memory in a request.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub start: *mut c_void,
    /// Bytes, or elements if it is vectored.
    pub count: usize,
    form: Form,
    location: Location,
    pub(super) handle: ucp_mem_h,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Contiguous,
    Vectored,
    /// Vectored, and copied out by UCX, which then registers none of it.
    Packed,
}

impl Iov {
    pub fn new(start: *mut u8, length: usize) -> Self {
        let buffer = start.cast();
        Self(ucp_dt_iov_t { buffer, length })
    }

    pub fn parts(self) -> (*mut u8, usize) {
        (self.0.buffer.cast(), self.0.length)
    }
}

impl Local {
    #[inline]
    pub fn new(start: *mut u8, len: usize, location: Location) -> Self {
        Self {
            start: start.cast(),
            count: len,
            form: Form::Contiguous,
            location,
            handle: ptr::null_mut(),
        }
    }

    #[inline]
    pub fn bytes(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr().cast_mut(), bytes.len(), Location::Host)
    }

    /// UCX reads `elements` itself until the request ends.
    pub fn vectored(elements: &[Iov], location: Location) -> Self {
        Self {
            form: Form::Vectored,
            ..Self::new(
                elements.as_ptr().cast_mut().cast(),
                elements.len(),
                location,
            )
        }
    }

    /// The same for a message from host memory that cannot be pinned.
    pub fn packed(elements: &[Iov]) -> Self {
        Self {
            form: Form::Packed,
            ..Self::vectored(elements, Location::Host)
        }
    }

    /// Names the registration of the `region` that holds a contiguous range. Without it, a
    /// rendezvous on registered memory stays pending for good when the peer dies.
    #[inline]
    pub fn within(mut self, mapped: Option<&Mapped>, region: usize) -> Self {
        self.handle = mapped.map_or(ptr::null_mut(), |mapped| mapped.handles()[region]);
        self
    }

    /// The same for a range in region 0.
    #[inline(always)]
    pub fn with_handle(mut self, handle: Handle) -> Self {
        self.handle = handle.0;
        self
    }
}

/// Parameters that report to `inbox` through the send callback, once they have been filled.
pub(super) fn blank_param(inbox: &Rc<Inbox>) -> ucp_request_param_t {
    let mut param = ucp_request_param_t {
        user_data: Rc::as_ptr(inbox).cast_mut().cast(),
        ..Default::default()
    };
    param.cb.send = Some(on_sent);
    param
}

impl Worker {
    /// Parameters that report to the inbox through the send callback and describe `local`.
    #[inline]
    pub(super) fn param(&self, local: Option<Local>, flags: u32) -> ucp_request_param_t {
        let mut param = blank_param(&self.inbox);
        self.fill_param(&mut param, local, flags);
        param
    }

    /// The same with more `attributes`, valid until the next call. UCX reads only the fields that
    /// they name, and only within its call, so the frequent requests fill the same ones again.
    #[inline(always)]
    fn reused_param(&self, local: Option<Local>, flags: u32, attributes: u32) -> Param {
        // SAFETY: no reference to it outlives this call, and no native call is under way.
        let param = unsafe { &mut *self.param.get() };
        self.fill_param(param, local, flags);
        param.op_attr_mask |= attributes;
        self.param.get()
    }

    #[inline(always)]
    fn fill_param(&self, param: &mut ucp_request_param_t, local: Option<Local>, flags: u32) {
        let mut mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
        if flags != 0 {
            mask |= UCP_OP_ATTR_FIELD_FLAGS;
            param.flags = flags;
        }
        if let Some(local) = local {
            if let Some(memory_type) = memory_type(local.location) {
                mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
                param.memory_type = memory_type;
            }
            if local.form != Form::Contiguous {
                mask |= UCP_OP_ATTR_FIELD_DATATYPE;
                param.datatype = match local.form {
                    Form::Packed => self.packed,
                    _ => ucp_dt_make_iov(),
                };
            } else if !local.handle.is_null() {
                mask |= UCP_OP_ATTR_FIELD_MEMH;
                param.memh = local.handle;
            }
        }
        param.op_attr_mask = mask;
    }

    /// Makes `call`, unless `endpoint` has failed: posting to a failed one can spin or crash, and
    /// can also report success.
    #[inline(always)]
    pub(super) fn post(
        &self,
        endpoint: Option<&Endpoint>,
        token: u64,
        call: impl FnOnce() -> ucs_status_ptr_t,
    ) -> Posted {
        if let Some(status) = endpoint.and_then(|endpoint| self.failure(endpoint)) {
            return Posted::Failed(status);
        }
        #[cfg(test)]
        match self.fault.take().filter(|_| endpoint.is_some()) {
            Some((0, status)) => return Posted::Failed(status),
            later => self
                .fault
                .set(later.map(|(skip, status)| (skip - 1, status))),
        }
        let request = call();
        if request.is_null() && !self.inbox.may_have_failures() {
            return Posted::Done;
        }
        if UCS_PTR_IS_PTR(request) {
            // SAFETY: the context reserves this much of each request for us. It is ours to write
            // even if it has completed already, since only taking its event frees it.
            unsafe { request.cast::<u64>().write_unaligned(token) };
            return Posted::Pending;
        }
        let failure = endpoint.and_then(|endpoint| self.failure(endpoint));
        match failure.unwrap_or(Status(UCS_PTR_STATUS(request))) {
            Status::OK => Posted::Done,
            status => Posted::Failed(status),
        }
    }

    /// Writes `local` to, or fills it from, the peer's `address`. `batch` tunes for
    /// bandwidth.
    ///
    /// # Safety
    /// `local` and `key` stay valid until the request ends, and `key` covers the remote range.
    #[inline(always)]
    pub unsafe fn transfer(
        &self,
        endpoint: &Endpoint,
        token: u64,
        direction: Direction,
        batch: bool,
        local: Local,
        (key, address): (&Rkey, u64),
    ) -> Posted {
        let attributes = if batch {
            UCP_OP_ATTR_FLAG_MULTI_SEND
        } else {
            0
        };
        let param = self.reused_param(Some(local), 0, attributes);
        let Local { start, count, .. } = local;
        // SAFETY: the caller's promise.
        self.post(
            Some(endpoint),
            token,
            #[inline(always)]
            || unsafe {
                if direction == Direction::Get {
                    (self.ucx.ucp_get_nbx)(endpoint.raw, start, count, address, key.raw, param)
                } else {
                    (self.ucx.ucp_put_nbx)(endpoint.raw, start, count, address, key.raw, param)
                }
            },
        )
    }

    #[inline(always)]
    pub fn flush(&self, endpoint: &Endpoint, token: u64) -> Posted {
        let param = self.reused_param(None, 0, 0);
        // SAFETY: the endpoint is open.
        self.post(Some(endpoint), token, || unsafe {
            (self.ucx.ucp_ep_flush_nbx)(endpoint.raw, param)
        })
    }

    /// Flushes every endpoint, and waits until the transports of those that were closed have gone.
    pub fn flush_all(&self, token: u64) -> Posted {
        let param = self.param(None, 0);
        // SAFETY: the worker is live.
        self.post(None, token, || unsafe {
            (self.ucx.ucp_worker_flush_nbx)(self.raw, &param)
        })
    }

    /// Closes by force, which error mode NONE does not allow. The endpoint's requests complete on later progress.
    pub fn close(&self, endpoint: Endpoint, token: u64) -> Posted {
        let param = self.param(
            None,
            if endpoint.guarded {
                UCP_EP_CLOSE_FLAG_FORCE
            } else {
                0
            },
        );
        // SAFETY: the endpoint is open, and is consumed.
        let posted = self.post(None, token, || unsafe {
            (self.ucx.ucp_ep_close_nbx)(endpoint.raw, &param)
        });
        // The next endpoint may get the same address.
        let mut failures = self.inbox.failures.borrow_mut();
        failures.retain(|&(identity, _)| identity != endpoint.identity());
        posted
    }

    /// Sends an active message. An `eager` one never waits for its receiver.
    ///
    /// # Safety
    /// `header` and `data` stay valid until the request ends.
    #[inline(always)]
    pub unsafe fn send(
        &self,
        endpoint: &Endpoint,
        token: u64,
        (id, eager): (u16, bool),
        header: &[u8],
        data: Local,
    ) -> Posted {
        let flags = UCP_AM_SEND_FLAG_REPLY | if eager { UCP_AM_SEND_FLAG_EAGER } else { 0 };
        let param = self.reused_param(Some(data), flags, 0);
        // SAFETY: the caller's promise.
        unsafe { self.send_with(endpoint, token, id, header, data, param) }
    }

    /// Sends an active message that ends only once its receiver has fetched or declined it.
    ///
    /// # Safety
    /// `header` and `data` stay valid until the request ends.
    pub unsafe fn send_rendezvous(
        &self,
        endpoint: &Endpoint,
        token: u64,
        id: u16,
        header: &[u8],
        data: Local,
    ) -> Posted {
        let flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_RNDV;
        let param = self.reused_param(Some(data), flags, 0);
        // SAFETY: the caller's promise.
        unsafe { self.send_with(endpoint, token, id, header, data, param) }
    }

    /// Sends a short active message within this call, or returns `None` and does nothing.
    ///
    /// # Safety
    /// `data` is valid for this call.
    #[inline(always)]
    pub unsafe fn try_send(
        &self,
        endpoint: &Endpoint,
        id: u16,
        header: &[u8],
        data: Local,
    ) -> Option<Posted> {
        let (flags, attributes) = (UCP_AM_SEND_FLAG_REPLY, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
        let param = self.reused_param(Some(data), flags, attributes);
        // SAFETY: the flag keeps UCX from making a request that outlives the call.
        unsafe { self.send_with(endpoint, 0, id, header, data, param) }.at_once()
    }

    #[inline(always)]
    unsafe fn send_with(
        &self,
        endpoint: &Endpoint,
        token: u64,
        id: u16,
        header: &[u8],
        Local { start, count, .. }: Local,
        param: Param,
    ) -> Posted {
        let (header, len) = (header.as_ptr().cast(), header.len());
        // SAFETY: the caller keeps the memory valid.
        self.post(
            Some(endpoint),
            token,
            #[inline(always)]
            || unsafe {
                (self.ucx.ucp_am_send_nbx)(
                    endpoint.raw,
                    id.into(),
                    header,
                    len,
                    start,
                    count,
                    param,
                )
            },
        )
    }

    /// Fetches a rendezvous message's data.
    ///
    /// # Safety
    /// `target` has room for the data and stays valid until the request ends.
    pub unsafe fn fetch(&self, data: Rendezvous, token: u64, target: Local) -> Posted {
        let mut param = self.param(Some(target), 0);
        param.cb.recv_am = Some(on_received);
        let Local { start, count, .. } = target;
        // SAFETY: the caller's promise, and the descriptor is consumed.
        self.post(None, token, || unsafe {
            (self.ucx.ucp_am_recv_data_nbx)(self.raw, data.descriptor, start, count, &param)
        })
    }

    /// Declines a rendezvous message's data, which completes its send.
    pub fn decline(&self, data: Rendezvous) {
        // SAFETY: the descriptor is this worker's, and is consumed.
        unsafe { (self.ucx.ucp_am_data_release)(self.raw, data.descriptor) }
    }
}
