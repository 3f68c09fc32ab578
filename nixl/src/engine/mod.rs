//! All of an agent's state, under one lock with the native agent itself.
//!
//! Whoever holds the lock drives: the agent's thread, or a caller with a small operation.

mod bounce;
mod call;
mod connect;
mod connection;
mod context;
mod device;
mod job;
mod lanes;
mod lifecycle;
mod list;
mod queries;
mod registry;
mod remote_agent;
mod resources;
mod sockets;
mod store;
mod thread_pool;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use memory::engine::lock;
use memory::{Error, ErrorKind};

use self::call::PendingNotif;
use self::connection::{Connection, Want, earlier};
use self::context::Context;
use self::queries::Queries;
use self::remote_agent::RemoteAgent;
use self::resources::Viewed;
use crate::completions::{Outcome, Ticket, Value};
use crate::connection_info::shut_down;
use crate::info::Backend;
use crate::native::NotifMap;
use crate::queues::{Command, Op, OpUpdate, Resource};

pub(crate) use self::connection::Connected;
pub(crate) use self::context::Deferred;
pub(crate) use self::job::SMALL;
pub(crate) use self::resources::StoreSpec;

/// The bytes of large transfers that one turn posts.
const TURN_BYTES: usize = 4 << 20;
const TURN_COMMANDS: usize = 256;
const TICK_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_REST: Duration = Duration::from_millis(50);

pub(crate) struct Engine {
    cx: Context,
    connections: BTreeMap<u64, Connection>,
    /// The remote agents of connections that ended well, the newest first.
    spares: VecDeque<RemoteAgent>,
    /// How many endpoints UCX has been asked for, to each incarnation of a peer.
    endpoints_made: BTreeMap<u64, u32>,
    /// The connection that the next turn starts with, so that all share the budget.
    cursor: u64,
    /// The notifications being handled, while NIXL adds new ones to the context's.
    arrived: Option<NotifMap>,
    views: BTreeMap<u64, Viewed>,
    queries: Queries,
    /// Callers that wait for an export's end, or with `None` for the agent's.
    waits: Vec<(Ticket, Option<u64>)>,
    stopping: Option<Instant>,
    /// Storage was still at work at the deadline of the shutdown.
    storage_overran: bool,
    last_tick: Instant,
    /// The slow pass visits every operation, so it waits until then, and leaves them time to move.
    rested: Instant,
    /// When the workers of NIXL's thread pool were last driven from here.
    pool_driven: Instant,
    due: Option<Instant>,
    /// Whether arrivals wake the thread.
    pub(crate) hears_traffic: bool,
    pub(crate) backends: Vec<Backend>,
}

/// What a turn tells the agent's thread.
pub(crate) struct Turn {
    pub(crate) active: bool,
    /// Something waits for a peer.
    pub(crate) busy: bool,
    pub(crate) due: Option<Instant>,
    pub(crate) finished: bool,
}

impl Engine {
    pub(crate) fn turn(&mut self) -> Turn {
        self.cx.now = Instant::now();
        self.cx.active = false;
        for _ in 0..TURN_COMMANDS {
            let Some(command) = self.cx.queues.pop() else {
                break;
            };
            self.handle(command);
            self.cx.active = true;
        }
        self.receive();
        self.cx.budget = TURN_BYTES;
        let (cursor, mut next) = (self.cursor, None);
        for range in [cursor..u64::MAX, 0..cursor] {
            for (&id, conn) in (self.connections.range_mut(range)).filter(|(_, it)| it.has_jobs()) {
                conn.advance(&mut self.cx);
                next = next.or((self.cx.budget == 0).then_some(id + 1));
            }
        }
        self.cursor = next.unwrap_or(cursor);
        self.cx.budget = 0;
        let is_due = self.cx.dirty
            || self.cx.now >= self.last_tick + TICK_INTERVAL
            || self.due.is_some_and(|due| due <= self.cx.now);
        if is_due && self.cx.now >= self.rested {
            self.on_tick();
            let cost = self.last_tick.elapsed();
            self.rested = self.last_tick + cost + (3 * cost).min(LONGEST_REST);
        }
        Turn {
            active: self.cx.active || self.cx.dirty,
            busy: self.connections.values().any(Connection::is_busy) || !self.waits.is_empty(),
            due: self.due,
            finished: self.has_finished(),
        }
    }

