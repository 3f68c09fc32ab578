//! The calls that wait for no peer, and so run on the caller's thread.

use std::fs::File;
use std::sync::Arc;

use memory::engine::{RawPool, Selection};
use memory::{Access, Error, ErrorKind, Layout, Location, Result};

use super::Engine;
use super::connect::connection;
use super::connection::Connection;
use super::context::Context;
use super::registry;
use super::remote_agent::RemoteAgent;
use super::store::Store;
use crate::connection_info::{ConnectionInfo, shut_down};
use crate::format::envelope::{Keys, Metadata, place};
use crate::format::serdes::RawMetadata;
use crate::info::{Backend, Cost, Domains, MemoryKind, Telemetry, Transport};
use crate::native::{self, Desc, Direction, View, c_string};
use crate::queues::{Key, Resource, Token};

/// A memory view, and what it keeps registered or loaded.
pub(super) struct Viewed {
    view: View,
    pool: Option<u64>,
    keys: Vec<Arc<Key>>,
}

/// Storage to register.
pub(crate) struct StoreSpec {
    pub(crate) kind: MemoryKind,
    pub(crate) name: String,
    /// The descriptor or the device's number. An object is given one.
    pub(crate) device: Option<u64>,
    pub(crate) len: usize,
    pub(crate) access: Access,
    pub(crate) file: Option<File>,
}

impl Engine {
    pub(crate) fn native(&self) -> &native::Agent {
        &self.cx.native
    }

    /// Has the UCX plugin make its state for the calling thread, as it does for any request.
    #[cold]
    pub(crate) fn init_thread_state(&mut self) -> bool {
        let cx = &mut self.cx;
        let Some(network) = cx.network.as_ref().filter(|network| network.is_ucx) else {
            return false;
        };
        let (local, remote) = cx.lists.cleared(MemoryKind::Dram, MemoryKind::Dram);
        let filled = local
            .push(network.probe_buffer)
            .and(remote.push(network.probe_buffer));
        let name = filled.and(c_string(&cx.settings.native_name()));
        let request = name.and_then(|name| {
            // With a parameter of the user's, the plugin might not make that state.
            let index = self.backends.iter().position(|it| it.name() == "UCX");
            let options = index.map(|at| cx.native.options(at, &[])).transpose()?;
            cx.native
                .request(Direction::Write, local, remote, &name, options.as_ref())
        });
        request.map(|request| cx.native.release(request)).is_ok()
    }

    pub(crate) fn metadata(&self) -> Result<Metadata> {
        let text = "none of the agent's backends reaches other agents: add UCX";
        let metadata = self.cx.network.as_ref().map(|it| it.metadata.clone());
        metadata.ok_or_else(|| Error::new(ErrorKind::Unsupported, text))
    }

    pub(crate) fn register(&mut self, pool: &RawPool) -> Result<(Token, Domains)> {
        self.check_running()?;
        let domains = self.cx.register(pool)?;
        let resource = Resource::Registration { pool: pool.id() };
        Ok((self.cx.queues.token(resource), domains))
    }

    pub(crate) fn export(&mut self, pool: &RawPool, access: Access) -> Result<u64> {
        self.check_running()?;
        let mut keys = match self.cx.registry.is_copied(pool) {
            true => Keys::served(pool),
            false => registry::keys(&self.cx.native, &self.metadata()?.0.backend, pool)?,
        };
        keys.mappable = super::device::is_mappable(&self.cx, pool);
        self.cx.registry.export(pool, keys, access)
    }

