//! What the simulators of both engines share.
//!
//! A seed runs on one thread of a process of its own. The clock and the system's random numbers are
//! replaced for the whole process, so `fastrand`'s global generator decides everything.

pub mod clock;
pub mod ledger;
mod runner;
mod task;

pub use runner::{count, fault, is_tracing, main};
pub use task::{Flag, Task};

/// Prints a line with the simulated time, when a seed is replayed.
#[macro_export]
macro_rules! trace {
    ($($argument:tt)*) => {
        if $crate::is_tracing() {
            eprintln!("{:>14.6?} {}", $crate::clock::now(), format_args!($($argument)*));
        }
    };
}

/// True once in `times`, on average.
pub fn one_in(times: u32) -> bool {
    fastrand::u32(..times) == 0
}
