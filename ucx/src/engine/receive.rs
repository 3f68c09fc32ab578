//! Receives active messages, from one peer or from any.

use std::mem;
use std::sync::Arc;

use memory::engine::{Copier, RawBuffer};
use memory::{Error, ErrorKind, Location, Result};

use super::mailbox::{Letter, Payload, Received, reserve};
use super::operations::Ties;
use super::records::{Connection, Phase};
use super::send::{check_id, cost};
use super::slab::Id;
use super::state::{Claim, Operation, Shared, State, Step};
use super::ticket::{Output, Ticket};
use crate::native::{Body, Completion, Iov, Local, Status};
use crate::wire::Control;

#[derive(Default)]
struct Receive {
    wanted: Option<Id>,
    id: u16,
    waiting: bool,
    message: Option<Received>,
    /// The message is in a vector of its own, so another receiver could have it.
    returnable: bool,
    /// Where a rendezvous' data goes if there is no buffer.
    landing: Option<Vec<u8>>,
    elements: Vec<Iov>,
}

impl Shared {
    /// The ticket of a lookout that has been enrolled.
    pub(super) fn claim_receive(self: &Arc<Self>, id: Id) -> Ticket<Received> {
        Ticket::claim::<Receive>(self.clone(), id)
    }
}

impl State {
    /// Receives from `wanted` or from anyone, into `buffer` or a vector of the message's size.
    pub fn receive(
        &mut self,
        wanted: Option<Id>,
        id: u16,
        buffer: Option<RawBuffer>,
    ) -> Ticket<Received> {
        self.enrol_lookout();
        let ties = check_id(id).and_then(|()| {
            if buffer
                .as_ref()
                .is_some_and(|buffer| buffer.location() != Location::Host)
            {
                let text = "a message cannot be received into device memory: use get or put";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            match wanted.map(|id| self.connections.get(id)) {
                Some(None) => Err(Connection::gone()),
                _ => Ok(Ties {
                    connection: wanted,
                    ..Ties::default()
                }),
            }
        });
        self.submit(ties, buffer, |receive: &mut Receive| {
            (receive.wanted, receive.id) = (wanted, id);
        })
    }

    /// Gives the lookout the entry that it would have had all along.
    pub(super) fn enrol(&mut self) {
        let Some(lookout) = self.mailbox.lookout.take() else {
            return;
        };
        let (me, arrived) = (lookout.operation, lookout.message.is_some());
        let ties = Ties {
            connection: lookout.wanted,
            ..Ties::default()
        };
        self.operations.unhold(me);
        let prepare = |receive: &mut Receive| {
            (receive.wanted, receive.id) = (lookout.wanted, lookout.id);
            (receive.message, receive.returnable) = (lookout.message, arrived);
        };
        let inserted = self.insert(ties, Claim::Future(None), &mut None, prepare);
        assert!(inserted.is_ok_and(|id| id == me), "its id was held");
        self.operations[me].done = arrived;
        self.step(me);
    }

    /// The next message from `wanted`, if the whole of it is here. That needs no entry in the table.
    #[inline]
    pub fn take_queued(&mut self, wanted: Option<Id>, id: u16) -> Option<Received> {
        if self.settings.busy_poll && !self.mailbox.has_letters(wanted, id) {
            self.gather();
        }
        let letter = self.mailbox.pop(wanted, id)?;
        if letter.rendezvous.is_some() {
            self.mailbox.unpop(wanted, letter);
            return None;
        }
        self.discharge(letter.message.source, letter.cost);
        Some(letter.message)
    }

    /// Puts a message that no future has returned back at the front of its queue.
    pub fn give_back(&mut self, mut message: Received) {
        let live = |id: &Id| {
            let connection = self.connections.get(*id);
            connection.is_some_and(|each| each.owned || each.phase < Phase::Closed)
        };
        message.source = message.source.filter(live);
        let (rendezvous, cost) = (None, 0);
        self.file(
            Letter {
                message,
                rendezvous,
                cost,
            },
            true,
        );
    }

    /// An error ends the connection.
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
                Body::Eager(data) if self.show_lookout(source, id, header, data).is_ok() => {
                    return Ok(());
                }
                _ => self.enrol(),
            }
        }
        let (data, rendezvous) = match body {
            Body::Eager(data) => (data, None),
            Body::Rendezvous(rendezvous) => (&[][..], Some(rendezvous)),
        };
        let len = rendezvous
            .as_ref()
            .map_or(data.len(), |rendezvous| rendezvous.len);
        // A peer with credit was charged for the data wherever it is, and must get as much back.
        let credited = source.is_some_and(|source| !self.connections[source].plain);
        let mut letter = Letter {
            cost: cost(header.len(), if credited { len } else { data.len() }),
            rendezvous,
            message: Received {
                id,
                source,
                len,
                ..Received::default()
            },
        };
        let receiver = self.mailbox.receiver(source, id);
        let taker = receiver.filter(|&id| letter.rendezvous.is_none() && self.can_take(id, len));
        let buffer = taker.and_then(|id| self.operations[id].buffer.as_ref());
        let kept = match buffer {
            Some(_) => &[],
            None => data,
        };
        let stored = self.charge(source, letter.cost).and_then(|()| {
            self.mailbox.store(header, &mut letter.message.header)?;
            self.mailbox.store(kept, &mut letter.message.data)
        });
        if let Err(error) = stored {
            self.mailbox.unwanted.extend(letter.rendezvous);
            self.mailbox.overflowed |= source.is_none();
            return Err(error);
        }
        match (taker, receiver) {
            (Some(taker), _) => self.hand_over(taker, letter, data),
            (None, Some(_)) => self.file(letter, false),
            (None, None) => self.mailbox.push(letter, false),
        }
        Ok(())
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
        let mut message = Received {
            id,
            source,
            len: data.len(),
            ..Received::default()
        };
        self.mailbox.store(header, &mut message.header)?;
        self.mailbox.store(data, &mut message.data)?;
        let cost = cost(header.len(), data.len());
        self.charge(source, cost)?;
        if let Some(lookout) = &mut self.mailbox.lookout {
            lookout.message = Some(message);
        }
        self.discharge(source, cost);
        Ok(())
    }

    /// Whether a waiting receiver can have an eager message at once. One that is scheduled has an
    /// earlier letter to take.
    #[inline]
    fn can_take(&self, receiver: Id, len: usize) -> bool {
        let entry = &self.operations[receiver];
        !entry.scheduled && (entry.buffer.is_none() || entry.bytes >= len)
    }

    /// Gives a message to a receiver that waits, copying `data` straight into its buffer if it has one.
    fn hand_over(&mut self, receiver: Id, letter: Letter, data: &[u8]) {
        let buffer = self.operations[receiver].buffer.as_ref();
        let returnable = buffer.is_none();
        if let Some(buffer) = buffer {
            scatter(buffer, 0, data, data.len());
        }
        self.discharge(letter.message.source, letter.cost);
        self.with(receiver, |receive: &mut Receive, _| {
            (receive.message, receive.returnable) = (Some(letter.message), returnable);
        });
        self.operations[receiver].done = true;
        self.try_settle(receiver);
    }

    fn file(&mut self, letter: Letter, front: bool) {
        let Received { source, id, .. } = letter.message;
        let eager = letter.rendezvous.is_none();
        self.enrol_lookout();
        self.mailbox.push(letter, front);
        self.offer(source, id, eager);
    }

    /// Has the next receiver look at the queue: at once, if that cannot need a native call.
    fn offer(&mut self, source: Option<Id>, id: u16, eager: bool) {
        match self.mailbox.receiver(source, id) {
            Some(receiver) if eager && !self.operations[receiver].scheduled => self.step(receiver),
            Some(receiver) => self.schedule(receiver),
            None => {}
        }
    }

    #[inline]
    fn charge(&mut self, source: Option<Id>, cost: usize) -> Result<()> {
        let limit = self.settings.receive_queue;
        let queued = match source {
            Some(id) => &mut self.connections[id].queued,
            None => &mut self.mailbox.stray,
        };
        if *queued >= limit {
            return Err(overflow(limit));
        }
        *queued = queued.saturating_add(cost);
        Ok(())
    }

    #[inline]
    fn discharge(&mut self, source: Option<Id>, cost: usize) {
        let Some(id) = source else {
            self.mailbox.stray -= cost;
            return;
        };
        let connection = &mut self.connections[id];
        connection.queued -= cost;
        connection.consumed = connection.consumed.saturating_add(cost);
        if connection.consumed >= self.settings.receive_queue / 4 {
            let bytes = mem::take(&mut connection.consumed) as u64;
            self.send_control(id, Control::Credit { bytes }, &[]);
        }
    }

    /// A connection has gone. If no handle ever had it, its letters `stay` for the worker.
    pub fn orphan_letters(&mut self, source: Id, stay: bool) {
        for mut letter in self.mailbox.remove(source).into_iter().filter(|_| stay) {
            letter.message.source = None;
            match self.charge(None, letter.cost) {
                Ok(()) => self.file(letter, false),
                Err(_) => self.mailbox.overflowed = true,
            }
        }
    }
}

