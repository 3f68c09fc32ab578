//! The consumer's side of a pull.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, select_all, try_join_all};
use tokio::sync::oneshot;

use super::fetch::{Coverage, Target, transfer_options};
use super::link::Link;
use super::message::{Message, Purpose};
use super::peer::{Peer, newest};
use super::shape::{Extent, agree};
use super::{Running, observe};
use crate::{Error, ErrorKind, Exposed, Failure, Lease, Place, Result};

/// How long a finished pull waits to be counted by a producer that it did not read from.
const SPARE_GRACE: Duration = Duration::from_millis(100);

/// A read of offered blocks. See [`Exchange::pull`](super::Exchange::pull).
#[must_use = "nothing is pulled until this is awaited"]
pub struct Pull<P: Place> {
    target: Target<P>,
    key: String,
    producers: Vec<Peer>,
    blocks: Option<Arc<[u32]>>,
    last: bool,
}

/// The producers that have some of the wanted heads, each named once.
struct Plan {
    /// What to read from whom. Heads that several hold are read from the first.
    reads: Vec<(Arc<Link>, Extent)>,
    /// All whose offers count this pull.
    producers: Vec<Arc<Link>>,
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
        for producer in &self.producers {
            producer.check_belongs_to(&target.node)?;
        }
        let (request, started) = (target.node.requests.enter(key)?, Instant::now());
        let work = request.unless_aborted(async {
            let plan = self.plan().await?;
            let counts = self.last && plan.producers.len() == 1;
            let reads = (plan.reads.iter()).map(|(link, extent)| self.read(link, extent, counts));
            let bytes = try_join_all(reads).await?.into_iter().sum();
            Ok((bytes, plan))
        });
        let unfinished = || {
            let producers: Vec<_> = self.producers.iter().map(Peer::describe).collect();
            format!("request {key:?} did not come from {}", producers.join(", "))
        };
        let (bytes, plan) = target.node.within(target.timeout, unfinished, work).await?;
        // Of several producers, none may count a pull that can still fail at another.
        if self.last && plan.producers.len() > 1 {
            let left = target.timeout.saturating_sub(started.elapsed());
            let counted = plan.producers.iter().map(|link| {
                let was_read = plan.reads.iter().any(|(read, _)| Arc::ptr_eq(read, link));
                let patience = if was_read {
                    left
                } else {
                    left.min(SPARE_GRACE)
                };
                let counted = request.unless_aborted(self.count(link));
                target.node.within(patience, String::new, counted)
            });
            // The blocks are in hand. A producer that never hears lets its lease expire.
            join_all(counted).await;
        }
        Ok(bytes)
    }

    /// Waits until the producers that are connected have all the wanted heads between them.
    async fn plan(&self) -> Result<Plan> {
        let wanted = &self.target.extent;
        loop {
            let (mut reads, mut producers) = (Vec::new(), Vec::<Arc<Link>>::new());
            let (mut coverage, mut away) = (Coverage::new(wanted), Vec::new());
            for producer in &self.producers {
                let Some(link) = producer.links.read(newest) else {
                    away.push(Box::pin(producer.link()));
                    continue;
                };
                // A producer with none of the heads is left alone, so every rank can name the same list.
                let Ok(extent) = wanted.shared_with(link.peer.shape.shard()) else {
                    continue;
                };
                if !coverage.has(&extent) {
                    coverage.add(&extent);
                    reads.push((link.clone(), extent));
                }
                if producers
                    .iter()
                    .all(|known| known.incarnation != link.incarnation)
                {
                    producers.push(link);
                }
            }
            if coverage.has(wanted) {
                return Ok(Plan { reads, producers });
            }
            if away.is_empty() {
                return Err(Error::new(
                    ErrorKind::Mismatch,
                    format!(
                        "the producers do not have all of heads {:?}: name the other ranks too, or pull fewer heads",
                        wanted.heads
                    ),
                ));
            }
            select_all(away).await;
        }
    }

    async fn read(&self, link: &Arc<Link>, extent: &Extent, last: bool) -> Result<usize> {
        let purpose = Purpose::Pull {
            blocks: self.blocks.clone(),
            last,
        };
        let (call, blocks) = link.ask(&self.key, purpose, Message::grant).await?;
        self.target.fetch(call, &blocks, extent).await
    }

    /// Counts as one of the offer's consumers, by a last pull of no blocks. That goes on, for up to
    /// the pull's timeout, if the future is dropped.
    fn count(&self, link: &Arc<Link>) -> impl Future<Output = Result<()>> + use<P> {
        let (link, key, timeout) = (link.clone(), self.key.clone(), self.target.timeout);
        let count = async move {
            let purpose = Purpose::Pull {
                blocks: Some([].into()),
                last: true,
            };
            let (mut call, _) = link.ask(&key, purpose, Message::grant).await?;
            call.send(Message::Done);
            call.confirmed().await
        };
        let (running, ended) = oneshot::channel::<()>();
        self.target.node.spawn(async move {
            let _running = running;
            _ = tokio::time::timeout(timeout, count).await;
        });
        async {
            _ = ended.await;
            Ok(())
        }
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
