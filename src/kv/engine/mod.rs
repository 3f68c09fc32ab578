//! All that the exchange needs of `ucx` and `nixl`. Nothing above this knows which it runs on.

mod channel;
mod choice;
mod data_plane;
mod data_planes;
mod extra_pool;
mod handover;
mod network;
mod pool;
mod test_network;
mod test_wire;
mod way;

pub use channel::Route;
pub(super) use channel::{Channel, Read};
pub use choice::Engine;
pub(super) use data_plane::{DataPlane, Meeting};
pub(super) use data_planes::DataPlanes;
pub(super) use extra_pool::Exported;
pub(super) use handover::Handover;
pub(super) use pool::AnyPool;
pub(super) use test_network::TestConnection;
pub use test_network::TestNetwork;
pub(super) use way::{Medium, Way};
