//! Short messages that a caller sends as fast as it can share one active message.
//!
//! A burst begins once a caller has spent much of its time on a run of sends, with no turn of the
//! worker between them. Its messages are copied to a batch, which leaves when it is full. The burst
//! ends, and the rest leaves, before the next turn and before anything that must follow it.

use std::mem;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Instant;

use memory::Result;

use super::ordering::Burst;
use super::slab::Id;
use super::state::{Deferred, Operation, State, Step};
use super::table::{Claim, Scope};
use crate::native::{Iov, Local};
use crate::wire::{BATCH_HEADER, CONTROL_ID};

/// The most bytes in a batch. Nor is one longer than a header can be, so it is a single packet.
const BATCH_BYTES: usize = 8000;

/// A batch on its way.
#[derive(Default)]
struct Outgoing(Vec<u8>, Vec<Iov>);

impl State {
    /// Takes the time of a send that has ended within its call, and may begin a burst.
    pub(super) fn time_send(&mut self, id: Id, started: Instant) {
        // Most of a send's cost over shared memory is the wait for its stores, which would come later.
        fence(SeqCst);
        let burst = &mut self.connections[id].burst;
        if burst.is_dense(started, Instant::now()) {
            self.begin_batch(id);
            self.bursts.push(id);
            self.wake_driver = true;
            (self.deferred).extend(self.stand_in.take().map(Deferred::Wake));
        }
    }

    pub(super) fn begin_batch(&mut self, id: Id) {
        let limit = BATCH_BYTES.min(self.max_header - BATCH_HEADER.len());
        self.connections[id].burst.begin(limit);
    }

    /// Sends what a burst has left, if there is one. Says whether the transport has taken a batch.
    /// It must not be called during progress.
    #[inline]
    pub fn end_burst(&mut self, id: Id) -> bool {
        let burst = self.connections.get_mut(id).map(|it| &mut it.burst);
        burst.is_some_and(Burst::end) && self.send_batch(id)
    }

    #[cold]
    pub fn end_bursts(&mut self) {
        while let Some(id) = self.bursts.pop() {
            self.end_burst(id);
        }
    }

    /// Whether sends that have succeeded may have messages that no transport has taken.
    pub fn has_batches(&self) -> bool {
        !self.bursts.is_empty() || self.batches > 0
    }

    fn send_batch(&mut self, id: Id) -> bool {
        let mut batch = mem::take(&mut self.connections[id].burst.batch);
        let prepare = |outgoing: &mut Outgoing| mem::swap(&mut outgoing.0, &mut batch);
        let inserted = self.insert(Scope::work(id), Claim::Internal, &mut None, prepare);
        batch.clear();
        self.connections[id].burst.batch = batch;
        match inserted {
            Ok(operation) => {
                self.batches += 1;
                self.step(operation);
                self.operations.get(operation).is_none() && !self.has_ended(id)
            }
            Err(error) => {
                self.lose_message(id, &error);
                false
            }
        }
    }
}

impl Operation for Outgoing {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        state.post(me, |post| {
            let Self(bytes, list) = self;
            let (id, mut data) = ((CONTROL_ID, true), Local::bytes(bytes));
            // UCX might otherwise register the vector, and fail if locked memory is short.
            if post.may_pin() {
                list.clear();
                list.push(Iov::new(bytes.as_mut_ptr(), bytes.len()));
                data = Local::packed(list);
            }
            // SAFETY: the header is static, and the vectors stay as they are until this has settled.
            post.track(unsafe {
                (post.worker).send(post.endpoint, post.token, id, BATCH_HEADER, data)
            })
        })?;
        Ok(Step::Done)
    }

    /// Its sends have succeeded, so only the connection can report their loss.
    fn abort(&mut self, state: &mut State, me: Id) {
        let entry = &state.operations[me];
        if let Some((id, error)) = entry.scope.connection.zip(entry.life.error().cloned()) {
            state.lose_message(id, &error);
            // That leaves out an abort, which an ordinary send reports itself.
            state.connections[id].life.lose(error);
        }
        state.fail_its_connection(me);
    }

    fn finish(&mut self, state: &mut State, _me: Id) {
        state.batches -= 1;
    }
}
