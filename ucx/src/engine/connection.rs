//! What a worker knows about its connections, and the listeners that they come through.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use memory::{Error, ErrorKind};
use proto::Liveness;

use super::ordering::{Burst, Credit, Fences, Flushes};
use super::slab::Id;
use crate::native::{self, ConnectionRequest, Status, is_verbs};

pub(crate) struct Connection {
    pub life: proto::Connection<Error>,
    pub liveness: Liveness,
    pub endpoint: Option<native::Endpoint>,
    /// The place of its endpoint among those made to the peer's address.
    pub sequence: u32,
    pub label: String,
    /// Where its request came from, if it was accepted.
    pub client: Option<Arc<SocketAddr>>,
    /// Made from a worker address, and not through a listener.
    pub by_address: bool,
    /// The peer is a plain UCX program, which gets no control message.
    pub plain: bool,
    /// The peer takes no active message by rendezvous.
    pub eager_only: bool,
    /// The numbers of the messages that arrived while no other peer could send: see `unnamed`.
    pub alone: Range<u64>,
    /// The peer's worker, once it is known.
    pub peer: Option<u64>,
    /// The peer's context, once it has greeted.
    pub peer_context: Option<u64>,
    pub lanes: Lanes,
    pub ending: Ending,
    pub handle: Ownership,
    /// Unsettled operations that a close waits for.
    pub work: usize,
    pub work_watched: bool,
    /// Native requests in flight.
    pub requests: usize,
    /// Control messages that wait to be posted.
    pub unsent: usize,
    pub flushes: Flushes,
    pub fences: Fences,
    pub credit: Credit,
    pub burst: Burst,
    /// Reads being served to the peer.
    pub serving: usize,
    /// The peer's ticket for served writes that it has not been told of, and their bytes.
    pub unconfirmed: Option<(u64, u64)>,
    /// Data has moved since the last tick, and the peer's pings may be queued behind more.
    pub receiving: bool,
    /// The bytes of native puts since a heartbeat was last queued between them.
    pub put_since_pong: usize,
    /// The cost of the peer's messages in the receive queue.
    pub queued: usize,
    /// The cost of those taken out, which the peer has not been told of.
    pub consumed: usize,
}

/// The transport and device of each lane of an endpoint.
#[derive(Default)]
pub(crate) struct Lanes {
    names: Vec<(String, String)>,
    tcp: bool,
}

/// What closing a connection depends on.
#[derive(Default)]
pub(crate) struct Ending {
    /// UCX has called the error callback.
    pub broken: bool,
    /// Closing gave up on work that had not drained.
    pub cut_short: bool,
    /// When it ended, no native key of the peer's was in use.
    pub drained: bool,
    /// Until when its goodbye may take to arrive, if the peer has said goodbye over verbs.
    pub linger_until: Option<Instant>,
    /// The operation that closes it.
    pub closer: Option<Id>,
}

/// Whether the user has a handle to a connection or stream. A peer can create one with none.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Ownership {
    #[default]
    Unclaimed,
    Held,
    Dropped,
}

impl Connection {
    pub fn new(endpoint: native::Endpoint, label: String, liveness: Liveness) -> Self {
        Self {
            life: proto::Connection::default(),
            liveness,
            endpoint: Some(endpoint),
            sequence: 0,
            label,
            client: None,
            by_address: false,
            plain: false,
            eager_only: false,
            alone: 0..0,
            peer: None,
            peer_context: None,
            lanes: Lanes::default(),
            ending: Ending::default(),
            handle: Ownership::Held,
            work: 0,
            work_watched: false,
            requests: 0,
            unsent: 0,
            flushes: Flushes::default(),
            fences: Fences::default(),
            credit: Credit::default(),
            burst: Burst::default(),
            serving: 0,
            unconfirmed: None,
            receiving: false,
            put_since_pong: 0,
            queued: 0,
            consumed: 0,
        }
    }

    /// The peer has sent something.
    #[inline]
    pub fn hear(&mut self) {
        self.liveness.hear();
        self.receiving = true;
    }

