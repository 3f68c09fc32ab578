use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use memory::engine::random_id;
use proto::Heartbeat;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;

use super::authentication::Authentication;
use super::data_sockets::Tickets;
use super::descriptors::Descriptors;
use super::engine::{AnyPool, DataPlanes, Engine};
use super::exchange::Exchange;
use super::identity::{Applicant, EngineKind, Identity};
use super::list::List;
use super::message::check_credential;
use super::node::{Node, Owner, Settings};
use super::notification_queue::NotificationQueue;
use super::progress::Roster;
use super::request::Requests;
use super::shape::Shape;
use super::watch_map::{OnDrop, WatchMap};
use super::{listener, observe};
use crate::{Error, ErrorKind, Exposed, Place, Pool, Result};

/// The settings of an [`Exchange`].
#[must_use = "nothing starts until `build` is awaited"]
pub struct ExchangeBuilder {
    name: String,
    shapes: Vec<Shape>,
    /// Those of all groups but the first.
    pools: Vec<Arc<dyn AnyPool>>,
    label: Vec<u8>,
    listen: Option<SocketAddr>,
    token: Option<Vec<u8>>,
    allows_anyone: bool,
    settings: Settings,
}

impl Exchange {
    /// Begins an exchange of blocks of `shape`. Peers know it as `name`, which a restarted one
    /// should keep. Replicas may share it, but then [no peer finds them by it](Exchange::peer).
    pub fn builder(name: impl Into<String>, shape: Shape) -> ExchangeBuilder {
        let settings = Settings {
            timeout: Duration::from_secs(30),
            lease: Duration::from_secs(30),
            heartbeat: Heartbeat::DEFAULT,
            max_peers: 1024,
            credential: Vec::new(),
            vet: None,
        };
        ExchangeBuilder {
            name: name.into(),
            shapes: vec![shape],
            pools: Vec::new(),
            label: Vec::new(),
            listen: None,
            token: None,
            allows_anyone: false,
            settings,
        }
    }
}

impl ExchangeBuilder {
    /// Adds a group: layers whose blocks have another shape, in a pool of their own, such as a
    /// sliding window's or a Mamba state. The builder's shape and the pool given to
    /// [`build`](Self::build) are group 0, and further ones count from 1, in the same order on every peer.
    ///
    /// A transfer takes [a lease for each group](super::Leases) that it moves, and knows them by their pools.
    pub fn group<P: Place>(mut self, shape: Shape, pool: &Pool<Exposed, P>) -> Self {
        self.shapes.push(shape);
        self.pools.push(Arc::new(pool.clone()));
        self
    }

    /// Accepts peers on this TCP address. Port 0 picks a free one.
    ///
    /// A peer can read the whole pool. So an address beyond loopback needs a [token](Self::token),
    /// a [`vet`](Self::vet) or [`allow_anyone`](Self::allow_anyone), or `build` is `InvalidInput`.
    pub fn listen(mut self, addr: impl Into<SocketAddr>) -> Self {
        self.listen = Some(addr.into());
        self
    }

