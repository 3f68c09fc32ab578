use std::collections::HashSet;
use std::thread;

use memory::{ErrorKind, Layout, Lease, Pool, SharedLease, Window};
use proptest::collection::vec;
use proptest::prelude::*;
use support::pattern;

use crate::common::{Task, kind, seeded};
use crate::reference::{cases, cuts, every_byte, layouts};

const BLOCKS: u32 = 12;

#[derive(Clone, Debug)]
enum Step {
    Lease(Vec<u32>),
    Share(Vec<u32>),
    Reserve(usize),
    Downgrade(usize),
    Clone(usize),
    DropSole(usize),
    DropShared(usize),
}

fn steps() -> impl Strategy<Value = Step> {
    let ids = || vec(0..=BLOCKS, 0..4);
    prop_oneof![
        ids().prop_map(Step::Lease),
        ids().prop_map(Step::Share),
        (0..5usize).prop_map(Step::Reserve),
        any::<usize>().prop_map(Step::Downgrade),
        any::<usize>().prop_map(Step::Clone),
        any::<usize>().prop_map(Step::DropSole),
        any::<usize>().prop_map(Step::DropShared),
    ]
}

fn take<T>(from: &mut Vec<T>, index: usize) -> Option<T> {
    index
        .checked_rem(from.len())
        .map(|index| from.remove(index))
}

/// The errors that a request for `ids` may give. With none, it must succeed.
fn objections(ids: &[u32], taken: &[u32], distinct: bool) -> Vec<ErrorKind> {
    let repeats = ids.iter().collect::<HashSet<_>>().len() < ids.len();
    [
        (ids.contains(&BLOCKS), ErrorKind::OutOfRange),
        (ids.iter().any(|id| taken.contains(id)), ErrorKind::Busy),
        (distinct && repeats, ErrorKind::InvalidInput),
    ]
    .into_iter()
    .filter_map(|(applies, kind)| applies.then_some(kind))
    .collect()
}

fn judge<T>(result: memory::Result<T>, objections: &[ErrorKind]) -> Option<T> {
    match &result {
        Ok(_) => assert_eq!(objections, []),
        Err(error) => assert!(objections.contains(&error.kind()), "{error:?}"),
    }
    result.ok()
}

/// The regions of a pool that nothing holds.
fn contents(pool: &Pool) -> Vec<Vec<u8>> {
    let _all = pool.lease_all().unwrap();
    // SAFETY: the lease above keeps every writer out.
    pool.as_raw()
        .map(|region| unsafe { region.as_ref() }.to_vec())
        .collect()
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_block_has_one_writer_or_only_readers(steps in vec(steps(), 0..60)) {
        let pool = Pool::new(Layout::paged(BLOCKS as usize, 8)).unwrap();
        let (mut sole, mut shared) = (Vec::<Lease>::new(), Vec::<SharedLease>::new());
        let mut reserved = HashSet::new();
        for step in steps {
            let written: Vec<u32> = sole.iter().flat_map(Lease::ids).collect();
            let read: HashSet<u32> = shared.iter().flat_map(SharedLease::ids).collect();
            let held: Vec<u32> = written.iter().chain(&read).copied().collect();
            assert_eq!(held.iter().collect::<HashSet<_>>().len(), held.len());
            let free = BLOCKS as usize - held.len();
            assert_eq!(pool.free_blocks(), free);
            match step {
                Step::Lease(ids) => {
                    let lease = judge(pool.lease(&ids), &objections(&ids, &held, true));
                    reserved.retain(|id| lease.is_none() || !ids.contains(id));
                    sole.extend(lease);
                }
                Step::Share(ids) => {
                    let mut objections = objections(&ids, &written, false);
                    objections.extend(ids.iter().any(|id| reserved.contains(id)).then_some(ErrorKind::Stale));
                    shared.extend(judge(pool.share(&ids), &objections));
                }
                Step::Reserve(count) => {
                    let lease = Task::new(pool.reserve(count)).poll().map(Result::unwrap);
                    assert_eq!(lease.as_ref().map(|lease| lease.ids().len()), (count <= free).then_some(count));
                    reserved.extend(lease.iter().flat_map(Lease::ids));
                    sole.extend(lease);
                }
                Step::Downgrade(index) => shared.extend(take(&mut sole, index).map(Lease::into_shared)),
                Step::Clone(index) => {
                    let lease = take(&mut shared, index);
                    shared.extend([lease.clone(), lease].into_iter().flatten());
                }
                Step::DropSole(index) => drop(take(&mut sole, index)),
                Step::DropShared(index) => drop(take(&mut shared, index)),
            }
        }
        drop((sole, shared));
        assert_eq!(pool.free_blocks(), BLOCKS as usize);
        pool.lease_all().unwrap();
    }

    #[test]
    fn a_lease_touches_exactly_the_bytes_of_its_window(mut case in cases(), cut in cuts(), window in cuts()) {
        let mut seen = HashSet::new();
        case.ids.retain(|&id| seen.insert(id));
        case.bytes = window.of(case.unsliced().len());
        let places = case.expected();
        let pool = Pool::new(case.layout).unwrap();
        let mut lease = pool.lease(&case.ids).unwrap();
        lease.set_window(case.window()).unwrap();

        let range = cut.of(places.len());
        let written = pattern::bytes(1, range.len());
        lease.fill(7);
        lease.write(range.start, &written).unwrap();
        // All the slices are live at once, so an overlap would add twice.
        for chunk in lease.chunks_mut().collect::<Vec<_>>() {
            chunk.iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));
        }
        let mut values = vec![7; places.len()];
        values[range.clone()].copy_from_slice(&written);
        values.iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));

        let mut read = vec![0; range.len()];
        lease.read(range.start, &mut read).unwrap();
        assert_eq!(read, values[range]);
        assert_eq!(lease.to_vec(), values);
        assert_eq!(lease.into_shared().chunks().collect::<Vec<_>>().concat(), values);
        let mut expected = vec![vec![0; case.layout.region_bytes()]; case.layout.regions()];
        for ((region, offset), value) in places.into_iter().zip(values) {
            expected[region][offset] = value;
        }
        assert_eq!(contents(&pool), expected);
    }

    #[test]
    fn a_whole_block_is_lent_only_as_its_own_bytes(layout in layouts(), id in any::<u32>()) {
        let id = id as usize % layout.blocks();
        let own = every_byte(&layout).chunks(layout.block_bytes()).nth(id).unwrap().to_vec();
        let unbroken = own.windows(2).all(|pair| pair[1] == (pair[0].0, pair[0].1 + 1));
        let pool = Pool::new(layout).unwrap();
        let mut lease = pool.lease(&[id as u32]).unwrap();
        match lease.block_mut(0) {
            Ok(block) => {
                assert!(unbroken);
                assert_eq!((block.as_ptr().addr(), block.len()), (crate::common::start(&pool) + own[0].1, own.len()));
            }
            Err(error) => assert_eq!((error.kind(), unbroken), (ErrorKind::InvalidInput, false)),
        }
    }
}

