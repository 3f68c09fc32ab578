//! An engine and a network within one process, for tests.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use memory::engine::lock;
use tokio::io::DuplexStream;
use tokio::sync::mpsc;

use super::pool::AnyPool;
use super::test_wire::{Faults, TestHost, TestWire};
use crate::kv::watch_map::Watched;
use crate::{Error, ErrorKind, Location, Result};

/// A network within this process, on which to test a scheduler. Exchanges whose
/// [`Engine`](super::Engine) is made [from](From) it load no library and open no socket, so they run
/// under tokio's paused clock. They have host memory only.
///
/// They listen and connect as usual, at addresses that exist only here. A fault names an exchange,
/// and applies to every one of that name. Clones are handles to the same network.
///
/// ```
/// use xferguard::kv::{Exchange, Shape, TestNetwork};
/// use xferguard::{ErrorKind, Pool};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> xferguard::Result<()> {
/// let (network, shape) = (TestNetwork::new(), Shape::opaque(64));
/// let pool = || Pool::exposed(shape.layout(8));
/// let prefill = Exchange::builder("prefill", shape.clone()).listen(([127, 0, 0, 1], 7000));
/// let _prefill = prefill.build(network.clone().into(), &pool()?).await?;
/// let decode = Exchange::builder("decode", shape.clone());
/// let decode = decode.build(network.clone().into(), &pool()?).await?;
/// let peer = decode.connect("127.0.0.1:7000").await?;
///
/// network.partition("prefill");
/// assert_eq!(peer.lost().await.kind(), ErrorKind::PeerLost); // after 10 s of tokio's clock
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct TestNetwork {
    listeners: Arc<Mutex<HashMap<SocketAddr, Listener>>>,
    faults: Arc<Watched<HashMap<String, Faults>>>,
}

/// One exchange's place on a network.
pub(in crate::kv) struct TestPlane {
    network: TestNetwork,
    host: Arc<TestHost>,
}

/// One end of a connection: the control stream, and the way to the other end's pools.
pub(in crate::kv) type TestConnection = (DuplexStream, Arc<TestWire>);

type Listener = (Arc<TestHost>, mpsc::UnboundedSender<TestConnection>);

impl TestNetwork {
    /// A network with nobody on it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Breaks the connections that `name` has now. Whoever dialled them dials again.
    pub fn disconnect(&self, name: &str) {
        self.change(name, |faults| faults.disconnects += 1);
    }

    /// Holds up all messages and reads to and from `name`, which to its peers is a freeze.
    pub fn partition(&self, name: &str) {
        self.change(name, |faults| faults.is_partitioned = true);
    }

    /// Ends a [partition](Self::partition).
    pub fn heal(&self, name: &str) {
        self.change(name, |faults| faults.is_partitioned = false);
    }

    /// Fails the next `count` reads that `name` makes, as `Native`, after half of their bytes.
    pub fn fail_reads(&self, name: &str, count: usize) {
        self.change(name, |faults| faults.failing_reads = count);
    }

    /// Has each read that `name` starts from now on take `time`. The default is none.
    pub fn delay_reads(&self, name: &str, time: Duration) {
        self.change(name, |faults| faults.read_time = time);
    }

    fn change(&self, name: &str, change: impl FnOnce(&mut Faults)) {
        self.faults
            .update(|all| change(all.entry(name.into()).or_default()));
    }
}

memory::impl_debug!(TestNetwork);

impl TestPlane {
    pub(super) fn new(
        network: TestNetwork,
        name: &str,
        pools: Vec<Arc<dyn AnyPool>>,
        patience: Duration,
    ) -> Result<Self> {
        if pools
            .iter()
            .any(|pool| pool.raw().location() != Location::Host)
        {
            let text = "a test network moves host memory only";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let host = Arc::new(TestHost {
            name: name.into(),
            pools,
            patience,
            faults: network.faults.clone(),
        });
        Ok(Self { network, host })
    }

    /// The address is taken until the receiver is dropped.
    pub fn listen(
        &self,
        mut addr: SocketAddr,
    ) -> Result<(SocketAddr, mpsc::UnboundedReceiver<TestConnection>)> {
        let mut listeners = lock(&self.network.listeners);
        listeners.retain(|_, (_, arrivals)| !arrivals.is_closed());
        if addr.port() == 0 {
            let is_free = |port: &u16| listeners.keys().all(|it| it.port() != *port);
            addr.set_port((1..=u16::MAX).rfind(is_free).unwrap_or(u16::MAX));
        }
        if listeners
            .keys()
            .any(|&it| meets(it, addr) || meets(addr, it))
        {
            let text = format!("cannot listen on {addr}: it is in use on the test network");
            return Err(Error::new(ErrorKind::Busy, text));
        }
        let (sender, arrivals) = mpsc::unbounded_channel();
        listeners.insert(addr, (self.host.clone(), sender));
        Ok((addr, arrivals))
    }

    pub fn dial(&self, addr: &str) -> Result<TestConnection> {
        let Ok(addr) = addr.parse() else {
            let text = "a test network has no host names: give an IP address and a port";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        };
        let listeners = lock(&self.network.listeners).clone();
        let mut reached = listeners.into_iter().filter(|&(at, _)| meets(at, addr));
        let connected = reached.find_map(|(_, (server, arrivals))| {
            let [ours, theirs] = TestWire::connect(self.host.clone(), server);
            arrivals.send(theirs).ok().map(|()| ours)
        });
        let text = "cannot connect: nothing listens there on the test network";
        connected.ok_or_else(|| Error::new(ErrorKind::Refused, text))
    }
}

fn meets(listener: SocketAddr, addr: SocketAddr) -> bool {
    listener == addr || (listener.ip().is_unspecified() && listener.port() == addr.port())
}
