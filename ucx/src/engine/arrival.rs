//! Takes messages in, queues them within each sender's share, and takes them back from receives.

use std::mem;

use memory::{Error, ErrorKind, Location, Result};

use super::mailbox::{Letter, Received, Remote, cost};
use super::receive::Receive;
use super::records::{Connection, Phase};
use super::slab::Id;
use super::state::State;
use crate::native::Body;
use crate::wire::{CONTROL_ID, Control};

impl State {
    /// The next message from `wanted`, if the whole of it is here. That needs no entry in the table.
    #[inline]
    pub fn take_queued(&mut self, wanted: Option<Id>, id: u16) -> Option<Received> {
        if self.settings.busy_poll && !self.mailbox.has_letters(wanted, id) {
            self.gather();
        }
        let mut letter = self.mailbox.pop(wanted, id)?;
        if letter.remote.is_some() {
            self.mailbox.unpop(wanted, letter);
            return None;
        }
        self.discharge(&mut letter);
        Some(letter.message)
    }

    /// Takes a user's message, which is tagged if its id is [`CONTROL_ID`]. An error ends the
    /// connection.
    #[inline]
    pub fn take_message(
        &mut self,
        source: Option<Id>,
        id: u16,
        header: &[u8],
        body: Body<'_>,
    ) -> Result<()> {
        self.lively = true;
        if self.is_for_lookout(source, id) {
            match body {
                // Only the queue knows whether it would overtake one that is yet to be given back.
                Body::Eager(data)
                    if self.mailbox.returns.is_empty()
                        && self.show_lookout(source, id, header, data).is_ok() =>
                {
                    return Ok(());
                }
                _ => self.enrol(),
            }
        }
        let (data, len, remote) = match body {
            Body::Eager(data) => (data, data.len(), None),
            Body::Rendezvous(data) => {
                // The sender was charged for the data too, which takes no room here.
                self.credit(source, data.len);
                (&[][..], data.len, Some(Remote::Rendezvous(data)))
            }
        };
        let message = self.mailbox.announce(id, source, len);
        let mut letter = Letter { message, remote };
        if let Err(error) = self.mailbox.store(header, &mut letter.message.header) {
            return self.turn_away(letter, error);
        }
        let receiver = match id {
            CONTROL_ID => self.tags.receiver(letter.message.tag()),
            _ => self.mailbox.receiver(source, id),
        };
        let taker = receiver.filter(|&id| letter.remote.is_none() && self.can_take(id, len));
        let kept = match taker.is_some_and(|id| self.operations[id].buffer.is_some()) {
            true => &[],
            false => data,
        };
        let stored = self.mailbox.store(kept, &mut letter.message.data);
        if let Err(error) = stored.and_then(|()| self.charge(&mut letter)) {
            return self.turn_away(letter, error);
        }
        match (taker, receiver) {
            (Some(taker), _) => self.hand_over(taker, letter, data),
            (None, None) if id != CONTROL_ID => self.mailbox.push(letter, false),
            (None, _) => self.file(letter, false),
        }
        Ok(())
    }

    #[cold]
    fn turn_away(&mut self, letter: Letter, error: Error) -> Result<()> {
        match letter.message {
            Received {
                source: Some(_), ..
            } => {}
            Received { id: CONTROL_ID, .. } => self.tags.overflowed = true,
            _ => self.mailbox.overflowed = true,
        }
        self.discard(letter);
        Err(error)
    }

    /// Gives the lookout its eager message. An error changes nothing.
    #[inline(always)]
    fn show_lookout(
        &mut self,
        source: Option<Id>,
        id: u16,
        header: &[u8],
        data: &[u8],
    ) -> Result<()> {
        let mut message = self.mailbox.announce(id, source, data.len());
        self.mailbox.store(header, &mut message.header)?;
        self.mailbox.store(data, &mut message.data)?;
        if let Some(lookout) = &mut self.mailbox.lookout {
            lookout.message = Some(message);
        }
        self.credit(source, cost(header.len(), data.len()));
        Ok(())
    }

    /// Whether a waiting receiver can have an eager message at once. One that is scheduled has an
    /// earlier letter to take.
    #[inline]
    fn can_take(&self, receiver: Id, len: usize) -> bool {
        let entry = &self.operations[receiver];
        let fits = (entry.buffer.as_ref())
            .is_none_or(|buffer| entry.bytes >= len && buffer.location() == Location::Host);
        fits && !entry.scheduled && self.mailbox.returns.is_empty()
    }

    /// Gives a message to a receiver that waits, copying `data` straight into its buffer if it has one.
    fn hand_over(&mut self, receiver: Id, mut letter: Letter, data: &[u8]) {
        self.with(receiver, |receive: &mut Receive, state| {
            state.discharge(&mut letter);
            receive.take_whole(state, receiver, letter.message, data);
        });
        self.operations[receiver].done = true;
        self.try_settle(receiver);
    }

