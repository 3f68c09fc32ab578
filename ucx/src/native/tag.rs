//! UCX's own tagged messages, which plain peers use.

use std::ffi::c_void;

use ucx_sys::*;

use super::endpoint::Endpoint;
use super::inbox::on_received;
use super::request::{Local, Posted};
use super::status::Status;
use super::worker::Worker;

/// The tag and size of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TagInfo {
    pub tag: u64,
    pub len: usize,
}

/// A message that has been taken out of UCX's queue. It must be fetched or declined.
pub(crate) struct TagMessage {
    raw: ucp_tag_message_h,
}

// SAFETY: a message is tied to its worker, not to a thread.
unsafe impl Send for TagMessage {}

impl Posted {
    /// How the request ended, if it has.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Done => Some(Status::OK),
            Self::Pending => None,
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
        tag: u64,
        synchronous: bool,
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
    ) -> Option<Posted> {
        let mut param = self.param(Some(data), 0);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        // SAFETY: the flag keeps UCX from making a request that outlives the call.
        let posted = self.post(Some(endpoint), 0, || unsafe {
            (self.ucx.ucp_tag_send_nbx)(endpoint.raw, data.start, data.count, tag, &param)
        });
        posted.at_once()
    }

    /// Takes the oldest message out of UCX's queue.
    #[inline]
    pub fn next_tagged(&self) -> Option<(TagInfo, TagMessage)> {
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the worker is live.
        let raw = unsafe { (self.ucx.ucp_tag_probe_nb)(self.raw, 0, 0, 1, &mut info) };
        let (tag, len) = (info.sender_tag, info.length);
        (!raw.is_null()).then_some((TagInfo { tag, len }, TagMessage { raw }))
    }

    /// It never ends if the rest of an eager message never comes.
    ///
    /// # Safety
    /// `target` is writable, and stays valid until the request ends.
    pub unsafe fn fetch_tagged(&self, message: TagMessage, token: u64, target: Local) -> Posted {
        let mut param = self.param(Some(target), 0);
        param.cb.recv = Some(on_matched);
        let Local { start, count, .. } = target;
        // SAFETY: the caller's promise, and the message is consumed.
        self.post(None, token, || unsafe {
            (self.ucx.ucp_tag_msg_recv_nbx)(self.raw, start, count, message.raw, &param)
        })
    }

    /// Drops a message, which completes its send.
    pub fn decline_tagged(&self, message: TagMessage) {
        let (nowhere, param) = (std::ptr::null_mut(), ucp_request_param_t::default());
        // SAFETY: the message is consumed, and the request has no memory and no callback.
        unsafe {
            let request =
                (self.ucx.ucp_tag_msg_recv_nbx)(self.raw, nowhere, 0, message.raw, &param);
            if UCS_PTR_IS_PTR(request) {
                (self.ucx.ucp_request_free)(request);
            }
        }
    }
}

unsafe extern "C" fn on_matched(
    request: *mut c_void,
    status: ucs_status_t,
    info: *const ucp_tag_recv_info_t,
    inbox: *mut c_void,
) {
    // SAFETY: on success `info` is filled, and the other arguments are those of any receive.
    unsafe {
        let length = if status == UCS_OK { (*info).length } else { 0 };
        on_received(request, status, length, inbox);
    }
}
