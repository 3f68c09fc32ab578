//! An engine's beginning and end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::env;
use std::sync::Arc;
use std::time::Instant;

use memory::cuda::engine::Drain;
use memory::engine::{check_locked_memory, raw_pool, settlement};
use memory::{Error, ErrorKind, Layout, Pool, Result};

use super::Engine;
use super::call::Calls;
use super::connection::Connection;
use super::context::{Context, Deferred, Lists, Network};
use super::registry::{self, Registry};
use super::store::Queue;
use crate::beacon::Beacon;
use crate::completions::{Outcome, Ticket, Value};
use crate::exit;
use crate::format::envelope::{AgentInfo, Metadata, PROTOCOL};
use crate::format::serdes::RawMetadata;
use crate::host::{self, Identity};
use crate::info::{Backend, MemoryKind};
use crate::native::{self, Handles, NotifMap, c_string};
use crate::queues::Queues;
use crate::settings::Settings;
use crate::ucx_options::UcxOptions;

const PROBE_BYTES: usize = 4096;

impl Engine {
    pub(crate) fn new(mut settings: Settings, queues: Arc<Queues>) -> Result<Self> {
        let lib = native::load()?;
        let storage_queues = settings.backends.iter().map(Queue::of);
        let storage_queues = storage_queues.collect::<Result<_>>()?;
        let (native, backends) = match settings.adopted.clone() {
            Some(handles) => {
                configure_ucx(lib, &mut settings)?;
                (adopt(lib, &handles)?, settings.backends.clone())
            }
            None => build(lib, &mut settings)?,
        };
        let sets = native.socket_sets.iter();
        let watched = sets.filter(|&&set| queues.wakeup.watch(set)).count();
        let network = network(&native, &settings)?;
        let silent = network
            .as_ref()
            .is_some_and(|network| watched == 0 || !network.is_ucx || network.pins);
        let now = Instant::now();
        let mut cx = Context {
            native,
            queues,
            reads_directly: reads_directly(&settings),
            bounces: Default::default(),
            settings,
            network,
            calls: Calls::default(),
            registry: Registry::default(),
            lists: Lists::new(lib)?,
            notif_map: NotifMap::new(lib)?,
            frame: Vec::new(),
            selections: Vec::new(),
            deferred: Vec::new(),
            epoch: now,
            now,
            budget: 0,
            storage_queues,
            active: false,
            dirty: false,
            serial: 0,
        };
        let arrived = Some(NotifMap::new(lib)?);
        cx.native.is_owned = true;
        Ok(Self {
            cx,
            connections: BTreeMap::new(),
            spares: VecDeque::new(),
            endpoints_made: BTreeMap::new(),
            cursor: 0,
            arrived,
            views: BTreeMap::new(),
            queries: Default::default(),
            waits: Vec::new(),
            stopping: None,
            storage_overran: false,
            last_tick: now,
            rested: now,
            pool_driven: now,
            due: None,
            hears_traffic: !silent,
            backends,
        })
    }

    pub(crate) fn uses_verbs(&self) -> bool {
        self.cx.settings.uses_verbs()
    }

    /// Destroys the native agent. Returns what is to be done after unlocking, and the outcome for
    /// each caller that waits for the shutdown.
    pub(crate) fn destroy(mut self) -> (Vec<Deferred>, Vec<(Ticket, Outcome)>) {
        while let Some((&view, _)) = self.views.first_key_value() {
            self.release_view(view);
        }
        self.cx.now = Instant::now();
        self.connections
            .values_mut()
            .for_each(|conn| conn.abandon(&mut self.cx));
        self.spares
            .iter_mut()
            .for_each(|remote_agent| remote_agent.release_probe(&self.cx));
        let connections = self.connections.values();
        let unsettled = connections.filter(|conn| !conn.is_finished()).count();
        let Context {
            native,
            mut calls,
            mut registry,
            mut deferred,
            network,
            ..
        } = self.cx;
        drop(native);
        if unsettled > 0 && registry.has_gpu_pool() {
            Drain::block();
        }
        // Closing the beacon tells peers on this host, after the last copy into their GPU memory and
        // before any pool can change.
        drop(network);

        // A neighbour's `cma` and CUDA IPC need nothing of the agent. All else has ended with it.
        let reachable: BTreeSet<u64> = (self.connections.values())
            .filter(|conn| conn.remote_agent.may_bypass_connection())
            .flat_map(|conn| conn.grants.values().copied())
            .collect();
        while let Some((id, export)) = registry.exports.pop_first() {
            if export.life.frees_its_range() && !reachable.contains(&id) {
                export.exposure.release();
            }
        }
        let connections = self.connections.into_values();
        for (ticket, in_flight) in connections.flat_map(Connection::into_remains) {
            // SAFETY: `into_remains` yields only what the agent's destruction has stopped.
            let buffer = unsafe { in_flight.settled() };
            let joined = match calls.get_mut(ticket) {
                Some(call) => call.join(Ok(()), buffer),
                None => Some((Ok(()), buffer)),
            };
            let Some((_, buffer)) = joined else { continue };
            let reported = calls.remove(ticket).and_then(|call| call.reported);
            let settler = reported.map_or_else(|| settlement().0, |(settler, _)| settler);
            deferred.push(Deferred::Settle(settler, buffer));
        }
        deferred.extend(registry.into_pools().map(Deferred::Pool));

        let result = match unsettled {
            0 if !self.storage_overran => Ok(()),
            0 => Err(Error::new(
                ErrorKind::TimedOut,
                "the agent was destroyed before its transfers to storage had finished",
            )),
            count => Err(Error::new(
                ErrorKind::TimedOut,
                format!("the agent was destroyed before {count} of its connections had drained"),
            )),
        };
        self.waits.retain(|(_, export)| export.is_none());
        let answer = |(ticket, _)| {
            let (result, value) = (result.clone(), Value::None);
            (ticket, Outcome { result, value })
        };
        (deferred, self.waits.into_iter().map(answer).collect())
    }
}

