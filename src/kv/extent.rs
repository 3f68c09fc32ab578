//! Sets of layers and heads.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use memory::engine::wire::codec;

use crate::{Error, ErrorKind, Result};

/// The layers and heads that a transfer covers, numbered as in the whole model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct KvExtent {
    pub layers: Range<usize>,
    pub heads: Range<usize>,
}

codec!(struct KvExtent { layers, heads });

/// Which layers and heads of an extent have been covered. The parts that its methods take lie
/// within that extent.
#[derive(Clone, PartialEq)]
pub(super) struct Coverage {
    extent: KvExtent,
    covered: Vec<bool>,
}

/// A [`Coverage`] for each block of a request. An entry holds from its position up to the next one's.
pub(super) struct BlockCoverage(BTreeMap<usize, Coverage>);

impl KvExtent {
    pub const NONE: Self = Self {
        layers: 0..0,
        heads: 0..0,
    };

    pub fn is_empty(&self) -> bool {
        self.layers.is_empty() || self.heads.is_empty()
    }

    /// What the two have in common. It is an error if that is nothing.
    pub fn shared_with(&self, other: &Self) -> Result<Self> {
        let shared = self.intersection(other);
        let (name, ours, theirs) = match shared.heads.is_empty() {
            true => ("heads", &self.heads, &other.heads),
            false if shared.layers.is_empty() => ("layers", &self.layers, &other.layers),
            false => return Ok(shared),
        };
        let text = format!("{name} {ours:?} and {theirs:?} have none in common");
        Err(Error::new(ErrorKind::Mismatch, text))
    }

    /// What the two have in common, which may be nothing.
    pub fn intersection(&self, other: &Self) -> Self {
        let common = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start)..a.end.min(b.end);
        Self {
            layers: common(&self.layers, &other.layers),
            heads: common(&self.heads, &other.heads),
        }
    }

    pub fn check_holds(&self, inner: &Self) -> Result<()> {
        for (name, outer, inner) in [
            ("layers", &self.layers, &inner.layers),
            ("heads", &self.heads, &inner.heads),
        ] {
            if inner.is_empty() || inner.start < outer.start || inner.end > outer.end {
                let text = format!("{name} {inner:?} must be some of {outer:?}");
                return Err(Error::new(ErrorKind::OutOfRange, text));
            }
        }
        Ok(())
    }
}

impl fmt::Display for KvExtent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layers {:?}, heads {:?}", self.layers, self.heads)
    }
}

impl Coverage {
    pub fn new(extent: &KvExtent) -> Self {
        Self {
            extent: extent.clone(),
            covered: vec![false; extent.layers.len() * extent.heads.len()],
        }
    }

    pub fn add(&mut self, part: &KvExtent) {
        for entry in entries(&self.extent, part) {
            self.covered[entry] = true;
        }
    }

    pub fn has(&self, part: &KvExtent) -> bool {
        entries(&self.extent, part).all(|entry| self.covered[entry])
    }

    pub fn has_any(&self, part: &KvExtent) -> bool {
        entries(&self.extent, part).any(|entry| self.covered[entry])
    }

    /// `other` is of the same extent.
    pub fn overlaps(&self, other: &Self) -> bool {
        std::iter::zip(&self.covered, &other.covered).any(|(&ours, &theirs)| ours && theirs)
    }

    /// What is not covered of `part`, as extents that do not overlap.
    pub fn gaps(&self, part: &KvExtent) -> Vec<KvExtent> {
        let mut gaps = Vec::<KvExtent>::new();
        for layer in part.layers.clone() {
            let is_covered = |head| self.covered[entry(&self.extent, layer, head)];
            let mut rest = part.heads.clone();
            while let Some(first) = rest.find(|&head| !is_covered(head)) {
                let end = rest.find(|&head| is_covered(head));
                let heads = first..end.unwrap_or(part.heads.end);
                let continues = |gap: &&mut KvExtent| gap.layers.end == layer && gap.heads == heads;
                match gaps.iter_mut().rfind(continues) {
                    Some(gap) => gap.layers.end += 1,
                    None => gaps.push(KvExtent {
                        layers: layer..layer + 1,
                        heads,
                    }),
                }
            }
        }
        gaps
    }
}

impl BlockCoverage {
    pub fn new(extent: &KvExtent) -> Self {
        Self([(0, Coverage::new(extent))].into())
    }

    pub fn add(&mut self, blocks: Range<usize>, part: &KvExtent) {
        for edge in [blocks.start, blocks.end] {
            self.0.insert(edge, self.at(edge).1.clone());
        }
        for (_, coverage) in self.0.range_mut(blocks.clone()) {
            coverage.add(part);
        }
        // Chunks that come in order leave two entries, however many they are.
        for edge in [blocks.start, blocks.end] {
            if edge > 0 && self.at(edge - 1).1 == self.at(edge).1 {
                self.0.remove(&edge);
            }
        }
    }

    pub fn has(&self, blocks: Range<usize>, part: &KvExtent) -> bool {
        self.over(blocks).all(|coverage| coverage.has(part))
    }

    /// The first run of `blocks` that lacks some of `part`, and the first of what it lacks.
    pub fn gap(&self, blocks: Range<usize>, part: &KvExtent) -> Option<(Range<usize>, KvExtent)> {
        let mut entries = self.0.range(*self.at(blocks.start).0..blocks.end);
        let (&start, coverage) = entries.find(|(_, coverage)| !coverage.has(part))?;
        let end = entries.next().map_or(blocks.end, |(&end, _)| end);
        let missing = coverage.gaps(part).into_iter().next()?;
        Some((start.max(blocks.start)..end, missing))
    }

    pub fn has_any(&self, blocks: Range<usize>, part: &KvExtent) -> bool {
        self.over(blocks).any(|coverage| coverage.has_any(part))
    }

    fn at(&self, position: usize) -> (&usize, &Coverage) {
        let entry = self.0.range(..=position).next_back();
        entry.expect("there is an entry for position 0")
    }

    fn over(&self, blocks: Range<usize>) -> impl Iterator<Item = &Coverage> {
        let entries = self.0.range(*self.at(blocks.start).0..blocks.end);
        let entries = entries.filter(move |_| !blocks.is_empty());
        entries.map(|(_, coverage)| coverage)
    }
}

fn entry(whole: &KvExtent, layer: usize, head: usize) -> usize {
    (layer - whole.layers.start) * whole.heads.len() + head - whole.heads.start
}

fn entries(whole: &KvExtent, part: &KvExtent) -> impl Iterator<Item = usize> {
    let heads = || part.heads.clone();
    let row = move |layer| heads().map(move |head| entry(whole, layer, head));
    part.layers.clone().flat_map(row)
}
