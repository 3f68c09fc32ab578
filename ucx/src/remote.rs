//! A peer's memory: importing it, naming parts of it, and moving data to and from it.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use memory::engine::{Geometry, RawBuffer, Selection, into_raw};
use memory::{Access, Buffer, BufferMut, Error, ErrorKind, Layout, Location, Result, Window};

use crate::direct::Direction;
use crate::endpoint::Endpoint;
use crate::engine::{Id, Path, Run, Shared, Ticket};
use crate::export::RawRegion;
use crate::future::{Transfer, operation};
use crate::wire::{Descriptor, Refusal};

/// A remote key for a peer's pool, for use on one endpoint. Clones share it.
///
/// It ends when the owner revokes the export, the endpoint ends, or the last clone is dropped.
/// When the transfers in flight have then settled, the peer's memory is unmapped and it is told.
#[derive(Clone)]
#[doc(alias = "ucp_rkey_h", alias = "ucp_rkey_destroy")]
pub struct RemoteKey(pub(crate) Arc<Imported>);

pub(crate) struct Imported {
    pub key: Claimed,
    pub geometry: Geometry,
    /// Where the owner has each region.
    pub addresses: Box<[u64]>,
    location: Location,
    access: Access,
    path: Path,
}

/// A key in a worker's table.
pub(crate) struct Claimed {
    pub shared: Arc<Shared>,
    pub id: Id,
}

/// Bytes of a peer's pool, in the order in which they are transferred. Cloning does not allocate.
#[derive(Clone, Debug)]
pub struct RemoteBlocks {
    pub(crate) key: RemoteKey,
    pub(crate) selection: Selection,
}

/// An import that waits for the owner's answer.
///
/// # Cancel safety
/// Dropping the future gives the key back.
#[must_use = "dropping it gives the key back"]
pub struct Import {
    ticket: Ticket<()>,
    key: Option<Claimed>,
    descriptor: Descriptor,
    wanted: Option<Path>,
}

operation!(Import);

impl Endpoint {
    /// Asks the peer for a key to one of its exports.
    ///
    /// The path is the direct one if the pool can be mapped and both sides' `TLS` settings allow
    /// shared memory; else the native one on RDMA hardware; else the served one.
    ///
    /// It fails with `Stale` if the export has been revoked or is of another incarnation of the peer, and
    /// with the endpoint's error if that has ended.
    #[doc(alias = "ucp_ep_rkey_unpack", alias = "ucp_rkey_ptr")]
    pub fn import(&self, descriptor: &Descriptor) -> Import {
        let shared = self.handle.shared.clone();
        let asked = shared.lock().import(self.connection, descriptor);
        let (key, ticket) = match asked {
            Ok((id, ticket)) => (Some(Claimed { shared, id }), ticket),
            Err(error) => (None, Ticket::ready(Err(error), None)),
        };
        Import {
            ticket,
            key,
            descriptor: descriptor.clone(),
            wanted: None,
        }
    }

