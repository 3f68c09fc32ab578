//! Plain descriptions: the library, backends, memory kinds, costs and telemetry.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use memory::engine::check_descriptors;
use memory::engine::config::Variables;
use memory::{Error, ErrorKind, Result};
pub use nixl_sys::Version;

use crate::exit::Build;
use crate::native;

/// The NIXL that is loaded, from [`library`](crate::library).
#[derive(Clone, Copy, Debug)]
pub struct Library(pub(crate) &'static nixl_sys::Library);

impl Library {
    /// The file that was loaded.
    pub fn path(&self) -> &'static Path {
        self.0.path()
    }

    /// The version, if the installation states one. NIXL's C API does not.
    pub fn version(&self) -> Option<Version> {
        self.0.version()
    }

    /// What its UCX finds in the environment and in its files. Only an agent can load that UCX, so
    /// this briefly makes one called `name`, with no backend. For the exchange.
    #[doc(hidden)]
    pub fn ucx_variables(&self, name: &str) -> Result<Variables> {
        check_descriptors()?;
        let _build = Build::begin()?;
        let agent = native::Agent::new(self.0, &native::c_string(name)?, false, false)?;
        agent.plugin("UCX").map_err(|error| {
            let text = format!("NIXL has no plugin UCX that it can load: {error}");
            native::blame(Error::new(ErrorKind::NotFound, text))
        })?;
        Ok(Variables::read(|name| self.0.ucx_variable(name)))
    }
}

/// Where bytes are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "nixl_capi_mem_type_t")]
#[non_exhaustive]
pub enum MemoryKind {
    /// Host memory.
    Dram,
    /// GPU memory.
    Vram,
    /// A block device.
    Block,
    /// An object in a store.
    Object,
    /// A file.
    File,
}

impl MemoryKind {
    /// In the order of NIXL's numbers.
    pub(crate) const ALL: [Self; 5] = [
        Self::Dram,
        Self::Vram,
        Self::Block,
        Self::Object,
        Self::File,
    ];

    pub(crate) fn code(self) -> u32 {
        self as u32
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["DRAM", "VRAM", "BLOCK", "OBJECT", "FILE"][*self as usize])
    }
}

/// A plugin with parameters: one to give to [`AgentBuilder::backend`](crate::AgentBuilder::backend),
/// one that an agent has, or a plugin's defaults.
///
/// ```
/// let backend = nixl::Backend::new("POSIX").parameter("use_aio", "true");
/// let agent = nixl::Agent::builder("files").backend(backend).build()?;
/// assert!(agent.backends()[0].memory_kinds().contains(&nixl::MemoryKind::File));
/// # Ok::<(), nixl::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "nixl_capi_backend_t")]
pub struct Backend {
    name: String,
    kinds: Vec<MemoryKind>,
    parameters: BTreeMap<String, String>,
    custom: Vec<u8>,
}

impl Backend {
    /// The plugin of this name, such as `UCX` or `POSIX`, with its defaults.
    pub fn new(plugin: impl Into<String>) -> Self {
        Self::described(&plugin.into(), Vec::new(), BTreeMap::new())
    }

