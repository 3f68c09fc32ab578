//! The direct path when either side is on a GPU: one kernel launch for the whole transfer.

use std::sync::Arc;

use memory::Result;
use memory::cuda::engine::Extent;
use memory::engine::Selection;

use super::Run;
use crate::direct::{Direct, Direction};
use crate::engine::slab::Id;
use crate::engine::state::{Deferred, Operation, State, Step};

use crate::engine::ticket::Ticket;

#[derive(Default)]
struct Kernel {
    direction: Direction,
    remote: Option<(Arc<Direct>, Selection)>,
    launched: bool,
}

impl State {
    /// # Safety
    /// As for `Shared::transfer`, and `direct` is the key's mapping.
    pub(super) unsafe fn start_kernel(&mut self, run: Run<'_>, direct: Arc<Direct>) -> Ticket<()> {
        self.submit(Ok(run.scope()), Some(run.buffer), |kernel: &mut Kernel| {
            kernel.direction = run.direction;
            kernel.remote = Some((direct, run.remote.clone()));
            kernel.launched = false;
        })
    }
}

impl Operation for Kernel {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if state.operations[me].outstanding > 0 {
            return Ok(Step::Wait);
        }
        let (direct, remote) = self.remote.as_ref().expect("it was prepared");
        // Before and after: the owner cannot stop a copy that overlaps a revocation.
        direct.check()?;
        if std::mem::replace(&mut self.launched, true) {
            return Ok(Step::Done);
        }
        let buffer = state.operations[me].buffer();
        let (gpu, there) = direct.extent(buffer.location(), remote)?;
        let here = Extent::of_buffer(gpu.ordinal(), buffer, 0..buffer.len());
        let (source, target) = match self.direction {
            Direction::Get => (there, here),
            Direction::Put => (here, there),
        };
        // SAFETY: the table holds the buffer, and this operation the mapping.
        unsafe { state.copy_on_gpu(me, &gpu, source, target) }.map(|()| Step::Wait)
    }

    fn finish(&mut self, state: &mut State, _me: Id) {
        let direct = self.remote.take().map(|(direct, _)| direct);
        state.deferred.extend(direct.map(Deferred::Direct));
    }
}
