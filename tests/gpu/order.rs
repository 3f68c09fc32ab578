//! Stream order, and never waiting for the GPU on the caller's thread.

use std::pin::pin;

use memory::{Layout, Private, Wait, Window};
use support::{eventually, is_pending};

use crate::harness::{BusyStream, download, gpu, on_gpu};

#[test]
fn a_copy_waits_for_its_leases_event_and_holds_up_no_other() {
    on_gpu(&[], || {
        let pool = gpu().pool::<Private>(Layout::paged(2, 4096)).unwrap();
        let busy = BusyStream::new();
        let mut lease = pool.lease(&[0]).unwrap();
        let start = pool.as_raw().next().unwrap().as_ptr().cast();
        lease.wait_for(&busy.fill(start, 4096, 9)).unwrap();
        let lease = lease.into_shared();
        let (mut ready, mut copy) = (
            pin!(lease.ready()),
            gpu().copy(lease.clone(), vec![0; 4096]),
        );

        assert_eq!(download(pool.lease(&[1]).unwrap(), 4096), [0; 4096]);
        assert!(is_pending(&mut copy) && is_pending(&mut ready));
        busy.finish();
        assert_eq!(copy.wait().unwrap().1, [9; 4096]);
        ready.wait().unwrap();
    });
}

#[test]
fn a_dropped_lease_or_copy_keeps_its_blocks_until_the_event() {
    on_gpu(&[], || {
        let pool = gpu().pool::<Private>(Layout::paged(2, 64)).unwrap();
        let busy = BusyStream::new();
        let event = busy.fill(pool.as_raw().next().unwrap().as_ptr().cast(), 128, 9);
        let [dropped, copied] = [0, 1].map(|id| {
            let mut lease = pool.lease(&[id]).unwrap();
            lease.wait_for(&event).unwrap();
            lease
        });
        drop((dropped, gpu().copy(vec![5; 64], copied)));
        assert_eq!(pool.free_blocks(), 0);

        busy.finish();
        eventually("the blocks to return", || pool.free_blocks() == 2);
        assert_eq!(
            download(pool.lease_all().unwrap(), 128),
            [[9; 64], [5; 64]].concat()
        );
    });
}

#[test]
fn each_piece_waits_for_its_own_event_and_the_join_for_that_of_a_dropped_one() {
    on_gpu(&[], || {
        let layout = Layout::paged(1, 64).with_regions(2);
        let pool = gpu().pool::<Private>(layout).unwrap();
        let (busy, split) = (BusyStream::new(), pool.lease_all().unwrap().split());
        let [early, mut late] =
            [0..1, 1..2].map(|parts| split.piece(Window::all().parts(parts)).unwrap());
        let second = pool.as_raw().last().unwrap().as_ptr().cast();
        late.wait_for(&busy.fill(second, 64, 9)).unwrap();
        assert_eq!(download(early, 64), [0; 64]);

        drop(late);
        let mut joined = pin!(split.join());
        assert!(is_pending(&mut joined));
        busy.finish();
        assert_eq!(download(joined.wait(), 128), [[0; 64], [9; 64]].concat());
    });
}

#[test]
fn dropping_pools_does_not_wait_for_a_busy_gpu() {
    on_gpu(&[], || {
        let layout = Layout::paged(16, 4096);
        let device = gpu().pool::<Private>(layout).unwrap();
        let pinned = gpu().pinned_pool::<Private>(layout).unwrap();
        let address = pinned.as_raw().next().unwrap().addr().get();
        let busy = BusyStream::new();

        // Freeing waits for the stream, which ends only after these drops have returned.
        drop((device, pinned));
        busy.finish();
        eventually("the pinned pool to be unmapped", || {
            !support::is_mapped(address)
        });
    });
}

#[test]
fn a_lease_that_is_cut_joined_grown_or_shared_still_waits_for_its_event() {
    on_gpu(&[], || {
        let pool = gpu().pool::<Private>(Layout::paged(6, 64)).unwrap();
        let (busy, mut head) = (BusyStream::new(), pool.lease(&[0, 1, 2, 3]).unwrap());
        let start = pool.as_raw().next().unwrap().as_ptr().cast();
        head.wait_for(&busy.fill(start, 4 * 64, 9)).unwrap();
        let [shared, mut grown, tail] = [3, 2, 1].map(|at| head.split_off(at).unwrap());
        let mut joined = pool.lease(&[4]).unwrap();
        joined.append(tail).unwrap();
        let mut shared = gpu().copy(shared.into_shared(), vec![0; 64]);
        assert_eq!(download(pool.lease(&[5]).unwrap(), 64), [0; 64]);
        grown.grow(1).wait().unwrap();

        let mut copies = [head, joined, grown].map(|lease| {
            let bytes = vec![0; lease.len()];
            gpu().copy(lease, bytes)
        });
        let other = gpu().pool::<Private>(Layout::paged(1, 64)).unwrap();
        download(other.lease_all().unwrap(), 64);
        assert!(copies.iter_mut().all(is_pending) && is_pending(&mut shared));
        busy.finish();
        let bytes = copies.map(|copy| copy.wait().unwrap().1).concat();
        assert_eq!(bytes, [9, 0, 9, 9, 0].map(|byte| [byte; 64]).concat());
        assert_eq!(shared.wait().unwrap().1, [9; 64]);
    });
}
