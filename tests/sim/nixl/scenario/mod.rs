//! What the simulated processes do, and what is checked.
//!
//! A seed is some hundreds of actions, with the agents' threads and the tasks running between them.
//! Then the faults end, and everything must settle. Then the agents end, and all must be freed.

mod connections;
mod ending;
mod exports;
mod faults;
mod notifications;
mod operations;
mod pools;
mod process;
mod thread;
mod transfers;

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, mem};

use nixl_sys::{Setup, up_to};
use sim::clock::{self, now};
use sim::{one_in, trace};

use self::connections::Connection;
use self::exports::Offer;
use self::notifications::Sent;
use self::operations::Operation;
use self::pools::Shape;
use self::process::Process;
pub(crate) use self::thread::spawn;
use self::transfers::Plan;

const ACTIONS: usize = 500;
const HEARTBEAT: Duration = Duration::from_millis(10);
const SILENCE: Duration = Duration::from_millis(60);
const DRAIN: Duration = Duration::from_millis(50);

struct World {
    setup: Setup,
    shape: Shape,
    /// Nothing is done that may end a connection.
    is_calm: bool,
    /// Every process there has been, by its number.
    processes: Vec<Process>,
    /// The latest process of each name.
    latest: Vec<usize>,
    operations: Vec<Operation>,
    connections: Vec<Connection>,
    offers: Vec<Offer>,
    plans: Vec<Plan>,
    sent: Vec<Sent>,
    /// How many things have happened that may end a connection between two processes.
    causes: BTreeMap<[usize; 2], u32>,
    /// The last stretch of delays, freezes and partitions.
    hindered: Range<Duration>,
}

pub fn main() -> ExitCode {
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"UCX_") {
            // SAFETY: there is no other thread.
            unsafe { env::remove_var(name) };
        }
    }
    // SAFETY: the call takes no pointers. It saves clearing a huge page for each scratch pool.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) };
    sim::main(run)
}

fn run() {
    let mut world = World::new();
    let faults = world.choose_faults();
    for _ in 0..ACTIONS {
        let names = world.latest.len();
        let name = fastrand::usize(..names);
        let other_name = (name + fastrand::usize(1..names)) % names;
        let (id, other) = (world.latest[name], world.latest[other_name]);
        world.work(id, other);
        // Faults strike where something has just begun.
        while fastrand::u32(..5) < 2 {
            world.run_for(pause());
            let (id, other) = if fastrand::bool() {
                (id, other)
            } else {
                (other, id)
            };
            fastrand::choice(&faults).unwrap()(&mut world, id, other);
        }
        world.run_for(pause());
    }
    world.settle();
    world.end();
    // A killed process must not run its destructors.
    mem::forget(world);
}

fn pause() -> Duration {
    let micros = [0, 0, 0, 0, 100, 100, 100, 500, 500, 1_000, 2_000, 10_000];
    up_to(Duration::from_micros(fastrand::choice(micros).unwrap()))
}

impl World {
    fn new() -> Self {
        let is_calm = one_in(5);
        let setup = Setup {
            has_rdma: fastrand::u32(..5) < 2,
            has_cma: one_in(3),
            has_nat: one_in(10),
            forgets: one_in(3),
            lanes: fastrand::usize(1..=2),
            late: fastrand::choice([0, 100, 400]).unwrap(),
            refused: fastrand::choice([0, 0, 10, 50]).unwrap() * u32::from(!is_calm),
        };
        nixl_sys::set_up(setup);
        let mut world = Self {
            setup,
            shape: Shape::choose(),
            is_calm,
            processes: Vec::new(),
            latest: Vec::from_iter(0..fastrand::choice([2, 2, 2, 3, 3, 4]).unwrap()),
            operations: Vec::new(),
            connections: Vec::new(),
            offers: Vec::new(),
            plans: Vec::new(),
            sent: Vec::new(),
            causes: BTreeMap::new(),
            hindered: Range::default(),
        };
        trace!("{setup:?}, {:?}, calm: {is_calm}", world.shape);
        for name in 0..world.latest.len() {
            let is_apart = one_in(if setup.has_cma { 4 } else { 2 });
            world.start_process(name, if is_apart { name as u64 + 2 } else { 1 });
        }
        world
    }

    /// One ordinary thing that `id` does with `other`.
    fn work(&mut self, id: usize, other: usize) {
        for each in [id, other] {
            if !self.processes[each].is_up() && one_in(4) {
                return self.restart(each);
            }
        }
        if !self.processes[id].can_act() {
            return;
        }
        let Some(connection) = self.connection(id, other) else {
            return self.connect(id, other);
        };
        match fastrand::u32(..100) {
            0 => self.connect(id, other),
            1 if !self.is_calm => self.close(connection),
            2 => self.watch(connection),
            3..8 => self.revoke(id),
            8..11 => self.import(connection),
            11..25 => self.notify(connection),
            25..31 => self.repost(id),
            _ => self.transfer(connection),
        }
    }

    fn run_for(&mut self, time: Duration) {
        self.check_pools();
        let end = now() + time;
        while now() < end {
            self.step(end);
        }
    }

    /// Runs one of the threads and tasks that can run, or else lets time pass, up to `limit`.
    fn step(&mut self, limit: Duration) {
        nixl_sys::run_cards();
        let mut next = nixl_sys::next_event().map_or(limit, |time| time.min(limit));
        let (mut chosen, mut ready) = (None, 0);
        let threads = self.processes.iter().map(|process| process.thread_due());
        let tasks = self.operations.iter().map(|operation| {
            (operation.is_woken()).then(|| self.processes[operation.process].frozen)
        });
        for (index, due) in threads.chain(tasks).enumerate() {
            match due {
                Some(due) if due <= now() => {
                    ready += 1;
                    chosen = chosen.filter(|_| !one_in(ready)).or(Some(index));
                }
                due => next = due.map_or(next, |due| due.min(next)),
            }
        }
        match chosen {
            Some(id) if id < self.processes.len() => self.processes[id].step(),
            Some(index) => self.poll(index - self.processes.len()),
            None => return clock::advance(next.saturating_sub(now())),
        }
        self.check_pools();
    }

    fn check_pools(&mut self) {
        let running = self.processes.iter_mut().filter(|each| !each.is_killed);
        running.for_each(|process| process.pool.check_returns());
    }
}
