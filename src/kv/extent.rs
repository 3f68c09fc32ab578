//! Sets of layers and heads.

use std::ops::Range;

use memory::engine::wire::codec;

use crate::{Error, ErrorKind, Result};

/// The layers and heads that a transfer covers, numbered as in the whole model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub layers: Range<usize>,
    pub heads: Range<usize>,
}

codec!(struct Extent { layers, heads });

/// Which layers and heads of an extent have been covered. The parts that its methods take lie
/// within that extent.
#[derive(Clone)]
pub(super) struct Coverage {
    extent: Extent,
    covered: Vec<bool>,
}

impl Extent {
    /// The same layers, and of the heads only those in `shard`. It is an error if none is.
    pub fn shared_with(&self, shard: Range<usize>) -> Result<Self> {
        let heads = self.heads.start.max(shard.start)..self.heads.end.min(shard.end);
        if heads.is_empty() {
            return Err(Error::new(
                ErrorKind::Mismatch,
                format!("heads {:?} and {shard:?} have none in common", self.heads),
            ));
        }
        Ok(Self {
            layers: self.layers.clone(),
            heads,
        })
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
                return Err(Error::new(
                    ErrorKind::OutOfRange,
                    format!("{name} {inner:?} must be some of {outer:?}"),
                ));
            }
        }
        Ok(())
    }
}

impl Coverage {
    pub fn new(extent: &Extent) -> Self {
        Self {
            extent: extent.clone(),
            covered: vec![false; extent.layers.len() * extent.heads.len()],
        }
    }

    pub fn add(&mut self, part: &Extent) {
        for entry in entries(&self.extent, part) {
            self.covered[entry] = true;
        }
    }

    pub fn has(&self, part: &Extent) -> bool {
        entries(&self.extent, part).all(|entry| self.covered[entry])
    }

    pub fn has_any(&self, part: &Extent) -> bool {
        entries(&self.extent, part).any(|entry| self.covered[entry])
    }

    /// `other` is of the same extent.
    pub fn overlaps(&self, other: &Self) -> bool {
        std::iter::zip(&self.covered, &other.covered).any(|(&ours, &theirs)| ours && theirs)
    }

    /// What is not covered of `part`, as extents that do not overlap.
    pub fn gaps(&self, part: &Extent) -> Vec<Extent> {
        let mut gaps = Vec::<Extent>::new();
        for layer in part.layers.clone() {
            let is_covered = |head| self.covered[entry(&self.extent, layer, head)];
            let mut rest = part.heads.clone();
            while let Some(first) = rest.find(|&head| !is_covered(head)) {
                let heads = first
                    ..rest
                        .find(|&head| is_covered(head))
                        .unwrap_or(part.heads.end);
                let continues = |gap: &&mut Extent| gap.layers.end == layer && gap.heads == heads;
                match gaps.iter_mut().rfind(continues) {
                    Some(gap) => gap.layers.end += 1,
                    None => gaps.push(Extent {
                        layers: layer..layer + 1,
                        heads,
                    }),
                }
            }
        }
        gaps
    }
}

fn entry(whole: &Extent, layer: usize, head: usize) -> usize {
    (layer - whole.layers.start) * whole.heads.len() + head - whole.heads.start
}

fn entries(whole: &Extent, part: &Extent) -> impl Iterator<Item = usize> {
    let row = move |layer| {
        part.heads
            .clone()
            .map(move |head| entry(whole, layer, head))
    };
    part.layers.clone().flat_map(row)
}
