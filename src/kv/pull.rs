//! The consumer's side of a pull.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{SetOnce, oneshot};
use tokio::time::Instant;

use super::fetch::{Fetch, Filled, Target};
use super::leases::Leases;
use super::link::{Call, Link};
use super::list::List;
use super::message::{Grant, Message, Pick, Pulled, Purpose, Wanted, Which};
use super::operation::operation;
use super::peer::Peer;
use super::plan::{PullPlan, Role};
use super::portion::{Portion, transfer_options};
use super::shape::agree;
use super::{inline, observe};
use crate::{Error, ErrorKind, Exposed, Lease, Place, Result};

/// How long a finished pull waits to be counted by a producer that it did not read from.
const SPARE_GRACE: Duration = Duration::from_millis(100);

/// A read of offered blocks. See [`Exchange::pull`](super::Exchange::pull).
#[must_use = "nothing is pulled until this is awaited"]
pub struct Pull<P: Place, B = Lease<Exposed, P>> {
    target: Target<P, B>,
    producers: Vec<Peer>,
    holding: Option<Arc<Holding>>,
    last: bool,
}

/// A hold, which lasts until its handle has gone and every pull through it has been counted.
pub(super) struct Holding {
    pub id: u64,
    /// The id of each producer's offer.
    pub offers: Vec<u64>,
    pub ended: Arc<SetOnce<Error>>,
    pub released: Arc<SetOnce<()>>,
}

/// A producer's first answer.
enum Answer {
    Grant(Grant),
    Blocks(Vec<u8>),
}

impl Answer {
    fn of(message: Message) -> Option<Self> {
        match message {
            Message::Blocks(bytes) => Some(Self::Blocks(bytes)),
            message => message.grant().map(Self::Grant),
        }
    }
}

impl Holding {
    /// Refuses a grant of any other offer than those that are held.
    fn check(&self, grant: &Grant) -> Result<()> {
        let text = "the offer that was held has ended, and its key is another's";
        (self.offers.contains(&grant.offer).then_some(()))
            .ok_or_else(|| Error::new(ErrorKind::Stale, text))
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        _ = self.released.set(());
    }
}

impl<P: Place, B: Leases<Lease<Exposed, P>>> Pull<P, B> {
    pub(super) fn new(
        target: Target<P, B>,
        producers: Vec<Peer>,
        holding: Option<Arc<Holding>>,
    ) -> Self {
        Self {
            target,
            producers,
            holding,
            last: true,
        }
    }

    /// Makes the options that follow apply to the lease of this group alone.
    pub fn group(mut self, group: usize) -> Self {
        self.target.portions.choose(group);
        self
    }

    /// Reads these of the producer's blocks, by their ids in its pool. The default is all that it
    /// offered, in its order. A block outside the offer is `Forbidden`.
    pub fn blocks(mut self, ids: &[u32]) -> Self {
        for portion in self.target.portions.chosen() {
            portion.ids = Some(ids.into());
        }
        self
    }

    /// Says that this consumer will pull more of the request, so this pull does not count towards
    /// the offer's [consumers](super::Offer::consumers).
    pub fn partial(mut self) -> Self {
        self.last = false;
        self
    }

    transfer_options!(target);

    async fn run(self) -> Filled<B> {
        let (scope, blocks) = (&self.target.scope, self.target.portions.blocks());
        let outcome = observe::transfer(scope, blocks, pin!(self.pull())).await;
        self.target.finish(outcome).await
    }

    async fn pull(&self) -> Result<()> {
        let (target, scope) = (&self.target, &self.target.scope);
        let portions = target.checked()?;
        let picks = portions.iter().map(pick).collect::<Result<_>>()?;
        for producer in &self.producers {
            producer.check_belongs_to(&scope.node)?;
        }
        let started = Instant::now();
        let mut plan = PullPlan::new(portions, &self.producers);
        let unfinished = || {
            let producers: Vec<_> = self.producers.iter().map(Peer::describe).collect();
            let (key, producers) = (&scope.key, producers.join(", "));
            format!("request {key:?} did not come from {producers}")
        };
        let is_counted = scope.run(unfinished, self.read(&mut plan, picks)).await?;
        if self.last && !is_counted {
            let left = scope.timeout.saturating_sub(started.elapsed());
            let counted = plan.producers.iter().map(|producer| {
                let mut scope = scope.clone();
                scope.timeout = match producer.role {
                    Role::Read => left,
                    _ => left.min(SPARE_GRACE),
                };
                let (counted, link) = (self.count(&producer.link), producer.link.clone());
                async move {
                    let describe = move || format!("{} to count the pull", link.describe());
                    let _waiting = scope.progress.wait(describe);
                    scope.run(String::new, counted).await
                }
            });
            // The blocks are in hand. A producer that never hears lets its lease expire.
            join_all(counted).await;
        }
        Ok(())
    }

