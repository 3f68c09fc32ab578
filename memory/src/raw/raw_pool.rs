use std::any::Any;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::{fmt, mem};

use super::budget::check_fits_in_memory;
use super::cleanup::defer;
use super::mapping::{Mapping, page_bytes};
use super::segments::Segment;
use super::shared::SharedMemory;
use super::sync::lock;
use super::table::Table;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::marker::Location;
use crate::raw::exit::unless_exiting;

/// A pool without its type parameters. Its memory lives as long as any clone.
#[derive(Clone)]
pub struct RawPool(Arc<Inner>);

/// One allocation of a pool.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The first byte.
    pub start: NonNull<u8>,
    /// The size, which is the layout's `region_bytes`.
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
    released: bool,
}

struct Inner {
    id: u64,
    layout: Layout,
    location: Location,
    regions: Box<[Region]>,
    table: Mutex<Table>,
    backing: Option<Backing>,
    pin: OnceLock<Box<dyn Any + Send + Sync>>,
    abandoned: AtomicBool,
}

enum Backing {
    Anonymous(Mapping),
    Shared(SharedMemory),
    Foreign(Box<dyn Send + Sync>),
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
        layout.check()?;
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
        Ok(Self::new(layout, Location::Host, starts, table, backing))
    }

    /// Checks that regions of these sizes can hold `layout`.
    pub(crate) fn check_regions(layout: &Layout, regions: &[NonNull<[u8]>]) -> Result<()> {
        layout.check()?;
        let (count, needed) = (layout.regions(), layout.region_bytes());
        let smallest = regions.iter().map(|region| region.len()).min().unwrap_or(0);
        let given = regions.len();
        if given != count || smallest < needed {
            let text = format!(
                "the layout needs {count} regions of {needed} bytes, but was given {given}, the smallest of {smallest}"
            );
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        Ok(())
    }

    /// # Safety
    /// As for `Pool::from_raw_parts`, and `check_regions` has passed.
    pub(crate) unsafe fn adopt(
        layout: Layout,
        location: Location,
        regions: &[NonNull<[u8]>],
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        let starts = regions.iter().map(|region| region.cast());
        let table = Table::new(layout.blocks()).expect("there is memory for four bytes a block");
        Self::new(layout, location, starts, table, Backing::Foreign(owner))
    }

    fn new(
        layout: Layout,
        location: Location,
        starts: impl Iterator<Item = NonNull<u8>>,
        table: Table,
        backing: Backing,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let len = layout.region_bytes();
        Self(Arc::new(Inner {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            layout,
            location,
            regions: starts.map(|start| Region { start, len }).collect(),
            table: Mutex::new(table),
            backing: Some(backing),
            pin: OnceLock::new(),
            abandoned: AtomicBool::new(false),
        }))
    }

    /// A number that no other pool of this process has, ever.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The pool's layout, already checked.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.0.layout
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

    /// Call this before a peer learns the pool's addresses.
    pub fn expose(&self) -> Exposure {
        Exposure {
            pool: self.clone(),
            released: false,
        }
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

    /// Unlocks `table`, which is this pool's, and serves every waiter that its free blocks allow.
    pub(crate) fn serve_waiters<'a>(&'a self, mut table: MutexGuard<'a, Table>) {
        while let Some(waker) = table.grant() {
            drop(table);
            waker.wake();
            table = self.table();
        }
    }
}

impl fmt::Debug for RawPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("layout", self.layout())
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
        let bytes = self.layout.region_bytes() * self.layout.regions();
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
            match backing {
                Some(backing) if abandoned => backing.retire(bytes),
                backing => drop(backing),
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
