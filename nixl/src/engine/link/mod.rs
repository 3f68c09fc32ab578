//! One connection: its operations, and its life from greeting to unloading.
//!
//! A connection ends in three steps. It gets an error, and refuses new work. Once its own transfers
//! have settled it says goodbye. Once the peer has done the same, or is proved gone, what the peer
//! could reach is released and NIXL is told to forget it.

mod handshake;
mod messages;
mod pull;
mod search;
mod staged;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memory::{Error, ErrorKind};

use self::handshake::Handshake;
use self::pull::Pull;
use self::staged::Stage;
use super::call::{Call, PendingNotif};
use super::context::{Context, InFlightBuffer};
use super::job::{Client, Job, Plan};
use super::remote_agent::RemoteAgent;
use super::sockets::Sockets;
use crate::completions::{Ticket, Value};
use crate::connection::Connection;
use crate::format::control::{Message, Verdict};
use crate::format::envelope::Metadata;
use crate::queues::{Key, OpUpdate, Resource, Token};

/// The most operations of one connection, in each direction.
const MAX_OPERATIONS: usize = 1 << 16;
/// How often a connection that something waits on is checked.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What a successful connect gives its caller.
pub(crate) struct Connected(pub(crate) Arc<Connection>, pub(crate) Token);

pub(super) struct Link {
    pub(super) remote_agent: RemoteAgent,
    /// `None` for a plain NIXL agent and for storage, which hear no control message.
    pub(super) peer: Option<Metadata>,
    /// Whether this side began the connection, and whether the peer is known to have it too.
    pub(super) greeted: bool,
    pub(super) established: bool,
    handshake: Handshake,
    pub(super) handles: usize,
    /// Connects that joined it after the peer had closed it, which are to start again.
    pub(super) reconnects: Vec<(Call, Metadata)>,

    jobs: VecDeque<Job>,
    /// The weight of the jobs' requests in flight.
    load: usize,
    pulls: VecDeque<Pull>,
    stage: Stage,
    notifs: VecDeque<PendingNotif>,
    /// The bytes of those.
    notif_bytes: usize,
    waits: Vec<(Call, Want)>,
    last_found: search::Place,
    pub(super) plans: BTreeMap<u64, Plan>,
    /// The keys that memory views use, once for each use.
    pub(super) pinned: Vec<u64>,

    /// The keys that the peer has granted and that may be used.
    keys: BTreeSet<u64>,
    /// Those to be given back once nothing uses them.
    returning: Vec<u64>,
    /// The export behind each key granted to the peer.
    pub(super) grants: BTreeMap<u64, u64>,
    /// Our registrations that the peer has as targets, and its that we have.
    announced: BTreeSet<u64>,
    targets: BTreeMap<u64, Arc<Key>>,

    /// The total cost of the notifications sent, of those that the peer has consumed, and of its
    /// own that we have reported consumed.
    sent: u64,
    credited: u64,
    reported: u64,
    /// A plain peer reports nothing, so a probe stands in: its number, and what it will credit.
    flushing: Option<(u64, u64)>,

    interval: Duration,
    next_heartbeat: Instant,
    next_check: Instant,
    /// Counted in our own heartbeats, so that time in which this process was frozen is not the peer's.
    missed: u32,

    drain_deadline: Option<Instant>,
    aborted: bool,
    said_goodbye: bool,
    /// The goodbye has been sent again, over a later connection.
    pub(super) relayed: bool,
    heard_goodbye: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Want {
    /// With the ping to be answered first, if the connection is older than the connect.
    Connected {
        ping: Option<u64>,
    },
    Key(u64),
    Lost,
    Closed,
}

impl Link {
    pub(super) fn new(cx: &Context, remote_agent: RemoteAgent, peer: Option<Metadata>) -> Self {
        let wanted = peer
            .as_ref()
            .map(|peer| Duration::from_millis(peer.0.heartbeat.max(1).into()));
        let interval = wanted.map_or(cx.settings.heartbeat, |wanted| {
            wanted.min(cx.settings.heartbeat)
        });
        Self {
            remote_agent,
            peer,
            greeted: false,
            established: false,
            handshake: Handshake::default(),
            handles: 0,
            reconnects: Vec::new(),
            jobs: VecDeque::new(),
            load: 0,
            pulls: VecDeque::new(),
            stage: Stage::default(),
            notifs: VecDeque::new(),
            notif_bytes: 0,
            waits: Vec::new(),
            last_found: (0, 0),
            plans: BTreeMap::new(),
            pinned: Vec::new(),
            keys: BTreeSet::new(),
            returning: Vec::new(),
            grants: BTreeMap::new(),
            announced: BTreeSet::new(),
            targets: BTreeMap::new(),
            sent: 0,
            credited: 0,
            reported: 0,
            flushing: None,
            interval,
            next_heartbeat: next_heartbeat(cx, interval),
            next_check: cx.now,
            missed: 0,
            drain_deadline: None,
            aborted: false,
            said_goodbye: false,
            relayed: false,
            heard_goodbye: false,
        }
    }

