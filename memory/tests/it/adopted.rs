//! Memory that users already have: as buffers, pools and tensor sets, and taken back.

use bytes::{Bytes, BytesMut};
use memory::engine::wire::{Reader, Writer};
use memory::engine::{Geometry, Selection, from_raw, into_raw, raw_pool};
use memory::*;

use crate::common::Task;

/// The address and size of each piece that a transfer would move, and the buffer again.
fn pieces<B: Buffer>(buffer: B) -> (Vec<(usize, usize)>, B) {
    let raw = into_raw(buffer);
    let segments = raw.segments(0..raw.len());
    let pieces = segments
        .map(|it| (raw.address(it).addr(), it.len))
        .collect();
    // SAFETY: it was a `B`.
    (pieces, unsafe { from_raw(raw) })
}

fn tensors() -> Pool {
    Pool::from_tensors(vec![vec![1; 3], vec![], vec![2; 5], vec![3; 1]]).unwrap()
}

#[test]
fn typed_vectors_and_bytes_mut_move_in_place() {
    let floats = vec![1.5_f32; 6];
    let expected = vec![(floats.as_ptr().addr(), 24)];
    assert_eq!(pieces(floats), (expected, vec![1.5; 6]));

    let halves = Elements(vec![7_u16; 5]);
    let expected = vec![(halves.0.as_ptr().addr(), 10)];
    assert_eq!(pieces(halves), (expected, Elements(vec![7; 5])));

    let bytes = BytesMut::from("abc");
    let expected = vec![(bytes.as_ptr().addr(), 3)];
    assert_eq!(pieces(bytes), (expected, BytesMut::from("abc")));
    assert_eq!(pieces(Vec::<f32>::new()).0, []);
}

#[test]
fn a_header_and_a_lease_are_one_buffer() {
    let pool = Pool::new(Layout::paged(4, 16)).unwrap();
    let start = pool.as_raw().next().unwrap().addr().get();
    let header = b"head".to_vec();
    let expected = [(header.as_ptr().addr(), 4), (start + 48, 16), (start, 32)];
    let (found, (header, lease)) = pieces((header, pool.lease(&[3, 0, 1]).unwrap()));
    assert_eq!(found, expected);
    assert_eq!(
        (&header[..], lease.len(), pool.free_blocks()),
        (&b"head"[..], 48, 1)
    );
}

