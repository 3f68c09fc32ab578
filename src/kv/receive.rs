//! The consumer's side of a push.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};
use tokio::sync::mpsc;

use super::claims::{Claims, Conflict};
use super::extent::BlockCoverage;
use super::fetch::{Fetch, Filled, Target};
use super::leases::Leases;
use super::link::Link;
use super::message::{Message, Placement, Purpose, Pushed};
use super::node::Node;
use super::observe;
use super::operation::{Scope, operation};
use super::peer::Peer;
use super::portion::{Portion, transfer_options};
use super::progress::enumerate;
use super::request::{Delivery, Phase, Request};
use super::shape::agree;
use super::watch_map::OnDrop;
use crate::{Error, ErrorKind, Exposed, Lease, Place, Result};

/// Blocks reserved for a push. See [`Exchange::receive`](super::Exchange::receive).
#[must_use = "nothing is reserved until this is awaited"]
pub struct Receive<P: Place, B = Lease<Exposed, P>> {
    target: Target<P, B>,
    producers: Vec<Peer>,
}

impl<P: Place, B: Leases<Lease<Exposed, P>>> Receive<P, B> {
    pub(super) fn new(target: Target<P, B>) -> Self {
        let producers = Vec::new();
        Self { target, producers }
    }

    /// Fails at once if one of `producers` is lost or aborts the request before its part has
    /// arrived. By default a producer is watched only from its first push on.
    pub fn watch<'a>(mut self, producers: impl IntoIterator<Item = &'a Peer>) -> Self {
        self.producers.extend(producers.into_iter().cloned());
        self
    }

    /// Makes the options that follow apply to the lease of this group alone.
    pub fn group(mut self, group: usize) -> Self {
        self.target.portions.choose(group);
        self
    }

    transfer_options!(target);

    async fn run(self) -> Filled<B> {
        let (scope, blocks) = (&self.target.scope, self.target.portions.blocks());
        let outcome = observe::transfer(scope, blocks, pin!(self.receive())).await;
        self.target.finish(outcome).await
    }

    async fn receive(&self) -> Result<()> {
        let scope @ Scope { node, key, .. } = &self.target.scope;
        self.target.checked()?;
        for producer in &self.producers {
            producer.check_belongs_to(node)?;
        }
        let request = node.requests.enter(key)?;
        // Further pushes wait in their own tasks, which end if their producers give up.
        let (sender, mut deliveries) = mpsc::channel(1);
        request.update(|state| {
            let opened = state.reservation.open(key, sender);
            opened.map(|()| state.claims.reopen())
        })?;
        let _open = OnDrop(|| {
            request.update(|state| state.reservation = Phase::Ended(ended(&request)));
            node.requests.remember(request.clone());
        });
        let unfinished = || format!("not all of request {key:?} was pushed");
        let filled = self.fill(&request, &mut deliveries);
        scope.run(unfinished, filled).await
    }

    async fn fill(
        &self,
        request: &Request,
        deliveries: &mut mpsc::Receiver<Delivery>,
    ) -> Result<()> {
        let (scope, portions) = (&self.target.scope, self.target.checked()?);
        let mut arrived: Vec<_> = portions
            .iter()
            .map(|it| BlockCoverage::new(&it.extent))
            .collect();
        // Whether all is in that the peer of `link` holds.
        let has = |arrived: &[BlockCoverage], link: &Link| {
            portions.iter().zip(arrived).all(|(it, arrived)| {
                let held = link.peer.shapes[it.group].extent();
                arrived.has(awaited(it), &it.extent.intersection(&held))
            })
        };
        let mut watched = Vec::<Arc<Link>>::new();
        let (mut reads, mut losses) = (FuturesUnordered::new(), FuturesUnordered::new());
        let mut named: FuturesUnordered<_> =
            self.producers.iter().map(|it| scope.link(it)).collect();
        loop {
            let missing = missing(portions, &arrived, &watched);
            if missing.is_none() && reads.is_empty() {
                break;
            }
            let _waiting = missing.map(|describe| scope.progress.wait(describe));
            let link = tokio::select! {
                biased;
                Some(read) = reads.next() => {
                    let (lease, push): (usize, Pushed) = read?;
                    arrived[lease].add(push.positions(), &push.extent);
                    continue;
                }
                Some(mut delivery) = deliveries.recv() => {
                    let link = delivery.call.link().clone();
                    match self.claim(request, portions, &mut delivery) {
                        Ok(lease) => reads.push(self.read(lease, &portions[lease], delivery)),
                        Err(Conflict::Fatal(error)) => return Err(delivery.call.refuse(error)),
                        Err(Conflict::Repeat(error)) => {
                            delivery.call.refuse(error);
                            continue;
                        }
                    }
                    link
                }
                Some(link) = named.next() => link?,
                // A producer may leave once its part is in, but not between layers or chunks.
                Some(loss) = losses.next(), if reads.is_empty() => {
                    let (link, error): (Arc<Link>, Error) = loss;
                    if !has(&arrived, &link) {
                        return Err(error);
                    }
                    continue;
                }
            };
            if !watched.iter().any(|known| Arc::ptr_eq(known, &link)) {
                watched.push(link.clone());
                losses.push(given_up(link, request.name()));
            }
        }
        request.update(|state| state.claims = Claims::default());
        Ok(())
    }

    /// Finds the lease that a push is for, and narrows the push to the heads that are wanted.
    fn claim(
        &self,
        request: &Request,
        portions: &[Portion],
        delivery: &mut Delivery,
    ) -> Result<usize, Conflict> {
        let push = &mut delivery.push;
        let lease = fit(portions, push).map_err(Conflict::Fatal)?;
        let shard = self.target.scope.node.identity.shapes[push.group].extent();
        let producer = delivery.call.link().incarnation;
        request.update(|state| state.claims.claim(&shard, producer, push))?;
        Ok(lease)
    }

    async fn read(
        &self,
        lease: usize,
        portion: &Portion,
        delivery: Delivery,
    ) -> Result<(usize, Pushed)> {
        let Delivery { call, push } = delivery;
        let (reserved, pushed) = (portion.at.unwrap_or(0), push.positions().start);
        let ids = push.blocks.get(reserved.saturating_sub(pushed)..);
        let fetch = ids.filter(|ids| !ids.is_empty()).map(|ids| Fetch {
            lease,
            first: pushed.saturating_sub(reserved),
            ids: ids.into(),
            extent: push.extent.clone(),
        });
        self.target.fetch(call, Vec::from_iter(fetch)).await?;
        Ok((lease, push))
    }
}

