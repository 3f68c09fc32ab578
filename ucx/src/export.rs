//! Letting peers reach a pool, and taking that back.

use std::sync::Arc;

use memory::{Access, Exposed, Place, Result};

use crate::engine::{self, Handle};
use crate::future::Completion;
use crate::registration::Registration;
use crate::wire::{Descriptor, RegionKey};

/// Permission for peers to access a pool. Clones share it, and dropping the last one revokes it.
///
/// It belongs to the context: a peer of any of its workers can import it, whichever has shut down.
/// The pool's memory lives until every holder has provably stopped using it.
#[derive(Clone)]
pub struct Export(Arc<Exported>);

struct Exported {
    handle: Arc<Handle>,
    export: Arc<engine::Export>,
}

/// One region of memory as a plain UCX program names it: an address and a packed key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawRegion(pub(crate) RegionKey);

impl<P: Place> Registration<Exposed, P> {
    /// Lets peers that have the export's [`Descriptor`] reach the whole pool. A pool can have many
    /// exports, each revoked on its own.
    ///
    /// A private pool lends out references, so it cannot be exported:
    ///
    /// ```compile_fail,E0599
    /// fn misuse(private: ucx::Registration<ucx::Private>) {
    ///     private.export(ucx::Access::Read);
    /// }
    /// ```
    #[doc(alias = "ucp_rkey_pack", alias = "ucp_memh_pack")]
    pub fn export(&self, access: Access) -> Result<Export> {
        let handle = self.inner.handle.clone();
        let export = handle.shared.export(&self.inner.mapped, access)?;
        Ok(Export(Arc::new(Exported { handle, export })))
    }
}

impl Export {
    /// What a peer passes to [`Endpoint::import`](crate::Endpoint::import).
    pub fn descriptor(&self) -> &Descriptor {
        &self.0.export.descriptor
    }

    /// The number of peers' keys that may still reach the pool through this export.
    pub fn holders(&self) -> usize {
        self.0.export.holders()
    }

    /// Makes every key stale, and resolves when no holder can read or write any more.
    ///
    /// The owner itself refuses a served access, so such a holder never delays this. A native one
    /// does until it acknowledges or its connection has closed, and a direct one until it has
    /// unmapped the pool or died. Give it a timeout if a holder may be frozen.
    ///
    /// It fails with `PeerLost` if a holder has ever gone silent on a transport that closing does not
    /// stop, and with `Closed` if it waits for a holder whose worker then shuts down, or no worker is
    /// left to wait. Asking again gives the same error.
    pub fn revoke(&self) -> Completion {
        let Exported { handle, export } = &*self.0;
        let ticket = handle.siblings.revoke(export, &handle.shared);
        Completion { ticket }
    }

    /// Each region's address and key, for a plain UCX program.
    ///
    /// Nothing checks such a peer's access or can revoke it, so the pool's address range stays
    /// reserved for good. Where UCX emulates put and get, that peer's death can abort this process.
    pub fn raw_regions(&self) -> Result<Vec<RawRegion>> {
        let regions = self.0.export.raw_keys()?;
        Ok(regions.into_iter().map(RawRegion).collect())
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        (self.handle.siblings).withdraw(&self.export, &self.handle.shared);
    }
}

memory::impl_debug!(Export, |it| descriptor = it.descriptor());

impl RawRegion {
    /// A region at `address` in a peer, with the key that it packed.
    pub fn new(address: u64, key: impl Into<Vec<u8>>) -> Self {
        let key = key.into();
        Self(RegionKey { address, key })
    }

    /// The region's first byte in its owner.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The key, for `ucp_ep_rkey_unpack`.
    pub fn key(&self) -> &[u8] {
        &self.0.key
    }
}
