//! The fault suite: a peer dies, freezes, is cut off or lets go of its handles in the middle of
//! transfers, and nobody else may crash, hang, leak or see a wrong byte.
//!
//! `cargo test` runs one round, and `scripts/chaos` many, or one case again. A `plan` lists `case`s.
//! Those of one setting go to a `stage`, a process that injects faults into `node`s.

mod board;
mod case;
mod exchange;
mod finding;
mod limits;
mod network;
mod node;
mod order;
mod plan;
mod stage;
mod store;
mod tally;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use case::Case;
use finding::{is_wanted, number};
use tally::{Outcome, Tally, Verdict};

/// The most cases that one survivor lives through, so that stages end at about the same time.
const STAGE_CASES: usize = 100;

#[test]
fn no_fault_crashes_hangs_or_corrupts_a_survivor() {
    let (seed, rounds) = (
        number("CHAOS_SEED").unwrap_or(1),
        number("CHAOS_ROUNDS").unwrap_or(1) as usize,
    );
    let mut cases = match env::var("CHAOS_CASE") {
        Ok(name) => vec![Case::parse(&name).expect("CHAOS_CASE names no case"); rounds],
        Err(_) => plan::rounds(seed, rounds),
    };
    for wanted in env::var("CHAOS_ONLY")
        .unwrap_or_default()
        .split_whitespace()
    {
        cases.retain(|case| {
            let moment = if case.details().early {
                "connecting"
            } else {
                "transferring"
            };
            let name = format!("{case}/{moment}");
            let mut words = wanted.trim_start_matches('!').split(',');
            let has = |word| name.split('/').any(|each| each == word);
            words.any(has) != wanted.starts_with('!')
        });
    }
    if cases.is_empty() && (is_wanted("store") || is_wanted("exchange")) {
        return support::skip("only the faults of storage or the exchange were asked for");
    }
    assert!(!cases.is_empty(), "no case has the words of CHAOS_ONLY");

    let start = Instant::now();
    let tally = run(&cases);
    println!(
        "\n{tally}\nseed {seed}, {} cases, {:.0?}",
        cases.len(),
        start.elapsed()
    );
    let skipped = tally
        .cases
        .iter()
        .find_map(|(_, outcome)| match &outcome.verdict {
            Verdict::Skipped(why) => Some(format!("partitions need a link to cut: {why}")),
            _ => None,
        });
    if let Some(reason) = skipped {
        assert!(env::var_os("CI").is_none(), "{reason}");
        support::skip(&reason);
    }
    assert_eq!(
        tally.findings().count(),
        0,
        "the cases that failed are above"
    );
}

/// Cases mostly wait, so several stages run for each core.
fn run(cases: &[Case]) -> Tally {
    let mut groups: BTreeMap<_, Vec<Case>> = BTreeMap::new();
    for case in cases {
        groups
            .entry((case.fault.needs_link(), case.setting))
            .or_default()
            .push(*case);
    }
    let mut stages: Vec<&[Case]> = groups
        .values()
        .flat_map(|group| group.chunks(STAGE_CASES))
        .collect();
    stages.sort_by_key(|cases| cases.len() * if cases[0].fault.needs_link() { 4 } else { 1 });
    let (stages, tally) = (Mutex::new(stages), Mutex::default());
    let cores = thread::available_parallelism().map_or(1, usize::from) as u64;
    thread::scope(|scope| {
        for _ in 0..number("CHAOS_STAGES").unwrap_or((3 * cores).min(24)) {
            scope.spawn(|| {
                while let Some(cases) = { stages.lock().unwrap().pop() } {
                    run_stage(cases, &tally);
                }
            });
        }
    });
    tally.into_inner().unwrap()
}

fn run_stage(cases: &[Case], tally: &Mutex<Tally>) {
    let mut stage = support::peer("stage", &[], stage::main);
    stage.send(
        cases
            .iter()
            .map(|case| format!("{case}\n"))
            .collect::<String>(),
    );
    let next = |case: &Case, when: &str| {
        let answer = stage
            .recv_timeout(Duration::from_secs(3600))
            .expect("a stage has ended early");
        let outcome = Outcome::parse(order::text(&answer));
        if let Verdict::Failed(class, text) = &outcome.verdict {
            println!(
                "FAILED ({}) {when} {case}: {text}\nreplay: scripts/chaos --replay {case}\n",
                class.word()
            );
        }
        (*case, outcome)
    };
    for case in cases {
        let played = next(case, "in");
        let mut tally = tally.lock().unwrap();
        tally.cases.push(played);
        if tally.cases.len().is_multiple_of(500) {
            println!("{} cases done", tally.cases.len());
        }
    }
    let ending = next(cases.last().unwrap(), "in the shutdown after");
    tally.lock().unwrap().endings.push(ending);
    stage.join();
}
