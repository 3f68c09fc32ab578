//! Ends connections, by choice or by failure: drain, say goodbye, let go of keys, close.

use std::time::{Duration, Instant};

use memory::{Error, ErrorKind, Result};
use proto::Phase;

use super::connection::{Connection, Ownership};
use super::slab::Id;
use super::state::{Entry, Operation, State, Step};
use super::table::{Claim, Scope, Topic};
use super::ticket::Ticket;
use crate::native::{Completion, Local, Posted, Status};
use crate::wire::{CONTROL_ID, Control};

/// How long a goodbye gets to reach a peer that has said its own. That peer may have closed its
/// queue pair already, and the adapter would go on trying for seconds.
const LINGER: Duration = Duration::from_millis(250);

/// How long a close waits for a worker that is never idle.
const MAX_TURNS_TO_QUIET: u64 = 4096;

/// Takes a connection from `Draining` or `Ended` to `Closed`. It is tied to nothing, and so
/// outlasts the failures that it cleans up after.
#[derive(Default)]
struct Closer {
    connection: Id,
    stage: Stage,
    header: Vec<u8>,

    /// The turn in which it was first ready to close the endpoint.
    held_since: Option<u64>,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Drain,
    AwaitPeer,
    AwaitIdle,
    Close,
    AwaitClose,
    /// The connection may have left the table.
    AwaitDiscard(Status),
}

/// Ends a connection whose peer has drained, once the messages that it sent have reached their
/// receivers. A goodbye can be seen before the end of a fetch that it followed.
#[derive(Default)]
struct PeerGoodbye(Id);

impl State {
    /// Refuses new work, and closes the connection when the old has drained or `deadline` comes.
    pub fn start_closing(&mut self, id: Id, deadline: Option<Instant>) {
        let Some(connection) = self.connections.get_mut(id) else {
            return;
        };
        let error = Error::new(ErrorKind::Closed, "the endpoint has been closed");
        let (error, phase) = (error.with_peer(&connection.label), connection.life.phase());
        if phase == Phase::Connecting {
            return drop(self.fail_connection(id, error));
        }
        connection.life.drain(error.clone(), deadline);
        self.wake_at(deadline);
        if phase == Phase::Open {
            let waits = |entry: &Entry| entry.scope.connection == Some(id) && !entry.is_work();
            for waiting in self.operations.select(waits) {
                self.fail(waiting, error.clone());
            }
            self.run_closer(id);
        }
    }

