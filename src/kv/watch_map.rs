//! Named state that tasks wait on, made by whichever needs it first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use memory::engine::lock;
use tokio::sync::watch;

/// Named entries, each of which exists only while somebody holds it.
#[derive(Default)]
pub(super) struct WatchMap<T>(Arc<Entries<T>>);

#[derive(Default)]
pub(super) struct Watched<T> {
    name: String,
    state: watch::Sender<T>,
    map: Weak<Entries<T>>,
}

type Entries<T> = Mutex<HashMap<String, Weak<Watched<T>>>>;

impl<T: Default> WatchMap<T> {
    pub fn enter(&self, name: &str) -> Arc<Watched<T>> {
        let mut entries = lock(&self.0);
        let found = entries.get(name).and_then(Weak::upgrade);
        found.unwrap_or_else(|| {
            let entry = Watched::new(name.into(), Arc::downgrade(&self.0));
            entries.insert(name.into(), Arc::downgrade(&entry));
            entry
        })
    }

    pub fn entries(&self) -> Vec<Arc<Watched<T>>> {
        lock(&self.0).values().filter_map(Weak::upgrade).collect()
    }
}

impl<T: Default> Watched<T> {
    /// An entry that is in no map.
    pub fn detached(name: String) -> Arc<Self> {
        Self::new(name, Weak::new())
    }

    fn new(name: String, map: Weak<Entries<T>>) -> Arc<Self> {
        let state = watch::Sender::default();
        Arc::new(Self { name, state, map })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.state.borrow())
    }

    /// Changes the state and wakes all who wait on it.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut result = None;
        self.state.send_modify(|state| result = Some(change(state)));
        result.expect("send_modify calls its closure")
    }

    /// Waits until `look` finds something.
    pub async fn until<R>(&self, mut look: impl FnMut(&T) -> Option<R>) -> R {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // This fails only without a sender, and `self` holds one.
            _ = changes.changed().await;
        }
    }

    /// Waits until `is_ready`, and makes `change` while that still holds.
    pub async fn update_when<R>(
        &self,
        is_ready: impl Fn(&T) -> bool,
        change: impl Fn(&mut T) -> R,
    ) -> R {
        loop {
            self.until(|state| is_ready(state).then_some(())).await;
            if let Some(result) = self.update(|state| is_ready(state).then(|| change(state))) {
                return result;
            }
        }
    }
}

impl<T> Drop for Watched<T> {
    fn drop(&mut self) {
        let Some(map) = self.map.upgrade() else {
            return;
        };
        let mut entries = lock(&map);
        // A new entry may have taken the name since the last holder let go.
        if entries.get(&self.name).map(Weak::strong_count) == Some(0) {
            entries.remove(&self.name);
        }
    }
}

/// Runs a function when dropped, so that a future that is dropped cleans up too.
pub(super) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
