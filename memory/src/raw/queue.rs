//! Who waits for a pool's free blocks, or for the readers of some to go.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::iter::successors;
use std::task::{Poll, Waker};

use super::raw_lease::RawLease;
use super::raw_pool::RawPool;
use super::table::Table;
use crate::error::{Error, ErrorKind, Result};

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// By ticket, so oldest first.
    waiters: BTreeMap<u64, (Demand, Waker)>,
    /// The count and ticket of each waiter that may pass the first.
    passing: BTreeSet<(usize, u64)>,
    /// The tickets of the leases that wait to grow, and the blocks that they hold in all.
    growing: BTreeSet<u64>,
    growing_holds: usize,
    /// By ticket, the blocks set aside for a waiter that has yet to be polled, or its refusal. The
    /// queue moves on without that poll, so a future that is forgotten or left idle stalls nobody.
    answers: BTreeMap<u64, Result<Vec<u32>>>,
    /// By ticket, the shared leases that wait to be alone and have not been woken, and the blocks
    /// of all that wait.
    upgrades: BTreeMap<u64, Waker>,
    upgrading: BTreeSet<u32>,
    next_ticket: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub count: usize,
    /// The blocks of the lease that is to grow.
    pub holds: Option<usize>,
}

/// A place in the queue, given up when it is dropped.
struct Place {
    pool: RawPool,
    ticket: u64,
    upgrading: Vec<u32>,
}

impl Demand {
    /// Whether it may be a running request's, which frees nothing until it is served.
    fn passes(&self) -> bool {
        self.holds.is_some() || self.count <= 1
    }
}

impl Queue {
    fn join(&mut self, ticket: u64, demand: Demand) {
        self.waiters.insert(ticket, (demand, Waker::noop().clone()));
        (self.passing).extend(demand.passes().then_some((demand.count, ticket)));
        self.growing.extend(demand.holds.map(|_| ticket));
        self.growing_holds += demand.holds.unwrap_or(0);
    }

    fn leave(&mut self, ticket: u64) -> Option<Waker> {
        let (demand, waker) = self.waiters.remove(&ticket)?;
        self.passing.remove(&(demand.count, ticket));
        self.growing.remove(&ticket);
        self.growing_holds -= demand.holds.unwrap_or(0);
        Some(waker)
    }

    /// The count and ticket of the first waiter if it fits, or else of the oldest that passes and fits.
    fn next_served(&self, free: usize) -> Option<(usize, u64)> {
        let (&ticket, (first, _)) = self.waiters.first_key_value()?;
        if first.count <= free {
            return Some((first.count, ticket));
        }
        let oldest_from = |count| self.passing.range((count, 0)..).next().copied();
        successors(oldest_from(0), |&(count, _)| oldest_from(count + 1))
            .take_while(|&(count, _)| count <= free)
            .min_by_key(|&(_, ticket)| ticket)
    }
}

impl Table {
    /// Answers one waiter, if any can be, and returns its waker to wake unlocked.
    pub fn answer(&mut self) -> Option<Waker> {
        let (ticket, answer) = match self.queue.next_served(self.free()) {
            Some((count, ticket)) => {
                let ids = self.find_free(count);
                (ticket, self.hold(ids.iter().copied(), true).map(|()| ids))
            }
            None => {
                let text = "the pool is too full, and every lease of it waits to grow: drop one";
                (
                    self.deadlocked()?,
                    Err(Error::new(ErrorKind::LimitReached, text)),
                )
            }
        };
        self.queue.answers.insert(ticket, answer);
        self.queue.leave(ticket)
    }

    /// The latest lease that waits to grow, if only such leases hold blocks.
    fn deadlocked(&self) -> Option<u64> {
        let latest = self.queue.growing.last().copied();
        latest.filter(|_| self.queue.growing_holds == self.held())
    }

