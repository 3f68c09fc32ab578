//! Tagged messages.

use std::ffi::c_void;

use ucx_sys::*;

use super::endpoint::Endpoint;
use super::inbox::{Inbox, Note};
use super::request::{Local, Posted};
use super::status::Status;
use super::worker::Worker;

/// The tag and size of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub tag: u64,
    pub len: usize,
}

/// A tag receive whose completion has not been taken.
pub(crate) struct Expected(ucs_status_ptr_t);

// SAFETY: a request is tied to its worker, not to a thread.
unsafe impl Send for Expected {}

impl Expected {
    pub fn of(posted: &Posted) -> Option<Self> {
        match posted {
            Posted::Pending(request) => Some(Self(*request)),
            _ => None,
        }
    }
}

impl Posted {
    /// How the request ended, if it has.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Done => Some(Status::OK),
            Self::Pending(_) => None,
            Self::Failed(status) => Some(*status),
        }
    }
}

impl Worker {
    /// A `synchronous` send ends only once a receive has matched it.
    ///
    /// # Safety
    /// `data` stays valid until the request ends.
    #[inline]
    pub unsafe fn tag_send(
        &self,
        endpoint: &Endpoint,
        token: u64,
        (tag, synchronous): (u64, bool),
        data: Local,
    ) -> Posted {
        let param = self.param(Some(data), 0);
        let send = match synchronous {
            true => self.ucx.ucp_tag_send_sync_nbx,
            false => self.ucx.ucp_tag_send_nbx,
        };
        // SAFETY: the caller's promise.
        self.post(Some(endpoint), token, || unsafe {
            send(endpoint.raw, data.start, data.count, tag, &param)
        })
    }

    /// Sends a short message within this call, or returns `None` and does nothing.
    ///
    /// # Safety
    /// `data` is valid for this call.
    #[inline]
    pub unsafe fn try_tag_send(
        &self,
        endpoint: &Endpoint,
        tag: u64,
        data: Local,
    ) -> Option<Result<(), Status>> {
        let mut param = self.param(Some(data), 0);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        // SAFETY: the flag keeps UCX from making a request that outlives the call.
        let posted = self.post(Some(endpoint), 0, || unsafe {
            (self.ucx.ucp_tag_send_nbx)(endpoint.raw, data.start, data.count, tag, &param)
        });
        match posted {
            Posted::Done => Some(Ok(())),
            Posted::Failed(Status(UCS_ERR_NO_RESOURCE)) | Posted::Pending(_) => None,
            Posted::Failed(status) => Some(Err(status)),
        }
    }

    /// The message that a receive would match now.
    #[inline]
    pub fn tag_probe(&self, tag: u64, mask: u64) -> Option<Label> {
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the worker is live, and the message is left where it is.
        let found = unsafe { (self.ucx.ucp_tag_probe_nb)(self.raw, tag, mask, 0, &mut info) };
        (!found.is_null()).then_some(Label {
            tag: info.sender_tag,
            len: info.length,
        })
    }

    /// Some releases do not say what a receive matched if it ends within the call, so probe first.
    ///
    /// # Safety
    /// `target` is writable, and stays valid until the request ends.
    #[inline]
    pub unsafe fn tag_receive(&self, token: u64, (tag, mask): (u64, u64), target: Local) -> Posted {
        let mut param = self.param(Some(target), 0);
        param.cb.recv = Some(on_matched);
        // SAFETY: the caller's promise.
        self.post(None, token, || unsafe {
            (self.ucx.ucp_tag_recv_nbx)(self.raw, target.start, target.count, tag, mask, &param)
        })
    }

    /// Takes back a receive that nothing has matched, which then has no completion. Otherwise one
    /// follows, unless the rest of its message never comes.
    pub fn recall(&self, expected: Expected) -> Result<(), Expected> {
        let before = self.inbox.notes.borrow().len();
        // SAFETY: only taking its completion frees a request.
        unsafe { (self.ucx.ucp_request_cancel)(self.raw, expected.0) };
        let mut notes = self.inbox.notes.borrow_mut();
        let is_ours = matches!(
            notes.get(before),
            Some(Note::Completed { request, status: Status(UCS_ERR_CANCELED), .. })
                if *request == expected.0
        );
        if !is_ours {
            return Err(expected);
        }
        notes.remove(before);
        // SAFETY: the request is complete, and its note has gone.
        unsafe { (self.ucx.ucp_request_free)(expected.0) };
        Ok(())
    }
}

unsafe extern "C" fn on_matched(
    request: *mut c_void,
    status: ucs_status_t,
    info: *const ucp_tag_recv_info_t,
    inbox: *mut c_void,
) {
    // SAFETY: the user data is the worker's inbox, and with these statuses `info` is filled.
    let (inbox, info) = unsafe {
        let matched = matches!(status, UCS_OK | UCS_ERR_MESSAGE_TRUNCATED);
        let info = if matched { *info } else { Default::default() };
        (&*inbox.cast::<Inbox>(), info)
    };
    inbox.notes.borrow_mut().push_back(Note::Completed {
        request,
        status: Status(status),
        length: info.length,
        tag: info.sender_tag,
    });
}
