//! What GPU memory adds to a transfer.

use std::cell::OnceCell;
use std::sync::Arc;

use memory::Location;
use memory::cuda::engine::{DeviceShare, Drain};
use memory::engine::{RawBuffer, RawPool};

use super::context::Context;
use crate::format::envelope::{AgentInfo, Keys};
use crate::queues::Queues;

/// The copies that NIXL leaves running on the GPU when it gives up on a request.
#[derive(Default)]
pub(super) struct OrphanedCopies(OnceCell<Drain>);

impl OrphanedCopies {
    /// Whether they have ended. Call this only once NIXL can start no more.
    pub(super) fn have_ended(&self) -> bool {
        self.0.get_or_init(Drain::start).is_done()
    }
}

/// Has the agent's thread look again when a buffer's CUDA events have happened.
#[inline]
pub(super) fn wake_when_ready(queues: &Arc<Queues>, buffer: &RawBuffer) {
    if matches!(buffer.is_ready(), Ok(false)) {
        let queues = queues.clone();
        buffer.when_ready(move || queues.wakeup.wake());
    }
}

/// Whether this agent's UCX lets a peer on this host map `pool`.
pub(super) fn is_mappable(cx: &Context, pool: &RawPool) -> bool {
    pool.location() != Location::Host
        && cx.settings.offers_cuda_ipc()
        && DeviceShare::new(pool).is_ok()
}

/// Whether CUDA IPC carries transfers between a peer's pool and GPU memory here.
pub(super) fn uses_cuda_ipc(cx: &Context, peer: Option<&AgentInfo>, keys: &Keys) -> bool {
    let own = cx.info().map(|info| info.process.boot);
    let near = peer.is_some_and(|peer| peer.process.boot != 0 && Some(peer.process.boot) == own);
    near && keys.mappable && cx.settings.offers_cuda_ipc()
}
