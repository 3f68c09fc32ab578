//! The native path: a window of UCX's puts or gets, and a flush after the last put.

use std::ops::Range;
use std::ptr;

use memory::engine::{Copier, RawBuffer, Selection};
use memory::{Location, Result};

use super::Run;
use crate::direct::Direction;
use crate::engine::connection::Connection;
use crate::engine::key::Key;
use crate::engine::post::WORTH_PINNING;
use crate::engine::table::Claim;

use crate::engine::slab::Id;
use crate::engine::state::{Operation, State, Step};
use crate::engine::ticket::Ticket;
use crate::native::{List, Local, Posted, Status};
use crate::wire::Control;

/// The most requests of one transfer in flight.
const WINDOW: usize = 256;
/// The most requests in one step.
const STEP_REQUESTS: usize = 64;
/// The longest request for host memory, and about the most bytes in one step: some transports copy
/// inside the call.
const STEP_BYTES: usize = 1 << 20;
/// The most elements in one list, which bounds the work of one step.
const LIST_ELEMENTS: usize = 4096;
/// The bytes of puts between two heartbeats.
const PONG_BYTES: usize = 64 << 20;
const PONG_BYTES_TCP: usize = 1 << 20;

/// A transfer that takes more than one request.
#[derive(Default)]
struct Native {
    direction: Direction,
    connection: Id,
    remote: Option<Selection>,
    posted: usize,
    /// It is a put whose requests no flush follows yet.
    unflushed: bool,
    /// It is a put that goes as scatter-gather lists, one at a time.
    listed: bool,
    list: List,
    /// A step of a transfer whose buffer cannot be pinned goes through this.
    bounce: Vec<u8>,
    /// The bytes of the buffer that the requests in flight have in `bounce`.
    bounced: Option<Range<usize>>,
}

/// What has become of a transfer that may take only one request.
pub(super) enum Flat {
    /// Nothing, since it takes more or is to be refused.
    No,
    Done,
    /// The table has taken the buffer.
    Pending(Id),
    Failed(Status),
}

impl State {
    /// Starts a transfer that one request does. It enters the table only if that request or its
    /// flush is pending.
    ///
    /// # Safety
    /// As for [`Shared::transfer`](crate::engine::Shared::transfer). If it is pending, the caller
    /// forgets the buffer.
    #[inline(always)]
    pub(super) unsafe fn try_native(&mut self, run: &Run<'_>) -> Flat {
        let (id, direction, len) = (run.connection, run.direction, run.remote.len());
        // A worker that is shutting down has no open connection.
        let (1..=STEP_BYTES, true) = (len, self.quarantine.is_empty()) else {
            return Flat::No;
        };
        let is_usable = |it: &&mut Key| {
            it.is_native_for_host && it.connection == id && it.life.error().is_none()
        };
        let Some(key) = self.keys.get_mut(run.key).filter(is_usable) else {
            return Flat::No;
        };
        let is_open = |it: &&mut Connection| it.life.error().is_none() && !it.fences.holds_back();
        let Some(connection) = self.connections.get_mut(id).filter(is_open) else {
            return Flat::No;
        };
        let (Some(native), Some(endpoint)) = (self.native.as_deref(), &connection.endpoint) else {
            return Flat::No;
        };
        let Some(entry) = self.operations.next_slot() else {
            return Flat::No;
        };
        let (Some((base, rkey)), Some(offset)) = (key.native.first(), run.remote.flat_offset())
        else {
            return Flat::No;
        };
        let target = (rkey, base + offset as u64);
        let piece = (self.registrations).in_one_piece(native, &self.settings, &run.buffer, len);
        let Some((local, mapped)) = piece else {
            return Flat::No;
        };
        // The slot is filled first, which leaves the least to keep across the native calls.
        // SAFETY: either the caller or `unload` forgets one of the two buffers.
        entry.load(Some(unsafe { ptr::read(&run.buffer) }), len, mapped);
        entry.scope = run.scope();
        let me = entry.id();
        // SAFETY: the caller's promise. If the request is pending, the table keeps the buffer, its
        // registration and the key.
        match unsafe { native.transfer(endpoint, me.0, direction, false, local, target) } {
            Posted::Done => {}
            Posted::Pending => entry.outstanding = 1,
            Posted::Failed(status) => {
                let mapped = entry.unload();
                self.release(mapped);
                return Flat::Failed(status);
            }
        }
        let is_flushed = direction == Direction::Get
            || connection.flushes.owed() == 0
                && !connection.shares_a_flush()
                && match native.flush(endpoint, me.0) {
                    Posted::Done => true,
                    Posted::Pending => {
                        entry.outstanding += 1;
                        true
                    }
                    Posted::Failed(_) => false,
                };
        let requests = entry.outstanding;
        if is_flushed && requests == 0 {
            let mapped = entry.unload();
            self.release(mapped);
            return Flat::Done;
        }
        entry.begin(Claim::Future(None));
        self.operations.take_next_slot();
        key.life.acquire();
        connection.fences.enter_unfenced();
        connection.work += 1;
        connection.requests += requests;
        let owes_pong = direction == Direction::Put && counts_for_pong(connection, len);
        self.requests += requests;
        self.keep_driving();
        if !is_flushed || owes_pong {
            self.follow_put(me, id, is_flushed, owes_pong);
        }
        Flat::Pending(me)
    }

