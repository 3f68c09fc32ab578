use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;

use super::dependency::Dependencies;
use super::listed::Listed;
use super::raw_lease::RawLease;
use super::raw_pool::{Owner, RawPool, Region};
use super::segments::{Segment, Segments};
use super::selection::Selection;
use crate::error::Result;
use crate::foreign::Memory;
use crate::marker::Location;

/// Any buffer, in the one form that a driver's table stores.
///
/// Its addresses stay valid when it moves. They may be written only if it came from a
/// `BufferMut`. Dropping it can run user code and wake tasks, so do that with no lock held.
pub struct RawBuffer(pub(crate) Kind);

pub(crate) enum Kind {
    Vec(Vec<u8>),
    Bytes(Bytes),
    Lease(RawLease),
    Foreign(Box<(Region, Owner)>),
    Chain(Box<Chain>),
}

/// Buffers on the host, one after another. Each of their segments is a region of the chain.
#[derive(Default)]
pub(crate) struct Chain {
    links: Vec<RawBuffer>,
    regions: Vec<Region>,
    ends: Vec<usize>,
    dependencies: Dependencies,
}

impl RawBuffer {
    /// Joins buffers of host memory.
    pub(crate) fn chain(links: Vec<RawBuffer>) -> Self {
        let (mut chain, mut end) = (Chain::default(), 0_usize);
        for link in &links {
            for segment in link.segments(0..link.len()) {
                let start = NonNull::new(link.address(segment)).expect("it has bytes");
                let len = segment.len;
                end = end.saturating_add(len);
                chain.regions.push(Region { start, len });
                chain.ends.push(end);
            }
            chain.dependencies.extend(link.dependencies());
        }
        Self(Kind::Chain(Box::new(Chain { links, ..chain })))
    }

    /// A buffer of no bytes that keeps `links` until it is dropped.
    pub fn bundle(links: Vec<RawBuffer>) -> Self {
        let chain = Chain::default();
        Self(Kind::Chain(Box::new(Chain { links, ..chain })))
    }

    /// Takes memory that does not move with its owner.
    pub(crate) fn foreign(mut owner: impl Memory) -> Self {
        let bytes = owner.bytes();
        let (start, len) = (bytes.cast(), bytes.len());
        Self(Kind::Foreign(Box::new((
            Region { start, len },
            Box::new(owner),
        ))))
    }

    /// A clone of a lease that sees only `listed`, which are segments of its own.
    pub(crate) fn narrowed(&self, listed: Listed) -> Result<Self> {
        let (_, own) = self.lease().expect("a range list takes only leases");
        let selection = Selection::listed(own.layout(), Arc::new(listed))?;
        // SAFETY: the segments are the lease's own.
        Ok(unsafe { self.share(selection) })
    }

    /// A clone of a lease that sees only `selection`, and keeps the blocks leased.
    ///
    /// # Safety
    /// Every byte of `selection` is one of the lease's.
    ///
    /// # Panics
    /// If the buffer is no lease.
    pub unsafe fn share(&self, selection: Selection) -> Self {
        match &self.0 {
            Kind::Lease(lease) => Self(Kind::Lease(lease.narrowed(selection))),
            _ => unreachable!("a range list takes only leases"),
        }
    }

    #[inline]
    fn dependencies(&self) -> Option<&Dependencies> {
        match &self.0 {
            Kind::Lease(lease) => Some(lease.dependencies()),
            Kind::Chain(chain) => Some(&chain.dependencies),
            _ => None,
        }
    }

    pub(crate) fn into_links(self) -> Vec<RawBuffer> {
        match self.0 {
            Kind::Chain(chain) => chain.links,
            _ => vec![self],
        }
    }

