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
        let line = self.fences.entry(connection).or_default();
        if line.held.is_empty() {
            let entries = self.operations.iter().take_while(|_| !idle);
            let running = entries
                .filter(|(_, each)| each.connection == Some(connection) && each.key.is_some());
            line.running = running.count();
        }
        if line.running > 0 && line.held.back() != Some(&None) {
            line.held.push_back(None);
        }
        Ok(())
    }

    #[inline]
    pub fn is_fenced(&self, connection: Option<Id>) -> bool {
        let line = || self.fences.get(&connection?);
        !self.fences.is_empty() && line().is_some_and(|line| !line.held.is_empty())
    }

    /// Takes a new operation that has a key.
    #[inline]
    pub fn join_line(&mut self, connection: Option<Id>, id: Id) {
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
    pub fn leave_line(&mut self, connection: Option<Id>, id: Id) {
        if let Some(connection) = connection.filter(|_| self.is_fenced(connection)) {
            self.advance_line(connection, id);
        }
    }

    fn advance_line(&mut self, connection: Id, id: Id) {
        let mut line = mem::take(self.fences.entry(connection).or_default());
        let entry = &self.operations[id];
        let mut doomed = VecDeque::new();
        if entry.fenced {
            // It has failed while it was held, so nothing may pass the next fence after it.
            if let Some(place) = line.held.iter().position(|&each| each == Some(id)) {
                line.held.remove(place);
                let fence = line.held.range(place..).position(Option::is_none);
                if let Some(fence) = fence {
                    doomed = line.held.split_off(place + fence);
                }
            }
        } else if entry.error.is_some() {
            doomed = mem::take(&mut line.held);
        } else {
            line.running -= 1;
        }
        while line.running == 0 && line.held.pop_front().is_some() {
            while let Some(&Some(next)) = line.held.front() {
                line.held.pop_front();
                line.running += 1;
                self.operations[next].fenced = false;
                self.schedule(next);
            }
        }
        self.fences.insert(connection, line);
        for id in doomed.into_iter().flatten() {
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
