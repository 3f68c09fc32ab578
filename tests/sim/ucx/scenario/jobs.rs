//! The futures that a process awaits, and what it does with their results.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use sim::Task;
use sim::clock::now;

use super::buffers::Checked;
use super::world::{World, one_of, within};
use crate::{
    Completion, Connect, Error, Failure, Import, Peek, Receive, ReceiveInto, TagReceive, Transfer,
};

/// The longest that an executor keeps a busy-polling task waiting.
const SLOWEST_POLL: Duration = Duration::from_millis(16);
/// How late an operation may be in reporting that its deadline has passed. It is less than the
/// driver's tick, which would hide a lost wake-up.
const PUNCTUALITY: Duration = Duration::from_millis(5);

type Continuation = Box<dyn FnOnce(&mut World)>;

pub struct Job {
    pub name: &'static str,
    pub role: Role,
    /// The blocks of its process's pool that it holds.
    pub blocks: usize,
    pub cancel: Option<Box<dyn Fn()>>,
    /// It may fail on a connection that is sound.
    pub is_disturbed: bool,
    deadline: Option<Duration>,
    task: Task<Continuation>,
    /// When a task that wakes itself is next polled, and how long it waited last.
    next_poll: Duration,
    backoff: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Connects to, or accepts, this process.
    Connect(usize),
    /// Sends this message.
    Send(usize),
    /// Puts to this process.
    Put(usize),
    /// Receives on this channel.
    Receive(usize),
    Get,
    Revoke,
    Accept,
    Shutdown,
    /// Waits for a connection's end, or for a failed operation's buffer.
    Watch,
    Other,
}

/// A future of the crate's that takes a deadline and can be cancelled.
pub trait Operation: Future + Unpin + 'static {
    fn with_timeout(self, limit: Duration) -> Self;

    fn call_off(&self);
}

macro_rules! operations {
    ($($name:ident $(<$buffer:ident>)?),*) => {$(
        impl$(<$buffer: Checked>)? Operation for $name$(<$buffer>)? {
            fn with_timeout(self, limit: Duration) -> Self {
                self.timeout(limit)
            }

            fn call_off(&self) {
                self.cancel()
            }
        }
    )*};
}

operations!(Completion, Connect, Import, Peek, Receive, ReceiveInto<B>, TagReceive<B>, Transfer<B>);

/// An error's kind and text, without the peer's name, which differs from run to run.
pub fn describe(error: &Error) -> String {
    let text = format!("{:?}: {error}", error.kind());
    error.peer().map_or(text.clone(), |peer| text.replace(peer, "its peer"))
}

impl Job {
    pub fn due(&self) -> Option<Duration> {
        self.task.is_woken().then_some(self.next_poll)
    }
}

impl World {
    /// Awaits `future` in a process, and calls `then` with its output.
    pub fn spawn<F: Future + 'static>(
        &mut self,
        process: usize,
        (name, role): (&'static str, Role),
        future: F,
        then: impl FnOnce(&mut World, F::Output) + 'static,
    ) -> &mut Job {
        sim::trace!("process {process}: starts {name}");
        let task = Task::new(async move {
            let output = future.await;
            Box::new(move |world: &mut World| then(world, output)) as Continuation
        });
        let jobs = &mut self.processes[process].jobs;
        jobs.push(Job {
            name,
            role,
            blocks: 0,
            cancel: None,
            is_disturbed: false,
            deadline: None,
            task,
            next_poll: now(),
            backoff: Duration::ZERO,
        });
        jobs.last_mut().expect("just pushed")
    }

