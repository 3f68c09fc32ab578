//! Safe, async transfer of KV caches and weights between processes, over UCX or NIXL.
//!
//! [`kv`] is the exchange that an inference service uses as it is. [`ucx`] and [`nixl`] are the
//! safe crates below it, for programs that bring their own protocol.

#![deny(unsafe_code)]

pub mod kv;

pub use memory::user::*;
pub use {nixl, ucx};

/// The plain-C UCX program that this project's tests and benchmarks talk to.
#[cfg(feature = "c-peer")]
#[doc(hidden)]
pub const C_PEER: &str = env!("XFERGUARD_C_PEER");

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
