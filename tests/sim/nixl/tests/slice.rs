//! A seeded slice of the simulation.

use std::process::{Command, Output};

fn simulate(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sim-nixl"));
    let output = command.args(arguments).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    output
}

#[test]
fn the_engine_keeps_its_promises_through_the_first_seeds() {
    simulate(&["--faults", "8000"]);
}

#[test]
fn a_seed_replays_identically() {
    for seed in ["1", "2", "3"] {
        let [first, second] = [(); 2].map(|()| simulate(&["--replay", seed]));
        assert!(!first.stderr.is_empty());
        assert!(first == second, "seed {seed} has run in two ways");
    }
}

/// The flush of its first request succeeds on a failed endpoint, whose queue pair still reads the buffer.
#[test]
fn a_write_that_is_stopped_between_two_requests_keeps_its_buffer() {
    simulate(&["--replay", "3168"]);
}
