//! Tests of the `memory` crate through its public interface.

mod adopted;
mod allocations;
mod buffers;
mod common;
mod cuda;
mod envelopes;
mod in_place;
mod leases;
mod lifetime;
mod limits;
mod pieces;
mod reference;
mod selections;
mod waiting;
