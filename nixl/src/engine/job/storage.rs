//! A job on storage, where NIXL can report success for an incomplete transfer.
//!
//! GDS takes a short read for a whole one, so a file is checked round each request. OBJ takes a
//! short answer for a whole one and gives no length, so a read first marks the last byte of its
//! target. An object moves in one request, since a second could find another version of it.

use std::mem;
use std::ops::Range;

use memory::engine::{Copier, RawBuffer, RawPool, Segments, raw_pool};
use memory::{Access, Error, ErrorKind, Layout, Pool, Result};

use super::{CHUNK_BYTES, CONNECTION_BYTES, Client, Flight, Job, RemoteSide, SMALL, WINDOW};
use crate::engine::context::Context;
use crate::engine::remote_agent::RemoteAgent;
use crate::engine::store::{FileStatus, Store};
use crate::format::control::Verdict;
use crate::info::MemoryKind;
use crate::native::{Direction, Request, Status};

/// The SDK repeats a failed GET by itself, but appends the new answer to the old one, and fails.
const READ_ATTEMPTS: u8 = 3;
/// A byte that is rare in data. A read that ends with it is repeated with its complement.
const MARK: u8 = 0xD7;

/// What a job has seen of its storage.
#[derive(Default)]
pub(super) struct Evidence {
    /// When a read-only file was last modified, as of the first request.
    modified: Option<(i64, u32)>,
    /// From the first byte of the storage that the job names to the last, once that is needed.
    span: Range<usize>,
    failures: u8,
    /// Whether a read has left `MARK` in place.
    kept_mark: bool,
    scratch: Option<Box<Scratch>>,
}

/// Where a span of an object lands, if either side of the read is scattered.
enum Scratch {
    /// Registered, for the request in flight.
    Posted(RawPool),
    Arrived(RawPool),
}

impl Job {
    pub(super) fn advance_storage(
        &mut self,
        cx: &mut Context,
        remote_agent: &RemoteAgent,
        store: &Store,
        load: &mut usize,
    ) {
        for slot in 0..WINDOW {
            if let Some(flight) = self.flights[slot].take() {
                let status = cx.native.status(self.request_of(&flight));
                self.land_stored(cx, store, load, slot, flight, status);
            }
        }
        if self.posted == self.len() || self.is_stopped(cx) || cx.budget == 0 || !self.is_ready(cx)
        {
            return;
        }
        if let Some(Scratch::Arrived(pool)) = self.evidence.scratch.as_deref() {
            let copied = self.scatter(pool);
            self.posted += copied;
            cx.budget = cx.budget.saturating_sub(copied);
            cx.active = true;
        } else if *load < CONNECTION_BYTES
            && cx.storage_queues[store.backend].room > 0
            && let Some(slot) = self.flights.iter().position(Option::is_none)
        {
            let (request, bytes) = match self.next_stored(cx, remote_agent, store) {
                Ok(made) => made,
                Err(error) => return self.give_up(cx, error),
            };
            let flight = Flight {
                request: Ok(request),
                weight: bytes.min(CHUNK_BYTES),
            };
            self.posted += bytes;
            *load += flight.weight;
            cx.storage_queues[store.backend].room -= 1;
            cx.budget = cx.budget.saturating_sub(flight.weight.max(SMALL));
            cx.active = true;
            // SAFETY: the request is new. The job holds the buffer and its registration, the
            // registry the scratch pool, and the connection the storage, until `has_settled`.
            let status = unsafe { cx.native.post(self.request_of(&flight)) };
            self.land_stored(cx, store, load, slot, flight, status);
        }
    }

    fn next_stored(
        &mut self,
        cx: &mut Context,
        remote_agent: &RemoteAgent,
        store: &Store,
    ) -> Result<(Request, usize)> {
        if self.evidence.span.is_empty() {
            let ranges = self.remote.segments(0..self.len());
            let ranges = ranges.map(|it| it.offset..it.offset + it.len);
            let span = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            self.evidence.span = span.unwrap_or_default();
        }
        self.check_file(store)?;
        let is_scattered = || {
            self.buffer().contiguous().is_none()
                || self.remote.segments(0..self.len()).nth(1).is_some()
        };
        let made = if self.reads_object() && is_scattered() {
            self.scratch_request(cx, remote_agent)
        } else {
            self.next_request(cx, remote_agent)
        };
        let (request, bytes, _) = made?;
        if self.reads_object() {
            // SAFETY: the byte is this job's to write, and no request is in flight.
            unsafe { self.last_byte().write_volatile(self.mark()) };
        }
        Ok((request, bytes))
    }

    fn scratch_request(
        &mut self,
        cx: &mut Context,
        remote_agent: &RemoteAgent,
    ) -> Result<(Request, usize, usize)> {
        let span = self.evidence.span.clone();
        let pool = raw_pool(&Pool::new(Layout::paged(1, span.len()))?).clone();
        cx.register(&pool)?;
        let far = RemoteSide {
            remote_agent,
            key: &self.key,
            direction: self.direction,
            segments: Segments::flat(span.clone()),
            backlog: None,
        };
        let (request, _, count) = far
            .request_for_pool(cx, &pool, Segments::flat(0..span.len()))
            .inspect_err(|_| cx.release_pool(pool.id()))?;
        self.evidence.scratch = Some(Box::new(Scratch::Posted(pool)));
        Ok((request, self.len(), count))
    }

