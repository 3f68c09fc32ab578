use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::copy::Copier;
use super::dependency::{Dependencies, Dependency};
use super::hold::Hold;
use super::raw_pool::RawPool;
use super::segments::Segment;
use super::selection::Selection;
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
    hold: Hold,
    /// Dropped after `hold`, so whoever it wakes finds this clone's share of the blocks gone.
    companion: Option<Arc<dyn Send + Sync>>,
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
        let mut table = pool.table();
        table.check_named(selection.ids().filter(|_| !writes))?;
        let name = table.acquire_window(&selection, writes)?;
        Ok(Self::holding(pool, selection, Some(name)))
    }

    fn holding(pool: &RawPool, selection: Selection, window: Option<u64>) -> Self {
        let (pool, ids) = (pool.clone(), selection.ids.clone());
        Self(Box::new(Inner {
            selection,
            dependencies: Dependencies::default(),
            hold: Hold::new(pool, ids, window),
            companion: None,
        }))
    }

    /// A clone that sees only `selection`, which are bytes of this one's.
    pub fn narrowed(&self, selection: Selection) -> Self {
        let mut clone = self.clone();
        clone.0.selection = selection;
        clone
    }

    #[inline]
    pub fn pool(&self) -> &RawPool {
        self.0.hold.pool()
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

    /// Makes a shared lease exclusive, if it is its blocks' only holder. `table` is its pool's.
    pub fn upgrade(&self, table: &mut Table) -> Result<bool> {
        (self.pool().check_writable()).and(self.selection().check_distinct())?;
        Ok(self.0.hold.is_alone() && table.upgrade(self.selection().ids()))
    }

    pub fn wait_for_all(&mut self, dependencies: &Dependencies) {
        self.0.dependencies.extend(Some(dependencies));
    }

    /// Keeps the first `at` blocks, and returns the rest.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let ids: Vec<_> = self.selection().ids().collect();
        within("blocks", Some(0..at), ids.len())?;
        let (head, tail) = (self.with_blocks(&ids[..at])?, self.with_blocks(&ids[at..])?);
        *self = head;
        Ok(tail)
    }

    /// Holds the blocks of `other` too, which the caller then drops. It is as exclusive as this one.
    pub fn append(&mut self, other: &Self) -> Result<()> {
        other.selection().check_whole_blocks()?;
        if self.pool().id() != other.pool().id()
            || self.selection().shape != other.selection().shape
        {
            let text = "the leases are of different pools, or have different windows";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        self.extend(other)
    }

    /// The same for a lease of this pool, whose window is ignored.
    pub fn extend(&mut self, other: &Self) -> Result<()> {
        let ids: Vec<_> = (self.selection().ids().chain(other.selection().ids())).collect();
        *self = self.with_blocks(&ids)?;
        self.wait_for_all(other.dependencies());
        Ok(())
    }

    /// A lease like this one of `ids`, which the caller holds.
    fn with_blocks(&self, ids: &[u32]) -> Result<Self> {
        self.selection().check_whole_blocks()?;
        let mut selection = self.pool().geometry().blocks(ids)?;
        selection.set_shape(self.selection().shape)?;
        self.pool().table().hold_again(selection.ids())?;
        let mut lease = Self::holding(self.pool(), selection, None);
        lease.wait_for_all(self.dependencies());
        Ok(lease)
    }

    /// Keeps peers from writing the pool, so that the caller can lend references.
    pub fn lend(&self) -> Result<()> {
        if !self.dependencies().are_open()? {
            let text = "the lease waits for a CUDA event: await its ready() first";
            return Err(Error::new(ErrorKind::Busy, text));
        }
        self.0.hold.lend()
    }

    /// One part of the `index`th block, if the window has all of it.
    pub fn part(&self, index: usize, part: usize) -> Result<*mut [u8]> {
        let selection @ Selection {
            ids, shape, layout, ..
        } = self.selection();
        within("block", Some(index..index.saturating_add(1)), ids.len())?;
        let place = part
            .checked_sub(shape.first_part)
            .filter(|&at| at < shape.parts);
        let is_whole = shape.run == layout.part_bytes() && selection.check_whole_blocks().is_ok();
        let Some(place) = place.filter(|_| is_whole) else {
            let text = format!("the window does not have all of part {part}");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        };
        if layout.is_of_tensors() {
            return self.block(index);
        }
        let start = (index * shape.parts + place) * shape.run;
        Ok((self.spans(start..start + shape.run).next()).expect("a part has bytes"))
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
