//! What GPU memory adds to a transfer.

use std::cell::OnceCell;
use std::sync::Arc;

use memory::Location;
use memory::cuda::engine::{DeviceShare, Drain};
use memory::engine::{RawBuffer, RawPool};

use super::context::Context;
use super::lanes::Lanes;
use crate::format::envelope::Keys;
use crate::info::Domains;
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
        && cx.settings.ucx.offers_cuda_ipc()
        && DeviceShare::new(pool).is_ok()
}

/// The domains here from which CUDA IPC reaches a peer's pool.
pub(super) fn cuda_ipc_domains(cx: &Context, lanes: &Lanes, keys: &Keys) -> Domains {
    match keys.mappable && cx.settings.ucx.offers_cuda_ipc() {
        true => lanes.cuda_ipc_domains(keys),
        false => Domains::NONE,
    }
}
