//! Who has pushed what under one key, so that two requests never blend into one reservation.
//!
//! A source is one set of blocks at one producer. Ranks and pipeline stages are sources that never
//! push the same layer and head. Two that do are rivals, such as a request and its retry.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::extent::{Coverage, KvExtent};
use super::limits::at_most;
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
    /// All that it has pushed, taken or not.
    pushed: Coverage,
    /// What the open reservation has taken, if anything.
    taken: Option<Coverage>,
}

pub(super) fn source_id(incarnation: u64, blocks: &[u32]) -> u64 {
    let mut hasher = DefaultHasher::new();
    (incarnation, blocks).hash(&mut hasher);
    hasher.finish()
}

impl Claims {
    /// A new reservation has taken nothing.
    pub fn reopen(&mut self) {
        self.0.iter_mut().for_each(|source| source.taken = None);
    }

    /// Gives `part` of this side's `shard` to the source `id`, unless it or a rival was there first.
    pub fn claim(&mut self, shard: &KvExtent, id: u64, part: &KvExtent) -> Result<(), Conflict> {
        let mut source = self.remove(shard, id).map_err(Conflict::Fatal)?;
        source.pushed.add(part);
        let is_rival =
            |other: &Source| other.taken.is_some() && other.pushed.overlaps(&source.pushed);
        let error = |kind, what| {
            let KvExtent { layers, heads } = part;
            let text = format!(
                "cannot take layers {layers:?} and heads {heads:?}: {what}; give each request and each retry its own key"
            );
            Error::new(kind, text)
        };
        let repeat = |what| Err(Conflict::Repeat(error(ErrorKind::Busy, what)));
        let outcome = match (self.0.iter().any(is_rival), &mut source.taken) {
            (true, Some(_)) => {
                let what = "the blocks hold parts of two requests that share a key";
                Err(Conflict::Fatal(error(ErrorKind::Mismatch, what)))
            }
            (true, None) => repeat("another request is being pushed under this key"),
            (false, Some(taken)) if taken.has_any(part) => repeat("some have been pushed already"),
            (false, taken) => {
                taken.get_or_insert_with(|| Coverage::new(shard)).add(part);
                Ok(())
            }
        };
        self.0.push(source);
        outcome
    }

    /// Takes a source out of the list, or makes it and room for it.
    fn remove(&mut self, shard: &KvExtent, id: u64) -> Result<Source> {
        if let Some(index) = self.0.iter().position(|source| source.id == id) {
            return Ok(self.0.remove(index));
        }
        if self.0.len() == MAX_SOURCES
            && let Some(idle) = self.0.iter().position(|source| source.taken.is_none())
        {
            self.0.remove(idle);
        }
        at_most("the number of leases pushed", self.0.len() + 1, MAX_SOURCES)?;
        Ok(Source {
            id,
            pushed: Coverage::new(shard),
            taken: None,
        })
    }
}
