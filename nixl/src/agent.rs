//! The agent and its builder.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Once};
use std::time::Duration;

use memory::cuda::{Gpu, MappingLifetime};
use memory::engine::{Quarantine, check_locked_memory, lock, raw_pool};
use memory::{
    BufferMut, Error, ErrorKind, Leased, Location, Place, Pool, Quarantined, RangeList, Result,
    Visibility, Wait,
};

use crate::completions::Value;
use crate::driver::{Driver, Running};
use crate::engine::Connected;
use crate::exit::Build;
use crate::format::envelope::{MAX_NAME, Metadata, is_name, place};
use crate::format::serdes::RawMetadata;
use crate::info::{Backend, MemoryKind};
use crate::native::Direction;
use crate::notifications::Notifications;
use crate::operation::{Completion, deadline};
use crate::peer::Peer;
use crate::queues::Op;
use crate::ranges::RangeTransfer;
use crate::registration::{Export, Registration};
use crate::remote::RemoteKey;
use crate::settings::Settings;
use crate::storage::{Storage, StorageSource, check_name};
use crate::view::MemoryView;

/// A NIXL agent, with a thread of its own that needs no async runtime.
///
/// Clones are handles to the same agent. It runs until [`shutdown`](Self::shutdown), or until it
/// and all its peers, registrations and storage have been dropped; it then drains and is destroyed
/// on its thread.
#[derive(Clone)]
#[doc(alias = "nixl_capi_agent_t")]
pub struct Agent {
    running: Arc<Running>,
    /// A storage backend can block in any call. So if the agent has other backends too, those for
    /// storage get this second engine, with a native agent, a lock and a thread of its own.
    storage: Option<Arc<Running>>,
    facts: Arc<Facts>,
}

struct Facts {
    uses_verbs: bool,
    name: String,
    backends: Vec<Backend>,
    metadata: Result<Metadata>,
    /// The native agent's, and its backends'.
    address: usize,
    backend_addresses: Vec<usize>,
}

/// Settings for an [`Agent`].
#[derive(Clone, Debug)]
#[must_use]
pub struct AgentBuilder(pub(crate) Settings);

impl AgentBuilder {
    /// Adds a backend. An agent that is given none has UCX. Peers are reached through the first
    /// backend that can reach any.
    #[doc(alias = "nixl_capi_create_backend")]
    pub fn backend(mut self, backend: Backend) -> Self {
        self.0.backends.push(backend);
        self
    }

    /// Sets a UCX option for this agent alone, named without the `UCX_` prefix, as in
    /// `set("TLS", "tcp")`. NIXL lets the environment override it, and passes no value with a comma.
    #[doc(alias = "engine_config")]
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.ucx.given.insert(key.into(), value.into());
        self
    }

    /// Exchanges heartbeats every `interval`, or at the peer's if that is shorter, and gives up on a
    /// peer that has been silent for `limit`. The defaults are 1 s and 10 s, and the interval is at
    /// least 1 ms.
    pub fn heartbeat(mut self, interval: Duration, limit: Duration) -> Self {
        self.0.heartbeat.interval = interval.min(LONGEST / 2);
        self.0.heartbeat.limit = limit.min(LONGEST);
        self
    }

    /// How long a dropped transfer or a closed connection may drain before it is stopped and its
    /// memory quarantined. The default is 10 s.
    pub fn drain_timeout(mut self, limit: Duration) -> Self {
        self.0.drain = limit.min(LONGEST);
        self
    }

    /// With this many bytes in quarantine, new transfers fail with `LimitReached`. The default is
    /// 16 GiB.
    pub fn quarantine_limit(mut self, bytes: usize) -> Self {
        self.0.quarantine = bytes;
        self
    }

    /// The most connections at a time, those that are still ending included. The default is 4,096.
    pub fn max_peers(mut self, peers: usize) -> Self {
        self.0.max_peers = peers;
        self
    }

    /// Has NIXL time each transfer, for [`Prepared::telemetry`](crate::Prepared::telemetry).
    pub fn telemetry(mut self, enabled: bool) -> Self {
        self.0.telemetry = enabled;
        self
    }

    /// Keeps the agent's thread polling, at the cost of a core, for the lowest latency as an owner.
    pub fn busy_poll(mut self, enabled: bool) -> Self {
        self.0.busy_poll = enabled;
        self
    }

    /// How long a peer's GPU memory stays mapped here. By default NIXL never unmaps it, unless the
    /// process's first agent asked for that.
    pub fn mapping_lifetime(mut self, lifetime: MappingLifetime) -> Self {
        self.0.mapping_lifetime = Some(lifetime);
        self
    }

    /// Loads NIXL, creates the agent and its backends, and starts its thread. This blocks for some
    /// milliseconds. It gives `LimitReached` if RDMA would run into the limit on locked memory. A
    /// setting that cannot be read is `InvalidInput`, and settings with which no peer could be served
    /// are `Unsupported`. The error names them.
    #[doc(
        alias = "nixl_capi_create_configured_agent",
        alias = "nixl_capi_create_agent"
    )]
    pub fn build(mut self) -> Result<Agent> {
        let name = self.0.name.clone();
        if !is_name(&name) {
            let message =
                format!("an agent's name has 1 to {MAX_NAME} bytes and no NUL, unlike {name:?}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.0.complete()?;
        let _build = Build::begin()?;
        let wanted = self.0.backends.clone();
        let quarantine = Quarantine::new(self.0.quarantine);
        let start = |settings| {
            Driver::start(settings, quarantine.clone()).map(|driver| Arc::new(Running(driver)))
        };
        let storage = self.0.split_off_storage().map(start).transpose()?;
        let running = start(self.0)?;
        let mut backends = Vec::new();
        if let Some(storage) = &storage {
            backends.extend(storage.lock()?.backends.iter().map(|it| (it.clone(), 0)));
        }
        let engine = running.lock()?;
        let handles = engine.native().backends.iter();
        let addresses = handles.map(|raw| raw.expose_provenance());
        backends.extend(engine.backends.iter().cloned().zip(addresses));
        backends
            .sort_by_key(|(backend, _)| wanted.iter().position(|it| it.name() == backend.name()));
        let (backends, backend_addresses) = backends.into_iter().unzip();
        let facts = Arc::new(Facts {
            name,
            backends,
            metadata: engine.metadata(),
            address: engine.native().raw.expose_provenance(),
            backend_addresses,
            uses_verbs: engine.uses_verbs(),
        });
        drop(engine);
        let agent = Agent {
            running,
            storage,
            facts,
        };
        if let Err(error) = agent.rdma_devices() {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| tracing::warn!(%error, "NIXL runs without RDMA"));
        }
        Ok(agent)
    }
}

