use std::alloc::{self, GlobalAlloc, System};
use std::cell::Cell;
use std::hint::black_box;

use memory::engine::{Selection, from_raw, into_raw};
use memory::{Layout, Lease, Pool, Wait, Window};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local!(static COUNT: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        COUNT.set(COUNT.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: alloc::Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How often this thread allocates in `body`.
fn allocations<T>(body: impl FnOnce() -> T) -> usize {
    let before = COUNT.get();
    drop(black_box(body()));
    COUNT.get() - before
}

#[test]
fn a_lease_allocates_as_often_for_many_blocks_as_for_few() {
    let counts = [4, 40_000].map(|blocks| {
        let pool = Pool::new(Layout::paged(2 * blocks, 1)).unwrap();
        let ids: Vec<u32> = (0..blocks as u32).map(|id| 2 * id).collect();
        let _between = pool.lease(&ids.iter().map(|id| id + 1).collect::<Vec<_>>());
        async {}.wait();
        [
            allocations(|| pool.lease(&ids).unwrap()),
            allocations(|| pool.share(&ids).unwrap().clone()),
            allocations(|| pool.reserve(blocks).wait().unwrap()),
            allocations(|| {
                pool.lease(&ids)
                    .unwrap()
                    .split()
                    .piece(Window::all())
                    .unwrap()
            }),
        ]
    });
    assert_eq!(counts[0], counts[1]);
    assert_eq!(counts[0][0], 3);
}

#[test]
fn a_trip_through_a_driver_allocates_nothing() {
    let layout = Layout::paged(64, 16).with_parts(2);
    let mut lease = Pool::new(layout).unwrap().lease(&[9, 3, 60]).unwrap();
    let boxed: Box<[u8]> = [0; 8].into();
    async {}.wait();
    let count = allocations(|| {
        lease.set_window(Window::all().runs(0..2, 4, 4)).unwrap();
        let (raw, remote) = (
            into_raw(lease),
            Selection::blocks(&layout, &[4, 5]).unwrap(),
        );
        assert_eq!(
            raw.segments(0..48)
                .pair(remote.clone().segments(0..48))
                .count(),
            24
        );
        // SAFETY: each comes back as the type that it had.
        let buffers: (Lease, Box<[u8]>) = unsafe { (from_raw(raw), from_raw(into_raw(boxed))) };
        async { buffers }.wait()
    });
    assert_eq!(count, 0);
}
