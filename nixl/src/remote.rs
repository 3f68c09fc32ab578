//! A peer's pool, and the blocks of it that a transfer names.

use std::ops::Range;
use std::sync::Arc;

use memory::engine::{Geometry, RemoteMemory, Selection};
use memory::{Access, Layout, Location, Place, Result, Visibility, Window};

use crate::info::{MemoryKind, Transport};
use crate::queues::Key;
use crate::registration::Registration;

/// A pool that a peer has exported, as one connection has imported it.
///
/// It is `Stale` on any other connection, and once the owner has revoked it. When the last clone
/// and the last transfer have gone, the owner is told.
#[derive(Clone)]
#[doc(alias = "nixl_capi_prep_xfer_dlist")]
pub struct RemoteKey {
    pub(crate) key: Arc<Key>,
}

/// Some bytes of a peer's pool, checked against its layout.
#[derive(Clone)]
#[doc(alias = "nixl_capi_xfer_dlist_t")]
pub struct RemoteBlocks {
    pub(crate) key: Arc<Key>,
    pub(crate) selection: Selection,
}

impl RemoteKey {
    /// The pool's layout.
    pub fn layout(&self) -> &Layout {
        self.key.geometry.layout()
    }

    /// Where a block is among the pool's bytes, counted block by block, or `OutOfRange`.
    pub fn block_range(&self, id: u32) -> Result<Range<usize>> {
        self.key.geometry.block_range(id)
    }

    /// What the owner permits.
    pub fn access(&self) -> Access {
        self.key.access
    }

    /// Whether the pool is in host or GPU memory.
    pub fn memory_kind(&self) -> MemoryKind {
        self.key.kind
    }

    /// Where the pool is, on its owner's host.
    pub fn location(&self) -> Location {
        self.key.location
    }

    /// What carries transfers between this pool and memory of the same kind here. For GPU memory,
    /// `Tcp` means a slow copy through the host.
    pub fn transport(&self) -> Transport {
        self.key.transport
    }

    /// What carries transfers between this pool and `local`. UCX cannot register all GPU memory
    /// for RDMA or CUDA IPC, so this can be less than [`transport`](Self::transport) suggests.
    pub fn transport_with<V: Visibility, P: Place>(&self, local: &Registration<V, P>) -> Transport {
        self.key.transport_with(local.location(), local.domains)
    }

    /// Whether transfers with memory of the same kind are sure to need nothing of the owner's
    /// process. If not, [`pull`](crate::Peer::pull) is the best way to read.
    pub fn is_one_sided(&self) -> bool {
        self.transport().is_one_sided()
    }

    /// The same key, with which every [`read`](crate::Peer::read) is a NIXL READ, unless
    /// the owner could not register the pool.
    ///
    /// # Safety
    ///
    /// Where UCX emulates that, as over TCP, this process's death in the middle of one aborts the
    /// owner. You accept that.
    #[must_use]
    pub unsafe fn allow_emulated_reads(mut self) -> Self {
        Arc::make_mut(&mut self.key).guarded = self.key.served;
        self
    }

    /// These blocks, in this order.
    #[inline]
    pub fn blocks(&self, ids: &[u32]) -> Result<RemoteBlocks> {
        Ok(RemoteBlocks {
            selection: self.key.geometry.blocks(ids)?,
            key: self.key.clone(),
        })
    }

    /// A range of the pool's bytes, counted block by block.
    #[inline]
    pub fn slice(&self, bytes: Range<usize>) -> Result<RemoteBlocks> {
        Ok(RemoteBlocks {
            selection: self.key.geometry.slice(bytes)?,
            key: self.key.clone(),
        })
    }

    /// Each region's address and device number, as a native descriptor must give them.
    pub fn as_raw(&self) -> &[(usize, u64)] {
        &self.key.regions
    }
}

impl RemoteMemory for RemoteKey {
    fn id(&self) -> usize {
        Arc::as_ptr(&self.key).addr()
    }

    fn geometry(&self) -> &Geometry {
        &self.key.geometry
    }

    fn locate(&self, region: usize) -> (u64, u64) {
        (0, self.key.regions[region].0 as u64)
    }
}

impl RemoteBlocks {
    /// The same blocks through `window`, which replaces any earlier one.
    pub fn window(mut self, window: Window) -> Result<Self> {
        self.selection.set_window(&window).map(|()| self)
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.selection.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.selection.is_empty()
    }
}

memory::impl_debug!(
    RemoteKey,
    |it| peer = it.key.connection.name,
    layout = it.key.geometry
);

memory::impl_debug!(
    RemoteBlocks,
    |it| peer = it.key.connection.name,
    len = it.len()
);
