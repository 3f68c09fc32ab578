//! The owner's side: registrations, exports, who holds them, and proof that they have stopped.

use std::sync::Arc;

use memory::engine::{RawPool, Region, check_locked_memory};
use memory::{Access, Error, ErrorKind, Location, Result};

use super::records::{Discard, Export, Holder};
use super::slab::Id;
use super::state::{Deferred, Shared, State, Topic};
use super::ticket::Ticket;
use crate::direct::{Offer, RevocationTable};
use crate::native::{Mapped, Status};
use crate::wire::{Control, Descriptor, Grant, Refusal, RegionKey};

/// UCX destroys the sockets of a closed endpoint at the end of the next progress, or the one after
/// if it had to wait.
const TURNS_TO_CLOSE: u64 = 2;

impl Shared {
    /// Adds a handle to a pool's registration. Pinning memory is slow, and is done outside the lock.
    pub fn register(&self, pool: &RawPool) -> Result<Arc<Mapped>> {
        self.admit_location(pool.location())?;
        let context = {
            let mut state = self.lock();
            state.admit()?;
            if let Some((mapped, handles)) = state.registrations.get_mut(&pool.id()) {
                *handles += 1;
                return Ok(mapped.clone());
            }
            state
                .native
                .as_ref()
                .ok_or_else(State::stopped)?
                .context
                .clone()
        };
        if self.settings.verbs
            && pool.location() == Location::Host
            && Mapped::find(&context, pool).is_none()
        {
            check_locked_memory(pool.regions().iter().map(|region| region.len).sum())?;
        }
        let mapped = Mapped::share(&context, pool)?;
        let mut state = self.lock();
        state.admit()?;
        let entry = state.registrations.entry(pool.id());
        let (mapped, handles) = entry.or_insert_with(|| (mapped.clone(), 0));
        *handles += 1;
        Ok(mapped.clone())
    }
}

impl State {
    /// A pool's registration, even if it is another worker's or only an export has it. A failed
    /// rendezvous that did not name it would end only when it has gone.
    #[inline]
    pub fn registration(&self, pool: &RawPool) -> Option<Arc<Mapped>> {
        match self.registrations.get(&pool.id()) {
            Some((mapped, _)) => Some(mapped.clone()),
            None => Mapped::find(&self.native.as_ref()?.context, pool),
        }
    }

    /// Operations and exports hold the mapping for themselves.
    pub fn unregister(&mut self, pool: u64) {
        if let Some((_, handles)) = self.registrations.get_mut(&pool) {
            *handles -= 1;
            if *handles == 0 {
                let mapped = self.registrations.remove(&pool).map(|(mapped, _)| mapped);
                self.deferred.extend(mapped.map(Deferred::Mapped));
            }
        }
    }

    pub fn export(
        &mut self,
        mapped: &Arc<Mapped>,
        keys: Vec<Vec<u8>>,
        access: Access,
    ) -> Result<(Id, Descriptor)> {
        self.admit()?;
        let pool = mapped.pool();
        let descriptor = Descriptor {
            worker: self.address.worker,
            export: self.exports.reserve()?.0 ^ self.export_mask,
            access,
            location: pool.location(),
            layout: *pool.layout(),
        };
        let allowed = self.settings.allows_direct(pool.location());
        let offer = allowed.then(|| Offer::new(pool)).flatten().transpose();
        let offer = offer.unwrap_or_else(|error| {
            self.log(move || tracing::warn!(%error, "peers cannot use the direct path"));
            None
        });
        if self.revocations.is_none() && offer.is_some() {
            self.revocations = Some(RevocationTable::new()?);
        }
        let id = self.exports.insert(Export {
            descriptor: descriptor.clone(),
            mapped: mapped.clone(),
            exposure: pool.expose(),
            keys,
            offer,
            holders: 0,
            revoked: false,
            unfenced: false,
            revoke_error: None,
            owned: true,
        });
        Ok((id, descriptor))
    }

    /// The native keys, for a plain peer. Nobody will say when that peer has stopped using them.
    pub fn raw_keys(&mut self, id: Id) -> Result<Vec<RegionKey>> {
        let export = self.exports.get_mut(id).filter(|export| !export.revoked);
        let export = export.ok_or_else(|| Refusal::Stale.error())?;
        export.unfenced = true;
        Ok(region_keys(export))
    }

