//! Receives active and tagged messages, from one peer or from any.
//!
//! A receive that fails, or whose future is dropped, gives back the message that it had matched.
//! If the data is on its way, the sender's later messages wait until it has come.

use std::mem;
use std::time::{Duration, Instant};

use memory::cuda::engine::Extent;
use memory::engine::RawBuffer;
use memory::{Error, ErrorKind, Location, Result};

use super::arrival::overflow;
use super::connection::Connection;
use super::device::gpu_of;
use super::message_queue::{
    Channel, Payload, QueuedMessage, Received, Remote, Return, TAGGED, reserve,
};
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::table::{Claim, Scope};
use super::tag_queue::Filter;
use super::target::{Target, gather, scatter};
use super::ticket::{Output, Ticket};
use crate::native::{Completion, Iov, Local, Status};

/// A message from no connection counts as cut off below this many bytes a second.
const SLOWEST: u64 = 8 << 20;

#[derive(Clone, Copy)]
pub(super) enum Wanted {
    /// A sender, or `None` for any, and a message id.
    Active(Option<Id>, Channel),
    Tagged(Filter),
}

/// Where the data of a matched message is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Data {
    #[default]
    InMessage,
    Arriving,
    /// In `scratch` if there is one, and otherwise in the buffer.
    InTarget,
    Lost,
}

#[derive(Default)]
pub(super) struct Receive {
    wanted: Wanted,
    /// It is queued, with this rank if the queue is for tags.
    waiting: Option<u64>,
    /// A tagged message that has matched, until its data is taken.
    queued: Option<QueuedMessage>,
    /// The message does not fit, and goes once the caller has been told.
    too_long: bool,
    message: Option<Received>,
    data: Data,
    /// Where the data goes if not to a buffer.
    scratch: Option<Vec<u8>>,
    /// The marks in the target that the data had not overwritten at the last look.
    marks: usize,
    elements: Vec<Iov>,
    /// Present if it only peeks: then a copy of all but the message's data.
    peeked: Option<Box<Received>>,
}

/// A message that is still queued, without its data.
pub(crate) struct Peeked(pub Received);

impl Default for Wanted {
    fn default() -> Self {
        Self::Active(None, 0)
    }
}

impl State {
    /// Receives from `wanted` or from anyone, into `buffer` or a vector of the message's size.
    pub fn receive(
        &mut self,
        wanted: Option<Id>,
        id: Channel,
        buffer: Option<RawBuffer>,
    ) -> Ticket<Received> {
        self.promote_fast_receive();
        let location = buffer.as_ref().map_or(Location::Host, RawBuffer::location);
        let scope = match wanted.map(|id| self.connections.get(id)) {
            _ if location != Location::Host => {
                let text = "a message cannot be received into device memory: use get or put";
                Err(Error::new(ErrorKind::Unsupported, text))
            }
            Some(None) => Err(Connection::gone()),
            _ => Ok(Scope {
                connection: wanted,
                ..Scope::default()
            }),
        };
        self.submit(scope, buffer, |receive: &mut Receive| {
            receive.prepare(Wanted::Active(wanted, id));
        })
    }

    /// Waits as a receive would, and leaves the message queued.
    pub fn peek(&mut self, wanted: Option<Id>, id: u16) -> Ticket<Peeked> {
        self.promote_fast_receive();
        let scope = match wanted.map(|id| self.connections.get(id)) {
            Some(None) => Err(Connection::gone()),
            _ => Ok(Scope {
                connection: wanted,
                ..Scope::default()
            }),
        };
        self.submit(scope, None, |receive: &mut Receive| {
            receive.prepare(Wanted::Active(wanted, id.into()));
            receive.peeked = Some(Box::default());
        })
    }

