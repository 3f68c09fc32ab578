//! A context's exports. Any of its workers grants them, and keeps the holders that it has granted.
//!
//! The locks here are taken last: no worker is locked, and no user code runs, under one.

use std::mem;
use std::sync::{Arc, Mutex};

use memory::cuda::Gpu;
use memory::engine::{Exposure, Region, lock, random_id};
use memory::{Access, Error, ErrorKind, Location, Result};

use super::slab::Map;
use crate::direct::{Mapper, SharedPool};
use crate::native::Mapped;
use crate::wire::{Descriptor, Refusal, RegionKey, Share};

const EXPORTS: usize = 1 << 20;

/// The exports that have not been revoked. Their names are random, so that a peer that was given
/// no descriptor cannot guess one.
pub(crate) struct Catalog {
    /// Names this incarnation of the context.
    pub context: u64,
    exports: Mutex<Map<u64, Arc<Export>>>,
}

pub(crate) struct Export {
    pub descriptor: Descriptor,
    /// The GPU that has the memory.
    pub gpu: Option<Gpu>,
    state: Mutex<ExportState>,
}

struct ExportState {
    life: proto::Export<Error>,
    /// Absent once it has ended.
    memory: Option<Exposed>,
    /// How many holders each worker has, if it has any.
    holders: Map<u64, usize>,
    /// The holders that still had the pool mapped when their worker was destroyed.
    orphans: Vec<Mapper>,
}

/// What an export holds of its pool.
struct Exposed {
    exposure: Exposure,
    mapped: Arc<Mapped>,
    keys: Vec<Vec<u8>>,
    offer: Option<SharedPool>,
}

/// What a new holder gets.
pub(crate) struct Granted {
    pub mapped: Arc<Mapped>,
    pub regions: Vec<RegionKey>,
    pub share: Option<Share>,
}

/// The memory of an export that has ended. Dropping it can free the pool, which runs user code.
#[must_use]
#[allow(dead_code)] // The fields are here only to be dropped.
pub(crate) struct Retired(Option<SharedPool>, Option<Exposure>, Arc<Mapped>);

impl Catalog {
    pub fn new() -> Self {
        Self {
            context: random_id(),
            exports: Mutex::default(),
        }
    }

    pub fn add(
        &self,
        mapped: &Arc<Mapped>,
        offer: Option<SharedPool>,
        access: Access,
    ) -> Result<Arc<Export>> {
        let (pool, keys) = (mapped.pool(), mapped.pack()?);
        let gpu = match pool.location() {
            Location::Cuda(ordinal) => Some(Gpu::new(ordinal)?),
            _ => None,
        };
        let mut exports = lock(&self.exports);
        if exports.len() == EXPORTS {
            let text = format!("a context can have no more than {EXPORTS} exports");
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        let mut name = random_id();
        while exports.contains_key(&name) {
            name = random_id();
        }
        let export = Arc::new(Export {
            descriptor: Descriptor {
                context: self.context,
                export: name,
                access,
                location: pool.location(),
                geometry: pool.geometry().clone(),
            },
            gpu,
            state: Mutex::new(ExportState {
                life: proto::Export::default(),
                memory: Some(Exposed {
                    exposure: pool.export(access)?,
                    mapped: mapped.clone(),
                    keys,
                    offer,
                }),
                holders: Map::default(),
                orphans: Vec::new(),
            }),
        });
        exports.insert(name, export.clone());
        Ok(export)
    }

    pub fn find(&self, name: u64) -> Option<Arc<Export>> {
        lock(&self.exports).get(&name).cloned()
    }

    /// From now on no worker grants the export, and none leaves it an orphan.
    pub fn revoke(&self, export: &Export) -> Option<Retired> {
        let mut state = lock(&export.state);
        if state.life.revoke() {
            lock(&self.exports).remove(&export.descriptor.export);
        }
        state.forget_unmapped();
        state.retire()
    }
}

impl Export {
    /// The native keys, for a plain peer. Nobody will say when that peer has stopped using them.
    pub fn raw_keys(&self) -> Result<Vec<RegionKey>> {
        let ExportState { life, memory, .. } = &mut *lock(&self.state);
        let memory = memory.as_ref().filter(|_| !life.is_revoked());
        let keys = memory.ok_or_else(|| Refusal::Stale.error())?.region_keys();
        life.lose_keys(None);
        Ok(keys)
    }

