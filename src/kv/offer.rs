//! The producer's side of a pull.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::limits::{MAX_TRANSFER_BLOCKS, at_most};
use super::link::Call;
use super::message::Message;
use super::node::{Node, own_ids};
use super::operation::{Scope, operation};
use super::request::{Offered, OfferedBlocks, Phase, Request, State};
use super::watch_map::OnDrop;
use crate::{Error, ErrorKind, Exposed, Place, Pool, Result, SharedLease};

/// Blocks for consumers to pull. See [`Exchange::offer`](super::Exchange::offer).
#[must_use = "nothing is offered until this is awaited"]
pub struct Offer<P: Place> {
    /// Its timeout is the lease time.
    scope: Scope,
    ids: Result<Arc<[u32]>>,
    blocks: SharedLease<Exposed, P>,
    consumers: usize,
}

impl<P: Place> Offer<P> {
    pub(super) fn new(
        mut scope: Scope,
        pool: &Pool<Exposed, P>,
        blocks: SharedLease<Exposed, P>,
    ) -> Self {
        scope.timeout = scope.node.settings.lease;
        Self {
            scope,
            ids: own_ids(pool, &blocks),
            blocks,
            consumers: 1,
        }
    }

    /// How many pulls complete the offer. The default is 1; `usize::MAX` keeps it standing.
    pub fn consumers(mut self, consumers: usize) -> Self {
        self.consumers = consumers;
        self
    }

    /// Replaces the exchange's [lease time](super::ExchangeBuilder::lease_duration). `Duration::MAX` never expires.
    pub fn lease_duration(mut self, duration: Duration) -> Self {
        self.scope.timeout = duration;
        self
    }

    async fn run(self) -> Result<()> {
        let (scope @ Scope { node, key, .. }, held) = (&self.scope, &self.blocks);
        let blocks = Arc::new(OfferedBlocks {
            ids: self.ids.clone()?,
            extent: node.identity.shape.extent_of(held)?,
            sorted: OnceLock::new(),
        });
        let request = node.requests.enter(key)?;
        let unready = || format!("the GPU did not finish request {key:?}");
        scope.run(unready, held.ready()).await?;
        let offered = Offered {
            blocks: blocks.clone(),
            consumers: self.consumers,
            confirming: 0,
        };
        request.update(|state| state.offer.open(key, offered))?;
        // Says whether every consumer had been counted.
        let end = || {
            request.update(|state| {
                let complete = state.holding(&blocks)?.consumers == 0;
                state.offer = Phase::Ended(ended(&request));
                Some(complete)
            })
        };
        // Dropped before `self`, so the offer ends before its blocks can be reused.
        let _open = OnDrop(|| {
            end();
            node.requests.remember(request.clone());
        });
        let pulled = async {
            let is_over = |offer: &Offered| offer.consumers == 0 && offer.confirming == 0;
            let over = |state: &State| state.offer.get()?.is_ok_and(is_over).then_some(());
            request.until(over).await;
            Ok(())
        };
        let unpulled = || format!("not every consumer pulled request {key:?}");
        match (scope.run(unpulled, pulled).await, end()) {
            (Err(error), Some(true)) if error.kind() == ErrorKind::TimedOut => Ok(()),
            (outcome, _) => outcome,
        }
    }
}

operation!(Offer<P: Place>, scope => Result<()>);
memory::impl_debug!(Offer<P: Place>, |it| key = it.scope.key);

/// Answers a consumer's pull, which may have come before the offer.
pub(super) async fn answer(
    node: &Node,
    mut call: Call,
    key: &str,
    wanted: Option<Arc<[u32]>>,
    last: bool,
) {
    let Ok(request) = node.requests.enter(key) else {
        return;
    };
    let served = serve_pull(&request, &mut call, wanted, last);
    match request.unless_aborted(served).await {
        Ok(blocks) => {
            // The producer may exit as soon as its last consumer is counted.
            call.confirm().await;
            request.update(|state| {
                if let Some(offer) = state.holding(&blocks) {
                    offer.confirming -= 1;
                }
            });
        }
        Err(error) => _ = call.refuse(error),
    }
}

/// Succeeds if the offer was open from before the consumer began to read until after it finished.
/// The pull is counted in the same step, so that the consumer's next one finds it counted.
async fn serve_pull(
    request: &Request,
    call: &mut Call,
    wanted: Option<Arc<[u32]>>,
    last: bool,
) -> Result<Arc<OfferedBlocks>> {
    let offered = request.until(|state| {
        Some(state.offer.get()?.and_then(|offer| match offer.consumers {
            0 => Err(ended(request)),
            _ => Ok(offer.blocks.clone()),
        }))
    });
    let blocks = call.park(offered).await?;
    call.send(Message::Grant(blocks.pick(wanted)?, blocks.extent.clone()));

    let is_held = |state: &State| matches!(&state.offer, Phase::Open(offer) if Arc::ptr_eq(&offer.blocks, &blocks));
    tokio::select! {
        done = call.done() => done?,
        () = request.until(|state| (!is_held(state)).then_some(())) => {}
    }
    let counted = request.update(|state| {
        let offer = state.holding(&blocks)?;
        offer.consumers = offer.consumers.saturating_sub(last.into());
        offer.confirming += 1;
        Some(())
    });
    counted.ok_or_else(|| request.stale("its offer ended during the pull"))?;
    Ok(blocks)
}

fn ended(request: &Request) -> Error {
    request.stale("its offer was completed or withdrawn, or its lease expired")
}

impl State {
    /// The offer of `blocks` while it is open. A later one under the same key is another.
    fn holding(&mut self, blocks: &Arc<OfferedBlocks>) -> Option<&mut Offered> {
        match &mut self.offer {
            Phase::Open(offer) if Arc::ptr_eq(&offer.blocks, blocks) => Some(offer),
            _ => None,
        }
    }
}

impl OfferedBlocks {
    fn pick(&self, wanted: Option<Arc<[u32]>>) -> Result<Arc<[u32]>> {
        let Some(wanted) = wanted else {
            at_most("the number of blocks", self.ids.len(), MAX_TRANSFER_BLOCKS)?;
            return Ok(self.ids.clone());
        };
        let sorted = self.sorted.get_or_init(|| {
            let mut sorted = self.ids.to_vec();
            sorted.sort_unstable();
            sorted
        });
        match wanted.iter().find(|id| sorted.binary_search(id).is_err()) {
            Some(id) => Err(Error::new(
                ErrorKind::Forbidden,
                format!("block {id} is not part of the offer"),
            )),
            None => Ok(wanted),
        }
    }
}
