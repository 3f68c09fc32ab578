//! The native path: a window of UCX's puts or gets, and one flush after the last put.

use memory::engine::{RawBuffer, Selection};
use memory::{Location, Result};

use crate::direct::Direction;
use crate::engine::operations::Ties;
use crate::engine::records::Phase;
use crate::engine::slab::Id;
use crate::engine::state::{Operation, State, Step};
use crate::engine::ticket::Ticket;

/// The most requests of one transfer in flight.
const WINDOW: usize = 256;
/// The most requests in one step.
const STEP_REQUESTS: usize = 64;
/// The longest request for host memory, and about the most bytes in one step: some transports copy
/// inside the call.
const STEP_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Native {
    direction: Direction,
    remote: Option<Selection>,
    posted: usize,
    flushed: bool,
}

impl State {
    pub(super) fn start_native(
        &mut self,
        ties: Ties,
        direction: Direction,
        buffer: RawBuffer,
        remote: &Selection,
    ) -> Ticket<()> {
        self.submit(Ok(ties), Some(buffer), |native: &mut Native| {
            *native = Native {
                direction,
                remote: Some(remote.clone()),
                ..Native::default()
            };
        })
    }
}

impl Operation for Native {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let remote = self.remote.as_ref().expect("it was prepared");
        let (get, len) = (self.direction == Direction::Get, remote.len());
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
            for (here, there) in pairs.take(room) {
                let (base, key) = &post.regions[there.region];
                let (local, target) = (post.entry.segment(here), (key, base + there.offset as u64));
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
            if self.posted < len {
                let full = post.outstanding() >= WINDOW;
                return Ok(if full { Step::Wait } else { Step::Again });
            }
            // A put's own completion says only that its source is free.
            if !get {
                self.flushed = true;
                post.flush()?;
            }
            Ok(Step::Done)
        })
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        // The owner must not hear that the key is released while part of a put is on its way.
        let open = |id: Id| state.connections[id].phase < Phase::Ended;
        let unflushed = self.direction == Direction::Put && self.posted > 0 && !self.flushed;
        if unflushed && state.operations[me].connection.is_some_and(open) {
            let _ = state.post(me, |post| post.flush());
        }
    }

    fn finish(&mut self, _state: &mut State, _me: Id) {
        self.remote = None;
    }
}
