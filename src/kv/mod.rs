//! An exchange of KV-cache blocks between the processes of an inference service.
//!
//! Each process makes one [`Exchange`] over its pool. A producer then [offers](Exchange::offer) a
//! request's blocks for consumers to [pull](Exchange::pull), or [pushes](Exchange::push) them, as they
//! are computed, into blocks that a consumer [reserved](Exchange::receive). Both sides name the request
//! by a key, and either may come first.
//!
//! ```
//! use xferguard::Pool;
//! use xferguard::kv::{Engine, Exchange, Shape};
//!
//! # #[tokio::main] async fn main() -> xferguard::Result<()> {
//! let shape = Shape::new().with_layers(2).with_heads(8).with_head_size(128).with_tokens(16);
//! let pool = || Pool::exposed(shape.layout(64));
//! let prefill = Exchange::builder("prefill", shape.clone()).listen(([127, 0, 0, 1], 0));
//! let prefill = prefill.build(Engine::ucx(), &pool()?).await?;
//! let decode = Exchange::builder("decode", shape.clone()).build(Engine::ucx(), &pool()?).await?;
//! let peer = decode.connect(prefill.local_addr().unwrap()).await?;
//!
//! let mut computed = prefill.pool().reserve(3).await?;
//! computed.fill(7);
//! tokio::spawn(prefill.offer("request-1", computed.into_shared()).into_future());
//!
//! let blocks = decode.pull([&peer], "request-1", decode.pool().reserve(3).await?).await?;
//! assert!(blocks.to_vec().iter().all(|&byte| byte == 7));
//! # Ok(()) }
//! ```
//!
//! Every operation is a builder that starts when it is awaited, owns all it needs, and is called
//! off by dropping it or with [`Operation::cancel`].

mod authentication;
mod blocking;
mod builder;
mod claims;
mod connection;
mod data_sockets;
mod descriptors;
mod element;
mod engine;
mod exchange;
mod extent;
mod fetch;
mod goodbye;
mod handshake;
mod heartbeat;
mod hold;
mod identity;
mod in_process;
mod inline;
mod leases;
mod limits;
mod link;
mod list;
mod listener;
mod message;
mod node;
mod notification_queue;
mod notify;
mod observe;
mod offer;
mod operation;
mod peer;
mod plan;
mod portion;
#[doc(hidden)]
pub mod probe;
mod progress;
mod pull;
mod push;
mod receive;
mod request;
mod sample;
mod serve;
mod shape;
mod snapshot;
mod stream;
mod timer;
mod token;
mod unsettled;
mod watch_map;

pub use builder::ExchangeBuilder;
pub use element::Element;
pub use engine::{Engine, Route, TestNetwork};
pub use exchange::Exchange;
pub use handshake::{inspect, inspect_with_token};
pub use hold::{HeldOffer, Hold};
pub use identity::{Applicant, EngineKind, Identity};
pub use leases::Leases;
pub use limits::*;
pub use notification_queue::Notification;
pub use notify::{Notifications, Signal};
pub use offer::Offer;
pub use operation::Operation;
pub use peer::Peer;
pub use pull::Pull;
pub use push::Push;
pub use receive::Receive;
pub use shape::{Order, Shape};
pub use snapshot::{OperationKind, OperationStatus, PeerStatus, PoolStatus, Snapshot};
pub use ucx::Path;

#[cfg(fuzzing)]
#[doc(hidden)]
pub use message::{fuzz, fuzz_seeds};
