//! Who holds each block of a pool.

use std::collections::btree_map::{BTreeMap, Entry};

use super::budget::zeroed;
use super::disjoint::Span;
use super::queue::Queue;
use super::selection::Selection;
use crate::error::{Error, ErrorKind, Result};

/// Marks the count of a block that a lease may write. Cutting or joining counts it twice for a moment.
const EXCLUSIVE: u32 = 1 << 31;

#[derive(Debug)]
pub(crate) struct Table {
    /// How many leases and pieces hold each block.
    holders: Vec<u32>,
    /// The `clock` when each block was last taken to write, plus 1 if the pool chose it.
    written: Vec<u64>,
    /// The `clock` when a weak lease last wanted each block's contents, or 0. Made on first use.
    wanted: Vec<u64>,
    /// The free blocks whose contents are wanted, by that time.
    cached: BTreeMap<u64, u32>,
    /// Goes up by 2.
    clock: u64,
    /// The pieces among each block's holders.
    windows: BTreeMap<u32, Vec<Claim>>,
    free: usize,
    /// Where the search for free blocks goes on.
    cursor: usize,
    pub queue: Queue,
    /// The exports through which a peer may still write, and the leases that have lent slices.
    /// One of the two is always 0.
    pub writers: usize,
    pub lenders: usize,
}

/// What a piece holds of one block.
#[derive(Debug)]
struct Claim {
    name: u64,
    writes: bool,
    span: Span,
}

impl Table {
    pub fn new(blocks: usize) -> Result<Self> {
        Ok(Self {
            holders: zeroed(blocks, "for the table of blocks")?,
            written: zeroed(blocks, "for the table of blocks")?,
            wanted: Vec::new(),
            cached: BTreeMap::new(),
            clock: 0,
            windows: BTreeMap::new(),
            free: blocks,
            cursor: 0,
            queue: Queue::default(),
            writers: 0,
            lenders: 0,
        })
    }

    pub fn free(&self) -> usize {
        self.free
    }

    pub fn held(&self) -> usize {
        self.holders.len() - self.free
    }

    /// Notes that a weak lease wants these held blocks' contents, the first most, and gives the time.
    pub fn want(&mut self, ids: impl DoubleEndedIterator<Item = u32>) -> u64 {
        if self.wanted.is_empty() {
            // With no memory for this, blocks are reserved in any order.
            self.wanted = zeroed(self.holders.len(), "").unwrap_or_default();
        }
        let is_kept = !self.wanted.is_empty();
        for id in ids.rev().filter(|_| is_kept) {
            self.clock += 2;
            self.wanted[id as usize] = self.clock;
        }
        self.clock
    }

    /// When the block's contents were last wanted, if it still has them. It changes only while held.
    fn wanted_at(&self, id: u32) -> Option<u64> {
        let at = *self.wanted.get(id as usize)?;
        (at > self.written[id as usize]).then_some(at)
    }

    /// Takes all of `ids` or none.
    pub fn acquire(
        &mut self,
        ids: impl Iterator<Item = u32> + Clone,
        exclusive: bool,
    ) -> Result<()> {
        let is_written = |&id: &u32| self.claims(id).iter().any(|claim| claim.writes);
        if !self.windows.is_empty()
            && let Some(id) = ids.clone().find(is_written)
        {
            return Err(leased(id));
        }
        self.hold(ids.clone(), exclusive)?;
        if exclusive {
            self.stamp(ids, false);
        }
        Ok(())
    }

    /// Takes the selection's window of all its blocks or of none, and names it. If it `writes`, its
    /// blocks are distinct.
    pub fn acquire_window(&mut self, selection: &Selection, writes: bool) -> Result<u64> {
        let spans = || selection.ids().zip(Span::of_each_block(selection));
        for (id, span) in spans() {
            let claims = self.claims(id);
            if writes && self.holders[id as usize] as usize > claims.len() {
                return Err(leased(id));
            }
            let mut rivals = claims.iter().filter(|claim| writes || claim.writes);
            if rivals.any(|rival| rival.span.meets(&span, selection.layout())) {
                let text = format!("the window overlaps another piece of block {id}");
                return Err(Error::new(ErrorKind::Busy, text));
            }
        }
        self.hold(selection.ids(), false)?;
        self.stamp(selection.ids().filter(|_| writes), false);
        let name = self.clock;
        for (id, span) in spans() {
            let claims = self.windows.entry(id).or_default();
            claims.push(Claim { name, writes, span });
        }
        Ok(name)
    }

    /// Comes just before the release of a piece's blocks.
    pub fn release_window(&mut self, ids: impl Iterator<Item = u32>, name: u64) {
        for id in ids {
            if let Entry::Occupied(mut claims) = self.windows.entry(id) {
                claims.get_mut().retain(|claim| claim.name != name);
                if claims.get().is_empty() {
                    claims.remove();
                }
            }
        }
    }

