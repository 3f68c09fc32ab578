//! The addresses of one side of a copy.

use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;

use super::allocation::Pinned;
use crate::marker::Location;
use crate::raw::raw_buffer::RawBuffer;
use crate::raw::raw_pool::RawPool;
use crate::raw::selection::{Ids, Selection};

/// The addresses of one side of a copy on a GPU, used up from the front. It keeps nothing alive.
#[derive(Debug)]
pub struct Extent(pub(super) Addressing);

#[derive(Debug)]
pub(super) enum Addressing {
    Kernel(Addressable),
    /// Host memory that a kernel cannot address, which goes through a staging buffer.
    Pageable(Spans),
}

/// Memory that the kernels of one GPU can address.
#[derive(Debug)]
pub(super) struct Addressable {
    pub gpu: u32,
    pub on_host: bool,
    pub form: Form,
}

#[derive(Debug)]
pub(super) enum Form {
    Blocks(Blocks),
    Listed(Spans),
}

/// Some bytes of a selection, and the address of each region.
#[derive(Debug)]
pub(super) struct Blocks {
    pub regions: Box<[u64]>,
    pub selection: Selection,
    pub range: Range<usize>,
}

#[derive(Debug)]
pub(super) struct Spans {
    last_first: Vec<*mut [u8]>,
    len: usize,
}

// SAFETY: these are addresses; using them is unsafe on any thread.
unsafe impl Send for Spans {}

impl Extent {
    /// The bytes `range` of a buffer, for a copy on GPU `gpu`.
    ///
    /// # Panics
    /// If `range` is not within the buffer.
    pub fn of_buffer(gpu: u32, buffer: &RawBuffer, range: Range<usize>) -> Self {
        if let Some((pool, selection)) = buffer.lease()
            && let Some((gpu, regions)) = regions(gpu, pool)
        {
            let on_host = pool.location() == Location::Host;
            let blocks = Addressable::blocks(gpu, on_host, regions, selection, range);
            return Self(Addressing::Kernel(blocks));
        }
        let span = |segment| (buffer.address(segment), segment.len);
        Self::of_spans(Location::Host, buffer.segments(range).map(span))
    }

    /// Ranges of memory at `location`, each an address and a size.
    pub fn of_spans(location: Location, spans: impl IntoIterator<Item = (*mut u8, usize)>) -> Self {
        let spans = Spans::new(spans);
        Self(match location {
            Location::Host => Addressing::Pageable(spans),
            Location::Cuda(gpu) => Addressing::Kernel(Addressable {
                gpu,
                on_host: false,
                form: Form::Listed(spans),
            }),
        })
    }

    /// The bytes that are left to copy.
    pub(super) fn len(&self) -> usize {
        match &self.0 {
            Addressing::Pageable(spans) => spans.len,
            Addressing::Kernel(side) => match &side.form {
                Form::Blocks(blocks) => blocks.range.len(),
                Form::Listed(spans) => spans.len,
            },
        }
    }
}

impl Addressable {
    pub fn blocks(
        gpu: u32,
        on_host: bool,
        regions: Box<[u64]>,
        selection: &Selection,
        range: Range<usize>,
    ) -> Self {
        assert!(range.start <= range.end && range.end <= selection.len());
        if let Ids::Listed(_) = selection.ids {
            let spans = selection.segments(range).map(|each| {
                let start = regions[each.region] as usize + each.offset;
                (std::ptr::without_provenance_mut(start), each.len)
            });
            let form = Form::Listed(Spans::new(spans));
            return Self { gpu, on_host, form };
        }
        assert_eq!(regions.len(), selection.layout().regions());
        let selection = selection.clone();
        let form = Form::Blocks(Blocks {
            regions,
            selection,
            range,
        });
        Self { gpu, on_host, form }
    }
}

impl Spans {
    fn new(spans: impl IntoIterator<Item = (*mut u8, usize)>) -> Self {
        let mut last_first: Vec<_> = spans
            .into_iter()
            .filter(|&(_, len)| len > 0)
            .map(|(start, len)| slice_from_raw_parts_mut(start, len))
            .collect();
        last_first.reverse();
        let len = last_first.iter().map(|span| span.len()).sum();
        Self { last_first, len }
    }

    /// The bytes in the next `count` spans.
    pub fn bytes_in(&self, count: usize) -> usize {
        let next = self.last_first.iter().rev().take(count);
        next.map(|span| span.len()).sum()
    }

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
                let rest = slice_from_raw_parts_mut(start.wrapping_add(taken), span.len() - taken);
                self.last_first.push(rest);
            }
        }
        self.len -= done;
    }
}

/// The GPU that can address `pool`, if it is a device pool or pinned for `gpu`, and where its
/// regions are for that GPU.
fn regions(gpu: u32, pool: &RawPool) -> Option<(u32, Box<[u64]>)> {
    if let Location::Cuda(ordinal) = pool.location() {
        return Some((ordinal, addresses(pool)));
    }
    let pinned = pool.pin()?.downcast_ref::<Pinned>()?;
    let on_gpu = pool.regions().iter().map(|each| pinned.address(gpu, each));
    Some((gpu, on_gpu.collect::<Option<_>>()?))
}

/// Where each region of a device pool starts.
pub(super) fn addresses(pool: &RawPool) -> Box<[u64]> {
    let starts = pool.regions().iter().map(|region| region.start.addr());
    starts.map(|start| start.get() as u64).collect()
}