/// Whoever has asked for NIXL's telemetry or threads, or has made the agent, wants NIXL to do the work.
fn reads_directly(settings: &Settings) -> bool {
    let has_telemetry = settings.telemetry || env::var_os("NIXL_TELEMETRY_ENABLE").is_some();
    !has_telemetry && settings.pool_threads == 0 && settings.adopted.is_none()
}

fn configure_ucx(lib: native::Lib, settings: &mut Settings) -> Result<()> {
    settings.configure_ucx(lib)?;
    match settings.uses_verbs() {
        true => check_locked_memory(0),
        false => Ok(()),
    }
}

fn build(lib: native::Lib, settings: &mut Settings) -> Result<(native::Agent, Vec<Backend>)> {
    let (name, threads) = (c_string(&settings.native_name())?, settings.pool_threads);
    // Only 1.5 has this function.
    if threads > 0 && lib.nixl_capi_release_mem_view.is_none() {
        let text = "before 1.5, NIXL frees a lost peer's keys while its other threads use them: upgrade it, or leave num_threads and num_workers unset";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let mut native = native::Agent::new(lib, &name, settings.telemetry, threads > 0)?;
    if settings.has_ucx() {
        // This loads NIXL's UCX. If it fails, so does the backend.
        _ = native.plugin("UCX");
    }
    configure_ucx(lib, settings)?;
    let created = (settings.backends.iter()).map(|it| create(&mut native, it, &settings.ucx));
    let backends = created.collect::<Result<_>>()?;
    if native.pool.len() != threads {
        let text = "the workers of this NIXL's UCX plugin cannot be watched: leave num_threads and num_workers unset";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    Ok((native, backends))
}

fn adopt(lib: native::Lib, handles: &Handles) -> Result<native::Agent> {
    let mut native = native::Agent::borrow(lib, handles);
    exit::after_loading(&format!("adopted agent {handles:?}"));
    let mut own = RawMetadata::parse(&native.partial_metadata(MemoryKind::Dram, &[])?)?;
    own.addresses.retain(|(backend, _)| backend == "UCX");
    own.name += "#0";
    if !own.addresses.is_empty() {
        // SAFETY: NIXL has just made the address, and no connection has the number 0.
        unsafe { native.take_worker(&c_string(&own.name)?, &own.to_bytes()) }?;
    }
    Ok(native)
}

fn create(native: &mut native::Agent, backend: &Backend, ucx: &UcxOptions) -> Result<Backend> {
    let (name, lib) = (backend.name(), native.lib);
    let (created, complaints) =
        lib.ucx_complaints(|| native.create_backend(name, backend.parameters()));
    let error = match created {
        Ok(backend) => return ucx.check_taken(&complaints).map(|()| backend),
        Err(error) => error,
    };
    let plugins = native.plugins().unwrap_or_default();
    if !plugins.iter().any(|plugin| plugin == name) {
        let text = match plugins.join(", ") {
            others if others.is_empty() => format!("NIXL has no plugin {name}, nor any other"),
            others => format!("NIXL has no plugin {name}, only {others}"),
        };
        return Err(native::blame(Error::new(ErrorKind::NotFound, text)));
    }
    match name {
        "UCX" => Err(ucx.explain(error, &complaints)),
        _ => Err(error.context(format_args!("could not create the {name} backend"))),
    }
}

/// The first backend that reaches other agents carries everything to them.
fn network(native: &native::Agent, settings: &Settings) -> Result<Option<Network>> {
    let addresses = RawMetadata::parse(&native.partial_metadata(MemoryKind::Dram, &[])?)?.addresses;
    let address_of = |backend: &Backend| addresses.iter().find(|(name, _)| name == backend.name());
    let mut backends = settings.backends.iter().enumerate();
    let found = backends.find_map(|(index, backend)| Some((index, address_of(backend)?)));
    let Some((index, (backend, address))) = found else {
        return Ok(None);
    };
    let pool = raw_pool(&Pool::new(Layout::paged(1, PROBE_BYTES))?).clone();
    let spans = registry::spans(&pool);
    if settings.adopted.is_some() {
        // If the adoption fails from here on, the agent lives on with this page registered.
        std::mem::forget(pool.clone());
    }
    // SAFETY: the pool outlives the native agent. If this function fails, nobody has its key.
    unsafe { native.register(MemoryKind::Dram, &spans, &[], None) }?;
    let info = AgentInfo {
        protocol: PROTOCOL,
        name: settings.name.clone(),
        incarnation: settings.incarnation,
        process: Identity::this(settings.ucx.offers_cma()),
        heartbeat: u32::try_from(settings.heartbeat.interval.as_millis()).unwrap_or(u32::MAX),
        tcp_segment: settings.ucx.tcp_segment()?,
        backend: backend.clone(),
        address: address.clone(),
        probe_buffer: registry::keys(native, backend, &pool)?,
    };
    let custom = settings.backends[index].custom();
    let chosen = settings.backends.len() > 1 || !custom.is_empty();
    Ok(Some(Network {
        metadata: Metadata(Arc::new(info)),
        options: chosen.then(|| native.options(index, custom)).transpose()?,
        probe_buffer: spans[0],
        is_ucx: backend == "UCX",
        pins: host::has_rdma(),
        beacon: Beacon::new(settings.incarnation)
            .map_err(|error| Error::io("could not make the agent's descriptors", error))?,
        _pool: pool,
    }))
}
