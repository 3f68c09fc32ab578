//! Reading a peer's blocks, which is how both a pull and a push move data.
//!
//! The side that owns the destination always does the reading. A peer writes only what a read
//! of this side's asked for, so blocks are free again as soon as this side's engine has let go of them.
//! A producer may reuse its blocks at any time, so a read counts only once the producer has confirmed,
//! afterwards, that it still held them.

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::extent::KvExtent;
use super::leases::Leases;
use super::link::Call;
use super::list::List;
use super::message::{Message, Moved};
use super::operation::Scope;
use super::portion::{Portion, Portions};
use super::progress::enumerate;
use super::unsettled::Unsettled;
use super::{inline, observe};
use crate::{Error, Exposed, Failure, Lease, Leased, Place, Result, Split};

pub(super) type Filled<B> = Result<B, Failure<B>>;

/// Leases that are being filled, and with what. `B` is the form in which they came.
pub(super) struct Target<P: Place, B> {
    pub scope: Scope,
    pub portions: Portions,
    splits: Vec<Split<Exposed, P>>,
    unsettled: Unsettled<P>,
    form: PhantomData<fn() -> B>,
}

/// Some layers and heads of a peer's blocks `ids`, for the blocks from `first` on of one lease.
pub(super) struct Fetch {
    pub lease: usize,
    pub first: usize,
    pub ids: Arc<[u32]>,
    pub extent: KvExtent,
}

impl<P: Place, B: Leases<Lease<Exposed, P>>> Target<P, B> {
    pub fn new(scope: Scope, leases: B) -> Self {
        let leases = leases.into_leases();
        Self {
            portions: Portions::new(&scope.node, &leases),
            scope,
            splits: leases.into_iter().map(Lease::split).collect(),
            unsettled: Unsettled::new(),
            form: PhantomData,
        }
    }

    pub fn checked(&self) -> Result<&[Portion]> {
        self.portions.checked(&self.scope.node)
    }

    /// Reads blocks that the call's peer holds ready.
    pub async fn fetch(&self, mut call: Call, fetches: Vec<Fetch>) -> Result<()> {
        let (link, progress) = (call.link().clone(), &self.scope.progress);
        let (from, fetches) = (link.clone(), Arc::<[Fetch]>::from(fetches));
        let parts = fetches.clone();
        let reading = progress.read(move || {
            let parts = enumerate(parts.iter(), |part| part.extent.to_string());
            let (peer, route) = (from.describe(), from.route.transport());
            format!("the read of {parts} from {peer} over {route}")
        });
        let read = call.during(async {
            let portions = self.checked()?;
            let (channel, _moving) = (link.channel()?, link.silence.excuse());
            let reads = fetches.iter().map(|fetch| async {
                let Portion { group, blocks, .. } = portions[fetch.lease];
                let shape = &self.scope.node.identity.shapes[group];
                let (block, count) = (shape.bytes(&fetch.extent), fetch.ids.len());
                let mut window = shape.window(&fetch.extent)?;
                if count != blocks {
                    window = window.bytes(fetch.first * block..(fetch.first + count) * block);
                }
                let piece = self.splits[fetch.lease].piece(window)?;
                let window = link.peer.shapes[group].window(&fetch.extent)?;
                let read = channel.read(group, piece, &fetch.ids, window, self.scope.timeout)?;
                self.unsettled.run(read).await?;
                Ok::<_, Error>((link.ways[group], (count * block) as u64))
            });
            try_join_all(reads).await
        });
        let mut reads = Vec::<Moved>::new();
        match read.await {
            Ok(parts) => {
                for (way, bytes) in parts {
                    match reads.iter_mut().find(|read| read.way == way) {
                        Some(read) => read.bytes += bytes,
                        None => reads.push(Moved { way, bytes }),
                    }
                }
            }
            Err(error) => {
                // If the engine's deadline came first, the timeout still says what it waited for.
                std::mem::forget(reading);
                return Err(call.refuse(error));
            }
        }
        drop(reading);
        let _waiting = progress.wait(move || format!("{} to confirm the read", link.describe()));
        call.send(Message::Done(List(reads.clone())));
        call.confirmed().await?;
        observe::moved(self.scope.kind, progress, &reads);
        Ok(())
    }

    /// The bytes that one lease takes.
    pub fn bytes(&self, portion: &Portion) -> usize {
        portion.blocks * self.scope.node.identity.shapes[portion.group].bytes(&portion.extent)
    }

    /// Fills the leases with bytes that came inline, and tells the call's peer.
    pub async fn fill(&self, call: Call, bytes: &[u8]) -> Result<()> {
        let (scope, portions, mut rest) = (&self.scope, self.checked()?, bytes);
        if bytes.len() != portions.iter().map(|it| self.bytes(it)).sum::<usize>() {
            let error = call.link().violation();
            return Err(call.refuse(error));
        }
        for (portion, split) in portions.iter().zip(&self.splits) {
            let shape = &scope.node.identity.shapes[portion.group];
            let piece = split.piece(shape.window(&portion.extent)?)?;
            scope.ready(piece.ready()).await?;
            let its;
            (its, rest) = rest.split_at(self.bytes(portion));
            inline::scatter(piece, its)?;
        }
        call.confirm().await;
        observe::moved(scope.kind, &scope.progress, &[Moved::inline(bytes.len())]);
        Ok(())
    }

    /// Reports an error at once, and gives the leases back once every read has settled.
    pub async fn finish(self, outcome: Result<()>) -> Filled<B> {
        let (splits, unsettled) = (self.splits, self.unsettled);
        let joined = async {
            let mut leases = Vec::new();
            for split in splits {
                leases.push(split.join().await);
            }
            B::from_leases(leases)
        };
        match outcome {
            Ok(()) => Ok(joined.await),
            Err(error) => Err(Failure::settling_or_lost(error, async move {
                unsettled.settled().await?;
                Some(joined.await)
            })),
        }
    }
}