    /// Destroying the agent stops no storage request, and would wait for some with the lock held.
    /// So the engine runs on until they have ended, and gives their buffers back.
    fn has_finished(&mut self) -> bool {
        let Some(deadline) = self.stopping else {
            return false;
        };
        let is_overdue = deadline <= self.cx.now;
        if self.queries.are_running() || self.connections.values().any(Connection::awaits_storage) {
            self.storage_overran |= is_overdue;
            return false;
        }
        is_overdue || self.connections.is_empty()
    }

    /// A caller's share of a turn: one connection's small transfers or, with none, arrivals.
    /// Returns whether the agent's thread has something to do.
    pub(crate) fn assist(&mut self, connection: u64) -> bool {
        if (self.connections.get(&connection)).is_some_and(|conn| !conn.has_jobs()) {
            self.receive();
        }
        if let Some(conn) = self.connections.get_mut(&connection) {
            conn.advance(&mut self.cx);
        }
        self.cx.dirty
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.cx.dirty
    }

    pub(crate) fn deferred(&mut self) -> &mut Vec<Deferred> {
        &mut self.cx.deferred
    }

    #[inline]
    pub(crate) fn handle(&mut self, command: Command) {
        let cx = &mut self.cx;
        match command {
            Command::Start(ticket, Op::Transfer(order)) => {
                match self.connections.get_mut(&order.key.connection.id) {
                    Some(conn) => conn.start(cx, ticket, order),
                    None => cx.refuse(ticket, order.ended(), order.buffer),
                }
            }
            Command::Start(ticket, start) => self.start(ticket, start),
            Command::Update(ticket, update) => self.update(ticket, update),
            Command::Release(resource) => self.release(resource),
            Command::Credit(id) => self.with_conn(id, Connection::credit),
            Command::Answers(batch, answers) => self.on_answers(batch, answers),
            Command::Stop => self.stop(Instant::now() + self.cx.settings.drain),
        }
    }

    fn start(&mut self, ticket: Ticket, start: Op) {
        self.fail_undelivered();
        let cx = &mut self.cx;
        let connection = match start {
            Op::ConnectPlain(_) if self.stopping.is_some() => {
                return cx.complete(ticket, Err(shut_down()), Value::None);
            }
            Op::Connect(metadata) => return self.connect(ticket, metadata),
            Op::ConnectPlain(blob) => return self.connect_plain(ticket, blob),
            Op::Query(kind, names) => return self.start_query(ticket, kind, names),
            Op::Revoke { export, plain } => {
                let exported = cx.registry.exports.get(&export);
                if plain || exported.is_some_and(|it| !it.life.frees_its_range()) {
                    let text = "plain NIXL agents were given this export's keys and acknowledge \
                                nothing: they can still reach the pool, whose range stays reserved";
                    cx.calls
                        .fail(ticket, &Error::new(ErrorKind::Unsupported, text));
                }
                self.revoke(export);
                return self.waits.push((ticket, Some(export)));
            }
            Op::Shutdown(deadline) => {
                self.stop(deadline);
                return self.waits.push((ticket, None));
            }
            Op::List(runs) => return self.start_list(ticket, runs),
            Op::Transfer(_) => unreachable!("`handle` starts transfers"),
            Op::Notify(ref connection, _)
            | Op::Import(ref connection, _)
            | Op::Lost(ref connection)
            | Op::Close(ref connection) => connection.clone(),
        };
        match (self.connections.get_mut(&connection.id), start) {
            (Some(conn), Op::Notify(_, bytes)) if conn.is_open() => conn.queue_notif(
                cx,
                PendingNotif {
                    ticket,
                    bytes,
                    value: Value::None,
                },
            ),
            (Some(conn), Op::Import(_, export)) => conn.import(cx, ticket, export),
            (Some(conn), Op::Lost(_)) => conn.wait(cx, ticket, Want::Lost),
            (Some(conn), Op::Close(_)) => {
                conn.close(cx, None);
                conn.wait(cx, ticket, Want::Closed);
            }
            (None, Op::Close(_)) => cx.complete(ticket, connection.closed(), Value::None),
            _ => cx.complete(ticket, Err(connection.ended()), Value::None),
        }
    }

