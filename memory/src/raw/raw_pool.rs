use std::any::Any;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::task::Waker;
use std::{fmt, mem};

use super::budget::check_fits_in_memory;
use super::cleanup::defer;
use super::geometry::Geometry;
use super::mapping::{Mapping, page_bytes};
use super::segments::Segment;
use super::settle::{Pending, Settler, settlement};
use super::shared::SharedMemory;
use super::sync::lock;
use super::table::Table;
use crate::access::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::marker::Location;
use crate::raw::exit::unless_exiting;

/// A pool without its type parameters. Its memory lives as long as any clone.
#[derive(Clone)]
pub struct RawPool(Arc<Inner>);

/// Finds a pool again, without keeping its memory.
pub(crate) struct WeakPool(Weak<Inner>);

/// One allocation of a pool.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The first byte.
    pub start: NonNull<u8>,
    /// The size, as the pool's geometry gives it.
    pub len: usize,
}

/// Stands for peers that know a pool's addresses, and keeps the pool alive.
///
/// Dropping it without [`release`](Self::release) means that an access may yet arrive. The pool's
/// range then stays reserved for the life of the process: pages that the pool allocated go back to
/// the system, and foreign memory is never dropped.
#[derive(Debug)]
pub struct Exposure {
    pool: RawPool,
    writes: bool,
    released: bool,
}

struct Inner {
    id: u64,
    geometry: Geometry,
    location: Location,
    is_writable: bool,
    regions: Box<[Region]>,
    table: Mutex<Table>,
    backing: Option<Backing>,
    pin: OnceLock<Box<dyn Any + Send + Sync>>,
    abandoned: AtomicBool,
    /// Who gets foreign memory back.
    claimant: OnceLock<Settler<Owner>>,
}

/// What keeps foreign memory alive.
pub(crate) type Owner = Box<dyn Any + Send + Sync>;

enum Backing {
    Anonymous(Mapping),
    Shared(SharedMemory),
    Foreign(Owner),
}

static DEVICE_FREE: OnceLock<fn(usize, usize)> = OnceLock::new();

/// Has `report` called with the address and size of each region of a GPU pool, just before the
/// pool's memory is freed. The first function that is given serves the whole process.
pub fn before_device_free(report: fn(usize, usize)) {
    DEVICE_FREE.get_or_init(|| report);
}

