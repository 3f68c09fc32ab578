//! The importer's side: asking for a key, choosing its path, and letting go of it.

use std::sync::Arc;

use memory::{Error, ErrorKind, Location, Result};

use super::connection::Connection;
use super::device::no_cuda;
use super::key::{GpuMap, Key, Path};
use super::slab::Id;
use super::state::{Deferred, Shared, State};
use super::table::Topic;
use super::ticket::Ticket;
use crate::direct::Direct;
use crate::wire::{Control, Descriptor, Grant, Refusal, RegionKey, Share};

/// Transports that read and write another GPU's memory with no help from its process.
const DEVICE_RMA: &[&str] = &["cuda_ipc", "rocm_ipc"];

impl State {
    /// Asks the owner for a key. The ticket resolves when it has answered.
    pub fn import(&mut self, connection: Id, descriptor: &Descriptor) -> Result<(Id, Ticket<()>)> {
        let peer = self.admit_on(connection)?;
        if peer.plain {
            let text = "a plain peer has no descriptors: import its key with import_raw";
            return Err(Error::new(ErrorKind::Unsupported, text).with_peer(&peer.label));
        }
        if peer.peer_context != Some(descriptor.context) {
            let text = "the descriptor is from another context, or an earlier life of this peer";
            return Err(Error::new(ErrorKind::Stale, text).with_peer(&peer.label));
        }
        let id = self.new_key(connection)?;
        let (key, export) = (id.0, descriptor.export);
        self.send_control(connection, Control::Import { key, export }, &[]);
        let answered = self.until(Topic::Key(id), id, |state, id| match state.keys.get(id) {
            Some(key) if key.life.error().is_some() => key.life.error().cloned().map(Err),
            Some(key) if matches!(key.gpu_map, GpuMap::Opening) => None,
            Some(key) => key.grant.is_some().then_some(Ok(())),
            None => Some(Err(Connection::gone())),
        });
        Ok((id, answered))
    }

    /// # Safety
    /// The keys are whole, and are the peer's.
    pub unsafe fn import_raw(&mut self, connection: Id, regions: &[RegionKey]) -> Result<Id> {
        self.admit_on(connection)?;
        let id = self.new_key(connection)?;
        // SAFETY: the caller's promise.
        unsafe { self.unpack(id, regions) }.inspect_err(|_| self.disown_key(id))?;
        self.keys[id].path = Some(Path::Native);
        self.keys[id].is_native_for_host = true;
        Ok(id)
    }

    fn new_key(&mut self, connection: Id) -> Result<Id> {
        self.keys.reserve()?;
        Ok(self.keys.insert(Key {
            connection,
            ..Key::default()
        }))
    }

    /// Refuses a key that has been withdrawn, or whose connection takes no new work.
    #[inline(always)]
    pub fn admit_key(&self, id: Id) -> Result<&Key> {
        let key = &self.keys[id];
        self.admit_on(key.connection)?;
        key.life.error().cloned().map_or(Ok(key), Err)
    }

    /// Unpacking succeeds on a failed endpoint and crashes on a closed one, so the check and the
    /// call share one hold of the lock.
    unsafe fn unpack(&mut self, id: Id, regions: &[RegionKey]) -> Result<()> {
        let connection_id = self.admit_key(id)?.connection;
        let connection = &self.connections[connection_id];
        let (Some(native), Some(endpoint)) = (&self.native, &connection.endpoint) else {
            return Err(Connection::gone());
        };
        // SAFETY: the caller's promise.
        let unpack =
            |each: &RegionKey| Ok((each.address, unsafe { native.unpack(endpoint, &each.key) }?));
        let unpacked: Result<_, crate::native::Status> = regions.iter().map(unpack).collect();
        match (unpacked, native.failure(endpoint)) {
            (_, Some(status)) => Err(self.fail_connection(connection_id, status.request_error())),
            (Ok(keys), None) => {
                self.keys[id].native = keys;
                Ok(())
            }
            (Err(status), None) => status.check("cannot unpack the peer's key"),
        }
    }

    pub fn take_grant(&mut self, connection: Id, id: Id, holder: u64, data: &[u8]) -> Result<()> {
        let grant = Grant::from_bytes(data)?;
        match self.keys.get_mut(id) {
            Some(key)
                if key.connection == connection
                    && key.life.error().is_none()
                    && key.holder.is_none() =>
            {
                let (geometry, location) =
                    (grant.descriptor.geometry.clone(), grant.descriptor.location);
                let offered = grant.direct.clone();
                key.holder = Some(holder);
                key.grant = Some(grant);
                if let Some((_, Share::Device(handle))) = offered
                    && self.settings.allows_direct(location)
                {
                    self.start_mapping(id, &handle, &geometry);
                }
                self.operations.notify(Topic::Key(id));
            }
            _ => self.send_control(connection, Control::Release { holder }, &[]),
        }
        Ok(())
    }

    pub fn withdraw_key(&mut self, connection: Id, id: Id, refusal: Refusal) {
        let key = self.keys.get(id);
        if key.is_some_and(|key| key.connection == connection) {
            let peer = &self.connections[connection].label;
            self.end_key(id, &refusal.error().with_peer(peer));
        }
    }

    /// Ends every key of a connection. Its end tells the owner.
    pub fn withdraw_keys(&mut self, connection: Id, error: &Error) {
        for id in self.keys.select(|key| key.connection == connection) {
            self.keys[id].holder = None;
            self.end_key(id, error);
        }
    }

