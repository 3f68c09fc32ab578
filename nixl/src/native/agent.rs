//! The native agent: backends, registration, metadata and notifications.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, slice, thread};

use memory::{Error, ErrorKind, Result};
use nixl_sys as sys;

use super::lists::{Answer, Answers, Kinds, Params, Regions, Strings};
use super::{Desc, Lib, NotifMap, Options, blame, c_string, call, fetch, raw};
use crate::exit;
use crate::info::{Backend, MemoryKind};

pub(crate) struct Agent {
    pub(crate) lib: Lib,
    pub(crate) raw: sys::nixl_capi_agent_t,
    pub(crate) backends: Vec<sys::nixl_capi_backend_t>,
    /// The epoll sets in which UCX keeps the TCP sockets of the first worker, and of the others.
    pub(crate) socket_sets: Vec<RawFd>,
    pub(crate) pool_socket_sets: Vec<RawFd>,
    /// Each other worker's endpoint to this agent itself.
    pub(crate) pool: Vec<sys::PoolEndpoint>,
    takeover: Option<sys::Takeover>,
    /// Whether dropping this destroys the agent.
    pub(crate) is_owned: bool,
    /// The deregistrations that have failed, for the engine to log.
    pub(crate) failures: RefCell<Vec<memory::Error>>,
    /// Each `Query` has a clone.
    queries: Arc<()>,
}

/// An agent that other code has made, and its backends.
#[derive(Clone, Debug)]
pub(crate) struct Handles(usize, Vec<usize>);

/// Questions to a storage backend. It waits for the store, so it runs with the engine unlocked.
pub(crate) struct Query {
    lib: Lib,
    agent: sys::nixl_capi_agent_t,
    options: Options,
    _counted: Arc<()>,
}

// SAFETY: NIXL makes its UCX workers in serialised mode, so any one thread at a time may call it,
// and `Agent` is not `Sync`.
unsafe impl Send for Agent {}
// SAFETY: its one call may be made on any thread, and the agent waits for it.
unsafe impl Send for Query {}

impl Handles {
    /// # Safety
    ///
    /// As for [`AgentBuilder::adopt`](crate::AgentBuilder::adopt), while an `Agent` borrows these.
    pub(crate) unsafe fn new(
        agent: sys::nixl_capi_agent_t,
        backends: impl Iterator<Item = sys::nixl_capi_backend_t>,
    ) -> Self {
        let backends = backends.map(|raw| raw.expose_provenance());
        Self(agent.expose_provenance(), backends.collect())
    }
}

impl Agent {
    pub(crate) fn new(lib: Lib, name: &CStr, telemetry: bool, has_pool: bool) -> Result<Self> {
        let config = sys::nixl_capi_agent_config_t {
            // Only in this mode do the workers get locks.
            thread_sync: match has_pool {
                true => sys::NIXL_CAPI_THREAD_SYNC_RW,
                false => sys::NIXL_CAPI_THREAD_SYNC_NONE,
            },
            num_workers: 1,
            // Only used if the environment starts NIXL's etcd thread, which would spin at zero.
            lthr_delay_us: 100_000,
            capture_telemetry: telemetry,
            ..Default::default()
        };
        exit::after_loading("library");
        let _signals = sys::SignalGuard::new();
        // SAFETY: both pointers are valid for the call.
        let raw = unsafe { fetch!(lib.nixl_capi_create_configured_agent(name.as_ptr(), &config)) };
        let raw = raw.map_err(|error| blame(error).context("could not create the agent"))?;
        exit::after_loading("agent");
        let mut agent = Self::borrow(lib, &Handles(raw.expose_provenance(), Vec::new()));
        agent.is_owned = true;
        Ok(agent)
    }

    pub(crate) fn borrow(lib: Lib, Handles(agent, backends): &Handles) -> Self {
        let backends = backends.iter().copied();
        Self {
            lib,
            raw: ptr::with_exposed_provenance_mut(*agent),
            failures: RefCell::default(),
            backends: backends.map(ptr::with_exposed_provenance_mut).collect(),
            socket_sets: Vec::new(),
            pool_socket_sets: Vec::new(),
            pool: Vec::new(),
            takeover: None,
            is_owned: false,
            queries: Arc::default(),
        }
    }

    /// Has `progress` alone drive a borrowed agent's UCX worker, which a brief connection reveals.
    ///
    /// # Safety
    ///
    /// `metadata` is this agent's own address, under the name `alias`, which is not loaded.
    pub(crate) unsafe fn take_worker(&mut self, alias: &CStr, metadata: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and nothing uses the connection.
        unsafe {
            self.takeover = sys::Takeover::of(|| _ = self.load_unnoted(metadata));
            self.invalidate(alias);
        }
        self.takeover.as_ref().map(drop).ok_or_else(|| {
            let text = "could not take the agent's UCX worker over from NIXL";
            Error::new(ErrorKind::Unsupported, text)
        })
    }

