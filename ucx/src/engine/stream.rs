//! The byte stream of each connection.
//!
//! UCX's streams have no end and no flow control, and drop unread data when the endpoint fails. So
//! only plain peers get those, and what arrives is taken from UCX at once. Between two users of
//! this crate the bytes travel as control messages.

use std::mem;
use std::task::{Poll, Waker};

use memory::{Error, ErrorKind, Result};
use tokio::io::ReadBuf;

use super::connection::{Connection, Ownership, Pipe};

use super::slab::Id;
use super::state::{Deferred, Operation, State, Step};
use super::table::{Claim, Scope};
use crate::native::Local;
use crate::wire::{Control, Service};

/// The most bytes that are written and not yet read or, for a plain peer, not yet sent.
const WINDOW: usize = 1 << 20;
/// The most bytes in one message, which then fits a TCP segment of the default size.
const CHUNK: usize = 63 << 10;

/// Bytes on their way to a plain peer.
#[derive(Default)]
struct Chunk {
    connection: Id,
    data: Vec<u8>,
}

impl Pipe {
    fn push(&mut self, data: &[u8], limit: usize, deferred: &mut Vec<Deferred>) -> Result<()> {
        if self.inbound.len() + data.len() > limit {
            let text = format!(
                "the peer sent more than {limit} bytes of stream ahead of its reader: read sooner, \
                 or for a plain peer raise the receive queue's limit"
            );
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        if self.handle != Ownership::Dropped {
            self.inbound.extend(data);
        }
        deferred.extend(self.reader.take().map(Deferred::Wake));
        Ok(())
    }
}

impl State {
    pub fn claim_stream(&mut self, id: Id) -> Result<()> {
        self.connections.get(id).ok_or_else(Connection::gone)?;
        let pipe = self.streams.entry(id).or_default();
        if pipe.handle != Ownership::Unclaimed {
            let text = "an endpoint has one stream, which has been taken";
            return Err(Error::new(ErrorKind::Busy, text));
        }
        pipe.handle = Ownership::Held;
        // Progress does not report data that a plain peer sent before its endpoint existed here.
        self.drain_streams();
        Ok(())
    }

    /// Ends this side's bytes, and discards the peer's from now on so that it never waits.
    pub fn drop_stream(&mut self, id: Id) {
        let _ = self.end_stream(id);
        let pipe = self.pipe(id);
        let unread = mem::take(&mut pipe.inbound).len();
        pipe.handle = Ownership::Dropped;
        let wakers = [pipe.reader.take(), pipe.writer.take()];
        self.deferred
            .extend(wakers.into_iter().flatten().map(Deferred::Waker));
        self.credit_stream(id, unread);
        if self.connections.get(id).is_none() {
            self.forget_stream(id);
        }
    }

    /// Fills `to` with what has come, or none at the stream's end.
    pub fn read_stream(&mut self, id: Id, waker: &Waker, to: &mut ReadBuf) -> Poll<Result<()>> {
        let room = to.remaining();
        if self.settings.busy_poll && self.pipe(id).inbound.is_empty() {
            self.busy_turns += 1;
            self.turn();
        }
        let pipe = self.pipe(id);
        if pipe.inbound.is_empty() && !pipe.peer_ended && room > 0 {
            return match self.connection_error(id) {
                Some(error) => Poll::Ready(Err(error)),
                None => self.wait_on_pipe(id, waker, |pipe| &mut pipe.reader),
            };
        }
        let len = room.min(pipe.inbound.len());
        let (front, back) = pipe.inbound.as_slices();
        to.put_slice(&front[..len.min(front.len())]);
        to.put_slice(&back[..len.saturating_sub(front.len())]);
        pipe.inbound.drain(..len);
        self.credit_stream(id, len);
        Poll::Ready(Ok(()))
    }

    /// Copies and sends as much of `data` as there is room for.
    pub fn write_stream(&mut self, id: Id, waker: &Waker, data: &[u8]) -> Poll<Result<usize>> {
        let plain = self.admit_on(id)?.plain;
        let pipe = self.pipe(id);
        if pipe.ended {
            let text = "the stream has been shut down";
            return Poll::Ready(Err(Error::new(ErrorKind::Closed, text)));
        }
        let data = match data.len().min(CHUNK).min(WINDOW - pipe.written) {
            0 if data.is_empty() => return Poll::Ready(Ok(0)),
            0 => {
                if self.settings.busy_poll {
                    self.busy_turns += 1;
                    self.turn();
                }
                return self.wait_on_pipe(id, waker, |pipe| &mut pipe.writer);
            }
            len => &data[..len],
        };
        if plain {
            let prepare = |chunk: &mut Chunk| {
                chunk.connection = id;
                chunk.data.clear();
                chunk.data.extend_from_slice(data);
            };
            let chunk = self.insert(Scope::work(id), Claim::Internal, &mut None, prepare)?;
            self.pipe(id).written += data.len();
            self.step(chunk);
        } else {
            pipe.written += data.len();
            self.send_control(id, Control::Service(Service::Stream), data);
        }
        self.active = true;
        Poll::Ready(self.connection_error(id).map_or(Ok(data.len()), Err))
    }