fn overflow(limit: usize) -> Error {
    let text = format!(
        "messages were lost: a peer with no flow control sent more than the receive queue's \
         {limit} bytes; receive sooner, or raise the limit"
    );
    Error::new(ErrorKind::LimitReached, text)
}

/// Copies `data` to the bytes of a writable host buffer from `offset` on, as part of `total`.
pub(super) fn scatter(buffer: &RawBuffer, offset: usize, mut data: &[u8], total: usize) {
    assert!(buffer.location() == Location::Host);
    let copier = Copier::new(total);
    for segment in buffer.segments(offset..offset + data.len()) {
        // SAFETY: the table owns the buffer, which came from a `BufferMut` and holds the segment.
        unsafe { copier.copy(buffer.address(segment), data.as_ptr(), segment.len) };
        data = &data[segment.len..];
    }
}

impl Receive {
    fn wait(&mut self, state: &mut State, me: Id) -> Result<Step> {
        match self.wanted {
            Some(id) => state.connections[id].error.clone().map_or(Ok(()), Err)?,
            None if state.stop_by.is_some() => return Err(State::stopped()),
            None if mem::take(&mut state.mailbox.overflowed) => {
                return Err(overflow(state.settings.receive_queue));
            }
            None => {}
        }
        if !mem::replace(&mut self.waiting, true) {
            state.mailbox.wait(self.wanted, self.id, me);
        }
        Ok(Step::Wait)
    }

