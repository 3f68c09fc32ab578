//! Ends connections, by choice or by failure: drain, say goodbye, let go of keys, close.

use std::time::{Duration, Instant};

use memory::{Error, ErrorKind, Result};

use super::operations::Scope;
use super::records::Phase;
use super::slab::Id;
use super::state::{Claim, Entry, Operation, State, Step, Topic};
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
    said_goodbye: bool,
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
        match connection.phase {
            Phase::Connecting => return drop(self.fail_connection(id, error)),
            Phase::Open => {
                let error = error.with_peer(&connection.label);
                connection.phase = Phase::Draining;
                connection.error = Some(error.clone());
                for waiting in self
                    .operations
                    .select(|op| op.connection == Some(id) && !op.is_work)
                {
                    self.fail(waiting, error.clone());
                }
                self.run_closer(id);
            }
            Phase::Draining | Phase::Ended => {}
            Phase::Closed => return,
        }
        let connection = &mut self.connections[id];
        connection.close_by = [connection.close_by, deadline].into_iter().flatten().min();
        self.wake_at(deadline);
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
            if connection.cut_short {
                let text = "the peer did not let the endpoint drain in time";
                let error = Error::new(ErrorKind::TimedOut, text);
                return Some(Err(error.with_peer(&connection.label)));
            }
            // A failed connection has nothing to drain, and may wait for its peer indefinitely.
            let failed = connection
                .error
                .as_ref()
                .is_some_and(|e| e.kind() != ErrorKind::Closed);
            let closed = connection.phase == Phase::Closed || connection.linger_until.is_some();
            (failed || closed || state.destroyed)
                .then(|| connection.undelivered.clone().map_or(Ok(()), Err))
        })
    }

    /// The last handle that owned the connection has gone.
    pub fn disown(&mut self, id: Id) {
        self.connections[id].owned = false;
        self.start_closing(id, self.drain_deadline());
        self.tidy_connection(id);
    }

    pub fn give_up_draining(&mut self, id: Id) {
        let connection = &mut self.connections[id];
        connection.close_by = None;
        if connection.linger_until.is_some() && connection.work == 0 {
            return;
        }
        connection.cut_short = true;
        self.cut_short |= self.stop_by.is_some();
        let text = "the endpoint was closed before the operation had drained";
        self.fail_connection(id, Error::new(ErrorKind::Cancelled, text));
    }

    pub fn take_goodbye(&mut self, id: Id, drained: bool) {
        let prepare = |goodbye: &mut PeerGoodbye| goodbye.0 = id;
        let deferred =
            drained.then(|| self.insert(Scope::work(id), Claim::Internal, &mut None, prepare));
        match deferred {
            Some(Ok(operation)) => self.schedule(operation),
            _ => self.end_by_goodbye(id, drained),
        }
    }

    fn end_by_goodbye(&mut self, id: Id, drained: bool) {
        if drained {
            self.dismiss_holders(id, true);
        }
        // A forced close drops what is in the send queue, and with no connection manager nothing
        // else would tell the peer.
        let connection = &mut self.connections[id];
        if connection.by_address && connection.uses_verbs() {
            connection.linger_until = Some(Instant::now() + LINGER);
        }
        let text = match self.message_queue.has_rendezvous(id) || self.tags.has_rendezvous(id) {
            true => "the peer closed the connection before all its messages had been received",
            false => "the peer closed the connection",
        };
        self.fail_connection(id, Error::new(ErrorKind::PeerLost, text));
    }

    /// Ends the connection of a failed operation that the peer depends on.
    pub fn end_soon(&mut self, operation: Id) {
        let entry = &self.operations[operation];
        if let (Some(connection), Some(error)) = (entry.connection, entry.error.clone()) {
            self.fail_connection(connection, error);
        }
    }

    /// Ends a connection and fails all that is on it. Returns the error that its operations get.
    /// This makes no native call.
    #[cold]
    pub fn fail_connection(&mut self, id: Id, error: Error) -> Error {
        let connection = &mut self.connections[id];
        if connection.phase >= Phase::Ended {
            let first = connection.error.clone();
            self.run_closer(id);
            return first.unwrap_or(error);
        }
        let refused = !connection.opened && !connection.by_address;
        let error = match error.status() {
            Some(status) if refused && error.kind() == ErrorKind::PeerLost => {
                let text = "nobody is listening there, or the connection was not accepted";
                Error::new(ErrorKind::Refused, text).with_status(status)
            }
            _ => error,
        };
        let error = error.with_peer(&connection.label);
        connection.phase = Phase::Ended;
        connection.error.get_or_insert_with(|| error.clone());
        connection.blocked.clear();
        connection.drained = !(self.keys.iter())
            .any(|(_, key)| key.connection == id && key.users > 0 && !key.native.is_empty());
        let cause = error.clone();
        self.log(move || tracing::debug!(error = %cause, "a connection has ended"));
        self.run_closer(id);
        for operation in self.operations.select(|each| each.connection == Some(id)) {
            let is_unheard = |entry: &Entry| {
                entry.is_work && entry.error.is_none() && matches!(entry.claim, Claim::Nobody)
            };
            if self.operations.get(operation).is_some_and(is_unheard) {
                (self.connections[id].undelivered).get_or_insert_with(|| error.clone());
            }
            self.fail(operation, error.clone());
        }
        self.withdraw_keys(id, &error);
        self.dismiss_holders(id, false);
        self.end_tags(id);
        self.wake_stream(id);
        self.drop_rendezvous(Some(id));
        error
    }

    /// Tells those who wait on the connection, and has its closer look at it.
    pub fn run_closer(&mut self, id: Id) {
        self.promote_fast_receive();
        self.notify(Topic::Connection(id));
        if self.connections[id].closer.is_none() {
            let prepare = |closer: &mut Closer| {
                closer.connection = id;
                closer.stage = Stage::Drain;
                closer.said_goodbye = false;
                closer.held_since = None;
            };
            // With a full table, the tick tries again.
            let closer = self.insert(Scope::default(), Claim::Internal, &mut None, prepare);
            self.connections[id].closer = closer.ok();
        }
        if let Some(closer) = self.connections[id].closer {
            self.schedule(closer);
        }
        self.wake_driver = true;
    }

    /// Whether a message in flight may have given its buffer's key to a peer that nothing can stop.
    fn has_lent_a_buffer(&self, id: Id) -> bool {
        let connection = &self.connections[id];
        let lent = |entry: &Entry| entry.connection == Some(id) && entry.may_be_a_rendezvous();
        connection.is_connectionless()
            && connection.peer_may_live()
            && self.operations.iter().any(|(_, entry)| lent(entry))
    }

    /// Forgets a closed connection that nothing refers to.
    pub fn tidy_connection(&mut self, id: Id) {
        let Some(connection) = self.connections.get(id) else {
            return;
        };
        if connection.phase == Phase::Closed && !connection.owned && connection.work == 0 {
            // Those who wait on it must see how it ended.
            for watcher in self
                .watchers
                .get(&Topic::Connection(id))
                .cloned()
                .unwrap_or_default()
            {
                self.step(watcher);
            }
            if let Some(connection) = self.connections.remove(id) {
                self.watchers.remove(&Topic::Work(id));
                self.forget_stream(id);
                self.fences.remove(&id);
                self.orphan_messages(id, !connection.claimed);
            }
        }
    }
}

