//! Counts the instructions of one operation on each fast path with callgrind, and fails if a count
//! has grown by a tenth.
//!
//! Both sides are in one process, and only the initiator's thread is counted. A count is the lower
//! quartile of many operations, since a driver's thread gets in the way of some.

mod nixl_paths;
mod ucx_paths;

use std::error::Error;
use std::pin::Pin;
use std::process::{Command, ExitCode};
use std::task::{Context, Poll, Waker};
use std::{env, fs, thread};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const REPEATS: usize = 101;

/// The paths in the order in which they run, and the count last recorded for each. Those that have
/// a twin in plain C are counted beyond it.
const RECORDED: [(&str, Twin, u64); 9] = [
    ("ucx put, pending", Twin::C, 482),
    ("ucx get, pending", Twin::C, 471),
    ("ucx send, inline", Twin::C, 225),
    ("ucx put, inline", Twin::C, 253),
    ("ucx get, direct", Twin::None, 920),
    ("ucx receive, queued", Twin::None, 385),
    ("nixl read", Twin::None, 11_193),
    ("nixl read, direct", Twin::None, 2_380),
    ("nixl read, prepared", Twin::None, 5_074),
];

#[derive(PartialEq)]
enum Twin {
    /// It runs just after ours.
    C,
    None,
}

fn main() -> Result<ExitCode> {
    if env::args().any(|argument| argument == "run") {
        ucx_paths::run()?;
        nixl_paths::run()?;
        return Ok(ExitCode::SUCCESS);
    }
    let program = env::current_exe()?;
    let output = program.with_extension("callgrind");
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--combine-dumps=yes"])
        .args(["--fair-sched=yes", "--collect-atstart=no"])
        .args(["--toggle-collect=counted", "--dump-after=dump"])
        .arg(format!("--callgrind-out-file={}", output.display()))
        .arg(&program)
        .arg("run")
        .env("UCX_NET_DEVICES", "lo")
        .status()
        .map_err(|error| format!("cannot run valgrind: {error}"))?;
    if !status.success() {
        return Err(format!("the paths ended with {status}").into());
    }
    let dumps = fs::read_to_string(&output)?;
    let totals = dumps.lines().filter_map(|row| row.strip_prefix("totals: "));
    let mut totals: Vec<u64> = totals
        .map(str::parse)
        .collect::<std::result::Result<_, _>>()?;
    let mut quartiles = totals.chunks_exact_mut(REPEATS).map(|counts| {
        counts.sort_unstable();
        counts[REPEATS / 4]
    });
    let mut code = ExitCode::SUCCESS;
    for (path, twin, recorded) in RECORDED {
        let mut next = || quartiles.next().ok_or("callgrind wrote too few counts");
        let (ours, c) = (next()?, if twin == Twin::C { next()? } else { 0 });
        let count = ours.saturating_sub(c);
        let basis = match twin {
            Twin::C => format!("beyond C's {c}"),
            Twin::None => "in all".to_owned(),
        };
        println!("{path:<20} {count:>5} {basis}; {recorded} is recorded");
        if count * 10 >= recorded * 11 {
            eprintln!("{path} has grown by a tenth or more");
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}

/// Callgrind counts what runs inside this, by its name.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted(body: &mut dyn FnMut()) {
    body();
    std::hint::black_box("counted");
}

/// Callgrind writes the count so far after this, by its name.
#[unsafe(no_mangle)]
#[inline(never)]
fn dump() {
    std::hint::black_box("dump");
}

fn count<T>(body: impl FnOnce() -> T) -> T {
    let (mut body, mut output) = (Some(body), None);
    counted(&mut || output = body.take().map(|body| body()));
    output.expect("it has run")
}

/// Passes `state` through `operation` again and again, with a count for each time.
fn repeat<S>(mut state: S, mut operation: impl FnMut(S) -> Result<S>) -> Result<S> {
    for _ in 0..REPEATS {
        state = operation(state)?;
        dump();
        // Or a driver that wants the lock would be starved, and then be woken at every unlock.
        thread::yield_now();
    }
    Ok(state)
}

/// The operation's own timeout or the heartbeat bounds this.
fn spin<F: Future + Unpin>(mut future: F) -> F::Output {
    loop {
        let context = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(output) = Pin::new(&mut future).poll(context) {
            return output;
        }
        thread::yield_now();
    }
}
