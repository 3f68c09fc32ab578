//! The buffers that operations take, and the check that none comes back early.

use std::ops::Range;

use sim::ledger::{assert_idle, user_of};

use super::world::one_of;
use crate::{BufferMut, Layout, Lease, Pool};

/// The size of every pool of a seed.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub blocks: usize,
    pub block_bytes: usize,
    /// The most blocks in one transfer.
    pub most: usize,
}

/// The pool from which a process takes its leases.
pub struct LocalPool {
    pool: Pool,
    /// How many blocks were free at the last check.
    free: usize,
    /// The blocks of futures that were forgotten, which never come back.
    pub forgotten: usize,
}

/// A vector or a lease.
pub trait Checked: BufferMut {
    fn spans(&self) -> Vec<&[u8]>;

    fn set(&mut self, bytes: &[u8]);

    /// The blocks that it has of a pool.
    fn blocks(&self) -> usize;

    /// The contents of a buffer that an operation has given back.
    fn returned(&self) -> Vec<u8> {
        let spans = self.spans();
        for span in &spans {
            assert_idle(span.as_ptr().addr(), span.len(), "a buffer came back");
        }
        spans.concat()
    }
}

/// Bytes that no other `seed` gives.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut period = [0; 251];
    random.fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// A few of `candidates`, or as many as `count`, in a random order or next to each other.
pub fn some_of(mut candidates: Vec<u32>, count: usize) -> Vec<u32> {
    if !sim::one_in(3) {
        fastrand::shuffle(&mut candidates);
    }
    candidates.truncate(count);
    candidates
}

impl Shape {
    pub fn any() -> Self {
        // The rare ones fill a transfer's window of requests, and need several fragments.
        let (blocks, block_bytes, most) = match fastrand::u8(..32) {
            0..3 => (768, 16, 300),
            3 => (12, 24 << 10, 4),
            _ => (48, one_of([64, 512, 3000]), 4),
        };
        Self {
            blocks,
            block_bytes,
            most,
        }
    }

    pub fn layout(self) -> Layout {
        Layout::paged(self.blocks, self.block_bytes)
    }

    pub fn bytes(self) -> usize {
        self.blocks * self.block_bytes
    }

    /// How many blocks a transfer has.
    pub fn count(self) -> usize {
        match self.most > 4 && sim::one_in(32) {
            true => self.most,
            false => fastrand::usize(1..=4),
        }
    }

    /// The addresses of a block of the pool at `start`.
    pub fn block(self, start: usize, id: u32) -> Range<usize> {
        let start = start + id as usize * self.block_bytes;
        start..start + self.block_bytes
    }
}

impl LocalPool {
    pub fn new(shape: Shape) -> Self {
        Self {
            pool: Pool::from_memory(shape.layout(), vec![vec![0; shape.bytes()]]).unwrap(),
            free: shape.blocks,
            forgotten: 0,
        }
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// `count` blocks, if they are free.
    pub fn lease(&mut self, count: usize) -> Option<Lease> {
        let all = 0..self.pool.layout().blocks() as u32;
        self.check();
        let lease = (0..4).find_map(|_| self.pool.lease(&some_of(all.clone().collect(), count)).ok());
        self.free = self.pool.free_blocks();
        lease
    }

    /// The bytes that operations hold, apart from forgotten ones.
    pub fn lent_bytes(&self) -> usize {
        let layout = self.pool.layout();
        (layout.blocks() - self.pool.free_blocks() - self.forgotten) * layout.block_bytes()
    }

    /// Fails the seed if a block that an access can still reach is free.
    pub fn check(&mut self) {
        let free = self.pool.free_blocks();
        if std::mem::replace(&mut self.free, free) == free {
            return;
        }
        let (layout, region) = (self.pool.layout(), self.pool.as_raw().next().unwrap());
        let (start, len) = (region.addr().get(), layout.block_bytes());
        if user_of(start, region.len()).is_none() {
            return;
        }
        for id in 0..layout.blocks() {
            if let Some(user) = user_of(start + id * len, len) {
                let is_free = self.pool.share(&[id as u32]).is_ok();
                assert!(!is_free, "a block is back in its pool while {user} can still land");
            }
        }
    }
}

impl Checked for Vec<u8> {
    fn spans(&self) -> Vec<&[u8]> {
        vec![self]
    }

    fn set(&mut self, bytes: &[u8]) {
        self.copy_from_slice(bytes);
    }

    fn blocks(&self) -> usize {
        0
    }
}

impl Checked for Lease {
    fn spans(&self) -> Vec<&[u8]> {
        self.chunks().collect()
    }

    fn set(&mut self, bytes: &[u8]) {
        self.write(0, bytes).unwrap();
    }

    fn blocks(&self) -> usize {
        self.ids().len()
    }
}
