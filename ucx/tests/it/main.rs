//! The crate against the real UCX, with peers in other processes.

mod common;
mod connections;
mod exports;
mod host;
mod lifetime;
mod messages;
mod peers;
mod speed;
mod transfers;
