//! Computing in place, and leases that follow a conversation.

use memory::engine::raw_pool;
use memory::*;

use crate::common::{Task, kind};

fn pool() -> Pool<Exposed> {
    Pool::exposed(Layout::paged(6, 8).with_parts(2).with_regions(2)).unwrap()
}

fn ids(lease: &impl Leased) -> Vec<u32> {
    lease.ids().collect()
}

#[test]
fn slices_are_the_parts_in_the_window() {
    let pool = pool();
    let mut lease = pool.lease(&[4, 1]).unwrap();
    for (at, slice) in lease.slices_mut::<u32>().unwrap().into_iter().enumerate() {
        slice.fill(at as u32);
    }
    let expected: Vec<_> = (0..16_u32).flat_map(|at| (at / 2).to_ne_bytes()).collect();
    assert_eq!(lease.to_vec(), expected);
    assert_eq!(lease.slice::<u32>(1, 2).unwrap(), [6, 6]);

    let split = lease.split();
    let piece = split.piece(Window::all().parts(1..3)).unwrap();
    assert_eq!(
        piece.slices::<u32>().unwrap(),
        [[1; 2], [2; 2], [5; 2], [6; 2]]
    );
    for (index, part) in [(0, 0), (0, 3), (2, 1), (usize::MAX, 1), (0, usize::MAX)] {
        assert_eq!(
            kind(piece.slice::<u8>(index, part)),
            Some(ErrorKind::OutOfRange)
        );
    }
    for narrow in [Window::all().runs(0..4, 4, 1), Window::all().bytes(0..12)] {
        let mut piece = split.piece(narrow.parts(0..1)).unwrap();
        assert_eq!(
            kind(piece.slice_mut::<u8>(1, 0)),
            Some(ErrorKind::OutOfRange)
        );
    }
}

#[test]
fn a_slice_must_be_aligned_whole_elements() {
    let pool = Pool::new(Layout::paged(2, 4).with_strides(6, 0)).unwrap();
    let lease = pool.lease_all().unwrap();
    assert_eq!(lease.slice::<f32>(0, 0).unwrap(), [0.0]);
    assert_eq!(kind(lease.slice::<f32>(1, 0)), Some(ErrorKind::Mismatch));
    assert_eq!(
        kind(lease.slice::<[u8; 3]>(0, 0)),
        Some(ErrorKind::Mismatch)
    );
    assert_eq!(kind(lease.slice::<()>(0, 0)), Some(ErrorKind::Mismatch));

    let tensors: Pool = Pool::from_tensors(vec![vec![1.0_f32], vec![], vec![2.0; 2]]).unwrap();
    let lease = tensors.share_all().unwrap();
    assert_eq!(lease.slices::<f32>().unwrap(), [&[1.0][..], &[], &[2.0; 2]]);
}

#[test]
fn slices_and_a_peer_s_writes_keep_each_other_out() {
    let pool = pool();
    let export = |access| raw_pool(&pool).export(access);
    let (lease, _reader) = (pool.lease(&[0]).unwrap(), export(Access::Read).unwrap());
    let writer = export(Access::Write).unwrap();
    assert_eq!(kind(lease.slice::<u8>(0, 0)), Some(ErrorKind::Busy));
    writer.release();
    let slice = lease.slice::<u8>(0, 0).unwrap();
    assert_eq!(kind(export(Access::ReadWrite)), Some(ErrorKind::Busy));
    assert_eq!(slice, [0; 8]);
    drop(lease);

    // This peer never acknowledges the revocation.
    drop(export(Access::Write).unwrap());
    let lease = pool.lease(&[0]).unwrap();
    assert_eq!(kind(lease.slice::<u8>(0, 0)), Some(ErrorKind::Busy));
}

