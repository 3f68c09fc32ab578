//! Memory handles and remote keys.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};
use std::{ptr, slice};

use memory::cuda::Gpu;
use memory::cuda::engine::{Bound, bind};
use memory::engine::{RawPool, lock};
use memory::{Location, Result};
use ucx_sys::*;

use super::context::Context;
use super::exit::Calls;
use super::log;
use super::status::Status;

/// A pool with a `ucp_mem_h` for each region. It keeps the memory until it has unmapped it.
pub(crate) struct Mapped {
    handles: Vec<ucp_mem_h>,
    pub(super) context: Arc<Context>,
    pool: RawPool,
    /// The set of memory domains that have registered the whole pool, if it is a GPU's.
    pub gpu_domains: u64,
    /// False for read-only memory that an adapter refuses, since UCX asks to write all that it
    /// registers. The handles then cover no bytes, so peers are served, with copies.
    pub is_pinned: bool,
}

// SAFETY: the handles belong to a context that UCX locks, and are never changed here.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

/// A copy of one of those handles, which is valid as long as they are.
#[derive(Clone, Copy)]
pub(crate) struct Handle(pub(super) ucp_mem_h);

// SAFETY: as for `Mapped`.
unsafe impl Send for Handle {}

/// A `ucp_rkey_h`. Drop it under its worker's lock, after its requests and before its worker.
pub(crate) struct Rkey {
    pub(super) ucx: &'static Library,
    pub raw: ucp_rkey_h,
}

// SAFETY: a key is tied to its worker, not to a thread.
unsafe impl Send for Rkey {}

/// `None` leaves UCX to detect it: the value of its "unknown" differs between versions.
pub(super) fn memory_type(location: Location) -> Option<ucs_memory_type_t> {
    match location {
        Location::Host => Some(UCS_MEMORY_TYPE_HOST),
        Location::Cuda(_) => Some(UCS_MEMORY_TYPE_CUDA),
        _ => None,
    }
}

/// The set of memory domains that all these packed keys are good for. Each starts with its own.
pub(super) fn common_domains<'a>(keys: impl Iterator<Item = &'a [u8]>) -> u64 {
    keys.map(|key| key.first_chunk().map_or(0, |set| u64::from_le_bytes(*set)))
        .fold(u64::MAX, |common, set| common & set)
}

/// Makes a GPU pool's context current, which older releases of UCX expect.
fn context_of(pool: &RawPool) -> Option<Bound> {
    match pool.location() {
        Location::Cuda(ordinal) => bind(&Gpu::new(ordinal).ok()?).ok(),
        _ => None,
    }
}

impl Context {
    /// # Safety
    /// The memory stays allocated until the handle has been unmapped.
    pub(super) unsafe fn map(
        &self,
        start: *mut u8,
        len: usize,
        location: Location,
    ) -> Result<ucp_mem_h> {
        let memory_type = memory_type(location);
        let fields = UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | memory_type.map_or(0, |_| UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
        let params = ucp_mem_map_params_t {
            field_mask: fields.into(),
            address: start.cast(),
            length: len,
            memory_type: memory_type.unwrap_or_default(),
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the caller's promise.
        Status(unsafe { (self.ucx.ucp_mem_map)(self.raw, &params, &mut handle) }).check(
            format_args!("cannot register {len} bytes of {location:?} memory"),
        )?;
        Ok(handle)
    }
}

impl Mapped {
    /// The pool's registration in `context`, whichever worker made it.
    pub fn find(context: &Context, pool: &RawPool) -> Option<Arc<Self>> {
        let found = lock(&context.mappings).get(&pool.id())?.upgrade()?;
        found.downcast().ok()
    }

    /// That of region 0, or a null one if the pool has no region.
    pub fn first_handle(&self) -> Handle {
        Handle(self.handles.first().copied().unwrap_or_default())
    }

    /// Finds the pool's registration, or makes it.
    pub fn share(context: &Arc<Context>, pool: &RawPool) -> Result<Arc<Self>> {
        if let Some(found) = Self::find(context, pool) {
            return Ok(found);
        }
        let mut made = match pool.is_writable() {
            true => Self::new(context, pool, true),
            false => log::muted(|| Self::new(context, pool, true)).or_else(|error| {
                tracing::info!(%error, "read-only memory will be served, with copies");
                Self::new(context, pool, false)
            }),
        }?;
        // A pool that has no keys is still good for messages and the other paths.
        if pool.location() != Location::Host
            && let Ok(keys) = made.pack()
        {
            made.gpu_domains = common_domains(keys.iter().map(Vec::as_slice));
        }
        let made = Arc::new(made);
        let mut mappings = lock(&context.mappings);
        let rival = mappings.get(&pool.id()).and_then(Weak::upgrade);
        if let Some(rival) = rival.and_then(|rival| rival.downcast().ok()) {
            return Ok(rival);
        }
        mappings.insert(pool.id(), Arc::<Self>::downgrade(&made));
        Ok(made)
    }

    fn new(context: &Arc<Context>, pool: &RawPool, is_pinned: bool) -> Result<Self> {
        let _calls = Calls::begin();
        let mut mapped = Self {
            handles: Vec::with_capacity(pool.regions().len()),
            context: context.clone(),
            pool: pool.clone(),
            gpu_domains: 0,
            is_pinned,
        };
        let _bound = context_of(pool);
        for region in pool.regions() {
            if let Some(handle) = context.allocated(region.start) {
                mapped.handles.push(handle);
                continue;
            }
            let len = if is_pinned { region.len } else { 0 };
            // SAFETY: `mapped` holds the pool for as long as it holds the handle.
            let handle = unsafe { context.map(region.start.as_ptr(), len, pool.location()) }?;
            mapped.handles.push(handle);
        }
        Ok(mapped)
    }

    pub fn pool(&self) -> &RawPool {
        &self.pool
    }

    pub fn handles(&self) -> &[ucp_mem_h] {
        &self.handles
    }

    /// The packed key of each region.
    pub fn pack(&self) -> Result<Vec<Vec<u8>>> {
        let Context { ucx, raw, .. } = *self.context;
        let _bound = context_of(&self.pool);
        let _calls = Calls::begin();
        let pack = |&handle| {
            let (mut packed, mut len) = (ptr::null_mut(), 0);
            // SAFETY: the handle is of this context. On success UCX returns `len` bytes to release.
            unsafe {
                Status((ucx.ucp_rkey_pack)(raw, handle, &mut packed, &mut len))
                    .check("cannot pack a remote key")?;
                let bytes = slice::from_raw_parts(packed.cast::<u8>(), len).to_vec();
                (ucx.ucp_rkey_buffer_release)(packed);
                Ok(bytes)
            }
        };
        self.handles.iter().map(pack).collect()
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if let Entry::Occupied(entry) = lock(&self.context.mappings).entry(self.pool.id())
            && entry.get().strong_count() == 0
        {
            entry.remove();
        }
        let _bound = context_of(&self.pool);
        let _calls = Calls::begin();
        for (region, &handle) in self.pool.regions().iter().zip(&self.handles) {
            if self.context.allocated(region.start).is_some() {
                continue;
            }
            // SAFETY: every operation that passed the handle held `self` until it had settled.
            let status = unsafe { (self.context.ucx.ucp_mem_unmap)(self.context.raw, handle) };
            if let Err(error) = Status(status).check("cannot unregister memory") {
                tracing::warn!(%error);
            }
        }
    }
}

impl Drop for Rkey {
    fn drop(&mut self) {
        // SAFETY: the engine drops a key as the type's description demands.
        unsafe { (self.ucx.ucp_rkey_destroy)(self.raw) }
    }
}
