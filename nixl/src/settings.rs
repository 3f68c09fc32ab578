//! An agent's settings, and the UCX configuration that follows from them.

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use memory::cuda::MappingLifetime;
use memory::cuda::engine::{allows_cuda_ipc, ucx_defaults};
use memory::engine::config::{allows, parse_size};
use memory::engine::{Quarantine, random_id};
use memory::{Error, ErrorKind, Result};
use proto::Heartbeat;

use crate::host;
use crate::info::Backend;
use crate::native::Handles;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) name: String,
    /// Chosen by `complete`.
    pub(crate) incarnation: u64,
    pub(crate) backends: Vec<Backend>,
    pub(crate) ucx: BTreeMap<String, String>,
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

/// What `UCX_TLS` may call a transport that has RDMA.
const RDMA: [&str; 10] = [
    "ib", "rc", "rc_v", "rc_x", "rc_verbs", "rc_mlx5", "dc", "dc_x", "dc_mlx5", "srd",
];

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
            ucx: BTreeMap::new(),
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
        if !self.backends.is_empty() || !self.ucx.is_empty() || self.telemetry || has_lifetime {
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
        let config = backend.parameters().get("engine_config");
        let given = config.into_iter().flat_map(|text| text.split(','));
        let given = given.filter_map(|pair| pair.split_once('='));
        if self.adopted.is_some() {
            self.ucx = given
                .map(|(key, value)| (key.into(), value.into()))
                .collect();
            return Ok(());
        }
        // 64 KiB is the most that a peer on UCX's defaults can receive. A blocking connect to a
        // host that is cut off would stall every other peer for minutes.
        let tcp = [("TCP_TX_SEG_SIZE", "64k"), ("TCP_CONN_NB", "y")];
        // UCX warns of a setting that no transport in use has taken.
        let uses_tcp = allows(lookup(&self.ucx, "TLS").as_deref(), &["tcp"]);
        // It would also warn of `UCX_PREFIX`, on standard output.
        let quiet = env::var_os("UCX_PREFIX").map(|_| ("WARN_UNUSED_ENV_VARS", "n"));
        let defaults = tcp.into_iter().filter(|_| uses_tcp).chain(quiet);
        for (key, value) in given.chain(defaults) {
            self.ucx.entry(key.into()).or_insert_with(|| value.into());
        }
        keep_thresholds(&mut self.ucx);
        // NIXL does not tell its UCX's version.
        for (key, value) in ucx_defaults(self.mapping_lifetime, true, |key| lookup(&self.ucx, key))?
        {
            self.ucx.entry(key.into()).or_insert_with(|| value.into());
        }
        let mut pairs = Vec::new();
        for (key, value) in &self.ucx {
            if key.contains([',', '=']) || value.contains(',') {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!(
                        "NIXL cannot pass {key}={value} to UCX, since it splits at commas: set UCX_{key} in the environment"
                    ),
                ));
            }
            pairs.push(format!("{key}={value}"));
        }
        *backend = backend.clone().parameter("engine_config", pairs.join(","));
        Ok(())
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

    /// Whether UCX both reads and writes through CUDA IPC where it can.
    pub(crate) fn offers_cuda_ipc(&self) -> bool {
        allows_cuda_ipc(lookup(&self.ucx, "TLS").as_deref())
            && lookup(&self.ucx, "CUDA_IPC_ENABLE_GET_ZCOPY").is_some_and(|gets| gets == "on")
    }

    /// `TCP_RX_SEG_SIZE` in bytes. UCX takes it for granted that a peer's is the same.
    pub(crate) fn tcp_segment(&self) -> Result<u32> {
        let text = lookup(&self.ucx, "TCP_RX_SEG_SIZE").unwrap_or("64k".into());
        parse_size(&text).ok_or_else(|| {
            let message = format!("TCP_RX_SEG_SIZE must be a size such as 256k, not {text:?}");
            Error::new(ErrorKind::InvalidInput, message)
        })
    }

    /// Whether UCX will pin memory for an RDMA device. NIXL cannot be asked before it has tried.
    pub(crate) fn uses_verbs(&self) -> bool {
        let transports = lookup(&self.ucx, "TLS").unwrap_or("all".into());
        let names = match transports.starts_with('^') {
            true => vec!["ib"],
            false => [&RDMA[..], &["ud", "ud_v", "ud_x", "ud_verbs", "ud_mlx5"]].concat(),
        };
        // An RDMA device is named with its port, as in `mlx5_0:1`.
        let names_one = |list: String| list == "all" || list.contains([':', '^']);
        self.backends.iter().any(|backend| backend.name() == "UCX")
            && host::has_rdma()
            && allows(Some(&transports), &names)
            && lookup(&self.ucx, "NET_DEVICES").is_none_or(names_one)
    }

    pub(crate) fn offers_cma(&self) -> bool {
        allows(lookup(&self.ucx, "TLS").as_deref(), &["cma", "sm", "shm"])
    }

    /// The setting, if any, with which UCX would emulate a put over TCP.
    pub(crate) fn emulates_puts(&self) -> Option<String> {
        let safe: [(&str, &[&str]); 3] = [
            ("RNDV_THRESH", &["inf"]),
            ("ZCOPY_THRESH", &["auto"]),
            ("TCP_PUT_ENABLE", &["y", "yes", "on", "1"]),
        ];
        safe.into_iter().find_map(|(key, values)| {
            let kept = self.ucx.get(&key.replace("THRESH", "THRES?"));
            let kept = kept.filter(|_| key.ends_with("THRESH")).cloned();
            let value = kept.or_else(|| lookup(&self.ucx, key))?;
            let is_safe = values.contains(&&*value.trim().to_ascii_lowercase());
            (!is_safe).then(|| format!("UCX_{key}={value}"))
        })
    }

    /// Whether UCX is sure to use a one-sided lane where it has one, and not to emulate.
    pub(crate) fn has_default_protocols(&self) -> bool {
        let doubts = [
            "MM_ERROR_HANDLING",
            "POSIX_ERROR_HANDLING",
            "SYSV_ERROR_HANDLING",
            "PROTO_ENABLE",
            "PROTOS",
            "ZCOPY_THRESH",
            "BCOPY_THRESH",
        ];
        doubts.iter().all(|key| lookup(&self.ucx, key).is_none())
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

/// With other thresholds UCX emulates puts over TCP, and aborts the target if the writer dies.
/// So without RDMA, NIXL's defaults outrank an environment meant for other users of UCX.
fn keep_thresholds(ucx: &mut BTreeMap<String, String>) {
    if host::has_rdma() && allows(lookup(ucx, "TLS").as_deref(), &RDMA) {
        return;
    }
    for (key, value) in [("RNDV_THRESH", "inf"), ("ZCOPY_THRESH", "auto")] {
        if env::var_os(format!("UCX_{key}")).is_some() && !ucx.contains_key(key) {
            // NIXL yields to the variable of a key's very name, and UCX takes keys as patterns.
            ucx.insert(key.replace("THRESH", "THRES?"), value.into());
        }
    }
}

/// In NIXL the environment wins.
fn lookup(ucx: &BTreeMap<String, String>, key: &str) -> Option<String> {
    env::var(format!("UCX_{key}"))
        .ok()
        .or_else(|| ucx.get(key).cloned())
}