#[test]
fn a_lease_is_cut_joined_and_grown() {
    let pool = pool();
    let mut lease = pool.lease(&[5, 0, 3]).unwrap();
    lease.set_window(Window::all().parts(1..2)).unwrap();
    assert_eq!(kind(lease.split_off(4)), Some(ErrorKind::OutOfRange));
    let mut tail = lease.split_off(1).unwrap();
    drop(tail.split_off(1).unwrap());
    assert_eq!((tail.len(), pool.free_blocks()), (8, 4));
    assert_eq!(kind(pool.share(&[0])), Some(ErrorKind::Busy));

    let whole = pool.lease(&[1]).unwrap();
    for other in [whole, self::pool().lease(&[1]).unwrap()] {
        let failure = tail.append(other).unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Mismatch);
        assert_eq!(ids(&failure.try_buffer().unwrap()), [1]);
    }
    tail.append(lease).unwrap();
    tail.grow(2).wait().unwrap();
    assert_eq!((ids(&tail), tail.len()), (vec![0, 5, 1, 2], 32));
    tail.set_window(Window::all().bytes(0..1)).unwrap();
    assert_eq!(kind(tail.split_off(1)), Some(ErrorKind::InvalidInput));
    drop(tail);
    assert_eq!(pool.free_blocks(), 6);
}

#[test]
fn a_shared_lease_is_exclusive_again_once_its_readers_have_gone() {
    let pool = pool();
    let shared = pool.lease(&[0, 1]).unwrap().into_shared();
    let (clone, by_id) = (shared.clone(), pool.share(&[1]).unwrap());
    let busy = shared.try_into_exclusive().unwrap_err();
    assert_eq!(busy.kind(), ErrorKind::Busy);
    let mut exclusive = Task::pending(busy.try_buffer().unwrap().into_exclusive());

    let rival = by_id.into_exclusive().wait().unwrap_err();
    assert_eq!(rival.kind(), ErrorKind::Busy);
    drop(rival);
    assert!(exclusive.poll().is_none());
    drop(clone);
    let _lease = exclusive.finish().unwrap();
    assert_eq!(kind(pool.share(&[0])), Some(ErrorKind::Busy));

    let twice = pool.share(&[2, 2]).unwrap().try_into_exclusive();
    assert_eq!(twice.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_reused_block_does_not_pass_for_the_old_prefix() {
    let pool = pool();
    let mut lease = pool.lease(&[0, 1]).unwrap();
    lease.fill(7);
    let prefix = lease.into_shared().downgrade();
    assert_eq!(pool.free_blocks(), 6);
    assert_eq!(prefix.upgrade().unwrap().to_vec(), [7; 64]);
    assert_eq!(pool.share(&[0]).unwrap().to_vec(), [7; 32]);

    let other = pool.try_reserve(6).unwrap().into_shared();
    assert_eq!(kind(prefix.upgrade()), Some(ErrorKind::Stale));
    assert_eq!(kind(pool.share(&[1, 0])), Some(ErrorKind::Stale));
    assert_eq!(
        kind(pool.shared_piece(&[0], Window::all())),
        Some(ErrorKind::Stale)
    );

    let before = other.downgrade();
    drop(other.try_into_exclusive().unwrap());
    assert_eq!(kind(before.upgrade()), Some(ErrorKind::Stale));
    drop(pool.lease(&[1]));
    let before = pool.share(&[1]).unwrap().downgrade();
    drop(pool.piece(&[1], Window::all().parts(0..1)).unwrap());
    assert_eq!(kind(before.upgrade()), Some(ErrorKind::Stale));
}

#[test]
fn cached_blocks_are_reserved_last_and_the_coldest_first() {
    let pool = pool();
    let [hot, cold] = [[0, 1], [2, 3]].map(|ids| pool.share(&ids).unwrap().downgrade());
    (0..9).for_each(|_| drop(pool.try_reserve(2).unwrap()));
    drop((cold.upgrade().unwrap(), hot.upgrade().unwrap()));
    let _uncached = pool.try_reserve(2).unwrap();
    let taken = [(); 4].map(|()| pool.try_reserve(1).unwrap());
    assert_eq!(taken.each_ref().map(ids), [[3], [2], [1], [0]]);
}
