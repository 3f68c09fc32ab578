//! What an exchange is doing at one moment.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::engine::Route;
use super::identity::Identity;
use super::node::Node;
use super::progress::Progress;

/// An exchange's pools, peers and operations. See [`Exchange::snapshot`](super::Exchange::snapshot).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// One for each group.
    pub pools: Vec<PoolStatus>,
    /// The connected peers, oldest first.
    pub peers: Vec<PeerStatus>,
    /// The offers, transfers and other operations that have started and not ended, oldest first.
    pub operations: Vec<OperationStatus>,
}

/// The blocks of one pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Those that no lease holds.
    pub free: usize,
    /// All the others, the offered ones included.
    pub leased: usize,
    /// Those in an open offer. A block in several counts once.
    pub offered: usize,
}

/// A connected peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerStatus {
    /// What it says of itself.
    pub identity: Identity,
    /// How blocks come from it.
    pub route: Route,
    /// The time since it connected.
    pub age: Duration,
    /// How many of its operations wait here for an offer, a reservation or room for a notification.
    pub waiting: usize,
}

/// An operation that is running.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperationStatus {
    /// Which call made it.
    pub kind: OperationKind,
    /// The key of its request.
    pub key: String,
    /// The blocks in its leases.
    pub blocks: usize,
    /// The bytes of the reads that it has completed.
    pub bytes: u64,
    /// The time since it started.
    pub age: Duration,
    /// Whether it knows that its blocks are being read. A push learns that only afterwards.
    pub is_moving: bool,
    /// What it waits for, as its timeout would say: one line of text for people.
    pub waiting_for: String,
}

/// The call that made an operation. It is displayed as in the metrics' label `operation`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OperationKind {
    /// [`Exchange::offer`](super::Exchange::offer).
    Offer,
    /// [`Exchange::hold`](super::Exchange::hold), until it has the offer.
    Hold,
    /// [`Exchange::pull`](super::Exchange::pull).
    Pull,
    /// [`Exchange::push`](super::Exchange::push).
    Push,
    /// [`Exchange::receive`](super::Exchange::receive).
    Receive,
    /// [`Peer::notify`](super::Peer::notify) or [`Peer::abort`](super::Peer::abort).
    Signal,
    /// [`Exchange::notifications`](super::Exchange::notifications).
    Notifications,
}

/// An operation in its exchange's list.
#[derive(Clone)]
pub(super) struct Running {
    pub kind: OperationKind,
    pub key: Arc<str>,
    pub blocks: usize,
    pub started: Instant,
    pub progress: Arc<Progress>,
}

impl Snapshot {
    pub(super) fn of(node: &Node) -> Self {
        let pools = (0..node.pools.len()).map(|group| {
            let (free, leased) = node.free_and_leased(group);
            PoolStatus {
                free,
                leased,
                offered: node.requests.offered_blocks(group),
            }
        });
        let peers = node.links().into_iter().map(|link| PeerStatus {
            identity: link.peer.clone(),
            route: link.route.clone(),
            age: link.connected.elapsed(),
            waiting: link.parked(),
        });
        let status = |it: Running| OperationStatus {
            kind: it.kind,
            key: it.key.to_string(),
            blocks: it.blocks,
            bytes: it.progress.bytes(),
            age: it.started.elapsed(),
            is_moving: it.progress.is_moving(),
            waiting_for: it.progress.waiting_for(),
        };
        Self {
            pools: pools.collect(),
            peers: peers.collect(),
            operations: node.operations.items().into_iter().map(status).collect(),
        }
    }
}

impl OperationKind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Offer => "offer",
            Self::Hold => "hold",
            Self::Pull => "pull",
            Self::Push => "push",
            Self::Receive => "receive",
            Self::Signal => "signal",
            Self::Notifications => "notifications",
        }
    }
}

impl fmt::Display for OperationKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