// SAFETY: a region is an address and a size; using them is unsafe on any thread.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl RawPool {
    pub(crate) fn allocate(layout: Layout, shareable: bool) -> Result<Self> {
        layout.check_usable()?;
        let pitch = layout.region_bytes().next_multiple_of(page_bytes());
        let len = pitch * layout.regions();
        check_fits_in_memory(len)?;
        let table = Table::new(layout.blocks())?;
        let (start, backing) = if shareable {
            SharedMemory::create(len).map(|memory| (memory.start(), Backing::Shared(memory)))?
        } else {
            Mapping::anonymous(len).map(|mapping| (mapping.start(), Backing::Anonymous(mapping)))?
        };
        // SAFETY: each region starts inside the `len` bytes just mapped.
        let starts = (0..layout.regions()).map(|region| unsafe { start.add(region * pitch) });
        let geometry = Geometry::uniform(layout);
        Ok(Self::new(
            geometry,
            Location::Host,
            starts,
            true,
            table,
            backing,
        ))
    }

    /// # Safety
    /// As for `Pool::from_raw_parts`, and `blocks_of` gave the blocks for these regions.
    pub(crate) unsafe fn adopt(
        (geometry, table): (Geometry, Table),
        location: Location,
        regions: &[NonNull<[u8]>],
        is_writable: bool,
        owner: Owner,
    ) -> Self {
        let starts = regions
            .iter()
            .filter(|it| !it.is_empty())
            .map(|it| it.cast());
        Self::new(
            geometry,
            location,
            starts,
            is_writable,
            table,
            Backing::Foreign(owner),
        )
    }

    fn new(
        geometry: Geometry,
        location: Location,
        starts: impl Iterator<Item = NonNull<u8>>,
        is_writable: bool,
        table: Table,
        backing: Backing,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let region = |(index, start)| Region {
            start,
            len: geometry.region_bytes(index),
        };
        Self(Arc::new(Inner {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            regions: starts.enumerate().map(region).collect(),
            geometry,
            location,
            is_writable,
            table: Mutex::new(table),
            backing: Some(backing),
            pin: OnceLock::new(),
            abandoned: AtomicBool::new(false),
            claimant: OnceLock::new(),
        }))
    }

    /// Asks for the owner of foreign memory, which must be a `T`, once the pool has ended.
    pub(crate) fn claim_owner<T: 'static>(&self) -> Result<Pending<Owner>> {
        if !matches!(&self.0.backing, Some(Backing::Foreign(owner)) if owner.is::<T>()) {
            return Err(Error::new(
                ErrorKind::Mismatch,
                "the pool was not made from one",
            ));
        }
        let (settler, pending) = settlement();
        match self.0.claimant.set(settler) {
            Ok(()) => Ok(pending),
            Err(_) => Err(Error::new(ErrorKind::Busy, "another handle has claimed it")),
        }
    }

    pub(crate) fn downgrade(&self) -> WeakPool {
        WeakPool(Arc::downgrade(&self.0))
    }

    /// A number that no other pool of this process has, ever.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Where the pool's blocks lie, already checked.
    #[inline]
    pub fn geometry(&self) -> &Geometry {
        &self.0.geometry
    }

    /// Whether the memory may be written.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.0.is_writable
    }

    /// Refuses to let a lease or a peer write read-only memory.
    #[inline]
    pub(crate) fn check_writable(&self) -> Result<()> {
        let text =
            "the pool's memory is read-only: share its blocks, and export it with Access::Read";
        (self.is_writable().then_some(())).ok_or_else(|| Error::new(ErrorKind::Forbidden, text))
    }

    /// Where the memory is.
    #[inline]
    pub fn location(&self) -> Location {
        self.0.location
    }

    /// The regions, in the layout's order.
    #[inline]
    pub fn regions(&self) -> &[Region] {
        &self.0.regions
    }

    /// The address of a segment of this pool's layout.
    ///
    /// # Panics
    /// If the pool has no such region.
    #[inline]
    pub fn address(&self, segment: Segment) -> *mut u8 {
        let start = self.0.regions[segment.region].start;
        start.as_ptr().wrapping_add(segment.offset)
    }

    /// The shared memory that holds all the regions, if peers on this host can map the pool.
    pub fn shared(&self) -> Option<&SharedMemory> {
        match &self.0.backing {
            Some(Backing::Shared(memory)) => Some(memory),
            _ => None,
        }
    }

    /// Call this before a peer learns the pool's addresses, if it writes only what a transfer asks.
    pub fn expose(&self) -> Exposure {
        Exposure {
            pool: self.clone(),
            writes: false,
            released: false,
        }
    }

    /// The same for an export. One that permits writing is refused while there may be references
    /// into the pool.
    pub fn export(&self, access: Access) -> Result<Exposure> {
        if access.can_write() {
            self.check_writable()?;
            let mut table = self.table();
            if table.lenders > 0 {
                let text = "a lease has lent slices of the pool, so peers cannot write it: drop that lease first";
                return Err(Error::new(ErrorKind::Busy, text));
            }
            table.writers += 1;
        }
        let mut exposure = self.expose();
        exposure.writes = access.can_write();
        Ok(exposure)
    }

    /// What keeps the memory page-locked for a GPU.
    pub(crate) fn pin(&self) -> Option<&(dyn Any + Send + Sync)> {
        self.0.pin.get().map(|pin| &**pin)
    }

    /// Gives a new pool a pin, which is dropped before the memory.
    pub(crate) fn set_pin(&self, pin: Box<dyn Any + Send + Sync>) {
        self.0.pin.get_or_init(|| pin);
    }

    pub(crate) fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.0.table)
    }

    /// Unlocks `table`, which is this pool's, and serves every waiter that its blocks allow.
    pub(crate) fn serve_waiters<'a>(&'a self, mut table: MutexGuard<'a, Table>) {
        while let Some(waker) = table.answer() {
            drop(table);
            waker.wake();
            table = self.table();
        }
        let upgrades = table.take_upgrades();
        drop(table);
        upgrades.for_each(Waker::wake);
    }
}

impl WeakPool {
    pub fn upgrade(&self) -> Option<RawPool> {
        self.0.upgrade().map(RawPool)
    }
}

impl fmt::Debug for RawPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("layout", self.geometry())
            .field("location", &self.location())
            .finish_non_exhaustive()
    }
}

impl Exposure {
    /// The exposed pool.
    pub fn pool(&self) -> &RawPool {
        &self.pool
    }

    /// Declares that no access by these peers can arrive any more.
    pub fn release(mut self) {
        self.released = true;
        self.pool.table().writers -= usize::from(self.writes);
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if !self.released {
            self.pool.0.abandoned.store(true, Ordering::Relaxed);
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let (pin, backing) = (self.pin.take(), self.backing.take());
        let abandoned = *self.abandoned.get_mut();
        let bytes = self.regions.iter().map(|region| region.len).sum();
        let claimant = self.claimant.take();
        let on_device = self.location != Location::Host;
        let waits_for_gpu = pin.is_some() || on_device;
        let regions = mem::take(&mut self.regions);
        let release = move || {
            if on_device && let Some(report) = DEVICE_FREE.get() {
                for region in regions {
                    report(region.start.addr().get(), region.len);
                }
            }
            drop(pin);
            match (backing, claimant) {
                (Some(backing), _) if abandoned => backing.retire(bytes),
                (Some(Backing::Foreign(owner)), Some(claimant)) => claimant.settle(owner),
                (backing, _) => drop(backing),
            }
        };
        if waits_for_gpu {
            defer(move || unless_exiting(release));
        } else {
            release();
        }
    }
}

impl Backing {
    fn retire(self, bytes: usize) {
        match self {
            Self::Anonymous(mapping) => mapping.retire(),
            Self::Shared(memory) => memory.into_mapping().retire(),
            Self::Foreign(owner) => {
                tracing::warn!(
                    bytes,
                    "keeping a pool's memory for good: a peer never acknowledged its revocation"
                );
                mem::forget(owner);
            }
        }
    }
}
