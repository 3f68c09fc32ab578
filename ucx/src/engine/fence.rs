//! Holds gets, puts and atomics back until those before a fence have settled.
//!
//! UCX's own fence would order only the native path, and only the requests posted so far.

use std::collections::VecDeque;
use std::mem;

use memory::{Error, ErrorKind, Result};

use super::slab::Id;
use super::state::State;

impl State {
    pub fn fence(&mut self, connection: Id) -> Result<()> {
        let idle = self.admit_on(connection)?.work == 0;
        let queue = self.fences.entry(connection).or_default();
        if queue.held.is_empty() {
            let entries = self.operations.iter().take_while(|_| !idle);
            let running = entries
                .filter(|(_, each)| each.connection == Some(connection) && each.key.is_some());
            queue.running = running.count();
        }
        if queue.running > 0 && queue.held.back() != Some(&None) {
            queue.held.push_back(None);
        }
        Ok(())
    }

    #[inline]
    pub fn is_fenced(&self, connection: Option<Id>) -> bool {
        let queue = || self.fences.get(&connection?);
        !self.fences.is_empty() && queue().is_some_and(|queue| !queue.held.is_empty())
    }

    /// Takes a new operation that has a key.
    #[inline]
    pub fn enter_fence_queue(&mut self, connection: Option<Id>, id: Id) {
        if let Some(connection) = connection.filter(|_| self.is_fenced(connection)) {
            self.operations[id].fenced = true;
            self.fences
                .entry(connection)
                .or_default()
                .held
                .push_back(Some(id));
        }
    }

    /// An operation that had a key has settled.
    #[inline]
    pub fn leave_fence_queue(&mut self, connection: Option<Id>, id: Id) {
        if let Some(connection) = connection.filter(|_| self.is_fenced(connection)) {
            self.advance_fence_queue(connection, id);
        }
    }

    fn advance_fence_queue(&mut self, connection: Id, id: Id) {
        let mut queue = mem::take(self.fences.entry(connection).or_default());
        let entry = &self.operations[id];
        let mut cancelled = VecDeque::new();
        if entry.fenced {
            // It has failed while it was held, so nothing may pass the next fence after it.
            if let Some(place) = queue.held.iter().position(|&each| each == Some(id)) {
                queue.held.remove(place);
                let fence = queue.held.range(place..).position(Option::is_none);
                if let Some(fence) = fence {
                    cancelled = queue.held.split_off(place + fence);
                }
            }
        } else if entry.error.is_some() {
            cancelled = mem::take(&mut queue.held);
        } else {
            queue.running -= 1;
        }
        while queue.running == 0 && queue.held.pop_front().is_some() {
            while let Some(&Some(next)) = queue.held.front() {
                queue.held.pop_front();
                queue.running += 1;
                self.operations[next].fenced = false;
                self.schedule(next);
            }
        }
        self.fences.insert(connection, queue);
        for id in cancelled.into_iter().flatten() {
            let text = "the operation was not started: one before its fence had failed";
            let error = self
                .connection_error(connection)
                .filter(|error| error.kind() != ErrorKind::Closed);
            self.fail(
                id,
                error.unwrap_or_else(|| Error::new(ErrorKind::Cancelled, text)),
            );
        }
    }
}
