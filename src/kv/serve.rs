//! The producer's answers to its consumers' pulls, holds and watches.

use std::future::pending;
use std::sync::Arc;

use tokio::sync::SetOnce;

use super::extent::KvExtent;
use super::limits::{MAX_TRANSFER_BLOCKS, at_most};
use super::link::Call;
use super::message::{Grant, Granted, Message, Moved, Pick, Pulled, Terms, Which};
use super::node::Node;
use super::request::{Contents, Holder, OfferedBlocks, Phase, Request};
use super::snapshot::OperationKind;
use super::{inline, observe};
use crate::{Error, ErrorKind, Result};

/// An offer for more consumers than this is a standing one, and keeps no list of those that left.
const MAX_GONE: usize = 1 << 16;

/// Answers a pull, which may have come before the offer.
pub(super) async fn pull(node: &Node, mut call: Call, key: &str, pull: &Pulled) {
    let Ok(request) = node.requests.enter(key) else {
        return;
    };
    let served = serve_pull(node, &request, &mut call, pull);
    match request.unless_aborted(served).await {
        Ok(Some(id)) => {
            // The producer may exit as soon as its last consumer is counted.
            call.confirm().await;
            request.update(|state| state.offered(id).map(|offer| offer.confirming -= 1));
        }
        Ok(None) => {}
        Err(error) => _ = call.refuse(error),
    }
}

/// Yields the offer's id if there is a read to confirm: the offer was open from before the consumer began
/// to read until after it finished. The pull is counted in the same step, so that the consumer's next one
/// finds it counted.
async fn serve_pull(
    node: &Node,
    request: &Request,
    call: &mut Call,
    pull: &Pulled,
) -> Result<Option<u64>> {
    let contents = call.park(offered(request)).await?;
    let grant = contents.grant(&pull.picks)?;
    let (link, reader) = (call.link().clone(), call.link().clone());
    let _reading = (contents.progress).read(move || format!("the read of {}", reader.describe()));
    if !pull.inline.is_empty() && serve_inline(node, request, call, pull, &grant).await? {
        return Ok(None);
    }
    call.send(Message::Grant(grant));
    let stale = || request.stale("its offer ended during the pull");
    let reads = tokio::select! {
        done = call.done() => done?,
        () = ended(request, contents.id) => return Err(stale()),
    };
    let counted = request.update(|state| {
        let offer = state.offered(contents.id)?;
        offer.confirming += 1;
        if pull.last {
            offer.count(&link, pull.hold);
        }
        Some(contents.id)
    });
    let id = counted.ok_or_else(stale)?;
    observe::moved(OperationKind::Offer, &contents.progress, &reads);
    Ok(Some(id))
}

/// Sends the bytes in place of the grant, and says whether it could.
///
/// The pull counts when the consumer says that it has them. If the link is lost first, the offer
/// stands: that may hold the blocks for nothing, but it loses no request.
async fn serve_inline(
    node: &Node,
    request: &Request,
    call: &mut Call,
    pull: &Pulled,
    grant: &Grant,
) -> Result<bool> {
    let (room, link, last) = (call.room().await?, call.link().clone(), pull.last);
    // The offer ends under this lock before its blocks can be reused.
    let copied = request.update(|state| {
        let offer = state.offered(grant.offer)?;
        // The consumer refuses the grant of another offer than the one that it holds.
        if pull.hold != 0 {
            offer.holder(&link, pull.hold)?;
        }
        let bytes = inline::gather(node, &pull.picks, grant, &pull.inline)?;
        offer.answered += usize::from(last);
        Some((bytes, offer.contents.progress.clone()))
    });
    let Some((bytes, progress)) = copied else {
        return Ok(false);
    };
    let moved = Moved::inline(bytes.len());
    call.send_blocks(bytes, room);
    let has_arrived = call.confirmed().await.is_ok();
    if has_arrived {
        observe::moved(OperationKind::Offer, &progress, &[moved]);
    }
    request.update(|state| {
        let offer = state.offered(grant.offer).filter(|_| last)?;
        offer.answered -= 1;
        has_arrived.then(|| offer.count(&link, pull.hold))
    });
    Ok(true)
}

/// Keeps the offer from expiring until the consumer has pulled it or gone.
pub(super) async fn hold(node: &Node, mut call: Call, key: &str, id: u64) {
    let Ok(request) = node.requests.enter(key) else {
        return;
    };
    match request
        .unless_aborted(serve_hold(&request, &mut call, id))
        .await
    {
        Ok(()) => call.confirm().await,
        Err(error) => _ = call.refuse(error),
    }
}

