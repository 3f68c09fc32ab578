use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::connection;
use super::fetch::Target;
use super::hold::Hold;
use super::identity::Identity;
use super::leases::Leases;
use super::node::Owner;
use super::notification_queue::Notification;
use super::notify::Notifications;
use super::offer::Offer;
use super::operation::Scope;
use super::peer::Peer;
use super::progress::enumerate;
use super::pull::Pull;
use super::push::Push;
use super::receive::Receive;
use super::snapshot::{OperationKind, Snapshot};
use super::watch_map::Watched;
use crate::{
    ErrorKind, Exposed, Host, Lease, Leased, Place, Pool, Quarantined, Result, SharedLease,
};

/// One process's end of the exchange: a pool, an engine and any number of peers.
///
/// Clones are handles to the same exchange. It closes, without blocking, when the last handle,
/// [`Peer`] and operation have gone or its tokio runtime shuts down.
///
/// Operations move whole blocks, or the layers and heads that they name. Nothing outside the window
/// of an offered or pushed lease is moved. The window of a lease that is being filled is ignored.
pub struct Exchange<P: Place = Host> {
    pub(super) node: Arc<Owner>,
    pub(super) pool: Pool<Exposed, P>,
    pub(super) local_addr: Option<SocketAddr>,
}

impl<P: Place> Exchange<P> {
    /// What this exchange tells its peers.
    pub fn identity(&self) -> &Identity {
        &self.node.identity
    }

    /// The pool of the first group, to lease blocks from.
    pub fn pool(&self) -> &Pool<Exposed, P> {
        &self.pool
    }

    /// Where the exchange [listens](super::ExchangeBuilder::listen), if it does.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// Connects to the exchange that listens at `addr`, a `host:port`, within the exchange's timeout.
    /// A shape or engine that differs is a `Mismatch` that names the field.
    ///
    /// From then on the address is dialled again whenever the connection is lost, until the last
    /// clone of the [`Peer`] is dropped, which hangs up. Cancel safe.
    pub async fn connect(&self, addr: impl ToString) -> Result<Peer> {
        let links = Watched::detached(addr.to_string());
        let ((dialling, hung_up), (first, connected)) = (oneshot::channel(), oneshot::channel());
        let dial = connection::dial(self.node.0.clone(), links.clone(), first);
        self.node.spawn(async move {
            tokio::select! {
                biased;
                () = dial => {}
                _ = hung_up => {}
            }
        });
        match connected.await {
            Ok(outcome) => outcome.map(|()| Peer {
                node: self.node.clone(),
                links,
                incarnation: None,
                _dialling: Some(Arc::new(dialling)),
            }),
            Err(_) => Err(self.node.closed().await),
        }
    }

    /// The peer called `name`, whichever side connects, and whether or not it has yet.
    ///
    /// While several connected exchanges have that name, operations towards it are `Busy`.
    pub fn peer(&self, name: &str) -> Peer {
        Peer {
            node: self.node.clone(),
            links: self.node.peers.enter(name),
            incarnation: None,
            _dialling: None,
        }
    }

    /// The very exchange that sent `notification`: not a replica with its name, nor its next start.
    pub fn sender(&self, notification: &Notification) -> Peer {
        let named = self.peer(notification.sender());
        named.only(notification.incarnation)
    }

    /// The peers that are connected now, in no order.
    pub fn peers(&self) -> Vec<Identity> {
        let links = self.node.links();
        links.iter().map(|link| link.peer.clone()).collect()
    }

