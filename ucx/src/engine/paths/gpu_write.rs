//! One fragment of a served write on its way into the owner's GPU memory.

use std::sync::Arc;

use memory::Result;
use memory::engine::Segment;

use super::am_responder::PeerRequest;
use super::staging::StagedSegments;
use crate::direct::Direction;
use crate::engine::slab::Id;
use crate::engine::state::{Operation, State, Step};
use crate::engine::table::{Claim, Scope};
use crate::native::Mapped;
use crate::wire::{Refusal, SegmentList};

/// The most fragments of one holder that wait for the GPU.
const FRAGMENTS: usize = 1 << 14;

#[derive(Default)]
struct GpuWrite {
    request: PeerRequest,
    segments: Vec<Segment>,
    staged: StagedSegments,
    launched: bool,
}

impl State {
    /// # Safety
    /// The segments are inside `mapped`, which the holder may write, and add up to `data`'s length.
    pub(super) unsafe fn write_to_gpu(
        &mut self,
        request: PeerRequest,
        mapped: Arc<Mapped>,
        segments: SegmentList<'_>,
        data: &[u8],
    ) {
        let PeerRequest { from, holder, .. } = request;
        // Serving more would keep a closing connection open. Its goodbye fails the write.
        if self.connections[from].life.error().is_some() {
            return;
        }
        let prepare = |write: &mut GpuWrite| {
            *write = GpuWrite {
                request,
                segments: segments.iter().collect(),
                staged: StagedSegments::of(data),
                launched: false,
            }
        };
        if *self.grants.gpu_writes(holder) < FRAGMENTS
            && let Ok(id) = self.insert(Scope::work(from), Claim::Internal, &mut None, prepare)
        {
            self.operations[id].mapped = Some(mapped);
            *self.grants.gpu_writes(holder) += 1;
            return self.operations.schedule(id);
        }
        self.answer_request(request, data.len(), Some(Refusal::Overloaded));
    }
}

impl Operation for GpuWrite {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if state.operations[me].outstanding > 0 {
            return Ok(Step::Wait);
        }
        if std::mem::replace(&mut self.launched, true) {
            state.answer_request(self.request, self.staged.len(), None);
            return Ok(Step::Done);
        }
        let segments = self.segments.iter().copied();
        // SAFETY: `write_to_gpu`'s caller vouched for the segments.
        unsafe { self.staged.copy(state, me, Direction::Put, segments) }.map(|()| Step::Wait)
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        state.fail_its_connection(me);
    }

    fn finish(&mut self, state: &mut State, _me: Id) {
        // The holder stays until now, so that a revocation waits for the write.
        *state.grants.gpu_writes(self.request.holder) -= 1;
        state.wake_driver |= !state.grants.holds(self.request.holder);
        *self = Self::default();
    }
}
