use std::ops::Range;
use std::sync::Arc;

use super::wire::{Reader, Writer};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::window::{FittedWindow, Window};

/// Some blocks of a layout seen through a window, proved to lie inside the layout's regions.
///
/// Cloning never allocates, and neither does making a selection of consecutive blocks.
#[derive(Clone, Debug)]
pub struct Selection {
    pub(crate) layout: Layout,
    pub(crate) ids: Ids,
    pub(crate) shape: FittedWindow,
    pub(crate) bytes: Range<usize>,
    pub(crate) flat: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) enum Ids {
    Span(Range<u32>),
    List(Arc<[u32]>),
}

impl Selection {
    /// The whole of every block.
    pub fn all(layout: &Layout) -> Result<Self> {
        layout.check()?;
        Self::new(layout, Ids::Span(0..layout.blocks() as u32), &Window::all())
    }

    /// The whole of these blocks, in this order.
    pub fn blocks(layout: &Layout, ids: &[u32]) -> Result<Self> {
        layout.check()?;
        if ids.len() > Layout::MAX_BLOCKS {
            return Err(Error::new(
                ErrorKind::LimitReached,
                "more blocks are named than Layout::MAX_BLOCKS",
            ));
        }
        check_id(layout, ids.iter().copied().max())?;
        let consecutive = ids.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        let first = ids.first().copied().unwrap_or(0);
        Self::new(
            layout,
            if consecutive {
                Ids::Span(first..first + ids.len() as u32)
            } else {
                Ids::List(ids.into())
            },
            &Window::all(),
        )
    }

    /// A range of the pool's bytes, counted block by block.
    pub fn slice(layout: &Layout, bytes: Range<usize>) -> Result<Self> {
        let mut selection = Self::all(layout)?;
        selection.set_window(&Window::all().bytes(bytes))?;
        Ok(selection)
    }

    #[inline]
    fn new(layout: &Layout, ids: Ids, window: &Window) -> Result<Self> {
        let (shape, bytes) = window.fit(layout, ids.len())?;
        let block = layout.block_bytes();
        let flat = match &ids {
            Ids::Span(span) if layout.is_dense() && shape.parts * shape.run == block => {
                Some(span.start as usize * block + bytes.start)
            }
            _ => None,
        };
        Ok(Self {
            layout: *layout,
            ids,
            shape,
            bytes,
            flat,
        })
    }

    /// Replaces the window. An error leaves the selection as it was.
    pub fn set_window(&mut self, window: &Window) -> Result<()> {
        *self = Self::new(&self.layout, self.ids.clone(), window)?;
        Ok(())
    }

    pub(crate) fn covers(&self, window: &Window) -> bool {
        let (outer, blocks) = (self.shape, self.ids.len());
        let Ok((inner, _)) = window.fit(&self.layout, blocks) else {
            return false;
        };
        let has_run = |index: usize| {
            let start = inner.offset + index * inner.stride;
            start.checked_sub(outer.offset).is_some_and(|start| {
                let before = start.checked_div(outer.stride).unwrap_or(0);
                start - before.min(outer.runs - 1) * outer.stride + inner.run <= outer.run
            })
        };
        self.len() == blocks * outer.parts * outer.runs * outer.run
            && outer.first_part <= inner.first_part
            && inner.first_part + inner.parts <= outer.first_part + outer.parts
            && (0..inner.runs).all(has_run)
    }

    /// The layout that the selection was checked against.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The block ids, in order.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = u32> + '_ {
        (0..self.ids.len()).map(|index| self.ids.get(index))
    }

    /// The number of bytes selected.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.end - self.bytes.start
    }

    /// Whether no byte is selected.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Writes the bytes `range` of the selection, naming only the blocks that hold them: 69 bytes
    /// and at most four for each block. The layout is not written.
    ///
    /// # Panics
    /// If `range` is not within `0..self.len()`.
    pub fn encode(&self, range: Range<usize>, writer: &mut Writer<'_>) {
        assert!(range.start <= range.end && range.end <= self.len());
        let FittedWindow {
            first_part,
            parts,
            offset,
            run,
            stride,
            runs,
        } = self.shape;
        let per_block = (parts * runs * run).max(1);
        let (start, end) = (self.bytes.start + range.start, self.bytes.start + range.end);
        let blocks = start / per_block..end.div_ceil(per_block);
        writer.u32(blocks.len() as u32);
        match &self.ids {
            Ids::Span(span) => writer.u8(0).u32(span.start + blocks.start as u32),
            Ids::List(list) => list[blocks]
                .iter()
                .fold(writer.u8(1), |writer, &id| writer.u32(id)),
        };
        let skip = start % per_block;
        for value in [
            first_part,
            first_part + parts,
            offset,
            offset + run,
            stride,
            runs,
            skip,
            skip + range.len(),
        ] {
            writer.usize(value);
        }
    }

    /// Reads what [`encode`](Self::encode) wrote and checks it against this side's `layout`.
    pub fn decode(layout: &Layout, reader: &mut Reader<'_>) -> Result<Self> {
        layout.check()?;
        let count = reader.u32()?;
        let ids = match reader.u8()? {
            0 => {
                let first = reader.u32()?;
                Ids::Span(first..first.saturating_add(count))
            }
            1 => {
                let (list, _) = reader.take(count as usize * 4)?.as_chunks();
                Ids::List(list.iter().map(|&id| u32::from_le_bytes(id)).collect())
            }
            _ => return Err(reader.malformed("its block list is of an unknown kind")),
        };
        check_id(
            layout,
            match &ids {
                Ids::Span(span) => span.end.checked_sub(1),
                Ids::List(list) => list.iter().copied().max(),
            },
        )?;
        let window = Window::all()
            .parts(reader.usize()?..reader.usize()?)
            .runs(
                reader.usize()?..reader.usize()?,
                reader.usize()?,
                reader.usize()?,
            )
            .bytes(reader.usize()?..reader.usize()?);
        Self::new(layout, ids, &window)
    }
}

impl Ids {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Span(span) => span.len(),
            Self::List(list) => list.len(),
        }
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> u32 {
        match self {
            Self::Span(span) => span.start + index as u32,
            Self::List(list) => list[index],
        }
    }
}

#[inline]
fn check_id(layout: &Layout, highest: Option<u32>) -> Result<()> {
    match highest {
        Some(id) if id as usize >= layout.blocks() => Err(Error::new(
            ErrorKind::OutOfRange,
            format!("block {id} is outside a pool of {} blocks", layout.blocks()),
        )),
        _ => Ok(()),
    }
}
