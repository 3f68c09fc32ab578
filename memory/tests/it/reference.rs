//! Layouts and windows worked out byte by byte, from their documentation.

use std::ops::Range;

use memory::engine::{Segment, Selection};
use memory::{Layout, Window};
use proptest::collection::vec;
use proptest::prelude::*;

/// A region and an offset in it.
pub type Byte = (usize, usize);

/// Blocks of a layout, and a window that fits them.
#[derive(Clone, Debug)]
pub struct Case {
    pub layout: Layout,
    pub ids: Vec<u32>,
    pub parts: Range<usize>,
    pub runs: (Range<usize>, usize, usize),
    pub bytes: Range<usize>,
}

impl Case {
    pub fn window(&self) -> Window {
        let (first, stride, count) = self.runs.clone();
        Window::all()
            .parts(self.parts.clone())
            .runs(first, stride, count)
            .bytes(self.bytes.clone())
    }

    pub fn selection(&self) -> Selection {
        let mut selection = Selection::blocks(&self.layout, &self.ids).unwrap();
        selection.set_window(&self.window()).unwrap();
        selection
    }

    /// Where each selected byte is, in order.
    pub fn expected(&self) -> Vec<Byte> {
        self.unsliced()[self.bytes.clone()].to_vec()
    }

    pub fn unsliced(&self) -> Vec<Byte> {
        let (first, stride, count) = &self.runs;
        let mut bytes = Vec::new();
        for &id in &self.ids {
            for part in self.parts.clone() {
                let (region, start) = part_start(&self.layout, id as usize, part);
                for run in 0..*count {
                    bytes.extend(first.clone().map(|at| (region, start + run * stride + at)));
                }
            }
        }
        bytes
    }
}

pub fn part_start(layout: &Layout, block: usize, part: usize) -> Byte {
    let each = layout.parts() / layout.regions();
    let offset = part % each * layout.part_stride() + block * layout.block_stride();
    (part / each, offset)
}

/// Where each byte of the pool is, block by block.
pub fn every_byte(layout: &Layout) -> Vec<Byte> {
    (0..layout.blocks())
        .flat_map(|block| (0..layout.parts()).map(move |part| part_start(layout, block, part)))
        .flat_map(|(region, start)| (0..layout.part_bytes()).map(move |at| (region, start + at)))
        .collect()
}

pub fn expand(segments: impl IntoIterator<Item = Segment>) -> Vec<Byte> {
    let bytes = |s: Segment| (s.offset..s.offset + s.len).map(move |at| (s.region, at));
    segments.into_iter().flat_map(bytes).collect()
}

/// Picks a range of `0..len` once `len` is known.
#[derive(Clone, Copy, Debug)]
pub struct Cut(Option<(usize, usize)>);

impl Cut {
    pub fn of(self, len: usize) -> Range<usize> {
        let Some((a, b)) = self.0 else { return 0..len };
        let (a, b) = (a % (len + 1), b % (len + 1));
        a.min(b)..a.max(b)
    }
}

pub fn cuts() -> impl Strategy<Value = Cut> {
    any::<Option<(usize, usize)>>().prop_map(Cut)
}

/// Valid layouts: by block or by part, packed or with gaps.
pub fn layouts() -> impl Strategy<Value = Layout> {
    let gap = || prop_oneof![2 => Just(0), 1 => 1..4usize];
    let regions = prop_oneof![Just(1), 2..4usize];
    let sizes = (1..7usize, 1..13usize, 1..4usize, regions);
    (sizes, gap(), gap(), any::<bool>()).prop_map(|(sizes, inner, outer, by_block)| {
        let (blocks, bytes, parts, regions) = sizes;
        let layout = Layout::paged(blocks, bytes)
            .with_parts(parts)
            .with_regions(regions);
        let near = bytes + inner;
        if by_block {
            layout.with_strides(near * parts + outer, near)
        } else {
            layout.with_strides(near, near * blocks + outer)
        }
    })
}

/// Valid cases. The ids may repeat.
pub fn cases() -> impl Strategy<Value = Case> {
    let ids = (vec(any::<u32>(), 0..7), any::<bool>());
    let runs = (cuts(), 0..3usize, any::<usize>());
    (layouts(), ids, cuts(), runs, cuts()).prop_map(|(layout, ids, parts, runs, bytes)| {
        let mut list: Vec<u32> = ids.0.iter().map(|id| id % layout.blocks() as u32).collect();
        if let (true, Some(&first)) = (ids.1, list.first()) {
            list = (first..layout.blocks() as u32).take(list.len()).collect();
        }
        let first = runs.0.of(layout.part_bytes());
        let stride = first.len() + runs.1;
        let most = (layout.part_bytes() - first.end) / stride.max(1) + 1;
        let count = if runs.2 % 16 == 0 {
            0
        } else {
            runs.2 % most + 1
        };
        let mut case = Case {
            layout,
            ids: list,
            parts: parts.of(layout.parts()),
            runs: (first, stride, count),
            bytes: 0..0,
        };
        case.bytes = bytes.of(case.unsliced().len());
        case
    })
}

/// Small sizes, and those at which sums and products overflow.
pub fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![
        6 => 0..5usize,
        1 => (0..3usize).prop_map(|below| usize::MAX - below),
        1 => (0..usize::BITS, 0..2usize).prop_map(|(bit, below)| (1 << bit) - below),
    ]
}
