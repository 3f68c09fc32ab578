use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::copy::Copier;
use super::dependency::{Dependencies, Dependency};
use super::listed::Listed;
use super::raw_pool::RawPool;
use super::segments::Segment;
use super::selection::{Ids, Selection};
use super::table::Table;
use crate::error::{Error, ErrorKind, Result};
use crate::window::{Window, within};

/// A lease without its type parameters. It is boxed to keep `RawBuffer` small.
#[derive(Clone)]
pub(crate) struct RawLease(Box<Inner>);

#[derive(Clone)]
struct Inner {
    selection: Selection,
    dependencies: Dependencies,
    hold: Arc<Hold>,
    /// Dropped after `hold`, so whoever it wakes finds this clone's share of the blocks gone.
    companion: Option<Arc<dyn Send + Sync>>,
}

/// The entries in the pool's table, released when the last clone of the lease goes.
struct Hold {
    pool: RawPool,
    ids: Ids,
    /// Its name in the table, if it holds only a window of the blocks.
    window: Option<u64>,
}

impl RawLease {
    /// Takes the selection's blocks in `table`, which is `pool`'s.
    pub fn acquire(
        pool: &RawPool,
        table: &mut Table,
        selection: Selection,
        exclusive: bool,
    ) -> Result<Self> {
        if exclusive {
            pool.check_writable()?;
        }
        table.acquire(selection.ids(), exclusive)?;
        Ok(Self::holding(pool, selection, None))
    }

    /// Takes one window of some blocks.
    pub fn acquire_window(
        pool: &RawPool,
        ids: &[u32],
        window: &Window,
        writes: bool,
    ) -> Result<Self> {
        if pool.geometry().layout().is_of_tensors() {
            let text = "a tensor set has no pieces: lease its tensors, and split the lease";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let mut selection = pool.geometry().blocks(ids)?;
        selection.set_window(window)?;
        if writes {
            pool.check_writable().and(selection.check_distinct())?;
        }
        let name = pool.table().acquire_window(&selection, writes)?;
        Ok(Self::holding(pool, selection, Some(name)))
    }

    fn holding(pool: &RawPool, selection: Selection, window: Option<u64>) -> Self {
        let (pool, ids) = (pool.clone(), selection.ids.clone());
        Self(Box::new(Inner {
            selection,
            dependencies: Dependencies::default(),
            hold: Arc::new(Hold { pool, ids, window }),
            companion: None,
        }))
    }

    /// A clone that sees only `listed`, which are segments of this one's.
    pub fn narrowed(&self, listed: Listed) -> Result<Self> {
        let mut clone = self.clone();
        clone.0.selection = Selection::listed(self.selection().layout(), Arc::new(listed))?;
        Ok(clone)
    }

    #[inline]
    pub fn pool(&self) -> &RawPool {
        &self.0.hold.pool
    }

    #[inline]
    pub fn selection(&self) -> &Selection {
        &self.0.selection
    }

    pub fn set_window(&mut self, window: &Window) -> Result<()> {
        self.0.selection.set_window(window)
    }

    /// Keeps `companion` until this clone is dropped.
    pub fn attach(&mut self, companion: Arc<dyn Send + Sync>) {
        self.0.companion = Some(companion);
    }

    #[inline]
    pub fn dependencies(&self) -> &Dependencies {
        &self.0.dependencies
    }

    /// Makes transfers of this clone, and of clones made from it, wait for `dependency`.
    pub fn add_dependency(&mut self, dependency: Arc<dyn Dependency>) {
        self.0.dependencies.add(dependency);
    }

    pub fn downgrade(&self) {
        self.pool().table().downgrade(self.selection().ids());
    }

    /// The address and size of each segment of the window's bytes `range`.
    pub fn spans(&self, range: Range<usize>) -> impl Iterator<Item = *mut [u8]> {
        self.selection()
            .segments(range)
            .map(|segment| self.span(segment))
    }

    /// The whole of the lease's `index`th block, if it is in one piece.
    pub fn block(&self, index: usize) -> Result<*mut [u8]> {
        let Selection { ids, layout, .. } = self.selection();
        within("block", Some(index..index.saturating_add(1)), ids.len())?;
        if let Some(tensor) = self.pool().geometry().tensor(ids.get(index)) {
            return Ok(match tensor.len {
                0 => std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0),
                _ => self.span(tensor),
            });
        }
        if layout.parts() > 1
            && (layout.regions() > 1 || layout.part_stride() != layout.part_bytes())
        {
            let text = "this layout scatters a block's parts: use chunks, read or write";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(self.span(Segment {
            region: 0,
            offset: ids.get(index) as usize * layout.block_stride(),
            len: layout.block_bytes(),
        }))
    }

    /// # Safety
    /// The pool is host memory, and no mutable reference into the lease is live.
    pub unsafe fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let mut at = target.as_mut_ptr();
        for span in self.spans(self.range(offset, target.len())?) {
            // SAFETY: the spans are inside the pool and add up to `target`'s length.
            unsafe { Copier::cached().copy(at, span.cast(), span.len()) };
            at = at.wrapping_add(span.len());
        }
        Ok(())
    }

    /// # Safety
    /// The pool is host memory, the lease is exclusive, and no reference into it is live.
    pub unsafe fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        let mut at = source.as_ptr();
        for span in self.spans(self.range(offset, source.len())?) {
            // SAFETY: the spans are inside the pool and add up to `source`'s length.
            unsafe { Copier::cached().copy(span.cast(), at, span.len()) };
            at = at.wrapping_add(span.len());
        }
        Ok(())
    }

    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let range = offset..offset.saturating_add(len);
        within("bytes", Some(range), self.selection().len())
    }

    fn span(&self, segment: Segment) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.pool().address(segment), segment.len)
    }
}

impl fmt::Debug for RawLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, blocks) = (self.selection().len(), self.selection().ids.len());
        write!(f, "{bytes} bytes of {blocks} blocks")
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // A kernel still uses the blocks, so their next holder must not get them yet.
        if !matches!(self.dependencies.are_open(), Ok(true)) {
            let held = (self.hold.clone(), self.companion.take());
            std::mem::take(&mut self.dependencies).then(Box::new(move || drop(held)));
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut table = self.pool.table();
        let ids = (0..self.ids.len()).map(|index| self.ids.get(index));
        if let Some(name) = self.window {
            table.release_window(ids.clone(), name);
        }
        table.release(ids);
        self.pool.serve_waiters(table);
    }
}
