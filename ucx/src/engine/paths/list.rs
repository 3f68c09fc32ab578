//! A native put as scatter-gather lists, one at a time, and one flush after the last.

use memory::Result;
use memory::engine::{RawBuffer, Selection};

use crate::direct::Direction;
use crate::engine::operations::Scope;
use crate::engine::records::Phase;
use crate::engine::slab::Id;
use crate::engine::state::{Operation, State, Step};
use crate::engine::ticket::Ticket;
use crate::native::List;

/// The most elements in one list, which bounds the work of one step.
const ELEMENTS: usize = 4096;

#[derive(Default)]
struct ListPut {
    remote: Option<Selection>,
    posted: usize,
    flushed: bool,
    list: List,
}

impl State {
    #[inline]
    pub(super) fn takes_list(
        &self,
        connection: Id,
        direction: Direction,
        buffer: &RawBuffer,
        remote: &Selection,
    ) -> bool {
        // UCX crashes on a get of a list.
        self.settings.put_lists
            && direction == Direction::Put
            && buffer
                .lease()
                .is_some_and(|(pool, _)| self.registrations.contains_key(&pool.id()))
            && (buffer.contiguous().is_none() || remote.segments(0..remote.len()).nth(1).is_some())
            && only_mlx5(&self.connections[connection].transports)
    }

    pub(super) fn start_list(
        &mut self,
        scope: Scope,
        buffer: RawBuffer,
        remote: &Selection,
    ) -> Ticket<()> {
        self.submit(Ok(scope), Some(buffer), |put: &mut ListPut| {
            put.remote = Some(remote.clone());
            put.posted = 0;
            put.flushed = false;
        })
    }
}

/// Beside it there may be the unreliable transports, which carry no put.
fn only_mlx5(transports: &[(String, String)]) -> bool {
    let mut names = (transports.iter().map(|(name, _)| name))
        .filter(|name| !name.starts_with("ud"))
        .peekable();
    names.peek().is_some() && names.all(|name| name == "rc_mlx5")
}

impl Operation for ListPut {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let remote = self.remote.as_ref().expect("it was prepared");
        state.post(me, |post| {
            if post.outstanding() > 0 {
                return Ok(Step::Wait);
            }
            let rest = self.posted..remote.len();
            let pairs = post
                .entry
                .buffer()
                .segments(rest.clone())
                .pair(remote.segments(rest));
            self.list.clear();
            for (here, there) in pairs.take(ELEMENTS) {
                let (base, key) = &post.regions[there.region];
                self.list
                    .push(post.entry.segment(here), (key, base + there.offset as u64));
                self.posted += here.len;
            }
            // SAFETY: the worker was built only if its UCX has lists. The table holds the buffer,
            // its registration and the key, and the list changes only with nothing in flight.
            let posted = unsafe { post.worker.put_list(post.endpoint, post.token, &self.list) };
            let in_flight = post.track(posted)?;
            if self.posted < remote.len() {
                return Ok(if in_flight { Step::Wait } else { Step::Again });
            }
            self.flushed = true;
            post.flush().map(|_| Step::Done)
        })
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        // The owner must not hear that the key is released while part of a put is on its way.
        let open = |id: Id| state.connections[id].phase < Phase::Ended;
        if self.posted > 0 && !self.flushed && state.operations[me].connection.is_some_and(open) {
            let _ = state.post(me, |post| post.flush());
        }
    }

    fn finish(&mut self, _state: &mut State, _me: Id) {
        self.remote = None;
    }
}
