//! The bindings against the real headers, and the loader against the real library.

mod abi;
mod common;
mod copies;
mod functions;
mod handover;
mod loader;
mod sockets;