    /// The shared leases that should look again whether they are alone.
    pub fn take_upgrades(&mut self) -> impl Iterator<Item = Waker> + use<> {
        std::mem::take(&mut self.queue.upgrades).into_values()
    }

    /// Takes a waiter's answer. Its blocks are then free, for the caller to take before it unlocks.
    fn take_answer(&mut self, ticket: u64) -> Option<Result<Vec<u32>>> {
        let answer = self.queue.answers.remove(&ticket)?;
        self.release(answer.iter().flatten().copied());
        Some(answer)
    }
}

impl RawPool {
    /// Takes any `count` blocks that are free now, whoever waits.
    pub(crate) fn try_reserve(&self, count: usize) -> Result<RawLease> {
        self.check_demand(count)?;
        let mut table = self.table();
        if count > table.free() {
            let text = format!("{count} blocks are wanted, and {} are free", table.free());
            return Err(Error::new(ErrorKind::Busy, text));
        }
        let ids = table.find_free(count);
        self.take_chosen(&mut table, &ids)
    }

    /// Waits in the queue for blocks.
    pub(crate) async fn reserve(self, demand: Demand) -> Result<RawLease> {
        self.check_demand(demand.count.saturating_add(demand.holds.unwrap_or(0)))?;
        let (place, mut is_queued) = (self.place(), false);
        let Place { pool, ticket, .. } = &place;
        poll_fn(|context| {
            let waker = context.waker().clone();
            let mut table = pool.table();
            if !std::mem::replace(&mut is_queued, true) {
                table.queue.join(*ticket, demand);
                pool.serve_waiters(table);
                table = pool.table();
            }
            if let Some(answer) = table.take_answer(*ticket) {
                return Poll::Ready(pool.take_chosen(&mut table, &answer?));
            }
            let replaced = table.queue.waiters.insert(*ticket, (demand, waker));
            drop((table, replaced));
            Poll::Pending
        })
        .await
    }

    /// Waits until `lease`, which is a shared one of this pool, has become an exclusive one.
    pub(crate) async fn upgrade(self, lease: &RawLease) -> Result<()> {
        let mut place = self.place();
        {
            let (ids, queue) = (lease.selection().ids(), &mut place.pool.table().queue);
            if let Some(id) = ids.clone().find(|id| queue.upgrading.contains(id)) {
                let text = format!("another lease of block {id} waits to be its only one");
                return Err(Error::new(ErrorKind::Busy, text));
            }
            place.upgrading.extend(ids.clone());
            queue.upgrading.extend(ids);
        }
        poll_fn(|context| {
            let waker = context.waker().clone();
            let mut table = place.pool.table();
            if lease.upgrade(&mut table)? {
                return Poll::Ready(Ok(()));
            }
            let replaced = table.queue.upgrades.insert(place.ticket, waker);
            drop((table, replaced));
            Poll::Pending
        })
        .await
    }

    fn check_demand(&self, count: usize) -> Result<()> {
        let blocks = self.geometry().layout().blocks();
        if count > blocks {
            let text = format!("{count} blocks are wanted, and the pool has only {blocks}");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        self.check_writable()
    }

    fn take_chosen(&self, table: &mut Table, ids: &[u32]) -> Result<RawLease> {
        let lease = RawLease::acquire(self, table, self.geometry().blocks(ids)?, true)?;
        table.stamp(ids.iter().copied(), true);
        Ok(lease)
    }

    fn place(self) -> Place {
        let mut table = self.table();
        table.queue.next_ticket += 1;
        let ticket = table.queue.next_ticket;
        drop(table);
        Place {
            pool: self,
            ticket,
            upgrading: Vec::new(),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut table = self.pool.table();
        table.take_answer(self.ticket);
        let queue = &mut table.queue;
        let wakers = (
            queue.leave(self.ticket),
            queue.upgrades.remove(&self.ticket),
        );
        for id in &self.upgrading {
            queue.upgrading.remove(id);
        }
        self.pool.serve_waiters(table);
        drop(wakers);
    }
}
