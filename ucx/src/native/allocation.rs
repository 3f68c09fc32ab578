//! Memory that UCX allocates.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use memory::engine::lock;
use memory::{Memory, Result};
use ucx_sys::*;

use super::context::Context;
use super::exit::Calls;
use super::status::Status;

/// Zeroed host memory, and the handle that frees it.
pub(crate) struct Allocation {
    context: Arc<Context>,
    handle: ucp_mem_h,
    bytes: NonNull<[u8]>,
}

// SAFETY: the handle belongs to a context that UCX locks, and the memory is plain bytes.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let _calls = Calls::begin();
        let what = || format!("UCX cannot allocate {len} bytes");
        let params = ucp_mem_map_params_t {
            field_mask: (UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS).into(),
            length: len,
            flags: UCP_MEM_MAP_ALLOCATE,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the allocation holds it.
        Status(unsafe { (context.ucx.ucp_mem_map)(context.raw, &params, &mut handle) })
            .check(what())?;
        let mut allocation = Self {
            context: context.clone(),
            handle,
            bytes: NonNull::from(&[][..]),
        };
        let mut attr = ucp_mem_attr_t {
            field_mask: UCP_MEM_ATTR_FIELD_ADDRESS.into(),
            ..Default::default()
        };
        // SAFETY: the handle is live.
        Status(unsafe { (context.ucx.ucp_mem_query)(handle, &mut attr) }).check(what())?;
        if let Some(start) = NonNull::new(attr.address.cast::<u8>()) {
            // SAFETY: UCX has allocated at least this much there, perhaps from the heap.
            unsafe { start.write_bytes(0, len) };
            allocation.bytes = NonNull::slice_from_raw_parts(start, len);
            lock(&context.allocations).insert(start.addr().get(), handle.expose_provenance());
        }
        Ok(allocation)
    }
}

// SAFETY: the bytes are initialised, and are this value's alone until it is dropped.
unsafe impl Memory for Allocation {
    fn bytes(&mut self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _calls = Calls::begin();
        lock(&self.context.allocations).remove(&self.bytes.addr().get());
        // SAFETY: whatever used the handle held the pool that held this.
        let status = unsafe { (self.context.ucx.ucp_mem_unmap)(self.context.raw, self.handle) };
        if let Err(error) = Status(status).check("cannot free UCX's memory") {
            tracing::warn!(%error);
        }
    }
}
