//! Finds out whether the endpoints to a peer have failed.
//!
//! NIXL's C API reports a lost peer as it does any other failure, and an idle peer's loss not at
//! all. A write of no bytes shows it: NIXL refuses one on a failed endpoint, and otherwise follows
//! it with a flush, which ends once everything posted earlier has. This is the *probe*.

use memory::Result;

use super::RemoteAgent;
use crate::engine::context::Context;
use crate::info::MemoryKind;
use crate::native::{Desc, Direction, Request, Status, WorkerFlush};

/// How far UCX has got with failing the endpoint.
pub(super) enum Failure {
    None,
    /// Its queue pairs may still move bytes, either way. UCX leaves one working for as long as its
    /// send queue is full, and only a flush of the worker waits for that.
    Discarding(Option<WorkerFlush>),
    Discarded,
}

impl RemoteAgent {
    /// Looks at the endpoints.
    pub(in crate::engine) fn check(&mut self, cx: &mut Context) {
        self.probe(cx);
        if !self.pooled.is_drained() && !self.blind {
            self.check_pool(cx);
        }
    }

    fn check_pool(&mut self, cx: &mut Context) {
        let is_lost = self.failure_cause().is_some();
        let may_use_rdma =
            self.lanes.may_use_rdma() && cx.network.as_ref().is_some_and(|it| it.pins);
        // SAFETY: the peer is loaded, and `cx` holds the agent under the engine's lock.
        unsafe { self.pooled.check(is_lost, may_use_rdma) };
        if self.pooled.has_failed() {
            // This fails the first endpoint too, which the peer notices.
            self.cut_sockets();
            cx.dirty |= !std::mem::replace(&mut self.faulty, true);
        }
    }

    /// Whether every endpoint has all its lanes, as far as can be known.
    pub(in crate::engine) fn is_connected(&self) -> bool {
        !self.can_probe() || (self.flushed > 0 && !self.pooled.is_connecting())
    }

    /// Polls the probe, and posts another if that one has ended.
    fn probe(&mut self, cx: &mut Context) {
        if self.is_severed() || self.blind {
            return self.await_discard(cx);
        }
        if let Some(probe) = self.probe.take() {
            let status = cx.native.status(&probe);
            self.record(cx, probe, status);
            if self.probe.is_some() {
                return;
            }
        }
        // One refusal might be for want of memory, and would prove nothing.
        for _ in usize::from(self.exited || self.faulty)..2 {
            let probe = match self.probe_request(cx) {
                Some(Ok(probe)) => probe,
                // Before 1.5, NIXL forgets a peer as soon as a request finds its endpoint failed.
                Some(Err(_)) if !cx.native.is_loaded(&self.connection.alias) => break,
                _ => return,
            };
            self.probes += 1;
            // SAFETY: the request is new and names no bytes.
            let status = unsafe { cx.native.post(&probe) };
            if self.record(cx, probe, status) {
                return;
            }
        }
        // UCX purges a failed endpoint's requests from its progress loop.
        cx.progress();
        // Nothing is exposed to a peer that has not answered, and only then are the lanes known.
        self.failure = match self.session.is_some() && self.lanes.may_use_rdma() {
            true => Failure::Discarding(None),
            false => Failure::Discarded,
        };
        self.await_discard(cx);
        self.cut_sockets();
        cx.dirty = true;
    }

    fn await_discard(&mut self, cx: &mut Context) {
        let (Failure::Discarding(flush), Some(endpoint)) = (&mut self.failure, &self.endpoint)
        else {
            return;
        };
        // SAFETY: `cx` holds the agent, under the engine's lock.
        unsafe {
            let started = flush.take().unwrap_or_else(|| endpoint.flush_worker());
            let Some(succeeded) = started.outcome() else {
                return *flush = Some(started);
            };
            started.release();
            if succeeded {
                self.failure = Failure::Discarded;
                cx.dirty = true;
            }
        }
    }

    #[inline]
    pub(super) fn is_severed(&self) -> bool {
        !matches!(self.failure, Failure::None)
    }

    fn record(&mut self, cx: &Context, probe: Request, status: Status) -> bool {
        match status {
            Status::InFlight => self.probe = Some(probe),
            Status::Done => {
                self.flushed = self.probes;
                cx.native.release(probe);
            }
            Status::Failed(_) => {
                cx.native.release(probe);
                return false;
            }
        }
        true
    }

    fn probe_request(&self, cx: &mut Context) -> Option<Result<Request>> {
        let ((kind, target), network) = (self.target?, cx.network.as_ref()?);
        let (local, remote) = cx.lists.cleared(MemoryKind::Dram, kind);
        let filled = local
            .push(Desc {
                len: 0,
                ..network.probe_buffer
            })
            .and(remote.push(Desc { len: 0, ..target }));
        let (alias, options) = (&self.connection.alias, network.options.as_ref());
        Some(
            filled.and_then(|()| {
                (cx.native).request(Direction::Write, local, remote, alias, options)
            }),
        )
    }

    pub(in crate::engine) fn can_probe(&self) -> bool {
        self.target.is_some()
    }

    /// Whether everything posted before probe number `probe` has ended.
    pub(in crate::engine) fn has_flushed(&self, probe: u64) -> bool {
        (self.flushed >= probe || matches!(self.failure, Failure::Discarded))
            && self.pooled.is_drained()
    }

    pub(in crate::engine) fn release_probe(&mut self, cx: &Context) {
        // SAFETY: `cx` holds the agent.
        unsafe { self.pooled.release_flushes() };
        if let Some(probe) = self.probe.take() {
            cx.native.release(probe);
        }
        if let Failure::Discarding(flush) = &mut self.failure
            && let Some(flush) = flush.take()
        {
            // SAFETY: `cx` holds the agent, under the engine's lock.
            unsafe { flush.release() }
        }
    }
}
