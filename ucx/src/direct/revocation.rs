//! How an owner withdraws a mapping, and learns that it has gone, with no help from its holder.
//!
//! A worker's revocation table is shared memory with one generation word for each holder. The word is the
//! holder's name while it may copy, and 0 afterwards. The holder keeps a kernel lock on that word
//! for as long as it has the pool mapped. It locks before it first reads the word, and the owner
//! clears the word before it asks about the lock, so one of them always sees the other.
//!
//! A killed process loses that lock before NVIDIA's driver has stopped its work on the GPU, which
//! happens as the driver's files close. So a holder that may write GPU memory also names its process
//! in a second word, and the owner waits for the end of all its threads, and so of its files.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{fs, io};

use memory::engine::{ShareHandle, SharedMemory};
use memory::{Error, ErrorKind, Result};

/// The second word of a holder that has never named its process, and of one that has let go.
const UNNAMED: u64 = 0;
const LET_GO: u64 = u64::MAX;
/// A process's name is its id in this many bits, and above them the time at which it started.
const PID_BITS: u32 = 22;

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
    is_named: bool,
}

/// The low half of a holder's name is its index.
fn offset(holder: u64) -> usize {
    holder as u32 as usize * size_of::<[u64; 2]>()
}

fn word(table: &SharedMemory, holder: u64) -> &AtomicU64 {
    word_at(table, offset(holder))
}

fn process_word(table: &SharedMemory, holder: u64) -> &AtomicU64 {
    word_at(table, offset(holder) + size_of::<u64>())
}

fn word_at(table: &SharedMemory, offset: usize) -> &AtomicU64 {
    assert!(offset + size_of::<u64>() <= table.size());
    // SAFETY: the word is aligned and inside the mapping, and every process uses it atomically.
    // A relaxed load of this size is allowed on read-only memory.
    unsafe { table.start().add(offset).cast().as_ref() }
}

/// The name of the process `/proc/{entry}`, unless all its threads have ended.
fn process_name(entry: &str) -> io::Result<Option<u64>> {
    let stat = match fs::read_to_string(format!("/proc/{entry}/stat")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        stat => stat?,
    };
    let parse = || {
        let pid = stat.split_once(' ')?.0.parse::<u64>().ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let (state, threads) = (*fields.first()?, *fields.get(17)?);
        let started = fields.get(19)?.parse::<u64>().ok()?;
        Some(((state, threads) != ("Z", "1")).then_some(started << PID_BITS | pid))
    };
    parse().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

impl RevocationTable {
    /// The most keys that a worker's peers can hold at once.
    pub const HOLDERS: usize = 1 << 16;

    pub fn new() -> Result<Self> {
        SharedMemory::create(Self::HOLDERS * size_of::<[u64; 2]>()).map(Self)
    }

    pub fn handle(&self) -> ShareHandle {
        self.0.handle()
    }

    pub fn admit(self: &Arc<Self>, holder: u64) -> Mapper {
        process_word(&self.0, holder).store(UNNAMED, Ordering::SeqCst);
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

    /// Whether a process, or the GPU work of a dying one, still has a mapping as this holder.
    pub fn is_mapped(&self) -> bool {
        self.table.0.is_held(offset(self.holder))
            || match self.process() {
                UNNAMED | LET_GO => false,
                name => {
                    let found = process_name(&(name % (1 << PID_BITS)).to_string());
                    found.map_or(true, |found| found == Some(name))
                }
            }
    }

    /// Whether [`is_mapped`](Self::is_mapped) covers the holder's writes to GPU memory.
    pub fn watches_its_process(&self) -> bool {
        self.process() != UNNAMED
    }

    fn process(&self) -> u64 {
        process_word(&self.table.0, self.holder).load(Ordering::SeqCst)
    }
}

impl AccessToken {
    pub fn open(table: &ShareHandle, holder: u64, writes_gpu: bool) -> Result<Self> {
        let table = SharedMemory::open_holding(table, writes_gpu, offset(holder))?;
        if offset(holder) + size_of::<[u64; 2]>() > table.size() {
            let text = "the owner's revocation table is too small";
            return Err(Error::new(ErrorKind::Malformed, text));
        }
        let mut token = Self {
            table,
            holder,
            is_named: false,
        };
        // Once it is invalid, its words may be another holder's.
        if writes_gpu && token.is_valid() {
            let name = process_name("self").and_then(|it| it.ok_or(io::ErrorKind::NotFound.into()));
            let name = name.map_err(|error| Error::io("cannot read /proc/self/stat", error))?;
            process_word(&token.table, holder).store(name, Ordering::SeqCst);
            token.is_named = true;
        }
        Ok(token)
    }

    /// Ordered after every access before it, and before every access after it.
    pub fn is_valid(&self) -> bool {
        fence(Ordering::SeqCst);
        let word = word(&self.table, self.holder).load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        word == self.holder
    }
}

impl Drop for AccessToken {
    fn drop(&mut self) {
        if self.is_named {
            process_word(&self.table, self.holder).store(LET_GO, Ordering::SeqCst);
        }
    }
}
