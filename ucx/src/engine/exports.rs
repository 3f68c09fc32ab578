//! The owner's side: registers pools, exports them and revokes the exports.

use std::sync::Arc;

use memory::engine::{RawPool, check_locked_memory};
use memory::{Access, Location, Result};

use super::catalog::Export;
use super::grants::Released;
use super::siblings::Siblings;
use super::slab::Id;
use super::state::{Deferred, Operation, Shared, State, Step};
use super::table::{Scope, Topic};
use super::ticket::{Ticket, Tickets};
use crate::direct::SharedPool;
use crate::native::Mapped;
use crate::wire::{Control, Refusal};

/// Waits until a revoked export has no holder on this worker.
#[derive(Default)]
struct Revocation(Option<Arc<Export>>);

impl Siblings {
    /// Withdraws every holder's access, and returns the workers that had some. `home` is any worker.
    pub fn withdraw(&self, export: &Arc<Export>, home: &Arc<Shared>) -> Vec<Arc<Shared>> {
        drop(self.catalog.revoke(export));
        if export.has_orphans() {
            let heir = self.any_running();
            heir.as_ref().unwrap_or(home).lock().adopt_orphans(export);
        }
        let workers = export.workers().into_iter().filter_map(|id| self.find(id));
        (workers.inspect(|each| each.lock().start_revoking(export))).collect()
    }

    /// Resolves when no holder on any worker can reach the export. None can come to a worker any
    /// more, so each worker's wait is its own.
    pub fn revoke(&self, export: &Arc<Export>, home: &Arc<Shared>) -> Tickets {
        let workers = self.withdraw(export, home);
        let wait = |worker: &Arc<Shared>| worker.lock().revocation(export);
        let others = workers.iter().filter(|each| !Arc::ptr_eq(each, home));
        Tickets::new(others.map(wait).collect(), wait(home))
    }
}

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
            && pool.is_writable()
            && Mapped::find(&context, pool).is_none()
        {
            check_locked_memory(pool.regions().iter().map(|region| region.len).sum())?;
        }
        let mapped = Mapped::share(&context, pool)?;
        let mut state = self.lock();
        state.admit()?;
        if mapped.is_pinned {
            state.registrations.add(&mapped);
        }
        Ok(mapped)
    }

    pub fn export(&self, mapped: &Arc<Mapped>, access: Access) -> Result<Arc<Export>> {
        self.lock().admit()?;
        let allowed = self.settings.allows_direct(mapped.pool().location());
        let offer = allowed
            .then(|| SharedPool::new(mapped.pool(), access))
            .flatten();
        let offer = offer.transpose().unwrap_or_else(|error| {
            tracing::warn!(%error, "peers cannot use the direct path");
            None
        });
        let catalog = {
            let grants = &mut self.lock().grants;
            if offer.is_some() {
                grants.revocations()?;
            }
            grants.catalog.clone()
        };
        catalog.add(mapped, offer, access)
    }
}

impl State {
    /// Operations and exports hold the mapping for themselves.
    pub fn unregister(&mut self, pool: u64) {
        self.hold_registrations();
        let mapped = self.registrations.remove(pool);
        self.release(mapped);
    }

    pub fn take_import(&mut self, connection: Id, key: u64, export: u64) {
        if self.connections[connection].life.error().is_some() {
            return;
        }
        let export = self.grants.catalog.find(export).ok_or(Refusal::Stale);
        if let Some(gpu) = export.as_ref().ok().and_then(|each| each.gpu.as_ref())
            && let Some(shared) = self.shared.upgrade()
            && shared.use_gpu(gpu.clone())
        {
            // The next hold of the lock binds the GPU, and something deferred ends this one.
            self.log(|| tracing::debug!("serving GPU memory that another worker registered"));
        }
        match export.and_then(|export| self.grants.grant(connection, key, export)) {
            Ok((Id(holder), grant)) => {
                let control = Control::Grant { key, holder };
                self.send_control(connection, control, &grant.to_bytes());
            }
            Err(refusal) => self.send_control(connection, Control::Deny { key, refusal }, &[]),
        }
    }

    fn start_revoking(&mut self, export: &Arc<Export>) {
        for (connection, key) in self.grants.revoke(export) {
            self.send_control(connection, Control::Revoke { key }, &[]);
            self.keep_driving();
        }
    }

    fn adopt_orphans(&mut self, export: &Arc<Export>) {
        let released = self.grants.adopt(export);
        self.tidy_exports(released);
        self.keep_driving();
        if self.destroyed {
            self.end_holders();
        }
    }

    fn revocation(&mut self, export: &Arc<Export>) -> Ticket<()> {
        if let Some(result) = export.revocation(self.address.worker) {
            return Ticket::ready(result, None);
        }
        self.submit(Ok(Scope::default()), None, |wait: &mut Revocation| {
            wait.0 = Some(export.clone());
        })
    }

    /// Lets go of the holders that have provably stopped.
    pub fn sweep_holders(&mut self) {
        let turn = self.native.as_ref().map(|_| self.turns);
        let released = self.grants.sweep(turn);
        self.tidy_exports(released);
    }

    /// Lets go of every holder of a worker that has been destroyed.
    pub fn end_holders(&mut self) {
        self.sweep_holders();
        let released = self.grants.end(&Self::stopped());
        self.tidy_exports(released);
    }

    fn tidy_exports(&mut self, mut released: Vec<Released>) {
        // A pool is let go before those who wait for its revocation are woken.
        let retired = released.iter_mut().filter_map(|each| each.1.take());
        self.deferred.extend(retired.map(Deferred::other));
        for (export, _) in released {
            if export.revocation(self.address.worker).is_some() {
                self.end_topic(topic(&export));
            }
        }
    }
}

fn topic(export: &Export) -> Topic {
    Topic::Export(Id(export.descriptor.export))
}

impl Operation for Revocation {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let export = self.0.as_ref().expect("it was prepared");
        let Some(result) = export.revocation(state.address.worker) else {
            state.operations.watch(me, topic(export));
            return Ok(Step::Wait);
        };
        result.map(|()| Step::Done)
    }

    fn outlives_its_future(&self) -> bool {
        false
    }

    fn finish(&mut self, _state: &mut State, _me: Id) {
        // Its memory is let go by its last holder's worker, so this frees nothing.
        self.0 = None;
    }
}
