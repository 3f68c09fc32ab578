//! The safety rules that the engines share, each as a state machine that takes events and the time.
//!
//! Nothing here reads a clock, does I/O or calls C. An engine says what has happened and what it
//! has proved, and acts on the answer. `E` is its error type. This crate changes with any release.

#![forbid(unsafe_code)]

mod connection;
mod export;
mod key;
mod liveness;
mod operation;

pub use connection::{Connection, Phase};
pub use export::Export;
pub use key::Key;
pub use liveness::{Health, Heartbeat, Liveness};
pub use operation::{Expiry, Operation};
