//! The consumer's side of a push.

use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};
use tokio::sync::mpsc;

use super::claims::{Claims, Conflict, source_id};
use super::extent::{Coverage, KvExtent};
use super::fetch::{Filled, Target, transfer_options};
use super::node::Node;
use super::observe;
use super::operation::{Scope, operation};
use super::request::{Delivery, Phase, Request};
use super::watch_map::OnDrop;
use crate::{Error, Place, Result};

/// Blocks reserved for a push. See [`Exchange::receive`](super::Exchange::receive).
#[must_use = "nothing is reserved until this is awaited"]
pub struct Receive<P: Place> {
    pub(super) target: Target<P>,
}

impl<P: Place> Receive<P> {
    transfer_options!(target);

    async fn run(self) -> Filled<P> {
        let Target { scope, blocks, .. } = &self.target;
        let outcome = observe::transfer("receive", &scope.key, *blocks, self.receive()).await;
        self.target.finish(outcome).await
    }

    async fn receive(&self) -> Result<usize> {
        let scope @ Scope { node, key, .. } = &self.target.scope;
        self.target.check()?;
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
    ) -> Result<usize> {
        let wanted = &self.target.extent;
        let (mut coverage, mut bytes, mut producers) = (Coverage::new(wanted), 0, Vec::new());
        let (mut reads, mut losses) = (FuturesUnordered::new(), FuturesUnordered::new());
        while !(reads.is_empty() && coverage.has(wanted)) {
            tokio::select! {
                biased;
                Some(read) = reads.next() => {
                    let (extent, read): (KvExtent, usize) = read?;
                    coverage.add(&extent);
                    bytes += read;
                }
                Some(delivery) = deliveries.recv() => {
                    let link = delivery.call.link().clone();
                    match self.claim(request, &delivery) {
                        Ok(extent) => reads.push(self.read(delivery, extent)),
                        Err(Conflict::Fatal(error)) => return Err(delivery.call.refuse(error)),
                        Err(Conflict::Repeat(error)) => {
                            delivery.call.refuse(error);
                            continue;
                        }
                    }
                    if !producers.iter().any(|known| Arc::ptr_eq(known, &link)) {
                        producers.push(link.clone());
                        losses.push(async move { (link.lost().await, link.peer.shape.shard()) });
                    }
                }
                // A producer may leave once its heads are in, but not between layers.
                Some((error, shard)) = losses.next(), if reads.is_empty() => {
                    if wanted.shared_with(shard).is_ok_and(|owed| !coverage.has(&owed)) {
                        return Err(error);
                    }
                }
            }
        }
        request.update(|state| state.claims = Claims::default());
        Ok(bytes)
    }

    /// What to read of a push.
    fn claim(&self, request: &Request, push: &Delivery) -> Result<KvExtent, Conflict> {
        let (wanted, shard) = (&self.target.extent, self.target.shape().extent());
        let extent = (push.extent.shared_with(wanted.heads.clone())).map_err(Conflict::Fatal)?;
        wanted.check_holds(&extent).map_err(Conflict::Fatal)?;
        let source = source_id(push.call.link().incarnation, &push.blocks);
        request.update(|state| state.claims.claim(&shard, source, &extent))?;
        Ok(extent)
    }

    async fn read(&self, push: Delivery, extent: KvExtent) -> Result<(KvExtent, usize)> {
        let parts = std::slice::from_ref(&extent);
        let bytes = self.target.fetch(push.call, &push.blocks, parts).await?;
        Ok((extent, bytes))
    }
}

operation!(Receive<P: Place>, target.scope => Filled<P>);
memory::impl_debug!(Receive<P: Place>, |it| key = it.target.scope.key);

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
