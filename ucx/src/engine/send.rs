//! Sends active and tagged messages, no faster than the peer's receive queue takes them.

use std::convert::identity;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::Instant;

use memory::engine::RawBuffer;
use memory::{Error, ErrorKind, Location, Result};

use super::connection::Connection;
use super::message_queue::cost;
use super::slab::Id;
use super::state::{Guard, Operation, Shared, State, Step};
use super::table::{Claim, Scope};
use super::ticket::Ticket;
use crate::native::{Completion, Endpoint, Iov, Local, Mapped, Posted, Status, Worker};
use crate::wire::{Batch, CONTROL_ID, LONGEST_PART, tag_header, wrap_header};

/// A message up to this size is tried within the call even if UCX could not be left with its buffer.
const SHORT: usize = 2048;

/// What has become of a message that has no entry in the table.
#[repr(usize)]
enum Attempt {
    Sent,
    /// Nothing.
    Unsent,
    /// UCX has it, with its header in `spare_header`. The table must get those, the buffer and
    /// this registration before the lock is released.
    Pending(Option<Arc<Mapped>>),
    Failed(Status),
}

#[derive(Default)]
struct Send {
    connection: Id,
    protocol: Protocol,
    header: Vec<u8>,
    elements: Vec<Iov>,
    stage: Stage,
}

/// A caller's message.
struct Message<'a> {
    to: Id,
    protocol: Protocol,
    header: &'a [u8],
    buffer: RawBuffer,
}

/// How a message travels.
#[derive(Clone, Copy)]
enum Protocol {
    /// As an active message with this id, by rendezvous if UCX chooses so.
    Active(u16),
    Eager(u16),
    Rendezvous(u16),
    /// As one of UCX's own tagged messages, to a plain peer.
    Tagged {
        tag: u64,
        synchronous: bool,
    },
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unsent,
    /// It is queued for credit.
    Blocked,
    /// UCX has it, and will deliver it even if the operation times out.
    Posted,
}

impl Default for Protocol {
    fn default() -> Self {
        Self::Active(0)
    }
}

impl Protocol {
    /// The one for a message of `len` bytes on this connection.
    #[inline(always)]
    fn refine(self, connection: &Connection, len: usize, eager_limit: usize) -> Self {
        match self {
            Self::Active(id) if connection.eager_only => Self::Eager(id),
            Self::Active(id) if len > eager_limit && !connection.plain => Self::Rendezvous(id),
            protocol => protocol,
        }
    }

    /// # Safety
    /// `header` and `data` stay valid until the request ends.
    #[inline(always)]
    unsafe fn post(
        self,
        worker: &Worker,
        endpoint: &Endpoint,
        token: u64,
        header: &[u8],
        data: Local,
    ) -> Posted {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Active(id) => worker.send(endpoint, token, (id, false), header, data),
                Self::Eager(id) => worker.send(endpoint, token, (id, true), header, data),
                Self::Rendezvous(id) => worker.send_rendezvous(endpoint, token, id, header, data),
                Self::Tagged { tag, synchronous } => {
                    worker.tag_send(endpoint, token, tag, synchronous, data)
                }
            }
        }
    }

    /// Sends a message within this call, or does nothing.
    ///
    /// # Safety
    /// `data` is valid for this call.
    #[inline(always)]
    unsafe fn try_post(
        self,
        worker: &Worker,
        endpoint: &Endpoint,
        header: &[u8],
        data: Local,
    ) -> Option<Posted> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Active(id) => worker.try_send(endpoint, id, header, data),
                Self::Tagged {
                    tag,
                    synchronous: false,
                } => worker.try_tag_send(endpoint, tag, data),
                _ => None,
            }
        }
    }
}

