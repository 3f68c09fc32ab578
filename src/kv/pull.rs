//! The consumer's side of a pull.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::oneshot;

use super::fetch::{Filled, Target, transfer_options};
use super::link::Link;
use super::message::{Message, Purpose};
use super::observe;
use super::operation::operation;
use super::peer::Peer;
use super::plan::{PullPlan, Role};
use super::shape::agree;
use crate::{Error, Place, Result};

/// How long a finished pull waits to be counted by a producer that it did not read from.
const SPARE_GRACE: Duration = Duration::from_millis(100);

/// A read of offered blocks. See [`Exchange::pull`](super::Exchange::pull).
#[must_use = "nothing is pulled until this is awaited"]
pub struct Pull<P: Place> {
    target: Target<P>,
    producers: Vec<Peer>,
    blocks: Option<Arc<[u32]>>,
    last: bool,
}

impl<P: Place> Pull<P> {
    pub(super) fn new(target: Target<P>, producers: Vec<Peer>) -> Self {
        Self {
            target,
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

    async fn run(self) -> Filled<P> {
        let Target { scope, blocks, .. } = &self.target;
        let outcome = observe::transfer("pull", &scope.key, *blocks, self.pull()).await;
        self.target.finish(outcome).await
    }

    async fn pull(&self) -> Result<usize> {
        let (target, scope) = (&self.target, &self.target.scope);
        target.check()?;
        if let Some(ids) = &self.blocks {
            let what = "the number of blocks";
            agree(what, ids.len(), "the lease", target.blocks)?;
        }
        for producer in &self.producers {
            producer.check_belongs_to(&scope.node)?;
        }
        let started = Instant::now();
        let mut plan = PullPlan::new(&target.extent, &self.producers);
        let unfinished = || {
            let producers: Vec<_> = self.producers.iter().map(Peer::describe).collect();
            let (key, producers) = (&scope.key, producers.join(", "));
            format!("request {key:?} did not come from {producers}")
        };
        let (bytes, is_counted) = scope.run(unfinished, self.read(&mut plan)).await?;
        if self.last && !is_counted {
            let left = scope.timeout.saturating_sub(started.elapsed());
            let counted = plan.producers.iter().map(|producer| {
                let mut scope = scope.clone();
                scope.timeout = match producer.role {
                    Role::Read => left,
                    _ => left.min(SPARE_GRACE),
                };
                let counted = self.count(&producer.link);
                async move { scope.run(String::new, counted).await }
            });
            // The blocks are in hand. A producer that never hears lets its lease expire.
            join_all(counted).await;
        }
        Ok(bytes)
    }

    /// Returns the bytes read, and whether the producer has counted the pull. Only a lone one does:
    /// of several, none may count a pull that can still fail at another.
    async fn read(&self, plan: &mut PullPlan<'_>) -> Result<(usize, bool)> {
        let (mut grants, mut reads) = (FuturesUnordered::new(), FuturesUnordered::new());
        let (mut bytes, mut is_counted) = (0, false);
        while !(reads.is_empty() && plan.is_complete()) {
            let next = plan.advance()?;
            let needs_another = next.is_none();
            for link in next.into_iter().flatten() {
                is_counted = self.last && plan.producers.len() == 1 && plan.away.is_empty();
                let last = is_counted;
                let purpose = match self.blocks.clone() {
                    Some(blocks) => Purpose::Pull { last, blocks },
                    None => Purpose::PullAll { last },
                };
                let key = &self.target.scope.key;
                grants.push(async move { link.ask(key, purpose, Message::grant).await });
            }
            let mut arrivals: FuturesUnordered<_> = plan.away.iter().map(|&it| it.link()).collect();
            tokio::select! {
                biased;
                Some(read) = reads.next() => {
                    let read: Result<usize, Error> = read;
                    bytes += read?;
                }
                Some(grant) = grants.next(), if !plan.is_complete() => {
                    let (call, (blocks, offered)) = grant?;
                    let parts = plan.assign(call.link(), &offered);
                    if !parts.is_empty() {
                        reads.push(async move { self.target.fetch(call, &blocks, &parts).await });
                    }
                }
                _ = arrivals.next(), if needs_another => {}
            }
        }
        Ok((bytes, is_counted))
    }

    /// Counts as one of the offer's consumers, by a last pull of no blocks. That goes on, for up to
    /// the pull's timeout, if the future is dropped.
    fn count(&self, link: &Arc<Link>) -> impl Future<Output = Result<()>> + use<P> {
        let scope = &self.target.scope;
        let (link, key, timeout) = (link.clone(), scope.key.clone(), scope.timeout);
        let count = async move {
            let purpose = Purpose::Pull {
                blocks: [].into(),
                last: true,
            };
            let (mut call, _) = link.ask(&key, purpose, Message::grant).await?;
            call.send(Message::Done);
            call.confirmed().await
        };
        let (running, ended) = oneshot::channel::<()>();
        scope.node.spawn(async move {
            let _running = running;
            _ = tokio::time::timeout(timeout, count).await;
        });
        async {
            _ = ended.await;
            Ok(())
        }
    }
}

operation!(Pull<P: Place>, target.scope => Filled<P>);
memory::impl_debug!(Pull<P: Place>, |it| key = it.target.scope.key, producers = it.producers);
