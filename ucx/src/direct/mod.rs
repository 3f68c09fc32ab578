//! A peer's memory mapped into this process, and the means to copy to and from it.

mod device;
mod revocation;
mod threads;
mod words;

use std::ops::Range;
use std::sync::Arc;

use memory::cuda::Gpu;
use memory::cuda::engine::{DeviceMapping, DeviceShare, Extent};
use memory::engine::{HostMapping, Process, ProcessMemory, RawBuffer, RawPool, Selection};
use memory::{Access, Error, ErrorKind, Location, Result};

pub(crate) use crate::native::Direction;
use crate::wire::{Grant, Refusal, Share};
use device::GpuMapping;
use revocation::AccessToken;
pub(crate) use revocation::{Mapper, RevocationTable};
pub(crate) use threads::{CopyTask, Threads};

/// Up to here a copy costs less than handing it to a thread.
const INLINE_BYTES: usize = 256 << 10;
const INLINE_SEGMENTS: usize = 2048;
/// A copy thread takes no more at a time, so that transfers share it and can be called off.
const PIECE_BYTES: usize = 2 << 20;

/// A whole transfer: a buffer, and as many bytes of the mapped pool.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub direction: Direction,
    pub local: &'a RawBuffer,
    pub remote: &'a Selection,
}

/// A mapped pool. Dropping it unmaps it.
enum Mapping {
    Host(HostMapping),
    Process(ProcessMemory),
    Gpu(GpuMapping),
}

/// A mapping, with the owner's permission to use it.
pub(crate) struct Direct {
    mapping: Mapping,
    /// Dropped last, which tells the owner that the pool is unmapped.
    access: Arc<AccessToken>,
}

/// How a peer on this host can map a pool, for as long as this lives.
pub(crate) struct SharedPool {
    pub share: Share,
    _keeper: Box<dyn Send + Sync>,
}

impl SharedPool {
    /// `None` for adopted host memory that peers may write.
    pub fn new(pool: &RawPool, access: Access) -> Option<Result<Self>> {
        let (share, _keeper): (_, Box<dyn Send + Sync>) = match (pool.location(), pool.shared()) {
            (Location::Host, Some(memory)) => {
                let (memory, base) = (memory.handle(), memory.start().addr().get() as u64);
                (Share::Host { memory, base }, Box::new(()))
            }
            (Location::Host, None) if access.can_write() => return None,
            (Location::Host, None) => {
                let (process, word) = Process::this();
                (Share::Process(process), word)
            }
            _ => match DeviceShare::new(pool) {
                Ok(device) => (Share::Device(device.handle().clone()), Box::new(device)),
                Err(error) => return Some(Err(error)),
            },
        };
        Some(Ok(Self { share, _keeper }))
    }
}

impl Direct {
    /// Maps what `grant` offers to `holder`. GPU memory comes as `on_gpu`, mapped already.
    pub fn open(grant: &Grant, holder: u64, on_gpu: Option<Result<DeviceMapping>>) -> Result<Self> {
        let not_offered = || {
            Error::new(
                ErrorKind::Unsupported,
                "the pool cannot be mapped: it is adopted memory that peers may write, or a TLS \
                 setting excludes shared memory",
            )
        };
        let (revocations, share) = grant.direct.as_ref().ok_or_else(not_offered)?;
        let writes_gpu = matches!(share, Share::Device(_)) && grant.descriptor.access.can_write();
        let access = Arc::new(AccessToken::open(revocations, holder, writes_gpu)?);
        let (geometry, writes) = (
            &grant.descriptor.geometry,
            grant.descriptor.access.can_write(),
        );
        let starts = grant.regions.iter().map(|region| region.address);
        let mapping = match share {
            Share::Host { memory, base } => Mapping::Host(HostMapping::open(
                (memory, *base),
                geometry,
                starts,
                writes,
            )?),
            Share::Process(_) if writes => return Err(not_offered()),
            Share::Process(owner) => Mapping::Process(ProcessMemory::open(*owner, starts)?),
            Share::Device(_) => {
                Mapping::Gpu(GpuMapping::new(on_gpu.ok_or_else(not_offered)??, &access))
            }
        };
        Ok(Self { mapping, access })
    }

    /// Whether it can copy to and from memory at `local`.
    #[inline]
    pub fn reaches(&self, local: Location) -> bool {
        match &self.mapping {
            Mapping::Host(_) => true,
            Mapping::Process(_) => local == Location::Host,
            Mapping::Gpu(mapping) => mapping.reaches(local),
        }
    }

    /// Whether a GPU makes the copies to and from memory at `local`, and not the processor.
    #[inline]
    pub fn needs_gpu(&self, local: Location) -> bool {
        local != Location::Host || matches!(self.mapping, Mapping::Gpu(_))
    }

    /// The GPU that copies between `remote` and memory at `local`, and `remote` as it sees it.
    pub fn extent(&self, local: Location, remote: &Selection) -> Result<(Gpu, Extent)> {
        match (&self.mapping, local) {
            (Mapping::Gpu(mapping), _) => mapping.extent(local, remote),
            (Mapping::Host(mapping), Location::Cuda(ordinal)) => {
                let segments = remote.segments(0..remote.len());
                let spans = segments.map(|segment| (mapping.address(segment), segment.len));
                Ok((Gpu::new(ordinal)?, Extent::of_spans(Location::Host, spans)))
            }
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                "neither side is on a GPU",
            )),
        }
    }

    /// Fails once the owner has revoked the export.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.access.is_valid() {
            true => Ok(()),
            false => Err(Refusal::Stale.error()),
        }
    }

    /// Copies the bytes `range` of `batch` with the processor. The owner cannot stop a copy, so one
    /// that overlaps a revocation is reported as stale afterwards.
    ///
    /// # Safety
    /// The selection is of the mapped pool's layout, the buffer is on the host, and the target is
    /// writable.
    pub unsafe fn copy(&self, batch: Batch<'_>, range: Range<usize>) -> Result<()> {
        self.check()?;
        // SAFETY: the caller's promise. A key to another process's memory permits only gets.
        unsafe {
            match &self.mapping {
                Mapping::Host(mapping) => {
                    let writes = matches!(batch.direction, Direction::Put);
                    mapping.copy(batch.local, batch.remote, range, writes)
                }
                Mapping::Process(memory) => {
                    let read = memory.copy(batch.local, batch.remote, range);
                    return self.check().and(read);
                }
                Mapping::Gpu(_) => unreachable!("the processor copies only what needs no GPU"),
            }
        }
        self.check()
    }
}

impl Batch<'_> {
    /// The size of the pieces in which `threads` copy threads should take it, or `None` if it is so
    /// quick that the caller should copy it.
    #[inline]
    pub fn piece_bytes(self, threads: usize) -> Option<usize> {
        let len = self.remote.len();
        let few = || {
            let mut pairs = self
                .local
                .segments(0..len)
                .pair(self.remote.segments(0..len));
            len <= INLINE_SEGMENTS || pairs.nth(INLINE_SEGMENTS).is_none()
        };
        (len > INLINE_BYTES || !few()).then(|| {
            let piece = len.div_ceil(threads).next_multiple_of(4096);
            piece.clamp(INLINE_BYTES, PIECE_BYTES)
        })
    }
}
