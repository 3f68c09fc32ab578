use std::collections::BTreeMap;
use std::task::Waker;

use crate::error::{Error, ErrorKind, Result};

const EXCLUSIVE: u32 = u32::MAX;

/// Who holds each block of a pool, and who waits for free ones.
#[derive(Debug)]
pub(crate) struct Table {
    /// 0 for a free block, `EXCLUSIVE`, or the number of shared leases.
    holders: Vec<u32>,
    free: usize,
    /// Where the search for free blocks goes on.
    cursor: usize,
    /// By ticket. Only the first is served, so a large request is not starved by small ones.
    waiters: BTreeMap<u64, Waker>,
    next_ticket: u64,
}

impl Table {
    pub fn new(blocks: usize) -> Self {
        Self {
            holders: vec![0; blocks],
            free: blocks,
            cursor: 0,
            waiters: BTreeMap::new(),
            next_ticket: 0,
        }
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// Takes all of `ids` or none.
    pub fn acquire(
        &mut self,
        ids: impl Iterator<Item = u32> + Clone,
        exclusive: bool,
    ) -> Result<()> {
        for (taken, id) in ids.clone().enumerate() {
            let holders = &mut self.holders[id as usize];
            if *holders >= if exclusive { 1 } else { EXCLUSIVE - 1 } {
                self.release(ids.take(taken));
                return Err(match self.holders[id as usize] {
                    0 => Error::new(
                        ErrorKind::InvalidInput,
                        format!("block {id} is named twice in one lease"),
                    ),
                    _ => Error::new(
                        ErrorKind::Busy,
                        format!(
                            "block {id} is leased; a transfer in flight or in quarantine holds its lease too"
                        ),
                    ),
                });
            }
            self.free -= usize::from(*holders == 0);
            *holders = if exclusive { EXCLUSIVE } else { *holders + 1 };
        }
        Ok(())
    }

    pub fn release(&mut self, ids: impl Iterator<Item = u32>) {
        for id in ids {
            let holders = &mut self.holders[id as usize];
            *holders = if *holders == EXCLUSIVE {
                0
            } else {
                *holders - 1
            };
            self.free += usize::from(*holders == 0);
        }
    }

    pub fn downgrade(&mut self, ids: impl Iterator<Item = u32>) {
        ids.for_each(|id| self.holders[id as usize] = 1);
    }

    /// Finds `count` free blocks, if there are that many and nobody is ahead of `ticket`.
    pub fn find_free(&mut self, count: usize, ticket: Option<u64>) -> Option<Vec<u32>> {
        if count > self.free || self.waiters.keys().next().copied() != ticket {
            return None;
        }
        let order = (self.cursor..self.holders.len()).chain(0..self.cursor);
        let mut ids = Vec::with_capacity(count);
        ids.extend(
            order
                .filter(|&id| self.holders[id] == 0)
                .take(count)
                .map(|id| id as u32),
        );
        self.cursor = ids.last().map_or(self.cursor, |&last| last as usize + 1);
        Some(ids)
    }

    /// Joins the queue or renews a place in it. Returns the waker replaced, to drop unlocked.
    pub fn wait(&mut self, ticket: &mut Option<u64>, waker: Waker) -> Option<Waker> {
        self.next_ticket += 1;
        self.waiters
            .insert(*ticket.get_or_insert(self.next_ticket), waker)
    }

    pub fn leave(&mut self, ticket: u64) -> Option<Waker> {
        self.waiters.remove(&ticket)
    }

    pub fn first_waiter(&self) -> Option<Waker> {
        self.waiters.values().next().cloned()
    }
}