    pub(super) fn connection(&self) -> &Arc<Connection> {
        &self.remote_agent.connection
    }

    pub(super) fn is_open(&self) -> bool {
        self.connection().error.get().is_none()
    }

    /// Whether something waits for the peer to act, or to end.
    pub(super) fn is_busy(&self) -> bool {
        !(self.jobs.is_empty() && !self.awaits_peer() && self.is_open())
            || self.owes_ready()
            || self.waits.iter().any(|(_, want)| *want != Want::Lost)
    }

    /// Whether an operation waits for a message of the peer's.
    fn awaits_peer(&self) -> bool {
        !(self.pulls.is_empty() && self.stage.reads.is_empty() && self.notifs.is_empty())
    }

    pub(super) fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub(super) fn awaits_storage(&self) -> bool {
        self.remote_agent.storage.is_some() && self.load > 0
    }

    pub(super) fn wait(&mut self, cx: &mut Context, call: Call, want: Want) {
        self.handles += usize::from(matches!(want, Want::Connected { .. }));
        self.waits.push((call, want));
        cx.dirty = true;
    }

    /// Gives `update` back if the operation is not here.
    pub(super) fn update(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        update: OpUpdate,
    ) -> Option<OpUpdate> {
        let Some(call) = self.find(ticket) else {
            return Some(update);
        };
        call.update(cx, update);
        None
    }

    pub(super) fn drop_handle(&mut self, cx: &mut Context) {
        self.handles -= 1;
        if self.handles == 0 {
            self.close(cx, None);
        }
    }

    /// Refuses new work, and lets what is under way drain until the deadline.
    pub(super) fn close(&mut self, cx: &mut Context, deadline: Option<Instant>) {
        let connection = self.connection();
        connection
            .error
            .get_or_init(|| connection.error(ErrorKind::Closed, "the connection is closed"));
        let deadline = deadline.unwrap_or_else(|| Instant::now() + cx.settings.drain);
        self.drain_deadline = Some(
            self.drain_deadline
                .map_or(deadline, |old| old.min(deadline)),
        );
        cx.dirty = true;
    }

    /// Ends the connection, since something was not delivered and nobody saw the error.
    pub(super) fn fail_undelivered(&mut self, cx: &mut Context, cause: &Error) {
        let connection = self.connection();
        let message = format!("a notification or write that nobody awaited has failed: {cause}");
        let error = Error::new(cause.kind(), message);
        _ = connection.undelivered.set(error.clone());
        _ = connection.error.set(error);
        // What was sent before it is still delivered.
        self.close(cx, None);
    }

    /// Fails every operation. Each keeps its buffer until it has settled.
    pub(super) fn abort(&mut self, cx: &mut Context, kind: ErrorKind, cause: &str) {
        if self.aborted {
            return;
        }
        self.aborted = true;
        cx.dirty = true;
        let error = self.connection().error(kind, cause);
        if self.connection().error.set(error.clone()).is_ok() {
            let error = error.clone();
            cx.log(move || tracing::debug!(%error, "a connection has ended"));
        }
        self.jobs
            .iter_mut()
            .for_each(|job| job.stop(&error, Verdict::Cancelled));
        self.pulls
            .iter_mut()
            .for_each(|pull| pull.call.fail(&error));
        self.stage
            .reads
            .iter_mut()
            .for_each(|read| read.call.fail(&error));
        self.notifs
            .iter_mut()
            .for_each(|notif| notif.call.fail(&error));
    }

    #[inline]
    fn check_endpoint(&mut self, cx: &mut Context) {
        if let Some(cause) = self.remote_agent.failure_cause() {
            self.abort(cx, ErrorKind::PeerLost, cause);
        }
    }

    /// Checks the peer now, whatever the timers say.
    pub(super) fn check(&mut self, cx: &mut Context) {
        self.remote_agent.check_process();
        self.remote_agent.check(cx);
        self.next_check = cx.now + CHECK_INTERVAL;
        self.check_endpoint(cx);
    }