    /// Leaves the line, and lets the next in it see what is queued.
    fn stop_waiting(&mut self, state: &mut State, me: Id) {
        if mem::take(&mut self.waiting) {
            state.mailbox.stop_waiting(self.wanted, self.id, me);
            if state.mailbox.has_letters(self.wanted, self.id) {
                state.offer(self.wanted, self.id, false);
            }
        }
    }

    /// Makes sure that the letter has somewhere to go.
    fn make_room(&mut self, state: &State, me: Id, letter: &Letter) -> Result<()> {
        let (entry, len) = (&state.operations[me], letter.message.len);
        if entry.buffer.is_some() && entry.bytes < len {
            let text = format!(
                "the next message has {len} bytes, and the buffer {}",
                entry.bytes
            );
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        if entry.buffer.is_none() && letter.rendezvous.is_some() {
            reserve(self.landing.insert(Vec::new()), len)?;
        }
        Ok(())
    }
}

impl Operation for Receive {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let Some(letter) = state.mailbox.pop(self.wanted, self.id) else {
            return self.wait(state, me);
        };
        if letter.rendezvous.is_some() && state.native.is_none() {
            state.mailbox.push(letter, true);
            return Ok(Step::Again);
        }
        if let Err(error) = self.make_room(state, me, &letter) {
            state.mailbox.push(letter, true);
            return Err(error);
        }
        self.stop_waiting(state, me);
        let Letter {
            message,
            rendezvous,
            cost,
        } = letter;
        let Received { source, len, .. } = *self.message.insert(message);
        let entry = &state.operations[me];
        self.returnable = entry.buffer.is_none();
        if let (Some(data), Some(native)) = (rendezvous, &state.native) {
            let target = match &mut self.landing {
                Some(landing) => Local::new(landing.as_mut_ptr(), len, Location::Host),
                None => entry.whole(len, &mut self.elements),
            };
            // SAFETY: the target has room, and the table holds it until the request ends.
            let posted = unsafe { native.fetch(data, me.0, target) };
            if let Some(source) = source {
                state.tie(me, source);
            }
            state
                .track(me, posted)
                .inspect_err(|_| state.discharge(source, cost))?;
        } else if let (Some(buffer), Some(message)) = (&entry.buffer, &mut self.message) {
            scatter(buffer, 0, message.data.as_slice(), len);
            state.mailbox.recycle(mem::take(&mut message.data));
        }
        state.discharge(source, cost);
        Ok(Step::Done)
    }

    fn completed(&mut self, completion: &Completion) -> Status {
        if let Some(message) = &mut self.message {
            message.len = message.len.min(completion.length);
        }
        completion.status
    }

    fn outlives_its_future(&self) -> bool {
        self.message.is_some()
    }

    fn finish(&mut self, state: &mut State, me: Id) {
        self.stop_waiting(state, me);
        let (entry, landing) = (&state.operations[me], self.landing.take());
        if entry.error.is_some() {
            self.message = None;
        } else if let (Some(mut landing), Some(message)) = (landing, &mut self.message) {
            // SAFETY: the request has filled this much of the vector's capacity.
            unsafe { landing.set_len(message.len) };
            message.data = Payload::Heap(landing);
        }
    }

    fn retire(&mut self, state: &mut State) {
        let returnable = mem::take(&mut self.returnable);
        if let Some(message) = self.message.take().filter(|_| returnable) {
            state.give_back(message);
        }
    }
}

impl Output<Received> for Receive {
    fn output(&mut self) -> Received {
        self.message.take().expect("it succeeded")
    }
}
