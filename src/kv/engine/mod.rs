//! All that the exchange needs of `ucx` and `nixl`. Nothing above this knows which it runs on.

mod channel;
mod choice;
mod network;
mod plane;
mod planes;

pub use channel::Route;
pub(super) use channel::{Channel, Read};
pub use choice::Engine;
pub(super) use planes::Planes;
