//! Shuts a worker down, and destroys it when that is safe.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memory::engine::RawBuffer;
use memory::{Error, ErrorKind};
use proto::Phase;

use super::siblings::Siblings;
use super::slab::Id;
use super::state::{Deferred, Entry, Shared, State};
use super::table::Topic;
use super::ticket::Ticket;
use crate::direct::Threads;
use crate::native::Pause;

/// How long requests get to complete after their endpoints have been closed by force.
const GRACE: Duration = Duration::from_millis(500);

/// What keeps a worker running. Dropping it starts the shutdown.
pub(crate) struct Handle {
    pub shared: Arc<Shared>,
    pub siblings: Arc<Siblings>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        let limit = state.settings.drain_timeout;
        state.stop(limit);
    }
}

impl State {
    /// Resolves when the worker has been destroyed, or soon after `limit`.
    pub fn shutdown(&mut self, limit: Duration) -> Ticket<()> {
        self.stop(limit);
        self.until(Topic::Worker, Id::default(), |state, _| {
            let overdue = state.stop_by.is_some_and(|by| Instant::now() >= by + GRACE);
            match (state.destroyed, state.cut_short) {
                (true, false) => Some(Ok(())),
                (false, _) if !overdue => None,
                _ => Some(Err(Error::new(
                    ErrorKind::TimedOut,
                    "a peer did not let the worker drain in time; what it holds is freed when it \
                     answers or dies",
                ))),
            }
        })
    }

    /// A panic has left the state half updated, so nothing more may succeed.
    #[cold]
    pub fn break_down(&mut self) {
        let text = "the worker has shut down after a panic, which is a bug in xferguard";
        for connection in self.connections.select(|_| true) {
            self.fail_connection(connection, Error::new(ErrorKind::Closed, text));
        }
        self.log(move || tracing::error!("{text}"));
        self.stop(Duration::ZERO);
    }

    fn stop(&mut self, limit: Duration) {
        if self.destroyed {
            return;
        }
        let deadline = Instant::now() + limit.min(Duration::from_secs(1 << 30));
        self.stop_by = Some(self.stop_by.unwrap_or(deadline).min(deadline));
        for listener in self.listeners.select(|_| true) {
            self.close_listener(listener);
        }
        for connection in self.connections.select(|_| true) {
            self.start_closing(connection, Some(deadline));
        }
        let waits_on_nothing = self.operations.select(|entry| {
            entry.scope.connection.is_none() && !entry.is_watching() && !entry.is_internal()
        });
        for operation in waits_on_nothing {
            self.fail(operation, Self::stopped());
        }
        self.keep_driving();
    }

    /// Destroys a stopping worker once its endpoints have closed and its operations have settled.
    pub fn try_destroy(&mut self, now: Instant) {
        let Some(stop_by) = self.stop_by.filter(|_| !self.destroyed) else {
            return;
        };
        let overdue = now >= stop_by + GRACE;
        if overdue {
            self.operations.notify(Topic::Worker);
        }
        let finished = self.requests == 0
            && (self.connections.iter())
                .all(|(_, each)| each.life.phase() == Phase::Closed && each.work == 0);
        // On shared memory, requests to a frozen peer end only with the worker.
        let mut hopeless = || {
            (self.connections.iter()).all(|(_, each)| each.endpoint.is_none())
                && !self.operations.iter().any(|(id, _)| self.is_copying(id))
                && !self.awaits_invalidation()
                && self.gpu_has_drained()
        };
        if finished || (overdue && hopeless()) {
            self.cut_short |= !finished;
            self.destroy();
        }
    }

    /// UCX completes a failed rendezvous on memory from its registration cache when the last other
    /// user lets go of that, and would do so on a worker that has been destroyed.
    fn awaits_invalidation(&mut self) -> bool {
        let unnamed = |entry: &Entry| entry.may_be_a_rendezvous() && entry.mapped.is_none();
        self.operations.select(unnamed).into_iter().any(|id| {
            let entry = &self.operations[id];
            if let Some(connection) = entry.scope.connection {
                return self.connections[connection].life.phase() == Phase::Closed;
            }
            let lease = entry.buffer.as_ref().and_then(RawBuffer::lease);
            let mapped = lease.and_then(|(pool, _)| self.registration(pool));
            mapped
                .map(|mapped| self.deferred.push(Deferred::Mapped(mapped)))
                .is_some()
        })
    }

    fn destroy(&mut self) {
        self.drain_tags();
        self.drop_rendezvous(None);
        while self.catch_up() {}
        self.hold_registrations();
        let Some(native) = self.native.take() else {
            return;
        };
        let owner = native.context.owner.clone();
        let provable = self.requests == 0 || native.can_abandon_requests();
        for key in self.keys.select(|_| true) {
            let keys = mem::take(&mut self.keys[key].native);
            if !provable {
                mem::forget(keys);
            }
        }
        // No request may arrive between the end of a listener and that of the worker's sockets.
        let listeners = self.listeners.select(|_| true);
        let pause = (!listeners.is_empty()).then(Pause::new);
        for id in listeners {
            let listener = self.listeners.remove(id);
            if !provable {
                mem::forget(listener);
            }
        }
        if provable {
            drop(native);
        } else {
            let text = "this UCX cannot destroy a worker with requests: their memory stays";
            self.log(move || tracing::warn!("{text}"));
            mem::forget(native);
        }
        drop(pause);
        self.destroyed = true;
        self.requests = 0;
        self.owed_flushes.clear();
        let unclosed = (self.connections).select(|each| each.life.phase() != Phase::Closed);
        for connection in unclosed {
            let record = &mut self.connections[connection];
            record.life.close();
            self.grants.fence_holders(connection, record, self.turns);
        }
        self.end_holders();
        for id in self.operations.select(|_| true) {
            let Some(entry) = self.operations.get_mut(id) else {
                continue;
            };
            if mem::take(&mut entry.outstanding) > 0 {
                if !provable {
                    mem::forget((entry.buffer.take(), entry.mapped.take(), entry.held.take()));
                    // UCX may point into the operation too: its landing, header or elements.
                    mem::forget(entry.machine.take());
                    entry.is_flat = true;
                }
            } else if !entry.is_internal() {
                self.step(id);
            }
            self.fail(id, Self::stopped());
        }
        self.bursts.clear();
        self.batches = 0;
        let left = (
            mem::take(&mut self.registrations),
            mem::take(&mut self.spare),
            mem::replace(&mut self.threads, Threads::new(0)),
            owner,
        );
        // Before the tasks that wait for the shutdown are woken.
        self.deferred.insert(0, Deferred::other(left));
    }
}
