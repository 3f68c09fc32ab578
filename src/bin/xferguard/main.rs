//! The `xferguard` command: checks an installation, and serves and pulls blocks.

mod args;
mod catalog;
mod diagnosis;
mod doctor;
mod output;
mod place;
mod pull;
mod serve;
mod signals;
mod waiting;

use std::io::stderr;
use std::process::exit;

use clap::Parser;
use tokio::runtime::Builder;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use xferguard::Error;

use args::Command;

fn main() {
    // NIXL logs by itself, and its UCX to standard output, where the JSON goes.
    for (name, value) in [("NIXL_LOG_LEVEL", "FATAL"), ("UCX_LOG_FILE", "stderr")] {
        if std::env::var_os(name).is_none() {
            // SAFETY: the process has no other thread yet.
            unsafe { std::env::set_var(name, value) };
        }
    }
    let command = Command::parse();
    // An exchange on loopback would leave out the RDMA devices, which the settings may rest on.
    if matches!(&command, Command::Doctor(args) if args.peer.is_none())
        && std::env::var_os("UCX_NET_DEVICES").is_none()
        && std::fs::read_dir("/sys/class/infiniband").is_ok_and(|devices| devices.count() > 0)
    {
        // SAFETY: as above.
        unsafe { std::env::set_var("UCX_NET_DEVICES", "all") };
    }
    match Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime.block_on(run(command)),
        Err(error) => fail(Error::io("cannot start", error)),
    }
}

async fn run(command: Command) {
    // A failure of `pull` or `doctor` is one line, so only a server logs unasked.
    log(match command {
        Command::Serve(_) => LevelFilter::WARN,
        _ => LevelFilter::OFF,
    });
    let result = match command {
        Command::Doctor(args) => doctor::run(&args).await,
        Command::Serve(args) => serve::run(&args).await,
        Command::Pull(args) => pull::run(&args).await,
    };
    if let Err(error) = result {
        fail(error);
    }
}

fn fail(error: Error) -> ! {
    eprintln!("xferguard: {error}");
    // Returning would wait for the runtime, and so for whatever timed out.
    exit(1);
}

fn log(default: LevelFilter) {
    let filter = match &*std::env::var("RUST_LOG").unwrap_or_default() {
        "" => Targets::new().with_default(default),
        filter => filter.parse().unwrap_or_else(|error| {
            eprintln!("xferguard: ignoring RUST_LOG: {error}");
            Targets::new().with_default(default)
        }),
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr);
    tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .init();
}
