//! The memory that a fake library may still read or write.
//!
//! The allocator checks every block that is freed against it. That covers the engine's own headers
//! and scratch memory, and the buffers of futures that were dropped.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::Mutex;

static ACCESSES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

#[global_allocator]
static ALLOCATOR: Checked = Checked;

struct Checked;

struct Entry {
    range: Range<usize>,
    what: &'static str,
}

/// An access that can still land. Dropping it says that it no longer can.
#[derive(Debug)]
pub struct Access {
    range: Range<usize>,
    what: &'static str,
}

impl Access {
    /// Records that `len` bytes at `address` are in use by `what`.
    pub fn new(address: usize, len: usize, what: &'static str) -> Self {
        let range = address..address + len;
        ACCESSES.lock().unwrap().push(Entry {
            range: range.clone(),
            what,
        });
        Self { range, what }
    }

    /// The addresses that it covers.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        let mut accesses = ACCESSES.lock().unwrap();
        let is_this = |entry: &Entry| entry.range == self.range && entry.what == self.what;
        let index = accesses.iter().position(is_this).expect("it was recorded");
        accesses.swap_remove(index);
    }
}

/// What can still touch any of `len` bytes at `address`.
pub fn user_of(address: usize, len: usize) -> Option<&'static str> {
    // The ledger's own vector is freed with the lock held.
    let accesses = ACCESSES.try_lock().ok()?;
    let overlaps =
        |entry: &&Entry| entry.range.start.max(address) < entry.range.end.min(address + len);
    accesses.iter().find(overlaps).map(|entry| entry.what)
}

/// Fails the seed if an access can still land on memory of which `event` says otherwise.
#[track_caller]
pub fn assert_idle(address: usize, len: usize, event: &str) {
    if let Some(what) = user_of(address, len) {
        panic!("{event} while {what} can still land");
    }
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Checked {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // The runner's panic hook ends the process, so this does not unwind.
        if !std::thread::panicking() {
            assert_idle(start.addr(), layout.size(), "memory was freed");
        }
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}
