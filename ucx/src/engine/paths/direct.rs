//! The direct path: a small copy is made by its caller, and a large one by the copy threads.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use memory::engine::{RawBuffer, Selection};
use memory::{Error, ErrorKind, Result};

use super::Run;
use crate::direct::{Batch, CopyTask, Direct, Direction};
use crate::engine::slab::Id;
use crate::engine::state::{Deferred, Guard, Operation, Shared, State, Step};

use crate::engine::ticket::Ticket;

/// A transfer whose outstanding requests are pieces with the copy threads.
#[derive(Default)]
struct Threaded {
    work: Arc<Work>,
    piece: usize,
    posted: usize,
}

/// What the threads share. It has the buffer while they may use it.
#[derive(Default)]
struct Work {
    shared: Weak<Shared>,
    operation: Id,
    direction: Direction,
    remote: Option<(Arc<Direct>, Selection)>,
    buffer: Option<RawBuffer>,
}

/// # Safety
/// As for [`Shared::transfer`], and the key has a mapping that reaches the buffer.
pub(super) unsafe fn start(shared: &Shared, mut state: Guard<'_>, run: Run<'_>) -> Ticket<()> {
    let direct = state.keys[run.key].direct.clone();
    let direct = direct.expect("the key has a mapping");
    if direct.needs_gpu(run.buffer.location()) {
        // SAFETY: the caller's promise.
        return unsafe { state.start_kernel(run, direct) };
    }
    let (direction, local, remote) = (run.direction, &run.buffer, run.remote);
    let batch = Batch {
        direction,
        local,
        remote,
    };
    let piece = batch.piece_bytes(state.settings.copy_threads);
    let is_fenced = state.connections[run.connection].fences.holds_back();
    let Some(piece) = piece.or(is_fenced.then_some(remote.len())) else {
        state.unlock();
        // SAFETY: the caller's promise.
        return match unsafe { direct.copy(batch, 0..remote.len()) } {
            Ok(()) => Ticket::ready(Ok(()), Some(run.buffer)),
            Err(error) => (shared.lock()).refuse(run.scope().puts_on(), error, Some(run.buffer)),
        };
    };
    let scope = run.scope();
    state.submit(Ok(scope), Some(run.buffer), |threaded: &mut Threaded| {
        threaded.piece = piece;
        threaded.posted = 0;
        let work = threaded.work();
        work.direction = direction;
        work.remote = Some((direct, remote.clone()));
    })
}

impl State {
    /// Whether the copy threads or a GPU have pieces of this operation.
    pub fn is_copying(&self, id: Id) -> bool {
        let entry = &self.operations[id];
        entry.on_gpu || (entry.outstanding > 0 && entry.bytes > 0 && entry.buffer.is_none())
    }
}

impl Threaded {
    fn work(&mut self) -> &mut Work {
        Arc::get_mut(&mut self.work).expect("a thread lets go before it reports")
    }
}

impl Operation for Threaded {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let entry = &mut state.operations[me];
        if self.posted == 0 {
            let work = self.work();
            work.shared = state.shared.clone();
            work.operation = me;
            work.buffer = entry.buffer.take();
        }
        // Two pieces a thread keep them busy, and leave little to wait for after a failure.
        while self.posted < entry.bytes && entry.outstanding < 2 * state.settings.copy_threads {
            let end = entry.bytes.min(self.posted.saturating_add(self.piece));
            state.threads.submit(self.work.clone(), self.posted..end)?;
            entry.outstanding += 1;
            self.posted = end;
        }
        let is_posted = self.posted >= entry.bytes;
        Ok(if is_posted { Step::Done } else { Step::Wait })
    }

    fn finish(&mut self, state: &mut State, me: Id) {
        let work = std::mem::take(self.work());
        if let Some(buffer) = work.buffer {
            state.operations[me].buffer = Some(buffer);
        }
        let direct = work.remote.map(|(direct, _)| direct);
        state.deferred.extend(direct.map(Deferred::Direct));
    }
}

impl CopyTask for Work {
    fn run(self: Arc<Self>, piece: Range<usize>) {
        let (Some((direct, remote)), Some(local)) = (&self.remote, &self.buffer) else {
            unreachable!("a transfer keeps its parts until its last piece is done");
        };
        let direction = self.direction;
        let batch = Batch {
            direction,
            local,
            remote,
        };
        // SAFETY: `start`'s caller vouched for the batch, and no two pieces overlap.
        let copy = AssertUnwindSafe(|| unsafe { direct.copy(batch, piece) });
        let result = catch_unwind(copy)
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Native, "a copy thread panicked")));
        let (shared, id) = (self.shared.upgrade(), self.operation);
        drop(self);
        let Some(shared) = shared else { return };
        let mut state = shared.lock();
        state.operations[id].outstanding -= 1;
        match result {
            Ok(()) => state.step(id),
            Err(error) => state.fail(id, error),
        }
    }
}
