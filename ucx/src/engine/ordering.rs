//! What orders the operations of one connection: flushes after puts, fences, and the credit and
//! bursts of sends.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use super::slab::Id;

/// One short send in so many is timed, while the worker takes no turn. A burst takes two.
const TIMED: u32 = if cfg!(sim) { 2 } else { 16 };
/// In a burst, the caller spends at least one part in so many of its time on sending.
const SHARE: u32 = 3;

/// The puts that have been posted, each with the number of the flush that shows its arrival.
///
/// Flushes may complete in any order. But once `n` have, one of them is the `n`th or a later one.
#[derive(Default)]
pub(crate) struct Flushes {
    puts: VecDeque<(u64, Id)>,
    /// The last of those, which no flush follows yet.
    unflushed: usize,
    posted: u64,
    completed: u64,
}

/// The operations with a key. UCX's own fence would order only the native requests posted so far.
#[derive(Default)]
pub(crate) struct Fences {
    /// Those that are before the first fence.
    running: usize,
    /// Operations, and `None` for a fence, which is what it starts with.
    held: VecDeque<Option<Id>>,
}

/// The room in the peer's receive queue, and the sends that wait for more.
#[derive(Default)]
pub(crate) struct Credit {
    /// One message may overdraw it.
    bytes: i64,
    blocked: VecDeque<Id>,
}

/// The short messages that were sent since the worker's last turn: see `burst`.
#[derive(Default)]
pub(crate) struct Burst {
    turn: u64,
    untimed: u32,
    /// When the last timed send ended, and how long it took.
    timed: Option<(Instant, Duration)>,
    /// The most bytes in `batch`, which has that capacity. It is 0 unless a burst has begun.
    pub limit: usize,
    pub batch: Vec<u8>,
}

impl Flushes {
    /// Makes a put wait for the next flush. Says whether it is the first to.
    #[inline]
    pub fn join(&mut self, put: Id) -> bool {
        self.puts.push_back((self.posted + 1, put));
        self.unflushed += 1;
        self.unflushed == 1
    }

    /// The number of puts that no flush follows.
    #[inline]
    pub fn owed(&self) -> usize {
        self.unflushed
    }

    /// The puts that no flush follows.
    pub fn unflushed(&self) -> impl Iterator<Item = Id> {
        (self.puts.range(self.puts.len() - self.unflushed..)).map(|&(_, put)| put)
    }

    /// Takes the last of them out, since none ever will.
    pub fn pop_unflushed(&mut self) -> Option<Id> {
        self.unflushed = self.unflushed.checked_sub(1)?;
        self.puts.pop_back().map(|(_, put)| put)
    }

    #[inline]
    pub fn post(&mut self) {
        self.posted += 1;
        self.unflushed = 0;
    }

    #[inline]
    pub fn complete(&mut self) {
        self.completed += 1;
    }

    /// The next put whose flush has completed.
    #[inline]
    pub fn pop_flushed(&mut self) -> Option<Id> {
        self.puts.front().filter(|put| put.0 <= self.completed)?;
        self.puts.pop_front().map(|(_, put)| put)
    }
}

impl Fences {
    pub fn add_fence(&mut self) {
        if self.running > 0 && self.held.back() != Some(&None) {
            self.held.push_back(None);
        }
    }

    #[inline]
    pub fn running(&self) -> usize {
        self.running
    }

    #[inline]
    pub fn holds_back(&self) -> bool {
        !self.held.is_empty()
    }

    /// Takes a new operation, and says whether it may start.
    #[inline(always)]
    pub fn enter(&mut self, id: Id) -> bool {
        let may_start = !self.holds_back();
        match may_start {
            true => self.running += 1,
            false => self.held.push_back(Some(id)),
        }
        may_start
    }

    /// The same, where nothing is held back.
    #[inline(always)]
    pub fn enter_unfenced(&mut self) {
        self.running += 1;
    }

    /// An operation that had started has settled.
    #[inline]
    pub fn leave(&mut self) {
        self.running -= 1;
    }

    /// Takes out what follows the next fence after a failed operation, which had started or else
    /// was `withheld`.
    pub fn cancel_after(&mut self, withheld: Option<Id>) -> Vec<Id> {
        let mut start = 0;
        if withheld.is_some() {
            let Some(place) = self.held.iter().position(|&each| each == withheld) else {
                return Vec::new();
            };
            self.held.remove(place);
            start = place + self.held.range(place..).map_while(|&each| each).count();
        }
        let had_fence = start < self.held.len();
        let cancelled = self.held.drain(start..).flatten().collect();
        // Later operations must still not pass those that are left.
        if had_fence {
            self.add_fence();
        }
        cancelled
    }

    /// Gives `start` each operation that no fence holds back any more.
    pub fn release(&mut self, mut start: impl FnMut(Id)) {
        while self.running == 0 && self.held.pop_front().is_some() {
            while let Some(&Some(next)) = self.held.front() {
                self.held.pop_front();
                self.running += 1;
                start(next);
            }
        }
    }
}

impl Credit {
    /// Adds what the peer has granted, and returns the send that is next.
    pub fn add(&mut self, bytes: u64) -> Option<Id> {
        self.bytes = self.bytes.saturating_add_unsigned(bytes);
        self.blocked.front().copied()
    }

    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_sub_unsigned(bytes as u64);
    }

    /// Whether a new send, or the blocked one `me`, may go.
    #[inline]
    pub fn admits(&self, me: Option<Id>) -> bool {
        self.bytes > 0 && (self.blocked.front()).is_none_or(|&first| Some(first) == me)
    }

    pub fn block(&mut self, send: Id) {
        self.blocked.push_back(send);
    }

    /// Takes a send out of the queue, and returns the one that is next.
    pub fn unblock(&mut self, send: Id) -> Option<Id> {
        let place = self.blocked.iter().position(|&other| other == send)?;
        self.blocked.remove(place);
        self.blocked.front().copied()
    }

    /// Forgets the sends of a connection that has ended.
    pub fn clear(&mut self) {
        drop(mem::take(self));
    }
}

impl Burst {
    /// Counts a short send after the worker's `turn`, and says whether it is one to be timed.
    #[inline(always)]
    pub fn count(&mut self, turn: u64) -> bool {
        if mem::replace(&mut self.turn, turn) != turn {
            (self.untimed, self.timed) = (0, None);
        }
        self.untimed += 1;
        self.untimed >= TIMED
    }

    /// Whether the send that is being made is to be timed. It says so once.
    pub fn takes_time(&mut self) -> bool {
        let is_due = self.untimed >= TIMED;
        if is_due {
            self.untimed = 0;
        }
        is_due
    }

    /// Takes the times of a send, and says whether the caller has done little else since the last.
    pub fn is_dense(&mut self, started: Instant, ended: Instant) -> bool {
        let took = ended - started;
        // The shorter of the two, since either may have been interrupted.
        (self.timed.replace((ended, took)))
            .is_some_and(|(since, other)| started - since <= took.min(other) * (TIMED * SHARE))
    }

    /// Starts a batch, if there is memory for one.
    pub fn begin(&mut self, limit: usize) {
        let has_room = self.batch.try_reserve_exact(limit).is_ok();
        self.limit = if has_room { limit } else { 0 };
    }

    /// Says whether it has left a batch to send.
    #[inline]
    pub fn end(&mut self) -> bool {
        mem::take(&mut self.limit) > 0 && !self.batch.is_empty()
    }
}
