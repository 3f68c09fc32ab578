use std::sync::{Arc, Mutex};

use memory::engine::{RawBuffer, Returned, Settler, failure, into_raw, settlement};
use memory::{Error, ErrorKind, Failure, Lease, Pool};

use super::watched;
use crate::common::{Task, waker, without_hanging};

fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "too late")
}

/// A failed transfer of the whole pool, and what its driver keeps.
fn unsettled(pool: &Pool) -> (Failure<Lease>, Settler, RawBuffer) {
    let (settler, pending) = settlement();
    // SAFETY: the tests settle it with the lease below, or not at all.
    let failure = unsafe { failure(timed_out(), Returned::Later(pending)) };
    (failure, settler, into_raw(pool.lease_all().unwrap()))
}

#[test]
fn the_error_comes_at_once_and_the_buffer_once_settled() {
    let (pool, drops) = watched();
    let (failure, settler, raw) = unsettled(&pool);
    drop(pool);
    assert_eq!(failure.kind(), ErrorKind::TimedOut);
    let mut buffer = Task::pending(failure.try_buffer().unwrap_err().buffer());
    assert!(buffer.poll().is_none());
    // SAFETY: the late end of the transfer, whose driver holds the lease.
    unsafe { raw.contiguous().unwrap().write_bytes(6, 32) };
    settler.settle(raw);
    assert_eq!(buffer.finish().unwrap().to_vec(), [6; 32]);
    assert_eq!(drops.count(), 1);
}

#[test]
fn a_buffer_that_has_settled_needs_no_wait() {
    let (pool, _) = watched();
    let (later, settler, raw) = unsettled(&pool);
    settler.settle(raw);
    let raw = into_raw(later.try_buffer().unwrap());
    // SAFETY: it came from a lease of this type.
    let now = unsafe { failure::<Lease>(timed_out(), Returned::Now(raw)) };
    assert_eq!(Task::new(now.buffer()).poll().unwrap().unwrap().len(), 32);
}

#[test]
fn a_dropped_failure_frees_its_buffer_when_both_have_happened() {
    let (pool, _) = watched();
    let (failure, settler, raw) = unsettled(&pool);
    assert_eq!(Error::from(failure).to_string(), "too late");
    assert_eq!(pool.free_blocks(), 0);
    settler.settle(raw);
    assert_eq!(pool.free_blocks(), 4);

    let (failure, settler, raw) = unsettled(&pool);
    settler.settle(raw);
    assert_eq!(pool.free_blocks(), 0);
    drop(failure);
    assert_eq!(pool.free_blocks(), 4);
}

#[test]
fn a_buffer_that_never_settles_ends_the_wait_with_none() {
    let (pool, _) = watched();
    let (failure, settler, _raw) = unsettled(&pool);
    let buffer = Task::pending(failure.buffer());
    drop(settler);
    assert!(buffer.finish().is_none());
}

#[test]
fn a_waiter_may_take_the_buffer_inside_its_wake_up() {
    without_hanging(|| {
        let (pool, _) = watched();
        let (failure, settler, raw) = unsettled(&pool);
        let buffer = Arc::new(Mutex::new(Task::new(failure.buffer())));
        let task = buffer.clone();
        let inline = waker(move || drop(task.lock().unwrap().poll().unwrap().unwrap()));
        assert!(buffer.lock().unwrap().poll_with(inline).is_none());
        settler.settle(raw);
        assert_eq!(pool.free_blocks(), 4);
    });
}
