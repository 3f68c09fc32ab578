//! Matches tagged messages with their receives and probes.
//!
//! UCX's own matching does not say who sent a message, has no flow control, and cannot take a
//! message back from a receive. So between two users of this crate a tagged message travels as an
//! active message. A plain peer's is taken out of UCX's queue at once, and joins the same one.

use memory::engine::RawBuffer;
use memory::{Error, ErrorKind, Result};

use super::arrival::overflow;
use super::message_queue::{QueuedMessage, Received, Remote, TAGGED};
use super::receive::{Receive, Wanted};
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::table::Scope;
use super::tag_queue::Filter;
use super::ticket::{Output, Ticket};
use crate::native::TagInfo;
use crate::wire::tag_header;

#[derive(Default)]
struct Probe {
    filter: Filter,
    waiting: bool,
    found: TagInfo,
}

impl State {
    /// Receives into `buffer`, which is writable, or into a vector of the message's size.
    #[inline]
    pub fn tag_receive(&mut self, filter: Filter, buffer: Option<RawBuffer>) -> Ticket<Received> {
        let admitted = self.admit().map(|()| Scope::default());
        self.submit(admitted, buffer, |receive: &mut Receive| {
            receive.prepare(Wanted::Tagged(filter));
        })
    }

    pub fn tag_probe(&mut self, filter: Filter) -> Ticket<TagInfo> {
        let admitted = self.admit().map(|()| Scope::default());
        self.submit(admitted, None, |probe: &mut Probe| probe.filter = filter)
    }

    pub fn try_tag_probe(&mut self, filter: Filter) -> Option<TagInfo> {
        self.drain_tags();
        let message = &self.tags.peek(filter, &self.message_queue.returns)?.message;
        Some(message.label())
    }

    /// Calls a receive off, unless a message has matched it.
    pub fn cancel_tag_receive(&mut self, id: Id) {
        if self.with(id, |receive: &mut Receive, _| receive.has_matched()) == Some(false) {
            let text = "the receive was called off before a message matched it";
            self.fail(id, Error::new(ErrorKind::Cancelled, text));
        }
    }

    /// Takes what plain peers have sent.
    #[inline]
    pub fn drain_tags(&mut self) {
        while let Some((label, data)) = self.native.as_ref().and_then(|each| each.next_tagged()) {
            self.active = true;
            let mut queued = QueuedMessage {
                message: self.message_queue.announce(TAGGED, None, label.len),
                remote: Some(Remote::Tagged(data)),
            };
            let header = &mut queued.message.header;
            let stored = self.message_queue.store(&tag_header(label.tag), header);
            let awaited = self.tags.receiver(label.tag).is_some();
            match stored.and_then(|()| self.charge(&mut queued)) {
                Err(error) if !awaited => self.refuse_plain_peers(queued, &error),
                _ => self.enqueue_tagged(queued),
            }
        }
    }

    /// Any of them may have sent the message that does not fit.
    #[cold]
    fn refuse_plain_peers(&mut self, queued: QueuedMessage, error: &Error) {
        self.discard(queued);
        self.tags.overflowed = true;
        for id in (self.connections).select(|each| each.plain && !each.life.has_ended()) {
            self.fail_connection(id, error.clone());
        }
    }

    /// Gives a message to its receiver, or queues it.
    pub(super) fn enqueue_tagged(&mut self, queued: QueuedMessage) {
        let may_overtake = !self.message_queue.returns.is_empty();
        match self.tags.receiver(queued.message.tag()) {
            Some(receiver) if !may_overtake => self.assign(receiver, queued),
            Some(_) => {
                self.tags.push(queued);
                self.match_tags();
            }
            None => {
                self.tags.push(queued);
                self.run_probes();
            }
        }
    }

    /// Gives each receiver the queued message that it was held back from, if there is one.
    pub(super) fn match_tags(&mut self) {
        let mut next = 0;
        while let Some((rank, receiver, filter)) = self.tags.receiver_from(next) {
            next = rank + 1;
            if let Some(queued) = self.tags.pop(filter, &self.message_queue.returns) {
                self.assign(receiver, queued);
            }
        }
        self.run_probes();
    }

    fn assign(&mut self, receiver: Id, queued: QueuedMessage) {
        let at_once = queued.remote.is_none() || self.native.is_some();
        self.with(receiver, |receive: &mut Receive, state| {
            receive.take_message(state, receiver, queued);
        });
        match at_once {
            true => self.step(receiver),
            false => self.operations.schedule(receiver),
        }
    }

    fn run_probes(&mut self) {
        for index in 0..self.tags.probes.len() {
            self.operations.schedule(self.tags.probes[index]);
        }
    }

    /// A connection has ended. Its receives fail only after the completions so far have been taken.
    pub fn end_tags(&mut self, connection: Id) {
        self.tags.wary |= self.connections[connection].plain;
        for id in self.operations.select(|_| true) {
            let endpoint = self.with(id, |receive: &mut Receive, _| receive.tag_endpoint());
            if endpoint == Some(Some(connection)) {
                self.operations.schedule(id);
            }
        }
        self.run_probes();
    }

    /// Fails a wait for a tagged message that cannot come, or may have been dropped.
    pub(super) fn check_tag_wait(&mut self, filter: Filter) -> Result<()> {
        if let Some(error) = filter.endpoint.and_then(|id| self.connection_error(id)) {
            return Err(error);
        }
        match std::mem::take(&mut self.tags.overflowed) {
            true => Err(overflow(self.settings.receive_queue)),
            false => Ok(()),
        }
    }
}

impl Operation for Probe {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if let Some(label) = state.try_tag_probe(self.filter) {
            self.found = label;
            return Ok(Step::Done);
        }
        state.check_tag_wait(self.filter)?;
        if !std::mem::replace(&mut self.waiting, true) {
            state.tags.probes.push(me);
        }
        Ok(Step::Wait)
    }

    fn outlives_its_future(&self) -> bool {
        false
    }

    fn finish(&mut self, state: &mut State, me: Id) {
        if std::mem::take(&mut self.waiting) {
            state.tags.probes.retain(|&other| other != me);
        }
    }
}

impl Output<TagInfo> for Probe {
    fn output(&mut self) -> TagInfo {
        self.found
    }
}
