use std::{mem, thread};

use memory::engine::into_raw;
use memory::{ErrorKind, Private, Wait, Window};

use super::watched;
use crate::common::{Task, kind, waker, without_hanging};

fn half(index: usize) -> Window {
    Window::all().runs(4 * index..4 * index + 4, 0, 1)
}

#[test]
fn join_returns_the_lease_after_every_piece_has_written() {
    let (pool, _) = watched::<Private>();
    let split = pool.lease(&[2, 0]).unwrap().split();
    let pieces = [0, 1].map(|index| into_raw(split.piece(half(index)).unwrap()));
    drop(pool);
    let mut join = Task::pending(split.join());
    for (piece, byte) in pieces.into_iter().zip(*b"ab") {
        assert!(join.poll().is_none());
        let transfer = move || {
            for segment in piece.segments(0..piece.len()) {
                // SAFETY: the piece holds the segment.
                unsafe { piece.address(segment).write_bytes(byte, segment.len) };
            }
        };
        thread::spawn(transfer).join().unwrap();
    }
    assert_eq!(join.finish().to_vec(), b"aaaabbbbaaaabbbb");
}

#[test]
fn a_dropped_join_frees_the_blocks_only_with_the_last_piece() {
    let (pool, _) = watched::<Private>();
    let split = pool.lease(&[2]).unwrap().split();
    let [first, second] = [0, 1].map(|index| split.piece(half(index)).unwrap());
    drop((Task::pending(split.join()), first));
    assert_eq!(kind(pool.share(&[2])), Some(ErrorKind::Busy));
    drop(second);
    pool.lease(&[2]).unwrap();
}

#[test]
fn a_refused_piece_does_not_hold_up_the_join() {
    let (pool, _) = watched::<Private>();
    let split = pool.lease(&[2]).unwrap().split();
    assert_eq!(kind(split.piece(half(2))), Some(ErrorKind::OutOfRange));
    assert_eq!(Task::new(split.join()).poll().unwrap().len(), 8);
}

#[test]
fn a_forgotten_piece_never_gives_the_lease_back() {
    let (pool, drops) = watched::<Private>();
    let split = pool.lease(&[2]).unwrap().split();
    mem::forget(split.piece(half(0)).unwrap());
    drop((Task::pending(split.join()), pool));
    assert_eq!(drops.count(), 0);
}

#[test]
fn a_joiner_that_runs_inside_its_wake_up_can_free_the_blocks() {
    without_hanging(|| {
        let (pool, _) = watched::<Private>();
        let split = pool.lease(&[2]).unwrap().split();
        let piece = split.piece(half(0)).unwrap();
        let join = std::sync::Arc::new(std::sync::Mutex::new(Task::new(split.join())));
        let (task, probe) = (join.clone(), pool.clone());
        let inline = waker(move || {
            drop(task.lock().unwrap().poll().unwrap());
            assert_eq!(probe.free_blocks(), 4);
        });
        assert!(join.lock().unwrap().poll_with(inline).is_none());
        drop(piece);
        assert_eq!(pool.free_blocks(), 4);
    });
}

#[test]
fn a_replaced_waker_may_drop_the_last_piece() {
    without_hanging(|| {
        let (pool, _) = watched::<Private>();
        let split = pool.lease(&[2]).unwrap().split();
        let held = split.piece(half(0)).unwrap();
        let mut join = Task::new(split.join());
        assert!(
            join.poll_with(waker(move || _ = std::hint::black_box(&held)))
                .is_none()
        );
        assert!(join.poll().is_none());
        assert_eq!(join.finish().split().join().wait().len(), 8);
    });
}
