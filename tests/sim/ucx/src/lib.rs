//! Takes the place of `ucx_sys` in the simulator.

pub use real::*;
