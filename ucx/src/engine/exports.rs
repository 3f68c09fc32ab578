//! The owner's side: registers pools, exports them and revokes the exports.

use std::sync::Arc;

use memory::engine::{RawPool, check_locked_memory};
use memory::{Access, Location, Result};

use super::slab::Id;
use super::state::{Deferred, Shared, State};
use super::table::Topic;
use super::ticket::Ticket;
use crate::direct::SharedPool;
use crate::native::Mapped;
use crate::wire::{Control, Descriptor};

impl Shared {
    /// Adds a handle to a pool's registration. Pinning memory is slow, and is done outside the lock.
    pub fn register(&self, pool: &RawPool) -> Result<Arc<Mapped>> {
        self.admit_location(pool.location())?;
        let context = {
            let state = self.lock();
            state.admit()?;
            state.worker()?.context.clone()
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
        state.registrations.add(&mapped);
        Ok(mapped)
    }
}

impl State {
    /// Operations and exports hold the mapping for themselves.
    pub fn unregister(&mut self, pool: u64) {
        let mapped = self.registrations.remove(pool);
        self.release(mapped);
    }

    pub fn export(
        &mut self,
        mapped: &Arc<Mapped>,
        keys: Vec<Vec<u8>>,
        access: Access,
    ) -> Result<(Id, Descriptor)> {
        self.admit()?;
        let pool = mapped.pool();
        let allowed = self.settings.allows_direct(pool.location());
        let offer = allowed.then(|| SharedPool::new(pool)).flatten().transpose();
        let offer = offer.unwrap_or_else(|error| {
            self.log(move || tracing::warn!(%error, "peers cannot use the direct path"));
            None
        });
        (self.grants).export(self.address.worker, (mapped, keys), offer, access)
    }

    pub fn take_import(&mut self, connection: Id, key: u64, export: u64) {
        if self.connections[connection].life.error().is_some() {
            return;
        }
        match self.grants.grant(connection, key, export) {
            Ok((Id(holder), grant)) => {
                let control = Control::Grant { key, holder };
                self.send_control(connection, control, &grant.to_bytes());
            }
            Err(refusal) => self.send_control(connection, Control::Deny { key, refusal }, &[]),
        }
    }

    /// The last handle to the export has gone.
    pub fn disown_export(&mut self, id: Id) {
        self.grants.disown(id);
        self.start_revoking(id);
    }

    /// Resolves when no holder can reach the export any more.
    pub fn revoke(&mut self, id: Id) -> Ticket<()> {
        self.start_revoking(id);
        self.until(Topic::Export(id), id, |state, id| {
            state.grants.revocation(id)
        })
    }

    fn start_revoking(&mut self, id: Id) {
        for (connection, key) in self.grants.revoke(id) {
            self.send_control(connection, Control::Revoke { key }, &[]);
            self.keep_driving();
        }
        self.tidy_export(id);
    }

    /// Ends the exports whose last holder has provably stopped.
    pub fn sweep_holders(&mut self) {
        let turn = self.native.as_ref().map(|_| self.turns);
        for export in self.grants.sweep(turn) {
            self.tidy_export(export);
        }
    }

    /// Lets go of every export of a worker that has been destroyed.
    pub fn end_exports(&mut self) {
        self.sweep_holders();
        for export in self.grants.end(&Self::stopped()) {
            self.tidy_export(export);
        }
    }

    fn tidy_export(&mut self, id: Id) {
        if !self.grants.has_ended(id) {
            return;
        }
        // The pool is let go before these are woken.
        let place = self.deferred.len();
        self.end_topic(Topic::Export(id));
        if let Some((memory, frees_its_range)) = self.grants.retire(id) {
            // The mapping holds the pool too, so this frees nothing under the lock.
            match frees_its_range {
                true => memory.exposure.release(),
                false => self
                    .deferred
                    .insert(place, Deferred::other(memory.exposure)),
            }
            self.deferred.insert(place, Deferred::Mapped(memory.mapped));
        }
    }
}