#[test]
fn a_block_that_is_in_use_is_refused_with_what_may_hold_it() {
    let pool = Pool::new(Layout::paged(1, 8)).unwrap();
    let (_held, error) = (pool.lease(&[0]).unwrap(), pool.lease(&[0]).unwrap_err());
    support::provokes_row(
        "a transfer in flight or in quarantine holds its lease too",
        error,
    );
}

#[test]
fn access_beyond_a_lease_is_refused_and_changes_nothing() {
    let pool = Pool::new(Layout::paged(4, 8)).unwrap();
    let mut lease = pool.lease(&[2, 0]).unwrap();
    let beyond = Some(ErrorKind::OutOfRange);
    for offset in [15, 16, usize::MAX - 1, usize::MAX] {
        assert_eq!(kind(lease.write(offset, &[1; 2])), beyond);
        assert_eq!(kind(lease.read(offset, &mut [0; 2])), beyond);
    }
    for index in [2, usize::MAX] {
        assert_eq!(kind(lease.block(index)), beyond);
        assert_eq!(kind(lease.block_mut(index)), beyond);
    }
    assert_eq!(kind(lease.set_window(Window::all().bytes(0..17))), beyond);
    assert_eq!(kind(pool.lease(&[u32::MAX, 0])), beyond);
    assert_eq!(lease.to_vec(), [0; 16]);
}

#[test]
fn clones_of_a_shared_lease_have_their_own_windows() {
    let pool = Pool::exposed(Layout::paged(1, 4)).unwrap();
    let mut lease = pool.lease_all().unwrap();
    lease.write(0, b"abcd").unwrap();
    let whole = lease.into_shared();
    let mut end = whole.clone();
    end.set_window(Window::all().bytes(2..4)).unwrap();
    assert_eq!(
        (whole.to_vec(), end.to_vec()),
        (b"abcd".into(), b"cd".into())
    );
}

#[test]
fn threads_never_hold_one_block_together() {
    let pool = Pool::new(Layout::paged(3, 64)).unwrap();
    thread::scope(|scope| {
        for name in 0..4u8 {
            let pool = &pool;
            scope.spawn(move || {
                for round in 0..500 {
                    if let Ok(mut lease) = pool.lease(&[round % 3, (round + 2) % 3]) {
                        lease.fill(name);
                        thread::yield_now();
                        assert_eq!(lease.to_vec(), [name; 128]);
                    }
                }
            });
        }
    });
    assert_eq!(pool.free_blocks(), 3);
}
