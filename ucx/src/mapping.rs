//! Memory that UCX allocates, and a peer's memory at an address here.

use std::ptr::NonNull;

use memory::engine::Selection;
use memory::{Layout, Place, Pool, Result, Visibility};

use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::native::Allocation;
use crate::registration::Registration;
use crate::remote::RemoteKey;

/// A peer's pool at addresses in this process. They stay mapped until this is dropped or the
/// worker is shut down, even if the peer dies.
///
/// Nothing checks an access through them, so the owner's revocation waits for this to be dropped.
pub struct RemoteMapping {
    regions: Vec<NonNull<[u8]>>,
    key: RemoteKey,
    _endpoint: Endpoint,
}

// SAFETY: the pointers are only handed out, and using them is unsafe on any thread.
unsafe impl Send for RemoteMapping {}
// SAFETY: as above.
unsafe impl Sync for RemoteMapping {}

impl Context {
    /// A zeroed pool that UCX allocates, so that a plain UCX program on this host can map it.
    /// Between users of this crate prefer [`Pool::exposed`], which has the direct path.
    ///
    /// # Errors
    /// `OutOfMemory`, and those of [`Pool::from_memory`].
    #[doc(alias = "UCP_MEM_MAP_ALLOCATE")]
    pub fn alloc_pool<V: Visibility>(&self, layout: Layout) -> Result<Pool<V>> {
        memory::engine::check_fits_in_memory(Selection::all(&layout)?.len())?;
        let region = |_| Allocation::new(&self.native, layout.region_bytes());
        let regions = (0..layout.regions()).map(region).collect::<Result<_>>()?;
        Ok(Pool::from_memory(layout, regions)?)
    }
}

impl<V: Visibility, P: Place> Registration<V, P> {
    /// Tells UCX that the whole pool will be used soon. An adapter that pages on demand then brings
    /// it in, and others do nothing.
    #[doc(alias = "ucp_mem_advise")]
    pub fn prefetch(&self) -> Result<()> {
        self.inner.mapped.prefetch()
    }
}

impl Endpoint {
    /// Gives the addresses here of the host memory behind one of this endpoint's keys.
    ///
    /// # Errors
    /// The key's error if it has ended. `Unsupported` unless it is on the direct path, or on the
    /// native one with memory that UCX allocated on this host.
    #[doc(alias = "ucp_rkey_ptr")]
    pub fn map(&self, key: &RemoteKey) -> Result<RemoteMapping> {
        let (id, geometry) = (key.0.key.on(&self.handle.shared)?, &key.0.geometry);
        let starts = (self.lock()).pin_mapping(self.connection, id, geometry.regions())?;
        let region = |(at, start)| NonNull::slice_from_raw_parts(start, geometry.region_bytes(at));
        Ok(RemoteMapping {
            regions: starts.into_iter().enumerate().map(region).collect(),
            key: key.clone(),
            _endpoint: self.clone(),
        })
    }
}

impl RemoteMapping {
    /// Each region of the key's layout. The owner may write them at any time, so make no reference
    /// into them; write them only if the export permits that.
    pub fn as_raw(&self) -> &[NonNull<[u8]>] {
        &self.regions
    }
}

impl Drop for RemoteMapping {
    fn drop(&mut self) {
        let claimed = &self.key.0.key;
        claimed.shared.lock().unpin_mapping(claimed.id);
    }
}

memory::impl_debug!(RemoteMapping, |it| regions = it.regions);
