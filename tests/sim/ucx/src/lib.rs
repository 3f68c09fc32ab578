//! A simulated UCX, which takes the place of `ucx_sys` in the simulator.
//!
//! It has the real crate's types and constants, and its own function table. The real library is
//! never loaded. A call that would crash the real one panics, which fails the seed.

mod api;
mod connections;
pub mod control;
mod delivery;
mod network;
mod requests;
mod system;

pub use real::*;
pub use system::{Library, LocalPorts, SignalGuard, load, report_unmapped, screened};