    pub(crate) fn plugins(&self) -> Result<Vec<String>> {
        let (lib, _signals) = (self.lib, sys::SignalGuard::new());
        // SAFETY: the agent is live.
        let raw = unsafe { fetch!(lib.nixl_capi_get_available_plugins(self.raw)) }?;
        Strings { lib, raw }.to_vec()
    }

    pub(crate) fn plugin(&self, name: &str) -> Result<Backend> {
        let lib = self.lib;
        let (plugin, _signals) = (c_string(name)?, sys::SignalGuard::new());
        let mut kinds = ptr::null_mut();
        // SAFETY: the agent is live, and both results are ours once the call has succeeded.
        unsafe {
            let params =
                fetch!(lib.nixl_capi_get_plugin_params(self.raw, plugin.as_ptr(), &mut kinds))?;
            exit::after_loading(&format!("plugin {name}"));
            self.describe(name, kinds, params)
        }
    }

    /// Backends are numbered in the order of their creation.
    pub(crate) fn create_backend(
        &mut self,
        name: &str,
        values: &BTreeMap<String, String>,
    ) -> Result<Backend> {
        let (lib, plugin) = (self.lib, c_string(name)?);
        let params = Params::new(lib, values)?;
        // Its UCX must have been loaded under an earlier guard by the time it opens sockets.
        let _ = self.plugin(name);
        let _signals = sys::SignalGuard::new();
        // SAFETY: the agent is live, and the pointers are valid for the call.
        let (backend, mut created) = sys::Created::by(|| unsafe {
            fetch!(lib.nixl_capi_create_backend(self.raw, plugin.as_ptr(), params.raw))
        });
        self.backends.push(backend?);
        exit::after_loading(&format!("backend {name}"));
        // Every worker has as many, and they are made in order.
        let each = created.socket_sets.len() / (1 + created.pooled.len());
        self.socket_sets.extend(created.socket_sets.drain(..each));
        self.pool_socket_sets.extend(created.socket_sets);
        self.pool.extend(created.pooled);
        self.backend(self.backends.len() - 1, name)
    }

    pub(crate) fn backend(&self, index: usize, name: &str) -> Result<Backend> {
        let (lib, backend, mut kinds) = (self.lib, self.backends[index], ptr::null_mut());
        // SAFETY: the agent is live and the backend is its own. Both lists are ours.
        unsafe {
            let params = fetch!(lib.nixl_capi_get_backend_params(self.raw, backend, &mut kinds))?;
            self.describe(name, kinds, params)
        }
    }

    /// # Safety
    ///
    /// The caller hands over both lists.
    unsafe fn describe(
        &self,
        name: &str,
        kinds: sys::nixl_capi_mem_list_t,
        params: sys::nixl_capi_params_t,
    ) -> Result<Backend> {
        let lib = self.lib;
        let (kinds, params) = (Kinds { lib, raw: kinds }, Params { lib, raw: params });
        Ok(Backend::described(name, kinds.to_vec()?, params.to_map()?))
    }

    pub(crate) fn options(&self, backend: usize, custom: &[u8]) -> Result<Options> {
        Options::new(self.lib, self.backends[backend], custom)
    }

    /// # Safety
    ///
    /// The spans stay allocated (or open) until they are deregistered or the agent is destroyed.
    pub(crate) unsafe fn register(
        &self,
        kind: MemoryKind,
        spans: &[Desc],
        label: &[u8],
        options: Option<&Options>,
    ) -> Result<()> {
        let lib = self.lib;
        let list = Regions::new(lib, kind, spans, label)?;
        // SAFETY: the handles are live, and the caller vouches for the spans.
        unsafe { call!(lib.nixl_capi_register_mem(self.raw, list.raw, raw(options))) }
    }

    /// # Safety
    ///
    /// No request that names the spans is in flight or will be posted.
    pub(crate) unsafe fn deregister(
        &self,
        kind: MemoryKind,
        spans: &[Desc],
        options: Option<&Options>,
    ) {
        let lib = self.lib;
        let result = Regions::new(lib, kind, spans, &[]).and_then(|list| {
            // SAFETY: the handles are live, and the caller vouches that the spans are idle.
            unsafe { call!(lib.nixl_capi_deregister_mem(self.raw, list.raw, raw(options))) }
        });
        self.failures.borrow_mut().extend(result.err());
    }

    pub(crate) fn query(&self, options: Options) -> Query {
        Query {
            lib: self.lib,
            agent: self.raw,
            options,
            _counted: self.queries.clone(),
        }
    }

