//! The steps of a connection one at a time, for `xferguard doctor`. Any release may change this.

use std::sync::Arc;

use super::engine::Route;
use super::exchange::Exchange;
use super::link::Link;
use super::message::{Message, Purpose};
use super::{connection, handshake};
use crate::{Error, Result};

pub use super::handshake::{Step, connect, inspect_over, resolve};
pub use super::sample::Sample;

/// A connection that lasts as long as its exchange, and is never dialled again.
pub struct Probe(Arc<Link>);

impl Probe {
    /// Connects as [`Exchange::connect`] does. An error comes with the step that it ended.
    pub async fn dial(exchange: &Exchange, addr: &str) -> Result<Self, (Step, Error)> {
        let node = exchange.node.0.clone();
        let task = handshake::dial(&node, addr).await;
        let task = task.map_err(|(step, error)| (step, error.with_peer(addr)))?;
        let link = task.link().clone();
        (exchange.node).spawn(async move { connection::run(&node, task).await });
        Ok(Self(link))
    }

    /// How the blocks of the peer's first group would come.
    pub fn route(&self) -> &Route {
        &self.0.route
    }

    /// Asks the peer for its sample. Cancel safe.
    pub async fn sample(&self) -> Result<Sample> {
        let (call, terms) = self.0.ask("", Purpose::Sample, Message::terms).await?;
        Sample::borrow(call, terms).await
    }
}

memory::impl_debug!(Probe);
