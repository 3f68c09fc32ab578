//! Sends active and tagged messages, no faster than the peer's receive queue takes them.

use memory::engine::RawBuffer;
use memory::{Error, ErrorKind, Location, Result};

use super::message_queue::cost;
use super::operations::Scope;
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::ticket::Ticket;
use crate::native::{Completion, Iov, Local, Status};
use crate::wire::{CONTROL_ID, header_tag, tag_header};

/// A message up to this size is first tried with no entry in the table.
const SHORT: usize = 2048;

#[derive(Default)]
struct Send {
    connection: Id,
    id: u16,
    /// It ends only once a receive has matched it.
    synchronous: bool,
    header: Vec<u8>,
    elements: Vec<Iov>,
    stage: Stage,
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

/// The tag of a message that goes as one of UCX's own tagged messages.
#[inline(always)]
fn native_tag(plain: bool, id: u16, header: &[u8]) -> Option<u64> {
    (plain && id == CONTROL_ID).then(|| header_tag(header))?
}

#[inline]
pub(super) fn check_id(id: u16) -> Result<()> {
    if id < CONTROL_ID {
        return Ok(());
    }
    let text = format!("message id {id} is not below {CONTROL_ID}");
    Err(Error::new(ErrorKind::InvalidInput, text))
}

impl State {
    #[inline(always)]
    pub fn send(&mut self, to: Id, id: u16, header: &[u8], buffer: RawBuffer) -> Ticket<()> {
        match check_id(id) {
            Ok(()) => self.send_message(to, id, header, buffer),
            Err(error) => self.refuse_send(to, error, Some(buffer)),
        }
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
        self.wake_driver |=
            self.tags.is_awaited() && self.connections.get(to).is_some_and(|it| it.plain);
        match synchronous {
            true => self.start_send(to, (CONTROL_ID, true), &tag_header(tag), buffer),
            false => self.send_message(to, CONTROL_ID, &tag_header(tag), buffer),
        }
    }

    #[inline(always)]
    fn send_message(&mut self, to: Id, id: u16, header: &[u8], buffer: RawBuffer) -> Ticket<()> {
        match self.try_send(to, id, header, &buffer) {
            Ok(true) => Ticket::ready(Ok(()), Some(buffer)),
            Ok(false) => self.start_send(to, (id, false), header, buffer),
            Err(error) => self.refuse_send(to, error, Some(buffer)),
        }
    }

    fn start_send(
        &mut self,
        to: Id,
        (id, synchronous): (u16, bool),
        header: &[u8],
        buffer: RawBuffer,
    ) -> Ticket<()> {
        let admitted = self.admit_on(to).and_then(|_| self.admit_operation());
        if let Err(error) = admitted.and_then(|()| self.operations.reserve()) {
            return self.refuse_send(to, error, Some(buffer));
        }
        self.submit(Ok(Scope::work(to)), Some(buffer), |send: &mut Send| {
            send.connection = to;
            send.id = id;
            send.synchronous = synchronous;
            send.stage = Stage::Unsent;
            send.header.clear();
            send.header.extend_from_slice(header);
        })
    }

    /// Checks a message, and says whether it has gone already.
    fn try_send(&mut self, to: Id, id: u16, header: &[u8], buffer: &RawBuffer) -> Result<bool> {
        let connection = self.admit_on(to)?;
        if header.len() > self.max_header {
            let text = format!(
                "a message's header can have at most {} bytes",
                self.max_header
            );
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        let len = buffer.len();
        let free = connection.credit > 0 && connection.blocked.is_empty();
        let (true, Some(native), Some(endpoint)) =
            (free && len <= SHORT, &self.native, &connection.endpoint)
        else {
            return Ok(false);
        };
        let (Location::Host, Some(start)) = (buffer.location(), buffer.contiguous()) else {
            return Ok(false);
        };
        let data = Local::new(start, len, Location::Host);
        // SAFETY: the buffer is borrowed for the call.
        let sent = unsafe {
            match native_tag(connection.plain, id, header) {
                None => native.try_send(endpoint, id, header, data),
                Some(tag) => native.try_tag_send(endpoint, tag, data),
            }
        };
        match sent {
            None => Ok(false),
            Some(Ok(())) => {
                self.spend(to, cost(header.len(), len));
                self.active = true;
                Ok(true)
            }
            Some(Err(status)) => Err(match status.request_error() {
                error if error.kind() == ErrorKind::PeerLost => self.fail_connection(to, error),
                error => error,
            }),
        }
    }

    #[inline(always)]
    fn spend(&mut self, id: Id, cost: usize) {
        let connection = &mut self.connections[id];
        if !connection.plain {
            connection.credit = connection.credit.saturating_sub_unsigned(cost as u64);
        }
    }

    pub fn take_credit(&mut self, id: Id, bytes: u64) {
        let connection = &mut self.connections[id];
        connection.credit = connection.credit.saturating_add_unsigned(bytes);
        self.unblock(id);
    }

    fn unblock(&mut self, id: Id) {
        if let Some(&next) = self.connections[id].blocked.front() {
            self.schedule(next);
        }
    }
}

impl Operation for Send {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let connection = &mut state.connections[self.connection];
        if connection.credit <= 0 || connection.blocked.front().is_some_and(|&first| first != me) {
            if std::mem::replace(&mut self.stage, Stage::Blocked) != Stage::Blocked {
                connection.blocked.push_back(me);
            }
            return Ok(Step::Wait);
        }
        let plain = connection.plain;
        if std::mem::take(&mut self.stage) == Stage::Blocked {
            connection.blocked.pop_front();
            state.unblock(self.connection);
        }
        let (id, len) = (self.id, state.operations[me].bytes);
        let waits = !plain && (self.synchronous || len > state.settings.eager_limit);
        state.post(me, |post| {
            let (worker, endpoint, token) = (post.worker, post.endpoint, post.token);
            let (header, data) = (&self.header, post.message(&mut self.elements));
            // SAFETY: the table holds the buffer, header and elements until the request ends.
            post.track(unsafe {
                match native_tag(plain, id, header) {
                    Some(tag) => worker.tag_send(endpoint, token, (tag, self.synchronous), data),
                    None if waits => worker.send_rendezvous(endpoint, token, id, header, data),
                    None => worker.send(endpoint, token, (id, false), header, data),
                }
            })
        })?;
        self.stage = Stage::Posted;
        state.spend(self.connection, cost(self.header.len(), len));
        Ok(Step::Done)
    }

    fn completed(&mut self, completion: &Completion) -> Status {
        if completion.status != Status::OK {
            self.stage = Stage::Unsent;
        }
        completion.status
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        let blocked = &mut state.connections[self.connection].blocked;
        if self.stage == Stage::Blocked
            && let Some(place) = blocked.iter().position(|&other| other == me)
        {
            blocked.remove(place);
            state.unblock(self.connection);
        }
    }

    fn leaves_a_gap(&self) -> Option<Id> {
        (self.stage != Stage::Posted).then_some(self.connection)
    }
}
