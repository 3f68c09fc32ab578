//! An exchange's engines: one for each network that it listens on or dials into.
//!
//! UCX opens its ports when an engine starts, and cannot add a device later. So an engine starts
//! only when an address says which devices it needs.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use memory::engine::lock;
use proto::Heartbeat;

use super::choice::{Engine, Library};
use super::data_plane::DataPlane;
use super::network::Network;
use super::pool::AnyPool;
use super::test_network::TestPlane;
use crate::kv::blocking;
use crate::{Quarantined, Result};

type Start = dyn Fn(&Network) -> Result<DataPlane> + Send + Sync;

pub(in crate::kv) struct DataPlanes {
    /// Whether the user has chosen the devices, so that one engine serves every address.
    is_unrestricted: bool,
    start: Arc<Start>,
    /// Held until an engine has started, even if its caller gives up.
    starting: Arc<tokio::sync::Mutex<()>>,
    running: Arc<Mutex<HashMap<Network, Arc<DataPlane>>>>,
    /// On a test network, this stands for them all.
    test: Option<TestPlane>,
}

impl DataPlanes {
    /// Starts the first engine, unless it depends on whom the exchange will dial.
    pub async fn new(
        engine: Engine,
        name: &str,
        pools: Vec<Arc<dyn AnyPool>>,
        heartbeat: Heartbeat,
        listen: Option<IpAddr>,
    ) -> Result<Self> {
        let is_unrestricted = !engine.is_own()
            || std::env::var_os("UCX_NET_DEVICES").is_some()
            || listen.is_some_and(|ip| ip.to_canonical().is_unspecified());
        let test = if let Library::Test(network) = &engine.library {
            engine.check()?;
            Some(TestPlane::new(
                network.clone(),
                name,
                pools.clone(),
                heartbeat.limit,
            )?)
        } else {
            let checked = engine.clone();
            blocking::spawn("load the engine", move || checked.check()).await?;
            None
        };
        let name = name.to_owned();
        let planes = Self {
            is_unrestricted,
            start: Arc::new(move |network| {
                DataPlane::start(engine.clone(), network, &name, &pools, heartbeat)
            }),
            starting: Arc::default(),
            running: Arc::default(),
            test,
        };
        match listen {
            _ if planes.test.is_some() => {}
            Some(local) => _ = planes.at(local).await?,
            None if is_unrestricted => _ = planes.on(Network::Unrestricted).await?,
            None => {}
        }
        Ok(planes)
    }

    /// The engine for a connection whose end here has the address `local`.
    pub async fn at(&self, local: IpAddr) -> Result<Arc<DataPlane>> {
        match self.is_unrestricted {
            true => self.on(Network::Unrestricted).await,
            false => self.on(Network::of(local)?).await,
        }
    }

    pub fn test(&self) -> Option<&TestPlane> {
        self.test.as_ref()
    }

    pub fn quarantined(&self) -> Quarantined {
        self.all().iter().map(|plane| plane.quarantined()).sum()
    }

    pub async fn shutdown(&self, timeout: Duration) -> Result<()> {
        let planes = self.all();
        let outcomes = join_all(planes.iter().map(|plane| plane.shutdown(timeout))).await;
        outcomes.into_iter().collect()
    }

    async fn on(&self, network: Network) -> Result<Arc<DataPlane>> {
        let find = || lock(&self.running).get(&network).cloned();
        if let Some(plane) = find() {
            return Ok(plane);
        }
        let starting = self.starting.clone().lock_owned().await;
        if let Some(plane) = find() {
            return Ok(plane);
        }
        let (start, running) = (self.start.clone(), self.running.clone());
        // Starting a library and registering memory take up to seconds.
        let started = blocking::spawn("start the engine", move || {
            let _starting = starting;
            let plane = Arc::new(start(&network)?);
            lock(&running).insert(network, plane.clone());
            Ok(plane)
        });
        started.await
    }

    fn all(&self) -> Vec<Arc<DataPlane>> {
        lock(&self.running).values().cloned().collect()
    }
}
