//! The producer's side of a push.

use std::sync::Arc;

use super::extent::KvExtent;
use super::fetch::transfer_options;
use super::limits::{MAX_TRANSFER_BLOCKS, at_most};
use super::message::{Message, Purpose};
use super::node::own_ids;
use super::observe;
use super::operation::{Scope, operation};
use super::peer::Peer;
use crate::{Error, ErrorKind, Exposed, Failure, Leased, Place, Pool, Result};

/// Layers on their way into a consumer's blocks. See [`Exchange::push`](super::Exchange::push).
#[must_use = "nothing is pushed until this is awaited"]
pub struct Push<B> {
    plan: PushPlan,
    blocks: B,
}

struct PushPlan {
    scope: Scope,
    consumer: Peer,
    ids: Result<Arc<[u32]>>,
    /// What the lease's window has.
    held: Result<KvExtent>,
    extent: KvExtent,
}

impl<B: Leased> Push<B> {
    pub(super) fn new<P: Place>(
        scope: Scope,
        pool: &Pool<Exposed, P>,
        consumer: &Peer,
        blocks: B,
    ) -> Self {
        let plan = PushPlan {
            consumer: consumer.clone(),
            ids: own_ids(pool, &blocks),
            held: scope.node.identity.shape.extent_of(&blocks),
            extent: scope.node.identity.shape.extent(),
            scope,
        };
        Self { plan, blocks }
    }

    transfer_options!(plan);

    async fn run(self) -> Result<B, Failure<B>> {
        let Self { plan, blocks } = self;
        let (count, ready) = (blocks.ids().len(), blocks.ready());
        match observe::transfer("push", &plan.scope.key, count, plan.run(ready)).await {
            Ok(()) => Ok(blocks),
            Err(error) => Err(Failure::new(error, blocks)),
        }
    }
}

impl PushPlan {
    async fn run(&self, ready: impl Future<Output = Result<()>>) -> Result<usize> {
        let (Scope { node, key, .. }, consumer) = (&self.scope, &self.consumer);
        let (shape, blocks) = (&node.identity.shape, self.ids.clone()?);
        at_most("the number of blocks", blocks.len(), MAX_TRANSFER_BLOCKS)?;
        shape.extent().check_holds(&self.extent)?;
        let held = self.held.clone()?;
        held.check_holds(&self.extent).map_err(|error| {
            let text = format!(
                "cannot push beyond the lease's window: {error}; name those with `layers` and `heads`"
            );
            Error::new(ErrorKind::OutOfRange, text)
        })?;
        consumer.check_belongs_to(node)?;
        let work = async {
            ready.await?;
            let link = consumer.link().await;
            let extent = self.extent.shared_with(link.peer.shape.shard())?;
            let bytes = blocks.len() * shape.bytes(&extent);
            let purpose = Purpose::Push { blocks, extent };
            let _moving = link.silence.excuse();
            let (call, ()) = link.ask(key, purpose, Message::done).await?;
            call.confirm().await;
            Ok(bytes)
        };
        let unfinished = || format!("{} did not take request {key:?}", consumer.describe());
        self.scope.run(unfinished, work).await
    }
}

operation!(Push<B: Leased>, plan.scope => Result<B, Failure<B>>);
memory::impl_debug!(
    Push<B>,
    |it| key = it.plan.scope.key,
    consumer = it.plan.consumer
);