impl Operation for PeerGoodbye {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let entries = state.operations.iter().map(|(_, entry)| entry);
        let ours = entries.filter(|entry| entry.connection == Some(self.0));
        let (mut fetching, mut receiving) = (false, false);
        for entry in ours {
            let has_message = (entry.operation.as_ref()).is_some_and(|each| each.holds_a_message());
            fetching |= has_message && entry.outstanding > 0;
            receiving |= entry.scheduled && !entry.is_work;
        }
        if fetching {
            state.watch(me, Topic::Work(self.0));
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
        let connection = &state.connections[self.connection];
        let (Some(native), Some(endpoint)) = (&state.native, &connection.endpoint) else {
            return;
        };
        if connection.broken || connection.plain || std::mem::replace(&mut self.said_goodbye, true)
        {
            return;
        }
        Control::Goodbye { drained }.write(&mut self.header);
        let (id, data) = ((CONTROL_ID, true), Local::bytes(&[]));
        // SAFETY: the header is written once, and stays until the operation has settled.
        let posted = unsafe { native.send(endpoint, me.0, id, &self.header, data) };
        // A failure reaches the error callback too.
        let _ = state.track(me, posted);
    }

    fn flush(&self, state: &mut State, me: Id) {
        let connection = &state.connections[self.connection];
        if let (Some(native), Some(endpoint), false) =
            (&state.native, &connection.endpoint, connection.broken)
        {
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
                state.take_discard_flush(id, status);
                return Ok(Step::Done);
            }
            let connection = &state.connections[id];
            let (ended, plain) = (connection.phase >= Phase::Ended, connection.plain);
            let lingers =
                (connection.linger_until).map(|until| !connection.broken && Instant::now() < until);
            // Closing a TCP endpoint made by address writes to its socket, blocking, in the middle
            // of whatever is being sent. So it waits until all is sent, or the socket has failed.
            // Closing one that is still connecting leaves the peer a dead socket, which it reuses.
            let fragile = connection.by_address
                && !connection.broken
                && (connection.uses(&["tcp"]) || connection.transports.is_empty());
            self.stage = match self.stage {
                Stage::Drain if ended => {
                    if connection.opened || connection.peer.is_some() {
                        self.say_goodbye(state, me, connection.drained);
                    }
                    Stage::AwaitIdle
                }
                Stage::Drain if connection.work == 0 => {
                    let error = connection.error.clone().unwrap_or_else(State::stopped);
                    state.withdraw_keys(id, &error);
                    self.say_goodbye(state, me, true);
                    if plain {
                        self.flush(state, me);
                    }
                    Stage::AwaitPeer
                }
                Stage::AwaitPeer if ended => Stage::AwaitIdle,
                Stage::AwaitPeer if plain && idle => {
                    state.fail_connection(id, State::stopped());
                    Stage::AwaitIdle
                }
                // Closing would complete the request, and the peer could still fetch its buffer.
                Stage::AwaitIdle if state.has_lent_a_buffer(id) => {
                    state.watch(me, Topic::Work(id));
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
                    if connection.requests > 0 && !state.is_quiet() && waited < MAX_TURNS_TO_QUIET {
                        state.await_quiet(me);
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
                    Stage::AwaitClose
                }
                Stage::AwaitClose if idle => {
                    let connection = &mut state.connections[id];
                    connection.phase = Phase::Closed;
                    connection.close_by = None;
                    let needs_flush = state.fence_holders(id);
                    state.notify(Topic::Connection(id));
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
                    state.watch(me, Topic::Work(id));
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
