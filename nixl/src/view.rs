//! Memory views.

use std::ptr;
use std::sync::Arc;

use crate::driver::Running;
use crate::queues::Token;

/// A list of memory in the form that NIXL's device API takes inside a GPU kernel.
///
/// It keeps its pool registered, or its keys loaded and unacknowledged if they are revoked. Drop it
/// only after the kernels that use it have ended, and before the agent is shut down. It needs NIXL 1.5.
#[doc(alias = "nixl_capi_mem_view_t", alias = "nixl_capi_release_mem_view")]
pub struct MemoryView {
    address: usize,
    _token: Token,
    _running: Arc<Running>,
}

impl MemoryView {
    pub(crate) fn new(running: Arc<Running>, (token, address): (Token, usize)) -> Self {
        Self {
            address,
            _token: token,
            _running: running,
        }
    }

    /// The handle to pass to a kernel.
    pub fn as_raw(&self) -> nixl_sys::nixl_capi_mem_view_t {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

memory::impl_debug!(MemoryView, |it| raw = it.as_raw());