    pub fn holders(&self) -> usize {
        let mut state = lock(&self.state);
        // After a revocation they are for the worker that adopts them.
        if !state.life.is_revoked() {
            state.forget_unmapped();
        }
        state.life.holders()
    }

    /// The workers that have holders.
    pub fn workers(&self) -> Vec<u64> {
        lock(&self.state).holders.keys().copied().collect()
    }

    /// Counts a new holder on `worker`, unless the export has been revoked.
    pub fn grant(&self, worker: u64) -> Option<Granted> {
        let state = &mut *lock(&self.state);
        let memory = state.memory.as_ref().filter(|_| state.life.grant())?;
        *state.holders.entry(worker).or_default() += 1;
        Some(Granted {
            mapped: memory.mapped.clone(),
            regions: memory.region_keys(),
            share: memory.offer.as_ref().map(|offer| offer.share.clone()),
        })
    }

    /// See [`proto::Export::lose_keys`].
    pub fn lose_keys(&self, unproved: Option<Error>) {
        lock(&self.state).life.lose_keys(unproved);
    }

    /// One of `worker`'s holders has provably stopped.
    pub fn release(&self, worker: u64) -> Option<Retired> {
        let mut state = lock(&self.state);
        state.leave(worker);
        state.life.release();
        state.retire()
    }

    /// `worker` has been destroyed, and one of its holders is left. If all that it has is a
    /// `mapping`, a later revocation can still wait for that. Otherwise revoking fails with `error`.
    pub fn abandon(&self, worker: u64, mapping: Option<Mapper>, error: &Error) -> Option<Retired> {
        let mut state = lock(&self.state);
        state.leave(worker);
        match mapping.filter(|_| !state.life.is_revoked()) {
            Some(mapping) => {
                state.forget_unmapped();
                state.orphans.push(mapping);
            }
            None => {
                state.life.lose_keys(Some(error.clone()));
                state.life.release();
            }
        }
        state.retire()
    }

    pub fn has_orphans(&self) -> bool {
        !lock(&self.state).orphans.is_empty()
    }

    /// Makes the orphans holders of `worker`.
    pub fn adopt(&self, worker: u64) -> Vec<Mapper> {
        let mut state = lock(&self.state);
        let orphans = mem::take(&mut state.orphans);
        if !orphans.is_empty() {
            *state.holders.entry(worker).or_default() += orphans.len();
        }
        orphans
    }

    /// The result of revoking it as far as `worker`'s holders go, once there is one.
    pub fn revocation(&self, worker: u64) -> Option<Result<()>> {
        let state = lock(&self.state);
        match state.life.revocation() {
            Some(result) => Some(result.map_err(Error::clone)),
            None => (!state.holders.contains_key(&worker)).then_some(Ok(())),
        }
    }
}

impl ExportState {
    fn leave(&mut self, worker: u64) {
        match self.holders.get_mut(&worker) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.holders.remove(&worker),
        }
    }

    fn forget_unmapped(&mut self) {
        for _ in self.orphans.extract_if(.., |each| !each.is_mapped()) {
            self.life.release();
        }
    }

    fn retire(&mut self) -> Option<Retired> {
        let memory = self.memory.take_if(|_| self.life.has_ended())?;
        let mut exposure = Some(memory.exposure);
        // The mapping holds the pool too, so this frees nothing.
        if let Some(exposure) = exposure.take_if(|_| self.life.frees_its_range()) {
            exposure.release();
        }
        Some(Retired(memory.offer, exposure, memory.mapped))
    }
}

impl Exposed {
    fn region_keys(&self) -> Vec<RegionKey> {
        let key = |(region, key): (&Region, &Vec<u8>)| RegionKey {
            address: region.start.addr().get() as u64,
            key: key.clone(),
        };
        let regions = self.mapped.pool().regions().iter();
        regions.zip(&self.keys).map(key).collect()
    }
}
