use std::collections::BTreeMap;
use std::ops::Range;

use super::selection::Selection;
use crate::layout::Layout;
use crate::window::FittedWindow;

/// Windows on the same blocks, no two of which share a byte.
#[derive(Debug, Default)]
pub(crate) struct Disjoint {
    /// The end of each window's bytes, by its shape and their start.
    windows: BTreeMap<(FittedWindow, usize), usize>,
}

/// Some of the bytes that a shape selects.
#[derive(Debug)]
pub(crate) struct Span {
    shape: FittedWindow,
    bytes: Range<usize>,
}

/// A shape, repeated over blocks that are laid end to end. A position counts all their bytes, and an
/// index only those that the shape selects.
#[derive(Clone, Copy)]
struct Pattern<'a> {
    layout: &'a Layout,
    shape: FittedWindow,
}

impl Disjoint {
    /// Adds the selection's window, unless it shares a byte with one that is here.
    pub fn insert(&mut self, selection: &Selection) -> bool {
        let (layout, shape, bytes) = (&selection.layout, selection.shape, &selection.bytes);
        if bytes.is_empty() {
            return true;
        }
        // Windows of one shape are in order, so only the nearest can reach this one.
        let nearest = self.windows.range((shape, 0)..(shape, bytes.end));
        let mut rivals = nearest
            .rev()
            .take(1)
            .chain(self.windows.range(..(shape, 0)))
            .chain(self.windows.range((shape, usize::MAX)..));
        let new = Span::new(shape, bytes.clone());
        if rivals.any(|(&(shape, start), &end)| new.meets(&Span::new(shape, start..end), layout)) {
            return false;
        }
        self.windows.insert((shape, bytes.start), bytes.end);
        true
    }

    /// Takes out a window that `insert` has accepted.
    pub fn remove(&mut self, selection: &Selection) {
        if !selection.is_empty() {
            self.windows
                .remove(&(selection.shape, selection.bytes.start));
        }
    }
}

impl Span {
    fn new(shape: FittedWindow, bytes: Range<usize>) -> Self {
        Self { shape, bytes }
    }

    /// What a selection has of each of its blocks, counted from that block's start.
    pub fn of_each_block(selection: &Selection) -> impl Iterator<Item = Self> {
        let (Range { start, end }, len) = (selection.bytes.clone(), selection.shape.block_bytes());
        (0..).map(move |index| {
            let in_block = |at: usize| at.saturating_sub(index * len).min(len);
            Self::new(selection.shape, in_block(start)..in_block(end))
        })
    }

    /// Whether they share a byte, when both are of the same blocks.
    pub fn meets(&self, other: &Self, layout: &Layout) -> bool {
        let (one, two) = (self.shape, other.shape);
        let apart = one.first_part + one.parts <= two.first_part
            || two.first_part + two.parts <= one.first_part;
        if apart || self.bytes.is_empty() || other.bytes.is_empty() {
            return false;
        }
        if one == two {
            return self.bytes.start < other.bytes.end && other.bytes.start < self.bytes.end;
        }
        let [one, two] = [one, two].map(|shape| Pattern { layout, shape });
        let from = (one.position(self.bytes.start)).max(two.position(other.bytes.start));
        let to = (one.position(self.bytes.end - 1)).min(two.position(other.bytes.end - 1));
        one.meets(two, from, to)
    }
}

impl Pattern<'_> {
    /// Whether both select a byte at a position in `from..=to`.
    fn meets(self, other: Self, mut from: usize, to: usize) -> bool {
        // Each block is like the one before it.
        let to = to.min(from + self.layout.block_bytes());
        while from <= to {
            let next = self.next(from).max(other.next(from));
            if next == from {
                return true;
            }
            from = next;
        }
        false
    }

    /// The first selected position from `position` on.
    fn next(self, position: usize) -> usize {
        let FittedWindow {
            first_part,
            parts,
            offset,
            run,
            stride,
            runs,
        } = self.shape;
        let (block_bytes, part_bytes) = (self.layout.block_bytes(), self.layout.part_bytes());
        let part = position % block_bytes / part_bytes;
        let parts_before =
            position / block_bytes * parts + part.saturating_sub(first_part).min(parts);
        let at = (position % part_bytes).saturating_sub(offset);
        let in_part = match runs {
            _ if !(first_part..first_part + parts).contains(&part) => 0,
            1 => at,
            _ => at / stride * run + (at % stride).min(run),
        };
        self.position(parts_before * runs * run + in_part.min(runs * run))
    }

    fn position(self, index: usize) -> usize {
        let shape = self.shape;
        let run = index / shape.run;
        let part = run / shape.runs;
        part / shape.parts * self.layout.block_bytes()
            + (shape.first_part + part % shape.parts) * self.layout.part_bytes()
            + shape.offset
            + run % shape.runs * shape.stride
            + index % shape.run
    }
}