    /// Lists the pools' blocks, the peers, and the offers, transfers and other operations that are
    /// running, with their ages and what they wait for. Work goes on meanwhile, so its parts may be
    /// of slightly different moments.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.node)
    }

    /// Offers `blocks` under `key` until its consumers have pulled them. Only the whole layers and
    /// heads in their window are offered, and it is `OutOfRange` if those are no range.
    ///
    /// It fails with `TimedOut` when the lease time expires with nobody [holding](Self::hold) it, and `Cancelled` on an abort; dropping it
    /// withdraws the offer. The blocks are let go at once in every case: a pull that is still
    /// reading them then fails, and never yields their next contents.
    pub fn offer(&self, key: &str, blocks: impl Leases<SharedLease<Exposed, P>>) -> Offer<P> {
        Offer::new(self.scope(OperationKind::Offer, key), blocks.into_leases())
    }

    /// Waits for `producers` to offer `key`, and yields the offer's payload and size without
    /// reserving anything. The offer then does not expire until the result is dropped.
    ///
    /// Every producer must be connected, and those that share layers and heads with this side must
    /// all offer. A hold that fails or is dropped while it waits leaves their offers as they were.
    pub fn hold<'a>(&self, producers: impl IntoIterator<Item = &'a Peer>, key: &str) -> Hold {
        Hold {
            scope: self.scope(OperationKind::Hold, key),
            producers: producers.into_iter().cloned().collect(),
        }
    }

    /// Fills `blocks` from what `producers` offer under `key`, waiting for an offer not yet made.
    ///
    /// Each producer supplies the layers and heads that it offers and this side wants. Unless they
    /// supply all between them, the pull is a `Mismatch`.
    /// An offer that has ended is `Stale`. After a failure, or if the future is
    /// dropped, the blocks come back only when every read into them has settled, and the offer stays
    /// open for another try.
    pub fn pull<'a, B: Leases<Lease<Exposed, P>>>(
        &self,
        producers: impl IntoIterator<Item = &'a Peer>,
        key: &str,
        blocks: B,
    ) -> Pull<P, B> {
        let target = Target::new(self.scope(OperationKind::Pull, key), blocks);
        Pull::new(target, producers.into_iter().cloned().collect(), None)
    }

    /// Sends layers of `blocks` into the blocks that `consumer` [reserves](Self::receive) under
    /// `key`, and yields `blocks` when they have arrived. Only the layers and heads that both sides hold are sent.
    ///
    /// With [`at`](Push::at), `blocks` are one chunk of the request. Each group has its own pushes.
    ///
    /// Pushes of different layers or chunks may run at once, from clones of a shared lease or pieces of a
    /// split one; layers or heads outside the window of `blocks` are `OutOfRange`. A second push of a
    /// layer is `Busy`. Dropping a push that the consumer has begun to read fails its reservation.
    pub fn push<B: Leased>(&self, consumer: &Peer, key: &str, blocks: B) -> Push<B> {
        Push::new(self.scope(OperationKind::Push, key), consumer, blocks)
    }

    /// Reserves `blocks` for pushes under `key`, and yields them when every layer of every head has
    /// arrived, from however many producers. With [`at`](Receive::at), pushed blocks before that position are skipped.
    ///
    /// After a failure, or if the future is dropped, further pushes are `Stale` and the blocks come
    /// back only when nothing can land in them any more.
    pub fn receive<B: Leases<Lease<Exposed, P>>>(&self, key: &str, blocks: B) -> Receive<P, B> {
        Receive::new(Target::new(self.scope(OperationKind::Receive, key), blocks))
    }

    /// Waits for `count` [notifications](Peer::notify) under `key`, those that came early included.
    ///
    /// Cancel safe: a wait that is dropped or times out takes none.
    pub fn notifications(&self, key: &str, count: usize) -> Notifications {
        let scope = self.scope(OperationKind::Notifications, key);
        Notifications { scope, count }
    }

    /// Fails this side's operations under `key` with `Cancelled`, those that start later included,
    /// and the pulls and pushes that peers direct at them. Consumers that hold or are
    /// receiving the request hear of it. A producer's offer stays open for its
    /// other consumers: [`Peer::abort`] ends that too.
    pub fn abort(&self, key: &str) -> Result<()> {
        self.node.requests.abort(key)
    }

    /// The blocks of failed transfers that the engine has not let go of yet.
    pub fn quarantined(&self) -> Quarantined {
        self.node.planes.quarantined()
    }

    /// Closes the exchange for all its handles, and waits up to `timeout` for peers to let go of the
    /// pool. An [`Engine`](super::Engine) that the exchange started itself is shut down too.
    ///
    /// If the future is dropped or times out, the rest happens in the background.
    pub async fn shutdown(&self, timeout: Duration) -> Result<()> {
        let links = self.node.links();
        self.node.close();
        match self.node.planes.shutdown(timeout).await {
            Err(error) if error.kind() == ErrorKind::TimedOut && !links.is_empty() => {
                let peers = enumerate(links.iter(), |link| link.peer.describe());
                Err(error.context(format_args!("while leaving {peers}")))
            }
            outcome => outcome,
        }
    }

    fn scope(&self, kind: OperationKind, key: &str) -> Scope {
        Scope::new(&self.node, kind, key)
    }
}

impl<P: Place> Clone for Exchange<P> {
    fn clone(&self) -> Self {
        Self {
            node: self.node.clone(),
            pool: self.pool.clone(),
            local_addr: self.local_addr,
        }
    }
}

memory::impl_debug!(Exchange<P: Place>, |it| identity = it.identity(), local_addr = it.local_addr);
