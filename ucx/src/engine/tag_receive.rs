//! Matches tagged messages with their receives and probes.
//!
//! UCX's own matching does not say who sent a message, has no flow control, and cannot take a
//! message back from a receive. So between two users of this crate a tagged message travels as an
//! active message. A plain peer's is taken out of UCX's queue at once, and joins the same one.

use memory::engine::RawBuffer;
use memory::{Error, ErrorKind, Result};

use super::arrival::overflow;
use super::mailbox::{Letter, Received, Remote};
use super::operations::Ties;
use super::receive::{Receive, Wanted};
use super::records::Phase;
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::tag_queue::Filter;
use super::ticket::{Output, Ticket};
use crate::native::Label;
use crate::wire::{CONTROL_ID, tag_header};

#[derive(Default)]
struct Probe {
    filter: Filter,
    waiting: bool,
    found: Label,
}

impl State {
    /// Receives into `buffer`, which is writable, or into a vector of the message's size.
    #[inline]
    pub fn tag_receive(&mut self, filter: Filter, buffer: Option<RawBuffer>) -> Ticket<Received> {
        let admitted = self.admit().map(|()| Ties::default());
        self.submit(admitted, buffer, |receive: &mut Receive| {
            receive.prepare(Wanted::Tagged(filter));
        })
    }

    pub fn tag_probe(&mut self, filter: Filter) -> Ticket<Label> {
        let admitted = self.admit().map(|()| Ties::default());
        self.submit(admitted, None, |probe: &mut Probe| probe.filter = filter)
    }

    pub fn try_tag_probe(&mut self, filter: Filter) -> Option<Label> {
        self.drain_tags();
        let message = &self.tags.peek(filter, &self.mailbox.returns)?.message;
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
            self.lively = true;
            let mut letter = Letter {
                message: self.mailbox.announce(CONTROL_ID, None, label.len),
                remote: Some(Remote::Tagged(data)),
            };
            let header = &mut letter.message.header;
            let stored = self.mailbox.store(&tag_header(label.tag), header);
            let awaited = self.tags.receiver(label.tag).is_some();
            match stored.and_then(|()| self.charge(&mut letter)) {
                Err(error) if !awaited => self.refuse_plain_peers(letter, &error),
                _ => self.file_tagged(letter),
            }
        }
    }

    /// Any of them may have sent the letter that does not fit.
    #[cold]
    fn refuse_plain_peers(&mut self, letter: Letter, error: &Error) {
        self.discard(letter);
        self.tags.overflowed = true;
        for id in (self.connections).select(|each| each.plain && each.phase < Phase::Ended) {
            self.lose(id, error.clone());
        }
    }

    /// Gives a letter to its receiver, or queues it.
    pub(super) fn file_tagged(&mut self, letter: Letter) {
        let may_overtake = !self.mailbox.returns.is_empty();
        match self.tags.receiver(letter.message.tag()) {
            Some(receiver) if !may_overtake => self.assign(receiver, letter),
            Some(_) => {
                self.tags.push(letter);
                self.match_tags();
            }
            None => {
                self.tags.push(letter);
                self.run_probes();
            }
        }
    }

    /// Gives each receiver the queued letter that it was held back from, if there is one.
    pub(super) fn match_tags(&mut self) {
        let mut next = 0;
        while let Some((rank, receiver, filter)) = self.tags.receiver_from(next) {
            next = rank + 1;
            if let Some(letter) = self.tags.pop(filter, &self.mailbox.returns) {
                self.assign(receiver, letter);
            }
        }
        self.run_probes();
    }

    fn assign(&mut self, receiver: Id, letter: Letter) {
        let at_once = letter.remote.is_none() || self.native.is_some();
        self.with(receiver, |receive: &mut Receive, state| {
            receive.take_letter(state, receiver, letter);
        });
        match at_once {
            true => self.step(receiver),
            false => self.schedule(receiver),
        }
    }

    fn run_probes(&mut self) {
        for index in 0..self.tags.probes.len() {
            self.schedule(self.tags.probes[index]);
        }
    }

    /// A connection has ended. Its receives fail only after the completions so far have been taken.
    pub fn end_tags(&mut self, connection: Id) {
        self.tags.wary |= self.connections[connection].plain;
        let mut cursor = 0;
        while let Some(id) = self.operations.next_id(&mut cursor) {
            let endpoint = self.with(id, |receive: &mut Receive, _| receive.tag_endpoint());
            if endpoint == Some(Some(connection)) {
                self.schedule(id);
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

impl Output<Label> for Probe {
    fn output(&mut self) -> Label {
        self.found
    }
}
