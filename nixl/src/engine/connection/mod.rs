//! One connection: its operations, and its life from greeting to unloading.
//!
//! A connection ends in three steps. It gets an error, and refuses new work. Once its own transfers
//! have settled it says goodbye. Once the peer has done the same, or is proved gone, what the peer
//! could reach is released and NIXL is told to forget it.

mod handshake;
mod messages;
mod pull;

mod staged;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memory::{Error, ErrorKind};
use proto::{Health, Liveness};

use self::handshake::Handshake;
use self::pull::Pull;
use self::staged::Stage;
use super::call::PendingNotif;
use super::context::{Context, InFlightBuffer};
use super::job::{Client, Job, Plan};
use super::remote_agent::RemoteAgent;
use super::sockets::Sockets;
use crate::completions::{Ticket, Value};
use crate::connection_info::ConnectionInfo;
use crate::format::control::{Message, Verdict};
use crate::format::envelope::Metadata;
use crate::queues::{Key, Resource, Token};

/// The most operations of one connection, in each direction.
const MAX_OPERATIONS: usize = 1 << 16;
/// How often a connection that something waits on is checked.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What a successful connect gives its caller.
pub(crate) struct Connected(pub(crate) Arc<ConnectionInfo>, pub(crate) Token);

pub(super) struct Connection {
    pub(super) remote_agent: RemoteAgent,
    /// `None` for a plain NIXL agent and for storage, which hear no control message.
    pub(super) peer: Option<Metadata>,
    life: proto::Connection<Error>,
    liveness: Liveness,
    /// Whether this side began the connection.
    pub(super) greeted: bool,
    handshake: Handshake,
    pub(super) handles: usize,
    /// Connects that joined it after the peer had closed it, which are to start again.
    pub(super) reconnects: Vec<(Ticket, Metadata)>,

    jobs: VecDeque<Job>,

    pulls: VecDeque<Pull>,
    stage: Stage,
    notifs: VecDeque<PendingNotif>,
    /// The bytes of those.
    notif_bytes: usize,
    waits: Vec<(Ticket, Want)>,

    /// One that is in flight is with its job.
    plans: BTreeMap<u64, Option<Box<Plan>>>,
    /// How often memory views use its keys.
    views: usize,
    /// The keys that the peer has granted, until they are given back.
    keys: BTreeMap<u64, proto::Key<Error>>,
    /// Those that have ended.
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

impl Connection {
    pub(super) fn new(cx: &Context, remote_agent: RemoteAgent, peer: Option<Metadata>) -> Self {
        let heartbeat = cx.settings.heartbeat;
        let wanted = peer
            .as_ref()
            .map(|peer| Duration::from_millis(peer.0.heartbeat.max(1).into()));
        let interval = wanted.map_or(heartbeat.interval, |it| it.min(heartbeat.interval));
        Self {
            remote_agent,
            peer,
            life: proto::Connection::default(),
            liveness: Liveness::new(heartbeat, heartbeat.period(), cx.now),
            greeted: false,
            handshake: Handshake::default(),
            handles: 0,
            reconnects: Vec::new(),
            jobs: VecDeque::new(),

            pulls: VecDeque::new(),
            stage: Stage::default(),
            notifs: VecDeque::new(),
            notif_bytes: 0,
            waits: Vec::new(),

            plans: BTreeMap::new(),
            views: 0,
            keys: BTreeMap::new(),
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

            relayed: false,
            heard_goodbye: false,
        }
    }

    pub(super) fn info(&self) -> &Arc<ConnectionInfo> {
        &self.remote_agent.connection
    }

    pub(super) fn is_open(&self) -> bool {
        self.life.error().is_none()
    }

    /// Whether the peer is known to have the connection too.
    pub(super) fn is_established(&self) -> bool {
        self.life.has_opened()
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
        self.remote_agent.storage.is_some() && self.remote_agent.load > 0
    }

    pub(super) fn wait(&mut self, cx: &mut Context, ticket: Ticket, want: Want) {
        self.handles += usize::from(matches!(want, Want::Connected { .. }));
        self.waits.push((ticket, want));
        cx.dirty = true;
    }

