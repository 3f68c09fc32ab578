use std::collections::HashSet;

use memory::engine::wire::{Reader, Writer};
use memory::engine::{Segment, Selection};
use memory::{ErrorKind, Layout, Window};
use proptest::prelude::*;

use crate::common::{kind, seeded};
use crate::reference::{Case, cases, cuts, every_byte, expand, layouts, sizes};

fn encode(selection: &Selection, range: std::ops::Range<usize>) -> Vec<u8> {
    let mut bytes = Vec::new();
    selection.encode(range, &mut Writer::new(&mut bytes));
    bytes
}

fn decode(layout: &Layout, bytes: &[u8]) -> memory::Result<Selection> {
    let mut reader = Reader::new("selection", bytes);
    let selection = Selection::decode(&memory::engine::Geometry::uniform(*layout), &mut reader)?;
    reader.finish().map(|()| selection)
}

/// Looks at both ends only, since the selection may be larger than any memory.
fn assert_inside(selection: &Selection) {
    let (layout, len) = (selection.layout(), selection.len());
    for range in [0..len.min(64), len.saturating_sub(64)..len] {
        for segment in selection.segments(range) {
            assert!(segment.region < layout.regions());
            assert!(segment.offset + segment.len <= layout.region_bytes());
        }
    }
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn an_accepted_layout_has_no_overlap_and_fills_its_regions(
        (blocks, bytes, parts, regions) in (1..5usize, 1..5usize, 1..4usize, 1..3usize),
        (block_stride, part_stride) in (0..20usize, 0..20usize),
    ) {
        let layout = Layout::paged(blocks, bytes)
            .with_parts(parts)
            .with_regions(regions)
            .with_strides(block_stride, part_stride);
        match Selection::all(&layout) {
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidInput),
            Ok(_) => {
                let all = every_byte(&layout);
                assert_eq!(all.iter().collect::<HashSet<_>>().len(), all.len());
                assert_eq!(all.iter().map(|byte| byte.1 + 1).max(), Some(layout.region_bytes()));
            }
        }
    }

    #[test]
    fn a_slice_counts_bytes_block_by_block(layout in layouts(), cut in cuts()) {
        let all = every_byte(&layout);
        let range = cut.of(all.len());
        let slice = Selection::slice(&layout, range.clone()).unwrap();
        assert_eq!(expand(slice.segments(0..slice.len())), all[range]);
        assert_eq!(kind(Selection::slice(&layout, 0..all.len() + 1)), Some(ErrorKind::OutOfRange));
    }

    #[test]
    fn segments_of_any_range_are_its_bytes_in_the_fewest_pieces(case in cases(), cut in cuts()) {
        let (selection, expected) = (case.selection(), case.expected());
        assert_eq!(selection.len(), expected.len());
        assert!(selection.ids().eq(case.ids));
        let range = cut.of(expected.len());
        let segments: Vec<Segment> = selection.segments(range.clone()).collect();
        assert!(segments.iter().all(|segment| segment.len > 0));
        for pair in segments.windows(2) {
            assert_ne!((pair[0].region, pair[0].offset + pair[0].len), (pair[1].region, pair[1].offset));
        }
        assert_eq!(expand(segments), expected[range]);
    }

    #[test]
    fn pairs_match_two_selections_byte_for_byte(a in cases(), b in cases(), cut in cuts()) {
        let (left, right) = (a.selection(), b.selection());
        let range = cut.of(left.len());
        let pairs: Vec<_> = left.segments(range.clone()).pair(right.segments(0..right.len())).collect();
        assert!(pairs.iter().all(|(x, y)| x.len == y.len && x.len > 0));
        let len = range.len().min(right.len());
        assert_eq!(expand(pairs.iter().map(|pair| pair.0)), a.expected()[range][..len]);
        assert_eq!(expand(pairs.iter().map(|pair| pair.1)), b.expected()[..len]);
    }

    #[test]
    fn an_encoded_range_decodes_to_the_same_bytes(case in cases(), cut in cuts()) {
        let range = cut.of(case.bytes.len());
        let bytes = encode(&case.selection(), range.clone());
        let decoded = decode(&case.layout, &bytes).unwrap();
        assert_eq!(expand(decoded.segments(0..decoded.len())), case.expected()[range.clone()]);
        let per_block = (case.unsliced().len() / case.ids.len().max(1)).max(1);
        assert!(decoded.ids().len() <= range.len().div_ceil(per_block) + 1);
        assert!(bytes.len() <= 69 + 4 * decoded.ids().len().max(1));
    }

    #[test]
    fn a_corrupted_selection_is_refused_or_inside_the_layout(
        case in cases(), other in layouts(), at in any::<usize>(), byte in prop_oneof![0..8u8, any::<u8>()],
    ) {
        let mut bytes = encode(&case.selection(), 0..case.bytes.len());
        let at = at % bytes.len();
        assert_eq!(kind(decode(&case.layout, &bytes[..at])), Some(ErrorKind::Malformed));
        decode(&other, &bytes).iter().for_each(assert_inside);
        bytes[at] = byte;
        decode(&case.layout, &bytes).iter().for_each(assert_inside);
    }

    #[test]
    fn an_accepted_window_names_distinct_bytes_of_its_own_block(
        layout in layouts(), parts in cuts(), first in (0..6usize, 0..10usize), stride in 0..8usize, count in 0..4usize,
    ) {
        let (parts, first) = (parts.of(layout.parts() + 1), first.0..first.1);
        let window = Window::all().parts(parts.clone()).runs(first.clone(), stride, count);
        let mut selection = Selection::blocks(&layout, &[0]).unwrap();
        let accepted = selection.set_window(&window).is_ok();
        let bytes = expand(selection.segments(0..selection.len()));
        let block = &every_byte(&layout)[..layout.block_bytes()];
        if accepted {
            assert!(bytes.iter().all(|byte| block.contains(byte)));
            assert_eq!(bytes.iter().collect::<HashSet<_>>().len(), bytes.len());
            let case = Case { layout, ids: vec![0], parts, runs: (first, stride, count), bytes: 0..0 };
            assert_eq!(bytes, case.unsliced());
        } else {
            assert_eq!(bytes, block);
        }
    }
}

