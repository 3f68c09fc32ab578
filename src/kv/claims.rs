//! Who has pushed what under one key, so that two requests never blend into one reservation.
//!
//! A source is one set of blocks at one producer, or all the chunks that one producer pushes into a
//! group. Ranks and pipeline stages are sources that never push the same layer and head, of any
//! block. Two that do are rivals, such as a request and its retry.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::extent::{BlockCoverage, Coverage, KvExtent};
use super::limits::at_most;
use super::message::{Placement, Pushed};
use crate::{Error, ErrorKind, Result};

const MAX_SOURCES: usize = 1024;

/// It outlasts a reservation that fails, whose producers may still be pushing.
#[derive(Default)]
pub(super) struct Claims(Vec<Source>);

/// Why a push is not read.
pub(super) enum Conflict {
    /// The reservation goes on without it.
    Repeat(Error),
    /// The reservation cannot succeed.
    Fatal(Error),
}

struct Source {
    id: u64,
    producer: u64,
    group: usize,
    /// The layers and heads of all that it has pushed, taken or not.
    pushed: Coverage,
    /// The same block by block, and the id that came last for each position.
    chunks: (BlockCoverage, HashMap<usize, u32>),
    /// Whether a chunk came twice from different blocks, so that the rest may be of either request.
    is_mixed: bool,
    /// What the open reservation has taken, if anything.
    taken: Option<BlockCoverage>,
}

impl Claims {
    /// A new reservation has taken nothing.
    pub fn reopen(&mut self) {
        self.0.iter_mut().for_each(|source| source.taken = None);
    }

    /// Gives what `producer` pushes, which lies within this side's `shard`, to its source, unless
    /// that or a rival was there first.
    pub fn claim(
        &mut self,
        shard: &KvExtent,
        producer: u64,
        push: &Pushed,
    ) -> Result<(), Conflict> {
        let index = self.find(shard, producer, push).map_err(Conflict::Fatal)?;
        self.0[index].record(push);
        // Nothing tells which of a producer's requests its blocks in another group belong to.
        let source = &self.0[index];
        let is_kin = |other: &&Source| {
            other.id == source.id || (other.producer == producer && other.group != source.group)
        };
        let kin = || self.0.iter().filter(is_kin);
        let is_contested = kin().any(|each| self.0.iter().any(|other| other.rivals(each)));
        let has_taken = kin().any(|each| each.taken.is_some());
        let error = |kind, what| {
            let KvExtent { layers, heads } = &push.extent;
            let text = format!(
                "cannot take layers {layers:?} and heads {heads:?}: {what}; give each request and each retry its own key"
            );
            Error::new(kind, text)
        };
        let repeat = |what| Err(Conflict::Repeat(error(ErrorKind::Busy, what)));
        if (is_contested && has_taken) || kin().any(|each| each.is_mixed) {
            let what = "the blocks hold parts of two requests that share a key";
            return Err(Conflict::Fatal(error(ErrorKind::Mismatch, what)));
        }
        if is_contested {
            return repeat("another request is being pushed under this key");
        }
        let taken = &mut self.0[index].taken;
        let taken = taken.get_or_insert_with(|| BlockCoverage::new(shard));
        if taken.has_any(push.positions(), &push.extent) {
            return repeat("some have been pushed already");
        }
        taken.add(push.positions(), &push.extent);
        Ok(())
    }

    /// Finds the source of a push, or makes it and room for it.
    fn find(&mut self, shard: &KvExtent, producer: u64, push: &Pushed) -> Result<usize> {
        let mut hasher = DefaultHasher::new();
        let whole = (push.placement == Placement::Whole).then_some(&push.blocks);
        (producer, push.group, whole).hash(&mut hasher);
        let id = hasher.finish();
        if let Some(index) = self.0.iter().position(|source| source.id == id) {
            return Ok(index);
        }
        if self.0.len() == MAX_SOURCES
            && let Some(idle) = self.0.iter().position(|source| source.taken.is_none())
        {
            self.0.remove(idle);
        }
        at_most("the number of leases pushed", self.0.len() + 1, MAX_SOURCES)?;
        self.0.push(Source {
            id,
            producer,
            group: push.group,
            pushed: Coverage::new(shard),
            chunks: (BlockCoverage::new(shard), HashMap::new()),
            is_mixed: false,
            taken: None,
        });
        Ok(self.0.len() - 1)
    }
}

impl Source {
    fn record(&mut self, push: &Pushed) {
        self.pushed.add(&push.extent);
        if push.placement == Placement::Whole {
            return;
        }
        let (seen, ids) = &mut self.chunks;
        for (position, &id) in push.positions().zip(push.blocks.iter()) {
            let has_moved = ids.insert(position, id).is_some_and(|last| last != id);
            self.is_mixed |= has_moved && seen.has_any(position..position + 1, &push.extent);
        }
        seen.add(push.positions(), &push.extent);
    }

    /// Whether the reservation holds blocks of this source that keep `other` out.
    fn rivals(&self, other: &Self) -> bool {
        self.id != other.id
            && self.group == other.group
            && self.taken.is_some()
            && self.pushed.overlaps(&other.pushed)
    }
}
