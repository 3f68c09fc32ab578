//! The served path, as the owner runs it. Nothing is touched before it has been checked.

use memory::engine::{Copier, Segment};
use memory::{Location, Result};

use super::fragment::{self, Fragment};
use super::staging::{StagedSegments, pool_of};
use crate::direct::Direction;
use crate::engine::slab::Id;
use crate::engine::state::{Operation, State, Step};
use crate::engine::table::{Claim, Scope};

use crate::wire::{Control, Refusal, SegmentList};

/// The most reads that one peer can have waiting.
const READS: usize = 1 << 16;

/// The connection, ticket and key holder of a peer's read or write.
#[derive(Clone, Copy, Default)]
pub(crate) struct PeerRequest {
    pub from: Id,
    pub ticket: u64,
    pub holder: Id,
}

/// Sends the segments of one read. Its entry holds the pool.
#[derive(Default)]
struct Reply {
    request: PeerRequest,
    offset: u64,
    /// What is left to send, last first.
    segments: Vec<Segment>,
    total: usize,
    sent: usize,
    fragment: Fragment,
    /// What a GPU pool's segments held.
    staged: StagedSegments,
}

impl PeerRequest {
    pub fn new(from: Id, ticket: u64, holder: u64) -> Self {
        let holder = Id(holder);
        Self {
            from,
            ticket,
            holder,
        }
    }
}

impl State {
    pub(super) fn answer_request(
        &mut self,
        to: PeerRequest,
        bytes: usize,
        refusal: Option<Refusal>,
    ) {
        let done = Control::Done {
            ticket: to.ticket,
            bytes: bytes as u64,
            refusal,
        };
        self.send_control(to.from, done, &[]);
    }

    pub fn serve_read(&mut self, request: PeerRequest, offset: u64, segments: SegmentList<'_>) {
        let PeerRequest { from, holder, .. } = request;
        // Serving more would keep a closing connection open. Its goodbye fails the read.
        if self.connections[from].life.error().is_some() {
            return;
        }
        let total = segments.bytes();
        let prepare = |reply: &mut Reply| {
            reply.request = request;
            reply.offset = offset;
            reply.total = total;
            reply.sent = 0;
            reply.segments.clear();
            reply.segments.extend(segments.iter());
            reply.segments.reverse();
        };
        let authorised = (self.grants).authorise(from, holder, Direction::Get, segments);
        let refusal = match authorised.cloned() {
            Err(refusal) => refusal,
            Ok(_) if self.connections[from].serving == READS => Refusal::Overloaded,
            Ok(mapped) => {
                match self.insert(Scope::work(from), Claim::Internal, &mut None, prepare) {
                    Ok(id) => {
                        self.operations[id].mapped = Some(mapped);
                        self.connections[from].serving += 1;
                        self.active = true;
                        return self.operations.schedule(id);
                    }
                    Err(_) => Refusal::Overloaded,
                }
            }
        };
        self.answer_request(request, total, Some(refusal));
    }

    pub fn serve_write(
        &mut self,
        request: PeerRequest,
        total: u64,
        last: bool,
        segments: SegmentList<'_>,
        data: &[u8],
    ) {
        self.active = true;
        let (from, ticket) = (request.from, request.ticket);
        let pool = match (self.grants).authorise(from, request.holder, Direction::Put, segments) {
            Ok(mapped) if segments.bytes() == data.len() => {
                if mapped.pool().location() != Location::Host {
                    let mapped = mapped.clone();
                    // SAFETY: the write has just been authorised.
                    return unsafe { self.write_to_gpu(request, mapped, segments, data) };
                }
                mapped.pool()
            }
            refused => {
                let refusal = refused.err().unwrap_or(Refusal::OutOfRange);
                self.confirm_writes(from);
                return self.answer_request(request, data.len(), Some(refusal));
            }
        };
        let copier = Copier::new(total as usize);
        segments.iter().fold(data, |rest, segment| {
            // SAFETY: the segment is inside an exposed host pool, into which no reference exists,
            // and the segments' lengths add up to the data's.
            unsafe { copier.copy(pool.address(segment), rest.as_ptr(), segment.len) };
            &rest[segment.len..]
        });
        drop(copier);
        let earlier = self.connections[from].unconfirmed;
        if earlier.is_some_and(|(other, _)| other != ticket) {
            self.confirm_writes(from);
        }
        let unconfirmed = &mut self.connections[from].unconfirmed;
        unconfirmed.get_or_insert((ticket, 0)).1 += data.len() as u64;
        if last {
            self.confirm_writes(from);
        }
    }

    /// Tells a peer what it has written since it was last told.
    pub fn confirm_writes(&mut self, to: Id) {
        if let Some((ticket, bytes)) = self.connections[to].unconfirmed.take() {
            let done = Control::Done {
                ticket,
                bytes,
                refusal: None,
            };
            self.send_control(to, done, &[]);
        }
    }
}

impl Operation for Reply {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if state.operations[me].outstanding > 0 {
            return Ok(Step::Wait);
        }
        // Revocation is checked after the last request has ended, since that still reads the pool.
        let revoked = !state.grants.holds(self.request.holder);
        if revoked || self.sent == self.total {
            let refusal = revoked.then_some(Refusal::Stale);
            state.answer_request(self.request, self.total, refusal);
            return Ok(Step::Done);
        }
        if pool_of(state, me).location() != Location::Host && self.staged.start().is_none() {
            self.staged = StagedSegments::zeroed(self.total)?;
            let whole = Segment {
                len: self.total,
                ..Segment::default()
            };
            let segments = std::mem::replace(&mut self.segments, vec![whole])
                .into_iter()
                .rev();
            // SAFETY: the segments were checked against the pool that the table holds.
            return unsafe { self.staged.copy(state, me, Direction::Get, segments) }
                .map(|()| Step::Wait);
        }
        let staged = self.staged.start();
        let capacity = fragment::capacity(state.settings.segment);
        let stop = self.total.min(self.sent + fragment::STEP_BYTES);
        state.post(me, |post| {
            let mapped = post.entry.mapped.as_ref();
            let mapped = mapped.expect("it holds the pool");
            let pool = mapped.pool();
            while self.sent < stop {
                self.fragment.clear();
                if !mapped.is_pinned {
                    self.fragment.copy();
                }
                while let Some(segment) = self.segments.last_mut()
                    && self.fragment.len < capacity
                {
                    let len = segment.len.min(capacity - self.fragment.len);
                    let start = match staged {
                        Some(start) => start.wrapping_add(segment.offset),
                        None => pool.address(*segment),
                    };
                    self.fragment.push(start, len);
                    segment.offset += len;
                    segment.len -= len;
                    self.segments.pop_if(|segment| segment.len == 0);
                }
                let whole = self.fragment.len == self.total && self.fragment.is_copied();
                let data = Control::Data {
                    ticket: self.request.ticket,
                    offset: self.offset.saturating_add(self.sent as u64),
                    whole,
                };
                self.sent += self.fragment.len;
                // SAFETY: the segments were checked against a host pool that the table holds, or
                // are staged, and no fragment is made while one is in flight.
                let in_flight = unsafe { self.fragment.send(post, data) }?;
                if whole || in_flight {
                    return Ok(if whole { Step::Done } else { Step::Wait });
                }
            }
            Ok(Step::Again)
        })
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        state.fail_its_connection(me);
    }

    fn finish(&mut self, state: &mut State, _me: Id) {
        state.connections[self.request.from].serving -= 1;
        self.staged = StagedSegments::default();
    }
}
