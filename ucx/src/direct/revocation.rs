//! How an owner withdraws a mapping, and learns that it has gone, with no help from its holder.
//!
//! A worker's revocation table is shared memory with one generation word for each holder. The word is the
//! holder's name while it may copy, and 0 afterwards. The holder keeps a kernel lock on that word
//! for as long as it has the pool mapped. It locks before it first reads the word, and the owner
//! clears the word before it asks about the lock, so one of them always sees the other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use memory::engine::{ShareHandle, SharedMemory};
use memory::{Error, ErrorKind, Result};

/// The owner's side.
pub(crate) struct RevocationTable(SharedMemory);

/// The owner's view of one holder's word.
pub(crate) struct Mapper {
    table: Arc<RevocationTable>,
    holder: u64,
}

/// A holder's side.
pub(super) struct AccessToken {
    table: SharedMemory,
    holder: u64,
}

/// The low half of a holder's name is its index.
fn offset(holder: u64) -> usize {
    holder as u32 as usize * size_of::<u64>()
}

fn word(table: &SharedMemory, holder: u64) -> &AtomicU64 {
    assert!(offset(holder) + size_of::<u64>() <= table.size());
    // SAFETY: the word is aligned and inside the mapping, and every process uses it atomically.
    // A relaxed load of this size is allowed on read-only memory.
    unsafe { table.start().add(offset(holder)).cast().as_ref() }
}

impl RevocationTable {
    /// The most keys that a worker's peers can hold at once.
    pub const HOLDERS: usize = 1 << 16;

    pub fn new() -> Result<Self> {
        SharedMemory::create(Self::HOLDERS * size_of::<u64>()).map(Self)
    }

    pub fn handle(&self) -> ShareHandle {
        self.0.handle()
    }

    pub fn admit(self: &Arc<Self>, holder: u64) -> Mapper {
        word(&self.0, holder).store(holder, Ordering::SeqCst);
        let table = self.clone();
        Mapper { table, holder }
    }
}

impl Mapper {
    pub fn revoke(&self) {
        word(&self.table.0, self.holder).store(0, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// Whether a live process still has a mapping as this holder.
    pub fn is_mapped(&self) -> bool {
        self.table.0.is_held(offset(self.holder))
    }
}

impl AccessToken {
    pub fn open(table: &ShareHandle, holder: u64) -> Result<Self> {
        let table = SharedMemory::open_holding(table, offset(holder))?;
        if offset(holder) + size_of::<u64>() > table.size() {
            let text = "the owner's revocation table is too small";
            return Err(Error::new(ErrorKind::Malformed, text));
        }
        Ok(Self { table, holder })
    }

    /// Ordered after every access before it, and before every access after it.
    pub fn is_valid(&self) -> bool {
        fence(Ordering::SeqCst);
        let word = word(&self.table, self.holder).load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        word == self.holder
    }
}
