use bytes::Bytes;
use memmap2::MmapMut;
use memory::engine::{Segment, from_raw, into_raw, raw_pool};
use memory::{Buffer, ErrorKind, Exposed, Layout, Location, Pool, Private, Window};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::common::{seeded, start};
use crate::reference::cuts;

/// Requires that a driver sees `buffer` at these addresses and sizes, and gives it back.
#[track_caller]
fn round_trip<B: Buffer>(buffer: B, expected: &[(usize, usize)]) -> B {
    let raw = into_raw(buffer);
    let place = |segment: Segment| (raw.address(segment).addr(), segment.len);
    assert_eq!(
        raw.segments(0..raw.len()).map(place).collect::<Vec<_>>(),
        expected
    );
    assert_eq!(raw.contiguous().is_some(), expected.len() < 2);
    assert_eq!(raw.location(), Location::Host);
    // SAFETY: it came from a `B` just now.
    unsafe { from_raw(raw) }
}

fn place(bytes: &[u8]) -> (usize, usize) {
    (bytes.as_ptr().addr(), bytes.len())
}

#[test]
fn owned_bytes_travel_and_return_without_a_copy() {
    let mut vector = Vec::with_capacity(100);
    vector.extend([1u8; 10]);
    let at = place(&vector);
    let vector = round_trip(vector, &[at]);
    assert_eq!((place(&vector), vector.capacity()), (at, 100));

    let boxed: Box<[u8]> = vector.into();
    let at = place(&boxed);
    assert_eq!(place(&round_trip(boxed, &[at])), at);

    let bytes = Bytes::from(vec![2; 50]).slice(5..20);
    let at = place(&bytes);
    assert_eq!(place(&round_trip(bytes, &[at])), at);
}

#[test]
fn empty_buffers_have_no_segments() {
    assert!(round_trip(Vec::<u8>::new(), &[]).is_empty());
    assert!(round_trip(Vec::<Bytes>::new(), &[]).is_empty());
    assert_eq!(round_trip(vec![Bytes::new(); 3], &[]).len(), 3);
    let pool = Pool::new(Layout::paged(1, 8)).unwrap();
    assert!(round_trip(pool.lease(&[]).unwrap(), &[]).is_empty());
}

#[test]
fn leases_travel_with_their_pool_and_window() {
    let pool = Pool::new(Layout::paged(8, 16)).unwrap();
    let mut lease = pool.lease(&[5, 1, 2]).unwrap();
    lease.set_window(Window::all().bytes(4..40)).unwrap();
    let places = [(start(&pool) + 84, 12), (start(&pool) + 16, 24)];
    let shared = round_trip(round_trip(lease, &places).into_shared(), &places);
    let raw = into_raw(shared);
    assert_eq!(raw.lease().unwrap().0.id(), raw_pool(&pool).id());
    assert_eq!(pool.free_blocks(), 5);
    drop(raw);
    assert_eq!(pool.free_blocks(), 8);
}

#[test]
fn a_read_only_memory_map_is_a_buffer_without_a_copy() {
    let map = MmapMut::map_anon(5000).unwrap().make_read_only().unwrap();
    let at = place(&map);
    assert_eq!(place(&round_trip(Bytes::from_owner(map), &[at])), at);
}

#[cfg(feature = "memmap2")]
#[test]
fn a_writable_memory_map_is_a_pool_without_a_copy() {
    let folder = support::TempDir::new();
    let path = folder.path().join("file");
    std::fs::write(&path, b"abcdef").unwrap();
    let file = std::fs::File::options().read(true).write(true).open(&path);
    // SAFETY: nothing else knows the file.
    let map = unsafe { MmapMut::map_mut(&file.unwrap()) }.unwrap();
    let at = place(&map);
    let pool = Pool::<Private>::from_memory(Layout::paged(3, 2), vec![map]).unwrap();
    round_trip(pool.lease_all().unwrap(), &[at])
        .write(2, b"XY")
        .unwrap();
    drop(pool);
    assert_eq!(std::fs::read(path).unwrap(), b"abXYef");
}

#[test]
fn foreign_regions_are_used_in_place() {
    let regions: Vec<Box<[u8]>> = vec![[1; 8].into(), [2; 9].into()];
    let places = [place(&regions[0][4..8]), place(&regions[1][4..8])];
    let pool = Pool::<Exposed>::from_memory(Layout::paged(2, 4).with_regions(2), regions).unwrap();
    assert!(raw_pool(&pool).shared().is_none());
    let lease = round_trip(pool.lease(&[1]).unwrap(), &places);
    assert_eq!(lease.to_vec(), [1, 1, 1, 1, 2, 2, 2, 2]);
}

#[test]
fn foreign_regions_that_do_not_fit_are_handed_back() {
    let layout = Layout::paged(2, 4).with_regions(2);
    for sizes in [&[][..], &[8], &[8, 7], &[8, 8, 8]] {
        let regions: Vec<Vec<u8>> = sizes.iter().map(|&size| vec![3; size]).collect();
        let failure = Pool::<Private>::from_memory(layout, regions.clone()).unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Mismatch);
        assert_eq!(failure.try_buffer().unwrap(), regions);
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_vectored_buffer_is_its_elements_end_to_end(links in vec(vec(any::<u8>(), 0..4), 0..6), cut in cuts()) {
        let places: Vec<_> = links.iter().map(|link| place(link)).collect();
        let addresses: Vec<usize> = places.iter().flat_map(|&(at, len)| at..at + len).collect();
        let filled: Vec<_> = places.iter().copied().filter(|place| place.1 > 0).collect();
        let links = round_trip(links, &filled);
        assert!(links.iter().map(|link| place(link)).eq(places));

        let (raw, range) = (into_raw(links), cut.of(addresses.len()));
        let seen = raw.segments(range.clone()).flat_map(|segment| {
            let at = raw.address(segment).addr();
            at..at + segment.len
        });
        assert_eq!(seen.collect::<Vec<_>>(), addresses[range]);
    }
}