    /// The same for an operation, which may get a deadline or be cancelled at once.
    pub fn start<F: Operation>(
        &mut self,
        process: usize,
        label: (&'static str, Role),
        mut future: F,
        then: impl FnOnce(&mut World, F::Output) + 'static,
    ) -> &mut Job {
        let is_connect = matches!(label.1, Role::Connect(_));
        let is_impatient = sim::one_in(self.impatience.saturating_mul(1 + 7 * is_connect as u32));
        let limit = (is_impatient && !sim::one_in(3))
            .then(|| within(Duration::from_millis(one_of([1, 1, 50]))));
        if let Some(limit) = limit {
            future = future.with_timeout(limit);
        }
        let future = Rc::new(RefCell::new(future));
        let awaited = future.clone();
        let awaited = poll_fn(move |context| Pin::new(&mut *awaited.borrow_mut()).poll(context));
        let job = self.spawn(process, label, awaited, then);
        job.cancel = Some(Box::new(move || future.borrow().call_off()));
        job.deadline = limit.map(|limit| now() + limit);
        let index = self.processes[process].jobs.len() - 1;
        match limit {
            Some(limit) => {
                sim::trace!("process {process}: gives it {limit:?}");
                self.disturb(process, index)
            }
            None if is_impatient => self.cancel(process, index),
            None => {}
        }
        &mut self.processes[process].jobs[index]
    }

    pub fn cancel(&mut self, process: usize, index: usize) {
        let job = &self.processes[process].jobs[index];
        sim::trace!("process {process}: cancels {}", job.name);
        sim::fault("cancelled operation");
        job.cancel.as_ref().expect("it is an operation")();
        self.disturb(process, index);
    }

    fn disturb(&mut self, process: usize, index: usize) {
        let job = &mut self.processes[process].jobs[index];
        job.is_disturbed = true;
        match job.role {
            Role::Connect(peer) => self.trouble(process, peer),
            Role::Send(message) => self.messages[message].may_be_withdrawn = true,
            _ => {}
        }
    }

    /// Drops a future that has not resolved.
    pub fn drop_job(&mut self, process: usize, index: usize) {
        let job = self.processes[process].jobs.remove(index);
        sim::trace!("process {process}: drops {}", job.name);
        // A send or put that fails with nobody to see it ends its connection.
        match job.role {
            Role::Connect(peer) | Role::Put(peer) => self.trouble(process, peer),
            Role::Send(message) if job.is_disturbed => {
                self.trouble(process, self.links[self.messages[message].link].peer)
            }
            _ => {}
        }
        drop(job);
        self.processes[process].pool.check();
    }

    pub fn poll(&mut self, process: usize, index: usize) {
        // Each worker of a context keeps the deadline of its own part of a revocation.
        let siblings = self.processes.iter().filter(|_| self.context.is_some());
        let all_thawed = siblings.map(|it| it.frozen_until).max().unwrap_or_default();
        let owner = &mut self.processes[process];
        let job = &mut owner.jobs[index];
        let Poll::Ready(then) = job.task.poll() else {
            if job.task.is_woken() {
                job.backoff = (job.backoff * 2).clamp(Duration::from_micros(50), SLOWEST_POLL);
                job.next_poll = now() + job.backoff;
            }
            return;
        };
        let job = owner.jobs.remove(index);
        if let Some(deadline) = job.deadline.filter(|&deadline| deadline < now()) {
            sim::fault("deadline passed");
            let thawed = match job.role {
                Role::Revoke => all_thawed.max(owner.frozen_until),
                _ => owner.frozen_until,
            };
            let due = deadline.max(thawed) + job.backoff + PUNCTUALITY;
            assert!(now() < due, "{} has missed its deadline", job.name);
        }
        sim::trace!("process {process}: {} has resolved", job.name);
        drop(job);
        then(self);
    }

    /// Notes an operation's error.
    pub fn failed(&mut self, error: &Error) {
        sim::trace!("  {}", describe(error));
        sim::count("operation failed");
    }

    /// Waits for the buffer of an operation that has failed, and then calls `then`.
    pub fn recover<B: Checked>(
        &mut self,
        process: usize,
        failure: Failure<B>,
        then: impl FnOnce(&mut World) + 'static,
    ) {
        self.failed(failure.error());
        let failure = match failure.try_buffer() {
            Ok(buffer) => {
                buffer.returned();
                return then(self);
            }
            Err(_) if sim::one_in(8) => return sim::fault("dropped failure"),
            Err(failure) => failure,
        };
        let label = ("waiting for a buffer", Role::Watch);
        self.spawn(process, label, failure.buffer(), |world, buffer| {
            buffer.expect("a buffer is lost").returned();
            sim::count("buffer came back after its error");
            then(world);
        });
    }
}
