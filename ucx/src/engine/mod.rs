//! A worker's state, and everything that happens under its one lock.
//!
//! `state` defines the lock and the [`Operation`] trait, `operations` the life of an operation, and
//! `progress` and `driver` what keeps them moving. Each other file adds one subject to `State`. A
//! new kind of request is a new file with an `Operation` in it.

mod arrival;
mod closing;
mod connections;
mod control;
mod device;
mod driver;
mod exports;
mod fast_receive;
mod fence;
mod flush;
mod keys;
mod listeners;
mod message_queue;
mod operations;
mod pairing;
mod paths;
mod pointers;
mod post;
mod progress;
mod queues;
mod receive;
mod records;
mod send;
mod slab;
mod state;
mod stop;
mod stream;
mod tag_queue;
mod tag_receive;
mod target;
mod ticket;
mod timers;
mod watch;

pub(crate) use driver::start;
pub(crate) use fast_receive::ReceiveTicket;
pub(crate) use message_queue::Received;
pub(crate) use records::{Route, Settings};
pub(crate) use slab::Id;
pub(crate) use state::{Guard, Shared, State};
pub(crate) use stop::Handle;
pub(crate) use tag_queue::Filter;
pub(crate) use ticket::Ticket;
