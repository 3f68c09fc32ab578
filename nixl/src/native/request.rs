//! Transfer requests and memory views, which point into the agent that made them.

use std::ffi::CStr;
use std::ptr;
use std::time::Duration;

use memory::{Error, Result};
use nixl_sys as sys;

use super::lists::RemoteList;
use super::{Agent, Desc, List, Options, call, failure, fetch, raw};
use crate::info::{Cost, MemoryKind, Telemetry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

#[derive(Debug)]
pub(crate) enum Status {
    Done,
    InFlight,
    Failed(Error),
}

/// It has no `Drop`, since only its agent can release it and only the engine knows when.
#[derive(Debug)]
pub(crate) struct Request(pub(crate) sys::nixl_capi_xfer_req_t);

#[derive(Debug)]
pub(crate) struct View(pub(crate) sys::nixl_capi_mem_view_t);

// SAFETY: the handle is used only through its agent, which one thread has at a time.
unsafe impl Send for Request {}
// SAFETY: as for `Request`.
unsafe impl Send for View {}

/// Every `Request` and `View` given to these methods must come from the same agent. An engine has
/// one agent, and keeps them to itself.
impl Agent {
    /// NIXL checks that both lists lie within registered memory.
    #[inline]
    pub(crate) fn request(
        &self,
        direction: Direction,
        local: &List,
        remote: &List,
        agent: &CStr,
        options: Option<&Options>,
    ) -> Result<Request> {
        let lib = self.lib;
        let operation = match direction {
            Direction::Read => sys::NIXL_CAPI_XFER_OP_READ,
            Direction::Write => sys::NIXL_CAPI_XFER_OP_WRITE,
        };
        let mut request = ptr::null_mut();
        // SAFETY: the handles are live, and the request copies both lists.
        unsafe {
            call!(lib.nixl_capi_create_xfer_req(
                self.raw,
                operation,
                local.raw,
                remote.raw,
                agent.as_ptr(),
                &mut request,
                raw(options)
            ))
        }?;
        Ok(Request(request))
    }

    /// # Safety
    ///
    /// The request is not in flight. Its local memory stays registered and is not otherwise used,
    /// and its peer stays loaded, until it has settled.
    #[inline]
    pub(crate) unsafe fn post(&self, request: &Request) -> Status {
        // SAFETY: the caller's promise.
        let code =
            unsafe { (self.lib.nixl_capi_post_xfer_req)(self.raw, request.0, ptr::null_mut()) };
        status(code, "nixl_capi_post_xfer_req")
    }

    /// Also runs the transports.
    #[inline]
    pub(crate) fn status(&self, request: &Request) -> Status {
        // SAFETY: the handles are live, and NIXL checks that the peer is still loaded.
        let code = unsafe { (self.lib.nixl_capi_get_xfer_status)(self.raw, request.0) };
        status(code, "nixl_capi_get_xfer_status")
    }

    /// This neither stops a transfer nor waits for it: the promise made to `post` still binds.
    #[inline]
    pub(crate) fn release(&self, request: Request) {
        // SAFETY: the handles are live, and this is the request's last use. If the release is
        // refused, the destruction is refused too.
        unsafe {
            (self.lib.nixl_capi_release_xfer_req)(self.raw, request.0);
            (self.lib.nixl_capi_destroy_xfer_req)(request.0);
        }
    }

    /// # Safety
    ///
    /// The request's peer is still loaded, and its endpoint has not failed: UCX would look up the
    /// speed of lanes that are gone.
    pub(crate) unsafe fn estimate(&self, request: &Request) -> Result<Cost> {
        let lib = self.lib;
        let (mut duration, mut margin) = (0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            fetch!(lib.nixl_capi_estimate_xfer_cost(
                self.raw,
                request.0,
                ptr::null_mut(),
                &mut duration,
                &mut margin
            ))
        }?;
        let micros = |count: i64| Duration::from_micros(count.max(0) as u64);
        Ok(Cost {
            duration: micros(duration),
            margin: micros(margin),
        })
    }

    pub(crate) fn telemetry(&self, request: &Request) -> Result<Telemetry> {
        let lib = self.lib;
        // SAFETY: the handles are live.
        let record: sys::nixl_capi_xfer_telemetry_s =
            unsafe { fetch!(lib.nixl_capi_get_xfer_telemetry(self.raw, request.0)) }?;
        Ok(Telemetry {
            started: Duration::from_micros(record.start_time_us),
            posting: Duration::from_micros(record.post_duration_us),
            duration: Duration::from_micros(record.xfer_duration_us),
            bytes: record.total_bytes,
            descriptors: record.desc_count,
        })
    }

    pub(crate) fn local_view(&self, list: &List, options: Option<&Options>) -> Result<View> {
        let lib = self.lib;
        let mut view = ptr::null_mut();
        // SAFETY: the handles are live, and NIXL checks that the memory is registered.
        unsafe {
            call!(lib.nixl_capi_prep_mem_view_local?(
                self.raw,
                list.raw,
                &mut view,
                raw(options)
            ))
        }?;
        Ok(View(view))
    }

    pub(crate) fn remote_view(
        &self,
        kind: MemoryKind,
        spans: &[(&CStr, Desc)],
        options: Option<&Options>,
    ) -> Result<View> {
        let lib = self.lib;
        let list = RemoteList::new(lib, kind, spans)?;
        let mut view = ptr::null_mut();
        // SAFETY: the handles are live, and NIXL checks that the memory is loaded.
        unsafe {
            call!(lib.nixl_capi_prep_mem_view_remote?(
                self.raw,
                list.raw,
                &mut view,
                raw(options)
            ))
        }?;
        Ok(View(view))
    }

    pub(crate) fn release_view(&self, view: View) {
        let lib = self.lib;
        // SAFETY: the handles are live, and this is the view's last use.
        _ = unsafe { call!(lib.nixl_capi_release_mem_view?(self.raw, view.0)) };
    }
}

#[inline]
fn status(code: sys::nixl_capi_status_t, function: &str) -> Status {
    match code {
        sys::NIXL_CAPI_SUCCESS => Status::Done,
        sys::NIXL_CAPI_IN_PROG => Status::InFlight,
        _ => Status::Failed(failure(code, function)),
    }
}
