//! What the measured Rust programs share.
//!
//! A measurement is two processes of one program, `PROGRAM WORK role=owner|initiator NAME=VALUE...`,
//! joined by a socket on their standard input. The initiator prints one number for each sample. A
//! process that finds a wrong byte fails. The C programs in `tests/c-peer` do the same.

pub mod data;
pub mod gauge;
pub mod side;
pub mod tensors;

/// Any failure ends the program, so its type does not matter.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