    /// Makes a key, on the native path, of what a plain UCX program packed.
    ///
    /// # Safety
    /// Each key is all of what this endpoint's peer packed, since UCX parses it unchecked. It
    /// covers a region of `layout` at its address, which the peer keeps mapped while it is used.
    ///
    /// ```compile_fail,E0133
    /// fn misuse(endpoint: ucx::Endpoint, layout: ucx::Layout, region: ucx::RawRegion) {
    ///     endpoint.import_raw(layout, ucx::Access::Read, &[region]);
    /// }
    /// ```
    pub unsafe fn import_raw(
        &self,
        layout: Layout,
        access: Access,
        regions: &[RawRegion],
    ) -> Result<RemoteKey> {
        Selection::all(&layout)?;
        let sound = |each: &RawRegion| {
            let end = each.address().checked_add(layout.region_bytes() as u64);
            !each.key().is_empty() && end.is_some()
        };
        if regions.len() != layout.regions() || !regions.iter().all(sound) {
            let text = "each region of the layout needs an address and a key";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let regions: Vec<_> = regions.iter().map(|region| region.0.clone()).collect();
        let shared = self.handle.shared.clone();
        // SAFETY: the caller's promise.
        let id = unsafe { shared.lock().import_raw(self.connection, &regions) }?;
        Ok(RemoteKey(Arc::new(Imported {
            key: Claimed { shared, id },
            geometry: Geometry::uniform(layout),
            addresses: regions.iter().map(|region| region.address).collect(),
            location: Location::Host,
            access,
            path: Path::Native,
        })))
    }

    /// Fills `buffer` from the peer's `source`, which must be as long.
    ///
    /// What others share cannot be filled, and the buffer is the transfer's until it resolves:
    ///
    /// ```compile_fail,E0277
    /// fn misuse(endpoint: ucx::Endpoint, shared: ucx::SharedLease, source: ucx::RemoteBlocks) {
    ///     endpoint.get(shared, source);
    /// }
    /// ```
    /// ```compile_fail,E0277
    /// fn misuse(endpoint: ucx::Endpoint, borrowed: &mut [u8], source: ucx::RemoteBlocks) {
    ///     endpoint.get(borrowed, source);
    /// }
    /// ```
    /// ```compile_fail,E0382
    /// fn misuse(endpoint: ucx::Endpoint, buffer: Vec<u8>, source: ucx::RemoteBlocks) -> u8 {
    ///     std::mem::forget(endpoint.get(buffer, source));
    ///     buffer[0]
    /// }
    /// ```
    #[doc(alias = "ucp_get_nbx")]
    #[inline(never)]
    pub fn get<B: BufferMut>(&self, buffer: B, source: RemoteBlocks) -> Transfer<B> {
        // SAFETY: the buffer is writable.
        unsafe { self.transfer(Direction::Get, buffer, source) }
    }

    /// Writes `buffer` to the peer's `target`, which must be as long. Success means that the data
    /// has arrived. After a failure, any part of it may have. A target that names a block twice is
    /// `InvalidInput`.
    #[doc(alias = "ucp_put_nbx")]
    #[inline(never)]
    pub fn put<B: Buffer>(&self, buffer: B, target: RemoteBlocks) -> Transfer<B> {
        // SAFETY: a put only reads the buffer.
        unsafe { self.transfer(Direction::Put, buffer, target) }
    }

    /// # Safety
    /// A get's buffer is writable.
    #[inline(always)]
    unsafe fn transfer<B: Buffer>(
        &self,
        direction: Direction,
        buffer: B,
        remote: RemoteBlocks,
    ) -> Transfer<B> {
        // Its parts' destructors are inlined, and its own would not be.
        let key = remote.key;
        let (buffer, remote) = (into_raw(buffer), (&key, &remote.selection));
        // SAFETY: the caller's promise, and the buffer was a `B`.
        unsafe { self.start(direction, buffer, remote, |it| Transfer::new(it)) }
    }

    /// # Safety
    /// A get's buffer is writable.
    #[inline(always)]
    pub(crate) unsafe fn start<F>(
        &self,
        direction: Direction,
        buffer: RawBuffer,
        (key, remote): (&RemoteKey, &Selection),
        wrap: impl FnOnce(Ticket<()>) -> F,
    ) -> F {
        let (shared, connection) = (&self.handle.shared, self.connection);
        match key.check(shared, direction, buffer.len(), remote) {
            // SAFETY: the caller's promise and the check; the selection was made from the key.
            Ok(key) => unsafe {
                shared.transfer(
                    Run {
                        connection,
                        key,
                        direction,
                        buffer,
                        remote,
                    },
                    wrap,
                )
            },
            Err(error) => wrap(self.refuse(direction, error, buffer)),
        }
    }

    #[cold]
    fn refuse(&self, direction: Direction, error: Error, buffer: RawBuffer) -> Ticket<()> {
        let to = (direction == Direction::Put).then_some(self.connection);
        self.lock().refuse(to, error, Some(buffer))
    }
}

impl Import {
    /// Uses this path or fails, whatever the automatic choice would be. Where UCX would emulate
    /// [`Path::Native`], its gets and puts are `Unsupported`: see
    /// [`allow_unguarded`](crate::ContextBuilder::allow_unguarded).
    pub fn path(mut self, path: Path) -> Self {
        self.wanted = Some(path);
        self
    }
}

impl Future for Import {
    type Output = Result<RemoteKey>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let granted = ready!(self.ticket.poll(context));
        let key = self.key.take();
        granted?;
        let key = key.expect("an import that was granted has a key");
        let (path, addresses) = (key.shared).choose_route(key.id, &self.descriptor, self.wanted)?;
        Poll::Ready(Ok(RemoteKey(Arc::new(Imported {
            key,
            geometry: self.descriptor.geometry.clone(),
            addresses,
            location: self.descriptor.location,
            access: self.descriptor.access,
            path,
        }))))
    }
}

