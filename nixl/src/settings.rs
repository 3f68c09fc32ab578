//! An agent's settings.

use std::time::Duration;

use memory::cuda::MappingLifetime;
use memory::engine::{Quarantine, random_id};
use memory::{Error, ErrorKind, Result};
use proto::Heartbeat;

use crate::info::Backend;
use crate::native::{Handles, Lib};
use crate::ucx_options::UcxOptions;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) name: String,
    /// Chosen by `complete`.
    pub(crate) incarnation: u64,
    pub(crate) backends: Vec<Backend>,
    pub(crate) ucx: UcxOptions,
    pub(crate) heartbeat: Heartbeat,
    pub(crate) drain: Duration,
    pub(crate) quarantine: usize,
    pub(crate) max_peers: usize,
    pub(crate) telemetry: bool,
    pub(crate) busy_poll: bool,
    pub(crate) mapping_lifetime: Option<MappingLifetime>,
    /// The threads of the UCX backend's pool, found by `complete`.
    pub(crate) pool_threads: usize,
    pub(crate) adopted: Option<Handles>,
}

/// This backend's handshake carries the sender's own name, and is answered once for each name. So a
/// peer must be loaded under just that name, which no other incarnation may have had, and never unloaded.
pub(crate) const LIBFABRIC: &str = "LIBFABRIC";

/// NIXL gives its thread pool the requests that have this many descriptors, and splits larger ones.
pub(crate) const POOL_DESCRIPTORS: usize = 257;
const MAX_POOL_THREADS: usize = 64;

/// UCX parameters whose other values would hide a peer's death, or close endpoints under transfers.
const FIXED: [(&str, &str); 2] = [
    ("ucx_error_handling_mode", "peer"),
    ("ucx_ep_close_force", "false"),
];

impl Settings {
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            incarnation: 0,
            backends: Vec::new(),
            ucx: UcxOptions::default(),
            heartbeat: Heartbeat::DEFAULT,
            drain: Duration::from_secs(10),
            quarantine: Quarantine::DEFAULT_LIMIT,
            max_peers: 4096,
            telemetry: false,
            busy_poll: false,
            mapping_lifetime: None,
            pool_threads: 0,
            adopted: None,
        }
    }

    /// Describes an agent that exists, and is called `name`.
    pub(crate) fn adopt(
        &mut self,
        handles: Handles,
        name: &str,
        backends: Vec<Backend>,
    ) -> Result<()> {
        let has_lifetime = self.mapping_lifetime == Some(MappingLifetime::Transfer);
        if !self.backends.is_empty() || !self.ucx.given.is_empty() || self.telemetry || has_lifetime
        {
            let text = "an adopted agent has its backends, UCX options, telemetry and mapping lifetime already: set none";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if name != self.name {
            let text = format!("the agent is called {name:?}, not {:?}", self.name);
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        for backend in &backends {
            if backend.name() == LIBFABRIC
                || (backend.name() == "UCX" && pool_threads(backend)? > 0)
            {
                let text = "an agent with LIBFABRIC, or with several UCX workers or threads, cannot be adopted: build it with this crate, and lend it through with_raw";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
        }
        (self.adopted, self.backends) = (Some(handles), backends);
        Ok(())
    }

    /// Checks the settings, and fills in the backends' parameters.
    pub(crate) fn complete(&mut self) -> Result<()> {
        let invalid = |text| Error::new(ErrorKind::InvalidInput, text);
        self.heartbeat.check().map_err(invalid)?;
        if self.heartbeat.interval < Duration::from_millis(1) {
            return Err(invalid("the heartbeat's interval must be at least 1 ms"));
        }
        self.incarnation = random_id();
        if self.backends.is_empty() {
            self.backends.push(Backend::new("UCX"));
        }
        let Some(backend) = self.backends.iter_mut().find(|it| it.name() == "UCX") else {
            return Ok(());
        };
        self.pool_threads = pool_threads(backend)?;
        let split = POOL_DESCRIPTORS.to_string();
        let split = (self.pool_threads > 0).then_some(("split_batch_size", &*split));
        for (key, only) in FIXED.into_iter().chain(split) {
            if backend.parameters().get(key).is_some_and(|it| it != only) {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    format!(
                        "the UCX parameter {key} must be {only}: otherwise the end of a transfer cannot be proved"
                    ),
                ));
            }
        }
        if let Some((key, descriptors)) = split {
            *backend = (backend.clone().parameter(key, descriptors))
                .parameter("num_threads", self.pool_threads.to_string())
                .parameter("num_workers", (self.pool_threads + 1).to_string());
        }
        self.ucx.add(backend.parameters().get("engine_config"))
    }

    /// Gives the UCX backend its options, once NIXL has loaded that plugin.
    pub(crate) fn configure_ucx(&mut self, lib: Lib) -> Result<()> {
        let Some(backend) = self.backends.iter_mut().find(|it| it.name() == "UCX") else {
            return Ok(());
        };
        self.ucx.read(lib);
        if self.adopted.is_none() {
            let config = self.ucx.complete(self.mapping_lifetime)?;
            *backend = backend.clone().parameter("engine_config", config);
        }
        Ok(())
    }

    pub(crate) fn has_ucx(&self) -> bool {
        self.backends.iter().any(|backend| backend.name() == "UCX")
    }

    /// Whether UCX will pin memory for an RDMA device.
    pub(crate) fn uses_verbs(&self) -> bool {
        self.has_ucx() && self.ucx.uses_verbs()
    }

    /// What NIXL calls this agent.
    pub(crate) fn native_name(&self) -> String {
        let mut backends = self.backends.iter().map(Backend::name);
        match backends.find(|&name| name == "UCX" || name == LIBFABRIC) {
            Some(LIBFABRIC) => unique_name(&self.name, self.incarnation),
            _ => self.name.clone(),
        }
    }

    /// Moves the storage backends to settings of their own, if there are others too.
    pub(crate) fn split_off_storage(&mut self) -> Option<Self> {
        let backends = self.backends.iter().cloned();
        let (storage, others): (Vec<_>, Vec<_>) = backends.partition(Backend::is_storage_plugin);
        if storage.is_empty() || others.is_empty() || self.adopted.is_some() {
            return None;
        }
        self.backends = others;
        Some(Self {
            // NIXL names its file of telemetry after the agent.
            name: format!("{}.storage", self.name),
            backends: storage,
            busy_poll: false,
            pool_threads: 0,
            ..self.clone()
        })
    }
}

/// One lock serialises the calls of an agent, so a second worker is of use only with a thread of its
/// own. NIXL would also send each calling thread's notifications through another worker, out of order.
fn pool_threads(ucx: &Backend) -> Result<usize> {
    let number = |key: &str, most: usize| {
        let text = ucx.parameters().get(key).map_or("0", String::as_str);
        (text.parse::<usize>().ok().filter(|&count| count <= most)).ok_or_else(|| {
            let text =
                format!("the UCX parameter {key} must be a number, at most {most}, not {text:?}");
            Error::new(ErrorKind::InvalidInput, text)
        })
    };
    let workers = number("num_workers", MAX_POOL_THREADS + 1)?;
    Ok(number("num_threads", MAX_POOL_THREADS)?.max(workers.saturating_sub(1)))
}

/// What NIXL calls an agent that uses [`LIBFABRIC`], on every host.
pub(crate) fn unique_name(name: &str, incarnation: u64) -> String {
    format!("{}#{incarnation:016x}", name.escape_default())
}
