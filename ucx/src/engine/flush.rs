//! Flushes: those that show a put's arrival, and those that a caller asks for.
//!
//! A put's own completion says only that its source is free. Over TCP a flush is a message each way,
//! so puts that are called together share one.

use std::mem;

use memory::{ErrorKind, Result};

use super::slab::Id;
use super::state::{Entry, Operation, State, Step};
use super::table::Scope;
use super::ticket::Ticket;
use crate::native::{Posted, Status};

/// Marks a request's token as a connection's id. No table has so many slots.
pub(super) const PUTS_FLUSHED: u64 = 1 << 31;

/// Waits for the work that is already on a connection, whatever its path, and then flushes it.
#[derive(Default)]
struct Flush {
    connection: Id,
    /// Whether `earlier` has been filled.
    listed: bool,
    earlier: Vec<Id>,
}

impl State {
    /// Keeps a put that has been posted from settling until a flush has shown its arrival.
    pub fn await_arrival(&mut self, put: Id, id: Id) {
        self.operations[put].outstanding += 1;
        let connection = &mut self.connections[id];
        let shares = connection.shares_a_flush();
        if connection.flushes.join(put) && shares {
            self.owed_flushes.push_back(id);
            self.wake_driver = true;
        } else if !shares {
            self.flush_puts_on(id);
        }
    }

    /// Flushes the puts that no later one has come to flush. It runs before each progress, so
    /// sharing a flush delays none by more than that.
    pub fn flush_puts(&mut self) {
        for _ in 0..self.owed_flushes.len() {
            let id = self.owed_flushes.pop_front().expect("it was counted");
            if self
                .connections
                .get(id)
                .is_some_and(|it| it.flushes.owed() > 0)
            {
                self.flush_puts_on(id);
            }
        }
    }

    fn flush_puts_on(&mut self, id: Id) {
        let connection = &mut self.connections[id];
        let endpoint = (connection.working_endpoint()).filter(|_| !connection.life.has_ended());
        let Some(endpoint) = endpoint else {
            // These failed with their connection, whose end tells the owner.
            while let Some(put) = self.connections[id].flushes.pop_unflushed() {
                self.operations[put].outstanding -= 1;
                self.try_settle(put);
            }
            return;
        };
        let Some(native) = &self.native else {
            return self.owed_flushes.push_back(id);
        };
        match native.flush(endpoint, id.0 | PUTS_FLUSHED) {
            Posted::Pending => {
                connection.flushes.post();
                connection.requests += 1;
                self.requests += 1;
                self.wake_driver = true;
            }
            Posted::Done => {
                connection.flushes.post();
                self.settle_flushed(id);
            }
            Posted::Failed(status) => self.fail_unflushed(id, status),
        }
    }

    /// The puts fail, and wait for another flush: the owner must not hear that their key is released
    /// while they are on their way.
    #[cold]
    fn fail_unflushed(&mut self, id: Id, status: Status) {
        self.owed_flushes.push_back(id);
        for put in Vec::from_iter(self.connections[id].flushes.unflushed()) {
            self.report(put, status.request_error());
        }
    }

    /// Takes the end of a flush that followed puts.
    #[inline(never)]
    pub fn complete_flush(&mut self, id: Id, status: Status) {
        self.connections[id].end_request(status, true);
        self.notify_work(id);
        if status != Status::OK {
            self.fail_connection(
                id,
                status.error(ErrorKind::PeerLost, "the connection failed"),
            );
        }
        self.settle_flushed(id);
    }

    #[inline]
    fn settle_flushed(&mut self, id: Id) {
        self.connections[id].flushes.complete();
        while let Some(put) = self.connections[id].flushes.pop_flushed() {
            self.operations[put].outstanding -= 1;
            self.try_settle(put);
        }
    }

    pub fn flush(&mut self, connection: Id) -> Ticket<()> {
        self.end_burst(connection);
        let scope = self.admit_on(connection).map(|_| Scope::work(connection));
        self.submit(scope, None, |flush: &mut Flush| {
            flush.connection = connection;
            flush.listed = false;
        })
    }

    pub fn fence(&mut self, connection: Id) -> Result<()> {
        self.admit_on(connection)?;
        self.connections[connection].fences.add_fence();
        Ok(())
    }
}

impl Operation for Flush {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let counts = |it: &Entry| it.is_work() && !it.is_internal() && !it.life.is_settled();
        if !mem::replace(&mut self.listed, true) {
            self.earlier.clear();
            if state.connections[self.connection].work > 1 {
                let ours = state.operations.on(self.connection);
                let others = ours.filter(|&(id, each)| id != me && counts(each));
                self.earlier.extend(others.map(|(id, _)| id));
            }
            // A stream's bytes may be among these, which are ahead in the ready queue.
            if state.connections[self.connection].unsent > 0 {
                return Ok(Step::Again);
            }
        }
        while let Some(&last) = self.earlier.last() {
            if state.operations.get(last).is_some_and(counts) {
                state.watch_work(me, self.connection);
                return Ok(Step::Wait);
            }
            self.earlier.pop();
        }
        state.post(me, |post| post.flush())?;
        Ok(Step::Done)
    }

    fn has_data(&self) -> bool {
        false
    }
}
