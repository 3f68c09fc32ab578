use crate::error::{Error, ErrorKind, Result};

/// How a pool's memory divides into blocks, in constant space however many there are.
///
/// A block is made of equal *parts*: one in a plain paged pool, and one for each layer's keys and
/// values in a KV cache. The parts are dealt out to one or more *regions*, which are separate
/// allocations of equal shape. With `n` parts in each region, part `p` of block `b` starts in
/// region `p / n` at byte `(p % n) * part_stride + b * block_stride`.
///
/// A layout is checked when a pool is made from it.
///
/// ```
/// // 32 layers, each one tensor of shape [2, blocks, 32 KiB].
/// let layout = memory::Layout::paged(1024, 32 << 10).with_parts(2).with_regions(32);
/// assert_eq!((layout.parts(), layout.block_bytes()), (64, 2 << 20));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Layout {
    blocks: usize,
    part_bytes: usize,
    regions: usize,
    region_parts: usize,
    block_stride: usize,
    part_stride: usize,
}

crate::codec!(struct Layout {
    blocks, part_bytes, regions, region_parts, block_stride, part_stride
} checked by Self::check);
crate::deserialize_checked!(Layout {
    blocks: usize,
    part_bytes: usize,
    regions: usize,
    region_parts: usize,
    block_stride: usize,
    part_stride: usize,
});

impl Layout {
    /// The most blocks in a pool, and in one lease or transfer.
    pub const MAX_BLOCKS: usize = 1 << 28;
    /// The most regions in a pool.
    pub const MAX_REGIONS: usize = 4096;
    /// The most tensors in a [tensor set](crate::Pool::from_tensors).
    pub const MAX_TENSORS: usize = 1 << 16;

    /// `blocks` blocks of `bytes` each, one after another in one region.
    pub const fn paged(blocks: usize, bytes: usize) -> Self {
        Self {
            blocks,
            part_bytes: bytes,
            regions: 1,
            region_parts: 1,
            block_stride: bytes,
            part_stride: blocks.saturating_mul(bytes),
        }
    }

    /// Gives each block `parts` parts in each region, all of the size given to
    /// [`paged`](Self::paged). By default every block's first part comes before any block's second.
    #[must_use]
    pub const fn with_parts(mut self, parts: usize) -> Self {
        self.region_parts = parts;
        self
    }

    /// Repeats the shape over `regions` separate allocations.
    #[must_use]
    pub const fn with_regions(mut self, regions: usize) -> Self {
        self.regions = regions;
        self
    }

    /// Sets the distances in bytes from one block to the next and from one part to the next.
    #[must_use]
    pub const fn with_strides(mut self, block_stride: usize, part_stride: usize) -> Self {
        self.block_stride = block_stride;
        self.part_stride = part_stride;
        self
    }

    /// The number of blocks.
    pub const fn blocks(&self) -> usize {
        self.blocks
    }

    /// The number of parts in a block, over all regions.
    #[inline]
    pub const fn parts(&self) -> usize {
        self.regions.saturating_mul(self.region_parts)
    }

    /// The number of regions.
    pub const fn regions(&self) -> usize {
        self.regions
    }

    /// The size of one part.
    pub const fn part_bytes(&self) -> usize {
        self.part_bytes
    }

    /// The size of one block: all its parts.
    #[inline]
    pub const fn block_bytes(&self) -> usize {
        self.parts().saturating_mul(self.part_bytes)
    }

    /// The distance in bytes from one block to the next.
    pub const fn block_stride(&self) -> usize {
        self.block_stride
    }

    /// The distance in bytes from one part to the next within a region.
    pub const fn part_stride(&self) -> usize {
        self.part_stride
    }

    /// The size that each region must have at least.
    #[inline]
    pub const fn region_bytes(&self) -> usize {
        let last_block = self
            .blocks
            .saturating_sub(1)
            .saturating_mul(self.block_stride);
        let last_part = self
            .region_parts
            .saturating_sub(1)
            .saturating_mul(self.part_stride);
        last_block
            .saturating_add(last_part)
            .saturating_add(self.part_bytes)
    }

    pub(crate) const fn region_parts(&self) -> usize {
        self.region_parts
    }

    /// Whether the pool's bytes, taken block by block, are one unbroken range.
    #[inline]
    pub(crate) const fn is_dense(&self) -> bool {
        self.regions == 1
            && (self.region_parts == 1 || self.part_stride == self.part_bytes)
            && (self.blocks == 1 || self.block_stride == self.block_bytes())
    }

    /// Whether it is what a tensor set shows: some blocks, with no common size.
    pub(crate) fn is_of_tensors(&self) -> bool {
        (1..=Self::MAX_TENSORS).contains(&self.blocks) && *self == Self::paged(self.blocks, 0)
    }

    fn check(&self) -> Result<()> {
        self.check_usable()
            .or_else(|error| match self.is_of_tensors() {
                true => Ok(()),
                false => Err(error),
            })
    }

    /// Proves that no two parts overlap and that no offset overflows.
    pub(crate) fn check_usable(&self) -> Result<()> {
        let refuse = |why: &str| {
            let text = format!("cannot use {self:?}: {why}");
            Err(Error::new(ErrorKind::InvalidInput, text))
        };
        if self.is_of_tensors() {
            return refuse("its blocks have no size; a tensor set is made by Pool::from_tensors");
        }
        if self.blocks == 0 || self.block_bytes() == 0 {
            return refuse("it needs at least one block, part, region and byte");
        }
        if self.blocks > Self::MAX_BLOCKS || self.regions > Self::MAX_REGIONS {
            return refuse("it is beyond Layout::MAX_BLOCKS or Layout::MAX_REGIONS");
        }
        if self.region_bytes().saturating_mul(self.regions) > isize::MAX as usize / 2 {
            return refuse("it is larger than the address space");
        }
        let mut axes = [
            (self.block_stride, self.blocks),
            (self.part_stride, self.region_parts),
        ];
        axes.sort_unstable();
        let mut span = self.part_bytes;
        for (stride, count) in axes.into_iter().filter(|&(_, count)| count > 1) {
            if stride < span {
                return refuse("its strides make parts overlap or interleave");
            }
            span += (count - 1) * stride;
        }
        Ok(())
    }
}
