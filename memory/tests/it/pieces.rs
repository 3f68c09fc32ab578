//! No two pieces of a lease share a byte.

use std::collections::HashSet;

use memory::{ErrorKind, Layout, Pool, Result, Wait, Window};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::common::{Task, kind, seeded};
use crate::reference::{Case, cuts, layouts};

#[test]
fn bytes_that_a_piece_holds_are_busy_until_it_is_dropped() {
    let pool = Pool::exposed(Layout::paged(2, 8).with_parts(2)).unwrap();
    let split = pool.lease_all().unwrap().split();
    let first = split.piece(Window::all().parts(0..1)).unwrap();
    assert_eq!(kind(split.piece(Window::all())), Some(ErrorKind::Busy));
    let second = split.piece(Window::all().parts(1..2)).unwrap();
    drop((first, second));
    split
        .piece(Window::all())
        .unwrap()
        .write(0, &[7; 32])
        .unwrap();
    assert_eq!(split.join().wait().to_vec(), [7; 32]);
}

#[test]
fn a_shared_piece_keeps_its_bytes_until_its_last_clone_goes() {
    let pool = Pool::exposed(Layout::paged(2, 8)).unwrap();
    let split = pool.lease_all().unwrap().split();
    let first = split.piece(Window::all()).unwrap().into_shared();
    let second = first.clone();
    drop(first);
    assert_eq!(kind(split.piece(Window::all())), Some(ErrorKind::Busy));
    let join = Task::pending(split.join());
    drop(second);
    assert_eq!(join.finish().len(), 16);
}

#[test]
fn pieces_of_a_pool_and_its_leases_keep_each_other_out() {
    let pool = Pool::new(Layout::paged(4, 8).with_parts(3)).unwrap();
    let layer = |layer| Window::all().parts(layer..layer + 1);
    let mut first = pool.piece(&[3, 1], layer(0)).unwrap();
    let second = pool.shared_piece(&[3], layer(1)).unwrap();
    assert_eq!(kind(pool.lease(&[3])), Some(ErrorKind::Busy));
    assert_eq!(kind(pool.share(&[3])), Some(ErrorKind::Busy));
    assert_eq!(
        kind(pool.piece(&[0, 0], layer(0))),
        Some(ErrorKind::InvalidInput)
    );
    assert_eq!(kind(pool.piece(&[0, 1], layer(0))), Some(ErrorKind::Busy));
    assert_eq!(pool.free_blocks(), 2);
    first.write(0, &[7; 16]).unwrap();
    drop(first);

    let shared = pool.share(&[3]).unwrap();
    assert_eq!(shared.to_vec()[7..9], [7, 0]);
    assert_eq!(kind(pool.piece(&[3], layer(2))), Some(ErrorKind::Busy));
    drop((shared, second));
    let _whole = pool.lease_all().unwrap();
    assert_eq!(
        kind(pool.shared_piece(&[3], layer(2))),
        Some(ErrorKind::Busy)
    );
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_piece_is_refused_exactly_when_it_shares_a_byte_with_a_live_one(
        layout in layouts(),
        windows in vec((cuts(), cuts(), 0..4usize, any::<usize>(), cuts(), any::<bool>()), 2..24),
    ) {
        let pool = Pool::new(layout).unwrap();
        let ids: Vec<_> = (0..layout.blocks() as u32).rev().collect();
        let split = pool.lease(&ids).unwrap().split();
        let mut live: Vec<(_, HashSet<_>)> = Vec::new();
        let (other, mut of_other) = (Pool::new(layout).unwrap(), Vec::new());
        for (parts, first, gap, count, bytes, drop_oldest) in windows {
            let first = first.of(layout.part_bytes());
            let stride = first.len() + gap;
            let count = count % ((layout.part_bytes() - first.end) / stride.max(1) + 1) + 1;
            let parts = parts.of(layout.parts());
            let mut case = Case { layout, ids: ids.clone(), parts, runs: (first, stride, count), bytes: 0..0 };
            case.bytes = bytes.of(case.unsliced().len());
            let wanted: HashSet<_> = case.expected().into_iter().collect();
            let free = live.iter().all(|(_, held)| held.is_disjoint(&wanted));

            // The same of a pool's own pieces, whose blocks may be in any order.
            case.ids.rotate_left(gap % ids.len());
            let bytes: HashSet<_> = case.expected().into_iter().collect();
            let writes = count % 2 == 1;
            let fits = |(_, held, written): &(_, HashSet<_>, bool)| !(writes || *written) || held.is_disjoint(&bytes);
            let piece: Result<Box<dyn Send>> = match writes {
                true => other.piece(&case.ids, case.window()).map(|it| Box::new(it) as _),
                false => other.shared_piece(&case.ids, case.window()).map(|it| Box::new(it) as _),
            };
            prop_assert_eq!(piece.is_ok(), of_other.iter().all(fits));
            of_other.extend(piece.ok().map(|piece| (piece, bytes, writes)));
            if drop_oldest && of_other.len() > 2 {
                of_other.remove(0);
            }

            match split.piece(case.window()) {
                Ok(piece) => {
                    prop_assert!(free);
                    live.push((piece, wanted));
                }
                Err(error) => prop_assert!(!free && error.kind() == ErrorKind::Busy),
            }
            if drop_oldest && live.len() > 4 {
                live.remove(0);
            }
        }
    }
}