    /// Tells the peer, unless it is plain, that no more bytes follow.
    pub fn end_stream(&mut self, id: Id) -> Result<()> {
        if !self.pipe(id).ended {
            self.connection_error(id).map_or(Ok(()), Err)?;
            self.pipe(id).ended = true;
            self.send_control(id, Control::Service(Service::Stream), &[]);
        }
        Ok(())
    }

    pub fn take_stream_data(&mut self, id: Id, data: &[u8]) -> Result<()> {
        self.active = true;
        let pipe = self.streams.entry(id).or_default();
        pipe.peer_ended |= data.is_empty();
        pipe.push(data, WINDOW, &mut self.deferred)?;
        if pipe.handle == Ownership::Dropped {
            self.credit_stream(id, data.len());
        }
        Ok(())
    }

    pub fn take_stream_credit(&mut self, id: Id, bytes: usize) {
        if let Some(pipe) = self.streams.get_mut(&id) {
            pipe.written = pipe.written.saturating_sub(bytes);
            self.deferred.extend(pipe.writer.take().map(Deferred::Wake));
        }
    }

    /// Takes what plain peers have sent.
    #[inline]
    pub fn drain_streams(&mut self) {
        let Some(native) = &self.native else { return };
        let mut overflowed: Vec<(Id, Error)> = Vec::new();
        native.drain_streams(|identity, data| {
            // Nothing may follow a gap.
            let open = |id: &Id| {
                self.connections[*id].life.error().is_none()
                    && overflowed.iter().all(|(other, _)| other != id)
            };
            if let Some(id) = self.by_identity.get(&identity).copied().filter(open) {
                let limit = self.settings.receive_queue.max(WINDOW);
                let pipe = self.streams.entry(id).or_default();
                let pushed = pipe.push(data, limit, &mut self.deferred);
                overflowed.extend(pushed.err().map(|error| (id, error)));
                self.active = true;
            }
        });
        for (id, error) in overflowed {
            self.fail_connection(id, error);
        }
    }

    /// A connection has ended.
    pub fn wake_stream(&mut self, id: Id) {
        if let Some(pipe) = self.streams.get_mut(&id) {
            let wakers = [pipe.reader.take(), pipe.writer.take()];
            self.deferred
                .extend(wakers.into_iter().flatten().map(Deferred::Wake));
        }
    }

    /// A connection has left the table. A handle may still read what had arrived.
    pub fn forget_stream(&mut self, id: Id) {
        let pipe = self.streams.get(&id);
        if pipe.is_some_and(|pipe| pipe.handle != Ownership::Held) {
            self.streams.remove(&id);
        }
    }

    fn pipe(&mut self, id: Id) -> &mut Pipe {
        self.streams.get_mut(&id).expect("it has been claimed")
    }

    fn credit_stream(&mut self, id: Id, bytes: usize) {
        let pipe = self.pipe(id);
        pipe.read += bytes;
        if pipe.read >= WINDOW / 4 {
            let bytes = mem::take(&mut pipe.read) as u32;
            self.send_control(id, Control::Service(Service::StreamCredit { bytes }), &[]);
        }
    }

    fn wait_on_pipe<T>(
        &mut self,
        id: Id,
        waker: &Waker,
        slot: fn(&mut Pipe) -> &mut Option<Waker>,
    ) -> Poll<T> {
        if self.settings.busy_poll {
            self.deferred.push(Deferred::Wake(waker.clone()));
        } else {
            let old = slot(self.pipe(id)).replace(waker.clone());
            self.deferred.extend(old.map(Deferred::Waker));
        }
        Poll::Pending
    }
}

impl Operation for Chunk {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        state.post(me, |post| {
            let data = Local::bytes(&self.data);
            // SAFETY: the vector stays as it is until the operation has settled.
            post.track(unsafe { post.worker.stream_send(post.endpoint, post.token, data) })
        })?;
        Ok(Step::Done)
    }

    /// The stream would have a gap.
    fn abort(&mut self, state: &mut State, me: Id) {
        state.fail_its_connection(me);
    }

    fn finish(&mut self, state: &mut State, _me: Id) {
        state.take_stream_credit(self.connection, self.data.len());
    }
}
