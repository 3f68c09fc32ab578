//! Describes a copy to the kernel. Nothing here calls the driver.

use std::ops::Range;

use super::allocation::Pinned;
use crate::engine::raw_buffer::RawBuffer;
use crate::engine::raw_pool::RawPool;
use crate::engine::selection::{Ids, Selection};
use crate::layout::Layout;
use crate::marker::Location;

/// The most block ids that one launch takes from each side. A longer batch takes more launches.
const MAX_IDS: usize = 1 << 17;
/// The size of the table of region addresses and block ids that goes with a launch.
pub(super) const TABLE_BYTES: usize = 2 * (8 * Layout::MAX_REGIONS + 4 * MAX_IDS);
/// The kernel's `__launch_bounds__`.
pub(super) const BLOCK_THREADS: u32 = 256;
/// What a thread copies of a tile: two rounds of four 16-byte words.
const LANE_BYTES: u64 = 128;
const MAX_GRID: u64 = 1 << 20;
/// Enough threads to fill the bus to the host. More would only keep the application's waiting.
const MAX_GRID_OVER_BUS: u64 = 32;

/// The addresses of one side of a copy on a GPU. It keeps nothing alive.
#[derive(Debug)]
pub struct Extent(pub(super) Reach);

#[derive(Debug)]
pub(super) enum Reach {
    Kernel(Blocks),
    /// Host memory that a kernel cannot address, which goes through a staging buffer.
    Pageable(Spans),
}

/// Some bytes of a selection, in regions that the kernels of one GPU can address.
#[derive(Debug)]
pub(super) struct Blocks {
    pub gpu: u32,
    pub on_host: bool,
    regions: Box<[u64]>,
    selection: Selection,
    range: Range<usize>,
}

/// Ranges of host memory, used up from the front.
#[derive(Debug)]
pub(super) struct Spans {
    last_first: Vec<*mut [u8]>,
    len: usize,
}

// SAFETY: these are addresses; using them is unsafe on any thread.
unsafe impl Send for Spans {}

/// The kernel's argument. It and `Side` match the structures in kernel.cu.
#[repr(C)]
pub(super) struct Plan {
    source: Side,
    target: Side,
    len: u64,
    tile: u64,
    lane_bits: u64,
}

#[repr(C)]
struct Side {
    regions: u64,
    ids: u64,
    first_id: u64,
    block_stride: u64,
    part_stride: u64,
    region_parts: u64,
    first_part: u64,
    parts: u64,
    offset: u64,
    run: u64,
    stride: u64,
    runs: u64,
    skip: u64,
}

/// A table as the host writes it, and the address at which the kernel will find its copy.
pub(super) struct Table<'a> {
    pub bytes: &'a mut [u8],
    pub used: usize,
    pub address: u64,
}

impl Extent {
    /// The bytes `range` of a buffer, for a copy on GPU `gpu`.
    ///
    /// # Panics
    /// If `range` is not within the buffer.
    pub fn of_buffer(gpu: u32, buffer: &RawBuffer, range: Range<usize>) -> Self {
        match buffer.lease() {
            Some((pool, selection)) => Self::of_pool(gpu, pool, selection, range),
            None => Self::of_host(
                buffer
                    .segments(range)
                    .map(|segment| (buffer.address(segment), segment.len)),
            ),
        }
    }

    /// The bytes `range` of a selection of `pool`, for a copy on GPU `gpu`.
    ///
    /// # Panics
    /// If the selection is of another layout, or `range` is not within it.
    pub fn of_pool(gpu: u32, pool: &RawPool, selection: &Selection, range: Range<usize>) -> Self {
        assert_eq!(pool.layout(), selection.layout());
        let regions = pool.regions().iter();
        if let Location::Cuda(ordinal) = pool.location() {
            let regions = regions.map(|region| region.start.addr().get() as u64);
            return Blocks::new(ordinal, false, regions.collect(), selection, range).into();
        }
        let pinned = pool.pin().and_then(|pin| pin.downcast_ref::<Pinned>());
        match regions.map(|region| pinned?.address(gpu, region)).collect() {
            Some(regions) => Blocks::new(gpu, true, regions, selection, range).into(),
            None => Self::of_host(
                selection
                    .segments(range)
                    .map(|segment| (pool.address(segment), segment.len)),
            ),
        }
    }

    /// Ranges of ordinary host memory, each an address and a size.
    pub fn of_host(spans: impl IntoIterator<Item = (*mut u8, usize)>) -> Self {
        let mut last_first: Vec<_> = spans
            .into_iter()
            .map(|(start, len)| std::ptr::slice_from_raw_parts_mut(start, len))
            .collect();
        last_first.reverse();
        let len = last_first.iter().map(|span| span.len()).sum();
        Self(Reach::Pageable(Spans { last_first, len }))
    }