operation!(Receive<P: Place, B: Leases<Lease<Exposed, P>>>, target.scope => Filled<B>);

impl<P: Place, B> std::fmt::Debug for Receive<P, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Receive");
        fields
            .field("key", &self.target.scope.key)
            .finish_non_exhaustive()
    }
}

/// The positions whose pushes complete a lease. One of no blocks still waits for the last push, which
/// would otherwise find its reservation gone.
fn awaited(portion: &Portion) -> Range<usize> {
    let first = portion.at.unwrap_or(0);
    let end = (first + portion.blocks).max(1);
    first.min(end - 1)..end
}

/// Describes the first thing that has not arrived, and which of `producers` hold some of it.
fn missing(
    portions: &[Portion],
    arrived: &[BlockCoverage],
    producers: &[Arc<Link>],
) -> Option<impl Fn() -> String + use<>> {
    let (group, (blocks, part)) = (portions.iter().zip(arrived))
        .find_map(|(it, arrived)| Some((it.group, arrived.gap(awaited(it), &it.extent)?)))?;
    let mut producers = producers.to_vec();
    producers.retain(|link| {
        let held = link.peer.shapes[group].extent();
        !held.intersection(&part).is_empty()
    });
    Some(move || {
        let from = match &*enumerate(producers.iter(), |link| link.describe()) {
            "" => "any producer".into(),
            names => names.to_owned(),
        };
        format!("{part} of blocks {blocks:?} in group {group} from {from}")
    })
}

fn fit(portions: &[Portion], push: &mut Pushed) -> Result<usize> {
    let Some(lease) = portions.iter().position(|it| it.group == push.group) else {
        let text = format!("the reservation has no lease of group {}", push.group);
        return Err(Error::new(ErrorKind::Mismatch, text));
    };
    let Portion {
        extent, blocks, at, ..
    } = &portions[lease];
    let mut bounds = extent.clone();
    bounds.layers = push.extent.layers.clone();
    push.extent = push.extent.shared_with(&bounds)?;
    extent.check_holds(&push.extent)?;
    let (end, pushed) = (at.unwrap_or(0) + blocks, push.positions());
    if push.placement == Placement::Whole {
        agree(
            "the number of blocks",
            end,
            "the producer",
            push.blocks.len(),
        )?;
    } else if pushed.end > end {
        let text = format!("blocks {pushed:?} are not within a request of {end}");
        return Err(Error::new(ErrorKind::OutOfRange, text));
    }
    Ok(lease)
}

/// Waits until the producer is lost or aborts the request.
async fn given_up(link: Arc<Link>, key: &str) -> (Arc<Link>, Error) {
    let error = match link.ask(key, Purpose::Watch, Message::end).await {
        Err(error) => error,
        Ok(_) => link.lost().await,
    };
    (link, error)
}

/// Hands a producer's push to its reservation, which may not have been made yet.
pub(super) async fn answer(node: &Node, key: &str, mut delivery: Delivery) {
    let Ok(request) = node.requests.enter(key) else {
        return;
    };
    let reserved = request.until(|state| Some(state.reservation.get()?.cloned()));
    let call = &mut delivery.call;
    let handover = request.unless_aborted(async {
        let room = call.park(reserved).await?.reserve_owned();
        call.during(room.map_err(|_| ended(&request))).await
    });
    match handover.await {
        Ok(room) => _ = room.send(delivery),
        Err(error) => _ = delivery.call.refuse(error),
    }
}

fn ended(request: &Request) -> Error {
    request.stale("its reservation is complete or was given up")
}