#[test]
fn a_tensor_set_has_a_block_for_each_tensor() {
    let pool = tensors();
    let ranges: Vec<_> = (0..4).map(|id| pool.block_range(id).unwrap()).collect();
    assert_eq!(ranges, [0..3, 3..3, 3..8, 8..9]);
    assert_eq!(
        pool.block_range(4).unwrap_err().kind(),
        ErrorKind::OutOfRange
    );
    assert_eq!(
        pool.share_all().unwrap().to_vec(),
        [1, 1, 1, 2, 2, 2, 2, 2, 3]
    );

    let mut lease = pool.lease(&[3, 1, 2]).unwrap();
    assert_eq!(pool.lease(&[2]).unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(lease.block(1).unwrap(), []);
    lease.block_mut(2).unwrap()[0] = 9;
    lease.set_window(Window::all().bytes(0..3)).unwrap();
    assert_eq!(lease.to_vec(), [3, 9, 2]);
    let strided = lease.set_window(Window::all().runs(0..1, 2, 2));
    assert_eq!(strided.unwrap_err().kind(), ErrorKind::InvalidInput);

    let split = lease.split();
    let _first = split.piece(Window::all().bytes(0..2)).unwrap();
    let overlapping = split.piece(Window::all().bytes(1..4));
    assert_eq!(overlapping.unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(
        split.piece(Window::all().bytes(2..4)).unwrap().to_vec(),
        [2, 2]
    );
}

#[test]
fn a_tensor_set_is_refused_with_its_tensors_if_it_is_empty_or_too_large() {
    for (count, len, kind) in [
        (0, 1, ErrorKind::InvalidInput),
        (2, 0, ErrorKind::InvalidInput),
        (Layout::MAX_TENSORS + 1, 1, ErrorKind::LimitReached),
    ] {
        let failure = <Pool>::from_tensors(vec![vec![0; len]; count]).unwrap_err();
        assert_eq!(failure.kind(), kind);
        assert_eq!(failure.try_buffer().unwrap().len(), count);
    }
    let error = Pool::new(*tensors().layout()).unwrap_err();
    assert!(error.to_string().contains("from_tensors"), "{error}");
}

#[test]
fn a_peer_s_segments_are_checked_against_each_tensor_s_own_size() {
    let (pool, mut bytes) = (tensors(), Vec::new());
    let geometry = raw_pool(&pool).geometry();
    let selection = geometry.blocks(&[2, 0]).unwrap();
    selection.encode(1..8, Writer::new(&mut bytes).put(geometry));
    let decode = |against: &Geometry| {
        let mut reader = Reader::new("test", &bytes);
        assert_eq!(&reader.get::<Geometry>().unwrap(), geometry);
        Selection::decode(against, &mut reader)
    };
    let decoded = decode(geometry).unwrap();
    assert!(
        decoded
            .segments(0..decoded.len())
            .eq(selection.segments(1..8))
    );
    for sizes in [&[3, 4, 9][..], &[2, 9], &[9]] {
        let other = Geometry::tensors(sizes.iter().copied()).unwrap();
        assert_eq!(decode(&other).unwrap_err().kind(), ErrorKind::OutOfRange);
    }
}

#[test]
fn read_only_memory_is_only_shared() {
    let tiers: Vec<Box<dyn Memory>> = vec![Box::new(vec![0; 4]), Box::new(Bytes::from("abcd"))];
    let pool: Pool = Pool::from_memory(Layout::paged(1, 4).with_regions(2), tiers).unwrap();
    let errors = [
        pool.lease(&[0]).unwrap_err(),
        pool.lease_all().unwrap_err(),
        pool.reserve(1).wait().unwrap_err(),
        pool.piece(&[0], Window::all()).unwrap_err(),
    ];
    assert_eq!(errors.map(|it| it.kind()), [ErrorKind::Forbidden; 4]);
    assert_eq!(pool.share(&[0]).unwrap().to_vec(), b"\0\0\0\0abcd");
}

#[test]
fn adopted_memory_comes_back_when_its_last_user_has_gone() {
    let floats = vec![0.0_f32; 4];
    let address = floats.as_ptr();
    let pool: Pool = Pool::from_memory(Layout::paged(2, 8), vec![floats]).unwrap();
    let mut lease = pool.lease(&[1]).unwrap();

    let wrong = pool.reclaim::<Vec<Vec<u8>>>().wait().unwrap_err();
    assert_eq!(wrong.kind(), ErrorKind::Mismatch);
    let pool = wrong.try_buffer().unwrap();
    let mut first = Task::pending(pool.clone().reclaim::<Vec<Vec<f32>>>());
    let second = pool.reclaim::<Vec<Vec<f32>>>().wait();
    assert_eq!(Error::from(second.unwrap_err()).kind(), ErrorKind::Busy);

    assert!(first.poll().is_none());
    lease.write(0, &2.5_f32.to_ne_bytes()).unwrap();
    drop(lease);
    let back = first.finish().unwrap();
    assert_eq!(
        (back[0].as_ptr(), &back[0][..]),
        (address, &[0.0, 0.0, 2.5, 0.0][..])
    );
}

#[test]
fn a_weak_lease_does_not_keep_the_memory() {
    let pool = tensors();
    let prefix = pool.share(&[0]).unwrap().downgrade();
    let back = Task::new(pool.reclaim::<Vec<Vec<u8>>>()).poll();
    assert_eq!(back.expect("it waits").unwrap()[0], [1; 3]);
    assert_eq!(prefix.upgrade().unwrap_err().kind(), ErrorKind::Stale);
}

#[test]
fn memory_that_a_peer_may_still_reach_never_comes_back() {
    let pool = tensors();
    drop(raw_pool(&pool).expose());
    let failure = pool.reclaim::<Vec<Vec<u8>>>().wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::PeerLost);
    support::provokes_row("a peer never acknowledged its revocation", failure);
}
