//! The futures that processes wait for, and the causes that may make them fail.

use std::fmt::Debug;
use std::task::Poll;
use std::time::Duration;

use nixl_sys::up_to;
use sim::clock::now;
use sim::{Task, count, trace};

use super::World;
use crate::{Error, ErrorKind};

/// How late a timeout may be. A driver that sleeps until its next heartbeat is later.
const LATENESS: Duration = Duration::from_millis(5);

/// What to do with a future's output.
type Then = Box<dyn FnOnce(&mut World)>;

pub(super) struct Operation {
    pub(super) process: usize,
    pub(super) other: usize,
    pub(super) what: &'static str,
    pub(super) wait: Wait,
    task: Task<Then>,
    pub(super) cancel: Option<Box<dyn Fn()>>,
    /// Dropping it may end its connection.
    pub(super) delivers: bool,
    pub(super) notification: Option<usize>,
    deadline: Option<Duration>,
}

/// When a future must resolve, once the faults have ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Bounded,
    /// At its timeout, faults or none.
    Within(Duration),
    /// When it is proved that the peer has let go.
    Proof,
    /// With its agent.
    End,
}

impl Operation {
    pub(super) fn is_woken(&self) -> bool {
        self.task.is_woken()
    }
}

impl Wait {
    /// This, unless there is a timeout.
    pub(super) fn unless(self, limit: Option<Duration>) -> Self {
        limit.map_or(self, Self::Within)
    }
}

/// A timeout, for one operation in five.
pub(super) fn timeout() -> Option<Duration> {
    let limit = Duration::from_micros(fastrand::choice([200, 5_000, 100_000]).unwrap());
    sim::one_in(5).then(|| up_to(limit))
}

impl World {
    pub(super) fn start<T: Debug + 'static>(
        &mut self,
        process: usize,
        other: usize,
        what: &'static str,
        wait: Wait,
        future: impl Future<Output = T> + 'static,
        then: impl FnOnce(&mut World, T) + 'static,
    ) -> &mut Operation {
        let began = now();
        let deadline = match wait {
            Wait::Within(limit) => Some(began + limit),
            _ => None,
        };
        trace!("{process} begins its {what} with {other}");
        let task = Task::new(async move {
            let output = future.await;
            trace!(
                "{process}'s {what} with {other} of {began:.6?} gives {:.160}",
                format!("{output:?}")
            );
            Box::new(move |world: &mut World| then(world, output)) as Then
        });
        self.operations.push(Operation {
            process,
            other,
            what,
            wait,
            task,
            cancel: None,
            delivers: false,
            notification: None,
            deadline,
        });
        self.operations.last_mut().expect("just pushed")
    }

    pub(super) fn poll(&mut self, index: usize) {
        if let Poll::Ready(then) = self.operations[index].task.poll() {
            let Operation {
                process,
                what,
                deadline,
                ..
            } = self.operations.remove(index);
            let due = deadline.map(|deadline| deadline.max(self.processes[process].frozen));
            assert!(
                due.is_none_or(|due| now() < due + LATENESS),
                "{process}'s {what} has missed its timeout"
            );
            count("operations resolved");
            then(self);
        }
    }

    /// Notes that a connection between the two may end.
    pub(super) fn add_cause(&mut self, a: usize, b: usize) {
        *self.causes.entry([a.min(b), a.max(b)]).or_default() += 1;
    }

    pub(super) fn count_causes(&mut self, a: usize, b: usize) -> u32 {
        for [a, b] in nixl_sys::take_refusals() {
            self.add_cause(a, b);
        }
        let suspects = [a, b].map(|id| u32::from(self.processes[id].is_suspect));
        self.causes.get(&[a.min(b), a.max(b)]).unwrap_or(&0) + suspects[0] + suspects[1]
    }

    /// Fails the seed if the error is a connection's end that nothing has caused.
    pub(super) fn check_error(&mut self, process: usize, other: usize, error: &Error) {
        use ErrorKind::{Cancelled, Forbidden, InvalidInput, LimitReached, Stale, TimedOut};
        let is_its_own = matches!(
            error.kind(),
            Cancelled | Forbidden | InvalidInput | LimitReached | Stale | TimedOut
        );
        assert!(
            is_its_own || self.count_causes(process, other) > 0,
            "{process} has lost {other} for no reason: {error}"
        );
    }
}
