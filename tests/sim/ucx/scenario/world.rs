//! The processes of one seed, and the order in which their drivers and tasks run.

use std::collections::BTreeSet;
use std::time::Duration;

pub use fake_ucx::control::within;
use fake_ucx::control::{self, Settings, Transport};
use sim::clock::{advance, now};

use super::buffers::Shape;
use super::connections::Link;
use super::faults::Stall;
use super::messages::Sent;
use super::process::{Process, new_context};
use super::exports::Exported;

/// A seed that takes more steps than this is in a loop.
const MOST_STEPS: u32 = 1_000_000;

pub struct World {
    pub transport: Transport,
    pub shape: Shape,
    /// Peers may map pools. Such a seed has no fences, behind which a copy would need a thread.
    pub has_direct: bool,
    /// One operation in so many gets a deadline, or is cancelled at once.
    pub impatience: u32,
    /// If present, every worker is of this context, and so they all grant each other's exports.
    pub context: Option<crate::Context>,
    /// Each has one worker, with the same number. A restart adds one.
    pub processes: Vec<Process>,
    pub links: Vec<Link>,
    pub messages: Vec<Sent>,
    pub exports: Vec<Exported>,
    pub stalls: Vec<Stall>,
    /// The pairs of processes between which a connection has had a reason to end.
    troubled: BTreeSet<(usize, usize)>,
    steps: u32,
}

pub fn one_of<T: Copy, const N: usize>(choices: [T; N]) -> T {
    choices[fastrand::usize(..N)]
}

/// The index of a random item that is `wanted`.
pub fn pick<T>(items: &[T], wanted: impl Fn(&T) -> bool) -> Option<usize> {
    let indexes = (0..items.len()).filter(|&index| wanted(&items[index]));
    fastrand::choice(indexes.collect::<Vec<_>>())
}

impl World {
    pub fn new() -> Self {
        let settings = Settings {
            transport: one_of([Transport::Tcp, Transport::Rc, Transport::Shm]),
            window: one_of([2, 8, 512]),
            rendezvous_bytes: one_of([200, 1000, 3000]),
            late_one_in: one_of([8, 24, 200]),
            do_puts_complete_locally: fastrand::bool(),
        };
        control::configure(settings);
        let mut world = Self {
            transport: settings.transport,
            shape: Shape::any(),
            has_direct: settings.transport == Transport::Shm && sim::one_in(3),
            impatience: one_of([4, 16, u32::MAX]),
            context: sim::one_in(4).then(new_context),
            processes: Vec::new(),
            links: Vec::new(),
            messages: Vec::new(),
            exports: Vec::new(),
            stalls: Vec::new(),
            troubled: BTreeSet::new(),
            steps: 0,
        };
        sim::trace!("{settings:?}, {:?}", world.shape);
        for _ in 0..one_of([2, 2, 3, 4]) {
            world.start_process();
        }
        world
    }

    /// A process that can act now.
    pub fn any_awake(&self) -> Option<usize> {
        pick(&self.processes, |it| it.is_up() && it.frozen_until <= now())
    }

    /// Another process, which now and then is one that has gone.
    pub fn any_peer(&self, process: usize) -> Option<usize> {
        let must_be_up = !sim::one_in(8);
        pick(&self.processes, |it| {
            it.id != process && (it.is_up() || !must_be_up)
        })
    }

    /// From now on, a connection between these two may end.
    pub fn trouble(&mut self, first: usize, second: usize) {
        self.troubled.insert((first.min(second), first.max(second)));
    }

    pub fn trouble_all(&mut self, process: usize) {
        (0..Process::MOST).for_each(|other| self.trouble(process, other));
    }

    pub fn is_troubled(&self, first: usize, second: usize) -> bool {
        (self.troubled).contains(&(first.min(second), first.max(second)))
    }

    /// Runs drivers and tasks, in a random order, until the clock has passed `deadline`.
    pub fn run_until(&mut self, deadline: Duration) {
        let mut ready = Vec::new();
        while now() < deadline {
            let mut next = control::run_cards().unwrap_or(deadline).min(deadline);
            for process in self.processes.iter().filter(|it| !it.is_dead) {
                let driver = process.driver.iter().map(|driver| (driver.due(), None));
                let jobs = process.jobs.iter().enumerate();
                let jobs = jobs.filter_map(|(index, job)| Some((job.due()?, Some(index))));
                for (due, job) in driver.chain(jobs) {
                    match due.max(process.frozen_until) {
                        due if due <= now() => ready.push((process.id, job)),
                        due => next = next.min(due),
                    }
                }
            }
            match fastrand::choice(ready.drain(..)) {
                Some((process, job)) => self.step(process, job),
                None => advance(next.saturating_sub(now())),
            }
        }
    }

    /// Runs until there is no `unfinished` business, and fails the seed if that takes over `limit`.
    pub fn run_while(&mut self, limit: Duration, unfinished: impl Fn(&Self) -> Option<String>) {
        let deadline = now() + limit;
        while let Some(what) = unfinished(self) {
            assert!(now() < deadline, "after {limit:?} {what}");
            self.run_until(now() + Duration::from_millis(10));
        }
    }

    fn step(&mut self, process: usize, job: Option<usize>) {
        self.steps += 1;
        assert!(self.steps < MOST_STEPS, "the seed does not end");
        advance(Duration::from_micros(1));
        match job {
            Some(job) => self.poll(process, job),
            None => self.processes[process].step_driver(),
        }
        self.processes[process].pool.check();
    }
}