    pub(super) fn drop_handle(&mut self, cx: &mut Context) {
        self.handles -= 1;
        if self.handles == 0 {
            self.close(cx, None);
        }
    }

    /// Refuses new work, and lets what is under way drain until the deadline.
    pub(super) fn close(&mut self, cx: &mut Context, deadline: Option<Instant>) {
        let error = (self.info()).error(ErrorKind::Closed, "the connection is closed");
        self.drain(cx, error, deadline);
    }

    fn drain(&mut self, cx: &mut Context, error: Error, deadline: Option<Instant>) {
        let deadline = deadline.unwrap_or_else(|| Instant::now() + cx.settings.drain);
        _ = self.info().error.set(error.clone());
        self.life.drain(error, Some(deadline));
        cx.dirty = true;
    }

    fn is_overdue(&self, cx: &Context) -> bool {
        self.life.deadline().is_some_and(|due| due <= cx.now)
    }

    /// Ends the connection, since something was not delivered and nobody saw the error.
    pub(super) fn fail_undelivered(&mut self, cx: &mut Context, cause: &Error) {
        let error =
            (cause.clone()).context("a notification or write that nobody awaited has failed");
        self.life.lose(error.clone());
        // What was sent before it is still delivered.
        self.drain(cx, error, None);
    }

