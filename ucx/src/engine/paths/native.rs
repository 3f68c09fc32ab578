//! The native path: a window of UCX's puts or gets, and one flush after the last put.
//!
//! Over TCP a flush is a message each way, so puts that are called together share one.

use std::ops::Range;

use memory::engine::{Copier, RawBuffer, Selection};
use memory::{Location, Result};

use crate::direct::Direction;
use crate::engine::operations::Scope;
use crate::engine::post::WORTH_PINNING;
use crate::engine::records::{Connection, Phase};
use crate::engine::slab::Id;
use crate::engine::state::{Operation, State, Step};
use crate::engine::ticket::Ticket;
use crate::native::Local;
use crate::wire::Control;

/// The most requests of one transfer in flight.
const WINDOW: usize = 256;
/// The most requests in one step.
const STEP_REQUESTS: usize = 64;
/// The longest request for host memory, and about the most bytes in one step: some transports copy
/// inside the call.
const STEP_BYTES: usize = 1 << 20;
/// The bytes of puts between two heartbeats.
const PONG_BYTES: usize = 64 << 20;
const PONG_BYTES_TCP: usize = 1 << 20;

#[derive(Default)]
struct Native {
    direction: Direction,
    remote: Option<Selection>,
    posted: usize,
    flush_state: FlushState,
    /// The earlier puts that this one's flush covers.
    unflushed_puts: Vec<Id>,
    /// A step of a transfer whose buffer cannot be pinned goes through this.
    bounce: Vec<u8>,
    /// The bytes of the buffer that the requests in flight have in `bounce`.
    bounced: Option<Range<usize>>,
}

/// How a put that has been posted learns that it has arrived.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum FlushState {
    #[default]
    Undecided,
    /// It waits for a later put's flush.
    Shared,
    /// It must make a flush now.
    Due,
    Flushing,
    Arrived,
}

impl State {
    /// Flushes the puts that no later one has come to flush. It runs before each progress, so
    /// sharing a flush delays none by more than that.
    #[inline]
    pub fn flush_puts(&mut self) {
        while let Some(connection) = self.owed_flushes.pop() {
            while let Some(last) =
                (self.connections.get_mut(connection)).and_then(|each| each.unflushed_puts.pop())
            {
                self.with(last, |put: &mut Native, _| {
                    put.flush_state = FlushState::Due
                });
                self.step(last);
            }
        }
    }

    /// The owner sees nothing of a put, and its pings are answered behind all that are queued.
    #[inline]
    fn announce_puts(&mut self, me: Id, bytes: usize) {
        let Some(id) = self.operations[me].connection else {
            return;
        };
        let connection = &mut self.connections[id];
        connection.put_since_pong += bytes;
        if connection.put_since_pong >= PONG_BYTES_TCP
            && (connection.put_since_pong >= PONG_BYTES || connection.uses(&["tcp"]))
        {
            connection.put_since_pong = 0;
            self.send_control(id, Control::Pong, &[]);
        }
    }

    #[inline]
    pub(super) fn start_native(
        &mut self,
        scope: Scope,
        direction: Direction,
        buffer: RawBuffer,
        remote: &Selection,
    ) -> Ticket<()> {
        self.submit(Ok(scope), Some(buffer), |native: &mut Native| {
            native.direction = direction;
            native.remote = Some(remote.clone());
            native.posted = 0;
            native.flush_state = FlushState::Undecided;
            native.bounced = None;
        })
    }
}