impl RemoteKey {
    /// The path that its transfers take.
    pub fn path(&self) -> Path {
        self.0.path
    }

    /// How the peer's pool divides into blocks.
    pub fn layout(&self) -> &Layout {
        self.0.geometry.layout()
    }

    /// Where a block is among the pool's bytes, counted block by block, or `OutOfRange`.
    pub fn block_range(&self, id: u32) -> Result<Range<usize>> {
        self.0.geometry.block_range(id)
    }

    /// Where the peer has the pool. A plain peer does not say, so its key gives the host.
    pub fn location(&self) -> Location {
        self.0.location
    }

    /// What the export permits.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// The blocks `ids`, in that order.
    ///
    /// # Errors
    /// `OutOfRange` if the pool has no such block.
    pub fn blocks(&self, ids: &[u32]) -> Result<RemoteBlocks> {
        self.0
            .geometry
            .blocks(ids)
            .map(|selection| self.select(selection))
    }

    /// A range of the pool's bytes, counted block by block.
    ///
    /// # Errors
    /// `OutOfRange` if the pool is smaller.
    pub fn slice(&self, bytes: Range<usize>) -> Result<RemoteBlocks> {
        self.0
            .geometry
            .slice(bytes)
            .map(|selection| self.select(selection))
    }

    /// Its id, if `worker` may use it in `direction`.
    #[inline(always)]
    pub(crate) fn permits(&self, worker: &Arc<Shared>, direction: Direction) -> Result<Id> {
        let id = self.0.key.on(worker)?;
        match direction.is_permitted(self.0.access) {
            true => Ok(id),
            false => Err(Refusal::Forbidden.error()),
        }
    }

    /// The same, if `remote` has the `len` bytes of a buffer.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        worker: &Arc<Shared>,
        direction: Direction,
        len: usize,
        remote: &Selection,
    ) -> Result<Id> {
        let id = self.permits(worker, direction)?;
        match len == remote.len() {
            true => Ok(id),
            false => Err(mismatch(len, remote.len())),
        }
    }

    fn select(&self, selection: Selection) -> RemoteBlocks {
        let key = self.clone();
        RemoteBlocks { key, selection }
    }
}

impl RemoteBlocks {
    /// Narrows the blocks to `window`, in place of any earlier one.
    ///
    /// # Errors
    /// `OutOfRange` if the window does not fit.
    pub fn window(mut self, window: Window) -> Result<Self> {
        self.selection.set_window(&window).map(|()| self)
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.selection.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.selection.is_empty()
    }
}

#[cold]
fn mismatch(len: usize, remote: usize) -> Error {
    let text = format!("the buffer has {len} bytes and the remote range {remote}");
    Error::new(ErrorKind::Mismatch, text)
}

impl Claimed {
    /// Its id, if it is in the table of `worker`.
    #[inline]
    pub fn on(&self, worker: &Arc<Shared>) -> Result<Id> {
        let stale = || Error::new(ErrorKind::Stale, "the key was imported on another worker");
        Arc::ptr_eq(worker, &self.shared)
            .then_some(self.id)
            .ok_or_else(stale)
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.shared.lock().disown_key(self.id);
    }
}

memory::impl_debug!(
    RemoteKey,
    |it| layout = it.0.geometry,
    access = it.0.access,
    path = it.0.path
);
