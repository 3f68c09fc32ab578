//! Counters that the processes of a case share. They stay readable when one is frozen or dead.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memory::engine::wire::{Codec, Reader, Writer};
use memory::engine::{ShareHandle, SharedMemory, random_id};

/// The blocks in each pool.
pub const BLOCKS: usize = 64;

pub struct Board(SharedMemory);

#[repr(C)]
pub struct Counters {
    /// Tells this link's messages from those of earlier ones.
    pub token: Counter,
    /// Operations that are posted and whose result the initiator has not seen.
    pub flying: Counter,
    pub succeeded: Counter,
    pub failed: Counter,
    /// The longest that a result came after its deadline, in microseconds.
    pub lateness: Counter,
    /// The fault has been injected.
    pub struck: Counter,
    /// Messages that were made, and the messages or bytes of a stream that were sent and arrived.
    pub numbered: Counter,
    pub sent: Counter,
    pub received: Counter,
    /// Atomic additions that were posted, and that succeeded.
    pub adding: Counter,
    pub added: Counter,
    /// The owner has taken its pool back and is painting it.
    pub reclaimed: Counter,
    /// For each of the owner's blocks, the last version that was posted to it.
    pub posted: [Counter; BLOCKS],
    /// For each of them, the last version that it held whole when the owner took it back.
    pub landed: [Counter; BLOCKS],
}

#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Board {
    pub fn new() -> Self {
        let board = Self(SharedMemory::create(size_of::<Counters>()).unwrap());
        board.token.set(random_id());
        board
    }

    pub fn open(handle: &[u8]) -> Self {
        let memory = map(handle, true);
        assert_eq!(memory.size(), size_of::<Counters>());
        Self(memory)
    }

    pub fn handle(&self) -> Vec<u8> {
        handle(&self.0)
    }
}

impl Deref for Board {
    type Target = Counters;

    fn deref(&self) -> &Counters {
        // SAFETY: the mapping is page-aligned, large enough and used only through these atomics.
        unsafe { self.0.start().cast().as_ref() }
    }
}

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Returns the new value.
    pub fn add(&self, step: i64) -> u64 {
        self.0
            .fetch_add(step as u64, SeqCst)
            .wrapping_add_signed(step)
    }

    pub fn raise(&self, value: u64) {
        self.0.fetch_max(value, SeqCst);
    }
}

pub fn handle(memory: &SharedMemory) -> Vec<u8> {
    let mut bytes = Vec::new();
    memory.handle().encode(&mut Writer::new(&mut bytes));
    bytes
}

pub fn map(handle: &[u8], writable: bool) -> SharedMemory {
    let handle = ShareHandle::decode(&mut Reader::new("handle", handle)).unwrap();
    SharedMemory::open(&handle, writable).unwrap()
}
