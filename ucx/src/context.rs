//! The loaded library, and a configured instance of it.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Once};

use memory::cuda::MappingLifetime;
use memory::cuda::engine::ucx_defaults;
use memory::engine::config::{self, Variables, is_off, is_on, parse_size};
use memory::{Error, ErrorKind, Result};
use ucx_sys::{Version, ucp_context_h, ucp_params_t};

use crate::engine::Siblings;
use crate::native;

const RECEIVE_SEGMENT: &str = "TCP_RX_SEG_SIZE";
/// Left to itself, UCX 1.18 sends hundreds of MiB over TCP with no receive posted.
const EAGER_LIMIT: usize = 1 << 20;
/// A host has up to 32 EFA devices, more than UCX opens and than its older addresses can list.
const EFA_DEFAULTS: [(&str, &str); 2] = [("ADDRESS_VERSION", "v2"), ("MAX_COMPONENT_MDS", "32")];
const SHARED_MEMORY: [&str; 5] = ["posix", "sysv", "cma", "knem", "xpmem"];
/// What the names of the other transports that reach no other host start with.
const LOCAL: [&str; 6] = ["self", "cuda_", "gdr_", "rocm_", "ze_", "gaudi_"];

/// Loads UCX if that has not been done, and says which one it is.
///
/// # Errors
/// `LibraryMissing`, with the places that were tried.
pub fn library() -> Result<Library> {
    native::library().map(Library)
}

/// The UCX that this process has loaded.
#[derive(Clone, Copy, Debug)]
pub struct Library(pub(crate) &'static ucx_sys::Library);

/// UCX with one configuration, from which workers are made. Clones are handles to the same one.
#[derive(Clone)]
#[doc(alias = "ucp_context_h")]
pub struct Context {
    pub(crate) native: Arc<native::Context>,
    pub(crate) siblings: Arc<Siblings>,
    pub(crate) segment: usize,
    pub(crate) eager_limit: usize,
    pub(crate) unguarded: bool,
    /// Whether TCP uses IPv6 alone, if there is any TCP.
    pub(crate) ipv6: Option<bool>,
    transports: Arc<[Transport]>,
}

/// Configures a [`Context`]. The environment's `UCX_` variables and UCX's `ucx.conf` files apply to
/// what it leaves unset.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "ucp_config_t")]
pub struct ContextBuilder {
    settings: Vec<(String, String)>,
    mapping_lifetime: Option<MappingLifetime>,
    unguarded: bool,
    /// Read when it builds or adopts.
    variables: Variables,
}

// What a context's workers share is behind locks, and whole whenever one is released.
impl std::panic::UnwindSafe for Context {}
impl std::panic::RefUnwindSafe for Context {}

/// One of UCX's transports on one device, such as `tcp/eth0` or `rc_mlx5/mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Transport {
    name: String,
    device: String,
}

impl Library {
    /// The file that was loaded.
    pub fn path(&self) -> &'static Path {
        self.0.path()
    }

    /// The release.
    #[doc(alias = "ucp_get_version")]
    pub fn version(&self) -> Version {
        self.0.version()
    }

    /// What it finds in the environment and in its files. For the exchange.
    #[doc(hidden)]
    pub fn variables(&self) -> Variables {
        native::variables(self.0)
    }
}

impl Context {
    /// A context configured by the environment alone.
    #[doc(alias = "ucp_init")]
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts to configure a context.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// The transports that this machine has and the configuration allows.
    #[doc(alias = "ucp_context_print_info")]
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    pub(crate) fn has_transport(&self, name: &str) -> bool {
        self.transports.iter().any(|each| each.name() == name)
    }

    /// The host's RDMA devices that this UCX can open, whatever the settings allow.
    ///
    /// # Errors
    /// `Unsupported`, with the cause and the remedy, if the host has some and UCX can open none.
    pub fn rdma_devices(&self) -> Result<Vec<String>> {
        let devices = self.native.ucx.rdma_devices();
        devices.map_err(|error| Error::new(ErrorKind::Unsupported, error.to_string()))
    }

    pub(crate) fn has_verbs(&self) -> bool {
        self.transports
            .iter()
            .any(|each| native::is_verbs(each.name()))
    }

    pub(crate) fn allows_shared_memory(&self) -> bool {
        self.transports
            .iter()
            .any(|each| SHARED_MEMORY.contains(&each.name()))
    }
}

memory::impl_debug!(Context, |it| transports = it.transports);

impl ContextBuilder {
    /// Sets one of UCX's options, named as in the environment but without `UCX_`.
    #[doc(alias = "ucp_config_modify")]
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// How long the native path keeps a peer's GPU memory mapped.
    pub fn mapping_lifetime(mut self, lifetime: MappingLifetime) -> Self {
        self.mapping_lifetime = Some(lifetime);
        self
    }

