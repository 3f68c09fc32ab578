//! Sends active and tagged messages, no faster than the peer's receive queue takes them.

use std::mem;

use memory::engine::RawBuffer;
use memory::{Error, ErrorKind, Location, Result};

use super::message_queue::cost;
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::table::{Claim, Scope};
use super::ticket::Ticket;
use crate::native::{Completion, Endpoint, Iov, Local, Posted, Status, Worker};
use crate::wire::{CONTROL_ID, tag_header, wrap_header};

/// A message up to this size is first tried with no entry in the table.
const SHORT: usize = 2048;

#[derive(Default)]
struct Send {
    connection: Id,
    protocol: Protocol,
    header: Vec<u8>,
    elements: Vec<Iov>,
    stage: Stage,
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
    /// # Safety
    /// `header` and `data` stay valid until the request ends.
    #[inline]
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
}

impl State {
    #[inline(always)]
    pub fn send(&mut self, to: Id, id: u16, header: &[u8], buffer: RawBuffer) -> Ticket<()> {
        match id {
            CONTROL_ID => self.send_with_control_id(to, header, buffer),
            _ => self.send_message(to, Protocol::Active(id), header, buffer),
        }
    }

    #[cold]
    fn send_with_control_id(&mut self, to: Id, header: &[u8], buffer: RawBuffer) -> Ticket<()> {
        let header = match self.connections.get(to).is_some_and(|it| it.plain) {
            true => header.to_vec(),
            false => wrap_header(header),
        };
        self.send_message(to, Protocol::Active(CONTROL_ID), &header, buffer)
    }

    #[inline]
    pub fn tag_send(
        &mut self,
        to: Id,
        tag: u64,
        synchronous: bool,
        buffer: RawBuffer,
    ) -> Ticket<()> {
        // One of UCX's own tagged messages to this very worker arrives with no progress.
        let plain = self.connections.get(to).is_some_and(|it| it.plain);
        self.wake_driver |= plain && self.tags.is_awaited();
        let protocol = match (plain, synchronous) {
            (true, _) => Protocol::Tagged { tag, synchronous },
            (false, true) => Protocol::Rendezvous(CONTROL_ID),
            (false, false) => Protocol::Active(CONTROL_ID),
        };
        self.send_message(to, protocol, &tag_header(tag), buffer)
    }

    #[inline(always)]
    fn send_message(
        &mut self,
        to: Id,
        protocol: Protocol,
        header: &[u8],
        buffer: RawBuffer,
    ) -> Ticket<()> {
        match self.try_send(to, protocol, header, &buffer) {
            Ok(true) => Ticket::ready(Ok(()), Some(buffer)),
            Ok(false) => self.start_send(to, protocol, header, buffer),
            Err(error) => self.refuse(Some(to), error, Some(buffer)),
        }
    }

    /// Checks a message, and says whether it has gone already.
    fn try_send(
        &mut self,
        to: Id,
        protocol: Protocol,
        header: &[u8],
        buffer: &RawBuffer,
    ) -> Result<bool> {
        let connection = self.admit_on(to)?;
        if header.len() > self.max_header {
            let text = format!(
                "a message's header can have at most {} bytes",
                self.max_header
            );
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        let len = buffer.len();
        let is_short = len <= SHORT && connection.credit.admits(None);
        let (true, Some(native), Some(endpoint)) = (is_short, &self.native, &connection.endpoint)
        else {
            return Ok(false);
        };
        let (Location::Host, Some(start)) = (buffer.location(), buffer.contiguous()) else {
            return Ok(false);
        };
        let data = Local::new(start, len, Location::Host);
        // SAFETY: the buffer is borrowed for the call.
        let sent = unsafe {
            match protocol {
                Protocol::Active(id) => native.try_send(endpoint, id, header, data),
                Protocol::Tagged {
                    tag,
                    synchronous: false,
                } => native.try_tag_send(endpoint, tag, data),
                _ => None,
            }
        };
        match sent {
            None => return Ok(false),
            Some(Ok(())) => self.spend(to, header.len(), len),
            Some(Err(status)) => return Err(self.request_error(to, status)),
        }
        Ok(true)
    }

    /// Posts a message at once if it can be, so that it enters the table only if it is pending.
    fn start_send(
        &mut self,
        to: Id,
        protocol: Protocol,
        header: &[u8],
        buffer: RawBuffer,
    ) -> Ticket<()> {
        let token = match self.operations.reserve(&Claim::Nobody) {
            Ok(token) => token.0,
            Err(error) => return self.refuse(Some(to), error, Some(buffer)),
        };
        let (connection, len) = (&self.connections[to], buffer.len());
        let protocol = match protocol {
            Protocol::Active(id) if connection.eager_only => Protocol::Eager(id),
            Protocol::Active(id) if len > self.settings.eager_limit && !connection.plain => {
                Protocol::Rendezvous(id)
            }
            protocol => protocol,
        };
        let mut kept = mem::take(&mut self.spare_header);
        kept.clear();
        kept.extend_from_slice(header);
        let (mut posted, mut registration) = (None, None);
        if connection.credit.admits(None)
            && let Some((worker, endpoint)) = self.native.as_ref().zip(connection.endpoint.as_ref())
            && let Some((data, mapped)) = self.in_one_piece(&buffer, len)
        {
            // SAFETY: if the request is pending, the table gets all that it names just below.
            posted = Some(unsafe { protocol.post(worker, endpoint, token, &kept, data) });
            registration = mapped;
        }
        let ticket = match posted {
            Some(Posted::Done) => {
                self.spend(to, header.len(), len);
                Ticket::ready(Ok(()), Some(buffer))
            }
            Some(Posted::Failed(status)) => {
                let error = self.request_error(to, status);
                self.refuse(Some(to), error, Some(buffer))
            }
            _ => self.submit(Ok(Scope::work(to)), Some(buffer), |send: &mut Send| {
                send.connection = to;
                send.protocol = protocol;
                send.stage = posted.map_or(Stage::Unsent, |_| Stage::Posted);
                mem::swap(&mut send.header, &mut kept);
            }),
        };
        self.spare_header = kept;
        self.release(registration);
        ticket
    }

    #[inline(always)]
    fn spend(&mut self, to: Id, header: usize, data: usize) {
        self.connections[to].credit.spend(cost(header, data));
        self.active = true;
    }

    pub fn take_credit(&mut self, id: Id, bytes: u64) {
        if let Some(next) = self.connections[id].credit.add(bytes) {
            self.operations.schedule(next);
        }
    }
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
        state.spend(
            self.connection,
            self.header.len(),
            state.operations[me].bytes,
        );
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