proptest! {
    #![proptest_config(seeded(30_000))]

    #[test]
    fn extreme_layouts_are_refused_or_stay_in_bounds(n in [sizes(), sizes(), sizes(), sizes(), sizes(), sizes()]) {
        let layout = Layout::paged(n[0], n[1]).with_parts(n[2]).with_regions(n[3]).with_strides(n[4], n[5]);
        if let Ok(selection) = Selection::all(&layout) {
            assert_eq!(selection.len(), n[0] * n[1] * n[2] * n[3]);
            assert_inside(&selection);
        }
    }

    #[test]
    fn extreme_windows_are_refused_or_stay_in_bounds(bytes in sizes(), n in [sizes(), sizes(), sizes(), sizes()]) {
        let layout = Layout::paged(3, bytes).with_parts(2);
        if let Ok(mut selection) = Selection::blocks(&layout, &[2, 0, 2])
            && selection.set_window(&Window::all().runs(n[0]..n[1], n[2], n[3])).is_ok()
        {
            assert_eq!(selection.len(), (n[1] - n[0]) * n[3] * 6);
            assert_inside(&selection);
            let decoded = decode(&layout, &encode(&selection, 0..selection.len())).unwrap();
            assert_eq!(decoded.len(), selection.len());
        }
    }
}

#[test]
fn blocks_that_add_up_beyond_the_address_space_are_refused() {
    let layout = Layout::paged(1, 1 << 61);
    assert_eq!(Selection::blocks(&layout, &[0; 2]).unwrap().len(), 1 << 62);
    assert_eq!(
        kind(Selection::blocks(&layout, &[0; 8])),
        Some(ErrorKind::OutOfRange)
    );
}

#[test]
#[should_panic(expected = "range.end <= self.len()")]
fn segments_beyond_the_selection_panic() {
    Selection::slice(&Layout::paged(4, 8), 0..5)
        .unwrap()
        .segments(0..6);
}

#[test]
fn a_selection_has_these_bytes() {
    let mut selection = Selection::blocks(&Layout::paged(9, 16).with_parts(3), &[8, 7, 2]).unwrap();
    selection
        .set_window(&Window::all().parts(1..3).runs(2..4, 5, 3))
        .unwrap();
    let mut expected = vec![2, 0, 0, 0, 1, 7, 0, 0, 0, 2, 0, 0, 0];
    expected.extend(
        [1u64, 3, 2, 4, 5, 3, 1, 18]
            .map(u64::to_le_bytes)
            .as_flattened(),
    );
    assert_eq!(encode(&selection, 13..30), expected);
}
