//! Keeps a job's buffer registered until the job has settled.

use memory::engine::{RawBuffer, RawPool, Segment};
use memory::{Error, ErrorKind, Result};

use super::WINDOW;
use crate::engine::bounce::Bounce;
use crate::engine::context::Context;
use crate::engine::registry::{self, Registry};
use crate::engine::remote_agent::RemoteAgent;
use crate::info::MemoryKind;
use crate::native::{Desc, Direction};

/// What keeps a caller's buffer registered.
pub(in crate::engine) enum RegistrationGuard {
    Pool(u64),
    /// The buffer is in no pool. Each element has a device number to itself, counted from `first`,
    /// since NIXL would confuse two registrations of the same bytes.
    Loose {
        first: u64,
        spans: Vec<Desc>,
    },
    /// It cannot be registered, or is being gathered, so each slot of the window sends copies.
    Copied {
        pool: Option<u64>,
        bounces: Box<[Option<Bounce>; WINDOW]>,
    },
    /// It is in no pool, and waits far back in the queue. NIXL takes time for each registration that
    /// it has whenever it ends one, so this is made when the job's turn comes.
    Later,
    /// Its plan does, or NIXL never sees it.
    None,
}

impl RegistrationGuard {
    pub(in crate::engine) fn take(
        cx: &mut Context,
        buffer: &RawBuffer,
        direction: Direction,
        remote_agent: &RemoteAgent,
    ) -> Result<Self> {
        if let Some((pool, _)) = buffer.lease() {
            if !cx.registry.acquire(pool.id())?.is_copied {
                return Ok(Self::Pool(pool.id()));
            }
            if remote_agent.storage.is_none() {
                return Ok(Self::copied(Some(pool.id())));
            }
            cx.release_pool(pool.id());
            let text = "an RDMA device cannot pin the read-only pool, so this backend lacks it too";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let first = cx.next_id();
        let span = |segment: Segment| Desc {
            address: buffer.address(segment).expose_provenance(),
            len: segment.len,
            device: first + segment.region as u64,
        };
        let spans: Vec<_> = buffer.segments(0..buffer.len()).map(span).collect();
        let Some(last) = spans.last() else {
            return Ok(Self::None);
        };
        cx.serial = last.device;
        let may_copy = cx.pins() && direction == Direction::Write && remote_agent.storage.is_none();
        // SAFETY: the job owns the buffer until it has released this guard.
        match unsafe { registry::try_register(&cx.native, MemoryKind::Dram, &spans, may_copy) }? {
            true => Ok(Self::Loose { first, spans }),
            false => Ok(Self::copied(None)),
        }
    }

    /// For a pool that a plan or an export keeps.
    #[inline]
    pub(in crate::engine) fn kept(registry: &Registry, pool: &RawPool) -> Self {
        match registry.is_copied(pool) {
            true => Self::copied(None),
            false => Self::None,
        }
    }

    pub(in crate::engine) fn copied(pool: Option<u64>) -> Self {
        let bounces = Box::default();
        Self::Copied { pool, bounces }
    }

    /// # Safety
    ///
    /// The job has settled.
    #[inline]
    pub(in crate::engine) unsafe fn release(self, cx: &mut Context) {
        match self {
            Self::Pool(pool) => cx.release_pool(pool),
            // SAFETY: the caller's promise, and no other job knows these device numbers.
            Self::Loose { spans, .. } => unsafe {
                cx.native.deregister(MemoryKind::Dram, &spans, None)
            },
            Self::Copied { pool, bounces } => {
                pool.into_iter().for_each(|pool| cx.release_pool(pool));
                for bounce in bounces.into_iter().flatten() {
                    // SAFETY: the caller's promise.
                    unsafe { cx.bounces.put(&cx.native, bounce) }
                }
            }
            Self::Later | Self::None => {}
        }
    }
}
