//! One turn of the worker: native progress, its news, and the operations that are ready.

use std::mem;
use std::time::{Duration, Instant};

use memory::{Error, ErrorKind};

use super::flush::PUTS_FLUSHED;
use super::message_queue::Remote;
use super::slab::Id;
use super::state::{Notice, Shared, State};
use crate::native::{Arrival, Body, Event};
use crate::wire::{BATCH_HEADER, CONTROL_ID, Control, Hello};

/// How long ready operations may run in one hold of the lock.
const HOLD: Duration = Duration::from_micros(200);
/// The turns that a busy-polling future takes before it lets its executor run.
const BUSY_TURNS: usize = 16;
/// How often it asks UCX in one of them, if nothing comes.
const BUSY_POLLS: usize = 8;
/// It gathers no more once it has this many messages, which then stay in the cache.
const GATHERED: u64 = 256;
/// A plain peer can send with no endpoint here, so UCX is asked for its data this often anyway.
const PLAIN_TURNS: u8 = 16;

impl State {
    /// Says whether anything happened.
    pub fn turn(&mut self) -> bool {
        self.turn_of(1)
    }

    #[inline(always)]
    fn turn_of(&mut self, polls: usize) -> bool {
        let progressed = self.progress(polls);
        self.take_news() | progressed
    }

    /// The first half of a turn, which asks UCX up to `polls` times for work.
    #[inline(always)]
    fn progress(&mut self, polls: usize) -> bool {
        if (self.bursts.len() | self.owed_flushes.len()) > 0 {
            self.end_bursts();
            self.flush_puts();
        }
        let Some(mut native) = self.native.take() else {
            return false;
        };
        let mut handler = |arrival: Arrival<'_>| self.arrive(arrival);
        let progressed = native.progress(polls, &mut handler);
        mem::forget(self.native.replace(native));
        self.turns += 1;
        if progressed {
            self.last_work = self.turns;
            self.plain_due -= 1;
        }
        if self.plain_due == 0 || self.tags.is_awaited() || !self.awaiting_quiet.is_empty() {
            self.follow_progress();
        }
        progressed
    }

    /// Takes what plain peers have sent, and has those look again that wait for a quiet turn.
    #[inline(never)]
    fn follow_progress(&mut self) {
        if self.plain_due == 0 {
            self.plain_due = if self.has_plain_peer { 1 } else { PLAIN_TURNS };
            self.drain_streams();
            self.drain_tags();
        } else if self.tags.is_awaited() {
            self.drain_tags();
        }
        while let Some(operation) = self.awaiting_quiet.pop() {
            self.operations.schedule(operation);
        }
    }

    /// The first half of a busy-polling future's turn.
    #[inline(always)]
    pub fn progress_busily(&mut self) {
        self.busy_turns += 1;
        self.progress(BUSY_POLLS);
    }

    /// The second half.
    #[inline(always)]
    fn take_news(&mut self) -> bool {
        // The usual news is one completion, which needs nothing else.
        if self.notices.is_empty()
            && let Some(event) = self.next_event()
        {
            self.take(event);
        }
        self.catch_up()
    }

    /// Progresses the worker on behalf of a future, for a short while or until it is `done`.
    #[inline(always)]
    pub fn spin(&mut self, shared: &Shared, done: impl Fn(&Self) -> bool) {
        if done(self) {
            return;
        }
        self.progress_busily();
        self.take_news();
        if !done(self) {
            self.keep_spinning(shared, &done);
        }
    }

    #[inline(never)]
    fn keep_spinning(&mut self, shared: &Shared, done: &impl Fn(&Self) -> bool) {
        for _ in 1..BUSY_TURNS {
            // Deferred work, such as waking other tasks, needs the lock to be released.
            if done(self) || !self.deferred.is_empty() || shared.is_contended() {
                return;
            }
            self.turn_of(BUSY_POLLS);
        }
    }

    /// Takes in what has arrived. Releasing the lock waits for every store to shared memory, so a
    /// stream of small messages is much faster in batches.
    pub fn gather(&mut self) {
        self.busy_turns += 1;
        let enough = self.message_queue.next_number() + GATHERED;
        for _ in 0..BUSY_TURNS {
            let goes_on = self.turn() && self.deferred.is_empty();
            if !goes_on || self.message_queue.next_number() >= enough {
                return;
            }
        }
    }

    /// Takes the callbacks' news and advances what is ready. Says whether there was any.
    #[inline(always)]
    pub fn catch_up(&mut self) -> bool {
        let behind = self.is_behind();
        if behind {
            self.run_ready();
        }
        behind
    }

    #[inline(always)]
    pub fn is_behind(&self) -> bool {
        self.backlog() > 0 || self.has_events()
    }

