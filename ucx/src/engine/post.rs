//! What an operation needs to make a native request, and the counting of those it makes.

use memory::Result;
use memory::engine::{RawBuffer, Segment};

use super::records::Connection;
use super::slab::Id;
use super::state::{Entry, State};
use crate::native::{self, Iov, Local, Posted, Rkey};

/// An operation's view of its worker, open endpoint, buffer and key.
pub(crate) struct Post<'a> {
    pub worker: &'a native::Worker,
    pub endpoint: &'a native::Endpoint,
    pub token: u64,
    pub entry: &'a Entry,
    /// The address and native key of each remote region.
    pub regions: &'a [(u64, Rkey)],
    started: usize,
}

impl State {
    /// Lets the operation `me`, which is work on a connection, make native requests.
    #[inline]
    pub fn post<T>(&mut self, me: Id, call: impl FnOnce(&mut Post<'_>) -> Result<T>) -> Result<T> {
        let entry = &self.operations[me];
        let id = entry.connection.ok_or_else(Connection::gone)?;
        let connection = &self.connections[id];
        let (Some(worker), Some(endpoint), false) =
            (&self.native, &connection.endpoint, connection.broken)
        else {
            return Err(connection.error.clone().unwrap_or_else(Self::stopped));
        };
        let mut post = Post {
            worker,
            endpoint,
            token: me.0,
            entry,
            regions: entry.key.map_or(&[], |key| &self.keys[key].native),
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
    fn count(&mut self, me: Id, started: usize) {
        if started == 0 {
            return;
        }
        let entry = &mut self.operations[me];
        entry.outstanding += started;
        if let Some(connection) = entry.connection {
            self.connections[connection].requests += started;
        }
        self.requests += started;
        self.kick = true;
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

    pub fn flush(&mut self) -> Result<bool> {
        self.track(self.worker.flush(self.endpoint, self.token))
    }
}

impl Entry {
    /// The buffer of an operation that has one.
    #[inline]
    pub fn buffer(&self) -> &RawBuffer {
        self.buffer.as_ref().expect("the operation has a buffer")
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
        let segments = buffer.segments(0..len);
        match segments.clone().next() {
            None => Local::bytes(&[]),
            Some(first) if first.len == len => self.segment(first),
            Some(_) => {
                elements.clear();
                elements.extend(segments.map(|each| Iov::new(buffer.address(each), each.len)));
                Local::vectored(elements, buffer.location())
            }
        }
    }
}
