//! Reading a peer's blocks, which is how both a pull and a push move data.
//!
//! The side that owns the destination always does the reading. A peer writes only what a read
//! of this side's asked for, so blocks are free again as soon as this side's engine has let go of them.
//! A producer may reuse its blocks at any time, so a read counts only once the producer has confirmed,
//! afterwards, that it still held them.

use futures_util::future::try_join_all;

use super::extent::KvExtent;
use super::limits::{MAX_TRANSFER_BLOCKS, at_most};
use super::link::Call;
use super::message::Message;
use super::node::own_ids;
use super::operation::Scope;
use super::shape::{Shape, agree};
use super::unsettled::Unsettled;
use crate::{Error, Exposed, Failure, Lease, Place, Pool, Result, Split};

pub(super) type Filled<P> = Result<Lease<Exposed, P>, Failure<Lease<Exposed, P>>>;

/// A lease that is being filled, and with what.
pub(super) struct Target<P: Place> {
    pub scope: Scope,
    pub extent: KvExtent,
    pub blocks: usize,
    split: Split<Exposed, P>,
    unsettled: Unsettled<P>,
    refusal: Option<Error>,
}

impl<P: Place> Target<P> {
    pub fn new(scope: Scope, pool: &Pool<Exposed, P>, lease: Lease<Exposed, P>) -> Self {
        let blocks = lease.ids().len();
        Self {
            extent: scope.node.identity.shape.extent(),
            scope,
            blocks,
            refusal: own_ids(pool, &lease).err(),
            split: lease.split(),
            unsettled: Unsettled::new(),
        }
    }

    pub fn shape(&self) -> &Shape {
        &self.scope.node.identity.shape
    }

    pub fn check(&self) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        at_most("the number of blocks", self.blocks, MAX_TRANSFER_BLOCKS)?;
        self.shape().extent().check_holds(&self.extent)
    }

    /// Reads `parts` of the `blocks` that the call's peer holds ready. Returns the bytes read.
    pub async fn fetch(&self, mut call: Call, blocks: &[u32], parts: &[KvExtent]) -> Result<usize> {
        let link = call.link().clone();
        let read = call.during(async {
            let what = "the number of blocks";
            agree(what, self.blocks, "the producer", blocks.len())?;
            let (channel, _moving) = (link.channel()?, link.silence.excuse());
            let reads = parts.iter().map(|part| async {
                let piece = self.split.piece(self.shape().window(part)?)?;
                let bytes = piece.len();
                let window = link.peer.shape.window(part)?;
                let read = channel.read(piece, blocks, window, self.scope.timeout)?;
                self.unsettled.run(read).await?;
                Ok::<_, Error>(bytes)
            });
            Ok(try_join_all(reads).await?.into_iter().sum())
        });
        match read.await {
            Ok(bytes) => {
                call.send(Message::Done);
                call.confirmed().await.map(|()| bytes)
            }
            Err(error) => Err(call.refuse(error)),
        }
    }

    /// Reports an error at once, and gives the lease back once every read has settled.
    pub async fn finish(self, outcome: Result<()>) -> Filled<P> {
        match outcome {
            Ok(()) => Ok(self.split.join().await),
            Err(error) => Err(Failure::settling_or_lost(error, async move {
                self.unsettled.settled().await?;
                Some(self.split.join().await)
            })),
        }
    }
}

/// The options that every transfer has. The argument names the field with its extent and scope.
macro_rules! transfer_options {
    ($($field:ident).*) => {
        /// Moves only these layers. The default is all of them.
        pub fn layers(mut self, layers: std::ops::Range<usize>) -> Self {
            self$(.$field)*.extent.layers = layers;
            self
        }

        /// Moves only these heads, numbered as in the whole model. The default is this side's shard.
        pub fn heads(mut self, heads: std::ops::Range<usize>) -> Self {
            self$(.$field)*.extent.heads = heads;
            self
        }

        /// Replaces the exchange's [timeout](super::ExchangeBuilder::timeout), which covers the wait for the
        /// other side as well as the transfer.
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self$(.$field)*.scope.timeout = timeout;
            self
        }
    };
}
pub(super) use transfer_options;