    pub fn drain_deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.settings.drain_timeout)
    }

    /// Resolves when the connection has closed, or its drain has been given up.
    pub fn close(&mut self, id: Id) -> Ticket<()> {
        self.start_closing(id, self.drain_deadline());
        self.until(Topic::Connection(id), id, |state, id| {
            let Some(connection) = state.connections.get(id) else {
                return Some(Ok(()));
            };
            if connection.ending.cut_short {
                let text = "the peer did not let the endpoint drain in time";
                let error = Error::new(ErrorKind::TimedOut, text);
                return Some(Err(error.with_peer(&connection.label)));
            }
            // A failed connection has nothing to drain, and may wait for its peer indefinitely.
            let failed = connection
                .life
                .error()
                .is_some_and(|e| e.kind() != ErrorKind::Closed);
            let closed = connection.life.phase() == Phase::Closed
                || connection.ending.linger_until.is_some();
            (failed || closed || state.destroyed)
                .then(|| connection.life.undelivered().cloned().map_or(Ok(()), Err))
        })
    }

    /// The last handle that owned the connection has gone.
    pub fn disown(&mut self, id: Id) {
        self.connections[id].handle = Ownership::Dropped;
        self.start_closing(id, self.drain_deadline());
        self.tidy_connection(id);
    }

    pub fn give_up_draining(&mut self, id: Id) {
        let connection = &mut self.connections[id];

        if connection.ending.linger_until.is_some() && connection.work == 0 {
            return;
        }
        connection.ending.cut_short = true;
        self.cut_short |= self.stop_by.is_some();
        let text = "the endpoint was closed before the operation had drained";
        self.fail_connection(id, Error::new(ErrorKind::Cancelled, text));
    }

    pub fn take_goodbye(&mut self, id: Id, drained: bool) {
        let prepare = |goodbye: &mut PeerGoodbye| goodbye.0 = id;
        let deferred =
            drained.then(|| self.insert(Scope::work(id), Claim::Internal, &mut None, prepare));
        match deferred {
            Some(Ok(operation)) => self.operations.schedule(operation),
            _ => self.end_by_goodbye(id, drained),
        }
    }

    fn end_by_goodbye(&mut self, id: Id, drained: bool) {
        if drained {
            self.grants.dismiss_holders(id, true);
        }
        // A forced close drops what is in the send queue, and with no connection manager nothing
        // else would tell the peer.
        let connection = &mut self.connections[id];
        if connection.by_address && connection.lanes.include_verbs() {
            connection.ending.linger_until = Some(Instant::now() + LINGER);
        }
        let text = match self.message_queue.has_rendezvous(id) || self.tags.has_rendezvous(id) {
            true => "the peer closed the connection before all its messages had been received",
            false => "the peer closed the connection",
        };
        self.fail_connection(id, Error::new(ErrorKind::PeerLost, text));
    }

    /// Has every part of the engine let go of a connection whose operations have failed.
    pub fn wind_down(&mut self, id: Id, error: Error) {
        self.run_closer(id);
        self.withdraw_keys(id, &error);
        self.grants.dismiss_holders(id, false);
        self.end_tags(id);
        self.wake_stream(id);
        self.drop_rendezvous(Some(id));
        self.keep_driving();
        self.log(move || tracing::debug!(%error, "a connection has ended"));
    }

    /// Tells those who wait on the connection, and has its closer look at it.
    pub fn run_closer(&mut self, id: Id) {
        if self.connections.get(id).is_none() {
            return;
        }
        self.promote_fast_receive();
        self.operations.notify(Topic::Connection(id));
        if self.connections[id].ending.closer.is_none() {
            let prepare = |closer: &mut Closer| {
                closer.connection = id;
                closer.stage = Stage::Drain;

                closer.held_since = None;
            };
            // With a full table, the tick tries again.
            let closer = self.insert(Scope::default(), Claim::Internal, &mut None, prepare);
            self.connections[id].ending.closer = closer.ok();
        }
        if let Some(closer) = self.connections[id].ending.closer {
            self.operations.schedule(closer);
        }
        self.wake_driver = true;
    }

    /// Whether a message in flight may have given its buffer's key to a peer that nothing can stop.
    fn has_lent_a_buffer(&self, id: Id) -> bool {
        let connection = &self.connections[id];
        connection.lanes.are_connectionless()
            && connection.peer_may_live()
            && self
                .operations
                .on(id)
                .any(|(_, it)| it.may_be_a_rendezvous())
    }

    /// Forgets a closed connection that nothing refers to.
    pub fn tidy_connection(&mut self, id: Id) {
        let is_unused = |it: &Connection| {
            it.life.phase() == Phase::Closed && it.handle != Ownership::Held && it.work == 0
        };
        if self.connections.get(id).is_some_and(is_unused) {
            self.end_topic(Topic::Connection(id));
            self.operations.forget(Topic::Work(id));
            let handle = self.connections.remove(id).map(|it| it.handle);
            self.forget_stream(id);
            self.orphan_messages(id, handle == Some(Ownership::Unclaimed));
        }
    }
}

impl Operation for PeerGoodbye {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let (mut fetching, mut receiving) = (false, false);
        for (_, entry) in state.operations.on(self.0) {
            let has_message = entry
                .machine
                .as_ref()
                .is_some_and(|it| it.holds_a_message());
            fetching |= has_message && entry.outstanding > 0;
            receiving |= entry.is_scheduled() && !entry.is_work();
        }
        if fetching {
            state.watch_work(me, self.0);
            return Ok(Step::Wait);
        }
        if receiving {
            return Ok(Step::Again);
        }
        state.end_by_goodbye(self.0, true);
        Ok(Step::Done)
    }
}

impl Closer {
    fn say_goodbye(&mut self, state: &mut State, me: Id, drained: bool) {
        state.end_burst(self.connection);
        let connection = &mut state.connections[self.connection];
        let speaks = !connection.plain && connection.life.say_goodbye();
        let (true, Some(native), Some(endpoint)) =
            (speaks, &state.native, connection.working_endpoint())
        else {
            return;
        };
        Control::Goodbye { drained }.write(&mut self.header);
        let (id, data) = ((CONTROL_ID, true), Local::bytes(&[]));
        // SAFETY: the header is written once, and stays until the operation has settled.
        let posted = unsafe { native.send(endpoint, me.0, id, &self.header, data) };
        // A failure reaches the error callback too.
        let _ = state.track(me, posted);
    }