    /// The slow pass: timers, errors and the steps of ending. Returns when it is next due.
    pub(super) fn on_tick(&mut self, cx: &mut Context) -> Instant {
        let is_due = self.next_heartbeat <= cx.now;
        if is_due {
            self.on_heartbeat(cx);
        }
        let greeting = self.peer.is_none() && !self.established;
        let due = self.next_check <= cx.now && self.is_busy();
        if due || greeting || self.owes_ready() || (self.remote_agent.faulty && !self.aborted) {
            self.check(cx);
        }
        self.check_endpoint(cx);
        if self.owes_ready() {
            self.say_ready(cx);
        }
        if greeting {
            self.established = self.remote_agent.flushed > 0 || !self.remote_agent.can_probe();
        }
        if self
            .drain_deadline
            .is_some_and(|deadline| deadline <= cx.now)
        {
            self.abort(
                cx,
                ErrorKind::Cancelled,
                "the connection was closed, and the operation did not drain in time",
            );
        }
        let deadlines = [
            self.tick_jobs(cx),
            self.tick_pulls(cx),
            self.tick_reads(cx),
            self.tick_notifs(cx),
            self.tick_waits(cx),
        ];
        self.return_keys(cx);
        if !self.is_open() {
            self.wind_down(cx);
        }
        deadlines
            .into_iter()
            .flatten()
            .fold(self.next_heartbeat, Instant::min)
    }

    fn on_heartbeat(&mut self, cx: &mut Context) {
        self.next_heartbeat = next_heartbeat(cx, self.interval);
        if self.peer.is_none() {
            return self.check(cx);
        }
        self.remote_agent.check_process();
        self.missed = self.missed.saturating_add(1);
        let silence = cx.settings.silence;
        // On a slow link, heartbeats wait behind the data.
        let is_moving = |sockets: &Sockets| sockets.have_received_within(silence);
        if self.interval.saturating_mul(self.missed - 1) >= silence
            && !self.aborted
            && !self.remote_agent.sockets.as_ref().is_some_and(is_moving)
        {
            let cause =
                format!("the peer has been silent for {silence:?}: it is frozen or cut off");
            self.abort(cx, ErrorKind::PeerLost, &cause);
        }
        if self.established && !self.aborted && !self.said_goodbye {
            self.heartbeat(cx);
        }
    }

    pub(super) fn heartbeat(&mut self, cx: &mut Context) {
        self.reported = self.connection().consumed.load(Relaxed);
        self.remote_agent.send(
            cx,
            Message::Heartbeat {
                consumed: self.reported,
            },
        );
    }

    fn tick_waits(&mut self, cx: &mut Context) -> Option<Instant> {
        let (mut next, mut index) = (None, 0);
        while let Some(&(_, want)) = self.waits.get(index) {
            let is_ready = matches!(want, Want::Connected { ping } if self.is_ready(ping));
            let (call, connection) = (&mut self.waits[index].0, &self.remote_agent.connection);
            let what = match want {
                Want::Connected { .. } => "connect",
                Want::Key(_) => "import",
                Want::Lost => "wait for the peer's loss",
                Want::Closed => "close",
            };
            next = earlier(next, call.expire(cx, Some(connection), what));
            let overdue = self
                .drain_deadline
                .is_some_and(|deadline| deadline <= cx.now);
            let result = match (&call.error, connection.error.get(), want) {
                (Some(error), ..) => Err(error.clone()),
                _ if call.is_abandoned() => {
                    Err(connection.error(ErrorKind::Cancelled, "the future was dropped"))
                }
                (_, _, Want::Closed) if overdue => Err(connection.error(
                    ErrorKind::TimedOut,
                    "the peer has not acknowledged the close; what it may still use stays held",
                )),
                (_, _, Want::Connected { ping: Some(_) }) if self.heard_goodbye => {
                    let call = self.waits.swap_remove(index).0;
                    self.reconnects
                        .extend(self.peer.clone().map(|peer| (call, peer)));
                    self.drop_handle(cx);
                    continue;
                }
                (_, Some(error), Want::Connected { .. } | Want::Key(_) | Want::Lost) => {
                    Err(error.clone())
                }
                (_, None, Want::Connected { .. }) if is_ready => Ok(()),
                _ => {
                    index += 1;
                    continue;
                }
            };
            let ticket = self.waits.swap_remove(index).0.ticket;
            let mut value = Value::None;
            match want {
                Want::Connected { .. } if result.is_ok() => {
                    let token = cx.queues.token(Resource::Connection(self.connection().id));
                    value = Value::Handle(Box::new(Connected(self.connection().clone(), token)));
                }
                Want::Connected { .. } => self.drop_handle(cx),
                Want::Key(key) => self.returning.push(key),
                Want::Lost | Want::Closed => {}
            }
            cx.complete(ticket, result, value);
        }
        next
    }

