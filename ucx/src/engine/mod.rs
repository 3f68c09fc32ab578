//! A worker's state, and everything that happens under its one lock.
//!
//! Calls run one way, down this list:
//!
//! 1. `driver`, `timers`, `stop`, `progress` and `dispatch` handle timers and UCX's events.
//! 2. `opening`, `pairing`, `closing` and `listeners` make and end connections.
//! 3. `paths`, `send`, the receives, `stream`, `imports` and `exports` do the work on them.
//! 4. `control`, `burst`, `flush`, `watch`, `post` and `ticket` are what those are built from.
//! 5. `operations` is the life of an operation. It reaches the parts above only through the
//!    `Operation` trait and a `Notice`.
//! 6. `table`, `connection`, `ordering`, `grants`, the queues and the other parts of `state` are
//!    data, and know nothing of each other's.
//! 7. `catalog` has the exports, which the `siblings` of one context share.

mod arrival;
mod burst;
mod catalog;
mod closing;
mod connection;
mod control;
mod device;
mod dispatch;
mod driver;
mod exports;
mod fast_receive;
mod flush;
mod grants;
mod imports;
mod key;

mod listeners;
mod lock;
mod message_queue;
mod opening;
mod operations;
mod ordering;
mod pairing;
mod paths;

mod pointers;
mod post;
mod progress;
mod receive;
mod registrations;
mod send;
mod settings;
mod siblings;
mod slab;
mod state;
mod stop;
mod stream;
mod table;
mod tag_queue;
mod tag_receive;
mod target;
mod ticket;
mod timers;
mod unnamed;
mod watch;

pub(crate) use catalog::Export;
pub(crate) use driver::start;
pub(crate) use fast_receive::ReceiveTicket;
pub use key::Path;
pub(crate) use message_queue::Received;
pub use pairing::Pairing;
pub(crate) use paths::Run;
pub(crate) use receive::Peeked;
pub(crate) use settings::Settings;
pub(crate) use siblings::Siblings;
pub(crate) use slab::Id;
pub(crate) use state::{Guard, Shared, State};
pub(crate) use stop::Handle;
pub(crate) use tag_queue::Filter;
pub(crate) use ticket::{Ticket, Tickets};
#[cfg(test)]
pub(crate) use {connection::Lanes, table::Claim};
