//! The only layer that calls C. Nothing here knows about futures, locks or wire formats.
//!
//! A [`Worker`] and everything made from it must be used by one thread at a time, and endpoints,
//! listeners and keys must go before their worker. The engine's lock and tables see to both.

mod allocation;
mod atomic;
mod context;
mod endpoint;
mod events;
pub(crate) mod exit;
mod inbox;
mod listener;
pub(crate) mod log;
mod memory;
mod query;
mod request;
mod sgl;
mod socket;
mod status;
mod stream;
mod tag;
mod unpinned;
mod worker;

pub(crate) use ::memory::engine::{check_descriptors, check_threads};
pub(crate) use allocation::Allocation;
pub(crate) use atomic::Operands;
pub(crate) use context::{CANNOT_START, Context, library, variables};
pub(crate) use endpoint::{Endpoint, Target, is_verbs};
pub(crate) use events::Pause;
pub(crate) use inbox::{Arrival, Body, Rendezvous};
pub(crate) use listener::{ConnectionRequest, Listener};
pub(crate) use memory::{Handle, Mapped, Rkey};
pub(crate) use request::{Direction, Iov, Local, Posted};
pub(crate) use sgl::{List, mlx5_takes_lists};
pub(crate) use status::Status;
pub(crate) use tag::{TagInfo, TagMessage};
pub(crate) use worker::{Completion, Event, RawRequest, Worker};