    /// Gives the fast receive the entry that it would have had all along.
    pub(super) fn promote(&mut self) {
        let Some(fast_receive) = self.message_queue.fast_receive.take() else {
            return;
        };
        let (me, arrived) = (fast_receive.operation, fast_receive.message.is_some());
        let scope = Scope {
            connection: fast_receive.wanted,
            ..Scope::default()
        };
        self.operations.unhold(me);
        let prepare = |receive: &mut Receive| {
            receive.prepare(Wanted::Active(fast_receive.wanted, fast_receive.id));
            receive.message = fast_receive.message;
        };
        // It was admitted when its id was held, and the table may have filled since.
        let inserted = self.insert(scope, Claim::Internal, &mut None, prepare);
        assert!(inserted.is_ok_and(|id| id == me), "its id was held");
        self.operations[me].claim = Claim::Future(None);
        if arrived {
            self.operations[me].stop();
        }
        self.step(me);
    }

    /// Looks, on the driver's tick, at the messages whose data is on its way.
    pub fn watch_fetches(&mut self, now: Instant) {
        let mut fetches = mem::take(&mut self.message_queue.fetches);
        fetches.retain(|&(id, started)| {
            let watch = |receive: &mut Receive, state: &mut State| {
                receive.watch(state, id, now.saturating_duration_since(started))
            };
            let cut_off = self.with(id, watch).flatten();
            if cut_off == Some(true) {
                if self.tags.wary {
                    let text = "the message's sender was lost when part of it had arrived";
                    self.fail(id, Error::new(ErrorKind::PeerLost, text));
                }
                self.stop_expecting_return(id);
            }
            cut_off.is_some()
        });
        fetches.append(&mut self.message_queue.fetches);
        self.message_queue.fetches = fetches;
    }
}

impl Receive {
    #[inline]
    pub fn prepare(&mut self, wanted: Wanted) {
        self.wanted = wanted;
        self.data = Data::InMessage;
    }

    pub fn has_matched(&self) -> bool {
        self.queued.is_some() || self.message.is_some()
    }

    pub fn tag_endpoint(&self) -> Option<Id> {
        match self.wanted {
            Wanted::Tagged(filter) => filter.endpoint,
            Wanted::Active(..) => None,
        }
    }

    pub fn take_message(&mut self, state: &mut State, me: Id, queued: QueuedMessage) {
        self.stop_waiting(state, me);
        self.queued = Some(queued);
    }

    /// Takes an eager message. If there is a buffer, the data is `data` and not in the message.
    #[inline]
    pub fn take_whole(&mut self, state: &State, me: Id, message: Received, data: &[u8]) {
        if let Some(buffer) = &state.operations[me].buffer {
            scatter(buffer, 0, data, data.len());
            self.data = Data::InTarget;
        }
        self.message = Some(message);
    }

    fn next_message(&mut self, state: &mut State) -> Option<QueuedMessage> {
        match self.wanted {
            Wanted::Active(source, id) => {
                if let Some(connection) = source.filter(|&each| state.may_claim(each, id)) {
                    state.claim_unnamed(connection, id);
                }
                state.message_queue.pop(source, id)
            }
            Wanted::Tagged(_) if self.queued.is_some() || self.waiting.is_some() => {
                self.queued.take()
            }
            Wanted::Tagged(filter) => state.tags.pop(filter, &state.message_queue.returns),
        }
    }

    fn wait(&mut self, state: &mut State, me: Id) -> Result<Step> {
        match self.wanted {
            Wanted::Tagged(filter) => state.check_tag_wait(filter)?,
            Wanted::Active(Some(connection), id) => {
                state.connection_error(connection).map_or(Ok(()), Err)?;
                state.check_unnamed(connection, id)?;
            }
            Wanted::Active(None, _) if state.stop_by.is_some() => return Err(State::stopped()),
            Wanted::Active(None, _) if mem::take(&mut state.message_queue.overflowed) => {
                return Err(overflow(state.settings.receive_queue));
            }
            Wanted::Active(None, _) => {}
        }
        if self.waiting.is_none() {
            self.waiting = Some(match self.wanted {
                Wanted::Active(source, id) => {
                    state.message_queue.wait(source, id, me);
                    0
                }
                Wanted::Tagged(filter) => {
                    let has_buffer = state.operations[me].buffer.is_some();
                    state.tags.wait(me, filter, has_buffer)
                }
            });
        }
        Ok(Step::Wait)
    }

