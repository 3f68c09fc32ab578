//! A seeded slice of the simulator.

use std::process::Command;

/// What the simulator prints, if it succeeds.
fn simulate(arguments: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sim-ucx"));
    let output = command.args(arguments).output().unwrap();
    let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn the_engine_survives_a_slice_of_seeds() {
    simulate(&["--faults", "15000"]);
}

#[test]
fn a_replay_prints_the_same_steps() {
    for seed in ["1", "2", "3", "4", "5", "6"] {
        let steps = simulate(&["--replay", seed]);
        assert!(steps.lines().count() > 100, "{steps}");
        assert!(
            steps == simulate(&["--replay", seed]),
            "seed {seed} differs"
        );
    }
}

/// Its connection has closed, and stays in the table for work that has not settled.
#[test]
fn a_message_that_is_given_back_stays_ahead_of_its_lost_senders_later_ones() {
    simulate(&["--replay", "1325"]);
}