impl Native {
    /// `Done` means that every request has been made.
    #[inline]
    fn post(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let remote = self.remote.as_ref().expect("it was prepared");
        let (get, len) = (self.direction == Direction::Get, remote.len());
        if let Some(range) = self.bounced.clone() {
            let entry = &state.operations[me];
            if entry.outstanding > 0 {
                return Ok(Step::Wait);
            }
            self.bounced = None;
            if get {
                // SAFETY: the table holds the buffer, and the requests have filled the copy.
                unsafe {
                    copy(
                        entry.buffer(),
                        range,
                        self.bounce.as_mut_ptr(),
                        Direction::Get,
                    )
                };
            }
        }
        if self.posted == len {
            return Ok(Step::Done);
        }
        state.post(me, |post| {
            let buffer = post.entry.buffer();
            let end = match buffer.location() {
                Location::Host => len.min(self.posted + STEP_BYTES),
                _ => len,
            };
            let pairs = buffer
                .segments(self.posted..end)
                .pair(remote.segments(self.posted..end));
            let room = WINDOW.saturating_sub(post.outstanding()).min(STEP_REQUESTS);
            let first = self.posted;
            let bounces = post.needs_copy(first..end);
            if bounces {
                self.bounce.resize(end - first, 0);
            }
            for (here, there) in pairs.take(room) {
                let (base, key) = &post.regions[there.region];
                let target = (key, base + there.offset as u64);
                let local = if bounces {
                    let start = self.bounce.as_mut_ptr().wrapping_add(self.posted - first);
                    self.bounced = Some(first..self.posted + here.len);
                    if !get {
                        // SAFETY: the table holds the buffer, and `bounce` has room for the step.
                        unsafe {
                            copy(
                                buffer,
                                self.posted..self.posted + here.len,
                                start,
                                Direction::Put,
                            )
                        };
                    }
                    Local::new(start, here.len, Location::Host)
                } else {
                    post.entry.segment(here)
                };
                let kind = (get, here.len < len);
                // SAFETY: the table holds the buffer and the key, and the selection lies inside
                // the key's regions.
                let posted = unsafe {
                    post.worker
                        .transfer(post.endpoint, post.token, kind, local, target)
                };
                post.track(posted)?;
                self.posted += here.len;
            }
            if self.bounced.is_some() && (get || self.posted < len) {
                return Ok(if post.outstanding() > 0 {
                    Step::Wait
                } else {
                    Step::Again
                });
            }
            if self.posted < len {
                let full = post.outstanding() >= WINDOW;
                return Ok(if full { Step::Wait } else { Step::Again });
            }
            Ok(Step::Done)
        })
    }

    /// A put's own completion says only that its source is free.
    fn land(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let id = state.operations[me]
            .connection
            .ok_or_else(Connection::gone)?;
        let connection = &mut state.connections[id];
        // No flush covers over half of the puts in flight, so the pipeline never runs empty.
        let can_ride = || {
            connection.unflushed_puts.len() + 1 < connection.flushing && connection.uses(&["tcp"])
        };
        match self.flush_state {
            FlushState::Shared => Ok(Step::Wait),
            FlushState::Flushing | FlushState::Arrived => Ok(Step::Done),
            FlushState::Undecided if can_ride() => {
                if connection.unflushed_puts.is_empty() {
                    state.owed_flushes.push(id);
                }
                connection.unflushed_puts.push(me);
                self.flush_state = FlushState::Shared;
                state.wake_driver = true;
                Ok(Step::Wait)
            }
            FlushState::Undecided | FlushState::Due => {
                self.unflushed_puts.append(&mut connection.unflushed_puts);
                connection.flushing += self.unflushed_puts.len() + 1;
                self.flush_state = FlushState::Flushing;
                state.post(me, |post| post.flush()).map(|_| Step::Done)
            }
        }
    }
}

/// Copies the bytes `range` of a host buffer: for a put to `bounce`, and for a get from there.
///
/// # Safety
/// `bounce` has that many bytes, and a get's buffer is writable.
unsafe fn copy(buffer: &RawBuffer, range: Range<usize>, mut bounce: *mut u8, direction: Direction) {
    for segment in buffer.segments(range) {
        let (target, source) = match direction {
            Direction::Put => (bounce, buffer.address(segment)),
            Direction::Get => (buffer.address(segment), bounce),
        };
        // SAFETY: the caller's promise.
        unsafe { Copier::cached().copy(target, source, segment.len) };
        bounce = bounce.wrapping_add(segment.len);
    }
}

impl Operation for Native {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let before = self.posted;
        let step = self.post(state, me)?;
        if self.direction == Direction::Put {
            state.announce_puts(me, self.posted - before);
        }
        match step {
            Step::Done if self.direction == Direction::Put => self.land(state, me),
            step => Ok(step),
        }
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        // The owner must not hear that the key is released while part of a put is on its way.
        let open = |id: Id| state.connections[id].phase < Phase::Ended;
        let flushed = matches!(self.flush_state, FlushState::Flushing | FlushState::Arrived);
        let unflushed = self.direction == Direction::Put && self.posted > 0 && !flushed;
        if unflushed && state.operations[me].connection.is_some_and(open) {
            let _ = state.post(me, |post| post.flush());
        }
    }

    fn finish(&mut self, state: &mut State, me: Id) {
        self.remote = None;
        if self.bounce.len() >= WORTH_PINNING {
            self.bounce = Vec::new();
        }
        let entry = &state.operations[me];
        let (FlushState::Flushing, Some(id)) = (self.flush_state, entry.connection) else {
            return;
        };
        // The flush of a put that failed, even by its own deadline, vouches for no other.
        let flush_state = match entry.error {
            None => FlushState::Arrived,
            Some(_) => FlushState::Due,
        };
        state.connections[id].flushing -= self.unflushed_puts.len() + 1;
        for earlier in self.unflushed_puts.drain(..) {
            state.with(earlier, |put: &mut Native, _| put.flush_state = flush_state);
            state.schedule(earlier);
        }
    }
}