    /// Returns whether the producer has counted the pull. Only a lone one does:
    /// of several, none may count a pull that can still fail at another.
    async fn read(&self, plan: &mut PullPlan<'_>, picks: List<Pick>) -> Result<bool> {
        let (mut grants, mut reads) = (FuturesUnordered::new(), FuturesUnordered::new());
        let (scope, mut is_counted) = (&self.target.scope, false);
        while !(reads.is_empty() && plan.is_complete()) {
            let next = plan.advance()?;
            let needs_another = next.is_none();
            for link in next.into_iter().flatten() {
                let is_lone = plan.producers.len() == 1 && plan.away.is_empty();
                is_counted = self.last && is_lone;
                let inline = self.inline(&link, is_lone)?;
                let pick = match inline.is_empty() {
                    true => |message: Message| message.grant().map(Answer::Grant),
                    false => Answer::of,
                };
                let purpose = Purpose::Pull(Pulled {
                    last: is_counted,
                    hold: self.holding.as_ref().map_or(0, |held| held.id),
                    picks: picks.clone(),
                    inline,
                });
                grants.push(async move {
                    let _waiting = scope.wait_for_offer(&link);
                    link.ask(&scope.key, purpose, pick).await
                });
            }
            let mut arrivals: FuturesUnordered<_> =
                plan.away.iter().map(|it| scope.link(it)).collect();
            let ended = async { Some(self.holding.as_ref()?.ended.wait().await.clone()) };
            tokio::select! {
                biased;
                Some(read) = reads.next() => read?,
                Some(grant) = grants.next(), if !plan.is_complete() => {
                    let (call, grant) = match grant? {
                        (call, Answer::Grant(grant)) => (call, grant),
                        (call, Answer::Blocks(bytes)) => {
                            return self.target.fill(call, &bytes).await.map(|()| is_counted);
                        }
                    };
                    match self.assign(plan, &call, grant) {
                        Ok(fetches) if fetches.is_empty() => {}
                        Ok(fetches) => reads.push(self.target.fetch(call, fetches)),
                        Err(error) => return Err(call.refuse(error)),
                    }
                }
                Some(error) = ended, if !plan.is_complete() => return Err(error),
                Some(arrival) = arrivals.next(), if needs_another => drop(arrival?),
            }
        }
        Ok(is_counted)
    }

    /// What each lease takes if the bytes may come inline, and otherwise nothing.
    fn inline(&self, link: &Link, is_lone: bool) -> Result<List<Wanted>> {
        let (target, portions) = (&self.target, self.target.checked()?);
        let bytes = portions.iter().map(|it| target.bytes(it)).sum();
        let groups = portions.iter().map(|it| it.group);
        let suits = is_lone && inline::suits(&target.scope.node, link, groups, bytes);
        let wanted = portions.iter().filter(|_| suits).map(|it| Wanted {
            blocks: it.blocks,
            extent: it.extent.clone(),
        });
        Ok(wanted.collect())
    }

    /// What to read of a grant.
    fn assign(&self, plan: &mut PullPlan<'_>, call: &Call, grant: Grant) -> Result<Vec<Fetch>> {
        (self.holding.iter()).try_for_each(|held| held.check(&grant))?;
        let (portions, granted) = (self.target.checked()?, &grant.groups);
        agree(
            "the number of groups",
            portions.len(),
            "the producer",
            granted.len(),
        )?;
        let fetch = |(lease, extent): (usize, _)| {
            let (ids, what) = (granted[lease].blocks.clone(), "the number of blocks");
            agree(what, portions[lease].blocks, "the producer", ids.len())?;
            Ok(Fetch {
                lease,
                first: 0,
                ids,
                extent,
            })
        };
        plan.assign(call.link(), granted)
            .into_iter()
            .map(fetch)
            .collect()
    }

    /// Counts as one of the offer's consumers, by a last pull of no blocks. That goes on, for up to
    /// the pull's timeout, if the future is dropped.
    fn count(&self, link: &Arc<Link>) -> impl Future<Output = Result<()>> + use<P, B> {
        let scope = &self.target.scope;
        let (link, key, timeout) = (link.clone(), scope.key.clone(), scope.timeout);
        let holding = self.holding.clone();
        let count = async move {
            let purpose = Purpose::Pull(Pulled {
                picks: List(Vec::new()),
                inline: List(Vec::new()),
                last: true,
                hold: holding.as_ref().map_or(0, |held| held.id),
            });
            let (mut call, grant) = link.ask(&key, purpose, Message::grant).await?;
            if let Some(Err(error)) = holding.as_ref().map(|held| held.check(&grant)) {
                return Err(call.refuse(error));
            }
            call.send(Message::Done(List(Vec::new())));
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

fn pick(portion: &Portion) -> Result<Pick> {
    let which = match (&portion.ids, portion.at) {
        (None, None) => Which::All,
        (None, Some(first)) => Which::Positions(first..first + portion.blocks),
        (Some(ids), None) => {
            agree(
                "the number of blocks",
                ids.len(),
                "the lease",
                portion.blocks,
            )?;
            Which::Ids(ids.clone())
        }
        (Some(_), Some(_)) => {
            let text = "name the blocks by their ids or by their position, not both";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
    };
    let group = portion.group;
    Ok(Pick { group, which })
}

operation!(Pull<P: Place, B: Leases<Lease<Exposed, P>>>, target.scope => Filled<B>);

impl<P: Place, B> std::fmt::Debug for Pull<P, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Pull");
        fields.field("key", &self.target.scope.key);
        fields
            .field("producers", &self.producers)
            .finish_non_exhaustive()
    }
}