    /// Puts a letter that no future has returned back in its place in the queue.
    pub fn give_back(&mut self, mut letter: Letter) {
        let source = letter.message.source.map(|id| self.connections.get(id));
        let ended = source.is_some_and(|each| each.is_none_or(|each| each.phase >= Phase::Ended));
        if letter.remote.is_some() && (ended || self.destroyed) {
            return self.discard(letter);
        }
        let is_gone = |each: &Connection| !each.owned && each.phase == Phase::Closed;
        if source.is_some_and(|each| each.is_none_or(is_gone)) {
            letter.message.source = None;
            letter.message.charged = false;
        }
        self.file(letter, true);
    }

    fn file(&mut self, letter: Letter, returned: bool) {
        let Received { source, id, .. } = letter.message;
        if id == CONTROL_ID {
            return self.file_tagged(letter);
        }
        let eager = letter.remote.is_none();
        self.enrol_lookout();
        self.mailbox.push(letter, returned);
        self.offer(source, id, eager);
    }

    /// Has the next receiver look at the queue: at once, if that cannot need a native call.
    pub(super) fn offer(&mut self, source: Option<Id>, id: u16, eager: bool) {
        match self.mailbox.receiver(source, id) {
            Some(receiver) if eager && !self.operations[receiver].scheduled => self.step(receiver),
            Some(receiver) => self.schedule(receiver),
            None => {}
        }
    }

    /// Lets the letters through that waited for what `receiver` would give back.
    pub(super) fn stop_expecting_return(&mut self, receiver: Id) {
        let returns = &mut self.mailbox.returns;
        let Some(place) = returns.iter().position(|each| each.receiver == receiver) else {
            return;
        };
        let ended = returns.swap_remove(place);
        if ended.tag.is_some() {
            return self.match_tags();
        }
        self.enrol_lookout();
        self.mailbox.list(ended.source, ended.id);
        self.offer(ended.source, ended.id, false);
    }

    pub(super) fn discard(&mut self, mut letter: Letter) {
        self.discharge(&mut letter);
        if !self.destroyed {
            self.mailbox.unwanted.extend(letter.remote);
        }
    }

    /// Drops the letters from `source` whose data is still with it, and waits for none to return.
    pub fn drop_rendezvous(&mut self, source: Option<Id>) {
        let is_doomed = |each: &Letter| each.message.source == source && each.remote.is_some();
        let doomed = [
            self.mailbox.remove_rendezvous(source),
            self.tags.remove(is_doomed),
        ];
        for letter in doomed.into_iter().flatten() {
            self.discard(letter);
        }
        while let Some(each) = (self.mailbox.returns.iter()).find(|each| each.source == source) {
            self.stop_expecting_return(each.receiver);
        }
    }

    /// Counts a letter against its sender's share of the queue.
    #[inline]
    pub(super) fn charge(&mut self, letter: &mut Letter) -> Result<()> {
        let limit = self.settings.receive_queue;
        let queued = match letter.message.source {
            Some(id) => &mut self.connections[id].queued,
            None => &mut self.mailbox.stray,
        };
        if *queued >= limit {
            return Err(overflow(limit));
        }
        *queued += letter.cost();
        letter.message.charged = true;
        Ok(())
    }

    #[inline]
    pub(super) fn discharge(&mut self, letter: &mut Letter) {
        if !mem::take(&mut letter.message.charged) {
            return;
        }
        let Some(id) = letter.message.source else {
            self.mailbox.stray -= letter.cost();
            return;
        };
        if let Some(connection) = self.connections.get_mut(id) {
            connection.queued -= letter.cost();
            self.credit(Some(id), letter.cost());
        }
    }

    #[inline]
    fn credit(&mut self, source: Option<Id>, bytes: usize) {
        let Some(id) = source else { return };
        let connection = &mut self.connections[id];
        connection.consumed = connection.consumed.saturating_add(bytes);
        if connection.consumed >= self.settings.receive_queue / 4 {
            let bytes = mem::take(&mut connection.consumed) as u64;
            self.send_control(id, Control::Credit { bytes }, &[]);
        }
    }

    /// A connection has gone. Its tagged letters stay for the worker, and the others `stay` if no
    /// handle ever had it.
    pub fn orphan_letters(&mut self, source: Id, stay: bool) {
        let active = self.mailbox.remove(source).into_iter().filter(|_| stay);
        let tagged = self.tags.remove(|each| each.message.source == Some(source));
        for mut letter in active.chain(tagged) {
            letter.message.source = None;
            letter.message.charged = false;
            match self.charge(&mut letter) {
                Ok(()) => self.file(letter, false),
                Err(error) => drop(self.turn_away(letter, error)),
            }
        }
    }
}

pub(super) fn overflow(limit: usize) -> Error {
    let text = format!(
        "messages were lost: a peer with no flow control sent more than the receive queue's \
         {limit} bytes; receive sooner, or raise the limit"
    );
    Error::new(ErrorKind::LimitReached, text)
}