    /// Leaves the queue of receivers, and lets the next see what is queued.
    #[inline]
    fn stop_waiting(&mut self, state: &mut State, me: Id) {
        match (self.waiting.take(), self.wanted) {
            (None, _) => {}
            (Some(rank), Wanted::Tagged(_)) => state.tags.stop_waiting(rank),
            (Some(_), Wanted::Active(source, id)) => {
                state.message_queue.stop_waiting(source, id, me);
                if state.message_queue.has_messages(source, id)
                    || source.is_some_and(|connection| state.may_claim(connection, id))
                {
                    state.offer(source, id, false);
                }
            }
        }
    }

    /// Keeps a message whose data it cannot take now.
    fn put_off(&mut self, state: &mut State, queued: QueuedMessage) {
        match self.wanted {
            Wanted::Active(..) => state.message_queue.push(queued, true),
            Wanted::Tagged(_) => self.queued = Some(queued),
        }
    }

    /// Makes sure that the message has somewhere to go.
    fn make_room(&mut self, state: &State, me: Id, queued: &QueuedMessage) -> Result<()> {
        let (entry, len) = (&state.operations[me], queued.message.len);
        if entry.buffer.is_some() && entry.bytes < len {
            let room = entry.bytes;
            let text = match self.wanted {
                Wanted::Active(..) => "the next message has".to_owned(),
                Wanted::Tagged(_) => {
                    self.too_long = true;
                    let tag = queued.message.tag();
                    format!("dropped a message with tag {tag:#x}: it has")
                }
            };
            let text = format!("{text} {len} bytes, and the buffer {room}");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        if entry.buffer.is_none() && queued.remote.is_some() {
            reserve(self.scratch.insert(Vec::new()), len)?;
        }
        Ok(())
    }

    /// Copies an eager message into the buffer, if there is one.
    fn fill(&mut self, state: &mut State, me: Id) -> Result<()> {
        let (Some(buffer), Some(message)) = (&state.operations[me].buffer, &mut self.message)
        else {
            return Ok(());
        };
        let data = message.data.as_slice();
        if buffer.location() == Location::Host {
            scatter(buffer, 0, data, data.len());
            state.message_queue.recycle(mem::take(&mut message.data));
            self.data = Data::InTarget;
        } else if let Some(gpu) = gpu_of(buffer)?.filter(|_| !data.is_empty()) {
            let source = Extent::of_spans(Location::Host, [(data.as_ptr().cast_mut(), data.len())]);
            let target = Extent::of_buffer(gpu.ordinal(), buffer, 0..data.len());
            // SAFETY: the table holds the buffer and this box, with the message, until it settles.
            unsafe { state.copy_on_gpu(me, &gpu, source, target) }?;
        }
        Ok(())
    }

    fn fetch(&mut self, state: &mut State, me: Id, remote: Remote) -> Result<Step> {
        let Some(Received { source, len, .. }) = self.message else {
            unreachable!("it has matched");
        };
        let (entry, native) = (&state.operations[me], state.worker()?);
        // SAFETY: the target has room for `len` bytes, which nothing else uses yet.
        self.marks = unsafe { Target::new(&mut self.scratch, &entry.buffer, len).mark() };
        let target = match &mut self.scratch {
            Some(scratch) => Local::new(scratch.as_mut_ptr(), len, Location::Host),
            None => entry.whole(len, &mut self.elements),
        };
        // SAFETY: the target has room, and the table holds it until the request ends.
        let posted = unsafe {
            match remote {
                Remote::Rendezvous(data) => native.fetch(data, me.0, target),
                Remote::Tagged(data) => native.fetch_tagged(data, me.0, target),
            }
        };
        self.data = posted.status().map_or(Data::Arriving, Data::after);
        if self.data == Data::Arriving && (self.marks > 0 || source.is_none()) {
            state.message_queue.fetches.push((me, Instant::now()));
        }
        if let Some(source) = source {
            state.tie(me, source);
        }
        if !self.is_anonymous() {
            return state.track(me, posted).map(|()| Step::Done);
        }
        match state.track(me, posted) {
            Err(error) if error.kind() != ErrorKind::PeerLost => Err(error),
            _ => self.await_anonymous(state),
        }
    }

    /// Whether it has matched a tagged message whose sender is unknown.
    fn is_anonymous(&self) -> bool {
        (self.message.as_ref()).is_some_and(|each| each.id == TAGGED && each.source.is_none())
    }

    fn await_anonymous(&mut self, state: &State) -> Result<Step> {
        match self.data {
            Data::Arriving => {
                let ended = (self.tag_endpoint()).and_then(|id| state.connection_error(id));
                ended.map_or(Ok(Step::Wait), Err)
            }
            // The message went with its sender, which must not fail a wait for any other peer's.
            Data::Lost => {
                self.message = None;
                self.scratch = None;
                self.data = Data::InMessage;
                Ok(Step::Again)
            }
            Data::InMessage | Data::InTarget => Ok(Step::Done),
        }
    }

    /// Counts moving data as a sign of life. While data is due, says whether it has been cut off.
    fn watch(&mut self, state: &mut State, me: Id, waited: Duration) -> Option<bool> {
        let message = (self.message.as_ref()).filter(|_| self.data == Data::Arriving)?;
        let Some(source) = message.source else {
            let allowance = Duration::from_millis(message.len as u64 / (SLOWEST / 1000));
            return Some(waited > state.settings.drain_timeout.saturating_add(allowance));
        };
        let connection = state.connections.get_mut(source)?;
        if !connection.liveness.has_heard() {
            let target = Target::new(&mut self.scratch, &state.operations[me].buffer, message.len);
            // SAFETY: `fetch` marked it.
            let marks = unsafe { target.marks_left() };
            if mem::replace(&mut self.marks, marks) != marks {
                connection.hear();
            }
        }
        Some(false)
    }

    /// Holds the sender's later messages back until this one has been given back.
    fn promise_return(&self, state: &mut State, me: Id) {
        let Some(message) = &self.message else { return };
        if let Some(source) = message.source.filter(|&id| state.has_ended(id)) {
            if self.data == Data::Arriving {
                state.drop_after(source, message.id, message.number);
            }
            return;
        }
        let returns = &mut state.message_queue.returns;
        if returns.iter().all(|each| each.receiver != me) {
            returns.push(Return {
                receiver: me,
                source: message.source,
                id: message.id,
                tag: (message.id == TAGGED).then(|| message.tag()),
                number: message.number,
            });
        }
    }

    /// Copies the data out of the buffer, which goes back to its owner.
    fn copy_out(&mut self, state: &mut State, me: Id, len: usize) -> Result<()> {
        let buffer = state.operations[me].buffer();
        let scratch = self.scratch.insert(Vec::new());
        reserve(scratch, len)?;
        let Some(gpu) = gpu_of(buffer)?.filter(|_| len > 0) else {
            // SAFETY: `scratch` has room.
            unsafe { gather(buffer, scratch.as_mut_ptr(), len) };
            return Ok(());
        };
        let source = Extent::of_buffer(gpu.ordinal(), buffer, 0..len);
        let target = Extent::of_spans(Location::Host, [(scratch.as_mut_ptr(), len)]);
        // SAFETY: the table holds the buffer and `scratch` until the operation has settled.
        unsafe { state.copy_on_gpu(me, &gpu, source, target) }?;
        self.promise_return(state, me);
        Ok(())
    }

    #[cold]
    fn give_back(&mut self, state: &mut State, me: Id) {
        if let Some(queued) = self.queued.take_if(|_| !self.too_long) {
            state.give_back(queued);
        }
        if let Some(message) = self.message.take() {
            // A peek that waited has been handed the message, as any receive is.
            if let Some(peeked) = &mut self.peeked {
                **peeked = message.without_data();
            }
            if self.data == Data::InMessage {
                state.give_back(message.into());
            } else if let Some(source) = message.source {
                let text =
                    "the connection has ended, since a message on it could not be fetched or kept";
                if !state.has_ended(source) {
                    state.fail_connection(source, Error::new(ErrorKind::PeerLost, text));
                }
            }
        }
        state.stop_expecting_return(me);
    }
}

impl Data {
    fn after(status: Status) -> Self {
        match status {
            Status::OK => Self::InTarget,
            _ => Self::Lost,
        }
    }
}

impl Operation for Receive {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if self.message.is_some() {
            return self.await_anonymous(state);
        }
        let Some(mut queued) = self.next_message(state) else {
            return self.wait(state, me);
        };
        if queued.remote.is_some() {
            if queued.message.source.is_some_and(|id| state.has_ended(id)) {
                state.lose(queued);
                return Ok(Step::Again);
            }
            if state.native.is_none() {
                self.put_off(state, queued);
                return Ok(Step::Again);
            }
        }
        if let (Some(peeked), Wanted::Active(source, _)) = (&mut self.peeked, self.wanted) {
            **peeked = queued.message.without_data();
            state.message_queue.unpop(source, queued);
            return Ok(Step::Done);
        }
        if let Err(error) = self.make_room(state, me, &queued) {
            self.put_off(state, queued);
            return Err(error);
        }
        self.stop_waiting(state, me);
        state.discharge(&mut queued);
        self.message = Some(queued.message);
        match queued.remote {
            Some(remote) => self.fetch(state, me, remote),
            None => self.fill(state, me).map(|()| Step::Done),
        }
    }

