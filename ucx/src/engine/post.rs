//! What an operation needs to make a native request, and the counting of those it makes.

use std::ops::Range;

use memory::engine::{Segment, check_locked_memory};
use memory::{Location, Result};

use super::connection::Connection;
use super::slab::Id;
use super::state::{Entry, State};
use crate::native::{self, Iov, Local, Posted, Rkey};

/// Below this size a copy costs less than finding out whether a buffer can be pinned.
pub(super) const WORTH_PINNING: usize = 64 << 10;

/// An operation's view of its worker, open endpoint, buffer and key.
pub(crate) struct Post<'a> {
    pub worker: &'a native::Worker,
    pub endpoint: &'a native::Endpoint,
    pub token: u64,
    pub entry: &'a Entry,
    /// The address and native key of each remote region.
    pub regions: &'a [(u64, Rkey)],
    connection: &'a Connection,
    /// The context has an RDMA transport.
    verbs: bool,
    started: usize,
}

impl State {
    /// Lets the operation `me`, which is work on a connection, make native requests.
    #[inline]
    pub fn post<T>(&mut self, me: Id, call: impl FnOnce(&mut Post<'_>) -> Result<T>) -> Result<T> {
        let entry = &self.operations[me];
        let id = entry.scope.connection.ok_or_else(Connection::gone)?;
        let connection = &self.connections[id];
        let (Some(worker), Some(endpoint)) = (&self.native, connection.working_endpoint()) else {
            return Err(connection
                .life
                .error()
                .cloned()
                .unwrap_or_else(Self::stopped));
        };
        let mut post = Post {
            worker,
            endpoint,
            token: me.0,
            entry,
            regions: entry.scope.key.map_or(&[], |key| &self.keys[key].native),
            connection,
            verbs: self.settings.verbs,
            started: 0,
        };
        let result = call(&mut post);
        let started = post.started;
        self.count(me, started);
        result
    }

    /// Records a request that `me` made without [`post`](Self::post).
    pub fn track(&mut self, me: Id, posted: Posted) -> Result<()> {
        match posted {
            Posted::Done => {}
            Posted::Pending => self.count(me, 1),
            Posted::Failed(status) => return Err(status.request_error()),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn count(&mut self, me: Id, started: usize) {
        if started == 0 {
            return;
        }
        let entry = &mut self.operations[me];
        entry.outstanding += started;
        if let Some(connection) = entry.scope.connection {
            self.connections[connection].requests += started;
        }
        self.requests += started;
        self.wake_driver = true;
    }
}

impl Post<'_> {
    /// Records a request, and says whether it is still in flight.
    #[inline]
    pub fn track(&mut self, posted: Posted) -> Result<bool> {
        match posted {
            Posted::Done => Ok(false),
            Posted::Pending => {
                self.started += 1;
                Ok(true)
            }
            Posted::Failed(status) => Err(status.request_error()),
        }
    }

    /// The operation's requests in flight.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.entry.outstanding + self.started
    }

    /// Whether the bytes `range` of the buffer must be copied, because UCX would have to register
    /// them and may not be able to.
    #[inline]
    pub fn needs_copy(&self, range: Range<usize>) -> bool {
        self.entry.mapped.is_none() && self.verbs && self.cannot_pin(range)
    }

    /// Whether UCX may register a contiguous buffer that it is given.
    pub fn may_pin(&self) -> bool {
        self.verbs && self.connection.lanes.include_verbs()
    }

    fn cannot_pin(&self, range: Range<usize>) -> bool {
        let buffer = self.entry.buffer();
        if buffer.location() != Location::Host || !self.connection.lanes.include_verbs() {
            return false;
        }
        // SAFETY: the table holds the buffer.
        let fails = |each: Segment| unsafe {
            self.worker
                .context
                .try_pin(buffer.address(each), each.len)
                .is_err()
        };
        range.len() < WORTH_PINNING
            || check_locked_memory(range.len()).is_err()
            || buffer.segments(range).any(fails)
    }

    /// The whole buffer as a message's data. `elements` stay as they are until the request ends.
    #[inline]
    pub fn message(&self, elements: &mut Vec<Iov>) -> Local {
        let len = self.entry.bytes;
        if len == 0 || !self.needs_copy(0..len) {
            return self.entry.whole(len, elements);
        }
        self.entry.list(len, elements);
        Local::packed(elements)
    }

    pub fn flush(&mut self) -> Result<bool> {
        self.track(self.worker.flush(self.endpoint, self.token))
    }
}

impl Entry {
    /// Whether it is a caller's message, sent or received, that UCX has in hand.
    pub fn may_be_a_rendezvous(&self) -> bool {
        let callers = self.scope.key.is_none() && !self.is_internal();
        callers && self.outstanding > 0 && self.machine.as_ref().is_some_and(|it| it.has_data())
    }

    /// One segment of the buffer, for a request.
    #[inline]
    pub fn segment(&self, segment: Segment) -> Local {
        let buffer = self.buffer();
        Local::new(buffer.address(segment), segment.len, buffer.location())
            .within(self.mapped.as_deref(), segment.region)
    }

    /// The buffer's first `len` bytes, for one request. If they are scattered it points into
    /// `elements`, which must then stay as they are until the request ends.
    pub fn whole(&self, len: usize, elements: &mut Vec<Iov>) -> Local {
        let buffer = self.buffer();
        match buffer.segments(0..len).next() {
            None => Local::bytes(&[]),
            Some(first) if first.len == len => self.segment(first),
            Some(_) => {
                self.list(len, elements);
                Local::vectored(elements, buffer.location())
            }
        }
    }

    fn list(&self, len: usize, elements: &mut Vec<Iov>) {
        let buffer = self.buffer();
        elements.clear();
        elements.extend(
            buffer
                .segments(0..len)
                .map(|each| Iov::new(buffer.address(each), each.len)),
        );
    }
}