    fn update(&mut self, ticket: Ticket, update: OpUpdate) {
        let cx = &mut self.cx;
        let mut completions = lock(&cx.queues.completions);
        // The transfer may have ended before its notification was asked for.
        let ended = matches!(update, OpUpdate::Notify { .. }).then(|| completions.resume(ticket));
        let is_pending = completions.is_pending(ticket);
        drop(completions);
        match update {
            OpUpdate::Deadline(deadline) => self.due = earlier(self.due, Some(deadline)),
            OpUpdate::Cancel | OpUpdate::Abandon => cx.dirty = true,
            OpUpdate::Notify { .. } => {}
        }
        match (update, ended.flatten()) {
            (
                OpUpdate::Notify {
                    bytes,
                    connection,
                    deadline,
                },
                Some(Outcome { result, value }),
            ) => {
                let conn = self.connections.get_mut(&connection);
                let Some(conn) = conn.filter(|_| result.is_ok()) else {
                    let text = "the connection ended before the notification was sent";
                    let result = result.and(Err(Error::new(ErrorKind::PeerLost, text)));
                    return cx.resolve(ticket, result, value);
                };
                if let Some(deadline) = deadline {
                    cx.calls.update(ticket, OpUpdate::Deadline(deadline));
                }
                let notif = PendingNotif {
                    ticket,
                    bytes,
                    value,
                };
                conn.queue_notif(cx, notif);
            }
            (update, _) if is_pending => cx.calls.update(ticket, update),
            _ => {}
        }
    }

    fn release(&mut self, resource: Resource) {
        let cx = &mut self.cx;
        match resource {
            Resource::Connection(id) => self.with_conn(id, Connection::drop_handle),
            Resource::Key { connection, key } => {
                self.with_conn(connection, |conn, cx| conn.retire_key(cx, key))
            }
            Resource::Plan { connection, plan } => {
                self.with_conn(connection, |conn, cx| conn.release_plan(cx, plan))
            }
            Resource::Registration { pool } => {
                cx.registry.drop_handle(pool);
                cx.release_pool(pool);
            }
            Resource::Export(export) => self.revoke(export),
            Resource::View(view) => self.release_view(view),
        }
    }

    fn revoke(&mut self, id: u64) {
        let cx = &mut self.cx;
        cx.dirty = true;
        if (cx.registry.exports.get_mut(&id)).is_some_and(|export| export.life.revoke()) {
            self.connections
                .values_mut()
                .for_each(|conn| conn.revoke(cx, id));
            cx.end_export(id);
        }
    }

    fn stop(&mut self, deadline: Instant) {
        self.stopping = earlier(self.stopping, Some(deadline));
        self.connections
            .values_mut()
            .for_each(|conn| conn.close(&mut self.cx, self.stopping));
        self.cx.dirty = true;
    }

    fn with_conn(&mut self, id: u64, act: impl FnOnce(&mut Connection, &mut Context)) {
        if let Some(conn) = self.connections.get_mut(&id) {
            act(conn, &mut self.cx);
        }
    }

    fn fail_undelivered(&mut self) {
        let undelivered = mem::take(&mut lock(&self.cx.queues.completions).undelivered);
        for (connection, error) in undelivered {
            self.with_conn(connection, |conn, cx| conn.fail_undelivered(cx, &error));
        }
    }

    fn on_tick(&mut self) {
        self.fail_undelivered();
        let cx = &mut self.cx;
        for error in cx.native.failures.take() {
            cx.log(move || tracing::warn!(%error, "could not deregister memory"));
        }
        cx.now = Instant::now();
        cx.dirty = false;
        self.last_tick = cx.now;
        if cx.now >= self.pool_driven + LONGEST_REST {
            self.pool_driven = cx.now;
            cx.native.progress_pool();
        }
        self.due = self.stopping.filter(|&deadline| deadline > cx.now);
        while let Some(target) = cx.registry.ended.pop() {
            self.connections
                .values_mut()
                .for_each(|conn| conn.forget_target(cx, target));
        }
        for conn in self.connections.values_mut() {
            self.due = earlier(self.due, Some(conn.on_tick(cx)));
        }
        self.fail_undelivered();
        self.reconnect();
        self.sweep();
        self.tick_queries();
        let cx = &mut self.cx;
        self.waits.retain(|&(ticket, export)| {
            let what = export.map_or("shutdown", |_| "revocation");
            self.due = earlier(self.due, cx.expire(ticket, None, what));
            let waiting = !cx.calls.is_given_up(ticket)
                && export.is_none_or(|export| cx.registry.exports.contains_key(&export));
            if !waiting {
                let result = cx.calls.error(ticket).cloned().map_or(Ok(()), Err);
                cx.complete(ticket, result, Value::None);
            }
            waiting
        });
    }
}
