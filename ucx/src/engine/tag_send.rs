//! Sends tagged messages.

use memory::engine::RawBuffer;
use memory::{ErrorKind, Location, Result};

use super::operations::Ties;
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::ticket::Ticket;
use crate::native::{Iov, Local};

/// A message up to this size is first tried with no entry in the table.
const SHORT: usize = 2048;

#[derive(Default)]
struct TagSend {
    tag: u64,
    synchronous: bool,
    elements: Vec<Iov>,
}

impl State {
    #[inline]
    pub fn tag_send(
        &mut self,
        to: Id,
        tag: u64,
        synchronous: bool,
        buffer: RawBuffer,
    ) -> Ticket<()> {
        // A message to this very worker arrives with no progress, which is when probes look.
        self.kick |= self.tags.has_probes();
        match self.try_tag_send(to, tag, synchronous, &buffer) {
            Ok(false) => self.submit(Ok(Ties::work(to)), Some(buffer), |send: &mut TagSend| {
                (send.tag, send.synchronous) = (tag, synchronous);
            }),
            result => Ticket::ready(result.map(drop), Some(buffer)),
        }
    }

    /// Admits a message, and says whether it has gone already.
    #[inline]
    fn try_tag_send(
        &mut self,
        to: Id,
        tag: u64,
        synchronous: bool,
        buffer: &RawBuffer,
    ) -> Result<bool> {
        let (connection, len) = (self.admit_on(to)?, buffer.len());
        if synchronous || len > SHORT || buffer.location() != Location::Host {
            return Ok(false);
        }
        let (Some(native), Some(endpoint), Some(start), Ok(true)) = (
            &self.native,
            &connection.endpoint,
            buffer.contiguous(),
            buffer.is_ready(),
        ) else {
            return Ok(false);
        };
        // SAFETY: the buffer is borrowed for the call.
        match unsafe { native.try_tag_send(endpoint, tag, Local::new(start, len, Location::Host)) }
        {
            None => Ok(false),
            Some(Ok(())) => {
                self.lively = true;
                Ok(true)
            }
            Some(Err(status)) => Err(match status.request_error() {
                error if error.kind() == ErrorKind::PeerLost => self.lose(to, error),
                error => error,
            }),
        }
    }
}

impl Operation for TagSend {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        state.post(me, |post| {
            let data = post.entry.whole(post.entry.bytes, &mut self.elements);
            let kind = (self.tag, self.synchronous);
            // SAFETY: the table holds the buffer and the elements until the request ends.
            post.track(unsafe { post.worker.tag_send(post.endpoint, post.token, kind, data) })
        })?;
        Ok(Step::Done)
    }
}