    fn claims(&self, id: u32) -> &[Claim] {
        self.windows.get(&id).map_or(&[], |claims| claims)
    }

    /// Like `acquire`, for blocks that nobody has been told of yet.
    pub fn hold(&mut self, ids: impl Iterator<Item = u32> + Clone, exclusive: bool) -> Result<()> {
        for (taken, id) in ids.clone().enumerate() {
            let holders = &mut self.holders[id as usize];
            if *holders >= if exclusive { 1 } else { EXCLUSIVE / 2 } {
                self.release(ids.take(taken));
                return Err(match self.holders[id as usize] {
                    0 => Error::new(
                        ErrorKind::InvalidInput,
                        format!("block {id} is named twice in one lease"),
                    ),
                    _ => leased(id),
                });
            }
            let was_free = *holders == 0;
            *holders += if exclusive { EXCLUSIVE + 1 } else { 1 };
            if was_free {
                self.free -= 1;
                self.wanted_at(id).map(|at| self.cached.remove(&at));
            }
        }
        Ok(())
    }

    /// Counts one more holder of blocks that the caller holds, in the same way.
    pub fn hold_again(&mut self, ids: impl Iterator<Item = u32> + Clone) -> Result<()> {
        let is_full = |&id: &u32| self.holders[id as usize] & (EXCLUSIVE / 2) != 0;
        if let Some(id) = ids.clone().find(is_full) {
            return Err(leased(id));
        }
        ids.for_each(|id| self.holders[id as usize] += 1);
        Ok(())
    }

    pub fn release(&mut self, ids: impl Iterator<Item = u32>) {
        for id in ids {
            let holders = &mut self.holders[id as usize];
            *holders -= 1;
            if *holders & !EXCLUSIVE == 0 {
                *holders = 0;
                self.free += 1;
                self.wanted_at(id).map(|at| self.cached.insert(at, id));
            }
        }
    }

    pub fn downgrade(&mut self, ids: impl Iterator<Item = u32>) {
        ids.for_each(|id| self.holders[id as usize] &= !EXCLUSIVE);
    }

    /// Lets the only holder of these blocks write them. Returns whether it is the only one.
    pub fn upgrade(&mut self, ids: impl Iterator<Item = u32> + Clone) -> bool {
        let is_alone = ids.clone().all(|id| self.holders[id as usize] == 1);
        self.clock += 2;
        for id in ids.filter(|_| is_alone).map(|id| id as usize) {
            self.holders[id] |= EXCLUSIVE;
            self.written[id] = self.clock + self.written[id] % 2;
        }
        is_alone
    }

    /// Notes that the blocks' contents may change, and whether the pool has `chosen` them.
    pub fn stamp(&mut self, ids: impl Iterator<Item = u32>, chosen: bool) {
        self.clock += 2;
        ids.for_each(|id| self.written[id as usize] = self.clock + u64::from(chosen));
    }

    /// Refuses blocks that have been taken to write since `time`.
    pub fn check_unchanged(&self, mut ids: impl Iterator<Item = u32>, time: u64) -> Result<()> {
        let changed = ids.find(|&id| self.written[id as usize] > time + 1);
        changed.map_or(Ok(()), |id| {
            let text = format!("block {id} has been reused");
            Err(Error::new(ErrorKind::Stale, text))
        })
    }

    /// Refuses blocks that the pool chose, whose ids say nothing of whose bytes they hold.
    pub fn check_named(&self, mut ids: impl Iterator<Item = u32>) -> Result<()> {
        let chosen = ids.find(|&id| self.written[id as usize] % 2 == 1);
        chosen.map_or(Ok(()), |id| {
            let text = format!(
                "block {id} was last reserved, so it may hold another request's bytes: clone its SharedLease, or keep a WeakLease"
            );
            Err(Error::new(ErrorKind::Stale, text))
        })
    }

    /// `count` of the free blocks, of which there are that many. Those whose contents a weak lease
    /// wants come last, and of them the least recently wanted first.
    pub fn find_free(&mut self, count: usize) -> Vec<u32> {
        let order = (self.cursor..self.holders.len()).chain(0..self.cursor);
        let is_spare = |&id: &u32| self.holders[id as usize] == 0 && self.wanted_at(id).is_none();
        let spare = order.map(|id| id as u32).filter(is_spare);
        let spare = spare.take(self.free - self.cached.len());
        let mut ids = Vec::with_capacity(count);
        ids.extend(spare.chain(self.cached.values().copied()).take(count));
        self.cursor = ids.last().map_or(self.cursor, |&last| last as usize + 1);
        ids
    }
}

fn leased(id: u32) -> Error {
    let text = format!(
        "block {id} is leased; a transfer in flight or in quarantine holds its lease too. To move several windows of a block at once, use Pool::piece"
    );
    Error::new(ErrorKind::Busy, text)
}
