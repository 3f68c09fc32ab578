use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use crate::error::Result;
use crate::layout::Layout;
use crate::lease::{Lease, SharedLease};
use crate::marker::{Exposed, Host, Location, Place, Private, Visibility};
use crate::raw::queue::Demand;
use crate::raw::raw_lease::RawLease;
use crate::raw::raw_pool::RawPool;
use crate::raw::selection::Selection;
use crate::split::{Piece, SharedPiece};
use crate::window::Window;

/// Memory divided into blocks, which are leased out in batches.
///
/// Clones are handles to the same pool. The memory lives until the last handle, lease and
/// registration have gone. A lease costs one lock and one scan of its ids, whatever the pool's size.
pub struct Pool<V: Visibility = Private, P: Place = Host> {
    raw: RawPool,
    marker: PhantomData<(V, P)>,
}

impl Pool {
    /// Allocates a zeroed pool that peers cannot reach.
    pub fn new(layout: Layout) -> Result<Self> {
        RawPool::allocate(layout, false).map(Self::wrap)
    }
}

impl Pool<Exposed> {
    /// Allocates a zeroed pool that can be exported, and that a peer on this host can map for the
    /// direct path. The memory is committed at once, in huge pages where the kernel has them.
    pub fn exposed(layout: Layout) -> Result<Self> {
        RawPool::allocate(layout, true).map(Self::wrap)
    }
}

impl<V: Visibility, P: Place> Pool<V, P> {
    pub(crate) fn wrap(raw: RawPool) -> Self {
        Self {
            raw,
            marker: PhantomData,
        }
    }

    /// How the memory divides into blocks.
    pub fn layout(&self) -> &Layout {
        self.raw.geometry().layout()
    }

    /// Where a block is among the pool's bytes, counted block by block, or `OutOfRange`.
    pub fn block_range(&self, id: u32) -> Result<Range<usize>> {
        self.raw.geometry().block_range(id)
    }

    /// Where the memory is.
    pub fn location(&self) -> Location {
        self.raw.location()
    }

    /// The address and size of each region, for code that works on blocks it has leased, such as a
    /// GPU kernel.
    pub fn as_raw(&self) -> impl ExactSizeIterator<Item = NonNull<[u8]>> {
        let regions = self.raw.regions().iter();
        regions.map(|region| NonNull::slice_from_raw_parts(region.start, region.len))
    }

    /// The number of blocks that no lease holds.
    pub fn free_blocks(&self) -> usize {
        self.raw.table().free()
    }

    /// Whether `blocks` are this pool's.
    pub fn owns(&self, blocks: &impl crate::buffer::Leased) -> bool {
        blocks.pool_id() == Some(self.raw.id())
    }

    /// Takes sole use of the blocks `ids`, in that order: all of them, or none and a `Busy`,
    /// `OutOfRange` or, for an id named twice, `InvalidInput` error.
    pub fn lease(&self, ids: &[u32]) -> Result<Lease<V, P>> {
        self.acquire(self.raw.geometry().blocks(ids)?, true)
            .map(Lease::new)
    }

    /// Takes sole use of every block.
    pub fn lease_all(&self) -> Result<Lease<V, P>> {
        self.acquire(self.raw.geometry().all()?, true)
            .map(Lease::new)
    }

    /// Takes shared use of the blocks `ids`, which other shared leases may hold too.
    ///
    /// This is for blocks that you chose. One that was last [reserved](Self::reserve) may since have
    /// gone to another request, so it is `Stale`: clone its lease, or keep a
    /// [`WeakLease`](crate::WeakLease).
    pub fn share(&self, ids: &[u32]) -> Result<SharedLease<V, P>> {
        let (selection, mut table) = (self.raw.geometry().blocks(ids)?, self.raw.table());
        table.check_named(selection.ids())?;
        RawLease::acquire(&self.raw, &mut table, selection, false).map(SharedLease::new)
    }

    /// Takes shared use of every block.
    pub fn share_all(&self) -> Result<SharedLease<V, P>> {
        self.acquire(self.raw.geometry().all()?, false)
            .map(SharedLease::new)
    }

    /// Takes sole use of one window of the blocks `ids`, such as a layer. Other pieces of the same
    /// blocks can be in flight at once. It is `Busy` if a lease holds one of the blocks, or a piece
    /// one of the bytes. A tensor set has no pieces.
    pub fn piece(&self, ids: &[u32], window: Window) -> Result<Piece<V, P>> {
        RawLease::acquire_window(&self.raw, ids, &window, true).map(Piece::new)
    }

    /// Like [`piece`](Self::piece), to read. Shared leases and shared pieces may hold the bytes too.
    pub fn shared_piece(&self, ids: &[u32], window: Window) -> Result<SharedPiece<V, P>> {
        RawLease::acquire_window(&self.raw, ids, &window, false).map(SharedPiece::new)
    }

    /// Takes sole use of any `count` blocks, waiting until that many are free. More blocks than the
    /// pool has is an `OutOfRange` error.
    ///
    /// Callers are served in the order of their first poll, and the first has first pick of what is
    /// freed. But while it does not fit, what a running request asks for passes it: a single block,
    /// [`Lease::grow`] and [`try_reserve`](Self::try_reserve). No later wait for several blocks does,
    /// so a large request waits only for work that has begun, and for requests of one block.
    ///
    /// Blocks are set aside for a waiting caller as soon as its turn comes, polled or not.
    ///
    /// Cancel safe: dropping the future gives up its place, and any blocks set aside for it.
    pub fn reserve(
        &self,
        count: usize,
    ) -> impl Future<Output = Result<Lease<V, P>>> + Send + use<V, P> {
        let reserved = self.raw.clone().reserve(Demand { count, holds: None });
        async { reserved.await.map(Lease::new) }
    }

    /// Takes sole use of any `count` blocks if that many are free now, and is `Busy` otherwise.
    pub fn try_reserve(&self, count: usize) -> Result<Lease<V, P>> {
        self.raw.try_reserve(count).map(Lease::new)
    }

    fn acquire(&self, selection: Selection, exclusive: bool) -> Result<RawLease> {
        RawLease::acquire(&self.raw, &mut self.raw.table(), selection, exclusive)
    }
}

impl<V: Visibility, P: Place> Clone for Pool<V, P> {
    fn clone(&self) -> Self {
        Self::wrap(self.raw.clone())
    }
}

impl<V: Visibility, P: Place> fmt::Debug for Pool<V, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

/// The untyped pool behind `pool`.
pub fn raw_pool<V: Visibility, P: Place>(pool: &Pool<V, P>) -> &RawPool {
    &pool.raw
}

/// Gives an untyped pool its type back.
///
/// # Safety
/// `raw` came from [`raw_pool`] of a pool with these type parameters.
pub unsafe fn pool_from_raw<V: Visibility, P: Place>(raw: RawPool) -> Pool<V, P> {
    Pool::wrap(raw)
}