    pub fn holders_of(&self, id: Id) -> usize {
        self.exports.get(id).map_or(0, |export| export.holders)
    }

    pub fn take_import(&mut self, connection: Id, key: u64, export: u64) {
        let id = Id(export ^ self.export_mask);
        let refusal = match (self.exports.get_mut(id), self.holders.reserve()) {
            _ if self.connections[connection].error.is_some() => return,
            (Some(export), Ok(holder)) if !export.revoked => {
                export.holders += 1;
                self.holders.insert(Holder {
                    export: id,
                    connection,
                    key,
                    native: true,
                    discard: Discard::None,
                    leaving: false,
                    gpu_writes: 0,
                });
                let offer = self.revocations.as_ref().zip(export.offer.as_ref());
                let grant = Grant {
                    descriptor: export.descriptor.clone(),
                    regions: region_keys(export),
                    direct: offer.map(|(revocations, offer)| {
                        revocations.admit(holder.0);
                        (revocations.handle(), offer.share.clone())
                    }),
                };
                let holder = holder.0;
                return self.send_control(
                    connection,
                    Control::Grant { key, holder },
                    &grant.to_bytes(),
                );
            }
            (_, Ok(_)) => Refusal::Stale,
            (_, Err(_)) => Refusal::Overloaded,
        };
        self.send_control(connection, Control::Deny { key, refusal }, &[]);
    }

    /// The holder is done with the native keys and, if it has `released` the export, with all.
    pub fn take_waiver(&mut self, connection: Id, id: Id, released: bool) {
        if let Some(holder) = self
            .holders
            .get_mut(id)
            .filter(|each| each.connection == connection)
        {
            holder.native = false;
            if released {
                self.dismiss(id);
            }
        }
    }

    /// The last handle to the export has gone.
    pub fn disown_export(&mut self, id: Id) {
        self.revoke_errors.remove(&id);
        if let Some(export) = self.exports.get_mut(id) {
            export.owned = false;
        }
        self.start_revoking(id);
    }

    fn start_revoking(&mut self, id: Id) {
        let Some(export) = self.exports.get_mut(id).filter(|export| !export.revoked) else {
            return;
        };
        export.revoked = true;
        for holder in self
            .holders
            .select(|holder| holder.export == id && !holder.leaving)
        {
            let Holder {
                connection, key, ..
            } = self.holders[holder];
            self.dismiss(holder);
            self.send_control(connection, Control::Revoke { key }, &[]);
        }
        self.tidy_export(id);
    }

    /// Resolves when no holder can reach the export any more.
    pub fn revoke(&mut self, id: Id) -> Ticket<()> {
        self.start_revoking(id);
        self.until(Topic::Export(id), id, |state, id| {
            match state.exports.get(id) {
                Some(export) => export.revoke_error.clone().map(Err),
                None => Some(state.revoke_errors.get(&id).cloned().map_or(Ok(()), Err)),
            }
        })
    }

    /// Withdraws the access of a connection's holders. If the peer has `drained`, it has also
    /// stopped using the native keys.
    pub fn dismiss_holders(&mut self, connection: Id, drained: bool) {
        for id in self
            .holders
            .select(|holder| holder.connection == connection)
        {
            self.holders[id].native &= !drained;
            self.dismiss(id);
        }
    }

    /// The connection's native endpoint has closed, which on most transports ends its access. Says
    /// whether any holder now waits for [`take_discard_flush`](Self::take_discard_flush).
    pub fn fence_holders(&mut self, id: Id) -> bool {
        let connection = &self.connections[id];
        // UCX leaves a queue pair working for as long as its send queue is full.
        let discard = match connection.uses(&["rc", "gga"]) {
            true => Discard::ByFlush,
            false => Discard::ByTurn(self.turns + TURNS_TO_CLOSE),
        };
        // A TCP endpoint that was made by address goes on receiving after it has closed.
        let unfenced =
            connection.is_connectionless() || (connection.by_address && connection.uses(&["tcp"]));
        let unproved = unfenced && connection.peer_may_live();
        let holders = (self.holders).select(|holder| holder.connection == id && holder.native);
        let needs_flush = discard == Discard::ByFlush && !holders.is_empty();
        for holder in holders {
            let holder = &mut self.holders[holder];
            holder.native = false;
            holder.discard = discard;
            self.active = true;
            let export = &mut self.exports[holder.export];
            export.unfenced = true;
            if unproved {
                let text = "a holder went silent on a transport whose access cannot be stopped: \
                            do not reuse the blocks that it could write";
                export.revoke_error =
                    Some(Error::new(ErrorKind::PeerLost, text).with_peer(&connection.label));
            }
        }
        needs_flush
    }

