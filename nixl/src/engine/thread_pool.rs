//! A connection's endpoints on the workers of NIXL's thread pool.
//!
//! The probe and every message use the first worker. Each thread has another, with an endpoint of its
//! own to the peer, which nothing drives while the thread has no request. So those endpoints are
//! flushed twice: to connect them, and after a failure, to show that nothing is left on them.

use memory::Result;

use crate::native::{Desc, List, PoolEndpoint, PoolFlush};
use crate::settings::POOL_DESCRIPTORS;

#[derive(Default)]
pub(super) struct PoolEndpoints {
    members: Vec<Member>,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Connecting,
    Ready,
    Draining,
    Drained,
}

struct Member {
    endpoint: PoolEndpoint,
    has_failed: bool,
    flush: Flush,
}

enum Flush {
    Due,
    Started(PoolFlush),
    Done,
}

impl PoolEndpoints {
    pub(super) fn new(endpoints: Vec<PoolEndpoint>) -> Self {
        let member = |endpoint| Member {
            endpoint,
            has_failed: false,
            flush: Flush::Due,
        };
        Self {
            members: endpoints.into_iter().map(member).collect(),
            phase: Phase::Connecting,
        }
    }

    pub(super) fn is_connecting(&self) -> bool {
        !self.members.is_empty() && self.phase == Phase::Connecting
    }

    /// Whether there are any, and they take requests.
    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    pub(super) fn is_drained(&self) -> bool {
        self.members.is_empty() || self.phase == Phase::Drained
    }

    /// Whether one had failed at the last `check`.
    pub(super) fn has_failed(&self) -> bool {
        self.members.iter().any(|member| member.has_failed)
    }

    /// Once the connection `is_lost`, or one of these has failed, nothing more may be posted.
    ///
    /// # Safety
    ///
    /// The peer is loaded, and the caller has the agent to itself.
    pub(super) unsafe fn check(&mut self, is_lost: bool, may_use_rdma: bool) {
        if self.is_drained() {
            return;
        }
        // SAFETY: the caller's promise.
        unsafe {
            (self.members.iter_mut()).for_each(|member| member.check(may_use_rdma));
            if self.phase != Phase::Draining && (is_lost || self.has_failed()) {
                self.phase = Phase::Draining;
                self.release_flushes();
                (self.members.iter_mut()).for_each(|member| member.check(may_use_rdma));
            }
        }
        if (self.members.iter()).all(|member| matches!(member.flush, Flush::Done)) {
            self.phase = match self.phase {
                Phase::Draining => Phase::Drained,
                _ => Phase::Ready,
            };
        }
    }

    /// # Safety
    ///
    /// The agent is alive.
    pub(super) unsafe fn release_flushes(&mut self) {
        // SAFETY: the caller's promise.
        (self.members.iter_mut()).for_each(|member| unsafe { member.restart() });
    }

    /// # Safety
    ///
    /// The peer is about to be unloaded, and has no request or flush.
    pub(super) unsafe fn release(self) {
        // SAFETY: the caller's promise.
        (self.members.into_iter()).for_each(|member| unsafe { member.endpoint.release() });
    }
}

impl Member {
    /// # Safety
    ///
    /// As for [`PoolEndpoints::check`].
    unsafe fn check(&mut self, may_use_rdma: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if !self.has_failed && self.endpoint.has_failed() {
                self.has_failed = true;
                self.restart();
            }
            if matches!(self.flush, Flush::Done) {
                return;
            }
            // UCX purges a failed endpoint's requests from its progress loop.
            self.endpoint.progress();
            let flush = match std::mem::replace(&mut self.flush, Flush::Due) {
                Flush::Started(flush) => flush,
                _ if !self.has_failed => self.endpoint.flush(),
                _ if may_use_rdma => self.endpoint.flush_worker(),
                _ => return self.flush = Flush::Done,
            };
            let Some(succeeded) = flush.outcome() else {
                return self.flush = Flush::Started(flush);
            };
            flush.release();
            // The flush of an endpoint that has failed meanwhile shows nothing.
            if succeeded && self.has_failed == self.endpoint.has_failed() {
                self.flush = Flush::Done;
            }
        }
    }

    /// # Safety
    ///
    /// The agent is alive.
    unsafe fn restart(&mut self) {
        if let Flush::Started(flush) = std::mem::replace(&mut self.flush, Flush::Due) {
            // SAFETY: the caller's promise.
            unsafe { flush.release() }
        }
    }
}

/// Has a request between host memories go to one thread of NIXL's pool, by filling its `count`
/// descriptors up with empty ones at these two places. NIXL would split a longer one, and abandon the
/// other parts if one failed. Returns how many it has.
#[cold]
pub(super) fn fill_for_pool(
    (local, remote): (&mut List, &mut List),
    (here, there): (Desc, Desc),
    count: usize,
) -> Result<usize> {
    for _ in count..POOL_DESCRIPTORS {
        local.push(Desc { len: 0, ..here })?;
        remote.push(Desc { len: 0, ..there })?;
    }
    Ok(POOL_DESCRIPTORS)
}
