//! The producer's side of a push.

use std::sync::Arc;
use std::time::Duration;

use super::extent::Extent;
use super::fetch::transfer_options;
use super::limits::{MAX_TRANSFER_BLOCKS, at_most};
use super::message::{Message, Purpose};
use super::node::{Owner, own_ids};
use super::peer::Peer;
use super::{Running, observe};
use crate::{Error, ErrorKind, Exposed, Failure, Leased, Place, Pool, Result};

/// Layers on their way into a consumer's blocks. See [`Exchange::push`](super::Exchange::push).
#[must_use = "nothing is pushed until this is awaited"]
pub struct Push<B> {
    plan: Plan,
    blocks: B,
}

struct Plan {
    node: Arc<Owner>,
    consumer: Peer,
    key: String,
    ids: Result<Arc<[u32]>>,
    /// What the lease's window has.
    held: Result<Extent>,
    extent: Extent,
    timeout: Duration,
}

impl<B: Leased> Push<B> {
    pub(super) fn new<P: Place>(
        node: &Arc<Owner>,
        pool: &Pool<Exposed, P>,
        consumer: &Peer,
        key: &str,
        blocks: B,
    ) -> Self {
        let plan = Plan {
            node: node.clone(),
            consumer: consumer.clone(),
            key: key.into(),
            ids: own_ids(pool, &blocks),
            held: node.identity.shape.extent_of(&blocks),
            extent: node.identity.shape.extent(),
            timeout: node.settings.timeout,
        };
        Self { plan, blocks }
    }

    transfer_options!(plan);
}

impl Plan {
    async fn run(&self, ready: impl Future<Output = Result<()>>) -> Result<usize> {
        let Self {
            node,
            consumer,
            key,
            ..
        } = self;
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
        let request = node.requests.enter(key)?;
        let work = request.unless_aborted(async {
            ready.await?;
            let link = consumer.link().await;
            let extent = self.extent.shared_with(link.peer.shape.shard())?;
            let bytes = blocks.len() * shape.bytes(&extent);
            let purpose = Purpose::Push { blocks, extent };
            let _moving = link.silence.excuse();
            let (call, ()) = link.ask(key, purpose, Message::done).await?;
            call.confirm().await;
            Ok(bytes)
        });
        node.within(
            self.timeout,
            || format!("{} did not take request {key:?}", consumer.describe()),
            work,
        )
        .await
    }
}

impl<B: Leased> IntoFuture for Push<B> {
    type Output = Result<B, Failure<B>>;
    type IntoFuture = Running<Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { plan, blocks } = self;
        Box::pin(async move {
            let (count, ready) = (blocks.ids().len(), blocks.ready());
            match observe::transfer("push", &plan.key, count, plan.run(ready)).await {
                Ok(()) => Ok(blocks),
                Err(error) => Err(Failure::new(error, blocks)),
            }
        })
    }
}

memory::impl_debug!(Push<B>, |it| key = it.plan.key, consumer = it.plan.consumer);