    fn wind_down(&mut self, cx: &mut Context) {
        let drained = self.aborted || !(self.awaits_peer() || self.has_unflushed_notifs());
        if !self.said_goodbye && drained && self.jobs.is_empty() && self.pinned.is_empty() {
            self.said_goodbye = true;
            self.remote_agent.send(cx, Message::Goodbye);
        }
        if self.has_let_go() {
            self.settle_pulls(cx);
            self.stage.release(cx);
            while let Some((_, export)) = self.grants.pop_first() {
                cx.release_export(export);
            }
        }
    }

    /// Whether the peer can no longer reach any memory of ours through this connection.
    fn has_let_go(&self) -> bool {
        let is_draining = self
            .remote_agent
            .sockets
            .as_ref()
            .is_some_and(Sockets::are_draining);
        (self.heard_goodbye && !is_draining)
            || self.peer.is_none()
            || !self.established
            || self.remote_agent.is_gone()
    }

    /// Whether NIXL may forget the peer. Doing so earlier would hide transfers, not stop them.
    pub(super) fn has_ended(&self) -> bool {
        self.said_goodbye && self.pulls.is_empty() && self.grants.is_empty() && self.has_let_go()
    }

    /// Whether its endpoint has failed, so that the peer may not have had its goodbye.
    pub(super) fn has_stranded_goodbye(&self) -> bool {
        self.said_goodbye
            && self.established
            && !self.relayed
            && self.remote_agent.failure_cause().is_some()
    }

    /// Releases the prepared requests, and answers whoever still waits.
    pub(super) fn into_remote_agent(mut self, cx: &mut Context) -> RemoteAgent {
        self.remote_agent.park();
        while let Some((id, _)) = self.plans.first_key_value() {
            self.release_plan(cx, *id);
        }
        for (call, want) in self.waits.drain(..) {
            let result = if want == Want::Closed {
                self.remote_agent.connection.closed()
            } else {
                Err(self.remote_agent.connection.ended())
            };
            cx.complete(call.ticket, result, Value::None);
        }
        self.remote_agent
    }

    /// Reports every operation as failed and releases its requests, before the agent is destroyed.
    pub(super) fn abandon(&mut self, cx: &mut Context) {
        self.close(cx, Some(cx.now));
        self.on_tick(cx);
        self.stage.abandon();
        self.remote_agent.release_probe(cx);
        // A storage backend's queue points to its requests in flight, so those are never freed.
        if self.remote_agent.storage.is_none() {
            self.jobs
                .iter_mut()
                .for_each(|job| job.release_requests(cx));
        }
        while let Some((id, _)) = self.plans.first_key_value() {
            self.release_plan(cx, *id);
        }
    }

    /// The operations whose buffers settle with the agent's destruction. A storage backend's
    /// requests, and a peer's `cma` writes, can outlive that.
    pub(super) fn into_remains(self) -> impl Iterator<Item = (Call, InFlightBuffer)> {
        let (stops_jobs, stops_pulls) = (
            self.remote_agent.storage.is_none(),
            !self.remote_agent.may_use_cma(),
        );
        let jobs = self
            .jobs
            .into_iter()
            .filter(move |_| stops_jobs)
            .filter_map(|job| match job.client {
                Client::Caller(call, in_flight, _) => Some((call, in_flight)),
                Client::Peer { .. } => None,
            });
        jobs.chain(
            self.pulls
                .into_iter()
                .filter(move |_| stops_pulls)
                .map(|pull| (pull.call, pull.in_flight)),
        )
    }
}

/// Heartbeats fall on a grid, so that many peers cost one wake-up.
fn next_heartbeat(cx: &Context, interval: Duration) -> Instant {
    let into = cx.now.saturating_duration_since(cx.epoch).as_nanos() % interval.as_nanos();
    cx.now + interval - Duration::from_nanos(into as u64)
}

pub(super) fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

fn too_many(connection: &Connection) -> Error {
    connection.error(
        ErrorKind::LimitReached,
        format!("{MAX_OPERATIONS} operations are waiting for this peer: await some first"),
    )
}