/// Thirty years: any instant can have this added.
const LONGEST: Duration = Duration::from_secs(1 << 30);
const STORAGE_PATIENCE: Duration = Duration::from_secs(1);

impl Agent {
    /// Starts on an agent called `name`. Names need not be unique among agents of this crate.
    pub fn builder(name: impl Into<String>) -> AgentBuilder {
        AgentBuilder(Settings::new(name.into()))
    }

    /// The agent's name.
    pub fn name(&self) -> &str {
        &self.facts.name
    }

    /// The host's RDMA devices that NIXL's UCX can open, whatever the settings allow.
    ///
    /// # Errors
    /// `Unsupported`, with the cause and the remedy, if the host has some and it can open none.
    pub fn rdma_devices(&self) -> Result<Vec<String>> {
        let devices = crate::native::load()?.rdma_devices();
        devices.map_err(|error| Error::new(ErrorKind::Unsupported, error.to_string()))
    }

    /// The names of the plugins that NIXL has found.
    #[doc(alias = "nixl_capi_get_available_plugins")]
    pub fn plugins(&self) -> Result<Vec<String>> {
        self.running.lock()?.native().plugins()
    }

    /// A plugin's kinds of memory and default parameters, or `NotFound` if it cannot be loaded.
    #[doc(alias = "nixl_capi_get_plugin_params")]
    pub fn plugin(&self, name: &str) -> Result<Backend> {
        let described = self.running.lock()?.native().plugin(name);
        described.map_err(|error| {
            let text = format!("could not load the {name} plugin: {error}");
            Error::new(ErrorKind::NotFound, text)
        })
    }

    /// The agent's backends, as NIXL describes them.
    #[doc(alias = "nixl_capi_get_backend_params")]
    pub fn backends(&self) -> &[Backend] {
        &self.facts.backends
    }

    /// Registers a pool with every backend that handles its kind of memory, so that its leases can
    /// be transferred. This blocks for as long as the backend takes, which with RDMA pins the pool.
    /// The agent does nothing else meanwhile, not even heartbeats, so register a very large pool
    /// before connecting.
    #[doc(alias = "nixl_capi_register_mem")]
    pub fn register<V: Visibility, P: Place>(
        &self,
        pool: &Pool<V, P>,
    ) -> Result<Registration<V, P>> {
        if let Location::Cuda(ordinal) = pool.location() {
            _ = self.running.gpu.set(Gpu::new(ordinal)?);
        } else if self.facts.uses_verbs {
            check_locked_memory(pool.as_raw().map(|region| region.len()).sum())?;
        }
        let (token, domains) = self.running.lock()?.register(raw_pool(pool))?;
        let mut tokens = vec![token];
        let kind = place(pool.location()).0;
        let stores = |backend: &Backend| backend.is_storage_plugin() && backend.suits(kind, None);
        if let Some(storage) = &self.storage
            && self.backends().iter().any(stores)
        {
            if let Location::Cuda(ordinal) = pool.location() {
                _ = storage.gpu.set(Gpu::new(ordinal)?);
            }
            tokens.push(storage.lock()?.register(raw_pool(pool))?.0);
        }
        let running = self.running.clone();
        Ok(Registration::new(running, pool.clone(), tokens, domains))
    }

