//! The consumer's side of a hold: it learns of an offer, and keeps it standing until it can pull.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use memory::engine::random_id;
use tokio::sync::SetOnce;

use super::fetch::Target;
use super::leases::Leases;
use super::link::{Call, Link};
use super::list::List;
use super::message::{Message, Purpose, Terms};
use super::operation::{Scope, operation};
use super::peer::Peer;
use super::pull::{Holding, Pull};
use super::shape::agree;
use super::snapshot::OperationKind;
use crate::{Error, ErrorKind, Exposed, Lease, Place, Result};

/// A wait for an offer, in order to hold it. See [`Exchange::hold`](super::Exchange::hold).
#[must_use = "nothing is held until this is awaited"]
pub struct Hold {
    pub(super) scope: Scope,
    pub(super) producers: Vec<Peer>,
}

/// An offer that does not expire while this lives.
///
/// Dropping it before a pull has succeeded tells the producers that this consumer has gone.
pub struct HeldOffer {
    scope: Scope,
    producers: Vec<Peer>,
    payload: Vec<u8>,
    blocks: Vec<usize>,
    holding: Arc<Holding>,
}

impl Hold {
    /// Replaces the exchange's [timeout](super::ExchangeBuilder::timeout), which covers only the wait
    /// for the offer.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.scope.timeout = timeout;
        self
    }

    async fn run(self) -> Result<HeldOffer> {
        let scope @ Scope { node, key, .. } = &self.scope;
        let unoffered = || {
            let producers: Vec<_> = self.producers.iter().map(Peer::describe).collect();
            format!(
                "request {key:?} was not offered by {}",
                producers.join(", ")
            )
        };
        let (id, _listed) = (random_id(), scope.list(0));
        let (producers, answers) = scope.run(unoffered, self.ask(id)).await?;
        let (calls, terms): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
        let mut blocks = vec![0; node.identity.shapes.len()];
        for (known, &count) in terms.iter().flat_map(|it| it.blocks.iter().enumerate()) {
            // A stage may have nothing of a group.
            match blocks.get_mut(known).filter(|_| count > 0) {
                Some(known @ 0) => *known = count,
                Some(known) => agree("the number of blocks", *known, "another producer", count)?,
                None => {}
            }
        }
        let holding = Arc::new(Holding {
            id,
            offers: terms.iter().map(|terms| terms.offer).collect(),
            ended: Arc::default(),
            released: Arc::default(),
        });
        for call in calls {
            node.spawn(keep(call, holding.ended.clone(), holding.released.clone()));
        }
        let mut payloads = terms.into_iter().map(|terms| terms.payload);
        Ok(HeldOffer {
            scope: Scope::new(node, scope.kind, key),
            producers,
            payload: payloads.find(|it| !it.is_empty()).unwrap_or_default(),
            blocks,
            holding,
        })
    }

    async fn ask(&self, id: u64) -> Result<(Vec<Peer>, Vec<(Call, Terms)>)> {
        let scope @ Scope { node, key, .. } = &self.scope;
        let (mut producers, mut links) = (Vec::new(), Vec::<Arc<Link>>::new());
        for producer in &self.producers {
            producer.check_belongs_to(node)?;
        }
        for producer in &self.producers {
            let link = scope.link(producer).await?;
            let is_known = links.iter().any(|it| it.incarnation == link.incarnation);
            if !is_known && node.identity.overlaps(&link.peer) {
                producers.push(producer.only(link.incarnation));
                links.push(link);
            }
        }
        if links.is_empty() {
            let text = "none of the producers has any of this side's layers and heads";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let ask = async |link: Arc<Link>| {
            let _waiting = scope.wait_for_offer(&link);
            link.ask(key, Purpose::Hold(id), Message::terms).await
        };
        Ok((producers, try_join_all(links.into_iter().map(ask)).await?))
    }
}

/// Keeps one producer's call open. A call that merely ends, as a failed hold's do, leaves the
/// offer as it was; `Done` says that its consumer has gone.
async fn keep(mut call: Call, ended: Arc<SetOnce<Error>>, released: Arc<SetOnce<()>>) {
    tokio::select! {
        outcome = call.confirmed() => {
            let pulled = Error::new(ErrorKind::Stale, "this consumer has pulled the offer");
            _ = ended.set(outcome.err().unwrap_or(pulled));
        }
        _ = released.wait() => call.send(Message::Done(List(Vec::new()))),
    }
}

impl HeldOffer {
    /// The offer's [payload](super::Offer::payload). Of several producers', the first that is not empty.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// The number of blocks offered, in the first group.
    pub fn blocks(&self) -> usize {
        self.blocks[0]
    }

    /// The number of blocks offered in each [group](super::ExchangeBuilder::group).
    pub fn group_blocks(&self) -> &[usize] {
        &self.blocks
    }

    /// Waits until the offer can no longer be pulled, and says why: a producer gave it up or was
    /// lost, or it has been pulled. Cancel safe.
    pub async fn ended(&self) -> Error {
        let Scope { node, key, .. } = &self.scope;
        let ended = async { Err::<(), _>(self.holding.ended.wait().await.clone()) };
        let ended = async { node.requests.enter(key)?.unless_aborted(ended).await };
        tokio::select! {
            biased;
            error = node.closed() => error,
            Err(error) = ended => error,
        }
    }

    /// [Pulls](super::Exchange::pull) this very offer, and never a later one under its key. The hold
    /// outlasts a pull that fails.
    pub fn pull<P: Place, B: Leases<Lease<Exposed, P>>>(&self, blocks: B) -> Pull<P, B> {
        let scope = Scope::new(&self.scope.node, OperationKind::Pull, &self.scope.key);
        let target = Target::new(scope, blocks);
        Pull::new(target, self.producers.clone(), Some(self.holding.clone()))
    }
}

operation!(Hold, scope => Result<HeldOffer>);
memory::impl_debug!(Hold, |it| key = it.scope.key, producers = it.producers);
memory::impl_debug!(HeldOffer, |it| key = it.scope.key, blocks = it.blocks);
