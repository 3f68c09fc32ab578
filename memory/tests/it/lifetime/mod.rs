//! When memory is freed. These tests also run under AddressSanitizer.

mod failures;
mod pools;
mod shared;
mod splits;

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory::{Layout, Memory, Pool, Visibility};

/// Heap memory that counts how often it is dropped.
#[derive(Debug)]
struct Watched(Vec<u8>, Drops);

#[derive(Clone, Debug, Default)]
struct Drops(Arc<AtomicUsize>);

impl Drops {
    fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

// SAFETY: the vector owns its elements.
unsafe impl Memory for Watched {
    fn bytes(&mut self) -> NonNull<[u8]> {
        self.0.bytes()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1.0.fetch_add(1, SeqCst);
    }
}

/// A pool of four blocks of eight bytes, all 1, on the heap where the sanitizer watches them.
fn watched<V: Visibility>() -> (Pool<V>, Drops) {
    let drops = Drops::default();
    let memory = vec![Watched(vec![1; 32], drops.clone())];
    (
        Pool::from_memory(Layout::paged(4, 8), memory).unwrap(),
        drops,
    )
}