    /// The keys of these registered spans alone, or with no spans the agent's addresses alone.
    pub(crate) fn partial_metadata(&self, kind: MemoryKind, spans: &[Desc]) -> Result<Vec<u8>> {
        let lib = self.lib;
        let list = Regions::new(lib, kind, spans, &[])?;
        let (mut data, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the handles are live. On success `data` is `len` bytes from `malloc`.
        unsafe {
            call!(lib.nixl_capi_get_local_partial_md(
                self.raw,
                list.raw,
                &mut data,
                &mut len,
                ptr::null_mut()
            ))?;
            let bytes = slice::from_raw_parts(data.cast::<u8>(), len).to_vec();
            libc::free(data);
            Ok(bytes)
        }
    }

    /// Returns the UCX endpoints, if `metadata` has the address of a new peer.
    ///
    /// # Safety
    ///
    /// A NIXL agent made the addresses and keys in `metadata`: UCX parses them with no checks.
    pub(crate) unsafe fn load(&self, metadata: &[u8]) -> Result<sys::Created> {
        // SAFETY: the caller's promise.
        let (loaded, created) = sys::Created::by(|| unsafe { self.load_unnoted(metadata) });
        loaded.map(|()| created)
    }

    /// # Safety
    ///
    /// As for `load`.
    unsafe fn load_unnoted(&self, metadata: &[u8]) -> Result<()> {
        let (lib, bytes) = (self.lib, metadata.as_ptr().cast());
        // SAFETY: the caller vouches for the bytes, and on success the name is from `strdup`.
        unsafe {
            let name = fetch!(lib.nixl_capi_load_remote_md(self.raw, bytes, metadata.len()))?;
            libc::free(name.cast());
        }
        Ok(())
    }

    pub(crate) fn is_loaded(&self, agent: &CStr) -> bool {
        let lib = self.lib;
        // SAFETY: the agent is live, and a null list asks about the name alone.
        unsafe { call!(lib.nixl_capi_check_remote_md(self.raw, agent.as_ptr(), ptr::null_mut())) }
            .is_ok()
    }

    pub(crate) fn make_connection(&self, agent: &CStr) -> Result<()> {
        let lib = self.lib;
        // SAFETY: the agent is live.
        unsafe {
            call!(lib.nixl_capi_agent_make_connection(self.raw, agent.as_ptr(), ptr::null_mut()))
        }
    }

    /// # Safety
    ///
    /// Every request and view that names `agent` has been released: this destroys their keys.
    pub(crate) unsafe fn invalidate(&self, agent: &CStr) {
        // SAFETY: the caller's promise. It fails only if the name is unknown already.
        unsafe { (self.lib.nixl_capi_invalidate_remote_md)(self.raw, agent.as_ptr()) };
    }

    /// NIXL copies the bytes, and reports nothing further.
    pub(crate) fn notify(&self, agent: &CStr, bytes: &[u8]) -> Result<()> {
        let lib = self.lib;
        // SAFETY: the agent is live, and the pointers are valid for the call.
        unsafe {
            call!(lib.nixl_capi_gen_notif(
                self.raw,
                agent.as_ptr(),
                bytes.as_ptr().cast(),
                bytes.len(),
                ptr::null_mut()
            ))
        }
    }

    /// Runs the transports until they are idle, and adds what has arrived to `notif_map`.
    pub(crate) fn progress(&mut self, notif_map: &mut NotifMap) {
        if let Some(takeover) = &self.takeover {
            // SAFETY: the agent is live, and this is its only user.
            unsafe { takeover.progress(&mut self.socket_sets) }
        }
        // SAFETY: the handles are live. A backend's failure shows in its own transfers.
        unsafe { (self.lib.nixl_capi_get_notifs)(self.raw, notif_map.raw, ptr::null_mut()) };
    }

    /// The pool's threads do this only while they have requests, and closing an endpoint needs it too.
    pub(crate) fn progress_pool(&self) {
        // SAFETY: the agent is live, and has a pool only if `new` was told so.
        self.pool.iter().for_each(|it| unsafe { it.progress() });
    }
}

impl Query {
    pub(crate) fn run(self, kind: MemoryKind, names: &[Vec<u8>]) -> Result<Vec<Answer>> {
        let lib = self.lib;
        let span = Desc {
            address: 0,
            len: 0,
            device: 0,
        };
        let mut list = Regions::new(lib, kind, &[], &[])?;
        names.iter().try_for_each(|name| list.push(span, name))?;
        let answers = Answers::new(lib)?;
        // SAFETY: the agent's destruction waits for this query. The call goes straight to the
        // backend, and NIXL takes no lock for it even in an agent that is shared by threads.
        unsafe {
            call!(lib.nixl_capi_query_mem(self.agent, list.raw, answers.raw, self.options.raw))
        }?;
        (0..names.len()).map(|index| answers.get(index)).collect()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // Only an engine that has panicked ends before its queries.
        while Arc::get_mut(&mut self.queries).is_none() {
            thread::sleep(Duration::from_millis(1));
        }
        self.takeover = None;
        if !self.is_owned {
            return;
        }
        // SAFETY: these are the handles' last uses.
        unsafe {
            for &backend in &self.backends {
                (self.lib.nixl_capi_destroy_backend)(backend);
            }
            (self.lib.nixl_capi_destroy_agent)(self.raw);
        }
    }
}