    /// A secret that every peer must share, whichever side dials. The default is the variable
    /// `XFERGUARD_TOKEN`, unless that is empty. White space round a token is ignored.
    ///
    /// A client without it is `Refused` before it learns anything. The token is never sent, but
    /// whoever sees a handshake can try guesses against it, so make it long and random.
    pub fn token(mut self, token: impl Into<Vec<u8>>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Does without a [token](Self::token) from peers, so that whoever reaches the port can read
    /// the whole pool. A [`vet`](Self::vet) still applies.
    pub fn allow_anyone(mut self) -> Self {
        self.allows_anyone = true;
        self
    }

    /// The deadline of each handshake, and of each operation that sets none. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How long an offer holds its blocks, and an early notification is kept. The default is 30 s.
    pub fn lease_duration(mut self, duration: Duration) -> Self {
        self.settings.lease = duration;
        self
    }

    /// Sends a heartbeat every `interval`, and counts a peer as lost after `limit` of silence. The
    /// defaults are 1 s and 10 s. Keep `limit` several times every peer's `interval`.
    pub fn heartbeat(mut self, interval: Duration, limit: Duration) -> Self {
        self.settings.heartbeat = Heartbeat { interval, limit };
        self
    }

    /// The most clients at once. Further ones get `LimitReached`. The default is 1,024.
    pub fn max_peers(mut self, max_peers: usize) -> Self {
        self.settings.max_peers = max_peers;
        self
    }

    /// Bytes of the application's own that any client can read once past the [token](Self::token).
    pub fn label(mut self, label: impl Into<Vec<u8>>) -> Self {
        self.label = label.into();
        self
    }

    /// Bytes to show to the servers that this exchange connects to. They are not encrypted.
    pub fn credential(mut self, credential: impl Into<Vec<u8>>) -> Self {
        self.settings.credential = credential.into();
        self
    }

    /// Admits only the clients for which `vet` returns true. The others, and those on which it
    /// panics, are `Refused` before they get any key or address. It must not block.
    pub fn vet(mut self, vet: impl Fn(&Applicant) -> bool + Send + Sync + 'static) -> Self {
        self.settings.vet = Some(Box::new(vet));
        self
    }

    /// Starts the exchange over `pool`, on the current tokio runtime, which needs I/O and timers.
    ///
    /// Admitted peers can read the whole pool. With NIXL, a peer that writes the blocks that this
    /// side asked for (`Path::Served`) gets keys that could write all of it, and is trusted not to.
    pub async fn build<P: Place>(
        self,
        engine: Engine,
        pool: &Pool<Exposed, P>,
    ) -> Result<Exchange<P>> {
        let (listen, settings) = (self.listen, self.settings);
        let identity = Identity {
            name: self.name,
            engine: engine.kind(),
            shapes: List(self.shapes),
            label: self.label,
        };
        identity.check()?;
        let mut pools = self.pools;
        pools.insert(0, Arc::new(pool.clone()));
        let ids: Vec<_> = pools.iter().map(|pool| pool.raw().id()).collect();
        identity.each_group(|group, shape| {
            if ids[..group].contains(&ids[group]) {
                let text = "the pool is another group's too: give each its own";
                return Err(Error::new(ErrorKind::InvalidInput, text));
            }
            shape.check_layout(pools[group].layout())
        })?;
        check_credential(&settings.credential)?;
        let heartbeat = settings.heartbeat;
        (heartbeat.check()).map_err(|text| Error::new(ErrorKind::InvalidInput, text))?;
        let authentication = Authentication::new(self.token.as_deref(), self.allows_anyone)?;
        if let Some(addr) = listen.filter(|_| settings.vet.is_none()) {
            authentication.check_listener(addr)?;
        }
        let runtime = Handle::try_current().map_err(|_| {
            let text = "an exchange must be built inside a tokio runtime";
            Error::new(ErrorKind::Unsupported, text)
        })?;
        let listener = match listen.filter(|_| identity.engine != EngineKind::Test) {
            Some(addr) => Some(listener::bind(addr).await?),
            None => None,
        };
        let mut local_addr = listener.as_ref().and_then(|it| it.local_addr().ok());

        let is_path_forced = engine.is_path_forced();
        let local_ip = listen.map(|addr| addr.ip());
        let planes = DataPlanes::new(engine, &identity.name, pools.clone(), heartbeat, local_ip);
        let planes = planes.await?;

        let node = Arc::new(Node {
            identity,
            incarnation: random_id(),
            authentication,
            settings,
            pools,
            planes,
            is_path_forced,
            descriptors: Descriptors::default(),
            tickets: Tickets::default(),
            requests: Requests::default(),
            operations: Roster::default(),
            notifications: NotificationQueue::new(),
            peers: WatchMap::default(),
            runtime,
            closed: SetOnce::new(),
        });
        node.spawn(watch(node.clone()));
        if let Some(listener) = listener {
            listener::start(&node, listener);
        }
        let owner = Owner(node.clone());
        if let Some((plane, addr)) = node.planes.test().zip(listen) {
            let (addr, arrivals) = plane.listen(addr)?;
            listener::start_in_process(&node, arrivals);
            local_addr = Some(addr);
        }
        Ok(Exchange {
            node: Arc::new(owner),
            pool: pool.clone(),
            local_addr,
        })
    }
}

memory::impl_debug!(
    ExchangeBuilder,
    |it| name = it.name,
    shapes = it.shapes,
    listen = it.listen
);

/// Reports the gauges, and closes the exchange if the runtime drops this task.
fn watch(node: Arc<Node>) -> impl Future<Output = ()> {
    let closing = node.clone();
    let running = OnDrop(move || closing.close());
    async move {
        let _running = running;
        observe::report(&node).await
    }
}
