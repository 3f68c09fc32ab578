//! Runs seeds, each in a forked process, until enough faults have been injected or a seed fails.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, Read, Write};
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, panic};

use clap::Parser;

/// A seed that uses this many seconds of processor time is in a loop.
const PROCESSOR_SECONDS: u64 = 60;
const FAULT: &str = "fault: ";

static IS_TRACING: AtomicBool = AtomicBool::new(false);
static COUNTS: Mutex<BTreeMap<(&str, &str), u64>> = Mutex::new(BTreeMap::new());

#[derive(Parser)]
struct Arguments {
    /// Runs seeds until this many faults have been injected.
    #[arg(long, default_value_t = 10_000)]
    faults: u64,
    /// The first seed.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Runs this seed alone, and prints every step.
    #[arg(long, value_name = "SEED", conflicts_with_all = ["faults", "seed"])]
    replay: Option<u64>,
}

/// Counts a fault that has been injected.
pub fn fault(kind: &'static str) {
    crate::trace!("{FAULT}{kind}");
    *COUNTS.lock().unwrap().entry((FAULT, kind)).or_default() += 1;
}

/// Counts something that was checked or reached, for the summary.
pub fn count(what: &'static str) {
    *COUNTS.lock().unwrap().entry(("", what)).or_default() += 1;
}

/// Whether a seed is being replayed.
pub fn is_tracing() -> bool {
    IS_TRACING.load(Relaxed)
}

/// The `main` of a simulator. A seed fails if `scenario` panics or crashes.
pub fn main(scenario: fn()) -> ExitCode {
    let arguments = Arguments::parse();
    IS_TRACING.store(arguments.replay.is_some(), Relaxed);
    let first = arguments.replay.unwrap_or(arguments.seed);
    let (mut totals, mut faults) = (BTreeMap::<String, u64>::new(), 0);
    for seed in first.. {
        let Some(counts) = run(seed, scenario) else {
            let program = env::args().next().unwrap_or_default();
            eprintln!("seed {seed} has failed. To see its steps: {program} --replay {seed}");
            return ExitCode::FAILURE;
        };
        for (count, what) in counts.lines().filter_map(|line| line.split_once(' ')) {
            let count: u64 = count.parse().expect("the seed wrote a number");
            *totals.entry(what.to_owned()).or_default() += count;
            faults += if what.starts_with(FAULT) { count } else { 0 };
        }
        if faults >= arguments.faults || is_tracing() {
            for (what, count) in &totals {
                println!("{count:>10} {what}");
            }
            println!("{faults} faults in seeds {first} to {seed}, and no failure");
            break;
        }
    }
    ExitCode::SUCCESS
}

/// The seed's counts, one a line, unless it fails.
fn run(seed: u64, scenario: fn()) -> Option<String> {
    let (reader, mut writer) = io::pipe().expect("cannot make a pipe");
    // SAFETY: this process has one thread.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
    if child > 0 {
        drop(writer);
        return wait(child, reader);
    }
    let limit = libc::rlimit {
        rlim_cur: PROCESSOR_SECONDS,
        rlim_max: PROCESSOR_SECONDS,
    };
    // SAFETY: the limit is valid for the call.
    unsafe { libc::setrlimit(libc::RLIMIT_CPU, &limit) };
    // The engines catch panics, and would hide a failed check.
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        exit(1);
    }));
    fastrand::seed(seed);
    crate::clock::start();
    scenario();
    for ((prefix, what), count) in COUNTS.lock().unwrap().iter() {
        writeln!(writer, "{count} {prefix}{what}").expect("cannot write the counts");
    }
    exit(0)
}

fn wait(child: libc::pid_t, mut reader: PipeReader) -> Option<String> {
    let (mut counts, mut status) = (String::new(), 0);
    (reader.read_to_string(&mut counts)).expect("cannot read the counts");
    // SAFETY: the status is valid for the call.
    unsafe { libc::waitpid(child, &mut status, 0) };
    if libc::WIFSIGNALED(status) {
        eprintln!("the seed ended with signal {}", libc::WTERMSIG(status));
    }
    (status == 0).then_some(counts)
}

/// Skips the exit handlers, which wait for the engines on the simulated clock.
fn exit(status: i32) -> ! {
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(status) }
}