    /// Sets one of the plugin's parameters.
    #[doc(alias = "nixl_capi_params_add")]
    #[must_use]
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.insert(key.into(), value.into());
        self
    }

    /// Sets the bytes that NIXL hands this backend with each request. Their meaning is the plugin's.
    /// Before NIXL 1.5, using the backend is then `Unsupported`.
    #[doc(alias = "nixl_capi_opt_args_set_custom_param")]
    #[must_use]
    pub fn request_parameter(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.custom = bytes.into();
        self
    }

    /// Whether it handles `kind`, and has the name if one is asked for.
    pub(crate) fn suits(&self, kind: MemoryKind, name: Option<&str>) -> bool {
        self.kinds.contains(&kind) && name.is_none_or(|name| name == self.name)
    }

    /// Whether it is one of NIXL's storage plugins. Its kinds are not known until it is created.
    pub(crate) fn is_storage_plugin(&self) -> bool {
        let plugins = [
            "POSIX",
            "GDS",
            "GDS_MT",
            "HF3FS",
            "GUSLI",
            "OBJ",
            "AZURE_BLOB",
            "INFINIA",
        ];
        plugins.contains(&self.name())
    }

    pub(crate) fn handles_storage(&self) -> bool {
        let is_memory = |kind: &MemoryKind| matches!(kind, MemoryKind::Dram | MemoryKind::Vram);
        !self.kinds.iter().all(is_memory)
    }

    /// The plugin's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it can transfer. Empty until NIXL has been asked.
    pub fn memory_kinds(&self) -> &[MemoryKind] {
        &self.kinds
    }

    /// Its parameters.
    pub fn parameters(&self) -> &BTreeMap<String, String> {
        &self.parameters
    }

    pub(crate) fn custom(&self) -> &[u8] {
        &self.custom
    }

    pub(crate) fn described(
        name: &str,
        kinds: Vec<MemoryKind>,
        parameters: BTreeMap<String, String>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            kinds,
            parameters,
            custom: Vec::new(),
        }
    }
}

/// What carries transfers with a peer's memory, by UCX's account of the connection and the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// The kernel copies between two processes of this host.
    Cma,
    /// The network cards read and write the memory: RC, DC or SRD, but not UD.
    Rdma,
    /// TCP.
    Tcp,
    /// Anything else, such as UD or a backend other than UCX, or there is no telling.
    Unknown,
    /// A GPU copies between two processes of this host.
    CudaIpc,
}

impl Transport {
    /// Its name, as it is displayed.
    pub fn name(self) -> &'static str {
        ["cma", "rdma", "tcp", "unknown", "cuda_ipc"][self as usize]
    }

    /// Whether transfers need nothing of the process that owns the memory.
    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::Cma | Self::Rdma | Self::CudaIpc)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of one UCX context's memory domains. There is a domain for each RDMA device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Domains(u64);

impl Domains {
    pub(crate) const NONE: Self = Self(0);
    /// Host memory is registered with every RDMA device, or else its registration fails.
    pub(crate) const ALL: Self = Self(u64::MAX);

    /// A packed UCX key starts with the domains that its memory is registered with.
    pub(crate) fn of_key(key: &[u8]) -> Self {
        key.first_chunk()
            .map_or(Self::NONE, |bits| Self(u64::from_le_bytes(*bits)))
    }

    pub(crate) fn contains(self, domain: u32) -> bool {
        self.shared_with(Self::from_iter([domain])) != Self::NONE
    }

    pub(crate) fn shared_with(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl FromIterator<u32> for Domains {
    fn from_iter<I: IntoIterator<Item = u32>>(domains: I) -> Self {
        let bits = domains.into_iter().filter_map(|at| 1u64.checked_shl(at));
        Self(bits.fold(0, |all, bit| all | bit))
    }
}

/// How long a backend expects a transfer to take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The estimate. NIXL rounds each descriptor's share down to a microsecond.
    pub duration: Duration,
    /// Its uncertainty, or zero if the backend gives none.
    pub margin: Duration,
}

/// What NIXL measured of a finished transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Telemetry {
    /// When it was posted, on the monotonic clock.
    pub started: Duration,
    /// The time spent in posting.
    pub posting: Duration,
    /// The time from posting to completion.
    pub duration: Duration,
    /// The bytes moved.
    pub bytes: u64,
    /// The descriptors, after neighbours were merged.
    pub descriptors: u64,
}

impl Telemetry {
    /// The record of a transfer made of both.
    pub(crate) fn join(self, other: Self) -> Self {
        let started = self.started.min(other.started);
        let ended = (self.started + self.duration).max(other.started + other.duration);
        Self {
            started,
            posting: self.posting + other.posting,
            duration: ended - started,
            bytes: self.bytes + other.bytes,
            descriptors: self.descriptors + other.descriptors,
        }
    }
}
