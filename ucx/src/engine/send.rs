//! Sends active messages, no faster than the peer's receive queue takes them.

use memory::engine::RawBuffer;
use memory::{Error, ErrorKind, Location, Result};

use super::mailbox::OVERHEAD;
use super::operations::Ties;
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::ticket::Ticket;
use crate::native::{Iov, Local};
use crate::wire::CONTROL_ID;

/// A message up to this size is first tried with no entry in the table.
const SHORT: usize = 2048;

#[derive(Default)]
struct Send {
    connection: Id,
    id: u16,
    header: Vec<u8>,
    elements: Vec<Iov>,
    blocked: bool,
}

/// What a message takes of its receiver's queue.
#[inline]
pub(super) fn cost(header: usize, data: usize) -> usize {
    header.saturating_add(data).saturating_add(OVERHEAD)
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
        match self.try_send(to, id, header, &buffer) {
            Ok(false) => self.start_send(to, id, header, buffer),
            result => Ticket::ready(result.map(drop), Some(buffer)),
        }
    }

    fn start_send(&mut self, to: Id, id: u16, header: &[u8], buffer: RawBuffer) -> Ticket<()> {
        self.submit(Ok(Ties::work(to)), Some(buffer), |send: &mut Send| {
            (send.connection, send.id, send.blocked) = (to, id, false);
            send.header.clear();
            send.header.extend_from_slice(header);
        })
    }

    /// Checks a message, and says whether it has gone already.
    fn try_send(&mut self, to: Id, id: u16, header: &[u8], buffer: &RawBuffer) -> Result<bool> {
        let connection = self.admit_on(to)?;
        check_id(id)?;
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
        // SAFETY: the buffer is borrowed for the call.
        match unsafe {
            native.try_send(endpoint, id, header, Local::new(start, len, Location::Host))
        } {
            None => Ok(false),
            Some(Ok(())) => {
                self.spend(to, cost(header.len(), len));
                self.lively = true;
                Ok(true)
            }
            Some(Err(status)) => Err(match status.request_error() {
                error if error.kind() == ErrorKind::PeerLost => self.lose(to, error),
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
            if !std::mem::replace(&mut self.blocked, true) {
                connection.blocked.push_back(me);
            }
            return Ok(Step::Wait);
        }
        if std::mem::take(&mut self.blocked) {
            connection.blocked.pop_front();
            state.unblock(self.connection);
        }
        let len = state.operations[me].bytes;
        state.post(me, |post| {
            let (id, data) = ((self.id, false), post.entry.whole(len, &mut self.elements));
            // SAFETY: the table holds the buffer, header and elements until the request ends.
            let posted = unsafe {
                post.worker
                    .send(post.endpoint, post.token, id, &self.header, data)
            };
            post.track(posted)
        })?;
        state.spend(self.connection, cost(self.header.len(), len));
        Ok(Step::Done)
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        if self.blocked {
            state.connections[self.connection]
                .blocked
                .retain(|&other| other != me);
            state.unblock(self.connection);
        }
    }
}
