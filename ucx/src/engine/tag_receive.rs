//! Receives and probes for tagged messages.
//!
//! UCX matches on the worker and does not say who sent a message. A receive that names an endpoint
//! is therefore not tied to it in the table, and only fails when it ends.
//!
//! A receive that has part of an eager message waits for the rest for good. So after a peer has
//! been lost, an audit finds the receives that are under way and gives them a time limit.

use std::alloc::{Layout, alloc_zeroed};
use std::mem;
use std::time::{Duration, Instant};

use memory::engine::{RawBuffer, into_raw};
use memory::{Error, ErrorKind, Result};

use super::operations::Ties;
use super::queues::{Filter, Tags};
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::ticket::{Output, Ticket};
use crate::native::{Completion, Expected, Iov, Label, Status};

/// How long after a loss the audit comes, so that what the peer had sent has been taken in.
const AUDIT_DELAY: Duration = Duration::from_millis(100);
/// A message that arrives more slowly than this many bytes a second counts as cut off.
const SLOWEST: u64 = 8 << 20;

/// What is to be done with a message.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Intent {
    /// Receive it into the operation's buffer.
    #[default]
    Fill,
    /// Receive it into a vector of its size, which replaces the operation's own.
    Allocate,
    Probe,
}

#[derive(Default)]
struct TagReceive {
    filter: Filter,
    intent: Intent,
    probing: bool,
    called_off: bool,
    /// Its place among the receives that UCX holds.
    order: u64,
    expected: Option<Expected>,
    outcome: Option<(Status, Label)>,
    elements: Vec<Iov>,
}

impl Tags {
    #[inline]
    pub fn has_probes(&self) -> bool {
        !self.probes.is_empty()
    }
}

impl State {
    /// `buffer` is writable. A probe has none, and one to allocate has an empty vector.
    #[inline]
    pub fn tag_receive(
        &mut self,
        filter: Filter,
        intent: Intent,
        buffer: Option<RawBuffer>,
    ) -> Ticket<Label> {
        let admitted = self.admit().map(|()| Ties::default());
        self.submit(admitted, buffer, |receive: &mut TagReceive| {
            (receive.filter, receive.intent, receive.called_off) = (filter, intent, false);
            (receive.expected, receive.outcome) = (None, None);
        })
    }

    pub fn try_tag_probe(&self, tag: u64, mask: u64) -> Option<Label> {
        self.native.as_ref()?.tag_probe(tag, mask)
    }

    /// Calls a receive off, unless a message has matched it.
    pub fn cancel_tag_receive(&mut self, id: Id) {
        self.with(id, |receive: &mut TagReceive, state| {
            receive.called_off = true;
            receive.recall(state, id);
            state.schedule(id);
        });
    }

    /// Schedules the probes that have a message to look at.
    #[inline]
    pub fn run_probes(&mut self) {
        for index in 0..self.tags.probes.len() {
            let (id, Filter { tag, mask, .. }) = self.tags.probes[index];
            if self.try_tag_probe(tag, mask).is_some() {
                self.schedule(id);
            }
        }
    }

    /// A connection has ended. Its receives fail only after the completions so far have been taken.
    pub fn end_tags(&mut self, connection: Id) {
        self.tags.wary = true;
        let audit_at = Instant::now() + AUDIT_DELAY;
        self.tags.audit_at.get_or_insert(audit_at);
        let mut cursor = 0;
        while let Some(id) = self.operations.next_id(&mut cursor) {
            let endpoint = self.with(id, |receive: &mut TagReceive, _| receive.filter.endpoint);
            if endpoint == Some(Some(connection)) {
                self.schedule(id);
            }
        }
    }

    /// Runs on the driver's tick.
    pub fn audit_tags(&mut self, now: Instant) {
        if self.tags.audit_at.take_if(|at| *at <= now).is_some() {
            self.find_doubtful(now);
        }
        let mut doubtful = mem::take(&mut self.tags.doubtful);
        doubtful.retain(|&(id, limit)| {
            let arriving = self.with(id, |receive: &mut TagReceive, _| receive.expected.is_some());
            if arriving == Some(true) && limit <= now {
                let text = "the message's sender was lost when part of it had arrived";
                self.fail(id, Error::new(ErrorKind::PeerLost, text));
            }
            arriving == Some(true) && limit > now
        });
        self.tags.doubtful = doubtful;
    }

    /// Only taking a receive back shows whether it has been matched. Those that come back are
    /// posted again in their order, with no progress in between.
    fn find_doubtful(&mut self, now: Instant) {
        let mut posted = Vec::new();
        for id in self.operations.select(|entry| entry.error.is_none()) {
            self.with(id, |receive: &mut TagReceive, _| {
                posted.extend(receive.expected.as_ref().map(|_| (receive.order, id)));
            });
        }
        posted.sort_unstable_by_key(|&(order, _)| order);
        for (_, id) in posted {
            match self.with(id, |receive: &mut TagReceive, state| {
                receive.recall(state, id)
            }) {
                Some(true) => self.step(id),
                _ => self.doubt(id, self.operations[id].bytes, now),
            }
        }
    }

