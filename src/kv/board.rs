//! State that two sides meet on by name, whichever comes first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use memory::engine::lock;
use tokio::sync::watch;

/// Named cells, each of which exists only while somebody holds it.
pub(super) struct Board<T>(Arc<Cells<T>>);

pub(super) struct Cell<T> {
    name: String,
    state: watch::Sender<T>,
    board: Weak<Cells<T>>,
}

type Cells<T> = Mutex<HashMap<String, Weak<Cell<T>>>>;

impl<T: Default> Board<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn enter(&self, name: &str) -> Arc<Cell<T>> {
        let mut cells = lock(&self.0);
        cells.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let cell = Arc::new(Cell {
                name: name.into(),
                state: watch::Sender::default(),
                board: Arc::downgrade(&self.0),
            });
            cells.insert(name.into(), Arc::downgrade(&cell));
            cell
        })
    }

    pub fn cells(&self) -> Vec<Arc<Cell<T>>> {
        lock(&self.0).values().filter_map(Weak::upgrade).collect()
    }
}

impl<T> Cell<T> {
    /// A cell that is on no board.
    pub fn alone(name: String) -> Arc<Self>
    where
        T: Default,
    {
        Arc::new(Self {
            name,
            state: watch::Sender::default(),
            board: Weak::new(),
        })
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
}

impl<T> Drop for Cell<T> {
    fn drop(&mut self) {
        let Some(board) = self.board.upgrade() else {
            return;
        };
        let mut cells = lock(&board);
        // A new cell may have taken the name since the last holder let go.
        if cells
            .get(&self.name)
            .is_some_and(|cell| cell.strong_count() == 0)
        {
            cells.remove(&self.name);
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
