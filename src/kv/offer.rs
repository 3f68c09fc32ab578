//! The producer's side of a pull.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Running;
use super::board::OnDrop;
use super::limits::{MAX_TRANSFER_BLOCKS, at_most};
use super::link::Call;
use super::message::Message;
use super::node::{Node, Owner, own_ids};
use super::request::{Offered, OfferedBlocks, Request, Slot, State};
use crate::{Error, ErrorKind, Exposed, Place, Pool, Result, SharedLease};

/// Blocks for consumers to pull. See [`Exchange::offer`](super::Exchange::offer).
#[must_use = "nothing is offered until this is awaited"]
pub struct Offer<P: Place> {
    node: Arc<Owner>,
    key: String,
    ids: Result<Arc<[u32]>>,
    blocks: SharedLease<Exposed, P>,
    consumers: usize,
    lease: Duration,
}

impl<P: Place> Offer<P> {
    pub(super) fn new(
        node: &Arc<Owner>,
        pool: &Pool<Exposed, P>,
        key: &str,
        blocks: SharedLease<Exposed, P>,
    ) -> Self {
        Self {
            node: node.clone(),
            key: key.into(),
            ids: own_ids(pool, &blocks),
            blocks,
            consumers: 1,
            lease: node.settings.lease,
        }
    }

    /// How many pulls complete the offer. The default is 1; `usize::MAX` keeps it standing.
    pub fn consumers(mut self, consumers: usize) -> Self {
        self.consumers = consumers;
        self
    }

    /// Replaces the exchange's [lease time](super::Builder::lease). `Duration::MAX` never expires.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    async fn run(self) -> Result<()> {
        let Self {
            node,
            key,
            ids,
            blocks: held,
            consumers,
            lease,
        } = self;
        let request = node.requests.enter(&key)?;
        let ready = request.unless_aborted(held.ready());
        node.within(
            lease,
            || format!("the GPU did not finish request {key:?}"),
            ready,
        )
        .await?;
        let blocks = Arc::new(OfferedBlocks {
            ids: ids?,
            sorted: OnceLock::new(),
        });
        request.0.update(|state| {
            state.offer.open(
                &key,
                Offered {
                    blocks: blocks.clone(),
                    consumers,
                },
            )
        })?;
        // Declared after `held`, so the offer ends before its blocks can be reused.
        let _open = OnDrop(|| {
            let ended = request.stale("its offer was completed or withdrawn, or its lease expired");
            request.0.update(|state| state.offer = Slot::Ended(ended));
            node.requests.remember(request.clone());
        });
        let pulled = async {
            request
                .0
                .until(|state| {
                    matches!(state.offer, Slot::Open(Offered { consumers: 0, .. })).then_some(())
                })
                .await;
            Ok(())
        };
        node.within(
            lease,
            || format!("not every consumer pulled request {key:?}"),
            request.unless_aborted(pulled),
        )
        .await
    }
}

impl<P: Place> IntoFuture for Offer<P> {
    type Output = Result<()>;
    type IntoFuture = Running<Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl<P: Place> fmt::Debug for Offer<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offer")
            .field("key", &self.key)
            .finish_non_exhaustive()
    }
}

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
    match request
        .unless_aborted(lend(&request, &mut call, wanted))
        .await
    {
        Ok(blocks) => {
            // The producer may exit as soon as its last consumer is counted.
            call.confirm().await;
            request.0.update(|state| match &mut state.offer {
                Slot::Open(offer) if last && Arc::ptr_eq(&offer.blocks, &blocks) => {
                    offer.consumers = offer.consumers.saturating_sub(1)
                }
                _ => {}
            });
        }
        Err(error) => _ = call.refuse(error),
    }
}

/// Succeeds if the offer was open from before the consumer began to read until after it finished.
async fn lend(
    request: &Request,
    call: &mut Call,
    wanted: Option<Arc<[u32]>>,
) -> Result<Arc<OfferedBlocks>> {
    let offered = request
        .0
        .until(|state| Some(state.offer.get()?.map(|offer| offer.blocks.clone())));
    let blocks = call.during(offered).await?;
    call.send(Message::Grant(blocks.pick(wanted)?));

    let is_held = |state: &State| matches!(&state.offer, Slot::Open(offer) if Arc::ptr_eq(&offer.blocks, &blocks));
    tokio::select! {
        done = call.done() => done?,
        () = request.0.until(|state| (!is_held(state)).then_some(())) => {}
    }
    if !request.0.read(is_held) {
        return Err(request.stale("its offer ended during the pull"));
    }
    Ok(blocks)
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
