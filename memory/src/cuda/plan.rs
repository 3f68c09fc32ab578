//! Describes a copy to the kernel. Nothing here calls the driver.

use super::extent::{Addressable, Blocks, Form, Spans};
use crate::layout::Layout;
use crate::raw::selection::{Ids, Selection};

/// The most block ids that one launch takes from each side. A longer batch takes more launches.
const MAX_IDS: usize = 1 << 17;
/// The same for listed runs, which take four times the room.
const MAX_RUNS: usize = MAX_IDS / 4;
/// The size of the table of region addresses and block ids that goes with a launch.
pub(super) const TABLE_BYTES: usize = 2 * (8 * Layout::MAX_REGIONS + 4 * MAX_IDS);
/// The kernel's `__launch_bounds__`.
pub(super) const BLOCK_THREADS: u32 = 256;
/// What a thread copies of a tile: two rounds of four 16-byte words.
const LANE_BYTES: u64 = 128;
const MAX_GRID: u64 = 1 << 20;
/// Enough threads to fill the bus to the host. More would only keep the application's waiting.
const MAX_GRID_OVER_BUS: u64 = 32;

/// The kernel's argument. It and `Side` match the structures in kernel.cu.
#[repr(C)]
pub(super) struct CopyPlan {
    source: Side,
    target: Side,
    len: u64,
    tile: u64,
    lane_bits: u64,
}

#[derive(Default)]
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
    ends: u64,
}

/// A table as the host writes it, and the address at which the kernel will find its copy.
pub(super) struct LaunchTable<'a> {
    pub bytes: &'a mut [u8],
    pub used: usize,
    pub address: u64,
}

impl Addressable {
    /// How many of the remaining bytes one launch can take. Some must remain.
    pub fn next_launch(&self) -> usize {
        match &self.form {
            Form::Blocks(blocks) => blocks.next_launch(),
            Form::Listed(spans) => spans.bytes_in(MAX_RUNS),
        }
    }

    /// Describes the next `len` bytes and moves past them.
    fn describe(&mut self, len: usize, table: &mut LaunchTable<'_>) -> Side {
        match &mut self.form {
            Form::Blocks(blocks) => blocks.describe(len, table),
            Form::Listed(spans) => spans.describe(len, table),
        }
    }
}

impl Blocks {
    fn next_launch(&self) -> usize {
        let (block_bytes, start) = self.cursor();
        match self.selection.ids {
            Ids::Span(_) => self.range.len(),
            _ => {
                let reach = block_bytes.saturating_mul(MAX_IDS) - start % block_bytes;
                self.range.len().min(reach)
            }
        }
    }

    /// The selected bytes in a block, and the next byte counted from the first block's start.
    fn cursor(&self) -> (usize, usize) {
        let Selection { shape, bytes, .. } = &self.selection;
        let block_bytes = shape.block_bytes();
        (block_bytes, bytes.start + self.range.start)
    }

    fn describe(&mut self, len: usize, table: &mut LaunchTable<'_>) -> Side {
        let (block_bytes, start) = self.cursor();
        let blocks = start / block_bytes..(start + len).div_ceil(block_bytes);
        self.range.start += len;
        let Selection {
            layout, ids, shape, ..
        } = &self.selection;
        let regions = table.push(self.regions.iter().map(|start| start.to_le_bytes()));
        let (ids, first_id) = match ids {
            Ids::Span(span) => (0, span.start as usize + blocks.start),
            ids => (table.push(blocks.map(|at| ids.get(at).to_le_bytes())), 0),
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
            ends: 0,
        }
    }
}

impl Spans {
    fn describe(&mut self, len: usize, table: &mut LaunchTable<'_>) -> Side {
        let mut runs = Vec::new();
        self.take(len, |offset, start, len| {
            runs.push((start.addr() as u64, (offset + len) as u64))
        });
        Side {
            regions: table.push(runs.iter().map(|(start, _)| start.to_le_bytes())),
            ends: table.push(runs.iter().map(|(_, end)| end.to_le_bytes())),
            runs: runs.len() as u64,
            run: (len / runs.len()) as u64,
            ..Side::default()
        }
    }
}

impl CopyPlan {
    /// Plans the next `len` bytes, at least one and at most either side's `next_launch`, and
    /// moves both sides past them. Returns the size of the grid too.
    pub fn take(
        source: &mut Addressable,
        target: &mut Addressable,
        len: usize,
        table: &mut LaunchTable<'_>,
    ) -> (Self, u32) {
        let max_grid = if source.on_host || target.on_host {
            MAX_GRID_OVER_BUS
        } else {
            MAX_GRID
        };
        let (source, target) = (source.describe(len, table), target.describe(len, table));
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
        let grid = threads.div_ceil(BLOCK_THREADS.into()).min(max_grid);
        (plan, grid as u32)
    }
}

impl LaunchTable<'_> {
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
