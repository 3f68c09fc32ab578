use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::task::Poll;

use crate::error::{Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::foreign::Memory;
use crate::layout::Layout;
use crate::lease::{Lease, SharedLease};
use crate::marker::{Exposed, Host, Location, Place, Private, Visibility};
use crate::raw::raw_lease::RawLease;
use crate::raw::raw_pool::RawPool;
use crate::raw::selection::Selection;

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

impl<V: Visibility> Pool<V, Host> {
    /// Makes a pool of memory allocated elsewhere, one value for each region, without a copy.
    /// Peers cannot map it, so they use another path than the direct one.
    pub fn from_memory<M: Memory>(
        layout: Layout,
        mut regions: Vec<M>,
    ) -> Result<Self, Failure<Vec<M>>> {
        let bytes: Vec<_> = regions.iter_mut().map(Memory::bytes).collect();
        if let Err(error) = RawPool::check_regions(&layout, &bytes) {
            return Err(Failure::new(error, regions));
        }
        // SAFETY: `Memory` vouches for each region, and moving the vector does not move the values.
        Ok(Self::wrap(unsafe {
            RawPool::adopt(layout, Location::Host, &bytes, Box::new(regions))
        }))
    }
}

impl<V: Visibility, P: Place> Pool<V, P> {
    /// Makes a pool of foreign pointers, such as a framework's tensors. `owner` keeps them alive, and
    /// is dropped, on any thread, when no lease, registration or peer can use them any more.
    ///
    /// # Safety
    /// The regions are disjoint, initialised, readable and writable memory at `location` until
    /// `owner` is dropped. Other code may read a block only while no transfer writes it, and write
    /// one only while it holds the block's [`Lease`] and no reference into it.
    pub unsafe fn from_raw_parts(
        layout: Layout,
        location: Location,
        regions: &[NonNull<[u8]>],
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        RawPool::check_regions(&layout, regions)?;
        if P::ON_DEVICE == (location == Location::Host) {
            let text = format!("a pool of this type cannot hold {location:?} memory");
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        // SAFETY: the caller's promise, and the regions were checked above.
        Ok(Self::wrap(unsafe {
            RawPool::adopt(layout, location, regions, Box::new(owner))
        }))
    }

    fn wrap(raw: RawPool) -> Self {
        Self {
            raw,
            marker: PhantomData,
        }
    }

    /// How the memory divides into blocks.
    pub fn layout(&self) -> &Layout {
        self.raw.layout()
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
        self.acquire(Selection::blocks(self.layout(), ids)?, true)
            .map(Lease::new)
    }

    /// Takes sole use of every block.
    pub fn lease_all(&self) -> Result<Lease<V, P>> {
        self.acquire(Selection::all(self.layout())?, true)
            .map(Lease::new)
    }

    /// Takes shared use of the blocks `ids`, which other shared leases may hold too.
    pub fn share(&self, ids: &[u32]) -> Result<SharedLease<V, P>> {
        self.acquire(Selection::blocks(self.layout(), ids)?, false)
            .map(SharedLease::new)
    }

    /// Takes sole use of any `count` blocks, waiting until that many are free. Callers are served in
    /// the order of their first poll. More blocks than the pool has is an `OutOfRange` error.
    ///
    /// Blocks are set aside for a waiting caller as soon as its turn comes, polled or not.
    ///
    /// Cancel safe: dropping the future gives up its place, and any blocks set aside for it.
    pub fn reserve(
        &self,
        count: usize,
    ) -> impl Future<Output = Result<Lease<V, P>>> + Send + use<V, P> {
        let place = Queued {
            pool: self.raw.clone(),
            ticket: None,
        };
        async move {
            let mut place = place;
            crate::window::within("blocks", Some(0..count), place.pool.layout().blocks())?;
            poll_fn(|context| {
                let waker = context.waker().clone();
                let Queued { pool, ticket } = &mut place;
                let mut table = pool.table();
                let Some(ids) = table.claim(count, *ticket) else {
                    let replaced = table.wait(ticket, count, waker);
                    drop((table, replaced));
                    return Poll::Pending;
                };
                let free = Selection::blocks(pool.layout(), &ids)?;
                Poll::Ready(RawLease::acquire(pool, &mut table, free, true))
            })
            .await
            .map(Lease::new)
        }
    }

    fn acquire(&self, selection: Selection, exclusive: bool) -> Result<RawLease> {
        RawLease::acquire(&self.raw, &mut self.raw.table(), selection, exclusive)
    }
}

/// A place in the queue for free blocks.
struct Queued {
    pool: RawPool,
    ticket: Option<u64>,
}

impl Drop for Queued {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut table = self.pool.table();
        let own = table.leave(ticket);
        self.pool.serve_waiters(table);
        drop(own);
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
