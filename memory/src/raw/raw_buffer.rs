use std::fmt;
use std::ops::Range;

use bytes::Bytes;

use super::raw_lease::RawLease;
use super::raw_pool::RawPool;
use super::segments::{Segment, Segments};
use super::selection::Selection;
use crate::error::Result;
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
    Chain(Box<Chain>),
}

pub(crate) struct Chain {
    links: Vec<RawBuffer>,
    ends: Vec<usize>,
}

impl RawBuffer {
    /// Joins buffers that are each one range of host memory.
    pub(crate) fn chain(links: Vec<RawBuffer>) -> Self {
        let ends = links.iter().scan(0, |end: &mut usize, link| {
            *end = end.saturating_add(link.len());
            Some(*end)
        });
        Self(Kind::Chain(Box::new(Chain {
            ends: ends.collect(),
            links,
        })))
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

    /// Where the memory is.
    #[inline(always)]
    pub fn location(&self) -> Location {
        self.lease()
            .map_or(Location::Host, |(pool, _)| pool.location())
    }

    /// Whether a transfer may start: false while a CUDA event that the lease waits for is yet to
    /// happen. This never blocks, and for any other buffer it is one comparison.
    #[inline]
    pub fn is_ready(&self) -> Result<bool> {
        match &self.0 {
            Kind::Lease(lease) => lease.dependencies().are_open(),
            _ => Ok(true),
        }
    }

    /// Runs `action` once [`is_ready`](Self::is_ready) is no longer `Ok(false)`. If it was that
    /// at some time, `action` runs on the GPU's thread and never inside this call.
    pub fn when_ready(&self, action: impl FnOnce() + Send + 'static) {
        match &self.0 {
            Kind::Lease(lease) => lease.dependencies().clone().then(Box::new(action)),
            _ => action(),
        }
    }

    /// The segments that hold the bytes `range`. Their regions are a lease's pool's regions, or
    /// the elements of a vectored buffer.
    ///
    /// # Panics
    /// If `range` is not within `0..self.len()`.
    #[inline]
    pub fn segments(&self, range: Range<usize>) -> Segments<'_> {
        assert!(range.start <= range.end && range.end <= self.len());
        match &self.0 {
            Kind::Vec(_) | Kind::Bytes(_) => Segments::flat(range),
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
            Kind::Chain(chain) => chain.links[segment.region].address(segment),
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
