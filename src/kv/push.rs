//! The producer's side of a push.

use std::pin::pin;
use std::sync::Arc;

use super::extent::KvExtent;
use super::message::{Message, Placement, Purpose, Pushed};
use super::observe;
use super::operation::{Scope, operation};
use super::peer::Peer;
use super::portion::{Portions, transfer_options};
use crate::{Error, ErrorKind, Failure, Leased, Result};

/// Blocks on their way into a consumer's blocks. See [`Exchange::push`](super::Exchange::push).
#[must_use = "nothing is pushed until this is awaited"]
pub struct Push<B> {
    plan: PushPlan,
    blocks: B,
}

struct PushPlan {
    scope: Scope,
    consumer: Peer,
    ids: Arc<[u32]>,
    /// What the lease's window has.
    held: Result<KvExtent>,
    portions: Portions,
}

impl<B: Leased> Push<B> {
    pub(super) fn new(scope: Scope, consumer: &Peer, blocks: B) -> Self {
        let (node, leases) = (&scope.node, std::slice::from_ref(&blocks));
        let held = |groups: Vec<usize>| node.identity.shapes[groups[0]].extent_of(&blocks);
        let plan = PushPlan {
            consumer: consumer.clone(),
            ids: blocks.ids().collect(),
            held: node.groups_of(leases).and_then(held),
            portions: Portions::new(node, leases),
            scope,
        };
        Self { plan, blocks }
    }

    transfer_options!(plan);

    async fn run(self) -> Result<B, Failure<B>> {
        let Self { plan, blocks } = self;
        let (count, ready) = (blocks.ids().len(), blocks.ready());
        let outcome = observe::transfer(&plan.scope, count, pin!(plan.run(ready))).await;
        match outcome {
            Ok(()) => Ok(blocks),
            Err(error) => Err(Failure::new(error, blocks)),
        }
    }
}

impl PushPlan {
    async fn run(&self, ready: impl Future<Output = Result<()>>) -> Result<()> {
        let (scope @ Scope { node, key, .. }, consumer) = (&self.scope, &self.consumer);
        let portion = &self.portions.checked(node)?[0];
        let (group, blocks) = (portion.group, self.ids.clone());
        let held = self.held.clone()?;
        held.check_holds(&portion.extent).map_err(|error| {
            let text = format!(
                "cannot push beyond the lease's window: {error}; name those with `layers` and `heads`"
            );
            Error::new(ErrorKind::OutOfRange, text)
        })?;
        consumer.check_belongs_to(node)?;
        let work = async {
            scope.ready(ready).await?;
            let link = scope.link(consumer).await?;
            let extent = portion
                .extent
                .shared_with(&link.peer.shapes[group].extent())?;
            let (to, part) = (link.clone(), extent.clone());
            let describe = move || format!("{} to receive {part}", to.describe());
            let _waiting = scope.progress.wait(describe);
            let purpose = Purpose::Push(Pushed {
                group,
                placement: portion.at.map_or(Placement::Whole, Placement::At),
                blocks,
                extent,
            });
            let _moving = link.silence.excuse();
            let (call, reads) = link.ask(key, purpose, Message::done).await?;
            call.confirm().await;
            observe::moved(scope.kind, &scope.progress, &reads);
            Ok(())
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