    /// Registers a file, an object or a block device, with the first backend that handles it.
    pub fn register_storage(&self, source: StorageSource) -> Result<Storage> {
        let engine = self.engine_for(source.spec.kind, source.backend.as_deref());
        Storage::register(engine, source)
    }

    /// Fills the list's ranges of `leases` from its ranges of this agent's files and objects, as one
    /// transfer. An object is read once for each lease, from the first byte named to the last.
    pub fn read_ranges<B: Leased + BufferMut>(
        &self,
        leases: Vec<B>,
        list: &RangeList<Storage>,
    ) -> RangeTransfer<B> {
        Storage::start_ranges(self.engines(), Direction::Read, leases, list)
    }

    /// Writes the list's ranges of `leases` to its ranges of this agent's files and objects, as one
    /// transfer. After a failure, any part of them may have been written. This does not sync a file.
    pub fn write_ranges<B: Leased>(
        &self,
        leases: Vec<B>,
        list: &RangeList<Storage>,
    ) -> RangeTransfer<B> {
        Storage::start_ranges(self.engines(), Direction::Write, leases, list)
    }

    fn engines(&self) -> [&Arc<Running>; 2] {
        [
            &self.running,
            self.storage.as_ref().unwrap_or(&self.running),
        ]
    }

    fn engine_for(&self, kind: MemoryKind, name: Option<&str>) -> &Arc<Running> {
        let backend = self.backends().iter().find(|it| it.suits(kind, name));
        match &self.storage {
            Some(storage) if backend.is_some_and(Backend::is_storage_plugin) => storage,
            _ => &self.running,
        }
    }

