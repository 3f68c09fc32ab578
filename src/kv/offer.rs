//! An offer, as its producer sees it. `serve.rs` answers its consumers.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use memory::engine::random_id;

use super::message::check_payload;
use super::observe;
use super::operation::{Scope, operation};
use super::peer::Peer;
use super::progress::enumerate;
use super::request::{Contents, Offered, OfferedBlocks, Phase, Request, State};
use super::timer::pause;
use super::watch_map::OnDrop;
use crate::{ErrorKind, Exposed, Place, Result, SharedLease};

/// Blocks for consumers to pull. See [`Exchange::offer`](super::Exchange::offer).
#[must_use = "nothing is offered until this is awaited"]
pub struct Offer<P: Place> {
    /// Its timeout is the lease time.
    scope: Scope,
    blocks: Vec<SharedLease<Exposed, P>>,
    payload: Vec<u8>,
    consumers: usize,
    consumer: Option<Peer>,
}

impl<P: Place> Offer<P> {
    pub(super) fn new(mut scope: Scope, blocks: Vec<SharedLease<Exposed, P>>) -> Self {
        scope.timeout = scope.node.settings.lease;
        Self {
            scope,
            blocks,
            payload: Vec::new(),
            consumers: 1,
            consumer: None,
        }
    }

    /// Bytes that a consumer gets when it [holds](super::Exchange::hold) the offer, such as the
    /// first token and the sampler's state.
    pub fn payload(mut self, payload: impl Into<Vec<u8>>) -> Self {
        self.payload = payload.into();
        self
    }

    /// Fails the offer with `PeerLost` as soon as `consumer` is not connected. A consumer that
    /// [holds](super::Exchange::hold) the offer needs none of this, once it does.
    pub fn while_connected(mut self, consumer: &Peer) -> Self {
        self.consumer = Some(consumer.clone());
        self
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
        let blocks = self.blocks.iter().map(|lease| lease.ids().len()).sum();
        observe::transfer(&self.scope, blocks, pin!(self.offer())).await
    }

    async fn offer(&self) -> Result<()> {
        let Scope { node, key, .. } = &self.scope;
        let (request, id) = (node.requests.enter(key)?, random_id());
        // Says whether every consumer had been counted. One that never opened ends too, for the
        // consumers that wait for it.
        let end = || {
            request.update(|state| {
                let complete = state.offered(id).map(|offer| offer.consumers == 0);
                if complete.is_some() || matches!(state.offer, Phase::Empty) {
                    state.offer = Phase::Ended(request.offer_ended());
                }
                complete == Some(true)
            })
        };
        // Dropped before `self`, so the offer ends before its blocks can be reused.
        let _open = OnDrop(|| {
            end();
            node.requests.remember(request.clone());
        });
        let offered = Offered {
            contents: Arc::new(self.contents(id).await?),
            consumers: self.consumers,
            confirming: 0,
            answered: 0,
            counted: Vec::new(),
            holders: Vec::new(),
            gone: HashMap::new(),
        };
        request.update(|state| state.offer.open(key, offered))?;
        let watched = request.clone();
        let _waiting = self.scope.progress.wait(move || watched.read(awaited));
        let mut endless = self.scope.clone();
        endless.timeout = Duration::MAX;
        match (endless.run(String::new, self.stand(&request)).await, end()) {
            (Err(error), true)
                if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::PeerLost) =>
            {
                Ok(())
            }
            (Err(error), false) if error.kind() == ErrorKind::TimedOut => {
                observe::offer_expired();
                Err(error)
            }
            (outcome, _) => outcome,
        }
    }

    async fn contents(&self, id: u64) -> Result<Contents> {
        let scope @ Scope { node, key, .. } = &self.scope;
        check_payload(&self.payload)?;
        if let Some(consumer) = &self.consumer {
            consumer.check_belongs_to(node)?;
        }
        let mut groups: Vec<_> = node.pools.iter().map(|_| None).collect();
        for (group, lease) in node.groups_of(&self.blocks)?.into_iter().zip(&self.blocks) {
            groups[group] = Some(OfferedBlocks {
                ids: lease.ids().collect(),
                extent: node.identity.shapes[group].extent_of(lease)?,
                sorted: OnceLock::new(),
            });
            let unready = || format!("the GPU did not finish request {key:?}");
            scope.run(unready, scope.ready(lease.ready())).await?;
        }
        Ok(Contents {
            id,
            payload: self.payload.clone(),
            groups,
            progress: scope.progress.clone(),
        })
    }

    /// Waits for the open offer to end.
    async fn stand(&self, request: &Request) -> Result<()> {
        let (node, key, lease) = (&self.scope.node, &self.scope.key, self.scope.timeout);
        let over = request.until(|state| {
            let offer = state.offer.get()?.ok()?;
            offer.outcome().filter(|_| offer.confirming == 0)
        });
        let expired = async {
            let has_passed = pause(&node.runtime, lease).await;
            let unheld = |state: &State| state.offer.get()?.ok()?.holders.is_empty().then_some(());
            request.until(unheld).await;
            has_passed
        };
        let lost = async {
            let consumer = self.consumer.as_ref()?;
            Some(match consumer.identity() {
                // Only `link` refuses a name that replicas share.
                Some(_) => match consumer.link().await {
                    Ok(link) => link.lost().await,
                    Err(error) => error,
                },
                None => consumer.lost().await,
            })
        };
        tokio::select! {
            biased;
            outcome = over => outcome,
            Some(error) = lost => Err(error),
            true = expired => {
                let text = format!("not every consumer pulled request {key:?}");
                Err(self.scope.timed_out(text))
            }
        }
    }
}

/// The consumers that an offer waits for. It knows only those that have come.
fn awaited(state: &State) -> String {
    let Phase::Open(offer) = &state.offer else {
        return "nothing".into();
    };
    let count = match offer.consumers {
        0 => return "its last confirmation to leave".into(),
        1 => "1 consumer".into(),
        // A standing offer counts down from the largest number.
        count if count > usize::MAX / 2 => return "any number of consumers".into(),
        count => format!("{count} consumers"),
    };
    match &*enumerate(offer.counted.iter(), |link| link.peer.describe()) {
        "" => count,
        counted => format!("{count} after {counted}"),
    }
}

operation!(Offer<P: Place>, scope => Result<()>);
memory::impl_debug!(Offer<P: Place>, |it| key = it.scope.key);