    /// The number of bytes to transfer.
    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.0 {
            Kind::Vec(vec) => vec.len(),
            Kind::Bytes(bytes) => bytes.len(),
            Kind::Lease(lease) => lease.selection().len(),
            Kind::Foreign(foreign) => foreign.0.len,
            Kind::Chain(chain) => chain.ends.last().copied().unwrap_or(0),
        }
    }

    /// Whether there is nothing to transfer.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The pool and the selection of it, if the buffer is a lease.
    #[inline(always)]
    pub fn lease(&self) -> Option<(&RawPool, &Selection)> {
        match &self.0 {
            Kind::Lease(lease) => Some((lease.pool(), lease.selection())),
            _ => None,
        }
    }

    /// The pool, if the buffer is a lease.
    #[inline(always)]
    pub fn pool(&self) -> Option<&RawPool> {
        self.lease().map(|(pool, _)| pool)
    }

    /// Where the memory is.
    #[inline(always)]
    pub fn location(&self) -> Location {
        self.pool().map_or(Location::Host, RawPool::location)
    }

    /// Whether a transfer may start: false while a CUDA event that the lease waits for is yet to
    /// happen. This never blocks, and for any other buffer it is one comparison.
    #[inline]
    pub fn is_ready(&self) -> Result<bool> {
        self.dependencies().map_or(Ok(true), Dependencies::are_open)
    }

    /// Runs `action` once [`is_ready`](Self::is_ready) is no longer `Ok(false)`. If it was that
    /// at some time, `action` runs on the GPU's thread and never inside this call.
    pub fn when_ready(&self, action: impl FnOnce() + Send + 'static) {
        match self.dependencies() {
            Some(dependencies) => dependencies.clone().then(Box::new(action)),
            None => action(),
        }
    }

    /// The segments that hold the bytes `range`. Their regions are a lease's pool's regions, or
    /// the unbroken pieces of a vectored buffer.
    ///
    /// # Panics
    /// If `range` is not within `0..self.len()`.
    #[inline]
    pub fn segments(&self, range: Range<usize>) -> Segments<'_> {
        assert!(range.start <= range.end && range.end <= self.len());
        match &self.0 {
            Kind::Vec(_) | Kind::Bytes(_) | Kind::Foreign(_) => Segments::flat(range),
            Kind::Lease(lease) => lease.selection().segments(range),
            Kind::Chain(chain) => Segments::chain(&chain.ends, range),
        }
    }

    /// The address of one of this buffer's segments.
    #[inline]
    pub fn address(&self, segment: Segment) -> *mut u8 {
        match &self.0 {
            // `Vec::as_ptr` makes no reference to the bytes, so the pointer may write them.
            Kind::Vec(vec) => vec.as_ptr().cast_mut().wrapping_add(segment.offset),
            Kind::Bytes(bytes) => bytes.as_ptr().cast_mut().wrapping_add(segment.offset),
            Kind::Lease(lease) => lease.pool().address(segment),
            Kind::Foreign(foreign) => foreign.0.start.as_ptr().wrapping_add(segment.offset),
            Kind::Chain(chain) => {
                let start = chain.regions[segment.region].start;
                start.as_ptr().wrapping_add(segment.offset)
            }
        }
    }

    /// The address of the bytes if they are one unbroken range, which may dangle if there are none.
    #[inline]
    pub fn contiguous(&self) -> Option<*mut u8> {
        self.flat_start().or_else(|| self.only_segment())
    }

    /// The same, if that takes no walk through its segments. The range is then in region 0.
    #[inline(always)]
    pub fn flat_start(&self) -> Option<*mut u8> {
        match &self.0 {
            Kind::Vec(vec) => Some(vec.as_ptr().cast_mut()),
            Kind::Bytes(bytes) => Some(bytes.as_ptr().cast_mut()),
            Kind::Lease(lease) => Some(lease.pool().address(Segment {
                offset: lease.selection().flat_offset()?,
                ..Segment::default()
            })),
            Kind::Foreign(foreign) => Some(foreign.0.start.as_ptr()),
            Kind::Chain(_) => None,
        }
    }

    fn only_segment(&self) -> Option<*mut u8> {
        let len = self.len();
        match self.segments(0..len).next() {
            None => Some(std::ptr::dangling_mut()),
            Some(first) => (first.len == len).then(|| self.address(first)),
        }
    }
}

impl fmt::Debug for RawBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawBuffer({} bytes)", self.len())
    }
}
