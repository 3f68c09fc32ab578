//! The served path, as its initiator runs it: it asks the owner, which checks every segment.

use memory::engine::Selection;
use memory::{Error, ErrorKind, Result};

use super::Run;
use super::fragment::{self, Fragment};
use super::staging::StagedLease;
use crate::direct::Direction;
use crate::engine::connection::Connection;
use crate::engine::slab::Id;
use crate::engine::state::{Operation, State, Step};

use crate::engine::target::scatter;
use crate::engine::ticket::Ticket;
use crate::wire::{Control, Refusal, SegmentList};

/// The most bytes in one request to read, and the most such requests in flight for one transfer.
const READ_BYTES: usize = 4 << 20;
const READS: usize = 4;
/// The most segments in a write.
const WRITE_SEGMENTS: usize = 128;
/// What the rest of a write's header takes, and more.
const WRITE_FIELDS: usize = 64;

#[derive(Default)]
struct Served {
    direction: Direction,
    connection: Id,
    holder: u64,
    remote: Option<Selection>,
    /// Bytes asked for or sent, those that the owner has answered for, and those that have come.
    posted: usize,
    confirmed: usize,
    received: usize,
    reads: usize,
    list: Vec<u8>,
    fragment: Fragment,
    staged: StagedLease,
}

impl State {
    pub(super) fn start_served(&mut self, run: Run<'_>) -> Ticket<()> {
        let holder = self.keys[run.key].holder;
        let admitted = holder.map(|_| run.scope()).ok_or_else(Connection::gone);
        self.submit(admitted, Some(run.buffer), |served: &mut Served| {
            served.connection = run.connection;
            served.holder = holder.unwrap_or_default();
            served.direction = run.direction;
            served.remote = Some(run.remote.clone());
            served.posted = 0;
            served.confirmed = 0;
            served.received = 0;
            served.reads = 0;
        })
    }

    /// Takes part of a read. Only this writes the buffer, so a failed read settles at once.
    pub fn take_data(
        &mut self,
        from: Id,
        id: Id,
        offset: u64,
        whole: bool,
        data: &[u8],
    ) -> Result<()> {
        self.active = true;
        let taken = self.with(id, |served: &mut Served, state| {
            let end = offset.saturating_add(data.len() as u64);
            if served.connection != from
                || served.direction != Direction::Get
                || end > served.posted as u64
            {
                let text = "the peer sent data that was not asked for";
                return Err(Error::new(ErrorKind::Malformed, text));
            }
            let entry = &state.operations[id];
            scatter(entry.buffer(), offset as usize, data, entry.bytes);
            served.received += data.len();
            Ok(served.received == entry.bytes)
        });
        match taken.transpose()? {
            Some(_) if whole => self.take_done(from, id, data.len() as u64, None),
            Some(true) => self.step(id),
            _ => {}
        }
        Ok(())
    }

    pub fn take_done(&mut self, from: Id, id: Id, bytes: u64, refusal: Option<Refusal>) {
        let counted = self.with(id, |served: &mut Served, _| {
            (served.connection == from).then(|| {
                served.confirmed = served.confirmed.saturating_add(bytes as usize);
                served.reads = served.reads.saturating_sub(1);
            })
        });
        match (counted.flatten(), refusal) {
            (None, _) => {}
            (Some(()), Some(refusal)) => self.fail(id, refusal.error()),
            (Some(()), None) => self.step(id),
        }
    }
}

impl Served {
    fn read(&mut self, state: &mut State, me: Id, remote: &Selection) -> Step {
        while self.posted < remote.len() && self.reads < READS {
            let (offset, end) = (self.posted, remote.len().min(self.posted + READ_BYTES));
            self.list.clear();
            for segment in remote.segments(offset..end).take(SegmentList::MAX) {
                SegmentList::push(&mut self.list, segment);
                self.posted += segment.len;
            }
            self.reads += 1;
            let read = Control::Read {
                ticket: me.0,
                holder: self.holder,
                offset: offset as u64,
            };
            state.send_control(self.connection, read, &self.list);
        }
        match self.confirmed.min(self.received) < remote.len() {
            true => Step::Wait,
            false => Step::Done,
        }
    }

    fn write(&mut self, state: &mut State, me: Id, remote: &Selection) -> Result<Step> {
        let (len, capacity) = (remote.len(), fragment::capacity(state.settings.segment));
        if self.posted == len || state.operations[me].outstanding > 0 {
            let is_confirmed = self.confirmed >= len;
            return Ok(if is_confirmed { Step::Done } else { Step::Wait });
        }
        if state.native.is_none() {
            return Ok(Step::Again);
        }
        let stop = len.min(self.posted + fragment::STEP_BYTES);
        // A release build of UCX copies a header that is too long over its heap.
        let most = WRITE_SEGMENTS.min((state.max_header - WRITE_FIELDS) / SegmentList::ENTRY_BYTES);
        state.post(me, |post| {
            while self.posted < stop {
                self.list.clear();
                let (mut end, mut room) = (self.posted, capacity);
                for mut segment in remote.segments(end..len.min(end + room)).take(most) {
                    room = room.saturating_sub(SegmentList::ENTRY_BYTES);
                    segment.len = segment.len.min(room);
                    if segment.len == 0 {
                        break;
                    }
                    SegmentList::push(&mut self.list, segment);
                    end += segment.len;
                    room -= segment.len;
                }
                let buffer = post.entry.buffer();
                self.fragment.clear();
                for segment in buffer.segments(self.posted..end) {
                    self.fragment.push(buffer.address(segment), segment.len);
                }
                if post.needs_copy(self.posted..end) {
                    self.fragment.copy();
                }
                let write = Control::Write {
                    ticket: me.0,
                    holder: self.holder,
                    total: len as u64,
                    last: end == len,
                    segments: SegmentList::parse(&self.list)?,
                };
                // SAFETY: the buffer is on the host, the table holds it, and no fragment is made
                // while one is in flight.
                let in_flight = unsafe { self.fragment.send(post, write) }?;
                self.posted = end;
                if in_flight {
                    return Ok(Step::Wait);
                }
            }
            let has_more = self.posted < len;
            Ok(if has_more { Step::Again } else { Step::Wait })
        })
    }
}

impl Operation for Served {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if !self.staged.begin(state, me, self.direction)? {
            return Ok(Step::Wait);
        }
        let remote = self.remote.take().expect("it was prepared");
        let step = match self.direction {
            Direction::Get => Ok(self.read(state, me, &remote)),
            Direction::Put => self.write(state, me, &remote),
        };
        self.remote = Some(remote);
        match step? {
            Step::Done => self.staged.end(state, me, self.direction),
            step => Ok(step),
        }
    }

    /// A failed put has settled when no more of it can land.
    fn is_settled(&self, state: &State, _me: Id) -> bool {
        self.direction == Direction::Get
            || self.confirmed >= self.posted
            || state.connections[self.connection].life.has_ended()
    }

    fn finish(&mut self, state: &mut State, me: Id) {
        self.staged.restore(state, me);
        self.remote = None;
    }
}
