//! All that the exchange needs of `ucx` and `nixl`. Nothing above this knows which it runs on.

mod channel;
mod choice;
mod plane;

pub(super) use channel::Channel;
pub use channel::Route;
pub use choice::Engine;
pub(super) use plane::Plane;
