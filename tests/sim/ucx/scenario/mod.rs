//! What the simulated processes do, and what is checked. It uses only the crate's public API.
#![warn(dead_code, unreachable_code, unused_imports)]

mod buffers;
mod connections;
pub mod driver;
mod ending;
mod exports;
mod faults;
mod jobs;
mod messages;
mod process;
mod transfers;
mod world;

use std::process::ExitCode;
use std::time::Duration;

use sim::clock::now;
use world::{World, within};

/// Something that a process does, or that happens to it.
type Action = fn(&mut World, usize);

/// The ordinary work, with its weights.
const WORK: [(u32, Action); 14] = [
    (3, World::connect),
    (20, World::send),
    (2, World::send_burst),
    (20, World::receive),
    (3, World::peek),
    (2, World::export),
    (6, World::import),
    (10, World::get),
    (10, World::put),
    (3, World::put_many),
    (2, World::put_and_read_back),
    (1, World::revoke),
    (2, World::flush),
    (1, World::flush_worker),
];

pub fn main() -> ExitCode {
    sim::main(run)
}

fn run() {
    let mut world = World::new();
    // Each seed leaves some faults out, so that the others meet in states that those would prevent.
    let chosen = |&&(_, one_in, _): &&(u32, u32, Action)| sim::one_in(one_in);
    let faults = faults::FAULTS.iter().filter(chosen);
    let actions = WORK.into_iter().chain(faults.map(|it| (it.0, it.2)));
    let actions: Vec<Action> = actions
        .flat_map(|(weight, action)| (0..weight).map(move |_| action))
        .collect();
    for _ in 0..fastrand::u32(200..800) {
        if let Some(process) = world.any_awake() {
            actions[fastrand::usize(..actions.len())](&mut world, process);
        }
        let pause = match fastrand::u8(..16) {
            0..5 => Duration::ZERO,
            5..15 => within(Duration::from_micros(500)),
            _ => within(Duration::from_millis(40)),
        };
        world.run_until(now() + pause);
    }
    world.end();
}
