//! Takes messages in, queues them within each sender's share, and takes them back from receives.

use std::hint::black_box;
use std::mem;

use memory::{Error, ErrorKind, Location, Result};
use proto::Phase;

use super::connection::{Connection, Ownership};
use super::message_queue::{Channel, INLINE, QueuedMessage, Received, Remote, TAGGED, cost};
use super::receive::Receive;
use super::slab::Id;
use super::state::{Notice, State};
use crate::native::Body;
use crate::wire::{Batch, CONTROL_ID, header_tag, unwrap_header};

/// The messages that closed connections may leave behind, as a multiple of the receive queue.
const ORPHAN_QUEUES: usize = 64;

impl State {
    /// Where the next message from `wanted` is, if the whole of it is here. That needs no entry in
    /// the table. The caller must [`take`](super::message_queue::MessageQueue::take) it, and
    /// clear its `charged` if it gives it back.
    #[inline(always)]
    pub fn claim_queued(&mut self, wanted: Option<Id>, id: Channel) -> Option<usize> {
        let (place, first) = self.message_queue.next(wanted, id, true)?;
        if first.message.charged {
            let (source, cost) = (first.message.source, first.cost());
            self.refund(source, cost);
        }
        Some(place)
    }

    /// The channel of a user's message that came with the control messages' id, whose header this
    /// leaves as the user gave it. A control message has none.
    #[inline]
    pub fn unwrap_message(&mut self, source: Option<Id>, header: &mut &[u8]) -> Option<Channel> {
        if header_tag(header).is_some() {
            return Some(TAGGED);
        }
        let inner = unwrap_header(header)?;
        self.credit(source, header.len() - inner.len());
        *header = inner;
        Some(CONTROL_ID.into())
    }

    /// Takes the messages of a batch, as if each had come alone.
    #[inline(never)]
    pub fn take_batch(&mut self, source: Option<Id>, batch: &[u8]) -> Result<()> {
        // Each message's place depends on the last, so reading them would wait for every cache line in turn.
        black_box(batch.iter().step_by(64).fold(0, |all, byte| all | byte));
        for message in Batch(batch) {
            let (id, mut header, data) = message?;
            let channel = match id {
                CONTROL_ID => (self.unwrap_message(source, &mut header))
                    .ok_or_else(|| Batch::malformed("it has a control message"))?,
                id => id.into(),
            };
            self.take_message(source, channel, header, Body::Eager(data))?;
        }
        Ok(())
    }

    /// Takes a user's message. An error ends the connection.
    #[inline(always)]
    pub fn take_message(
        &mut self,
        source: Option<Id>,
        id: Channel,
        header: &[u8],
        body: Body<'_>,
    ) -> Result<()> {
        self.active = true;
        match (source, &body) {
            (Some(from), Body::Eager(data)) if self.take_short(from, id, header, data) => Ok(()),
            _ => self.take_any(source, id, header, body),
        }
    }

    /// Takes a message that needs no allocation and no operation, or says that it is not one.
    #[inline(always)]
    fn take_short(&mut self, from: Id, id: Channel, header: &[u8], data: &[u8]) -> bool {
        let (source, cost) = (Some(from), cost(header.len(), data.len()));
        if header.len() > INLINE || data.len() > INLINE || id == TAGGED {
            return false;
        }
        if self.is_for_fast_receive(source, id) {
            // Only the queue knows whether it would overtake one that is yet to be given back.
            let is_next = self.message_queue.returns.is_empty();
            if is_next {
                self.message_queue
                    .complete_fast_receive(from, id, header, data);
                self.credit(source, cost);
            }
            return is_next;
        }
        let queued = &mut self.connections[from].queued;
        if *queued >= self.settings.receive_queue
            || self.message_queue.receiver(source, id).is_some()
        {
            return false;
        }
        *queued += cost;
        self.message_queue.push_short(from, id, header, data);
        true
    }

