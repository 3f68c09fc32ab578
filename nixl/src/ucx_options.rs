//! The configuration of NIXL's UCX, which NIXL does not report.
//!
//! The environment outranks the backend's `engine_config`, which outranks NIXL's own defaults and
//! then UCX's files.

use std::collections::BTreeMap;
use std::{env, fs};

use memory::cuda::MappingLifetime;
use memory::cuda::engine::{allows_cuda_ipc, ucx_defaults};
use memory::engine::config::{self, Variables, allows, is_off, is_on, parse_size, threshold_is};
use memory::{Error, ErrorKind, Result};

use crate::host;
use crate::native::{self, Lib};

const RDMA: [&str; 5] = ["rc_verbs", "rc_mlx5", "dc_mlx5", "gga_mlx5", "srd"];
/// With other thresholds UCX emulates puts over TCP, and aborts the target if the writer dies.
const THRESHOLDS: [(&str, &str); 2] = [("RNDV_THRESH", "inf"), ("ZCOPY_THRESH", "auto")];
const CANNOT_CREATE: &str = "could not create the UCX backend";

#[derive(Clone, Debug, Default)]
pub(crate) struct UcxOptions {
    /// What the program has set.
    pub(crate) given: BTreeMap<String, String>,
    /// What this crate adds.
    defaults: BTreeMap<String, String>,
    variables: Variables,
}

impl UcxOptions {
    /// Takes in a backend's `engine_config`, and refuses what NIXL could not pass on.
    pub(crate) fn add(&mut self, engine_config: Option<&String>) -> Result<()> {
        let pairs = engine_config.into_iter().flat_map(|text| text.split(','));
        for (key, value) in pairs.filter_map(|pair| pair.split_once('=')) {
            self.given.entry(key.into()).or_insert_with(|| value.into());
        }
        let is_split =
            |(key, value): &(&String, &String)| key.contains([',', '=']) || value.contains(',');
        self.given.iter().find(is_split).map_or(Ok(()), |(key, value)| {
            let text = format!(
                "NIXL cannot pass {key}={value} to UCX, since it splits at commas: set UCX_{key} in the environment"
            );
            Err(Error::new(ErrorKind::InvalidInput, text))
        })
    }

    /// Call this once NIXL has loaded its UCX.
    pub(crate) fn read(&mut self, lib: Lib) {
        self.variables = Variables::read(|name| lib.ucx_variable(name));
    }

    /// Adds the crate's defaults, and returns the backend's `engine_config`.
    pub(crate) fn complete(&mut self, lifetime: Option<MappingLifetime>) -> Result<String> {
        // NIXL does not tell its UCX's version.
        let mut defaults = ucx_defaults(lifetime, true, |key| self.get(key).map(Into::into))?;
        // UCX warns of a setting that no transport in use has taken.
        if self.allows("tcp") {
            // A blocking connect to a host that is cut off would stall every other peer for minutes.
            defaults.push(("TCP_CONN_NB", "y"));
            // This is the most that a peer on UCX's defaults can receive.
            let fits = self.tcp_segment()? >= 64 << 10;
            defaults.extend(fits.then_some(("TCP_TX_SEG_SIZE", "64k")));
        }
        // It would also warn of `UCX_PREFIX`, on standard output.
        defaults.extend(env::var_os("UCX_PREFIX").map(|_| ("WARN_UNUSED_ENV_VARS", "n")));
        defaults.retain(|(key, _)| self.get(key).is_none());
        self.defaults = defaults
            .iter()
            .map(|&(key, it)| (key.into(), it.into()))
            .collect();
        // Without RDMA, NIXL's thresholds outrank variables meant for other users of UCX.
        for (key, value) in THRESHOLDS {
            if !self.has_rdma()
                && self.variables.get(key).is_some()
                && !self.given.contains_key(key)
            {
                self.defaults.insert(pattern(key), value.into());
            }
        }
        self.check_usable()
            .map_err(|cause| cause.context(self.blame(&[])))?;
        let pairs = self.given.iter().chain(&self.defaults);
        Ok(Vec::from_iter(pairs.map(|(key, value)| format!("{key}={value}"))).join(","))
    }

    /// Refuses what NIXL accepts, though UCX would crash or no peer could be served.
    fn check_usable(&self) -> Result<()> {
        self.variables.check_hazards(&self.taken())?;
        let refuse = |text: String| Err(Error::new(ErrorKind::Unsupported, text));
        if self.get("PROTO_ENABLE").is_some_and(is_off) {
            let text = "without RDMA, NIXL's transfers need PROTO_ENABLE=y";
            return if self.has_rdma() {
                Ok(())
            } else {
                refuse(text.into())
            };
        }
        config::check_protocols(self.get("PROTOS"), &config::MESSAGE_PROTOCOLS)?;
        config::check_protocols(self.get("PROTOS"), &["put/offload/zcopy"])?;
        let has_only_tcp = self.allows("tcp") && !self.has_rdma() && !self.offers_cma();
        match self.emulates_puts().filter(|_| has_only_tcp) {
            Some(setting) => refuse(format!(
                "TCP is the only transport, and with {setting} this process's death during a write would abort the peer: leave it unset"
            )),
            None => Ok(()),
        }
    }

