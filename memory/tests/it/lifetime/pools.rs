use std::any::Any;
use std::{mem, ptr, thread};

use memory::engine::{into_raw, raw_pool};
use memory::{Exposed, Layout, Location, Memory, Pool, Private, Visibility, Window};
use support::{Probe, is_mapped, is_resident, isolated};

use super::{Drops, Watched, watched};
use crate::common::{OnDrop, start, without_hanging};

const LARGE: Layout = Layout::paged(4, 1 << 20);

#[test]
fn a_lease_keeps_the_mapping_after_its_pool_is_dropped() {
    fn check<V: Visibility>(pool: Pool<V>) {
        let (address, mut lease) = (start(&pool), pool.lease(&[3, 0]).unwrap());
        drop(pool);
        lease.fill(5);
        assert!(lease.to_vec().iter().all(|&byte| byte == 5));
        drop(lease);
        assert!(!is_mapped(address) && !is_mapped(address + LARGE.region_bytes() - 1));
    }
    isolated(&[], || {
        check(Pool::new(LARGE).unwrap());
        check(Pool::exposed(LARGE).unwrap());
    });
}

#[test]
fn foreign_memory_is_dropped_once_by_whichever_holder_goes_last() {
    for last in 0..6 {
        let (pool, drops) = watched::<Exposed>();
        let address = ptr::with_exposed_provenance::<u8>(start(&pool));
        let mut holders: Vec<Box<dyn Any + Send>> = vec![
            Box::new(pool.lease(&[0]).unwrap()),
            Box::new(pool.share(&[1]).unwrap().clone()),
            Box::new(
                pool.lease(&[2])
                    .unwrap()
                    .split()
                    .piece(Window::all())
                    .unwrap(),
            ),
            Box::new(into_raw(pool.lease(&[3]).unwrap())),
            Box::new(pool.reserve(1)),
            Box::new(pool),
        ];
        let last = holders.remove(last);
        drop(holders);
        assert_eq!(drops.count(), 0);
        // SAFETY: `last` keeps the memory, and nothing writes it.
        assert_eq!(unsafe { address.read_volatile() }, 1);
        thread::spawn(|| drop(last)).join().unwrap();
        assert_eq!(drops.count(), 1);
    }
}

#[test]
fn a_forgotten_lease_keeps_its_blocks_and_memory_for_good() {
    let (pool, drops) = watched::<Private>();
    mem::forget(pool.lease(&[1]).unwrap());
    assert!(pool.share(&[1]).is_err());
    drop(pool);
    assert_eq!(drops.count(), 0);
}

#[test]
fn the_owner_of_raw_parts_outlives_their_leases() {
    let drops = Drops::default();
    let mut owner = Watched(vec![9; 8], drops.clone());
    let regions = [owner.bytes()];
    // SAFETY: `owner` keeps the region, and nothing else uses it.
    let pool = unsafe {
        Pool::<Private>::from_raw_parts(Layout::paged(2, 4), Location::Host, &regions, owner)
    };
    let lease = pool.unwrap().lease(&[1]).unwrap();
    assert_eq!((lease.block(0).unwrap(), drops.count()), (&[9; 4][..], 0));
    drop(lease);
    assert_eq!(drops.count(), 1);
}

#[test]
fn an_owner_may_use_pools_in_its_destructor() {
    without_hanging(|| {
        let (outer, drops) = watched::<Private>();
        let mut lease = outer.lease(&[0]).unwrap();
        let regions = [lease.block_mut(0).unwrap().into()];
        let owner = (lease, OnDrop(move || assert_eq!(outer.free_blocks(), 4)));
        // SAFETY: the lease keeps the block, and is not used again.
        let inner = unsafe {
            Pool::<Private>::from_raw_parts(Layout::paged(8, 1), Location::Host, &regions, owner)
        };
        let last = inner.unwrap().lease_all().unwrap();
        drop(last);
        assert_eq!(drops.count(), 1);
    });
}

#[test]
fn an_exposure_keeps_the_pool_until_it_is_released() {
    let (pool, drops) = watched::<Exposed>();
    let exposure = raw_pool(&pool).expose();
    drop(pool);
    assert_eq!(drops.count(), 0);
    exposure.release();
    assert_eq!(drops.count(), 1);
    isolated(&[], || {
        let pool = Pool::exposed(LARGE).unwrap();
        let (address, exposure) = (start(&pool), raw_pool(&pool).expose());
        drop(pool);
        assert!(is_resident(address));
        exposure.release();
        assert!(!is_mapped(address));
    });
}

#[test]
fn one_abandoned_exposure_keeps_foreign_memory_for_good() {
    let (pool, drops) = watched::<Exposed>();
    let address = ptr::with_exposed_provenance_mut::<u8>(start(&pool));
    drop(raw_pool(&pool).expose());
    raw_pool(&pool).expose().release();
    drop(pool);
    assert_eq!(drops.count(), 0);
    // SAFETY: a late write by a peer, for which the memory was kept.
    unsafe { address.write_volatile(2) };
}

#[test]
fn an_abandoned_exposure_keeps_the_range_and_returns_the_pages() {
    fn check<V: Visibility>(pool: Pool<V>) {
        let pages = (start(&pool)..)
            .step_by(4096)
            .take(LARGE.region_bytes() / 4096);
        let mut lease = pool.lease_all().unwrap();
        lease.fill(7);
        drop(raw_pool(&pool).expose());
        drop(pool);
        assert!(lease.to_vec().iter().all(|&byte| byte == 7));
        drop(lease);
        assert!(
            pages
                .clone()
                .all(|page| is_mapped(page) && !is_resident(page))
        );
        for page in pages {
            // SAFETY: a late write by a peer, for which the range was kept.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(page).write_volatile(1) };
        }
    }
    isolated(&[], || {
        let before = Probe::this().descriptors();
        check(Pool::new(LARGE).unwrap());
        check(Pool::exposed(LARGE).unwrap());
        // With no descriptor and no mapping left, the kernel frees the file's pages.
        assert_eq!(Probe::this().descriptors(), before);
        assert!(!format!("{:?}", Probe::this().mapped_files()).contains("memfd:"));
    });
}