    fn land_stored(
        &mut self,
        cx: &mut Context,
        store: &Store,
        load: &mut usize,
        slot: usize,
        flight: Flight,
        status: Status,
    ) {
        let result = match status {
            Status::InFlight => return self.flights[slot] = Some(flight),
            Status::Done => Ok(()),
            Status::Failed(error) => Err(error),
        };
        *load -= flight.weight;
        cx.storage_queues[store.backend].room += 1;
        cx.active = true;
        if let Err(error) = &result
            && !cx.storage_queues[store.backend].drains
        {
            // The backend's queue may point to the request still, so that stays for good.
            self.fence = Some(u64::MAX);
            return self.give_up(cx, error.clone());
        }
        if let Ok(request) = flight.request {
            cx.native.release(request);
        }
        let checked = if self.reads_object() {
            self.check_object(cx, result)
        } else {
            self.check_file(store).and(result)
        };
        if let Err(error) = checked {
            self.give_up(cx, error);
        }
    }

    /// Fails the job. Its fence of 0 marks it as failed, and delays nothing.
    fn give_up(&mut self, cx: &mut Context, error: Error) {
        let error = error.with_peer(&self.key.connection.name);
        self.stop(cx, &error, Verdict::Failed);
        self.fence.get_or_insert(0);
        cx.dirty = true;
    }

    fn check_file(&mut self, store: &Store) -> Result<()> {
        let Some(file) = &store.file else {
            return Ok(());
        };
        let FileStatus { len, modified } = FileStatus::of(file)?;
        // Other parts of a writable file may change, so only a read-only file's time is checked.
        if self.key.access == Access::Read
            && *self.evidence.modified.get_or_insert(modified) != modified
        {
            let message = "the file was modified during the read: read it again";
            return Err(Error::new(ErrorKind::Stale, message));
        }
        let needed = match self.direction {
            Direction::Read => self.evidence.span.end,
            // Growing the file again would leave a hole, which later reads would take for data.
            Direction::Write => store.span.len,
        };
        if len < needed as u64 {
            let message = format!("the file has shrunk to {len} bytes, and this needs {needed}");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        Ok(())
    }

    /// Takes in the end of an object's read. Resetting `posted` has it posted again.
    fn check_object(&mut self, cx: &mut Context, result: Result<()>) -> Result<()> {
        // SAFETY: the byte is this job's, and its only request has ended.
        let is_whole = unsafe { self.last_byte().read_volatile() } != self.mark();
        let scratch = self.evidence.scratch.take().map(|scratch| *scratch);
        if let Some(Scratch::Posted(pool)) = scratch {
            cx.release_pool(pool.id());
            if result.is_ok() && is_whole {
                self.evidence.scratch = Some(Box::new(Scratch::Arrived(pool)));
                self.posted = 0;
            }
        }
        match result {
            Ok(()) if is_whole => return Ok(()),
            Ok(()) if mem::replace(&mut self.evidence.kept_mark, true) => {
                let end = self.evidence.span.end;
                let message = format!("the object has fewer than {end} bytes");
                return Err(Error::new(ErrorKind::OutOfRange, message));
            }
            Ok(()) => {}
            Err(error) => {
                self.evidence.failures += 1;
                if self.evidence.failures == READ_ATTEMPTS {
                    return Err(error);
                }
            }
        }
        self.posted = 0;
        Ok(())
    }

    /// Copies the next chunk of an object into the buffer, and returns its length.
    fn scatter(&self, scratch: &RawPool) -> usize {
        let range = self.posted..self.len().min(self.posted + CHUNK_BYTES);
        let (buffer, copier) = (self.buffer(), Copier::new(self.len()));
        let start = scratch.regions()[0].start.as_ptr();
        let sources = self.remote.segments(range.clone());
        for (near, far) in buffer.segments(range.clone()).pair(sources) {
            let source = start.wrapping_add(far.offset - self.evidence.span.start);
            // SAFETY: the scratch pool holds the span, which has every range. The buffer is
            // writable host memory that the job owns.
            unsafe { copier.copy(buffer.address(near), source, near.len) };
        }
        range.len()
    }

    fn reads_object(&self) -> bool {
        self.key.kind == MemoryKind::Object && self.direction == Direction::Read
    }

    fn mark(&self) -> u8 {
        if self.evidence.kept_mark { !MARK } else { MARK }
    }

    /// The last byte of the host memory that an object's read goes to, which is not empty.
    fn last_byte(&self) -> *mut u8 {
        let start = match self.evidence.scratch.as_deref() {
            Some(Scratch::Posted(pool) | Scratch::Arrived(pool)) => {
                pool.regions()[0].start.as_ptr()
            }
            None => self.buffer().contiguous().expect("it needs no scratch"),
        };
        start.wrapping_add(self.evidence.span.len() - 1)
    }

    fn buffer(&self) -> &RawBuffer {
        match &self.client {
            Client::Caller(_, in_flight, _) => in_flight.buffer(),
            Client::Peer { .. } => unreachable!("no peer pulls from storage"),
        }
    }
}