    /// Why the backend could not be made, from what UCX logged meanwhile.
    pub(crate) fn explain(&self, error: Error, complaints: &[String]) -> Error {
        let says = |words: &str| complaints.iter().any(|line| line.contains(words));
        let no_transport = [
            "no active messages transport",
            "no usable transports",
            "list is empty",
        ];
        let typed = match () {
            () if says("Invalid ") => Some((ErrorKind::InvalidInput, "a setting is invalid")),
            () if no_transport.into_iter().any(says) => {
                Some((ErrorKind::Unsupported, config::NO_TRANSPORT))
            }
            () => None,
        };
        let cause = match typed.zip(error.status()) {
            Some(((kind, text), status)) => Error::new(kind, text).with_status(status),
            None if complaints.is_empty() => native::blame(error),
            None => error,
        };
        cause.context(self.blame(complaints))
    }

    pub(crate) fn check_taken(&self, complaints: &[String]) -> Result<()> {
        config::check_taken(&self.taken(), complaints)
    }

    fn blame(&self, complaints: &[String]) -> String {
        self.variables
            .blame(CANNOT_CREATE, &self.taken(), complaints)
    }

    /// What the program has set, and the environment does not override.
    fn taken(&self) -> Vec<(String, String)> {
        let given = self.given.clone().into_iter();
        given
            .filter(|(key, _)| !self.variables.is_in_environment(key))
            .collect()
    }

    fn get(&self, key: &str) -> Option<&str> {
        let option = |key: &str| {
            self.given
                .get(key)
                .or(self.defaults.get(key))
                .map(String::as_str)
        };
        let variable = self.variables.get(key);
        match key
            .ends_with("THRESH")
            .then(|| option(&pattern(key)))
            .flatten()
        {
            Some(kept) => Some(kept),
            None if self.variables.is_in_environment(key) => variable,
            // NIXL has a default of its own for that one.
            None => option(key).or(variable.filter(|_| key != "RNDV_THRESH")),
        }
    }

    fn allows(&self, transport: &str) -> bool {
        allows(self.get("TLS"), transport)
    }

    fn has_rdma(&self) -> bool {
        host::has_rdma() && RDMA.iter().any(|it| self.allows(it))
    }

    /// Whether UCX will pin memory for an RDMA device. NIXL cannot be asked before it has tried.
    pub(crate) fn uses_verbs(&self) -> bool {
        let has_datagrams =
            || host::has_rdma() && (self.allows("ud_verbs") || self.allows("ud_mlx5"));
        // An item may go on with a port or a range, as in `mlx5_[0-3]:1`.
        let is_rdma = |item: &str| {
            let start = item.split([':', '[']).next().unwrap_or_default();
            let mut devices = fs::read_dir("/sys/class/infiniband")
                .into_iter()
                .flatten()
                .flatten();
            devices.any(|device| device.file_name().to_string_lossy().starts_with(start))
        };
        let devices = self
            .get("NET_DEVICES")
            .filter(|list| !list.starts_with('^'));
        (self.has_rdma() || has_datagrams()) && config::admits(devices, is_rdma)
    }

    /// Whether UCX both reads and writes through CUDA IPC where it can.
    pub(crate) fn offers_cuda_ipc(&self) -> bool {
        allows_cuda_ipc(self.get("TLS")) && self.get("CUDA_IPC_ENABLE_GET_ZCOPY").is_some_and(is_on)
    }

    pub(crate) fn offers_cma(&self) -> bool {
        self.allows("cma")
    }

    /// `TCP_RX_SEG_SIZE` in bytes. UCX takes it for granted that a peer's is the same.
    pub(crate) fn tcp_segment(&self) -> Result<u32> {
        let text = self.get("TCP_RX_SEG_SIZE").unwrap_or("64k");
        parse_size(text).ok_or_else(|| {
            let message = format!("TCP_RX_SEG_SIZE must be a size such as 256k, not {text:?}");
            Error::new(ErrorKind::InvalidInput, message)
        })
    }

    /// The setting, if any, with which UCX would emulate a put over TCP.
    pub(crate) fn emulates_puts(&self) -> Option<String> {
        let switches = [("TCP_PUT_ENABLE", "y"), ("PROTO_ENABLE", "y")];
        let mut safe = THRESHOLDS.into_iter().chain(switches);
        let (key, _) = safe.find(|&(key, usual)| !self.is(key, usual))?;
        Some(format!("UCX_{key}={}", self.get(key)?))
    }

    /// Whether UCX is sure to use a one-sided lane where it has one, and not to emulate.
    pub(crate) fn has_default_protocols(&self) -> bool {
        let defaults = [
            ("MM_ERROR_HANDLING", "n"),
            ("POSIX_ERROR_HANDLING", "n"),
            ("SYSV_ERROR_HANDLING", "n"),
            ("XPMEM_ERROR_HANDLING", "n"),
            ("PROTO_ENABLE", "y"),
            ("PROTOS", "all"),
            ("ZCOPY_THRESH", "auto"),
            ("BCOPY_THRESH", "auto"),
        ];
        defaults.into_iter().all(|(key, usual)| self.is(key, usual))
    }

    /// Whether it is unset, or any spelling of its `usual` value.
    fn is(&self, key: &str, usual: &str) -> bool {
        self.get(key).is_none_or(|value| match usual {
            "y" => is_on(value),
            "n" => is_off(value),
            "all" => value == usual,
            _ => threshold_is(value, usual) == [true; 2],
        })
    }
}

/// NIXL yields to the variable of a key's very name, and UCX takes keys as patterns.
fn pattern(threshold: &str) -> String {
    threshold.replace("THRESH", "THRES?")
}
