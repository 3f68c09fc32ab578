//! Sets of layers and heads.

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
#[derive(Clone)]
pub(super) struct Coverage {
    extent: KvExtent,
    covered: Vec<bool>,
}

impl KvExtent {
    /// The same layers, and of the heads only those in `shard`. It is an error if none is.
    pub fn shared_with(&self, shard: Range<usize>) -> Result<Self> {
        let heads = self.heads.start.max(shard.start)..self.heads.end.min(shard.end);
        if heads.is_empty() {
            let text = format!("heads {:?} and {shard:?} have none in common", self.heads);
            return Err(Error::new(ErrorKind::Mismatch, text));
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
                let text = format!("{name} {inner:?} must be some of {outer:?}");
                return Err(Error::new(ErrorKind::OutOfRange, text));
            }
        }
        Ok(())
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

fn entry(whole: &KvExtent, layer: usize, head: usize) -> usize {
    (layer - whole.layers.start) * whole.heads.len() + head - whole.heads.start
}

fn entries(whole: &KvExtent, part: &KvExtent) -> impl Iterator<Item = usize> {
    let heads = || part.heads.clone();
    let row = move |layer| heads().map(move |head| entry(whole, layer, head));
    part.layers.clone().flat_map(row)
}