async fn serve_hold(request: &Request, call: &mut Call, id: u64) -> Result<()> {
    let (contents, link) = (call.park(offered(request)).await?, call.link().clone());
    let holder = Arc::new(Holder {
        incarnation: link.incarnation,
        id,
        served: SetOnce::new(),
    });
    let held = request.update(|state| {
        let offer = state.offered(contents.id)?;
        offer.gone.remove(&link.incarnation);
        offer.holders.push(holder.clone());
        Some(())
    });
    held.ok_or_else(|| request.offer_ended())?;
    let by = link.clone();
    let _held = (contents.progress).wait(move || format!("{}, which holds it", by.describe()));
    call.send(Message::Terms(contents.terms()));
    let (error, has_gone) = tokio::select! {
        biased;
        _ = holder.served.wait() => return Ok(()),
        () = ended(request, contents.id) => (request.offer_ended(), false),
        left = call.expect(Message::done) => match left {
            Ok(_) => {
                let text = format!("the consumer gave up request {:?}", request.name());
                (Error::new(ErrorKind::Cancelled, text).with_peer(&link.peer.name), true)
            }
            Err(error) => (error, link.is_lost()),
        },
    };
    request.update(|state| {
        let offer = state.offered(contents.id)?;
        let at = offer
            .holders
            .iter()
            .position(|it| Arc::ptr_eq(it, &holder))?;
        offer.holders.remove(at);
        let counts = has_gone && offer.consumers <= MAX_GONE;
        counts.then(|| offer.gone.insert(link.incarnation, error.clone()))
    });
    Err(error)
}

/// Tells a consumer that waits for pushes if the request is aborted here.
pub(super) async fn watch(node: &Node, mut call: Call, key: &str) {
    if let Ok(request) = node.requests.enter(key)
        && let Err(error) = request.unless_aborted(call.during::<()>(pending())).await
    {
        call.refuse(error);
    }
}

/// Waits for an offer to be made, and to have room for a consumer if it ever will.
async fn offered(request: &Request) -> Result<Arc<Contents>> {
    let offered = request.until(|state| {
        let offer = match state.offer.get()? {
            Ok(offer) => offer,
            Err(error) => return Some(Err(error)),
        };
        match offer.outcome() {
            Some(_) => Some(Err(request.offer_ended())),
            None if offer.is_served() => None,
            None => Some(Ok(offer.contents.clone())),
        }
    });
    offered.await
}

async fn ended(request: &Request, id: u64) {
    let ended = request.until(|state| match &state.offer {
        Phase::Open(offer) if offer.contents.id == id => None,
        _ => Some(()),
    });
    ended.await
}

impl Contents {
    fn terms(&self) -> Terms {
        let count = |group: &Option<OfferedBlocks>| group.as_ref().map_or(0, |it| it.ids.len());
        Terms {
            offer: self.id,
            payload: self.payload.clone(),
            blocks: self.groups.iter().map(count).collect(),
        }
    }

    fn grant(&self, picks: &[Pick]) -> Result<Grant> {
        let mut total = 0;
        let granted = picks.iter().map(|pick| {
            let (blocks, extent) = match self.groups.get(pick.group) {
                Some(Some(offered)) => (offered.pick(&pick.which)?, offered.extent.clone()),
                _ => ([].into(), KvExtent::NONE),
            };
            total += blocks.len();
            at_most("the number of blocks", total, MAX_TRANSFER_BLOCKS)?;
            Ok(Granted { blocks, extent })
        });
        Ok(Grant {
            offer: self.id,
            groups: granted.collect::<Result<_>>()?,
        })
    }
}

impl OfferedBlocks {
    fn pick(&self, which: &Which) -> Result<Arc<[u32]>> {
        let wanted = match which {
            Which::All => return Ok(self.ids.clone()),
            Which::Positions(range) => {
                return self.ids.get(range.clone()).map(Arc::from).ok_or_else(|| {
                    let count = self.ids.len();
                    let text = format!("blocks {range:?} are not within an offer of {count}");
                    Error::new(ErrorKind::OutOfRange, text)
                });
            }
            Which::Ids(ids) => ids,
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
            None => Ok(wanted.clone()),
        }
    }
}