    /// The bytes that are left to copy.
    pub(super) fn len(&self) -> usize {
        match &self.0 {
            Reach::Kernel(blocks) => blocks.range.len(),
            Reach::Pageable(spans) => spans.len,
        }
    }
}

impl From<Blocks> for Extent {
    fn from(blocks: Blocks) -> Self {
        Self(Reach::Kernel(blocks))
    }
}

impl Blocks {
    pub fn new(
        gpu: u32,
        on_host: bool,
        regions: Box<[u64]>,
        selection: &Selection,
        range: Range<usize>,
    ) -> Self {
        assert!(range.start <= range.end && range.end <= selection.len());
        assert_eq!(regions.len(), selection.layout().regions());
        Self {
            gpu,
            on_host,
            regions,
            selection: selection.clone(),
            range,
        }
    }

    /// How many of the remaining bytes one launch can take. Some must remain.
    pub fn next_launch(&self) -> usize {
        let (block_bytes, start) = self.cursor();
        match self.selection.ids {
            Ids::Span(_) => self.range.len(),
            Ids::List(_) => {
                let reach = block_bytes.saturating_mul(MAX_IDS) - start % block_bytes;
                self.range.len().min(reach)
            }
        }
    }

    /// The selected bytes in a block, and the next byte counted from the first block's start.
    fn cursor(&self) -> (usize, usize) {
        let Selection { shape, bytes, .. } = &self.selection;
        (
            shape.parts * shape.runs * shape.run,
            bytes.start + self.range.start,
        )
    }

    /// Describes the next `len` bytes and moves past them.
    fn take(&mut self, len: usize, table: &mut Table<'_>) -> Side {
        let (block_bytes, start) = self.cursor();
        let blocks = start / block_bytes..(start + len).div_ceil(block_bytes);
        self.range.start += len;
        let Selection {
            layout, ids, shape, ..
        } = &self.selection;
        let regions = table.push(self.regions.iter().map(|start| start.to_le_bytes()));
        let (ids, first_id) = match ids {
            Ids::Span(span) => (0, span.start as usize + blocks.start),
            Ids::List(ids) => (table.push(ids[blocks].iter().map(|id| id.to_le_bytes())), 0),
        };
        Side {
            regions,
            ids,
            first_id: first_id as u64,
            block_stride: layout.block_stride() as u64,
            part_stride: layout.part_stride() as u64,
            region_parts: layout.region_parts() as u64,
            first_part: shape.first_part as u64,
            parts: shape.parts as u64,
            offset: shape.offset as u64,
            run: shape.run as u64,
            stride: shape.stride as u64,
            runs: shape.runs as u64,
            skip: (start % block_bytes) as u64,
        }
    }
}

impl Spans {
    /// Uses up the next `len` bytes, giving `each` their offset among those, address and size.
    pub fn take(&mut self, len: usize, mut each: impl FnMut(usize, *mut u8, usize)) {
        let mut done = 0;
        while done < len
            && let Some(span) = self.last_first.pop()
        {
            let (start, taken) = (span.cast::<u8>(), span.len().min(len - done));
            each(done, start, taken);
            done += taken;
            if taken < span.len() {
                let rest = start.wrapping_add(taken);
                self.last_first
                    .push(std::ptr::slice_from_raw_parts_mut(rest, span.len() - taken));
            }
        }
        self.len -= done;
    }
}

impl Plan {
    /// Plans the next `len` bytes, at least one and at most either side's `next_launch`, and
    /// moves both sides past them. Returns the size of the grid too.
    pub fn take(
        source: &mut Blocks,
        target: &mut Blocks,
        len: usize,
        table: &mut Table<'_>,
    ) -> (Self, u32) {
        let max_grid = if source.on_host || target.on_host {
            MAX_GRID_OVER_BUS
        } else {
            MAX_GRID
        };
        let (source, target) = (source.take(len, table), target.take(len, table));
        // A whole warp on a long run; on short ones, few enough that each has four words to move.
        let lane_bits = (source.run.min(target.run) / 64).clamp(2, 32).ilog2();
        let (len, tile) = (len as u64, LANE_BYTES << lane_bits);
        let threads = len.div_ceil(tile) << lane_bits;
        let plan = Self {
            source,
            target,
            len,
            tile,
            lane_bits: lane_bits.into(),
        };
        (
            plan,
            threads.div_ceil(BLOCK_THREADS.into()).min(max_grid) as u32,
        )
    }
}

impl Table<'_> {
    /// Appends values, aligned, and returns the kernel's address of the first.
    fn push<const N: usize>(&mut self, values: impl ExactSizeIterator<Item = [u8; N]>) -> u64 {
        let start = self.used.next_multiple_of(N);
        self.used = start + N * values.len();
        let (room, _) = self.bytes[start..self.used].as_chunks_mut();
        for (place, value) in room.iter_mut().zip(values) {
            *place = value;
        }
        self.address + start as u64
    }
}
