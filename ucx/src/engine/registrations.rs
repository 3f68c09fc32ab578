//! The pools that a worker has handles to the registrations of.

use std::sync::Arc;

use memory::Location;
use memory::engine::{RawBuffer, RawPool};

use super::settings::Settings;
use crate::native::{Handle, Local, Mapped, Worker};

/// Sorted by pool id. Most workers have a few, and then a search costs less than a hash.
#[derive(Default)]
pub(crate) struct Registrations(Vec<Registered>);

struct Registered {
    pool: u64,
    mapped: Arc<Mapped>,
    /// The memory handle of its first region.
    first: Handle,
    handles: usize,
}

impl Registrations {
    #[inline(always)]
    pub fn get(&self, pool: u64) -> Option<&Arc<Mapped>> {
        self.entry(pool).map(|it| &it.mapped)
    }

    #[inline(always)]
    fn entry(&self, pool: u64) -> Option<&Registered> {
        match &self.0[..] {
            [first, ..] if first.pool == pool => Some(first),
            _ => self.search(pool),
        }
    }

    fn search(&self, pool: u64) -> Option<&Registered> {
        Some(&self.0[self.place(pool).ok()?])
    }

    /// A pool's registration, even if it is another worker's or only an export has it. A failed
    /// rendezvous that did not name it would end only when it has gone.
    #[inline(always)]
    pub fn find(&self, worker: Option<&Worker>, pool: &RawPool) -> Option<Arc<Mapped>> {
        match self.get(pool.id()) {
            Some(mapped) => Some(mapped.clone()),
            None => find_elsewhere(worker?, pool),
        }
    }

    /// A buffer of `len` bytes as one request takes it with no copy, and the registration that the
    /// request needs if it is not one of these. A flat operation gets one of these only when that is
    /// about to go: see `State::hold_registrations`.
    #[inline(always)]
    pub fn in_one_piece(
        &self,
        worker: &Worker,
        settings: &Settings,
        buffer: &RawBuffer,
        len: usize,
    ) -> Option<(Local, Option<Arc<Mapped>>)> {
        let local = Local::new(buffer.flat_start()?, len, Location::Host);
        let mapped = match buffer.pool() {
            Some(pool) if pool.location() != Location::Host => return None,
            Some(pool) => match self.entry(pool.id()) {
                Some(own) => return Some((local.with_handle(own.first), None)),
                None => find_elsewhere(worker, pool),
            },
            None => None,
        };
        match mapped {
            Some(mapped) => Some((local.within(Some(&mapped), 0), Some(mapped))),
            None => (!settings.verbs).then_some((local, None)),
        }
    }

    /// Counts one more handle. A pool has one registration in its context.
    pub fn add(&mut self, mapped: &Arc<Mapped>) {
        let pool = mapped.pool().id();
        let first = Registered {
            pool,
            mapped: mapped.clone(),
            first: mapped.first_handle(),
            handles: 1,
        };
        match self.place(pool) {
            Ok(place) => self.0[place].handles += 1,
            Err(place) => self.0.insert(place, first),
        }
    }

    /// Counts one less, and returns the registration after the last.
    pub fn remove(&mut self, pool: u64) -> Option<Arc<Mapped>> {
        let place = self.place(pool).ok()?;
        self.0[place].handles -= 1;
        (self.0[place].handles == 0).then(|| self.0.remove(place).mapped)
    }

    fn place(&self, pool: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&pool, |each| each.pool)
    }
}

#[cold]
fn find_elsewhere(worker: &Worker, pool: &RawPool) -> Option<Arc<Mapped>> {
    Mapped::find(&worker.context, pool).filter(|it| it.is_pinned)
}
