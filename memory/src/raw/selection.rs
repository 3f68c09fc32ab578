use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use super::geometry::Geometry;
use super::listed::Listed;
use super::segments::Segment;
use super::wire::{Reader, Writer};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::window::{FittedWindow, Window, within};

/// Some blocks seen through a window, or listed segments, proved to lie inside a pool's regions.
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
    /// The bytes are these segments, whatever the layout says.
    Listed(Arc<Listed>),
}

impl Selection {
    /// The whole of every block.
    pub fn all(layout: &Layout) -> Result<Self> {
        layout.check_usable()?;
        Self::new(layout, Ids::Span(0..layout.blocks() as u32), &Window::all())
    }

    /// The whole of these blocks, in this order.
    pub fn blocks(layout: &Layout, ids: &[u32]) -> Result<Self> {
        layout.check_usable()?;
        check_ids(layout, ids)?;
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
        Geometry::uniform(*layout).slice(bytes)
    }

    /// Segments that lie inside the regions of a pool with this layout.
    pub(crate) fn listed(layout: &Layout, listed: Arc<Listed>) -> Result<Self> {
        Ok(Self {
            layout: *layout,
            bytes: within("bytes", Some(0..listed.bytes()), isize::MAX as usize)?,
            ids: Ids::Listed(listed),
            shape: FittedWindow::LISTED,
            flat: None,
        })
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
        match &self.ids {
            Ids::Listed(listed) => self.bytes = window.fit_bytes(listed.bytes())?,
            ids => *self = Self::new(&self.layout, ids.clone(), window)?,
        }
        Ok(())
    }

    /// Replaces the window with one of a shape that has been fitted to this layout.
    pub(crate) fn set_shape(&mut self, shape: FittedWindow) -> Result<()> {
        if shape == self.shape {
            return Ok(());
        }
        let parts = shape.first_part..shape.first_part + shape.parts;
        let first = shape.offset..shape.offset + shape.run;
        self.set_window(&(Window::all().parts(parts)).runs(first, shape.stride, shape.runs))
    }

    /// Refuses a selection that `Window::bytes` has narrowed.
    pub(crate) fn check_whole_blocks(&self) -> Result<()> {
        let whole = match &self.ids {
            Ids::Listed(listed) => listed.bytes(),
            ids => ids.len() * self.shape.block_bytes(),
        };
        let text = "the lease's window is a range of bytes, not of blocks";
        (self.len() == whole)
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::InvalidInput, text))
    }

    /// Refuses a destination that names a block twice, of whose writes either could win.
    #[inline]
    pub fn check_distinct(&self) -> Result<()> {
        match &self.ids {
            Ids::Span(_) => Ok(()),
            Ids::List(ids) => check_distinct(ids),
            Ids::Listed(listed) => check_distinct(&listed.ids),
        }
    }

    pub(crate) fn covers(&self, window: &Window) -> bool {
        if let Ids::Listed(listed) = &self.ids {
            return self.len() == listed.bytes() && window.fit_bytes(self.len()).is_ok();
        }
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

    /// Whether the two have the same bytes of a pool, in the same order.
    #[inline]
    pub fn has_same_bytes(&self, other: &Self) -> bool {
        let all = 0..self.len();
        other.len() == all.end && self.segments(all.clone()).eq(other.segments(all))
    }

    /// The layout that the selection was checked against.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The block ids, in order.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = u32> + DoubleEndedIterator + Clone + '_ {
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
    /// and at most four for each block, or 20 for each listed segment. The layout is not written.
    ///
    /// # Panics
    /// If `range` is not within `0..self.len()`.
    pub fn encode(&self, range: Range<usize>, writer: &mut Writer<'_>) {
        assert!(range.start <= range.end && range.end <= self.len());
        if let Ids::Listed(_) = self.ids {
            let segments = self.segments(range);
            writer.u32(segments.clone().count() as u32).u8(2);
            for each in segments {
                writer
                    .u32(each.region as u32)
                    .usize(each.offset)
                    .usize(each.len);
            }
            return;
        }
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
            ids => blocks.fold(writer.u8(1), |writer, index| writer.u32(ids.get(index))),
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

    /// Reads what [`encode`](Self::encode) wrote and checks it against this side's `geometry`.
    pub fn decode(geometry: &Geometry, reader: &mut Reader<'_>) -> Result<Self> {
        let (layout, count) = (geometry.layout(), reader.u32()?);
        let ids = match reader.u8()? {
            0 => {
                let first = reader.u32()?;
                let span = first..first.saturating_add(count);
                check_ids(layout, span.end.checked_sub(1).as_slice())?;
                Ids::Span(span)
            }
            1 => {
                let (list, _) = reader.take(count as usize * 4)?.as_chunks();
                let list: Arc<_> = list.iter().map(|&id| u32::from_le_bytes(id)).collect();
                check_ids(layout, &list)?;
                Ids::List(list)
            }
            2 => return Self::decode_listed(geometry, count, reader),
            _ => return Err(reader.malformed("its block list is of an unknown kind")),
        };
        layout.check_usable()?;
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

    fn decode_listed(geometry: &Geometry, count: u32, reader: &mut Reader<'_>) -> Result<Self> {
        let mut listed = Listed::default();
        for _ in 0..count {
            let segment = Segment {
                region: reader.u32()? as usize,
                offset: reader.usize()?,
                len: reader.usize()?,
            };
            if !geometry.contains(segment) {
                let text = format!("{segment:?} is outside the pool");
                return Err(Error::new(ErrorKind::OutOfRange, text));
            }
            listed.push(segment);
        }
        Self::listed(geometry.layout(), Arc::new(listed))
    }
}

impl Ids {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Span(span) => span.len(),
            Self::List(list) => list.len(),
            Self::Listed(listed) => listed.ids.len(),
        }
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> u32 {
        match self {
            Self::Span(span) => span.start + index as u32,
            Self::List(list) => list[index],
            Self::Listed(listed) => listed.ids[index],
        }
    }
}

#[inline]
pub(super) fn check_ids(layout: &Layout, ids: &[u32]) -> Result<()> {
    match ids.iter().copied().max() {
        _ if ids.len() > Layout::MAX_BLOCKS => Err(Error::new(
            ErrorKind::LimitReached,
            "more blocks are named than Layout::MAX_BLOCKS",
        )),
        Some(id) if id as usize >= layout.blocks() => Err(Error::new(
            ErrorKind::OutOfRange,
            format!(
                "block {id}, at index {}, is outside a pool of {} blocks",
                ids.iter().take_while(|&&each| each != id).count(),
                layout.blocks()
            ),
        )),
        _ => Ok(()),
    }
}

fn check_distinct(ids: &[u32]) -> Result<()> {
    if ids.is_sorted_by(|one, next| one < next) {
        return Ok(());
    }
    // Kept between calls, so that steady writes allocate nothing.
    thread_local!(static SORTED: Cell<Vec<u32>> = const { Cell::new(Vec::new()) });
    let mut sorted = SORTED.try_with(Cell::take).unwrap_or_default();
    ids.clone_into(&mut sorted);
    sorted.sort_unstable();
    let twice = sorted.windows(2).find(|pair| pair[0] == pair[1]);
    let twice = twice.map(|pair| pair[0]);
    _ = SORTED.try_with(|kept| kept.set(sorted));
    let Some(id) = twice else {
        return Ok(());
    };
    let indices: Vec<_> = (0..ids.len()).filter(|&at| ids[at] == id).take(2).collect();
    let text = format!("block {id} is named twice in a destination, at indices {indices:?}");
    Err(Error::new(ErrorKind::InvalidInput, text))
}
