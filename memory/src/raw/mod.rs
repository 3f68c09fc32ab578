//! Untyped pools, leases and buffers. `engine` exports what the drivers need of them.

pub(crate) mod budget;
pub(crate) mod cleanup;
pub(crate) mod codec;
pub mod config;
pub(crate) mod copy;
mod debug;
pub(crate) mod dependency;
pub(crate) mod disjoint;
pub(crate) mod exit;
pub(crate) mod geometry;
pub(crate) mod headroom;
pub(crate) mod listed;
pub(crate) mod mapping;
pub(crate) mod pinning;
pub(crate) mod quarantine;
pub(crate) mod raw_buffer;
pub(crate) mod raw_lease;
pub(crate) mod raw_pool;
pub(crate) mod runs;
pub(crate) mod segments;
pub(crate) mod selection;
pub(crate) mod serde;
pub(crate) mod settle;
pub(crate) mod shared;
pub(crate) mod sync;
pub(crate) mod table;
pub mod wire;