    fn flush(&self, state: &mut State, me: Id) {
        let connection = &state.connections[self.connection];
        if let (Some(native), Some(endpoint)) = (&state.native, connection.working_endpoint()) {
            let posted = native.flush(endpoint, me.0);
            let _ = state.track(me, posted);
        }
    }
}

impl Operation for Closer {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let id = self.connection;
        loop {
            let idle = state.operations[me].outstanding == 0;
            if let Stage::AwaitDiscard(status) = self.stage {
                if !idle {
                    return Ok(Step::Wait);
                }
                state.grants.take_flush(id, status);
                state.wake_driver = true;
                return Ok(Step::Done);
            }
            let connection = &state.connections[id];
            let (ended, plain) = (connection.life.has_ended(), connection.plain);
            let lingers = (connection.ending.linger_until)
                .map(|until| !connection.ending.broken && Instant::now() < until);
            // Closing a TCP endpoint made by address writes to its socket, blocking, in the middle
            // of whatever is being sent. So it waits until all is sent, or the socket has failed.
            // Closing one that is still connecting leaves the peer a dead socket, which it reuses.
            let fragile = connection.by_address
                && !connection.ending.broken
                && (connection.lanes.include_tcp() || connection.lanes.names().is_empty());
            self.stage = match self.stage {
                Stage::Drain if ended => {
                    if connection.life.has_opened() || connection.peer.is_some() {
                        self.say_goodbye(state, me, connection.ending.drained);
                    }
                    Stage::AwaitIdle
                }
                Stage::Drain if connection.work == 0 => {
                    let error = connection
                        .life
                        .error()
                        .cloned()
                        .unwrap_or_else(State::stopped);
                    state.withdraw_keys(id, &error);
                    self.say_goodbye(state, me, true);
                    if plain {
                        self.flush(state, me);
                    }
                    Stage::AwaitPeer
                }
                Stage::AwaitPeer if ended => Stage::AwaitIdle,
                Stage::AwaitPeer if plain && idle => {
                    // The other parts hear of that between steps, and must before it closes.
                    state.fail_connection(id, State::stopped());
                    return Ok(Step::Again);
                }
                // Closing would complete the request, and the peer could still fetch its buffer.
                Stage::AwaitIdle if state.has_lent_a_buffer(id) => {
                    state.watch_work(me, id);
                    return Ok(Step::Wait);
                }
                Stage::AwaitIdle if !fragile && lingers != Some(true) => Stage::Close,
                Stage::AwaitIdle if !fragile || connection.requests == 0 => {
                    self.flush(state, me);
                    Stage::Close
                }
                Stage::Close if idle || !lingers.unwrap_or(fragile) => {
                    // UCX may have queued a flush to resume at its next progress, with no hold on
                    // the endpoint. It does that only in a turn with work, or in the one after.
                    let waited = state.turns - *self.held_since.get_or_insert(state.turns);
                    let is_quiet = state.turns >= state.last_work + 2;
                    if connection.requests > 0 && !is_quiet && waited < MAX_TURNS_TO_QUIET {
                        state.awaiting_quiet.push(me);
                        state.keep_driving();
                        return Ok(Step::Wait);
                    }
                    let connection = &mut state.connections[id];
                    if let (Some(native), Some(endpoint)) =
                        (&state.native, connection.endpoint.take())
                    {
                        state.by_identity.remove(&endpoint.identity());
                        let posted = native.close(endpoint, me.0);
                        let _ = state.track(me, posted);
                    }
                    match state.connections[id].outlives_its_endpoint() {
                        true => state.expect_strangers(),
                        false => state.review_senders(),
                    }
                    Stage::AwaitClose
                }
                Stage::AwaitClose if idle => {
                    let connection = &mut state.connections[id];
                    connection.life.close();

                    let needs_flush = state.grants.fence_holders(id, connection, state.turns);
                    state.keep_driving();
                    state.operations.notify(Topic::Connection(id));
                    state.tidy_connection(id);
                    let (Some(native), true) = (&state.native, needs_flush) else {
                        return Ok(Step::Done);
                    };
                    match native.flush_all(me.0) {
                        Posted::Failed(status) => Stage::AwaitDiscard(status),
                        posted => {
                            state.track(me, posted)?;
                            Stage::AwaitDiscard(Status::OK)
                        }
                    }
                }
                _ => {
                    state.watch_work(me, id);
                    return Ok(Step::Wait);
                }
            };
        }
    }

    fn completed(&mut self, completion: &Completion) -> Status {
        if let Stage::AwaitDiscard(status) = &mut self.stage {
            *status = completion.status;
        }
        Status::OK
    }
}
