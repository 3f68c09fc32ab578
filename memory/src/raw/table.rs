use std::collections::btree_map::{BTreeMap, Entry};
use std::task::Waker;

use super::budget::zeroed;
use super::disjoint::Span;
use super::selection::Selection;
use crate::error::{Error, ErrorKind, Result};

const EXCLUSIVE: u32 = u32::MAX;

/// Who holds each block of a pool, and who waits for free ones.
#[derive(Debug)]
pub(crate) struct Table {
    /// 0 for a free block, `EXCLUSIVE`, or the number of shared leases and pieces.
    holders: Vec<u32>,
    /// The pieces among each block's holders.
    windows: BTreeMap<u32, Vec<Claim>>,
    free: usize,
    /// Where the search for free blocks goes on.
    cursor: usize,
    /// By ticket. Only the first is served, so a large request is not starved by small ones.
    waiters: BTreeMap<u64, (usize, Waker)>,
    /// By ticket, blocks set aside for a waiter that has yet to be polled. The queue moves on
    /// without that poll, so a future that is forgotten or left idle stalls nobody.
    granted: BTreeMap<u64, Vec<u32>>,
    next_ticket: u64,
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
            windows: BTreeMap::new(),
            free: blocks,
            cursor: 0,
            waiters: BTreeMap::new(),
            granted: BTreeMap::new(),
            next_ticket: 0,
        })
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
        let is_written = |&id: &u32| self.claims(id).iter().any(|claim| claim.writes);
        if !self.windows.is_empty()
            && let Some(id) = ids.clone().find(is_written)
        {
            return Err(leased(id));
        }
        self.hold(ids, exclusive)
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
        self.next_ticket += 1;
        let name = self.next_ticket;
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

    fn hold(&mut self, ids: impl Iterator<Item = u32> + Clone, exclusive: bool) -> Result<()> {
        for (taken, id) in ids.clone().enumerate() {
            let holders = &mut self.holders[id as usize];
            if *holders >= if exclusive { 1 } else { EXCLUSIVE - 1 } {
                self.release(ids.take(taken));
                return Err(match self.holders[id as usize] {
                    0 => Error::new(
                        ErrorKind::InvalidInput,
                        format!("block {id} is named twice in one lease"),
                    ),
                    _ => leased(id),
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

    /// Finds `count` blocks for the caller to acquire before it unlocks: those granted to
    /// `ticket`, or free ones if nobody is ahead of it.
    pub fn claim(&mut self, count: usize, ticket: Option<u64>) -> Option<Vec<u32>> {
        if let Some(ids) = ticket.and_then(|ticket| self.take_grant(ticket)) {
            return Some(ids);
        }
        let first = self.waiters.keys().next().copied();
        (count <= self.free && first == ticket).then(|| self.find_free(count))
    }

    /// Joins the queue or renews a place in it. Returns the waker replaced, to drop unlocked.
    pub fn wait(&mut self, ticket: &mut Option<u64>, count: usize, waker: Waker) -> Option<Waker> {
        self.next_ticket += 1;
        let ticket = *ticket.get_or_insert(self.next_ticket);
        Some(self.waiters.insert(ticket, (count, waker))?.1)
    }

    /// Gives up a place or a grant. Returns its waker, to drop unlocked.
    pub fn leave(&mut self, ticket: u64) -> Option<Waker> {
        self.take_grant(ticket);
        Some(self.waiters.remove(&ticket)?.1)
    }

    /// Sets blocks aside for the first waiter, if enough are free. Returns its waker, to wake
    /// unlocked.
    pub fn grant(&mut self) -> Option<Waker> {
        let first = self.waiters.first_entry();
        let first = first.filter(|first| first.get().0 <= self.free)?;
        let (ticket, (count, waker)) = first.remove_entry();
        let ids = self.find_free(count);
        ids.iter()
            .for_each(|&id| self.holders[id as usize] = EXCLUSIVE);
        self.free -= count;
        self.granted.insert(ticket, ids);
        Some(waker)
    }

    /// Frees the blocks granted to `ticket`, and returns them.
    fn take_grant(&mut self, ticket: u64) -> Option<Vec<u32>> {
        let ids = self.granted.remove(&ticket)?;
        self.release(ids.iter().copied());
        Some(ids)
    }

    fn find_free(&mut self, count: usize) -> Vec<u32> {
        let order = (self.cursor..self.holders.len()).chain(0..self.cursor);
        let free = order.filter(|&id| self.holders[id] == 0);
        let mut ids = Vec::with_capacity(count);
        ids.extend(free.take(count).map(|id| id as u32));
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