    fn completed(&mut self, completion: &Completion) -> Status {
        self.data = Data::after(completion.status);
        if let (Some(message), Data::InTarget) = (&mut self.message, self.data) {
            message.len = message.len.min(completion.length);
        }
        let lost = || completion.status.request_error().kind() == ErrorKind::PeerLost;
        match self.data == Data::Lost && self.is_anonymous() && lost() {
            true => Status::OK,
            false => completion.status,
        }
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        self.stop_waiting(state, me);
        let entry = &state.operations[me];
        self.too_long &= !matches!(entry.claim, Claim::Nobody);
        if entry.outstanding > 0 {
            self.promise_return(state, me);
        }
    }

    fn outlives_its_future(&self) -> bool {
        false
    }

    fn holds_a_message(&self) -> bool {
        self.has_matched()
    }

    fn wind_down(&mut self, state: &mut State, me: Id) {
        let (Some(message), Data::InTarget) = (&self.message, self.data) else {
            return;
        };
        let entry = &mut state.operations[me];
        // A sender's goodbye can be taken before the completion of its last message.
        let is_loss = |error: &Error| error.kind() == ErrorKind::PeerLost;
        if matches!(entry.claim, Claim::Future(_))
            && self.scratch.is_some() == entry.buffer.is_none()
            && entry.life.error().is_some_and(is_loss)
        {
            entry.life = proto::Operation::default();
            return state.stop_expecting_return(me);
        }
        if self.scratch.is_none() && self.copy_out(state, me, message.len).is_err() {
            self.data = Data::Lost;
        }
    }

    fn finish(&mut self, state: &mut State, me: Id) {
        self.stop_waiting(state, me);
        if let (Some(mut scratch), Some(message), Data::InTarget) =
            (self.scratch.take(), &mut self.message, self.data)
        {
            // SAFETY: a request or a copy has filled this much of the vector's capacity.
            unsafe { scratch.set_len(message.len) };
            message.data = Payload::Heap(scratch);
            self.data = Data::InMessage;
        }
        if state.operations[me].life.error().is_some() || self.peeked.is_some() {
            self.give_back(state, me);
        }
    }

    fn retire(&mut self, state: &mut State) {
        self.too_long = false;
        self.peeked = None;
        if let Some(queued) = self.queued.take() {
            state.discard(queued);
        }
    }
}

impl Output<Received> for Receive {
    fn output(&mut self) -> Received {
        self.message.take().expect("it succeeded")
    }
}

impl Output<Peeked> for Receive {
    fn output(&mut self) -> Peeked {
        Peeked(*self.peeked.take().expect("it is a peek"))
    }
}
