//! The queues in which tagged messages and their receivers meet.

use std::collections::{BTreeMap, BTreeSet};

use super::message_queue::{QueuedMessage, Return};
use super::slab::Id;

/// Which messages are wanted, and the endpoint whose end fails the wait.
#[derive(Clone, Copy, Default)]
pub(crate) struct Filter {
    pub tag: u64,
    pub mask: u64,
    pub endpoint: Option<Id>,
}

#[derive(Default)]
pub(crate) struct Tags {
    /// By their numbers.
    messages: BTreeMap<u64, QueuedMessage>,
    /// The tag and number of each.
    numbers: BTreeSet<(u64, u64)>,
    /// By rank: the lowest is served first.
    receivers: BTreeMap<u64, (Id, Filter)>,
    /// The tag and rank of those that take one tag, and the ranks of the others.
    exact: BTreeSet<(u64, u64)>,
    masked: BTreeSet<u64>,
    joined: u64,
    pub probes: Vec<Id>,
    /// A message from no connection was dropped, and no receiver has been told.
    pub overflowed: bool,
    /// A plain peer has been lost, so part of a message may be queued.
    pub wary: bool,
}

impl Filter {
    fn takes(&self, tag: u64) -> bool {
        tag & self.mask == self.tag
    }

    fn is_exact(&self) -> bool {
        self.mask == u64::MAX
    }
}

impl Tags {
    pub fn push(&mut self, queued: QueuedMessage) {
        let number = queued.message.number;
        self.numbers.insert((queued.message.tag(), number));
        self.messages.insert(number, queued);
    }

    /// The oldest message for `filter` that would not overtake one of `returns`.
    pub fn peek(&self, filter: Filter, returns: &[Return]) -> Option<&QueuedMessage> {
        let is_next = |queued: &&QueuedMessage| {
            !returns.iter().any(|each| {
                each.source == queued.message.source
                    && each.tag.is_some_and(|tag| filter.takes(tag))
            })
        };
        if filter.is_exact() {
            let numbers = self.numbers.range((filter.tag, 0)..=(filter.tag, u64::MAX));
            numbers
                .map(|(_, number)| &self.messages[number])
                .find(is_next)
        } else {
            let messages = self.messages.values();
            messages
                .filter(|queued| filter.takes(queued.message.tag()))
                .find(is_next)
        }
    }

    pub fn pop(&mut self, filter: Filter, returns: &[Return]) -> Option<QueuedMessage> {
        let message = &self.peek(filter, returns)?.message;
        let (tag, number) = (message.tag(), message.number);
        self.numbers.remove(&(tag, number));
        self.messages.remove(&number)
    }

    /// Whether a message from `source` waits whose data is still with it.
    pub fn has_rendezvous(&self, source: Id) -> bool {
        let mut messages = self.messages.values();
        messages.any(|each| each.message.source == Some(source) && each.remote.is_some())
    }

    /// Takes out the messages that are `wanted`.
    pub fn remove(&mut self, wanted: impl Fn(&QueuedMessage) -> bool) -> Vec<QueuedMessage> {
        let mut removed = Vec::new();
        self.numbers.retain(|(_, number)| {
            let leaves = wanted(&self.messages[number]);
            if leaves {
                removed.extend(self.messages.remove(number));
            }
            !leaves
        });
        removed
    }

    /// Returns the receiver's rank. Those with no buffer come after all that have one.
    pub fn wait(&mut self, receiver: Id, filter: Filter, has_buffer: bool) -> u64 {
        self.joined += 1;
        let rank = self.joined | u64::from(!has_buffer) << 63;
        self.receivers.insert(rank, (receiver, filter));
        match filter.is_exact() {
            true => self.exact.insert((filter.tag, rank)),
            false => self.masked.insert(rank),
        };
        rank
    }

    pub fn stop_waiting(&mut self, rank: u64) {
        match self.receivers.remove(&rank) {
            Some((_, filter)) if filter.is_exact() => self.exact.remove(&(filter.tag, rank)),
            _ => self.masked.remove(&rank),
        };
    }

    /// The receiver that is next for a message with `tag`.
    pub fn receiver(&self, tag: u64) -> Option<Id> {
        let exact = self.exact.range((tag, 0)..=(tag, u64::MAX)).next();
        let masked = (self.masked.iter()).find(|&rank| self.receivers[rank].1.takes(tag));
        let first = exact.map(|(_, rank)| rank).into_iter().chain(masked).min();
        first.map(|rank| self.receivers[rank].0)
    }

    /// The first receiver, from the one with `rank` on.
    pub fn receiver_from(&self, rank: u64) -> Option<(u64, Id, Filter)> {
        let (&rank, &(receiver, filter)) = self.receivers.range(rank..).next()?;
        Some((rank, receiver, filter))
    }

    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.receivers.is_empty() || !self.probes.is_empty()
    }
}