    /// Allows what is otherwise `Unsupported`: gets and puts on a forced
    /// [`Path::Native`](crate::Path::Native) that UCX emulates, `MM_ERROR_HANDLING=y`, and a context
    /// with neither TCP nor RDMA, which needs that setting or an unguarded connection.
    ///
    /// # Safety
    /// You accept that this process's death during such a transfer can abort the owner, and that a
    /// peer's death during a send over shared memory can block this worker for good.
    pub unsafe fn allow_unguarded(mut self) -> Self {
        self.unguarded = true;
        self
    }

    /// Starts UCX.
    ///
    /// # Errors
    /// `LibraryMissing`; `InvalidInput` for a setting that UCX refuses; `Unsupported` if the
    /// settings leave no way to a peer, or would let UCX hang or crash. The error names the settings.
    #[doc(alias = "ucp_init")]
    pub fn build(self) -> Result<Context> {
        native::check_descriptors()?;
        native::check_threads()?;
        let _log = native::log::FlushOnDrop;
        self.build_for_efa_if(|transport| transport == "srd")
    }

    /// `is_efa` picks out the transport that needs EFA's settings.
    pub(crate) fn build_for_efa_if(mut self, is_efa: fn(&str) -> bool) -> Result<Context> {
        let ucx = native::library()?;
        self.variables = native::variables(ucx);
        // A peer on UCX's defaults receives segments of 64 KiB, and nothing tells a sender
        // otherwise. So that is what is sent, in place of 8 KiB.
        let segment = self.segment()?;
        self.check_hazards()?;
        let size = segment.to_string();
        let mut defaults = vec![
            (RECEIVE_SEGMENT, size.as_str()),
            ("TCP_TX_SEG_SIZE", size.as_str()),
            ("TCP_MAX_IOV", "16"),
            // A blocking connect to a host that is cut off would stall every other peer.
            ("TCP_CONN_NB", "y"),
            ("TCP_CM_REUSEADDR", "y"),
        ];
        let version = ucx.version();
        let is_per_process = (version.major, version.minor, version.patch) > (1, 22, 0);
        let setting = |name: &str| self.value(name).map(Into::into);
        defaults.extend(ucx_defaults(
            self.mapping_lifetime,
            is_per_process,
            setting,
        )?);
        let start = |defaults: &[(&str, &str)], wakes| {
            let unset: Vec<_> = defaults
                .iter()
                .filter(|(name, _)| self.value(name).is_none())
                .map(|&(name, value)| (name.into(), value.into()))
                .collect();
            native::Context::new(&unset, &self.settings, wakes)
        };
        let mut native = start(&defaults, true)?;
        let rdma = native.ucx.rdma_devices().inspect_err(|error| {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| tracing::warn!(%error, "UCX runs without RDMA"));
        });
        let found = native.transports();
        let has = |is: fn(&str) -> bool| found.iter().any(|(name, _)| is(name));
        // EFA raises no events, and UCX makes no lane on it for a context that wants them.
        if has(is_efa) {
            drop(native);
            defaults.extend(EFA_DEFAULTS);
            native = start(&defaults, false)?;
        } else if !has(native::is_verbs) && rdma.is_ok_and(|devices| !devices.is_empty()) {
            // A listener would take requests over RDMA, and refuse each with no second try over TCP.
            drop(native);
            defaults.push(("SOCKADDR_TLS_PRIORITY", "tcp"));
            native = start(&defaults, true)?;
        }
        (self.check_usable(&found, version)).map_err(|cause| native.blame(cause))?;
        Ok(self.finish(native, segment))
    }

    /// Refuses what UCX accepts, though no connection could then work.
    fn check_usable(&self, transports: &[(String, String)], version: Version) -> Result<()> {
        let is_local = |(name, _): &(String, String)| {
            SHARED_MEMORY.contains(&&**name) || LOCAL.iter().any(|it| name.starts_with(it))
        };
        if !self.unguarded && transports.iter().all(is_local) {
            return Err(Error::new(ErrorKind::Unsupported, config::NO_TRANSPORT));
        }
        let has_protocols = (self.value("PROTO_ENABLE")).map_or(version.minor >= 16, is_on);
        let protocols = self.value("PROTOS").filter(|_| has_protocols);
        config::check_protocols(protocols, &config::MESSAGE_PROTOCOLS)?;
        config::check_protocols(protocols, &["am/rndv", "rndv/rtr", "rndv/am/bcopy"])
    }

    /// Takes up a context that the program made itself, in place of starting UCX. The program's own
    /// workers go on beside the crate's. `owner` keeps the context alive. It is dropped, on any
    /// thread, when the crate has finished with it, and so is the place for `ucp_cleanup`.
    ///
    /// No setting is applied, and none of the crate's defaults: the builder's settings only say what
    /// the context has. `docs/porting-ucx.md` lists those that are worth giving it.
    ///
    /// # Safety
    /// - `raw` is null, or comes from the UCX that [`library`] reports, as it does if it was made
    ///   through [`sys`](crate::sys). It stays alive until `owner` is dropped.
    /// - It was made from `params`, the present `UCX_` variables and exactly this builder's settings.
    /// - The program makes no worker of its own while the context's first worker is being made.
    ///
    /// # Errors
    /// `Unsupported`, with all that it lacks, unless the context has `mt_workers_shared`, a
    /// `request_size` of at least 8, no `request_cleanup`, and the features `AM`, `RMA`, `TAG`,
    /// `STREAM`, `AMO32` and `AMO64`. Otherwise as for [`build`](Self::build).
    pub unsafe fn adopt(
        mut self,
        raw: ucp_context_h,
        params: &ucp_params_t,
        owner: impl Send + Sync + 'static,
    ) -> Result<Context> {
        self.variables = native::variables(native::library()?);
        let segment = self.segment()?;
        self.check_hazards()?;
        let caches = !self.value("CUDA_IPC_CACHE").is_some_and(is_off);
        if self.mapping_lifetime == Some(MappingLifetime::Transfer) && caches {
            let text = "for MappingLifetime::Transfer, an adopted context needs CUDA_IPC_CACHE=n";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        // SAFETY: the caller's promise.
        let native = unsafe { native::Context::adopt(raw, params, Arc::new(owner)) }?;
        Ok(self.finish(native, segment))
    }

    fn segment(&self) -> Result<usize> {
        (self.value(RECEIVE_SEGMENT)).map_or(Ok(64 << 10), parse_segment)
    }

    fn finish(&self, mut native: native::Context, segment: usize) -> Context {
        if let Some(size) = self.value("SEG_SIZE").and_then(parse_size) {
            native.bounce_bytes = size as usize;
        }
        let transports = native.transports();
        let has_tcp = transports.iter().any(|(name, _)| name == "tcp");
        let mut families = config::items(self.value("TCP_AF_PRIO").unwrap_or("inet")).take(2);
        let is_auto = config::threshold_is(self.value("RNDV_THRESH").unwrap_or("auto"), "auto");
        Context {
            ipv6: has_tcp.then(|| families.all(|it| it.eq_ignore_ascii_case("inet6"))),
            transports: transports.iter().map(Transport::new).collect(),
            native: Arc::new(native),
            siblings: Siblings::new(),
            segment,
            unguarded: self.unguarded,
            eager_limit: match is_auto {
                [false, false] => usize::MAX,
                _ => EAGER_LIMIT,
            },
        }
    }

    /// Refuses the settings with which UCX hangs, crashes or overruns its heap.
    fn check_hazards(&self) -> Result<()> {
        let blame = || (self.variables).blame(native::CANNOT_START, &self.settings, &[]);
        (self.variables.check_hazards(&self.settings)).map_err(|cause| cause.context(blame()))?;
        let refuse = |text| Err(Error::new(ErrorKind::Unsupported, text));
        let is_bare = |(name, _): &(String, String)| name == "RX_SEG_SIZE";
        if self.settings.iter().any(is_bare) {
            return refuse("peers would not learn of RX_SEG_SIZE: set TCP_RX_SEG_SIZE");
        }
        // A transport's own variable outranks the common one, and the program's last outranks both.
        let handles_errors = |own: &str| {
            let names = [own, "MM_ERROR_HANDLING"];
            let value = self.given(&names).or(self.variables.get(own));
            value.or(self.variables.get(names[1])).is_some_and(is_on)
        };
        let own = [
            "POSIX_ERROR_HANDLING",
            "SYSV_ERROR_HANDLING",
            "XPMEM_ERROR_HANDLING",
        ];
        if !self.unguarded && own.into_iter().any(handles_errors) {
            return refuse(
                "with MM_ERROR_HANDLING, a peer that is killed while sending can block the worker: \
                 turn it off, or accept that with ContextBuilder::allow_unguarded",
            );
        }
        let hook_mode = self.variables.get("MEM_MMAP_HOOK_MODE");
        if hook_mode.is_some_and(|mode| mode.eq_ignore_ascii_case("reloc")) {
            return refuse("UCX can hang with UCX_MEM_MMAP_HOOK_MODE=reloc: unset it, or use none");
        }
        Ok(())
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.given(&[name]).or(self.variables.get(name))
    }

    /// The last value that the program has given under any of `names`.
    fn given(&self, names: &[&str]) -> Option<&str> {
        let set = self.settings.iter().rfind(|it| names.contains(&&*it.0));
        set.map(|(_, value)| &**value)
    }
}

/// Any peer may send 64 KiB before it has heard of a smaller segment.
fn parse_segment(text: &str) -> Result<usize> {
    let size = parse_size(text).map(|size| size as usize);
    size.filter(|size| (64 << 10..=64 << 20).contains(size))
        .ok_or_else(|| {
            let text = format!("{RECEIVE_SEGMENT} is {text:?}, and must be from 64k to 64m");
            Error::new(ErrorKind::InvalidInput, text)
        })
}

impl Transport {
    pub(crate) fn new((name, device): &(String, String)) -> Self {
        Self {
            name: name.clone(),
            device: device.clone(),
        }
    }

    /// The transport, as the `TLS` setting names it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device, as the `NET_DEVICES` setting names it.
    pub fn device(&self) -> &str {
        &self.device
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.name, self.device)
    }
}