    fn end_key(&mut self, id: Id, error: &Error) {
        self.keys[id].life.end(error.clone());
        self.operations.notify(Topic::Key(id));
        self.tidy_key(id);
    }

    /// The last handle to the key has gone.
    pub fn disown_key(&mut self, id: Id) {
        self.keys[id].is_disowned = true;
        let error = Error::new(ErrorKind::Closed, "the key has been dropped");
        self.end_key(id, &error);
    }

    /// Once a key takes no new work and its last operation has settled: destroys it, unmaps it and
    /// tells the owner.
    pub fn tidy_key(&mut self, id: Id) {
        let Some(key) = self.keys.get_mut(id).filter(|it| it.life.can_be_returned()) else {
            return;
        };
        key.native.clear();
        key.gpu_map = GpuMap::None;
        self.deferred
            .extend(key.direct.take().map(Deferred::Direct));
        let (connection, holder) = (key.connection, key.holder.take());
        if key.is_disowned {
            self.keys.remove(id);
        }
        if let Some(holder) = holder {
            self.send_control(connection, Control::Release { holder }, &[]);
        }
    }

    fn settle_route(
        &mut self,
        id: Id,
        grant: &Grant,
        wanted: Option<Path>,
        direct: &mut Option<Arc<Direct>>,
        cuda_maps_it: bool,
    ) -> Result<Path> {
        let Key {
            connection, holder, ..
        } = *self.admit_key(id)?;
        let peer = &self.connections[connection];
        let on_host = grant.descriptor.location == Location::Host;
        let keys = grant.regions.iter().map(|region| &region.key[..]);
        let rdma = (self.native.as_ref().zip(peer.endpoint.as_ref()))
            .filter(|_| (on_host || self.settings.cuda) && peer.lanes.include_verbs())
            .and_then(|(native, endpoint)| native.rdma_to(endpoint, keys));
        let in_hardware = rdma.is_some();
        let keys = grant.regions.iter().map(|region| &region.key[..]);
        let between_gpus = (self.native.as_ref().zip(peer.endpoint.as_ref()))
            .filter(|_| !in_hardware && cuda_maps_it)
            .and_then(|(native, endpoint)| native.domains_to(endpoint, DEVICE_RMA, keys));
        let route = match wanted {
            Some(Path::Native) if !on_host && !self.settings.cuda => return Err(no_cuda()),
            Some(route) => route,
            None if direct.is_some() => Path::Direct,
            None if in_hardware || between_gpus.is_some() => Path::Native,
            None => Path::Served,
        };
        if wanted.is_none() && route == Path::Served && !on_host {
            let peer = peer.label.clone();
            self.log(move || tracing::warn!(peer, "GPU memory will be copied through the host"));
        }
        let key = &mut self.keys[id];
        key.refuses_emulation = wanted == Some(Path::Native) && !self.settings.unguarded;
        if wanted.is_none() || key.refuses_emulation {
            key.between_gpus = between_gpus;
            key.rdma = rdma;
        }
        if route == Path::Native {
            // SAFETY: the keys come from the endpoint's peer, and have passed their checksum.
            unsafe { self.unpack(id, &grant.regions) }?;
        } else if let Some(holder) = holder {
            self.send_control(connection, Control::Waive { holder }, &[]);
        }
        self.admit_key(id)?;
        let key = &mut self.keys[id];
        key.path = Some(route);
        let is_diverted =
            key.rdma.is_none() && (key.between_gpus.is_some() || key.refuses_emulation);
        key.is_native_for_host = route == Path::Native && !is_diverted;
        key.direct = direct.take();
        key.on_gpu = !on_host;
        Ok(route)
    }
}

impl Shared {
    /// Chooses the path of a key that the owner has granted, and gives it with the address of each
    /// region. Mapping happens outside the lock.
    pub fn choose_route(
        &self,
        id: Id,
        asked: &Descriptor,
        wanted: Option<Path>,
    ) -> Result<(Path, Box<[u64]>)> {
        let ((grant, holder), gpu_map) = {
            let mut state = self.lock();
            let holder = state.admit_key(id)?.holder;
            let key = &mut state.keys[id];
            let granted = key.grant.take().zip(holder).ok_or_else(Connection::gone)?;
            (granted, std::mem::take(&mut key.gpu_map))
        };
        if grant.descriptor != *asked {
            let text = "the descriptor differs from what its owner exported";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let on_gpu = match gpu_map {
            GpuMap::Opened(outcome) => Some(outcome),
            _ => None,
        };
        // Where CUDA refuses us, it refuses UCX, which then emulates the transfer.
        let cuda_maps_it = matches!(on_gpu, Some(Ok(_)));
        let mut direct = match wanted {
            Some(Path::Direct) => Some(Direct::open(&grant, holder, on_gpu)?),
            // UCX does the copies, and this shows the owner when they have provably ended.
            Some(Path::Native) if cuda_maps_it && asked.access.can_write() => {
                Direct::open(&grant, holder, on_gpu).ok()
            }
            None if self.settings.allows_direct(asked.location) && grant.direct.is_some() => {
                let fall_back =
                    |error: &Error| tracing::debug!(%error, "not using the direct path");
                Direct::open(&grant, holder, on_gpu)
                    .inspect_err(fall_back)
                    .ok()
            }
            _ => None,
        }
        .map(Arc::new);
        let path = (self.lock()).settle_route(id, &grant, wanted, &mut direct, cuda_maps_it)?;
        Ok((path, grant.regions.iter().map(|it| it.address).collect()))
    }
}