    /// Fails every operation. Each keeps its buffer until it has settled.
    pub(super) fn abort(&mut self, cx: &mut Context, kind: ErrorKind, cause: &str) {
        if self.life.has_ended() {
            return;
        }
        let error = self.info().error(kind, cause);
        self.life.fail(error.clone());
        cx.dirty = true;
        if self.info().error.set(error.clone()).is_ok() {
            let error = error.clone();
            cx.log(move || tracing::debug!(%error, "a connection has ended"));
        }
        for job in &mut self.jobs {
            job.stop(cx, &error, Verdict::Cancelled);
        }
        let pulls = self.pulls.iter().map(|pull| pull.ticket);
        let reads = self.stage.reads.iter().map(|read| read.ticket);
        for ticket in pulls
            .chain(reads)
            .chain(self.notifs.iter().map(|it| it.ticket))
        {
            cx.calls.fail(ticket, &error);
        }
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
        if self.peer.is_some() && self.liveness.tick(cx.now) == Health::Lost {
            self.on_silence(cx);
        }
        if self.next_heartbeat <= cx.now {
            self.on_heartbeat(cx);
        }
        let greeting = self.peer.is_none() && !self.is_established();
        let due = self.next_check <= cx.now && self.is_busy();
        if due
            || greeting
            || self.owes_ready()
            || (self.remote_agent.faulty && !self.life.has_ended())
        {
            self.check(cx);
        }
        self.check_endpoint(cx);
        if self.owes_ready() {
            self.say_ready(cx);
        }
        if greeting && self.remote_agent.is_connected() {
            self.life.open();
        }
        if self.is_overdue(cx) {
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

    fn on_silence(&mut self, cx: &mut Context) {
        let limit = cx.settings.heartbeat.limit;
        // On a slow link, heartbeats wait behind the data.
        let is_moving = |sockets: &Sockets| sockets.have_received_within(limit);
        if !self.life.has_ended() && !self.remote_agent.sockets.as_ref().is_some_and(is_moving) {
            let cause = format!("the peer has been silent for {limit:?}: it is frozen or cut off");
            self.abort(cx, ErrorKind::PeerLost, &cause);
        }
    }

    fn on_heartbeat(&mut self, cx: &mut Context) {
        self.next_heartbeat = next_heartbeat(cx, self.interval);
        if self.peer.is_none() {
            return self.check(cx);
        }
        self.remote_agent.check_process();
        if self.is_established() && !self.life.has_ended() && !self.life.has_said_goodbye() {
            self.heartbeat(cx);
        }
    }

    pub(super) fn heartbeat(&mut self, cx: &mut Context) {
        let consumed = self.info().consumed.load(Relaxed);
        self.reported = consumed;
        self.remote_agent.send(cx, Message::Heartbeat { consumed });
    }

    fn tick_waits(&mut self, cx: &mut Context) -> Option<Instant> {
        let (mut next, mut index) = (None, 0);
        while let Some(&(ticket, want)) = self.waits.get(index) {
            let is_ready = matches!(want, Want::Connected { ping } if self.is_ready(ping));
            let connection = &self.remote_agent.connection;
            let what = match want {
                Want::Connected { .. } => "connect",
                Want::Key(_) => "import",
                Want::Lost => "wait for the peer's loss",
                Want::Closed => "close",
            };
            next = earlier(next, cx.expire(ticket, Some(&connection.name), what));
            let result = match (cx.calls.error(ticket), self.life.error(), want) {
                (Some(error), ..) => Err(error.clone()),
                _ if cx.calls.is_given_up(ticket) => {
                    Err(connection.error(ErrorKind::Cancelled, "the future was dropped"))
                }
                (_, _, Want::Closed) if self.is_overdue(cx) => Err(connection.error(
                    ErrorKind::TimedOut,
                    "the peer has not acknowledged the close; what it may still use stays held",
                )),
                (_, _, Want::Connected { ping: Some(_) }) if self.heard_goodbye => {
                    self.waits.swap_remove(index);
                    self.reconnects
                        .extend(self.peer.clone().map(|peer| (ticket, peer)));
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
            self.waits.swap_remove(index);
            let mut value = Value::None;
            match want {
                Want::Connected { .. } if result.is_ok() => {
                    let token = cx.queues.token(Resource::Connection(self.info().id));
                    value = Value::Handle(Box::new(Connected(self.info().clone(), token)));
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
        let drained = self.life.has_ended() || !(self.awaits_peer() || self.has_unflushed_notifs());
        if drained && self.jobs.is_empty() && self.views == 0 && self.life.say_goodbye() {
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
        let is_draining = (self.remote_agent.sockets.as_ref()).is_some_and(Sockets::are_draining);
        (self.heard_goodbye && !is_draining)
            || self.peer.is_none()
            || !self.is_established()
            || self.remote_agent.is_gone()
    }

    /// Whether NIXL may forget the peer. Doing so earlier would hide transfers, not stop them.
    pub(super) fn is_finished(&self) -> bool {
        self.life.has_said_goodbye()
            && self.pulls.is_empty()
            && self.stage.reads.is_empty()
            && self.grants.is_empty()
            && self.has_let_go()
    }

    /// Whether its endpoint has failed, so that the peer may not have had its goodbye.
    pub(super) fn has_stranded_goodbye(&self) -> bool {
        self.life.has_said_goodbye()
            && self.is_established()
            && !self.relayed
            && self.remote_agent.failure_cause().is_some()
    }

    /// Releases the prepared requests, and answers whoever still waits.
    pub(super) fn into_remote_agent(mut self, cx: &mut Context) -> RemoteAgent {
        self.remote_agent.park();
        if let Some(error) = self.life.undelivered() {
            _ = self.info().undelivered.set(error.clone());
        }
        while let Some((id, _)) = self.plans.first_key_value() {
            self.release_plan(cx, *id);
        }
        for (ticket, want) in self.waits.drain(..) {
            let result = if want == Want::Closed {
                self.remote_agent.connection.closed()
            } else {
                Err(self.remote_agent.connection.ended())
            };
            cx.complete(ticket, result, Value::None);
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
    /// requests, and a peer's `cma` and CUDA IPC writes, can outlive that.
    pub(super) fn into_remains(self) -> impl Iterator<Item = (Ticket, InFlightBuffer)> {
        let stops_jobs = self.remote_agent.storage.is_none();
        let stops_pulls = !self.remote_agent.may_bypass_connection();
        let jobs = self
            .jobs
            .into_iter()
            .filter_map(move |job| match job.client {
                Client::Caller(ticket, in_flight, _) if stops_jobs => Some((ticket, in_flight)),
                _ => None,
            });
        let pulls = self.pulls.into_iter().filter(move |_| stops_pulls);
        jobs.chain(pulls.map(|pull| (pull.ticket, pull.in_flight)))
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

fn too_many(connection: &ConnectionInfo) -> Error {
    connection.error(
        ErrorKind::LimitReached,
        format!("{MAX_OPERATIONS} operations are waiting for this peer: await some first"),
    )
}
