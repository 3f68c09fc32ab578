//! One turn of the worker: native progress, its news, and the operations that are ready.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memory::{Error, ErrorKind};

use super::message_queue::Remote;
use super::records::Phase;
use super::slab::Id;
use super::state::State;
use crate::native::{Arrival, Body, Event};
use crate::wire::{CONTROL_ID, header_tag};

/// How long ready operations may run in one hold of the lock.
const HOLD: Duration = Duration::from_micros(200);
/// The turns that a busy-polling future takes before it lets its executor run.
const BUSY_TURNS: usize = 16;
/// How often it asks UCX in one of them, if nothing comes.
const BUSY_POLLS: usize = 8;

impl State {
    /// Says whether anything happened.
    pub fn turn(&mut self) -> bool {
        self.turn_of(1)
    }

    #[inline]
    fn turn_of(&mut self, polls: usize) -> bool {
        self.flush_puts();
        let Some(mut native) = self.native.take() else {
            return false;
        };
        let progressed = (0..polls).any(|_| native.progress(&mut |arrival| self.arrive(arrival)));
        self.native = Some(native);
        self.turns += 1;
        if progressed {
            self.last_work = self.turns;
            self.drain_streams();
        }
        while let Some(operation) = self.awaiting_quiet.pop() {
            self.schedule(operation);
        }
        if progressed || self.tags.is_awaited() {
            self.drain_tags();
        }
        self.catch_up() | progressed
    }

    /// Whether UCX has found nothing to do in the last two turns.
    pub fn is_quiet(&self) -> bool {
        self.turns >= self.last_work + 2
    }

    /// Has an operation advanced after the next turn, and that turn taken soon.
    pub fn await_quiet(&mut self, operation: Id) {
        self.awaiting_quiet.push(operation);
        self.active = true;
        self.wake_driver = true;
    }

    /// Progresses the worker on behalf of a future, for a short while or until it is `done`.
    #[inline]
    pub fn spin(&mut self, contenders: &AtomicUsize, done: impl Fn(&Self) -> bool) {
        self.busy_turns += 1;
        for _ in 0..BUSY_TURNS {
            // Deferred work, such as waking other tasks, needs the lock to be released.
            if done(self)
                || (self.turn_of(BUSY_POLLS) && !self.deferred.is_empty())
                || contenders.load(Relaxed) > 0
            {
                return;
            }
        }
    }

    /// Takes in what has arrived. Releasing the lock waits for every store to shared memory, so a
    /// stream of small messages is much faster in batches.
    pub fn gather(&mut self) {
        self.busy_turns += 1;
        for _ in 0..BUSY_TURNS {
            if !self.turn() || !self.deferred.is_empty() {
                return;
            }
        }
    }

    /// Takes the callbacks' news and advances what is ready. Says whether there was any.
    #[inline]
    pub fn catch_up(&mut self) -> bool {
        let behind = self.is_behind();
        if behind {
            self.run_ready();
        }
        behind
    }

    #[inline(always)]
    pub fn is_behind(&self) -> bool {
        !self.ready.is_empty()
            || !self.message_queue.unwanted.is_empty()
            || (self.native.as_ref()).is_some_and(|native| native.has_events())
    }

    fn run_ready(&mut self) {
        let mut started = None;
        loop {
            while let Some(event) = self.native.as_ref().and_then(|native| native.next_event()) {
                self.take(event);
            }
            let Some(id) = self.ready.pop_front() else {
                break;
            };
            if started.is_some_and(|started: Instant| started.elapsed() > HOLD) {
                self.ready.push_front(id);
                self.wake_driver = true;
                return;
            }
            if let Some(entry) = self.operations.get_mut(id) {
                entry.scheduled = false;
                self.step(id);
            }
            if !self.ready.is_empty() {
                started.get_or_insert_with(Instant::now);
            }
        }
        // Last, so that a sender hears why before its send completes.
        if let Some(native) = &self.native {
            self.message_queue
                .unwanted
                .drain(..)
                .for_each(|remote| match remote {
                    Remote::Rendezvous(data) => native.decline(data),
                    Remote::Tagged(data) => native.decline_tagged(data),
                });
        }
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Completed(completion) => self.complete(&completion),
            Event::Failed { endpoint, status } => {
                if let Some(&id) = self.by_identity.get(&endpoint) {
                    self.connections[id].broken = true;
                    self.fail_connection(
                        id,
                        status.error(ErrorKind::PeerLost, "the connection failed"),
                    );
                }
            }
            Event::Requested { listener, request } => self.take_request(Id(listener), request),
            Event::Arrived(deferred) => deferred.deliver(|arrival| self.arrive(arrival)),
            Event::Panicked => self.break_down(),
        }
    }

    /// Takes an active message. During progress this runs inside UCX, and cannot call it.
    #[inline]
    fn arrive(&mut self, arrival: Arrival<'_>) {
        let identity = arrival.source;
        let source = identity.and_then(|identity| self.by_identity.get(&identity).copied());
        let connection = source.map(|id| &mut self.connections[id]);
        let ended = connection.is_some_and(|connection| {
            connection.hear();
            connection.phase >= Phase::Ended
        });
        let is_control = arrival.id == CONTROL_ID && header_tag(arrival.header).is_none();
        let result = match arrival.body {
            Body::Rendezvous(data) if ended || is_control => {
                self.message_queue.unwanted.push(Remote::Rendezvous(data));
                Ok(())
            }
            _ if ended => Ok(()),
            Body::Eager(data) if is_control => {
                self.take_control(source, identity, arrival.header, data)
            }
            body => self.take_message(source, arrival.id, arrival.header, body),
        };
        if let Err(error) = result {
            self.refuse_peer(source, error);
        }
    }

    #[cold]
    fn refuse_peer(&mut self, source: Option<Id>, error: Error) {
        match source {
            Some(connection) => drop(self.fail_connection(connection, error)),
            None => self
                .log(move || tracing::warn!(%error, "dropped a message from an unknown endpoint")),
        }
    }
}