impl Shared {
    /// `wrap` makes the future, which is then written in its place.
    #[inline(always)]
    pub fn send<F>(
        &self,
        (to, id): (Id, u16),
        header: &[u8],
        buffer: RawBuffer,
        wrap: impl FnOnce(Ticket<()>) -> F,
    ) -> F {
        let (protocol, buffer) = (Protocol::Active(id), ManuallyDrop::new(buffer));
        match id {
            CONTROL_ID => {
                wrap(self.send_with_control_id(Message::new(to, protocol, header, buffer)))
            }
            _ => self.lock().send(to, protocol, header, buffer, wrap),
        }
    }

    #[cold]
    fn send_with_control_id(&self, message: Message<'_>) -> Ticket<()> {
        let state = self.lock();
        let header = &match state.connections.get(message.to).is_some_and(|it| it.plain) {
            true => message.header.to_vec(),
            false => wrap_header(message.header),
        };
        state.finish_send(Attempt::Unsent, Message { header, ..message })
    }

    pub fn tag_send(&self, to: Id, tag: u64, synchronous: bool, buffer: RawBuffer) -> Ticket<()> {
        let mut state = self.lock();
        // One of UCX's own tagged messages to this very worker arrives with no progress.
        let plain = state.connections.get(to).is_some_and(|it| it.plain);
        state.wake_driver |= plain && state.tags.is_awaited();
        let protocol = match (plain, synchronous) {
            (true, _) => Protocol::Tagged { tag, synchronous },
            (false, true) => Protocol::Rendezvous(CONTROL_ID),
            (false, false) => Protocol::Active(CONTROL_ID),
        };
        let buffer = ManuallyDrop::new(buffer);
        state.send(to, protocol, &tag_header(tag), buffer, identity)
    }
}

impl<'a> Message<'a> {
    /// The fast path makes none, and so keeps the parts in registers.
    #[inline(always)]
    fn new(to: Id, protocol: Protocol, header: &'a [u8], buffer: ManuallyDrop<RawBuffer>) -> Self {
        Self {
            to,
            protocol,
            header,
            buffer: ManuallyDrop::into_inner(buffer),
        }
    }
}

impl Guard<'_> {
    /// UCX may have the buffer before the table does, so a panic must not drop it.
    #[inline(always)]
    fn send<F>(
        mut self,
        to: Id,
        protocol: Protocol,
        header: &[u8],
        buffer: ManuallyDrop<RawBuffer>,
        wrap: impl FnOnce(Ticket<()>) -> F,
    ) -> F {
        match self.try_send(to, protocol, header, &buffer) {
            Attempt::Sent => {
                self.unlock();
                wrap(Ticket::ready(
                    Ok(()),
                    Some(ManuallyDrop::into_inner(buffer)),
                ))
            }
            attempt => wrap(self.finish_send(attempt, Message::new(to, protocol, header, buffer))),
        }
    }

    #[inline(never)]
    fn finish_send(mut self, attempt: Attempt, message: Message<'_>) -> Ticket<()> {
        let Message {
            to,
            protocol,
            header,
            buffer,
        } = message;
        let state = &mut *self;
        let attempt = match attempt {
            Attempt::Unsent => state.send_carefully(to, protocol, header, &buffer),
            attempt => Ok(attempt),
        };
        let attempt = attempt.and_then(|attempt| match attempt {
            Attempt::Unsent => state.operations.reserve(&Claim::Nobody).map(|_| attempt),
            _ => Ok(attempt),
        });
        let (stage, registration) = match attempt {
            Ok(Attempt::Sent) => return Ticket::ready(Ok(()), Some(buffer)),
            Ok(Attempt::Pending(registration)) => (Stage::Posted, registration),
            Ok(Attempt::Unsent) => {
                header.clone_into(&mut state.spare_header);
                (Stage::Unsent, None)
            }
            Ok(Attempt::Failed(status)) => {
                let error = state.request_error(to, status);
                return state.refuse(Some(to), error, Some(buffer));
            }
            Err(error) => return state.refuse(Some(to), error, Some(buffer)),
        };
        let limit = state.settings.eager_limit;
        let protocol = protocol.refine(&state.connections[to], buffer.len(), limit);
        let mut kept = mem::take(&mut state.spare_header);
        let ticket = state.submit(Ok(Scope::work(to)), Some(buffer), |send: &mut Send| {
            send.connection = to;
            send.protocol = protocol;
            send.stage = stage;
            mem::swap(&mut send.header, &mut kept);
        });
        state.spare_header = kept;
        state.release(registration);
        ticket
    }
}

