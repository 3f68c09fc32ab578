use memory::engine::{Quarantine, SharedMemory};
use memory::{Device, ErrorKind, Layout, Location, Pool, Private};

use crate::common::{kind, start};

fn set_limit(resource: libc::__rlimit_resource_t, value: usize) {
    let limit = libc::rlimit {
        rlim_cur: value as u64,
        rlim_max: value as u64,
    };
    // SAFETY: `limit` is valid for the call.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

#[test]
fn impossible_pools_are_typed_errors() {
    let one = Layout::paged(1, 1);
    for (layout, expected) in [
        (Layout::paged(0, 8), ErrorKind::InvalidInput),
        (Layout::paged(8, 0), ErrorKind::InvalidInput),
        (one.with_parts(0), ErrorKind::InvalidInput),
        (one.with_regions(0), ErrorKind::InvalidInput),
        (one.with_parts(usize::MAX), ErrorKind::InvalidInput),
        (
            one.with_regions(Layout::MAX_REGIONS + 1),
            ErrorKind::InvalidInput,
        ),
        (
            Layout::paged(Layout::MAX_BLOCKS + 1, 1),
            ErrorKind::InvalidInput,
        ),
        (
            Layout::paged(2, usize::MAX / 2 + 2),
            ErrorKind::InvalidInput,
        ),
        (Layout::paged(1 << 16, 1 << 30), ErrorKind::OutOfMemory),
    ] {
        assert_eq!(kind(Pool::new(layout)), Some(expected), "{layout:?}");
        assert_eq!(kind(Pool::exposed(layout)), Some(expected), "{layout:?}");
    }
    let error = Pool::new(Layout::paged(1 << 16, 1 << 30)).unwrap_err();
    support::provokes_row("this machine or container has", error);
    assert_eq!(kind(SharedMemory::create(0)), Some(ErrorKind::InvalidInput));
    assert_eq!(
        kind(SharedMemory::create(usize::MAX)),
        Some(ErrorKind::OutOfMemory)
    );
}

#[test]
fn an_exposed_pool_beyond_the_file_size_limit_is_an_error_and_no_signal() {
    support::isolated(&[], || {
        set_limit(libc::RLIMIT_FSIZE, 1 << 20);
        assert_eq!(
            kind(Pool::exposed(Layout::paged(2, 1 << 20))),
            Some(ErrorKind::LimitReached)
        );
        Pool::exposed(Layout::paged(1, 1 << 20)).unwrap();
    });
}

#[test]
fn a_pool_beyond_the_address_space_limit_is_an_error_and_no_abort() {
    support::isolated(&[], || {
        set_limit(libc::RLIMIT_AS, 1 << 30);
        let out = Some(ErrorKind::OutOfMemory);
        assert_eq!(kind(Pool::new(Layout::paged(1, 1 << 30))), out);
        assert_eq!(kind(Pool::exposed(Layout::paged(1, 1 << 30))), out);
        // Here the blocks fit, and the table of their holders does not.
        let tiny = Layout::paged(Layout::MAX_BLOCKS, 1);
        assert_eq!(kind(Pool::new(tiny)), out);
        let failure = <Pool>::from_memory(tiny, vec![vec![0; Layout::MAX_BLOCKS]]).unwrap_err();
        assert_eq!(Some(failure.kind()), out);
        assert_eq!(failure.try_buffer().unwrap().len(), 1);
    });
}

#[test]
fn a_pool_that_the_kernel_will_not_back_leaves_no_reservation() {
    support::isolated(&[], || {
        set_limit(libc::RLIMIT_DATA, 64 << 20);
        let mappings = || {
            std::fs::read_to_string("/proc/self/maps")
                .unwrap()
                .lines()
                .count()
        };
        let before = mappings();
        assert_eq!(
            kind(Pool::new(Layout::paged(1, 256 << 20))),
            Some(ErrorKind::OutOfMemory)
        );
        assert_eq!(mappings(), before);
    });
}

#[test]
fn an_exposed_pool_is_committed_to_its_last_page() {
    let len = (2 << 20) + (64 << 10);
    let pool = Pool::exposed(Layout::paged(1, len)).unwrap();
    assert!(
        (0..len)
            .step_by(4096)
            .all(|at| support::is_resident(start(&pool) + at))
    );
}

#[test]
fn a_pool_type_refuses_memory_of_the_other_place() {
    let mut bytes = [0u8; 8];
    let (layout, regions) = (Layout::paged(1, 8), [(&mut bytes[..]).into()]);
    // SAFETY: both calls fail, so nothing keeps the pointer.
    let results = unsafe {
        [
            kind(Pool::<Private>::from_raw_parts(
                layout,
                Location::Cuda(0),
                &regions,
                (),
            )),
            kind(Pool::<Private, Device>::from_raw_parts(
                layout,
                Location::Host,
                &regions,
                (),
            )),
        ]
    };
    assert_eq!(results, [Some(ErrorKind::Mismatch); 2]);
}

#[test]
fn a_full_quarantine_refuses_work_until_something_settles() {
    let quarantine = Quarantine::new(100);
    let first = quarantine.hold(99);
    quarantine.admit().unwrap();
    let second = quarantine.clone().hold(1);
    assert_eq!(
        (quarantine.usage().operations(), quarantine.usage().bytes()),
        (2, 100)
    );
    assert_eq!(kind(quarantine.admit()), Some(ErrorKind::LimitReached));
    support::provokes_row("the quarantine is full", quarantine.admit().unwrap_err());
    drop(second);
    quarantine.admit().unwrap();
    drop(first);
    assert!(quarantine.usage().is_empty());

    let _empty: Vec<_> = (0..Quarantine::MAX_OPERATIONS)
        .map(|_| quarantine.hold(0))
        .collect();
    assert_eq!(kind(quarantine.admit()), Some(ErrorKind::LimitReached));
}
