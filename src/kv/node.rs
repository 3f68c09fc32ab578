//! The state of an exchange, which its handles and its tasks share.

use std::ops::Deref;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use proto::Heartbeat;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::authentication::Authentication;
use super::data_sockets::Tickets;
use super::descriptors::Descriptors;
use super::engine::{AnyPool, DataPlanes};
use super::identity::{Applicant, Identity};
use super::link::Link;
use super::notification_queue::NotificationQueue;
use super::progress::Roster;
use super::request::Requests;
use super::snapshot::Running;
use super::timer::pause;
use super::watch_map::WatchMap;
use crate::{Error, ErrorKind, Leased, Result};

pub(super) struct Node {
    pub identity: Identity,
    /// Tells this exchange from every other, whatever their names.
    pub incarnation: u64,
    pub authentication: Authentication,
    pub settings: Settings,
    /// That of each group.
    pub pools: Vec<Arc<dyn AnyPool>>,
    pub planes: DataPlanes,
    pub is_path_forced: bool,
    pub descriptors: Descriptors,
    pub tickets: Tickets,
    pub requests: Requests,
    pub operations: Roster<Running>,
    pub notifications: NotificationQueue,
    pub peers: WatchMap<Links>,
    pub runtime: Handle,
    pub closed: SetOnce<()>,
}

/// The live links to one peer, newest last.
pub(super) type Links = Vec<Arc<Link>>;

pub(super) type Vet = Box<dyn Fn(&Applicant) -> bool + Send + Sync>;

pub(super) struct Settings {
    pub timeout: Duration,
    pub lease: Duration,
    pub heartbeat: Heartbeat,
    pub max_peers: usize,
    pub credential: Vec<u8>,
    pub vet: Option<Vet>,
}

/// Shared by the user's handles, and closes the node when the last is dropped. Tasks hold only the node.
pub(super) struct Owner(pub Arc<Node>);

impl Node {
    pub fn close(&self) {
        _ = self.closed.set(());
    }

    pub async fn closed(&self) -> Error {
        self.closed.wait().await;
        Error::new(ErrorKind::Closed, "the exchange has shut down")
    }

    /// The oldest live link to each peer, oldest first.
    pub fn links(&self) -> Links {
        let entries = self.peers.entries();
        let mut links: Links = entries.iter().flat_map(|it| it.read(Vec::clone)).collect();
        links.retain(|link| !link.is_lost());
        links.sort_by_key(|link| (link.incarnation, link.connected));
        links.dedup_by_key(|link| link.incarnation);
        links.sort_by_key(|link| link.connected);
        links
    }

    pub fn free_and_leased(&self, group: usize) -> (usize, usize) {
        let (pool, free) = (&self.pools[group], self.pools[group].free_blocks());
        (free, pool.layout().blocks() - free)
    }

    /// The group of each lease. There must be one at least, and no two of the same.
    pub fn groups_of(&self, leases: &[impl Leased]) -> Result<Vec<usize>> {
        let invalid = |text| Err(Error::new(ErrorKind::InvalidInput, text));
        let mut groups = Vec::new();
        for lease in leases {
            match self
                .pools
                .iter()
                .position(|pool| Some(pool.raw().id()) == lease.pool_id())
            {
                None => return invalid("the lease is not from the exchange's pool"),
                Some(group) if groups.contains(&group) => {
                    return invalid("two leases are from one pool: give one for each group");
                }
                Some(group) => groups.push(group),
            }
        }
        if groups.is_empty() {
            return invalid("there is no lease: to move no blocks, give an empty one");
        }
        Ok(groups)
    }

    /// Runs `work` on the exchange's runtime until it ends or the exchange closes.
    pub fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let node = self.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                () = work => {}
                _ = node.closed() => {}
            }
        });
    }

    /// Runs `work` until `timeout` has passed or the exchange closes. Any executor may poll this.
    pub async fn within<T>(
        &self,
        timeout: Duration,
        what: impl FnOnce() -> String,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = self.in_time(timeout, pin!(work)).await;
        outcome.unwrap_or_else(|| {
            let text = format!("{} within {timeout:?}", what());
            Err(Error::new(ErrorKind::TimedOut, text))
        })
    }

    /// Like `within`, with `None` for a timeout. The caller can still see what `work` waits for.
    pub async fn in_time<T>(
        &self,
        timeout: Duration,
        work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Option<Result<T>> {
        let started = Instant::now();
        // Work that need not wait sets no timer, and other work has sent its first message by then.
        let deadline =
            async { pause(&self.runtime, timeout.saturating_sub(started.elapsed())).await };
        tokio::select! {
            // A runtime that shuts down ends the timer, and closes the exchange.
            biased;
            error = self.closed() => Some(Err(error)),
            result = work => match result {
                // The engine keeps the same deadline, and its error says less.
                Err(error) if error.kind() == ErrorKind::TimedOut && started.elapsed() >= timeout => None,
                result => Some(result),
            },
            true = deadline, if timeout != Duration::MAX => None,
        }
    }
}

impl Deref for Owner {
    type Target = Arc<Node>;

    fn deref(&self) -> &Arc<Node> {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}
