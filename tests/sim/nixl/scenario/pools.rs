//! Pools that are watched: for what their blocks hold, and for when blocks and pools come back.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nixl_sys::reserved;

use crate::{Agent, Exposed, Layout, Lease, Location, Pool, Registration};

pub(super) const BLOCKS: usize = 48;

/// The blocks of all a seed's pools.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    parts: usize,
    part_bytes: usize,
    part_stride: usize,
}

/// A pool's memory. It is never really freed, so that a late access can be told from another's.
#[derive(Clone)]
pub(super) struct Memory {
    start: usize,
    shape: Shape,
    is_freed: Arc<AtomicBool>,
}

/// Dropped when the pool is freed.
struct Owner(Memory);

/// The pool from which a process leases the buffers of its transfers.
pub(super) struct LocalPool {
    pub(super) memory: Memory,
    pub(super) pool: Option<Pool<Exposed>>,
    registration: Option<Registration<Exposed>>,
    pub(super) lent: Vec<u32>,
}

impl Shape {
    pub(super) fn choose() -> Self {
        let (parts, part_bytes, part_stride) = match fastrand::u32(..32) {
            // Two blocks are too large for a caller to post, and five for one slot of a staged read.
            0 => (1, 56 << 10, 56 << 10),
            // Two blocks take more than one request.
            1 => (130, 4, 8),
            2..12 => (2, 16, 32),
            _ => (1, 32, 32),
        };
        Self {
            parts,
            part_bytes,
            part_stride,
        }
    }

    pub(super) fn block_bytes(self) -> usize {
        self.parts * self.part_bytes
    }

    fn block_stride(self) -> usize {
        self.parts * self.part_stride
    }
}

impl Memory {
    /// A pool of zeros.
    pub(super) fn new(shape: Shape) -> (Self, Pool<Exposed>) {
        let len = BLOCKS * shape.block_stride();
        // SAFETY: the call has no preconditions.
        let start = NonNull::new(unsafe { libc::calloc(len, 1) }.cast::<u8>()).unwrap();
        let memory = Self {
            start: start.as_ptr().expose_provenance(),
            shape,
            is_freed: Arc::default(),
        };
        let layout = Layout::paged(BLOCKS, shape.part_bytes)
            .with_parts(shape.parts)
            .with_strides(shape.block_stride(), shape.part_stride);
        let (regions, owner) = (
            [NonNull::slice_from_raw_parts(start, len)],
            Owner(memory.clone()),
        );
        // SAFETY: the memory stays for good, and one thread does all that is done to it.
        let pool = unsafe { Pool::from_raw_parts(layout, Location::Host, &regions, owner) };
        (memory, pool.unwrap())
    }

    pub(super) fn block(&self, id: u32) -> Range<usize> {
        let start = self.start + id as usize * self.shape.block_stride();
        start..start + self.shape.block_stride()
    }

    pub(super) fn holds(&self, id: u32, byte: u8) -> bool {
        self.block(id).step_by(self.shape.part_stride).all(|part| {
            let start = ptr::with_exposed_provenance(part);
            // SAFETY: the memory stays for good, and nothing runs meanwhile.
            is_all(
                unsafe { slice::from_raw_parts(start, self.shape.part_bytes) },
                byte,
            )
        })
    }

    /// From now on no access may land.
    pub(super) fn reserve(&self, event: &'static str) {
        (0..BLOCKS as u32).for_each(|id| reserved::insert(self.block(id), event));
    }

    pub(super) fn is_freed(&self) -> bool {
        self.is_freed.load(Relaxed)
    }
}

pub(super) fn is_all(bytes: &[u8], byte: u8) -> bool {
    bytes[0] == byte && bytes[1..] == bytes[..bytes.len() - 1]
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.reserve("a pool was freed");
        self.0.is_freed.store(true, Relaxed);
    }
}

impl LocalPool {
    pub(super) fn new(shape: Shape) -> Self {
        let (memory, pool) = Memory::new(shape);
        Self {
            memory,
            pool: Some(pool),
            registration: None,
            lent: Vec::new(),
        }
    }

    /// Leases some blocks, unless one that it picks is out, and registers the pool if need be.
    pub(super) fn lease(&mut self, agent: &Agent, blocks: usize) -> Option<Lease<Exposed>> {
        self.check_returns();
        let pool = self.pool.as_ref()?;
        if self.registration.is_none() {
            self.registration = agent.register(pool).ok();
        }
        let ids = fastrand::choose_multiple(0..BLOCKS as u32, blocks);
        let lease = pool.lease(&ids).ok()?;
        (ids.iter()).for_each(|&id| reserved::remove(self.memory.block(id).start));
        self.lent.extend(ids);
        Some(lease)
    }

    /// False if it was not registered.
    pub(super) fn deregister(&mut self) -> bool {
        self.registration.take().is_some()
    }

    /// Finds the blocks that are free again.
    pub(super) fn check_returns(&mut self) {
        let has_more = |pool: &&Pool<Exposed>| pool.free_blocks() + self.lent.len() > BLOCKS;
        if let Some(pool) = self.pool.as_ref().filter(has_more) {
            for id in self.lent.extract_if(.., |id| pool.lease(&[*id]).is_ok()) {
                reserved::insert(self.memory.block(id), "a buffer came back");
            }
        }
    }
}
