//! What each running operation waits for. Its timeout and a snapshot both say so.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use memory::engine::lock;

/// The most waits or peers that one text names.
pub(super) const MAX_NAMED: usize = 8;

#[derive(Default)]
pub(super) struct Progress {
    waits: Roster<Wait>,
    bytes: AtomicU64,
}

#[derive(Clone)]
pub(super) struct Wait {
    /// Called only when somebody asks, so a wait that ends well formats nothing.
    describe: Arc<dyn Fn() -> String + Send + Sync>,
    is_read: bool,
}

/// Items in their order of arrival, each listed for as long as its guard lives.
pub(super) struct Roster<T>(Mutex<(u64, BTreeMap<u64, T>)>);

#[must_use = "dropping this takes the item off the list"]
pub(super) struct Listed<'a, T>(&'a Roster<T>, u64);

impl Progress {
    /// `describe` completes "waiting for".
    pub fn wait(&self, describe: impl Fn() -> String + Send + Sync + 'static) -> Listed<'_, Wait> {
        self.add(Arc::new(describe), false)
    }

    /// A wait for blocks that are moving.
    pub fn read(&self, describe: impl Fn() -> String + Send + Sync + 'static) -> Listed<'_, Wait> {
        self.add(Arc::new(describe), true)
    }

    pub fn is_moving(&self) -> bool {
        self.waits.items().iter().any(|wait| wait.is_read)
    }

    pub fn waiting_for(&self) -> String {
        enumerate(self.waits.items().iter(), |wait| (wait.describe)())
    }

    /// `text`, and what was waited for.
    pub fn explain(&self, text: String) -> String {
        match &*self.waiting_for() {
            "" => text,
            waits => format!("{text}, waiting for {waits}"),
        }
    }

    pub fn add_bytes(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    fn add(
        &self,
        describe: Arc<dyn Fn() -> String + Send + Sync>,
        is_read: bool,
    ) -> Listed<'_, Wait> {
        self.waits.list(Wait { describe, is_read })
    }
}

impl<T: Clone> Roster<T> {
    pub fn list(&self, item: T) -> Listed<'_, T> {
        let (last, items) = &mut *lock(&self.0);
        *last += 1;
        items.insert(*last, item);
        Listed(self, *last)
    }

    pub fn items(&self) -> Vec<T> {
        lock(&self.0).1.values().cloned().collect()
    }
}

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Drop for Listed<'_, T> {
    fn drop(&mut self) {
        let item = lock(&self.0.0).1.remove(&self.1);
        drop(item);
    }
}

/// Names the first few of `items`, and counts the rest.
pub(super) fn enumerate<T>(
    items: impl ExactSizeIterator<Item = T>,
    name: impl Fn(T) -> String,
) -> String {
    let rest = items.len().saturating_sub(MAX_NAMED);
    let names = items.take(MAX_NAMED).map(name);
    let rest = (rest > 0).then(|| format!("{rest} more"));
    Vec::from_iter(names.chain(rest)).join(" and ")
}
