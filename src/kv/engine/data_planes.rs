//! An exchange's engines. It mostly has one, whose TCP goes through the exchange's own port.
//!
//! A peer whose engine needs ports of its own gets another, on the network that they meet on. UCX
//! opens its ports when an engine starts, and cannot add a device later.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use memory::engine::config::Variables;
use memory::engine::lock;
use proto::Heartbeat;

use super::choice::{Engine, Library};
use super::data_plane::{DataPlane, Meeting};
use super::network::Network;
use super::pool::AnyPool;
use super::test_network::TestPlane;
use crate::kv::blocking;
use crate::kv::message::Contact;
use crate::{Quarantined, Result};

type Start = dyn Fn(&Network) -> Result<DataPlane> + Send + Sync;

pub(in crate::kv) struct DataPlanes {
    /// How the user has chosen the devices, if so. One engine then serves every address.
    choice: Option<String>,
    listens_beyond_loopback: bool,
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
        let mut variables = Variables::default();
        let is_outside = listen.is_some_and(|ip| !ip.to_canonical().is_loopback());
        let test = if let Library::Test(network) = &engine.library {
            engine.check()?;
            Some(TestPlane::new(
                network.clone(),
                name,
                pools.clone(),
                heartbeat.limit,
            )?)
        } else {
            let (engine, name) = (engine.clone(), name.to_owned());
            let load = move || engine.check().and_then(|()| engine.variables(&name));
            variables = blocking::spawn("load the engine", load).await?;
            None
        };
        let choice = match variables.get("NET_DEVICES") {
            _ if !engine.is_own() => Some("the program has made the engine".into()),
            devices => devices.map(|list| format!("UCX_NET_DEVICES={list} is set")),
        };
        if choice.is_none() && listen.is_none() && !variables.is_empty() {
            try_settings(&engine, name, heartbeat).await?;
        }
        let name = name.to_owned();
        let planes = Self {
            choice,
            listens_beyond_loopback: is_outside,
            start: Arc::new(move |network| {
                let listens = listen.is_some();
                DataPlane::start(engine.clone(), network, &name, &pools, heartbeat, listens)
            }),
            starting: Arc::default(),
            running: Arc::default(),
            test,
        };
        match listen {
            _ if planes.test.is_some() => {}
            _ if !planes.shares_port() => _ = planes.on(Network::Unrestricted).await?,
            Some(_) => _ = planes.on(Network::shared_port(is_outside)).await?,
            None => {}
        }
        Ok(planes)
    }

    /// Whether its engine can do without ports of its own.
    pub fn shares_port(&self) -> bool {
        self.choice.is_none()
    }

    pub async fn at(&self, meeting: &Meeting) -> Result<Arc<DataPlane>> {
        let network = match (meeting.shares_port, self.shares_port()) {
            (true, _) => Network::shared_port(self.is_outside(meeting)),
            (false, true) => Network::of(meeting.local)?,
            (false, false) => Network::Unrestricted,
        };
        self.on(network).await
    }

    fn is_outside(&self, meeting: &Meeting) -> bool {
        self.listens_beyond_loopback || !meeting.local.is_loopback()
    }

    /// Which way the engines take and why, for the error if that fails.
    pub fn describe(&self, meeting: &Meeting, ours: &Contact, theirs: &Contact) -> String {
        let Meeting { local, remote, .. } = meeting;
        let start = format!("{local} has reached {remote}, but the engines have not connected");
        if meeting.shares_port {
            return match Network::shared_port(self.is_outside(meeting)) {
                Network::SharedPort { rdma: false } => start,
                _ => format!("{start}; if RDMA fails between the hosts, set UCX_TLS=^ib"),
            };
        }
        let why = self.choice.as_deref();
        let why = why.unwrap_or("the peer has set UCX_NET_DEVICES or made its engine");
        let ports = match (&ours.tcp[..], &theirs.tcp[..]) {
            ("", _) | (_, "") => " (one side has no TCP beyond loopback)".into(),
            (ours, theirs) => format!(" ({ours} here, {theirs} there)"),
        };
        format!(
            "{start}; because {why}, they need a way between their own devices and ports{ports}, \
             which UCX_TCP_PORT_RANGE confines"
        )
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

/// Starts and ends an engine with no pools, so that settings with which a client could reach nobody
/// are refused before it dials.
async fn try_settings(engine: &Engine, name: &str, heartbeat: Heartbeat) -> Result<()> {
    let (engine, name) = (engine.clone(), name.to_owned());
    let start =
        move |network| DataPlane::start(engine.clone(), &network, &name, &[], heartbeat, false);
    let either = move || match Network::shared_port(true) {
        // RDMA may be short of locked memory, which a client on loopback does not need.
        network @ Network::SharedPort { rdma: true } => {
            start(network).or_else(|_| start(Network::shared_port(false)))
        }
        network => start(network),
    };
    let plane = blocking::spawn("start the engine", either).await?;
    plane.shutdown(Duration::MAX).await
}
