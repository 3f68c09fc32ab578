use std::fmt;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::engine::Route;
use super::identity::Identity;
use super::link::Link;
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
    /// Dropping the last of these hangs up and stops redialling.
    pub(super) _dialling: Option<Arc<oneshot::Sender<()>>>,
}

impl Peer {
    /// What the peer says of itself, or `None` while it is not connected.
    pub fn identity(&self) -> Option<Identity> {
        self.links.read(newest).map(|link| link.peer.clone())
    }

    /// How blocks come from the peer, or `None` while it is not connected.
    pub fn route(&self) -> Option<Route> {
        self.links.read(newest).map(|link| link.route.clone())
    }

    /// Waits until the peer is connected. Fails only if the exchange shuts down. Cancel safe.
    pub async fn connected(&self) -> Result<Identity> {
        tokio::select! {
            link = self.link() => Ok(link.peer.clone()),
            error = self.node.closed() => Err(error),
        }
    }

    /// Waits until the connection that is live at this call ends, idle or not, and says why. It is
    /// ready at once if there is none. Cancel safe.
    pub fn lost(&self) -> impl Future<Output = Error> + Send + use<> {
        let link = self.links.read(newest).ok_or_else(|| {
            Error::new(ErrorKind::PeerLost, "not connected").with_peer(self.links.name())
        });
        async move {
            match link {
                Ok(link) => link.lost().await,
                Err(error) => error,
            }
        }
    }

    /// Waits for a live link.
    pub(super) async fn link(&self) -> Arc<Link> {
        self.links.until(newest).await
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
        let state = self.links.read(newest).map_or(" (not connected)", |_| "");
        format!("{}{state}", self.links.name().escape_debug())
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({})", self.describe())
    }
}

pub(super) fn newest(links: &Links) -> Option<Arc<Link>> {
    links.iter().rfind(|link| !link.is_lost()).cloned()
}
