//! The consumer's side of a pull.

use std::fmt;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::fetch::{Coverage, Target, transfer_options};
use super::link::Link;
use super::message::{Message, Purpose};
use super::peer::Peer;
use super::shape::{Extent, agree};
use super::{Running, observe};
use crate::{Error, ErrorKind, Exposed, Failure, Lease, Place, Result};

/// A read of offered blocks. See [`Exchange::pull`](super::Exchange::pull).
#[must_use = "nothing is pulled until this is awaited"]
pub struct Pull<P: Place> {
    target: Target<P>,
    key: String,
    producers: Vec<Peer>,
    blocks: Option<Arc<[u32]>>,
    last: bool,
}

impl<P: Place> Pull<P> {
    pub(super) fn new(target: Target<P>, key: &str, producers: Vec<Peer>) -> Self {
        Self {
            target,
            key: key.into(),
            producers,
            blocks: None,
            last: true,
        }
    }

    /// Reads these of the producer's blocks, by their ids in its pool. The default is all that it
    /// offered, in its order. A block outside the offer is `Forbidden`.
    pub fn blocks(mut self, ids: &[u32]) -> Self {
        self.blocks = Some(ids.into());
        self
    }

    /// Says that this consumer will pull more of the request, so this pull does not count towards
    /// the offer's [consumers](super::Offer::consumers).
    pub fn partial(mut self) -> Self {
        self.last = false;
        self
    }

    transfer_options!(target);

    async fn run(&self) -> Result<usize> {
        let Self { target, key, .. } = self;
        target.check()?;
        if let Some(ids) = &self.blocks {
            agree(
                "the number of blocks",
                ids.len(),
                "the lease",
                target.blocks,
            )?;
        }
        let request = target.node.requests.enter(key)?;
        let work = request.unless_aborted(async {
            let reads = self
                .plan()
                .await?
                .into_iter()
                .map(|(link, extent)| self.read(link, extent));
            Ok(try_join_all(reads).await?.into_iter().sum())
        });
        let unfinished = || {
            let producers: Vec<_> = self.producers.iter().map(Peer::describe).collect();
            format!("request {key:?} did not come from {}", producers.join(", "))
        };
        target.node.within(target.timeout, unfinished, work).await
    }

    /// What each producer has of the wanted heads. Together they must have them all.
    async fn plan(&self) -> Result<Vec<(Arc<Link>, Extent)>> {
        let wanted = &self.target.extent;
        let (mut plan, mut coverage) = (Vec::new(), Coverage::new(wanted));
        for producer in &self.producers {
            let link = producer.link(&self.target.node).await?;
            // A producer with none of the heads is left alone, so every rank can name the same list.
            if let Ok(extent) = wanted.shared_with(link.peer.shape.shard()) {
                coverage.add(&extent);
                plan.push((link, extent));
            }
        }
        if !coverage.has(wanted) {
            return Err(Error::new(
                ErrorKind::Mismatch,
                format!(
                    "the producers do not have all of heads {:?}: name the other ranks too, or pull fewer heads",
                    wanted.heads
                ),
            ));
        }
        Ok(plan)
    }

    async fn read(&self, link: Arc<Link>, extent: Extent) -> Result<usize> {
        let mut call = link
            .open(
                &self.key,
                Purpose::Pull {
                    blocks: self.blocks.clone(),
                    last: self.last,
                },
            )
            .await?;
        let granted = call.expect(|message| match message {
            Message::Grant(blocks) => Some(blocks),
            _ => None,
        });
        let blocks = granted.await?;
        self.target.fetch(call, &blocks, &extent).await
    }
}

impl<P: Place> IntoFuture for Pull<P> {
    type Output = Result<Lease<Exposed, P>, Failure<Lease<Exposed, P>>>;
    type IntoFuture = Running<Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let outcome =
                observe::transfer("pull", &self.key, self.target.blocks, self.run()).await;
            self.target.finish(outcome).await
        })
    }
}

impl<P: Place> fmt::Debug for Pull<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pull")
            .field("key", &self.key)
            .field("producers", &self.producers)
            .finish_non_exhaustive()
    }
}
