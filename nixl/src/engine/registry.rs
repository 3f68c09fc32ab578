//! The pools that are registered, and their exports.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use memory::engine::{Exposure, Process, RawBuffer, RawPool, random_id};
use memory::{Access, Error, ErrorKind, Layout, Location, Result};

use crate::format::control::Share;
use crate::format::envelope::{Keys, place};
use crate::format::serdes::RawMetadata;
use crate::host;
use crate::info::{Domains, MemoryKind};
use crate::native::{self, Desc};

#[derive(Default)]
pub(super) struct Registry {
    pools: BTreeMap<u64, Registered>,
    pub(super) exports: BTreeMap<u64, Exported>,
    /// The serial numbers of registrations that have ended, which peers may still have as targets.
    pub(super) ended: Vec<u64>,
    serial: u64,
}

pub(super) struct Registered {
    pub(super) pool: RawPool,
    /// Tells this registration from an earlier one of the same pool, whose keys were others.
    pub(super) serial: u64,
    domains: Domains,
    /// NIXL could not register it, so its bytes are sent through bounce buffers.
    pub(super) is_copied: bool,
    /// The user's handles. With none, new work is refused.
    handles: usize,
    /// Handles, operations, exports and views. With none, the pool is deregistered.
    users: usize,
}

pub(super) struct Exported {
    pub(super) exposure: Exposure,
    pub(super) access: Access,
    pub(super) keys: Keys,
    pub(super) share: Option<Share>,
    /// What shows a reader of a `Share::Process` that it has the right process.
    _word: Option<Box<u64>>,
    /// Its holders are the keys granted, and the pulls being served.
    pub(super) life: proto::Export<Error>,
}

impl Registry {
    /// With `pins`, registering memory may pin it for writing.
    pub(super) fn register(
        &mut self,
        native: &native::Agent,
        pool: &RawPool,
        pins: bool,
    ) -> Result<Domains> {
        let registered = match self.pools.entry(pool.id()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (kind, may_copy) = (place(pool.location()).0, pins && !pool.is_writable());
                // SAFETY: the entry keeps the pool allocated until `release` or the agent's end.
                let is_copied = !unsafe { try_register(native, kind, &spans(pool), may_copy) }?;
                self.serial += 1;
                entry.insert(Registered {
                    pool: pool.clone(),
                    serial: self.serial,
                    domains: match pool.location() {
                        Location::Host => Domains::ALL,
                        _ => keys(native, "UCX", pool).map_or(Domains::NONE, |keys| keys.domains()),
                    },
                    is_copied,
                    handles: 0,
                    users: 0,
                })
            }
        };
        registered.handles += 1;
        registered.users += 1;
        Ok(registered.domains)
    }

    /// The domains that a buffer is registered with, or will be.
    #[inline]
    pub(super) fn domains(&self, buffer: &RawBuffer) -> Domains {
        match buffer.lease() {
            Some((pool, _)) if pool.location() != Location::Host => {
                let registered = self.pools.get(&pool.id());
                registered.map_or(Domains::NONE, |registered| registered.domains)
            }
            _ => Domains::ALL,
        }
    }

    /// Whether NIXL could not register the pool.
    #[inline]
    pub(super) fn is_copied(&self, pool: &RawPool) -> bool {
        !pool.is_writable() && self.pools.get(&pool.id()).is_some_and(|it| it.is_copied)
    }

    /// Refuses a pool that `acquire` would.
    pub(super) fn check(&self, pool: u64) -> Result<()> {
        let registered = self.pools.get(&pool).filter(|entry| entry.handles > 0);
        registered.map(drop).ok_or_else(not_registered)
    }

    /// The caller goes on to `release` the handle's use.
    pub(super) fn drop_handle(&mut self, pool: u64) {
        if let Some(registered) = self.pools.get_mut(&pool) {
            registered.handles -= 1;
        }
    }

    /// Keeps the pool registered until the matching `release`.
    #[inline]
    pub(super) fn acquire(&mut self, pool: u64) -> Result<&Registered> {
        let Some(registered) = self.pools.get_mut(&pool).filter(|entry| entry.handles > 0) else {
            return Err(not_registered());
        };
        registered.users += 1;
        Ok(registered)
    }

    /// Returns the pool if that was its last user.
    #[inline]
    pub(super) fn release(&mut self, native: &native::Agent, pool: u64) -> Option<RawPool> {
        let registered = self.pools.get_mut(&pool)?;
        registered.users -= 1;
        if registered.users > 0 {
            return None;
        }
        let ended = self.pools.remove(&pool)?;
        if !ended.is_copied {
            let kind = place(ended.pool.location()).0;
            // SAFETY: every operation and prepared transfer on the pool counted as a user.
            unsafe { native.deregister(kind, &spans(&ended.pool), None) };
        }
        self.ended.push(ended.serial);
        Some(ended.pool)
    }

    pub(super) fn export(&mut self, pool: &RawPool, keys: Keys, access: Access) -> Result<u64> {
        let exposure = pool.export(access)?;
        if let Err(error) = self.acquire(pool.id()) {
            exposure.release();
            return Err(error);
        }
        let (share, _word) = match pool.shared() {
            _ if pool.location() != Location::Host || !access.can_read() => (None, None),
            Some(memory) => {
                let (memory, base) = (memory.handle(), memory.start().addr().get() as u64);
                (Some(Share::Mapped { memory, base }), None)
            }
            None => {
                let (process, word) = Process::this();
                (Some(Share::Process(process)), Some(word))
            }
        };
        let id = random_id();
        let export = Exported {
            exposure,
            access,
            keys,
            share,
            _word,
            life: proto::Export::default(),
        };
        self.exports.insert(id, export);
        Ok(id)
    }

    /// If the export has ended, returns the pool whose use is to be released.
    pub(super) fn end_export(&mut self, id: u64) -> Option<u64> {
        self.exports.get(&id).filter(|it| it.life.has_ended())?;
        let export = self.exports.remove(&id)?;
        let pool = export.exposure.pool().id();
        if export.life.frees_its_range() {
            export.exposure.release();
        }
        Some(pool)
    }

    pub(super) fn has_gpu_pool(&self) -> bool {
        (self.pools.values()).any(|it| it.pool.location() != Location::Host)
    }

    /// For when the agent has been destroyed.
    pub(super) fn into_pools(self) -> impl Iterator<Item = RawPool> {
        self.pools.into_values().map(|registered| registered.pool)
    }
}

