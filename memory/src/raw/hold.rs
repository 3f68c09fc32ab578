//! A lease's entries in its pool's table.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::raw_pool::RawPool;
use super::selection::Ids;
use crate::error::{Error, ErrorKind, Result};

/// The blocks are released when the last clone goes.
pub(crate) struct Hold(Arc<Entries>);

struct Entries {
    pool: RawPool,
    ids: Ids,
    /// Its name in the table, if it holds only a window of the blocks.
    window: Option<u64>,
    /// The clones. The `Arc`'s own count falls too late to tell a waiter.
    clones: AtomicUsize,
    /// A clone has asked whether it is the only one.
    is_watched: AtomicBool,
    /// It is among the table's lenders.
    lends: AtomicBool,
}

impl Hold {
    /// For entries that the caller has just made.
    pub fn new(pool: RawPool, ids: Ids, window: Option<u64>) -> Self {
        Self(Arc::new(Entries {
            pool,
            ids,
            window,
            clones: AtomicUsize::new(1),
            is_watched: AtomicBool::new(false),
            lends: AtomicBool::new(false),
        }))
    }

    #[inline]
    pub fn pool(&self) -> &RawPool {
        &self.0.pool
    }

    /// Whether there is no other clone. If there is, the pool's waiters are served when it goes.
    pub fn is_alone(&self) -> bool {
        self.0.is_watched.store(true, SeqCst);
        self.0.clones.load(SeqCst) == 1
    }

    /// Makes sure that no peer can write the pool until the blocks are released.
    pub fn lend(&self) -> Result<()> {
        if self.0.lends.load(SeqCst) {
            return Ok(());
        }
        let mut table = self.0.pool.table();
        if table.writers > 0 {
            let text = "a peer may write the pool, so it lends no slices: export it with Access::Read, or revoke the export first. A writer that never acknowledged that, or has raw keys, counts for good";
            return Err(Error::new(ErrorKind::Busy, text));
        }
        table.lenders += usize::from(!self.0.lends.swap(true, SeqCst));
        Ok(())
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        self.0.clones.fetch_add(1, SeqCst);
        Self(self.0.clone())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let Entries {
            pool, ids, window, ..
        } = &*self.0;
        match self.0.clones.fetch_sub(1, SeqCst) {
            1 => {
                let mut table = pool.table();
                let ids = (0..ids.len()).map(|index| ids.get(index));
                if let Some(name) = *window {
                    table.release_window(ids.clone(), name);
                }
                table.release(ids);
                table.lenders -= usize::from(self.0.lends.load(SeqCst));
                pool.serve_waiters(table);
            }
            2 if self.0.is_watched.load(SeqCst) => pool.serve_waiters(pool.table()),
            _ => {}
        }
    }
}
