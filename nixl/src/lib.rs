//! Safe, async [NIXL](https://github.com/ai-dynamo/nixl).
//!
//! An [`Agent`] registers [`Pool`]s, exports them, and connects to [`Peer`]s. A transfer takes its
//! buffer by value and gives it back when NIXL has let go of it, so no drop, timeout or failure of
//! a peer can leave NIXL using freed memory. The futures run on any executor, or block with
//! [`Wait::wait`].
//!
//! ```
//! use nixl::{Access, Agent, Layout, Pool, Wait};
//!
//! // The two sides are normally two processes, which exchange `to_bytes()` of the metadata and
//! // of the descriptor.
//! let owner = Agent::builder("owner").set("NET_DEVICES", "lo").build()?;
//! let source = owner.register(&Pool::exposed(Layout::paged(16, 4096))?)?;
//! source.lease(&[3])?.fill(42);
//! let export = source.export(Access::Read)?;
//!
//! let reader = Agent::builder("reader").set("NET_DEVICES", "lo").build()?;
//! let local = reader.register(&Pool::exposed(Layout::paged(16, 4096))?)?;
//! let peer = reader.connect(&owner.metadata()?).wait()?;
//! let remote = peer.import(export.descriptor()).wait()?;
//! let lease = peer.pull(local.lease(&[7])?, remote.blocks(&[3])?).wait()?;
//! assert_eq!(lease.to_vec(), [42; 4096]);
//! # Ok::<(), nixl::Error>(())
//! ```
#![cfg_attr(sim, allow(dead_code, unused_imports))]

mod adoption;
mod agent;
#[cfg_attr(sim, path = "../../tests/sim/nixl/scenario/system/beacon.rs")]
mod beacon;
mod caller;
mod completions;
mod connection_info;
mod driver;
mod engine;
mod exit;
mod format;
#[cfg_attr(sim, path = "../../tests/sim/nixl/scenario/system/host.rs")]
mod host;
mod inbox;
mod info;
mod metadata;
mod native;
mod notifications;
mod operation;
mod peer;
#[cfg_attr(sim, path = "../../tests/sim/nixl/scenario/system/peer_memory.rs")]
mod peer_memory;
mod prepared;
mod queues;
mod ranges;
mod registration;
mod remote;
mod settings;
mod storage;
mod ucx_options;
mod view;
#[cfg_attr(sim, path = "../../tests/sim/nixl/scenario/system/wakeup.rs")]
mod wakeup;

pub use agent::{Agent, AgentBuilder};
pub use format::envelope::{Descriptor, Metadata};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use format::fuzz::{fuzz, fuzz_seeds};
pub use info::{Backend, Cost, Library, MemoryKind, Telemetry, Transport, Version};
pub use memory::user::*;
pub use metadata::{Announcement, Directory, DirectoryRequest, MetadataListener};
/// The raw bindings, for the pointers that `as_raw` methods give.
pub use nixl_sys as sys;
pub use notifications::{Notification, Notifications};
pub use operation::{Completion, Lost, Transfer};
pub use peer::Peer;
pub use prepared::{Posted, PostedRanges, Prepared, PreparedRanges};
pub use ranges::RangeTransfer;
pub use registration::{Export, Registration};
pub use remote::{RemoteBlocks, RemoteKey};
pub use storage::{Storage, StorageSource};
pub use view::MemoryView;

/// Loads NIXL if that has not been done, and says which it is. A `LibraryMissing` error lists the
/// places tried.
pub fn library() -> Result<Library> {
    native::load().map(Library)
}

#[cfg(sim)]
include!("../../tests/sim/nixl/scenario/root.rs");