#[cold]
fn not_registered() -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        "the lease's pool is not registered with this agent: register it, and keep the Registration",
    )
}

/// Returns false if the spans cannot be registered, and the caller `may_copy` them instead.
///
/// # Safety
///
/// As for `native::Agent::register`.
pub(super) unsafe fn try_register(
    native: &native::Agent,
    kind: MemoryKind,
    spans: &[Desc],
    may_copy: bool,
) -> Result<bool> {
    // Asking first saves the errors that UCX and NIXL would print.
    if may_copy && spans.iter().any(|span| host::is_read_only(span.address)) {
        return Ok(false);
    }
    // SAFETY: the caller's promise.
    match unsafe { native.register(kind, spans, &[], None) } {
        Err(_) if may_copy => Ok(false),
        registered => registered.map(|()| true),
    }
}

/// The device number that a region is registered under.
///
/// Read-only regions may repeat or overlap, as tied weights do. NIXL would confuse two
/// registrations of the same bytes on one device, so each has a number that no counter reaches.
#[inline]
pub(super) fn device(pool: &RawPool, region: usize) -> u64 {
    match pool.is_writable() {
        true => place(pool.location()).1,
        false => (1 << 62) + pool.id() * Layout::MAX_TENSORS as u64 + region as u64,
    }
}

pub(super) fn spans(pool: &RawPool) -> Vec<Desc> {
    let regions = pool.regions().iter().enumerate();
    regions
        .map(|(index, region)| Desc {
            address: region.start.as_ptr().expose_provenance(),
            len: region.len,
            device: device(pool, index),
        })
        .collect()
}

/// The keys of one registered pool. NIXL's full metadata would give away every registration.
pub(super) fn keys(native: &native::Agent, backend: &str, pool: &RawPool) -> Result<Keys> {
    let spans = spans(pool);
    let blob = RawMetadata::parse(&native.partial_metadata(place(pool.location()).0, &spans)?)?;
    let mut keys: BTreeMap<_, _> = (blob.entries.into_iter())
        .filter(|entry| &*entry.backend == backend)
        .map(|entry| (entry.span.rank(), entry.key))
        .collect();
    let key_of = |span: &Desc| Some((span.address, keys.remove(&span.rank())?));
    let Some(regions) = spans.iter().map(key_of).collect() else {
        let text = format!("the {backend} backend has no key for this pool");
        return Err(Error::new(ErrorKind::Unsupported, text));
    };
    Ok(Keys {
        geometry: pool.geometry().clone(),
        location: pool.location(),
        mappable: false,
        regions,
    })
}
