//! Takes the place of `nixl_sys` in the simulator: NIXL's C API over a simulated network.
//!
//! Every simulated process has one agent, and both go by one number. They all share this address
//! space, so a transfer copies real bytes.

mod agent;
mod channel;
mod faults;
mod library;
mod lists;
mod metadata;
mod network;
mod request;
pub mod reserved;
pub mod system;

// For rustfmt, which does not follow the `include!` that brings it into the program.
#[cfg(false)]
#[path = "../scenario/mod.rs"]
mod scenario;

pub use faults::{delay, fail_endpoint, kill, partition};
pub use library::{Created, Endpoint, Library, SignalGuard, WorkerFlush, load};
pub use network::{Setup, has_unpaired_endpoints, next_event, run_cards, set_up, take_refusals};
pub use real::*;

use std::time::Duration;

/// A random time of at most `limit`.
pub fn up_to(limit: Duration) -> Duration {
    Duration::from_micros(fastrand::u64(..=limit.as_micros() as u64))
}
