//! What the workspace's tests share: peers in other processes, probes, waits and byte patterns.
//!
//! [`peer`] runs a function of the test binary in a fresh process. The child runs that function
//! alone, not the test around it, so the function captures nothing: pass what it needs through the
//! environment or the [`Channel`].
//!
//! ```
//! let mut echo = support::peer("echo", &[("GREETING", "hello")], |parent| {
//!     assert_eq!(std::env::var("GREETING").unwrap(), "hello");
//!     parent.send(parent.recv());
//! });
//! echo.send(b"ping");
//! assert_eq!(echo.recv(), b"ping");
//! echo.join();
//! ```
//!
//! Everything here panics on failure, and no wait is longer than [`PATIENCE`] unless it says so.

mod channel;
mod child;
mod hosts;
mod limits;
mod manual;
mod network;
pub mod pattern;
mod probe;
mod process;
mod store;
mod tools;
mod wait;

pub use channel::Channel;
pub use child::{Env, Peer, in_network_namespace, isolated, on_loopback, peer};
pub use hosts::{become_far_host, link_to_far_host, mount_own_sysfs, shell};
pub use limits::{leave_root, limit};
pub use manual::provokes_row;
pub use network::{any_port, devices, host, limit_locked_memory, needs_verbs, on_verbs, transport};
pub use probe::{Probe, is_mapped, is_resident};
pub use process::Process;
pub use store::{ObjectStore, StoreFault};
pub use tools::{TempDir, etcd, libfabric, native, old_nixl, python, skip};
pub use wait::{PATIENCE, eventually, eventually_async, is_pending, unblock};
