//! The pools that a worker has handles to the registrations of.

use std::sync::Arc;

use crate::native::Mapped;

/// Sorted by pool id. Most workers have a few, and then a search costs less than a hash.
#[derive(Default)]
pub(crate) struct Registrations(Vec<Registered>);

struct Registered {
    pool: u64,
    mapped: Arc<Mapped>,
    handles: usize,
}

impl Registrations {
    #[inline(always)]
    pub fn get(&self, pool: u64) -> Option<&Arc<Mapped>> {
        match &self.0[..] {
            [first, ..] if first.pool == pool => Some(&first.mapped),
            all => Some(&all[self.place(pool).ok()?].mapped),
        }
    }

    /// Counts one more handle. A pool has one registration in its context.
    pub fn add(&mut self, mapped: &Arc<Mapped>) {
        let pool = mapped.pool().id();
        let first = Registered {
            pool,
            mapped: mapped.clone(),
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