    #[inline(never)]
    fn follow_put(&mut self, put: Id, connection: Id, is_flushed: bool, owes_pong: bool) {
        if !is_flushed {
            self.await_arrival(put, connection);
        }
        if owes_pong {
            self.send_control(connection, Control::Pong, &[]);
        }
    }

    pub(super) fn start_native(&mut self, run: Run<'_>) -> Ticket<()> {
        let (connection, direction, buffer, remote) =
            (run.connection, run.direction, &run.buffer, run.remote);
        // UCX crashes on a get of a list.
        let listed = self.settings.put_lists
            && direction == Direction::Put
            && (buffer.lease())
                .is_some_and(|(pool, _)| self.registrations.get(pool.id()).is_some())
            && (buffer.contiguous().is_none() || remote.segments(0..remote.len()).nth(1).is_some())
            && self.connections[connection].lanes.are_only_mlx5();
        self.submit(Ok(run.scope()), Some(run.buffer), |native: &mut Native| {
            native.direction = direction;
            native.connection = connection;
            native.remote = Some(remote.clone());
            native.posted = 0;
            native.unflushed = false;
            native.listed = listed;
            native.bounced = None;
        })
    }
}

/// Counts a put's bytes, and says whether a heartbeat is to follow them. The owner sees nothing of a
/// put, and its pings are answered behind all that are queued.
#[inline(always)]
fn counts_for_pong(connection: &mut Connection, bytes: usize) -> bool {
    connection.put_since_pong += bytes;
    let is_due = connection.put_since_pong >= PONG_BYTES_TCP
        && (connection.put_since_pong >= PONG_BYTES || connection.lanes.include_tcp());
    if is_due {
        connection.put_since_pong = 0;
    }
    is_due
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
                let bounce = self.bounce.as_mut_ptr();
                // SAFETY: the table holds the buffer, and the requests have filled the copy.
                unsafe { copy(entry.buffer(), range, bounce, Direction::Get) };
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
                        let range = self.posted..self.posted + here.len;
                        // SAFETY: the table holds the buffer, and `bounce` has room for the step.
                        unsafe { copy(buffer, range, start, Direction::Put) };
                    }
                    Local::new(start, here.len, Location::Host)
                } else {
                    post.entry.segment(here)
                };
                let (direction, batch) = (self.direction, here.len < len);
                // SAFETY: the table holds the buffer and the key, and the selection lies inside
                // the key's regions.
                let posted = unsafe {
                    post.worker
                        .transfer(post.endpoint, post.token, direction, batch, local, target)
                };
                post.track(posted)?;
                self.posted += here.len;
                self.unflushed = !get;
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

    fn post_list(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let remote = self.remote.as_ref().expect("it was prepared");
        state.post(me, |post| {
            if post.outstanding() > 0 {
                return Ok(Step::Wait);
            }
            let rest = self.posted..remote.len();
            let here = post.entry.buffer().segments(rest.clone());
            self.list.clear();
            for (here, there) in here.pair(remote.segments(rest)).take(LIST_ELEMENTS) {
                let (base, key) = &post.regions[there.region];
                (self.list).push(post.entry.segment(here), key, base + there.offset as u64);
                self.posted += here.len;
            }
            self.unflushed = true;
            // SAFETY: the worker was built only if its UCX has lists. The table holds the buffer,
            // its registration and the key, and the list changes only with nothing in flight.
            let posted = unsafe { post.worker.put_list(post.endpoint, post.token, &self.list) };
            Ok(match post.track(posted)? {
                _ if self.posted == remote.len() => Step::Done,
                true => Step::Wait,
                false => Step::Again,
            })
        })
    }

    fn flush(&mut self, state: &mut State, me: Id) {
        if std::mem::take(&mut self.unflushed) && !state.has_ended(self.connection) {
            state.await_arrival(me, self.connection);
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
        let step = match self.listed {
            true => self.post_list(state, me)?,
            false => self.post(state, me)?,
        };
        let connection = &mut state.connections[self.connection];
        if self.direction == Direction::Put && counts_for_pong(connection, self.posted - before) {
            state.send_control(self.connection, Control::Pong, &[]);
        }
        if step == Step::Done {
            self.flush(state, me);
        }
        Ok(step)
    }

    /// The owner must not hear that the key is released while part of a put is on its way.
    fn abort(&mut self, state: &mut State, me: Id) {
        self.flush(state, me);
    }

    fn finish(&mut self, _state: &mut State, _me: Id) {
        self.remote = None;
        if self.bounce.len() >= WORTH_PINNING {
            self.bounce = Vec::new();
        }
    }
}
