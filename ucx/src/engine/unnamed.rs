//! Finds the sender of an active message that names none.
//!
//! Without `UCP_AM_SEND_FLAG_REPLY`, which many plain peers leave out, nothing on the wire says who
//! sent a message. It is queued under no connection, for `Worker::receive`. An endpoint's own
//! receive claims it if nobody else can have sent it, and otherwise fails rather than wait for ever.

use memory::{Error, ErrorKind, Result};

use super::message_queue::Channel;
use super::slab::{Id, Map};
use super::state::State;

#[derive(Default)]
pub(crate) struct Unnamed {
    /// Such a message has arrived.
    pub seen: bool,
    /// A peer that has no endpoint here may be able to send.
    has_strangers: bool,
    /// The connection of the only peer that can send.
    sole: Option<Id>,
    /// The ids that it has claimed, whose messages are its own as they arrive.
    claimed: Map<Channel, Id>,
}

impl State {
    /// From now on, peers with no endpoint here can send.
    pub fn expect_strangers(&mut self) {
        self.unnamed.has_strangers = true;
        self.review_senders();
    }

    /// Notes who can send, after an endpoint has been made or closed.
    pub fn review_senders(&mut self) {
        let is_alone = self.by_identity.len() == 1 && !self.unnamed.has_strangers;
        let sole = is_alone.then(|| self.by_identity.values().copied().next());
        let sole = sole.flatten().filter(|&id| !self.has_ended(id));
        if sole == self.unnamed.sole {
            return;
        }
        let next = self.message_queue.next_number();
        if let Some(former) = (self.unnamed.sole).and_then(|id| self.connections.get_mut(id)) {
            former.alone.end = next;
        }
        if let Some(id) = sole {
            self.connections[id].alone = next..u64::MAX;
        }
        self.unnamed.sole = sole;
        self.unnamed.claimed.clear();
    }

    /// The connection that has claimed a message which has just arrived.
    #[inline(never)]
    pub(super) fn unnamed_source(&mut self, id: Channel) -> Option<Id> {
        self.unnamed.seen = true;
        self.unnamed.claimed.get(&id).copied()
    }

    /// Such a message was dropped. If its sender is known, the connection ends, and has no gap.
    pub(super) fn refuse_sole_sender(&mut self, error: &Error) {
        if let Some(id) = self.unnamed.sole.filter(|&id| self.connections[id].plain) {
            self.fail_connection(id, error.clone());
            self.review_senders();
        }
    }

    /// Whether a message waits that `connection` may have sent.
    #[inline]
    pub(super) fn may_claim(&mut self, connection: Id, id: Channel) -> bool {
        self.unnamed.seen
            && self.connections.get(connection).is_some_and(|it| it.plain)
            && self.message_queue.has_unnamed(id)
    }

    /// Moves the messages that only `connection` can have sent to its own queue.
    #[cold]
    pub(super) fn claim_unnamed(&mut self, connection: Id, id: Channel) {
        let alone = self.connections[connection].alone.clone();
        while let Some(mut queued) = self.message_queue.pop_unnamed(id, &alone) {
            self.discharge(&mut queued);
            queued.message.source = Some(connection);
            queued.message.charged = true;
            self.connections[connection].queued += queued.cost();
            self.message_queue.push(queued, true);
        }
        if self.has_ended(connection) {
            self.drop_rendezvous(Some(connection));
        } else if self.unnamed.sole == Some(connection) && !self.message_queue.has_unnamed(id) {
            self.unnamed.claimed.insert(id, connection);
        }
    }

    /// Fails a wait on `connection` whose message may be one that it cannot claim. A program that
    /// has waited on the worker for this id will take that there.
    #[inline]
    pub(super) fn check_unnamed(&mut self, connection: Id, id: Channel) -> Result<()> {
        if !self.may_claim(connection, id) || self.message_queue.was_awaited_by_worker(id) {
            return Ok(());
        }
        let text = format!(
            "a message with id {id} came without UCP_AM_SEND_FLAG_REPLY, and more than one peer \
             can have sent it: take it with Worker::receive"
        );
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// The plain connections on which a receive waits for `id`.
    pub(super) fn claimants(&self, id: Channel) -> Vec<Id> {
        let waiting = self.message_queue.awaited_senders(id);
        let is_plain = |&each: &Id| self.connections.get(each).is_some_and(|it| it.plain);
        waiting.filter(is_plain).collect()
    }
}
