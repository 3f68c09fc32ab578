//! Safe, async UCX.
//!
//! A program in safe Rust cannot crash, hang or touch freed memory through this crate, whatever it
//! drops and whenever its peer dies, freezes or restarts. Peers are trusted not to be malicious, and
//! a forged address or a peer that is written in C can still crash it: `docs/safety.md` has the limits.
//!
//! ```
//! use ucx::{Access, Context, Layout, Pool, Wait};
//!
//! let context = Context::builder().set("NET_DEVICES", "lo").build()?;
//!
//! // The owner exports a pool. Its address and descriptor can travel as bytes.
//! let owner = context.worker().build()?;
//! let pool = owner.register(&Pool::exposed(Layout::paged(16, 4096))?)?;
//! pool.lease(&[3])?.fill(7);
//! let export = pool.export(Access::Read)?;
//!
//! // The reader pulls scattered blocks. In async code, `.await` takes the place of `.wait()`.
//! let reader = context.worker().build()?;
//! let endpoint = reader.connect_to(&owner.address()?).wait()?;
//! let remote = endpoint.import(export.descriptor()).wait()?;
//! let local = reader.register(&Pool::new(Layout::paged(16, 4096))?)?;
//! let blocks = endpoint.get(local.lease(&[9, 2])?, remote.blocks(&[3, 11])?).wait()?;
//! assert_eq!(blocks.block(0)?, [7; 4096]);
//! # Ok::<(), ucx::Error>(())
//! ```
//!
//! Every operation starts when it is called and returns a `Send + 'static` future with a `timeout`
//! method. It takes its buffer by value and gives it back, so dropping or forgetting the future is
//! harmless. Dropping a handle never blocks: the worker drains in the background.
#![cfg_attr(sim, allow(dead_code, unreachable_code, unused_imports))]

mod atomic;
mod context;
mod direct;
mod endpoint;
mod engine;
mod export;
mod future;
mod listener;
mod mapping;
mod message;
mod native;
mod order;
mod query;
mod ranges;
mod raw;
mod registration;
mod remote;
mod settings;
mod stream;
mod tag;
#[cfg(test)]
mod tests;
mod update;
mod wire;
mod worker;

pub use atomic::{Atomic, Fetch, Word};
pub use context::{Context, ContextBuilder, Library, Transport, library};
pub use endpoint::{Connect, Endpoint, Lost};
#[doc(hidden)]
pub use engine::Pairing;
pub use engine::Path;
pub use export::{Export, RawRegion};
pub use future::{Completion, Transfer};
pub use listener::{Accept, Incoming, Listener};
pub use mapping::RemoteMapping;
pub use memory::user::*;
pub use message::{Message, Peek, Queued, Receive, ReceiveInto};
pub use order::FlushAll;
pub use ranges::RangeTransfer;
pub use raw::RawLock;
pub use registration::Registration;
pub use remote::{Import, RemoteBlocks, RemoteKey};
pub use stream::Stream;
pub use tag::{TagProbe, TagReceive, Tagged, Tags};
pub use ucx_sys::Version;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use wire::fuzz::{fuzz, fuzz_seeds};
pub use wire::{Address, Descriptor};
pub use worker::{Worker, WorkerBuilder};

/// The C declarations, for use with each handle's `as_raw`.
pub use ucx_sys as sys;

#[cfg(sim)]
include!("../../tests/sim/ucx/scenario/root.rs");