    /// Takes the result of a flush of the worker that began after `connection` had closed.
    pub fn take_discard_flush(&mut self, connection: Id, status: Status) {
        for id in (self.holders)
            .select(|holder| holder.connection == connection && holder.discard == Discard::ByFlush)
        {
            let holder = &mut self.holders[id];
            holder.discard = Discard::None;
            if status != Status::OK {
                let text = "UCX did not confirm that a holder's access has ended";
                self.exports[holder.export].revoke_error =
                    Some(status.error(ErrorKind::PeerLost, text));
            }
        }
        self.wake_driver = true;
    }

    fn dismiss(&mut self, id: Id) {
        if !std::mem::replace(&mut self.holders[id].leaving, true) {
            if let Some(revocations) = &self.revocations {
                revocations.revoke(id.0);
            }
            self.leaving.push(id);
        }
        self.wake_driver = true;
        self.active = true;
    }

    /// Forgets the dismissed holders whose access has provably ended.
    pub fn sweep_holders(&mut self) {
        let mut index = 0;
        while let Some(&id) = self.leaving.get(index) {
            let Holder {
                export,
                native,
                discard,
                gpu_writes,
                ..
            } = self.holders[id];
            let discarding = match discard {
                Discard::None => false,
                Discard::ByTurn(turn) => self.turns < turn,
                Discard::ByFlush => true,
            };
            let native = native || (discarding && self.native.is_some());
            if native
                || gpu_writes > 0
                || self
                    .revocations
                    .as_ref()
                    .is_some_and(|revocations| revocations.is_mapped(id.0))
            {
                index += 1;
                continue;
            }
            self.leaving.swap_remove(index);
            self.holders.remove(id);
            self.exports[export].holders -= 1;
            self.tidy_export(export);
        }
    }

    /// Lets go of every export of a worker that has been destroyed.
    pub fn end_exports(&mut self) {
        self.sweep_holders();
        for id in self.exports.select(|_| true) {
            let export = &mut self.exports[id];
            if std::mem::take(&mut export.holders) > 0 {
                export.revoke_error.get_or_insert_with(Self::stopped);
            }
            export.revoked = true;
            self.tidy_export(id);
        }
        self.leaving.clear();
    }

    fn tidy_export(&mut self, id: Id) {
        let export = &self.exports[id];
        if !export.revoked || export.holders > 0 {
            return;
        }
        // Those who wait must see the error before the record goes.
        if export.revoke_error.is_some() {
            for watcher in self
                .watchers
                .get(&Topic::Export(id))
                .cloned()
                .unwrap_or_default()
            {
                self.step(watcher);
            }
        }
        if let Some(export) = self.exports.remove(id) {
            if let Some(revoke_error) = export.revoke_error.filter(|_| export.owned) {
                self.revoke_errors.insert(id, revoke_error);
            }
            if export.unfenced {
                self.deferred
                    .push(Deferred::Other(Box::new(export.exposure)));
            } else {
                // The mapping holds the pool too, so this frees nothing under the lock.
                export.exposure.release();
            }
            self.deferred.push(Deferred::Mapped(export.mapped));
        }
        self.notify(Topic::Export(id));
    }
}

fn region_keys(export: &Export) -> Vec<RegionKey> {
    let regions = export.mapped.pool().regions().iter().zip(&export.keys);
    let key = |(region, key): (&Region, &Vec<u8>)| RegionKey {
        address: region.start.addr().get() as u64,
        key: key.clone(),
    };
    regions.map(key).collect()
}
