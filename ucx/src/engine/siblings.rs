//! What the workers of one context share.

use std::sync::{Arc, Mutex, Weak};

use memory::engine::lock;

use super::catalog::Catalog;
use super::slab::Map;
use super::state::Shared;

pub(crate) struct Siblings {
    pub catalog: Arc<Catalog>,
    workers: Mutex<Map<u64, Weak<Shared>>>,
}

impl Siblings {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            catalog: Arc::new(Catalog::new()),
            workers: Mutex::default(),
        })
    }

    pub fn add(&self, shared: &Arc<Shared>) {
        let id = shared.lock().address.worker;
        let mut workers = lock(&self.workers);
        workers.retain(|_, each| each.strong_count() > 0);
        workers.insert(id, Arc::downgrade(shared));
    }

    /// A worker that is not found has been destroyed.
    pub fn find(&self, id: u64) -> Option<Arc<Shared>> {
        lock(&self.workers).get(&id)?.upgrade()
    }

    /// A worker that has not begun to shut down.
    pub fn any_running(&self) -> Option<Arc<Shared>> {
        let all = Vec::from_iter(lock(&self.workers).values().filter_map(Weak::upgrade));
        all.into_iter().find(|each| each.lock().stop_by.is_none())
    }
}