    #[inline(never)]
    fn take_any(
        &mut self,
        source: Option<Id>,
        id: Channel,
        header: &[u8],
        body: Body<'_>,
    ) -> Result<()> {
        if self.is_for_fast_receive(source, id) {
            match body {
                Body::Eager(data)
                    if self.message_queue.returns.is_empty()
                        && self.complete_fast_receive(source, id, header, data).is_ok() =>
                {
                    return Ok(());
                }
                _ => self.promote(),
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
        let message = self.message_queue.announce(id, source, len);
        let mut queued = QueuedMessage { message, remote };
        if let Err(error) = self.message_queue.store(header, &mut queued.message.header) {
            return self.turn_away(queued, error);
        }
        let receiver = match id {
            TAGGED => self.tags.receiver(queued.message.tag()),
            _ => self.message_queue.receiver(source, id),
        };
        let taker = receiver.filter(|&id| queued.remote.is_none() && self.can_take(id, len));
        let kept = match taker.is_some_and(|id| self.operations[id].buffer.is_some()) {
            true => &[],
            false => data,
        };
        let stored = self.message_queue.store(kept, &mut queued.message.data);
        if let Err(error) = stored.and_then(|()| self.charge(&mut queued)) {
            return self.turn_away(queued, error);
        }
        match (taker, receiver) {
            (Some(taker), _) => self.hand_over(taker, queued, data),
            (None, None) if id != TAGGED && source.is_some() => {
                self.message_queue.push(queued, false)
            }
            (None, _) => self.enqueue(queued, false),
        }
        Ok(())
    }

    #[cold]
    fn turn_away(&mut self, queued: QueuedMessage, error: Error) -> Result<()> {
        match queued.message {
            _ if queued.message.source.is_some() => {}
            Received { id: TAGGED, .. } => self.tags.overflowed = true,
            _ => self.message_queue.overflowed = true,
        }
        self.discard(queued);
        Err(error)
    }

    /// Gives the fast receive its eager message. An error changes nothing.
    #[inline(always)]
    fn complete_fast_receive(
        &mut self,
        source: Option<Id>,
        id: Channel,
        header: &[u8],
        data: &[u8],
    ) -> Result<()> {
        let mut message = self.message_queue.announce(id, source, data.len());
        self.message_queue.store(header, &mut message.header)?;
        self.message_queue.store(data, &mut message.data)?;
        if let Some(fast_receive) = &mut self.message_queue.fast_receive {
            fast_receive.message = Some(message);
        }
        self.credit(source, cost(header.len(), data.len()));
        Ok(())
    }

    /// Whether a waiting receiver can have an eager message at once. One that is scheduled has an
    /// earlier message to take.
    #[inline]
    fn can_take(&self, receiver: Id, len: usize) -> bool {
        let entry = &self.operations[receiver];
        let fits = (entry.buffer.as_ref())
            .is_none_or(|buffer| entry.bytes >= len && buffer.location() == Location::Host);
        fits && !entry.is_scheduled() && self.message_queue.returns.is_empty()
    }

    /// Gives a message to a receiver that waits, copying `data` straight into its buffer if it has one.
    fn hand_over(&mut self, receiver: Id, mut queued: QueuedMessage, data: &[u8]) {
        self.with(receiver, |receive: &mut Receive, state| {
            state.discharge(&mut queued);
            receive.take_whole(state, receiver, queued.message, data);
        });
        self.operations[receiver].stop();
        self.try_settle(receiver);
    }

    /// Puts a message that no future has returned back in its place in the queue.
    pub fn give_back(&mut self, mut queued: QueuedMessage) {
        let ended = queued.message.source.is_some_and(|id| self.has_ended(id));
        let source = queued.message.source.map(|id| self.connections.get(id));
        if queued.remote.is_some() && (ended || self.destroyed) {
            return self.lose(queued);
        }
        let is_gone = |each: &Connection| {
            each.handle != Ownership::Held && each.life.phase() == Phase::Closed
        };
        // While its sender's later messages are queued, it must be in the same queue to come first.
        if source.is_some_and(|each| each.is_none_or(is_gone))
            && !(self.message_queue).has_messages(queued.message.source, queued.message.id)
        {
            queued.message.source = None;
            queued.message.charged = false;
        }
        self.enqueue(queued, true);
    }

    fn enqueue(&mut self, queued: QueuedMessage, returned: bool) {
        let Received { source, id, .. } = queued.message;
        if id == TAGGED {
            return self.enqueue_tagged(queued);
        }
        let eager = queued.remote.is_none();
        self.promote_fast_receive();
        self.message_queue.push(queued, returned);
        self.offer(source, id, eager);
    }

    /// Has the next receiver look at the queue: at once, if that cannot need a native call.
    pub(super) fn offer(&mut self, source: Option<Id>, id: Channel, eager: bool) {
        match self.message_queue.receiver(source, id) {
            Some(receiver) if eager && !self.operations[receiver].is_scheduled() => {
                self.step(receiver)
            }
            Some(receiver) => self.operations.schedule(receiver),
            None if source.is_none() && self.unnamed.seen => {
                for claimant in self.claimants(id) {
                    self.offer(Some(claimant), id, eager);
                }
            }
            None => {}
        }
    }

    /// Lets the messages through that waited for what `receiver` would give back.
    pub(super) fn stop_expecting_return(&mut self, receiver: Id) {
        let returns = &mut self.message_queue.returns;
        let Some(place) = returns.iter().position(|each| each.receiver == receiver) else {
            return;
        };
        let ended = returns.swap_remove(place);
        if ended.tag.is_some() {
            return self.match_tags();
        }
        self.promote_fast_receive();
        self.message_queue.list(ended.source, ended.id);
        self.offer(ended.source, ended.id, false);
    }

    pub(super) fn discard(&mut self, mut queued: QueuedMessage) {
        self.discharge(&mut queued);
        if !self.destroyed {
            self.message_queue.unwanted.extend(queued.remote);
        }
    }

    /// Drops a message whose data can no longer be fetched, and those that would follow the gap.
    pub(super) fn lose(&mut self, queued: QueuedMessage) {
        if let Some(source) = queued.message.source {
            self.drop_after(source, queued.message.id, queued.message.number);
        }
        self.discard(queued);
    }

    /// Drops the messages from `source` whose data is still with it, and waits for none to return.
    /// Those that followed them go too, so that no receiver sees a gap.
    pub fn drop_rendezvous(&mut self, source: Option<Id>) {
        let is_doomed =
            |each: &QueuedMessage| each.message.source == source && each.remote.is_some();
        let doomed = [
            self.message_queue.remove_rendezvous(source),
            self.tags.remove(is_doomed),
        ];
        let returns = (self.message_queue.returns.iter()).filter(|each| each.source == source);
        let mut gaps = Vec::from_iter(returns.map(|each| (each.id, each.number)));
        for queued in doomed.into_iter().flatten() {
            gaps.push((queued.message.id, queued.message.number));
            self.discard(queued);
        }
        gaps.sort_unstable();
        gaps.dedup_by_key(|(id, _)| *id);
        for (source, (id, number)) in source.into_iter().cycle().zip(gaps) {
            self.drop_after(source, id, number);
        }
        while let Some(each) =
            (self.message_queue.returns.iter()).find(|each| each.source == source)
        {
            self.stop_expecting_return(each.receiver);
        }
    }

    /// Drops what `source` sent with this id after message `number`, which is lost.
    pub(super) fn drop_after(&mut self, source: Id, id: Channel, number: u64) {
        let later = match id {
            TAGGED => (self.tags)
                .remove(|each| each.message.source == Some(source) && each.message.number > number),
            _ => self.message_queue.remove_after(source, id, number),
        };
        later.into_iter().for_each(|queued| self.discard(queued));
    }

    /// Counts a message against its sender's share of the queue.
    #[inline]
    pub(super) fn charge(&mut self, queued: &mut QueuedMessage) -> Result<()> {
        let limit = self.settings.receive_queue;
        let total = match queued.message.source {
            Some(id) => &mut self.connections[id].queued,
            None => &mut self.message_queue.stray,
        };
        if *total >= limit {
            return Err(overflow(limit));
        }
        *total += queued.cost();
        queued.message.charged = true;
        Ok(())
    }

    #[inline]
    pub(super) fn discharge(&mut self, queued: &mut QueuedMessage) {
        if mem::take(&mut queued.message.charged) {
            self.refund(queued.message.source, queued.cost());
        }
    }

    #[inline(always)]
    fn refund(&mut self, source: Option<Id>, cost: usize) {
        let Some(id) = source else {
            self.message_queue.stray -= cost;
            return;
        };
        if let Some(connection) = self.connections.get_mut(id) {
            connection.queued -= cost;
            if connection.consume(cost, self.settings.receive_queue) {
                self.owe_credit(id);
            }
        }
    }

    #[inline]
    pub(super) fn credit(&mut self, source: Option<Id>, bytes: usize) {
        if let Some(id) = source
            && self.connections[id].consume(bytes, self.settings.receive_queue)
        {
            self.owe_credit(id);
        }
    }

    #[cold]
    fn owe_credit(&mut self, id: Id) {
        let bytes = mem::take(&mut self.connections[id].consumed) as u64;
        self.notices.push_back(Notice::CreditDue(id, bytes));
    }

    /// A connection has gone. Its tagged messages stay for the worker, and the others `stay` if no
    /// handle ever had it.
    pub fn orphan_messages(&mut self, source: Id, stay: bool) {
        let active = self.message_queue.remove(source);
        let tagged = self.tags.remove(|each| each.message.source == Some(source));
        for mut queued in active.into_iter().filter(|_| stay).chain(tagged) {
            queued.message.source = None;
            // Its sender was told that it had arrived, so it is kept whatever the limit.
            queued.message.charged = true;
            self.message_queue.stray += queued.cost();
            self.enqueue(queued, false);
        }
    }

    /// Refuses a new peer while too many messages of former ones wait.
    pub fn admit_sender(&self) -> Result<()> {
        let limit = self.settings.receive_queue.saturating_mul(ORPHAN_QUEUES);
        if self.message_queue.stray < limit {
            return Ok(());
        }
        let text = format!("{limit} bytes of messages from closed connections wait: receive them");
        Err(Error::new(ErrorKind::LimitReached, text))
    }
}

pub(super) fn overflow(limit: usize) -> Error {
    let text = format!(
        "messages were lost: a peer with no flow control sent more than the receive queue's \
         {limit} bytes; receive sooner, or raise the limit"
    );
    Error::new(ErrorKind::LimitReached, text)
}