    fn doubt(&mut self, id: Id, bytes: usize, now: Instant) {
        let allowance = Duration::from_millis(bytes as u64 / (SLOWEST / 1000));
        let limit = now.checked_add(self.settings.drain_timeout.saturating_add(allowance));
        self.tags.doubtful.extend(limit.map(|limit| (id, limit)));
    }
}

impl TagReceive {
    /// Says whether it was with UCX and has come back unmatched.
    fn recall(&mut self, state: &mut State, me: Id) -> bool {
        let Some(native) = &state.native else {
            return false;
        };
        match self.expected.take().map(|each| native.recall(each)) {
            Some(Ok(())) => {
                state.operations[me].outstanding -= 1;
                state.requests -= 1;
                return true;
            }
            Some(Err(matched)) => self.expected = Some(matched),
            None => {}
        }
        false
    }

    /// Looks for a message, and posts the receive if it is time to.
    #[inline]
    fn post(&mut self, state: &mut State, me: Id) -> Result<()> {
        let Filter { tag, mask, .. } = self.filter;
        let native = state.native.as_ref().ok_or_else(State::stopped)?;
        let found = native.tag_probe(tag, mask);
        match (self.intent, found) {
            (Intent::Fill, _) => {}
            (Intent::Allocate, Some(label)) => {
                let bytes = zeroed(label.len)?;
                let entry = &mut state.operations[me];
                (entry.buffer, entry.bytes) = (Some(into_raw(bytes)), label.len);
            }
            (Intent::Probe, Some(label)) => {
                self.outcome = Some((Status::OK, label));
                return Ok(());
            }
            (_, None) => {
                if !mem::replace(&mut self.probing, true) {
                    state.tags.probes.push((me, self.filter));
                }
                return Ok(());
            }
        }
        let entry = &state.operations[me];
        let target = entry.whole(entry.bytes, &mut self.elements);
        // SAFETY: the buffer is writable, and the table holds it and the elements until the request
        // ends.
        let posted = unsafe { native.tag_receive(me.0, (tag, mask), target) };
        self.stop_probing(state, me);
        self.expected = Expected::of(&posted);
        state.tags.posted += 1;
        self.order = state.tags.posted;
        match (posted.status(), found) {
            (Some(status), Some(label)) => self.outcome = Some((status, label)),
            (Some(status), None) => status.check("cannot post a tag receive")?,
            (None, Some(label)) if state.tags.wary => state.doubt(me, label.len, Instant::now()),
            (None, _) => {}
        }
        match self.expected {
            Some(_) => state.track(me, posted),
            None => Ok(()),
        }
    }

    #[inline]
    fn stop_probing(&mut self, state: &mut State, me: Id) {
        if mem::take(&mut self.probing) {
            state.tags.probes.retain(|&(other, _)| other != me);
        }
    }
}

impl Operation for TagReceive {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if self.expected.is_none() && self.outcome.is_none() {
            if self.called_off {
                let text = "the receive was called off before a message matched it";
                return Err(Error::new(ErrorKind::Cancelled, text));
            }
            self.post(state, me)?;
        }
        let Some((status, label)) = self.outcome else {
            let ended = (self.filter.endpoint).and_then(|id| state.connection_error(id));
            return ended.map_or(Ok(Step::Wait), Err);
        };
        if status == Status::OK {
            return Ok(Step::Done);
        }
        match status.request_error() {
            // The message went with its sender, which must not fail a wait for any other peer's.
            error if error.kind() == ErrorKind::PeerLost => {
                self.outcome = None;
                state.tags.doubtful.retain(|&(other, _)| other != me);
                Ok(Step::Again)
            }
            error if error.kind() == ErrorKind::OutOfRange => {
                let (Label { tag, len }, room) = (label, state.operations[me].bytes);
                let text = format!(
                    "dropped a message with tag {tag:#x}: it has {len} bytes, and the buffer {room}"
                );
                Err(Error::new(ErrorKind::OutOfRange, text))
            }
            error => Err(error),
        }
    }

    fn completed(&mut self, completion: &Completion) -> Status {
        let (tag, len) = (completion.tag, completion.length);
        (self.expected, self.outcome) = (None, Some((completion.status, Label { tag, len })));
        Status::OK
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        self.recall(state, me);
    }

    fn outlives_its_future(&self) -> bool {
        false
    }

    fn finish(&mut self, state: &mut State, me: Id) {
        self.stop_probing(state, me);
    }
}

impl Output<Label> for TagReceive {
    fn output(&mut self) -> Label {
        self.outcome.take().expect("it succeeded").1
    }
}

/// A vector whose size a peer chose. Filling it by hand would hold the lock for as long as a copy.
fn zeroed(len: usize) -> Result<Vec<u8>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the size is not zero.
    let start = Layout::array::<u8>(len).map(|layout| unsafe { alloc_zeroed(layout) });
    match start {
        // SAFETY: it is `len` initialised bytes from the global allocator.
        Ok(start) if !start.is_null() => Ok(unsafe { Vec::from_raw_parts(start, len, len) }),
        _ => {
            let text = format!("cannot allocate {len} bytes for a message");
            Err(Error::new(ErrorKind::OutOfMemory, text))
        }
    }
}