    /// Asks a storage backend about files or objects, and gives an answer for each name, in order:
    /// `None` if there is none, and otherwise what the backend knows of it, such as a file's `size`.
    ///
    /// The backend gets 64 names at a time, on a thread of the agent's, and asks an object store about
    /// them in parallel. If it fails for one, the whole query does. A timeout or a drop stops
    /// the batches that have not begun.
    #[doc(alias = "nixl_capi_query_mem")]
    pub fn query_many(
        &self,
        kind: MemoryKind,
        names: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Completion<Vec<Option<BTreeMap<String, String>>>> {
        let checked = |(index, name): (usize, &[u8])| {
            check_name(kind, name).map_err(|error| error.context(format_args!("name {index}")))
        };
        let names = Vec::from_iter(names.into_iter().map(|name| name.as_ref().to_vec()));
        let checked = (names.iter().map(Vec::as_slice).enumerate()).try_for_each(checked);
        let start = checked.map(|()| Op::Query(kind, names));
        Completion::start_then(self.engine_for(kind, None), start, Value::into_handle)
    }

    /// Blocks for [`query_many`](Self::query_many) of one name. An object store has 30 s to answer.
    pub fn query(
        &self,
        kind: MemoryKind,
        name: impl AsRef<[u8]>,
    ) -> Result<Option<BTreeMap<String, String>>> {
        // Within `with_raw`, the wait would never end.
        drop(self.engine_for(kind, None).lock()?);
        Ok(self.query_many(kind, [name]).wait()?.pop().flatten())
    }

    /// What another agent needs to connect to this one. It fails if no backend reaches other agents.
    #[doc(alias = "nixl_capi_get_local_md")]
    pub fn metadata(&self) -> Result<Metadata> {
        self.facts.metadata.clone()
    }

    /// Connects to another agent of this crate, and resolves once that has answered.
    ///
    /// The other agent answers by itself. If it also calls `connect`, before or after, it gets its
    /// end of the same connection, and so does a second call here.
    #[doc(
        alias = "nixl_capi_load_remote_md",
        alias = "nixl_capi_agent_make_connection"
    )]
    pub fn connect(&self, metadata: &Metadata) -> Completion<Peer> {
        self.start_connect(Ok(Op::Connect(metadata.clone())))
    }

    /// Connects to a plain NIXL agent, such as Python's, from NIXL's own metadata.
    ///
    /// It is sent nothing but your notifications, so there are no heartbeats, pulls or revocations.
    /// Reach its memory with [`Peer::import_raw`]. Broken framing is a `Malformed` error.
    ///
    /// # Safety
    ///
    /// A NIXL agent made `metadata`, and it has not been altered: it has no checksum, and UCX parses
    /// the addresses and keys in it with no checks.
    pub unsafe fn connect_raw(&self, metadata: &[u8]) -> Completion<Peer> {
        self.start_connect(RawMetadata::parse(metadata).map(Op::ConnectPlain))
    }

    fn start_connect(&self, start: Result<Op>) -> Completion<Peer> {
        let (running, backend) = (self.running.clone(), self.network_backend());
        Completion::start_then(&self.running, start, move |value| {
            value.into_handle().map(|Connected(connection, token)| {
                Peer::new(running, connection, Some(token), backend)
            })
        })
    }

    fn network_backend(&self) -> String {
        let own = self.facts.metadata.as_ref();
        own.map_or(String::new(), |own| own.0.backend.clone())
    }

    /// NIXL's own metadata, for a plain agent: this agent's address and the keys of `exports`, and
    /// of no other memory.
    ///
    /// Such a peer is held to no permission and acknowledges no revocation. So these pools' address
    /// ranges stay reserved for the life of the process, though their pages are freed as usual.
    #[doc(alias = "nixl_capi_get_local_partial_md")]
    pub fn raw_metadata<'a>(
        &self,
        exports: impl IntoIterator<Item = &'a Export>,
    ) -> Result<Vec<u8>> {
        let exports = Vec::from_iter(exports);
        let ids = Vec::from_iter(exports.iter().map(|export| export.descriptor().export));
        let mut engine = self.running.lock()?;
        let metadata = engine.plain_metadata(&ids)?;
        exports.iter().for_each(|export| export.mark_plain());
        Ok(metadata)
    }

    /// The notifications of all peers. Every such stream takes from one queue.
    #[doc(alias = "nixl_capi_get_notifs")]
    pub fn notifications(&self) -> Notifications {
        Notifications::new(&self.running, self.network_backend())
    }

    /// How many notifications were dropped because 256 MiB of them were waiting.
    pub fn dropped_notifications(&self) -> u64 {
        lock(&self.running.queues.inbox).dropped
    }

    /// A view of the regions of `keys`, in order, for a GPU kernel that uses NIXL's device API.
    #[doc(alias = "nixl_capi_prep_mem_view_remote")]
    pub fn view<'a>(&self, keys: impl IntoIterator<Item = &'a RemoteKey>) -> Result<MemoryView> {
        let keys = keys.into_iter().map(|key| key.key.clone()).collect();
        let view = self.running.lock()?.remote_view(keys)?;
        Ok(MemoryView::new(self.running.clone(), view))
    }

    /// The buffers whose operations have failed but which a transport may still use.
    pub fn quarantined(&self) -> Quarantined {
        self.running.queues.quarantine.usage()
    }

    /// Closes every connection, lets them drain for up to `limit`, and destroys the native agent,
    /// which stops whatever is left. It resolves after that, to `TimedOut` if anything was left.
    /// What storage or a GPU has in flight cannot be stopped. It is waited for one second more, and
    /// its buffers come back whenever it ends. Every handle gives `Closed` from here on.
    #[doc(alias = "nixl_capi_destroy_agent")]
    pub fn shutdown(&self, limit: Duration) -> Completion {
        let end = deadline(limit);
        let start = |running: &Running| Completion::start(running, Op::Shutdown(end));
        let mut main = start(&self.running);
        let has_storage =
            self.storage.is_none() && self.backends().iter().any(Backend::handles_storage);
        if has_storage || self.running.gpu.get().is_some() {
            main = main.watched(end + STORAGE_PATIENCE);
        }
        match &self.storage {
            Some(storage) => main.and(start(storage).watched(end + STORAGE_PATIENCE)),
            None => main,
        }
    }

    /// Calls `body` with the native agent, locked. That has no lock of its own, so the pointer may be
    /// used only within such a call. Within it, this agent's blocking methods fail with `Busy`, and its
    /// futures make no progress, so do not wait for one. Take notifications from
    /// [`notifications`](Self::notifications), never with `nixl_capi_get_notifs`.
    #[doc(alias = "as_raw")]
    pub fn with_raw<T>(&self, body: impl FnOnce(nixl_sys::nixl_capi_agent_t) -> T) -> Result<T> {
        self.running.lend(|engine| body(engine.native().raw))
    }

    /// The native agent, for use within [`with_raw`](Self::with_raw). A shutdown ends it.
    pub fn as_raw(&self) -> nixl_sys::nixl_capi_agent_t {
        ptr::with_exposed_provenance_mut(self.facts.address)
    }

    /// The native handles of the [`backends`](Self::backends), in their order, for use as
    /// [`as_raw`](Self::as_raw)'s is. In an agent with other backends too, those for storage belong
    /// to a second native agent, and are null here.
    pub fn backends_as_raw(&self) -> Vec<nixl_sys::nixl_capi_backend_t> {
        let addresses = self.facts.backend_addresses.iter().copied();
        addresses.map(ptr::with_exposed_provenance_mut).collect()
    }
}

memory::impl_debug!(Agent, |it| name = it.name());
