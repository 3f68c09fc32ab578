use std::fmt;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::engine::Route;
use super::identity::Identity;
use super::inline;
use super::link::Link;
use super::message::{Message, Purpose};
use super::node::{Links, Owner};
use super::watch_map::Watched;
use crate::{Error, ErrorKind, Result};

/// Another exchange, through all its restarts.
///
/// Operations that are running when it is lost fail with `PeerLost`. Later ones wait, up to their
/// deadline, for it to come back. Clones are handles to the same peer, and keep the exchange open.
#[derive(Clone)]
pub struct Peer {
    pub(super) node: Arc<Owner>,
    pub(super) links: Arc<Watched<Links>>,
    /// The one start of one exchange that this stands for, if it is not just a name or address.
    pub(super) incarnation: Option<u64>,
    /// Dropping the last of these hangs up and stops redialling.
    pub(super) _dialling: Option<Arc<oneshot::Sender<()>>>,
}

impl Peer {
    /// What the peer says of itself, or `None` while it is not connected.
    pub fn identity(&self) -> Option<Identity> {
        self.newest().map(|link| link.peer.clone())
    }

    /// How the engine reads blocks from the peer, or `None` while it is not connected. A small pull
    /// may not need the engine: see [`route_of_pull`](Self::route_of_pull).
    pub fn route(&self) -> Option<Route> {
        self.newest().map(|link| link.route.clone())
    }

    /// How a pull of `bytes` of the first group comes from this peer alone, or `None` while it is
    /// not connected. Up to [`MAX_INLINE_BYTES`](super::MAX_INLINE_BYTES) of host memory come on the
    /// control connection, unless the engine has RDMA or its path is [forced](super::Engine::with_path).
    pub fn route_of_pull(&self, bytes: usize) -> Option<Route> {
        let link = self.newest()?;
        Some(match inline::suits(&self.node, &link, 0..1, bytes) {
            true => Route::inline(),
            false => link.route.clone(),
        })
    }

    /// Waits until the peer is connected. Fails only if the exchange shuts down. Cancel safe.
    pub async fn connected(&self) -> Result<Identity> {
        tokio::select! {
            link = self.links.until(|links| self.live(links).next_back().cloned()) => Ok(link.peer.clone()),
            error = self.node.closed() => Err(error),
        }
    }

    /// Waits until the connection that is live at this call ends, idle or not, and says why. It is
    /// ready at once if there is none. Cancel safe.
    pub fn lost(&self) -> impl Future<Output = Error> + Send + use<> {
        let link = self.newest().ok_or_else(|| {
            Error::new(ErrorKind::PeerLost, "not connected").with_peer(self.links.name())
        });
        async move {
            match link {
                Ok(link) => link.lost().await,
                Err(error) => error,
            }
        }
    }

    /// Waits for a live link. Of two exchanges with this name, the older is either a life that has
    /// ended, whose link will be lost, or a replica, which answers.
    pub(super) async fn link(&self) -> Result<Arc<Link>> {
        loop {
            let (link, namesake) = self.links.until(|links| self.candidates(links)).await;
            let Some(namesake) = namesake else {
                return Ok(link);
            };
            let probe = async |link: Arc<Link>| link.ask("", Purpose::Probe, Message::end).await;
            if tokio::try_join!(probe(link), probe(namesake)).is_ok() {
                let text = format!(
                    "several connected exchanges are called {:?}: give each its own name, or answer one through `Exchange::sender`",
                    self.links.name()
                );
                return Err(Error::new(ErrorKind::Busy, text));
            }
        }
    }

    /// What `link` would give without waiting.
    pub(super) fn link_now(&self) -> Option<Arc<Link>> {
        let (link, namesake) = self.links.read(|links| self.candidates(links))?;
        namesake.is_none().then_some(link)
    }

    /// A handle to one incarnation alone.
    pub(super) fn only(&self, incarnation: u64) -> Self {
        Self {
            incarnation: Some(incarnation),
            ..self.clone()
        }
    }

    /// The newest link, and one to another exchange if there is any.
    fn candidates(&self, links: &Links) -> Option<(Arc<Link>, Option<Arc<Link>>)> {
        let mut live = self.live(links);
        let link = live.next_back()?.clone();
        let namesake = live.rfind(|other| other.incarnation != link.incarnation);
        Some((link, namesake.cloned()))
    }

    fn newest(&self) -> Option<Arc<Link>> {
        self.links
            .read(|links| self.live(links).next_back().cloned())
    }

    fn live<'a>(
        &self,
        links: &'a Links,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Link>> + use<'a> {
        let only = self.incarnation;
        let is_meant = move |link: &Link| only.is_none_or(|only| only == link.incarnation);
        links
            .iter()
            .filter(move |link| !link.is_lost() && is_meant(link))
    }

    pub(super) fn check_belongs_to(&self, node: &Arc<Owner>) -> Result<()> {
        if !Arc::ptr_eq(node, &self.node) {
            let text = "the peer belongs to another exchange";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(())
    }

    /// Names the peer for a timeout's message.
    pub(super) fn describe(&self) -> String {
        let state = self.newest().map_or(" (not connected)", |_| "");
        format!("{}{state}", self.links.name().escape_debug())
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({})", self.describe())
    }
}