    /// NIXL's own form of the agent's address and the keys of these exports.
    pub(crate) fn plain_metadata(&mut self, exports: &[u64]) -> Result<Vec<u8>> {
        let (own, registry) = (self.metadata()?.0, &mut self.cx.registry);
        if own.tcp_segment < 64 << 10 {
            let message = "a plain agent would overrun a TCP_RX_SEG_SIZE below 64k: raise it";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let is_live = |id| (registry.exports.get(id)).is_some_and(|it| !it.life.is_revoked());
        if !exports.iter().all(is_live) {
            let text = "an export is revoked, or is another agent's";
            return Err(Error::new(ErrorKind::Stale, text));
        }
        if (exports.iter()).any(|id| registry.exports[id].keys.are_served()) {
            let text = "an RDMA device cannot pin a read-only pool, so no plain agent can reach it";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let mut entries = Vec::new();
        for (_, export) in (registry.exports.iter_mut()).filter(|(id, _)| exports.contains(id)) {
            export.life.lose_keys(None);
            entries.extend(export.keys.entries(&own.backend));
        }
        entries.sort_by_key(|entry| (entry.kind.code(), entry.span.rank()));
        entries.dedup_by_key(|entry| (entry.kind, entry.span));
        Ok(RawMetadata {
            name: self.cx.settings.native_name(),
            addresses: vec![(own.backend.clone(), own.address.clone())],
            entries,
        }
        .to_bytes())
    }

    /// # Safety
    ///
    /// The peer's NIXL made the keys in `blob`.
    pub(crate) unsafe fn load_plain(
        &mut self,
        connection: &ConnectionInfo,
        mut blob: RawMetadata,
    ) -> Result<()> {
        let backend = self.metadata()?.0.backend.clone();
        let (conn, cx) = self.open_conn(connection)?;
        blob.entries.retain(|entry| *entry.backend == backend);
        // SAFETY: the caller's promise.
        let loaded = unsafe { conn.remote_agent.load(cx, blob.entries) };
        conn.check(cx);
        loaded.map(drop)
    }

    pub(crate) fn import_plain(
        &mut self,
        connection: &Arc<ConnectionInfo>,
        layout: Layout,
        location: Location,
        addresses: &[usize],
    ) -> Result<Key> {
        let remote_agent = &self.open_conn(connection)?.0.remote_agent;
        let (kind, len) = (place(location).0, layout.region_bytes());
        let region = |&address: &usize| {
            remote_agent.find(kind, address, len).ok_or_else(|| {
                let text = format!(
                    "the peer's metadata has no {kind} range with {len} bytes at {address:#x}"
                );
                connection.error(ErrorKind::OutOfRange, text)
            })
        };
        let regions = addresses.iter().map(region).collect::<Result<_>>()?;
        Ok(Key {
            kind,
            location,
            transport: match location {
                Location::Host => connection.transport(),
                _ => Transport::Unknown,
            },
            ..Key::new(connection.clone(), layout, regions)
        })
    }

    pub(crate) fn prepare(
        &mut self,
        direction: Direction,
        local: (&RawPool, &Selection),
        key: &Key,
        remote: &Selection,
    ) -> Result<Token> {
        let (conn, cx) = self.open_conn(&key.connection)?;
        let plan = conn.prepare(cx, direction, local, key, remote)?;
        Ok(cx.queues.token(Resource::Plan {
            connection: key.connection.id,
            plan,
        }))
    }

    pub(crate) fn estimate(&mut self, key: &Key, plan: &Token) -> Result<Cost> {
        let conn = self.connections.get_mut(&key.connection.id);
        conn.ok_or_else(|| key.connection.outlived())?
            .estimate(&mut self.cx, key, plan)
    }

    pub(crate) fn requests(
        &self,
        key: &Key,
        plan: &Token,
    ) -> Result<impl Iterator<Item = &native::Request>> {
        let conn = self.connections.get(&key.connection.id);
        let plan = (conn.ok_or_else(|| key.connection.outlived())?).plan(&self.cx, key, plan)?;
        Ok(plan.requests.iter().map(|(request, _)| request))
    }

    pub(crate) fn telemetry(&self, key: &Key, plan: &Token) -> Result<Telemetry> {
        let requests = self.requests(key, plan)?;
        let records = requests.map(|request| self.cx.native.telemetry(request));
        let total = records.reduce(|total, record| Ok(total?.join(record?)));
        total.unwrap_or_else(|| {
            let text = "an empty transfer has no telemetry";
            Err(Error::new(ErrorKind::NotFound, text))
        })
    }

    /// The first of the agent's backends that handles `kind`, unless one is named.
    fn backend_for(
        &self,
        kind: MemoryKind,
        name: Option<&str>,
    ) -> Result<(usize, native::Options)> {
        let suits = |backend: &Backend| backend.suits(kind, name);
        let Some(index) = self.backends.iter().position(suits) else {
            let message = format!(
                "the agent has no {} for {kind} memory: add one to its builder",
                name.map_or("backend".into(), |name| format!("{name} backend"))
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let custom = self.cx.settings.backends[index].custom();
        Ok((index, self.cx.native.options(index, custom)?))
    }

    pub(crate) fn query(&self, kind: MemoryKind) -> Result<native::Query> {
        self.check_running()?;
        Ok(self.cx.native.query(self.backend_for(kind, None)?.1))
    }

    /// Returns the storage's key and its backend.
    pub(crate) fn register_storage(
        &mut self,
        spec: StoreSpec,
        backend: Option<&str>,
    ) -> Result<(Key, Backend)> {
        self.check_running()?;
        let (kind, name, len) = (spec.kind, spec.name, spec.len);
        let (index, options) = self.backend_for(kind, backend)?;
        let id = self.cx.next_id();
        let span = Desc {
            address: 0,
            len,
            device: spec.device.unwrap_or(id),
        };
        let connections = self.connections.values();
        let mut stores = connections.filter_map(|conn| conn.remote_agent.storage.as_ref());
        if stores.any(|store| (store.kind, store.span.device) == (kind, span.device)) {
            let text = format!("{name} is registered already");
            return Err(Error::new(ErrorKind::Busy, text));
        }
        let connection = connection(id, &name, &self.cx.settings.native_name(), None)?;
        let label = match kind {
            MemoryKind::Object => name.as_bytes(),
            _ => &[],
        };
        let native = &self.cx.native;
        // SAFETY: the remote agent keeps the file open until it deregisters it, and the other kinds are names.
        unsafe { native.register(kind, &[span], label, Some(&options)) }?;
        let mut remote_agent = RemoteAgent::new(connection.clone());
        remote_agent.storage = Some(Store {
            kind,
            span,
            options,
            backend: index,
            file: spec.file,
        });
        let mut conn = Connection::new(&self.cx, remote_agent, None);
        conn.handles = 1;
        self.connections.insert(id, conn);
        let (layout, regions) = (Layout::paged(1, len), Box::new([(0, span.device)]));
        let key = Key {
            kind,
            access: spec.access,
            _token: Some(self.cx.queues.token(Resource::Connection(id)).into()),
            ..Key::new(connection, layout, regions)
        };
        Ok((key, self.backends[index].clone()))
    }

    pub(crate) fn local_view(&mut self, pool: &RawPool) -> Result<(Token, usize)> {
        let cx = &mut self.cx;
        let kind = place(pool.location()).0;
        let (list, _) = cx.lists.cleared(kind, kind);
        registry::spans(pool)
            .into_iter()
            .try_for_each(|span| list.push(span))?;
        cx.registry.acquire(pool.id())?;
        let view = cx.native.local_view(list, Context::options(&cx.network));
        let view = view.inspect_err(|_| cx.release_pool(pool.id()))?;
        Ok(self.keep_view(view, Some(pool.id()), Vec::new()))
    }

    pub(crate) fn remote_view(&mut self, keys: Vec<Arc<Key>>) -> Result<(Token, usize)> {
        let mut spans = Vec::new();
        for key in &keys {
            let (conn, cx) = self.open_conn(&key.connection)?;
            conn.check(cx);
            conn.admit(cx, key)?;
            // NIXL would wait, without end, for the endpoint to connect.
            if conn.remote_agent.flushed == 0 {
                let text = "the connection is still being set up: try again";
                return Err(key.connection.error(ErrorKind::Busy, text));
            }
            let alias = &*key.connection.alias;
            for (index, &(address, device)) in key.regions.iter().enumerate() {
                let len = key.geometry.region_bytes(index);
                let span = Desc {
                    address,
                    len,
                    device,
                };
                spans.push((alias, span));
            }
        }
        let kind = keys.first().map(|key| key.kind);
        let Some(kind) = kind.filter(|&kind| keys.iter().all(|key| key.kind == kind)) else {
            let text = "a view needs at least one key, and all of one kind of memory";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        };
        let options = Context::options(&self.cx.network);
        let view = self.cx.native.remote_view(kind, &spans, options)?;
        for key in &keys {
            self.with_conn(key.connection.id, |conn, _| conn.add_view(key));
        }
        Ok(self.keep_view(view, None, keys))
    }

    fn keep_view(&mut self, view: View, pool: Option<u64>, keys: Vec<Arc<Key>>) -> (Token, usize) {
        let (id, address) = (self.cx.next_id(), view.0.expose_provenance());
        self.views.insert(id, Viewed { view, pool, keys });
        (self.cx.queues.token(Resource::View(id)), address)
    }

    pub(super) fn release_view(&mut self, id: u64) {
        let Some(Viewed { view, pool, keys }) = self.views.remove(&id) else {
            return;
        };
        self.cx.native.release_view(view);
        pool.into_iter().for_each(|pool| self.cx.release_pool(pool));
        for key in keys {
            self.with_conn(key.connection.id, |conn, _| conn.remove_view(&key));
        }
        self.cx.dirty = true;
    }

    fn open_conn(
        &mut self,
        connection: &ConnectionInfo,
    ) -> Result<(&mut Connection, &mut Context)> {
        let conn = self.connections.get_mut(&connection.id);
        let conn = conn.filter(|conn| std::ptr::eq(&**conn.info(), connection) && conn.is_open());
        Ok((conn.ok_or_else(|| connection.ended())?, &mut self.cx))
    }

    fn check_running(&self) -> Result<()> {
        self.stopping.map_or(Ok(()), |_| Err(shut_down()))
    }
}
