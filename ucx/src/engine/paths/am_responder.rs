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

/// Sends the segments of one read. Its entry holds the pool.
#[derive(Default)]
struct Reply {
    connection: Id,
    holder: Id,
    ticket: u64,
    offset: u64,
    /// What is left to send, last first.
    segments: Vec<Segment>,
    total: usize,
    sent: usize,
    fragment: Fragment,
    /// What a GPU pool's segments held.
    staged: StagedSegments,
}

impl State {
    pub(super) fn answer_request(
        &mut self,
        to: Id,
        ticket: u64,
        bytes: usize,
        refusal: Option<Refusal>,
    ) {
        let done = Control::Done {
            ticket,
            bytes: bytes as u64,
            refusal,
        };
        self.send_control(to, done, &[]);
    }

    pub fn serve_read(
        &mut self,
        from: Id,
        ticket: u64,
        holder: Id,
        offset: u64,
        segments: SegmentList<'_>,
    ) {
        // Serving more would keep a closing connection open. Its goodbye fails the read.
        if self.connections[from].life.error().is_some() {
            return;
        }
        let total = segments.bytes();
        let prepare = |reply: &mut Reply| {
            reply.connection = from;
            reply.holder = holder;
            reply.ticket = ticket;
            reply.offset = offset;
            reply.total = total;
            reply.sent = 0;
            reply.segments.clear();
            reply.segments.extend(segments.iter());
            reply.segments.reverse();
        };
        let refusal = match self
            .grants
            .authorise(from, holder, Direction::Get, segments)
            .cloned()
        {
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
        self.answer_request(from, ticket, total, Some(refusal));
    }

    pub fn serve_write(
        &mut self,
        from: Id,
        (ticket, total, last): (u64, u64, bool),
        holder: Id,
        segments: SegmentList<'_>,
        data: &[u8],
    ) {
        self.active = true;
        let pool = match self
            .grants
            .authorise(from, holder, Direction::Put, segments)
        {
            Ok(mapped) if segments.bytes() == data.len() => {
                if mapped.pool().location() != Location::Host {
                    let (names, mapped) = ((from, ticket, holder), mapped.clone());
                    // SAFETY: the write has just been authorised.
                    return unsafe { self.write_to_gpu(names, mapped, segments, data) };
                }
                mapped.pool()
            }
            refused => {
                let refusal = refused.err().unwrap_or(Refusal::OutOfRange);
                self.confirm_writes(from);
                return self.answer_request(from, ticket, data.len(), Some(refusal));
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
        if self.connections[from]
            .unconfirmed
            .is_some_and(|(other, _)| other != ticket)
        {
            self.confirm_writes(from);
        }
        self.connections[from]
            .unconfirmed
            .get_or_insert((ticket, 0))
            .1 += data.len() as u64;
        if last {
            self.confirm_writes(from);
        }
    }

    /// Tells a peer what it has written since it was last told.
    pub fn confirm_writes(&mut self, to: Id) {
        if let Some((ticket, bytes)) = self.connections[to].unconfirmed.take() {
            self.answer_request(to, ticket, bytes as usize, None);
        }
    }
}

impl Operation for Reply {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if state.operations[me].outstanding > 0 {
            return Ok(Step::Wait);
        }
        // The pool has been read only once the last request has ended, so the verdict comes then.
        let revoked = !state.grants.holds(self.holder);
        if revoked || self.sent == self.total {
            let refusal = revoked.then_some(Refusal::Stale);
            state.answer_request(self.connection, self.ticket, self.total, refusal);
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
            let pool = post
                .entry
                .mapped
                .as_ref()
                .expect("it holds the pool")
                .pool();
            while self.sent < stop {
                self.fragment.clear();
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
                    ticket: self.ticket,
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
        state.connections[self.connection].serving -= 1;
        self.staged = StagedSegments::default();
    }
}