    /// Zero if the engine has left itself nothing to do.
    #[inline(always)]
    pub fn backlog(&self) -> usize {
        self.operations.ready().len() | self.notices.len() | self.message_queue.unwanted.len()
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.native.as_ref().is_some_and(|it| it.has_events())
    }

    #[inline(always)]
    fn next_event(&self) -> Option<Event> {
        self.native
            .as_ref()
            .filter(|it| it.has_events())?
            .next_event()
    }

    #[inline(never)]
    fn run_ready(&mut self) {
        let mut started = None;
        loop {
            if let Some(notice) = self.notices.pop_front() {
                self.take_notice(notice);
            } else if let Some(event) = self.next_event() {
                self.take(event);
            } else if self.operations.ready().is_empty() {
                break;
            } else if started.is_some_and(|started: Instant| started.elapsed() > HOLD) {
                self.wake_driver = true;
                return;
            } else if let Some(id) = self.operations.pop_ready() {
                self.step(id);
                if !self.operations.ready().is_empty() {
                    started.get_or_insert_with(Instant::now);
                }
            }
        }
        // Last, so that a sender hears why before its send completes.
        if !self.message_queue.unwanted.is_empty()
            && let Some(native) = &self.native
        {
            self.message_queue
                .unwanted
                .drain(..)
                .for_each(|remote| match remote {
                    Remote::Rendezvous(data) => native.decline(data),
                    Remote::Tagged(data) => native.decline_tagged(data),
                });
        }
    }

    #[cold]
    fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::ConnectionEnded(id, error) => self.wind_down(id, error),
            Notice::ConnectionChanged(id) => self.run_closer(id),
            Notice::ConnectionIdle(id) => self.tidy_connection(id),
            Notice::KeyIdle(id) => self.tidy_key(id),
            Notice::CreditDue(id, bytes) => self.send_control(id, Control::Credit { bytes }, &[]),
        }
    }

    #[inline(always)]
    fn take(&mut self, event: Event) {
        match event {
            Event::Completed(completion) => {
                self.requests -= 1;
                match completion.token & PUTS_FLUSHED {
                    0 => self.complete(Id(completion.token), &completion),
                    _ => {
                        self.complete_flush(Id(completion.token ^ PUTS_FLUSHED), completion.status)
                    }
                }
            }
            other => self.take_other(other),
        }
    }

    #[inline(never)]
    fn take_other(&mut self, event: Event) {
        match event {
            Event::Completed(_) => unreachable!("`take` has those"),
            Event::Failed { endpoint, status } => {
                if let Some(&id) = self.by_identity.get(&endpoint) {
                    self.connections[id].ending.broken = true;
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
        let (identity, mut header) = (arrival.source, arrival.header);
        let source = match identity {
            Some(identity) => self.by_identity.get(&identity).copied(),
            None => self.unnamed_source(arrival.id.into()),
        };
        let mut is_ours = false;
        let connection = source.map(|id| &mut self.connections[id]);
        let ended = connection.is_some_and(|connection| {
            connection.hear();
            is_ours = !connection.plain;
            connection.life.has_ended()
        });
        // A plain peer may use the control messages' id for its own.
        let channel = match arrival.id {
            CONTROL_ID if is_ours => self.unwrap_message(source, &mut header),
            CONTROL_ID if source.is_none() && is_pairing(&arrival) => None,
            id => Some(id.into()),
        };
        let result = match (arrival.body, channel) {
            (body, Some(channel)) if !ended => self.take_message(source, channel, header, body),
            (Body::Rendezvous(data), _) => {
                self.message_queue.unwanted.push(Remote::Rendezvous(data));
                Ok(())
            }
            _ if ended => Ok(()),
            (Body::Eager(data), _) if is_ours && header == BATCH_HEADER => {
                self.take_batch(source, data)
            }
            (Body::Eager(data), _) => self.take_control(source, identity, header, data),
        };
        if let Err(error) = result {
            self.refuse_peer(source, error);
        }
    }

    #[cold]
    fn refuse_peer(&mut self, source: Option<Id>, error: Error) {
        if let Some(connection) = source {
            return drop(self.fail_connection(connection, error));
        }
        self.refuse_sole_sender(&error);
        self.log(move || tracing::warn!(%error, "dropped a message from an unknown endpoint"));
    }
}

/// Whether it is one of the two messages that this crate sends to a worker with no endpoint to it.
#[cold]
fn is_pairing(arrival: &Arrival<'_>) -> bool {
    let (Some(_), Body::Eager(data)) = (arrival.source, &arrival.body) else {
        return false;
    };
    match Control::parse(arrival.header) {
        Ok(Control::Hello) => Hello::is_in(data),
        Ok(Control::Goodbye { .. }) => data.is_empty(),
        _ => false,
    }
}
