//! Where a pool's blocks lie: by a layout's strides, or each in an allocation of its own size.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::listed::Listed;
use super::segments::Segment;
use super::selection::{Selection, check_ids};
use super::wire::{Codec, Reader, Writer};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::window::Window;

/// A layout, with the size of each block if it is a tensor set's.
#[derive(Clone, PartialEq, Eq)]
pub struct Geometry {
    layout: Layout,
    tensors: Option<Arc<Tensors>>,
}

#[derive(PartialEq, Eq)]
struct Tensors {
    /// Each tensor's region, and its bytes among those of all.
    blocks: Box<[(usize, Range<usize>)]>,
    /// The size of each region. An empty tensor has none.
    regions: Box<[usize]>,
    all: Arc<Listed>,
}

impl Geometry {
    /// The most bytes that one takes on the wire.
    pub const MAX_ENCODED: usize = 48 + 8 * Layout::MAX_TENSORS;

    /// Blocks of one size. The layout is checked when something is selected.
    pub const fn uniform(layout: Layout) -> Self {
        let tensors = None;
        Self { layout, tensors }
    }

    /// One block for each of `sizes`.
    pub fn tensors(sizes: impl ExactSizeIterator<Item = usize>) -> Result<Self> {
        let count = sizes.len();
        if count > Layout::MAX_TENSORS {
            let text = format!("{count} tensors are more than Layout::MAX_TENSORS");
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        let (mut blocks, mut regions, mut all) = (Vec::new(), Vec::new(), Listed::default());
        for (id, len) in sizes.enumerate() {
            let (region, start) = (regions.len(), all.bytes());
            all.ids.push(id as u32);
            all.push(Segment::whole(region, len));
            blocks.push((region, start..all.bytes()));
            regions.extend((len > 0).then_some(len));
        }
        if !(1..=isize::MAX as usize / 2).contains(&all.bytes()) {
            let text = "a tensor set needs at least one byte, and must fit the address space";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(Self {
            layout: Layout::paged(count, 0),
            tensors: Some(Arc::new(Tensors {
                blocks: blocks.into(),
                regions: regions.into(),
                all: Arc::new(all),
            })),
        })
    }

    /// The layout. Of a tensor set it tells only the number of blocks.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The number of regions.
    #[inline]
    pub fn regions(&self) -> usize {
        (self.tensors.as_ref()).map_or(self.layout.regions(), |it| it.regions.len())
    }

    /// The size of a region.
    ///
    /// # Panics
    /// If a tensor set has no such region.
    #[inline]
    pub fn region_bytes(&self, region: usize) -> usize {
        match &self.tensors {
            None => self.layout.region_bytes(),
            Some(tensors) => tensors.regions[region],
        }
    }

    /// Whether a segment, which may be a peer's, lies inside a region.
    #[inline]
    pub fn contains(&self, segment: Segment) -> bool {
        let end = segment.offset.checked_add(segment.len);
        segment.region < self.regions()
            && end.is_some_and(|end| end <= self.region_bytes(segment.region))
    }

    /// Where a block is among the pool's bytes, counted block by block.
    pub fn block_range(&self, id: u32) -> Result<Range<usize>> {
        check_ids(&self.layout, &[id])?;
        let (id, len) = (id as usize, self.layout.block_bytes());
        Ok(match &self.tensors {
            None => id * len..(id + 1) * len,
            Some(tensors) => tensors.blocks[id].1.clone(),
        })
    }

    /// The whole of a block that is in range, if this is a tensor set.
    pub(crate) fn tensor(&self, id: u32) -> Option<Segment> {
        let (region, bytes) = &self.tensors.as_ref()?.blocks[id as usize];
        Some(Segment::whole(*region, bytes.len()))
    }

    /// The whole of every block.
    #[inline]
    pub fn all(&self) -> Result<Selection> {
        match &self.tensors {
            None => Selection::all(&self.layout),
            Some(tensors) => Selection::listed(&self.layout, tensors.all.clone()),
        }
    }

    /// The whole of these blocks, in this order.
    #[inline]
    pub fn blocks(&self, ids: &[u32]) -> Result<Selection> {
        if self.tensors.is_none() {
            return Selection::blocks(&self.layout, ids);
        }
        check_ids(&self.layout, ids)?;
        let mut listed = Listed::default();
        listed.ids.extend(ids);
        (ids.iter().filter_map(|&id| self.tensor(id))).for_each(|tensor| listed.push(tensor));
        Selection::listed(&self.layout, Arc::new(listed))
    }

    /// A range of the pool's bytes, counted block by block.
    #[inline]
    pub fn slice(&self, bytes: Range<usize>) -> Result<Selection> {
        let mut selection = self.all()?;
        selection.set_window(&Window::all().bytes(bytes))?;
        Ok(selection)
    }
}

/// The layout, and for a tensor set, whose layout has blocks of no bytes, a `u64` size for each.
impl Codec<'_> for Geometry {
    fn encode(&self, writer: &mut Writer<'_>) {
        writer.put(&self.layout);
        for (_, bytes) in self.tensors.iter().flat_map(|it| &it.blocks) {
            writer.usize(bytes.len());
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        let layout: Layout = reader.get()?;
        if !layout.is_of_tensors() {
            return Ok(Self::uniform(layout));
        }
        let (sizes, _) = reader.take(8 * layout.blocks())?.as_chunks();
        Self::tensors(sizes.iter().map(|&size| u64::from_le_bytes(size) as usize))
            .map_err(|why| reader.malformed(&why.to_string()))
    }
}

impl fmt::Debug for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.tensors {
            None => self.layout.fmt(f),
            Some(it) => write!(f, "{} tensors of {} bytes", it.blocks.len(), it.all.bytes()),
        }
    }
}
