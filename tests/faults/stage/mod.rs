//! A process that runs the cases of one setting, one after another, on three nodes.
//!
//! The survivor lives through all the cases, and so does the bystander, its other peer. The victim
//! is replaced whenever a fault ends it. After a finding all three are.

mod actor;
mod cast;
mod scene;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::panic::{self, AssertUnwindSafe};

use support::Channel;

use self::cast::Cast;
use crate::case::Case;
use crate::finding::{Class, Finding};
use crate::network::Network;
use crate::tally::{Outcome, Verdict};

/// Takes the names of its cases, and answers with one outcome for each and one for the shutdown.
pub fn main(runner: Channel) {
    let cases: Vec<Case> = runner
        .recv_string()
        .lines()
        .map(|name| Case::parse(name).unwrap())
        .collect();
    let mut network = match cases[0].fault.needs_link().then(Network::new).transpose() {
        Ok(network) => network,
        Err(error) => {
            let skipped = Outcome {
                verdict: Verdict::Skipped(error.to_string()),
                ..Outcome::default()
            };
            return (0..=cases.len()).for_each(|_| runner.send(skipped.to_string()));
        }
    };
    // A node's output goes into a finding, and is otherwise of no interest.
    let null = File::create("/dev/null").unwrap();
    // SAFETY: both descriptors are open.
    unsafe { libc::dup2(null.as_raw_fd(), libc::STDERR_FILENO) };

    let mut cast = None;
    for case in &cases {
        let mut outcome = Outcome::default();
        let players = cast.get_or_insert_with(|| {
            Cast::new(
                case,
                network.as_ref().map(Network::places).unwrap_or_default(),
            )
        });
        if let Err(finding) = caught(|| scene::play(case, players, network.as_mut(), &mut outcome))
        {
            outcome.verdict = cast.take().unwrap().explain(Some(case), finding);
            network.iter_mut().for_each(Network::heal);
        }
        runner.send(outcome.to_string());
    }
    let mut outcome = Outcome::default();
    if let Some(mut cast) = cast
        && let Err(finding) = caught(|| cast.leave())
    {
        outcome.verdict = cast.explain(None, finding);
    }
    runner.send(outcome.to_string());
}

/// A signal or an order for a node that has just crashed panics.
fn caught(body: impl FnOnce() -> Result<(), Finding>) -> Result<(), Finding> {
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        Class::Crash.found(
            panic
                .downcast_ref::<String>()
                .map_or("the stage panicked", String::as_str),
        )
    })
}
