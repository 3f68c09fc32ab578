//! The importer's side: asking for a key, choosing its path, and letting go of it.

use std::sync::Arc;

use memory::{Error, ErrorKind, Location, Result};

use super::records::{Connection, Key, Route};
use super::slab::Id;
use super::state::{Chore, Shared, State, Topic};
use super::ticket::Ticket;
use crate::direct::Direct;
use crate::wire::{Control, Descriptor, Grant, Refusal, RegionKey};

/// Transports that read and write a peer's memory with no help from its processor. On the others
/// UCX emulates that, checks nothing, and aborts the owner if the initiator dies.
const RDMA: &[&str] = &["rc", "dc", "gga", "srd"];
/// The same, between two GPUs.
const DEVICE_RMA: &[&str] = &["cuda_ipc", "rocm_ipc"];

impl State {
    /// Asks the owner for a key. The ticket resolves when it has answered.
    pub fn import(&mut self, connection: Id, descriptor: &Descriptor) -> Result<(Id, Ticket<()>)> {
        let peer = self.admit_on(connection)?;
        if peer.plain {
            let text = "a plain peer has no descriptors: import its key with import_raw";
            return Err(Error::new(ErrorKind::Unsupported, text).with_peer(&peer.label));
        }
        if peer.peer != Some(descriptor.worker) {
            let text = "the descriptor is from another worker, or an earlier life of this peer";
            return Err(Error::new(ErrorKind::Stale, text).with_peer(&peer.label));
        }
        let id = self.new_key(connection)?;
        let (key, export) = (id.0, descriptor.export);
        self.send_control(connection, Control::Import { key, export }, &[]);
        let answered = self.until(Topic::Key(id), id, |state, id| match state.keys.get(id) {
            Some(Key {
                error: Some(error), ..
            }) => Some(Err(error.clone())),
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
        Ok(id)
    }

    fn new_key(&mut self, connection: Id) -> Result<Id> {
        self.keys.reserve()?;
        Ok(self.keys.insert(Key {
            connection,
            holder: None,
            grant: None,
            route: Route::Native,
            location: Location::Host,
            native: Vec::new(),
            direct: None,
            error: None,
            users: 0,
            owned: true,
        }))
    }

    /// Refuses a key that has been withdrawn, or whose connection takes no new work.
    #[inline]
    pub fn admit_key(&self, id: Id) -> Result<&Key> {
        let key = &self.keys[id];
        self.admit_on(key.connection)?;
        key.error.clone().map_or(Ok(key), Err)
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
            (_, Some(status)) => Err(self.lose(connection_id, status.request_error())),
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
                if key.connection == connection && key.error.is_none() && key.holder.is_none() =>
            {
                (key.holder, key.grant) = (Some(holder), Some(grant));
                self.notify(Topic::Key(id));
            }
            _ => self.send_control(connection, Control::Release { holder }, &[]),
        }
        Ok(())
    }

    pub fn take_revocation(&mut self, connection: Id, id: Id) {
        self.withdraw_key(connection, id, Refusal::Stale);
    }

    pub fn withdraw_key(&mut self, connection: Id, id: Id, refusal: Refusal) {
        if self
            .keys
            .get(id)
            .is_some_and(|key| key.connection == connection)
        {
            self.end_key(
                id,
                &refusal
                    .error()
                    .with_peer(&self.connections[connection].label),
            );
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
        self.keys[id].error.get_or_insert_with(|| error.clone());
        self.notify(Topic::Key(id));
        self.tidy_key(id);
    }

    /// The last handle to the key has gone.
    pub fn disown_key(&mut self, id: Id) {
        self.keys[id].owned = false;
        self.tidy_key(id);
    }

    /// Once a key takes no new work and its last operation has settled: destroys it, unmaps it and
    /// tells the owner.
    #[inline]
    pub fn tidy_key(&mut self, id: Id) {
        let Some(key) = self.keys.get_mut(id) else {
            return;
        };
        if key.users > 0 || (key.owned && key.error.is_none()) {
            return;
        }
        key.native.clear();
        self.chores.extend(key.direct.take().map(Chore::Direct));
        let (connection, holder) = (key.connection, key.holder.take());
        if !key.owned {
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
        wanted: Option<Route>,
        direct: &mut Option<Arc<Direct>>,
    ) -> Result<Route> {
        let Key {
            connection, holder, ..
        } = *self.admit_key(id)?;
        let peer = &self.connections[connection];
        let on_host = grant.descriptor.location == Location::Host;
        let in_hardware = peer.uses(RDMA) || (!on_host && peer.uses(DEVICE_RMA));
        let route = match wanted {
            Some(Route::Served) if !on_host => return Err(Refusal::Unsupported.error()),
            Some(route) => route,
            None if direct.is_some() => Route::Direct,
            None if in_hardware => Route::Native,
            None if on_host => Route::Served,
            None => return Err(emulation_needed()),
        };
        // A buffer that the chosen path cannot reach can still take a safe native one.
        if route == Route::Native || (wanted.is_none() && in_hardware) {
            // SAFETY: the keys come from the endpoint's peer, and have passed their checksum.
            unsafe { self.unpack(id, &grant.regions) }?;
        } else if let Some(holder) = holder {
            self.send_control(connection, Control::Waive { holder }, &[]);
        }
        self.admit_key(id)?;
        let key = &mut self.keys[id];
        (key.route, key.direct) = (route, direct.take());
        key.location = grant.descriptor.location;
        Ok(route)
    }
}

impl Shared {
    /// Chooses the path of a key that the owner has granted. Mapping happens outside the lock.
    pub fn choose_route(&self, id: Id, asked: &Descriptor, wanted: Option<Route>) -> Result<Route> {
        let (grant, holder) = {
            let mut state = self.lock();
            let holder = state.admit_key(id)?.holder;
            (state.keys[id].grant.take().zip(holder)).ok_or_else(Connection::gone)?
        };
        if grant.descriptor != *asked {
            let text = "the descriptor differs from what its owner exported";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let mut direct = match wanted {
            Some(Route::Direct) => Some(Direct::open(&grant, holder)?),
            None if self.settings.shared_memory && grant.direct.is_some() => {
                let fall_back =
                    |error: &Error| tracing::debug!(%error, "not using the direct path");
                Direct::open(&grant, holder).inspect_err(fall_back).ok()
            }
            _ => None,
        }
        .map(Arc::new);
        self.lock().settle_route(id, &grant, wanted, &mut direct)
    }
}

#[cold]
pub(super) fn emulation_needed() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "device memory needs the native path, which UCX would emulate on this connection, and then \
         this process dying can abort the owner: to accept that, import with Path::Native",
    )
}