/// The start of a buffer that is on the host, and plainly in one piece.
#[inline(always)]
fn start_of(buffer: &RawBuffer) -> Option<*mut u8> {
    (buffer.location() == Location::Host).then(|| buffer.flat_start())?
}

impl State {
    /// Sends a message about which nothing is unusual.
    #[inline(always)]
    fn try_send(
        &mut self,
        to: Id,
        protocol: Protocol,
        header: &[u8],
        buffer: &RawBuffer,
    ) -> Attempt {
        let is_admitted = self.admit().is_ok() && header.len() <= self.max_header;
        let is_open = |it: &&mut Connection| it.life.error().is_none() && it.credit.admits(None);
        let (true, Some(connection)) = (is_admitted, self.connections.get_mut(to).filter(is_open))
        else {
            return Attempt::Unsent;
        };
        if connection.burst.limit > 0 {
            add_to_batch(connection, protocol, header, buffer)
        } else if connection.burst.count(self.turns) {
            Attempt::Unsent
        } else {
            self.post_message(to, protocol, header, buffer, || start_of(buffer))
        }
    }

    /// Checks a message, puts it behind the batch of any burst, and sends it if it can.
    fn send_carefully(
        &mut self,
        to: Id,
        protocol: Protocol,
        header: &[u8],
        buffer: &RawBuffer,
    ) -> Result<Attempt> {
        // A burst goes on only if the transport has taken its batch, so a caller is never more
        // than one batch ahead of that.
        let goes_on = self.end_burst(to);
        let connection = self.admit_on(to)?;
        if header.len() > self.max_header {
            let text = format!(
                "a message's header can have at most {} bytes",
                self.max_header
            );
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        if !connection.credit.admits(None) {
            return Ok(Attempt::Unsent);
        }
        let fits_a_batch = !connection.plain && header.len().max(buffer.len()) <= LONGEST_PART;
        if goes_on && fits_a_batch {
            self.begin_batch(to);
            let connection = &mut self.connections[to];
            if let Attempt::Sent = add_to_batch(connection, protocol, header, buffer) {
                return Ok(Attempt::Sent);
            }
            self.end_burst(to);
        }
        let started = (self.connections[to].burst.takes_time() && fits_a_batch).then(Instant::now);
        let start = || (buffer.location() == Location::Host).then(|| buffer.contiguous())?;
        let attempt = self.post_message(to, protocol, header, buffer, start);
        if let (Attempt::Sent, Some(started)) = (&attempt, started) {
            self.time_send(to, started);
        }
        Ok(attempt)
    }

    /// Posts an admitted message if it can be at once, so that it enters the table only if it is pending.
    /// `start` finds the buffer's bytes, if they are on the host and in one piece.
    #[inline(always)]
    fn post_message(
        &mut self,
        to: Id,
        protocol: Protocol,
        header: &[u8],
        buffer: &RawBuffer,
        start: impl FnOnce() -> Option<*mut u8>,
    ) -> Attempt {
        let (connection, len) = (&mut self.connections[to], buffer.len());
        let (Some(worker), Some(endpoint)) = (&self.native, &connection.endpoint) else {
            return Attempt::Unsent;
        };
        let (posted, registration) = if let Some(token) =
            self.operations.next_slot().map(|it| it.id())
            && let Some((data, registration)) =
                (self.registrations).in_one_piece(worker, &self.settings, buffer, len)
        {
            let protocol = protocol.refine(connection, len, self.settings.eager_limit);
            let mut kept = &[][..];
            if !header.is_empty() {
                header.clone_into(&mut self.spare_header);
                kept = &self.spare_header;
            }
            // SAFETY: if the request is pending, the table gets all that it names.
            let posted = unsafe { protocol.post(worker, endpoint, token.0, kept, data) };
            (Some(posted), registration)
        } else if len <= SHORT
            && let Some(start) = start()
        {
            let data = Local::new(start, len, Location::Host);
            // SAFETY: the buffer is borrowed for the call.
            (
                unsafe { protocol.try_post(worker, endpoint, header, data) },
                None,
            )
        } else {
            (None, None)
        };
        let attempt = match posted {
            Some(Posted::Done) => {
                connection.credit.spend(cost(header.len(), len));
                self.active = true;
                Attempt::Sent
            }
            Some(Posted::Pending) => {
                self.spare_header.truncate(header.len());
                return Attempt::Pending(registration);
            }
            Some(Posted::Failed(status)) => Attempt::Failed(status),
            None => Attempt::Unsent,
        };
        self.release(registration);
        attempt
    }

    pub fn take_credit(&mut self, id: Id, bytes: u64) {
        if let Some(next) = self.connections[id].credit.add(bytes) {
            self.operations.schedule(next);
        }
    }
}

#[inline(always)]
fn add_to_batch(
    connection: &mut Connection,
    protocol: Protocol,
    header: &[u8],
    buffer: &RawBuffer,
) -> Attempt {
    let (Protocol::Active(id), Some(start)) = (protocol, start_of(buffer)) else {
        return Attempt::Unsent;
    };
    let (burst, len) = (&mut connection.burst, buffer.len());
    // SAFETY: the buffer has the data, and a burst's batch has the capacity of its limit.
    if !unsafe { Batch::push(&mut burst.batch, burst.limit, id, header, (start, len)) } {
        return Attempt::Unsent;
    }
    connection.credit.spend(cost(header.len(), len));
    Attempt::Sent
}

impl Send {
    fn unblock(&self, state: &mut State, me: Id) {
        if self.stage == Stage::Blocked
            && let Some(next) = state.connections[self.connection].credit.unblock(me)
        {
            state.operations.schedule(next);
        }
    }
}

impl Operation for Send {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let credit = &mut state.connections[self.connection].credit;
        if self.stage == Stage::Posted {
            state.count(me, 1);
        } else if credit.admits(Some(me)) {
            self.unblock(state, me);
            self.stage = Stage::Unsent;
            state.post(me, |post| {
                let (worker, endpoint, token) = (post.worker, post.endpoint, post.token);
                let data = post.message(&mut self.elements);
                // SAFETY: the table holds the buffer, header and elements until the request ends.
                post.track(unsafe {
                    (self.protocol).post(worker, endpoint, token, &self.header, data)
                })
            })?;
            self.stage = Stage::Posted;
        } else {
            if mem::replace(&mut self.stage, Stage::Blocked) != Stage::Blocked {
                credit.block(me);
            }
            return Ok(Step::Wait);
        }
        let cost = cost(self.header.len(), state.operations[me].bytes);
        state.connections[self.connection].credit.spend(cost);
        state.active = true;
        Ok(Step::Done)
    }

    fn completed(&mut self, completion: &Completion) -> Status {
        if completion.status != Status::OK {
            self.stage = Stage::Unsent;
        }
        completion.status
    }

    fn explain(&self, status: Status) -> Error {
        let error = status.request_error();
        match (self.protocol, error.kind()) {
            (Protocol::Active(id), ErrorKind::Unsupported | ErrorKind::InvalidInput) => {
                let text = format!(
                    "the peer refused a rendezvous with id {id}; it has no handler for that, or \
                     needs Connect::eager_only"
                );
                status.error(ErrorKind::Unsupported, text)
            }
            _ => error,
        }
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        self.unblock(state, me);
    }

    fn leaves_a_gap(&self) -> Option<Id> {
        (self.stage != Stage::Posted).then_some(self.connection)
    }
}
