//! The crate against the real UCX, with peers in other processes.

mod atomics;
mod cancelled_receives;
mod common;
mod connections;
mod exports;
mod host;
mod lifetime;
mod messages;
mod ordering;
mod partner;
mod peers;
mod porting;
mod process;
mod queries;
mod reconnects;
mod settings;
mod shortages;
mod silence;
mod slow_links;
mod speed;
mod stalls;
mod streams;
mod subscribers;
mod tags;
mod transfers;
mod unawaited_sends;