    /// Counts what has left a receive queue of this `limit`, and says whether to tell the peer.
    #[inline(always)]
    pub fn consume(&mut self, bytes: usize, limit: usize) -> bool {
        self.consumed = self.consumed.saturating_add(bytes);
        self.consumed >= limit / 4
    }

    /// Its endpoint, unless that has been closed or has failed.
    #[inline]
    pub fn working_endpoint(&self) -> Option<&native::Endpoint> {
        self.endpoint.as_ref().filter(|_| !self.ending.broken)
    }

    /// Whether a new put is to wait for a later one's flush. No flush covers over half of the
    /// transfers in flight, so the pipeline never runs empty.
    #[inline]
    pub fn shares_a_flush(&self) -> bool {
        self.lanes.include_tcp() && 2 * self.flushes.owed() + 1 < self.fences.running()
    }

    /// Counts a request as ended. One that succeeds after waiting shows that the peer is alive.
    #[inline]
    pub fn end_request(&mut self, status: Status, is_callers: bool) {
        self.requests -= 1;
        self.receiving |= is_callers;
        if status == Status::OK {
            self.liveness.hear();
        }
    }

    /// Whether a plain peer's messages can arrive after this side's endpoint has closed.
    pub fn outlives_its_endpoint(&self) -> bool {
        let shared_queues = ["dc", "srd", "posix", "sysv", "xpmem"];
        self.plain && (self.by_address || self.lanes.include(&shared_queues))
    }

    /// Whether UCX has reported no failure, by its callback or in a request.
    pub fn peer_may_live(&self) -> bool {
        let reported =
            |error: &Error| error.kind() == ErrorKind::PeerLost && error.status().is_some();
        !self.ending.broken && !self.life.error().is_some_and(reported)
    }

    /// The error for a connection that nothing has kept in the table.
    #[cold]
    pub fn gone() -> Error {
        Error::new(ErrorKind::PeerLost, "the connection has ended")
    }
}

impl Lanes {
    pub fn new(names: Vec<(String, String)>) -> Self {
        let tcp = names.iter().any(|(name, _)| name == "tcp");
        Self { names, tcp }
    }

    pub fn names(&self) -> &[(String, String)] {
        &self.names
    }

    /// Whether the name of a transport starts with one of `prefixes`.
    pub fn include(&self, prefixes: &[&str]) -> bool {
        let listed = |name: &String| prefixes.iter().any(|prefix| name.starts_with(prefix));
        self.names.iter().any(|(name, _)| listed(name))
    }

    #[inline]
    pub fn include_tcp(&self) -> bool {
        self.tcp
    }

    /// Whether one needs its buffers registered with an adapter.
    pub fn include_verbs(&self) -> bool {
        self.names.iter().any(|(name, _)| is_verbs(name))
    }

    /// Whether the peer can reach this side's memory even after the endpoint has closed.
    pub fn are_connectionless(&self) -> bool {
        self.include(&[
            "dc", "srd", "cma", "knem", "xpmem", "posix", "sysv", "cuda_ipc", "rocm_ipc",
        ])
    }

    /// Beside `rc_mlx5` there may be the unreliable transports, which carry no put.
    pub fn are_only_mlx5(&self) -> bool {
        let carries = |name: &String| name != "rc_mlx5" && !name.starts_with("ud");
        self.include(&["rc_mlx5"]) && !self.names.iter().any(|(name, _)| carries(name))
    }
}

pub(crate) struct Listener {
    pub native: native::Listener,
    /// Requests that no `accept` has taken.
    pub queue: VecDeque<Id>,
    pub unanswered: usize,
    /// Once it has been closed: when to try to destroy it, and how long the last wait was.
    pub retired: Option<(Instant, Duration)>,
}

pub(crate) struct Request {
    pub listener: Id,
    pub native: ConnectionRequest,
}

/// The two ends of its byte stream.
#[derive(Default)]
pub(crate) struct Pipe {
    pub inbound: VecDeque<u8>,
    /// Bytes read that the peer has not been told of.
    pub read: usize,
    /// Bytes written that count against the window.
    pub written: usize,
    pub peer_ended: bool,
    pub ended: bool,
    pub handle: Ownership,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}
