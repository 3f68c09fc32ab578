//! The operation that waits for a condition.

use memory::Result;

use super::slab::Id;
use super::state::{Operation, State, Step};
use super::table::{Scope, Topic};
use super::ticket::Ticket;

/// The result for a subject, once there is one.
type Check = fn(&State, Id) -> Option<Result<()>>;

#[derive(Default)]
struct Watch(Option<(Topic, Id, Check)>);

impl State {
    /// Runs `check` now and after each change in `topic`, until it has a result.
    pub fn until(&mut self, topic: Topic, subject: Id, check: Check) -> Ticket<()> {
        if let Some(result) = check(self, subject) {
            return Ticket::ready(result, None);
        }
        let scope = (!self.destroyed)
            .then(Scope::default)
            .ok_or_else(Self::stopped);
        self.submit(scope, None, |watch: &mut Watch| {
            watch.0 = Some((topic, subject, check));
        })
    }
}

impl Operation for Watch {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let (topic, subject, check) = self.0.expect("it was prepared");
        state.operations.watch(me, topic);
        check(state, subject).map_or(Ok(Step::Wait), |result| result.map(|()| Step::Done))
    }

    fn outlives_its_future(&self) -> bool {
        false
    }
}
