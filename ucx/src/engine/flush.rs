//! Waits for the work that is already on a connection, whatever its path, and then flushes it.

use memory::Result;

use super::operations::Scope;
use super::slab::Id;
use super::state::{Claim, Entry, Operation, State, Step, Topic};
use super::ticket::Ticket;

#[derive(Default)]
struct Flush {
    connection: Id,
    /// Whether `earlier` has been filled.
    listed: bool,
    earlier: Vec<Id>,
}

impl State {
    pub fn flush(&mut self, connection: Id) -> Ticket<()> {
        let scope = self.admit_on(connection).map(|_| Scope::work(connection));
        self.submit(scope, None, |flush: &mut Flush| {
            flush.connection = connection;
            flush.listed = false;
        })
    }
}

impl Operation for Flush {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let counts = |entry: &Entry| {
            entry.connection == Some(self.connection)
                && entry.is_work
                && !matches!(entry.claim, Claim::Internal)
        };
        if !std::mem::replace(&mut self.listed, true) {
            self.earlier.clear();
            if state.connections[self.connection].work > 1 {
                let others = state
                    .operations
                    .iter()
                    .filter(|&(id, each)| id != me && counts(each));
                self.earlier.extend(others.map(|(id, _)| id));
            }
            // A stream's bytes may be among these, which are ahead in the ready queue.
            if state.connections[self.connection].unsent > 0 {
                return Ok(Step::Again);
            }
        }
        while let Some(&last) = self.earlier.last() {
            if state.operations.get(last).is_some_and(counts) {
                state.watch(me, Topic::Work(self.connection));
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
