//! Bounce buffers, through which a write sends memory that cannot be registered, or is in small pieces.
//!
//! UCX registers all memory with an RDMA device as writable, which fails for a static or a read-only
//! file map. And over TCP, each descriptor is a message with an acknowledgement of its own.

use std::ptr;

use memory::engine::{Copier, RawPool, raw_pool};
use memory::{Layout, Pool, Result};

use crate::info::MemoryKind;
use crate::native::{Agent, Desc};

/// How many an agent keeps for later writes.
const SPARES: usize = 16;

/// Registered memory for one request at a time. It is dropped only by `put`, or after the agent.
pub(super) struct Bounce {
    pub(super) pool: RawPool,
    pub(super) span: Desc,
}

/// Those that are idle, the smallest first.
#[derive(Default)]
pub(super) struct Bounces(Vec<Bounce>);

impl Bounces {
    /// One of at least `len` bytes. Nothing has the number `device`, which a new one gets.
    pub(super) fn take(&mut self, native: &Agent, len: usize, device: u64) -> Result<Bounce> {
        if let Some(index) = self.0.iter().position(|spare| spare.span.len >= len) {
            return Ok(self.0.remove(index));
        }
        // A pool starts on a page. A vector would start 16 bytes into one, and some processors copy
        // pages to there at a fifth of their speed.
        let len = len.next_power_of_two();
        let pool = raw_pool(&Pool::new(Layout::paged(1, len))?).clone();
        let span = Desc {
            address: pool.regions()[0].start.as_ptr().expose_provenance(),
            len,
            device,
        };
        // SAFETY: the value keeps the bytes until they are deregistered, or the agent has gone.
        unsafe { native.register(MemoryKind::Dram, &[span], &[], None) }?;
        Ok(Bounce { pool, span })
    }

    /// # Safety
    ///
    /// Every request that named `bounce` has settled.
    pub(super) unsafe fn put(&mut self, native: &Agent, bounce: Bounce) {
        // Among those of one size the last to be used goes first, since it may be in the cache.
        let index = (self.0).partition_point(|spare| spare.span.len < bounce.span.len);
        self.0.insert(index, bounce);
        if self.0.len() > SPARES {
            let smallest = self.0.remove(0);
            // SAFETY: every spare is idle, and nothing else has its device number.
            unsafe { native.deregister(MemoryKind::Dram, &[smallest.span], None) }
        }
    }
}

impl Bounce {
    pub(super) const MAX_BYTES: usize = 1 << 20;

    /// Copies the first `len` bytes of `source`, given as addresses and lengths, to the start.
    ///
    /// # Safety
    ///
    /// No request that names this is in flight. `source` is host memory.
    pub(super) unsafe fn fill(
        &mut self,
        source: impl Iterator<Item = (*mut u8, usize)>,
        mut len: usize,
    ) {
        assert!(len <= self.span.len);
        let mut target = ptr::with_exposed_provenance_mut::<u8>(self.span.address);
        let copier = Copier::cached();
        for (start, bytes) in source {
            let bytes = bytes.min(len);
            // SAFETY: the caller's promise, and the copies add up to no more than the span.
            unsafe {
                copier.copy(target, start, bytes);
                target = target.add(bytes);
            }
            len -= bytes;
            if len == 0 {
                break;
            }
        }
    }
}
