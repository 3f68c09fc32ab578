//! What a worker knows about its connections, keys, exports and listeners.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memory::cuda::engine::DeviceMapping;
use memory::engine::Exposure;
use memory::{Error, ErrorKind, Location, Result};

use super::slab::Id;
use crate::direct::{Direct, Offer};
use crate::native::{self, ConnectionRequest, Mapped, Rkey, is_verbs};
use crate::wire::{Descriptor, Grant};

/// What a worker was built with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub heartbeat_interval: Duration,
    pub heartbeat_limit: Duration,
    pub drain_timeout: Duration,
    pub spin: Duration,
    pub busy_poll: bool,
    /// Scattered native puts go as lists where the endpoint takes those.
    pub put_lists: bool,
    pub own_thread: bool,
    pub copy_threads: usize,
    pub receive_queue: usize,
    pub quarantine_limit: usize,
    /// The context's TCP receive segment.
    pub segment: usize,
    /// A longer message waits for its receiver, whichever protocol UCX would choose.
    pub eager_limit: usize,
    /// UCX may emulate the native path.
    pub unguarded: bool,
    /// Whether the context's TCP uses IPv6 alone, if it has any.
    pub ipv6: Option<bool>,
    /// Whether the context has an RDMA transport, for which memory is pinned.
    pub verbs: bool,
    /// Whether the context's transports include shared memory.
    pub shared_memory: bool,
    /// Whether they include `cuda_copy`, and `cuda_ipc`.
    pub cuda: bool,
    pub cuda_ipc: bool,
}

impl Settings {
    /// Whether the context's transports allow the direct path to memory at `location`.
    pub fn allows_direct(&self, location: Location) -> bool {
        self.shared_memory || (self.cuda_ipc && location != Location::Host)
    }
}

/// A key's mapping of GPU memory, until a path is chosen.
#[derive(Default)]
pub(crate) enum GpuMap {
    #[default]
    None,
    Opening,
    Opened(Result<DeviceMapping>),
}

/// The path of a key's transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Direct,
    Native,
    Served,
}

/// Where a connection is in its life. It only moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Connecting,
    Open,
    /// It takes no new work, and is finishing the old.
    Draining,
    /// Its operations have failed, and the native endpoint is yet to close.
    Ended,
    Closed,
}

pub(crate) struct Connection {
    pub endpoint: Option<native::Endpoint>,
    /// The place of its endpoint among those made to the peer's address.
    pub sequence: u32,
    pub label: String,
    /// Where its request came from, if it was accepted.
    pub client: Option<SocketAddr>,
    pub phase: Phase,
    /// Why it takes no new work: the first thing that went wrong.
    pub error: Option<Error>,
    /// Made from a worker address, and not through a listener.
    pub by_address: bool,
    /// The peer is a plain UCX program, which gets no control message.
    pub plain: bool,
    /// The peer's worker, once it is known.
    pub peer: Option<u64>,
    pub transports: Vec<(String, String)>,
    pub opened: bool,
    /// UCX has called the error callback.
    pub broken: bool,
    /// Closing gave up on work that had not drained.
    pub cut_short: bool,
    /// The error of the first send or put that failed with nobody to see it.
    pub undelivered: Option<Error>,
    /// When it ended, no native key of the peer's was in use.
    pub drained: bool,
    pub close_by: Option<Instant>,
    /// Until when its goodbye may take to arrive, if the peer has said goodbye over verbs.
    pub linger_until: Option<Instant>,
    /// The operation that closes it.
    pub closer: Option<Id>,
    /// Some handle closes it when dropped.
    pub owned: bool,
    /// A handle has owned it at some time.
    pub claimed: bool,
    /// Unsettled operations that a close waits for.
    pub work: usize,
    pub work_watched: bool,
    /// Native requests in flight.
    pub requests: usize,
    /// Control messages that wait to be posted.
    pub unsent: usize,
    /// Native puts that no flush follows yet, and the number that one in flight does.
    pub unflushed_puts: Vec<Id>,
    pub flushing: usize,
    /// Reads being served to the peer.
    pub serving: usize,
    /// The peer's ticket for served writes that it has not been told of, and their bytes.
    pub unconfirmed: Option<(u64, u64)>,
    pub heard: bool,
    /// Data has moved since the last tick, and the peer's pings may be queued behind more.
    pub receiving: bool,
    /// The bytes of native puts since a heartbeat was last queued between them.
    pub put_since_pong: usize,
    pub silence: Duration,
    pub pinged: bool,
    /// How much more the peer's receive queue takes. One message may overdraw it.
    pub credit: i64,
    /// Sends that wait for credit, in order.
    pub blocked: VecDeque<Id>,
    /// The cost of the peer's messages in the receive queue.
    pub queued: usize,
    /// The cost of those taken out, which the peer has not been told of.
    pub consumed: usize,
}

/// An import of a peer's memory.
pub(crate) struct Key {
    pub connection: Id,
    /// The owner's name for it, once granted. A plain peer has none.
    pub holder: Option<u64>,
    /// The owner's answer, until a path is chosen.
    pub grant: Option<Grant>,
    pub route: Route,
    /// Where the owner has the memory.
    pub location: Location,
    /// Each region's address and key. Empty unless the native path may be used.
    pub native: Vec<(u64, Rkey)>,
    pub direct: Option<Arc<Direct>>,
    pub gpu_map: GpuMap,
    /// The native path is CUDA IPC, and UCX would emulate it for a buffer on the host.
    pub between_gpus: bool,
    /// The native path is RDMA, through this set of this side's memory domains. UCX would emulate
    /// it for a GPU lease that none of them has registered.
    pub rdma: Option<u64>,
    /// The native path was asked for, and what UCX would emulate is refused.
    pub refuses_emulation: bool,
    /// Why it takes no new work.
    pub error: Option<Error>,
    /// Unsettled operations.
    pub users: usize,
    pub owned: bool,
}

pub(crate) struct Export {
    pub descriptor: Descriptor,
    pub mapped: Arc<Mapped>,
    pub exposure: Exposure,
    pub keys: Vec<Vec<u8>>,
    pub offer: Option<Offer>,
    pub holders: usize,
    pub revoked: bool,
    /// An access may yet arrive, from a peer that will never say that it has stopped.
    pub unfenced: bool,
    /// Why revoking it proves nothing.
    pub revoke_error: Option<Error>,
    /// Some handle can still ask for its revocation.
    pub owned: bool,
}

/// A peer's key to an export.
pub(crate) struct Holder {
    pub export: Id,
    pub connection: Id,
    /// The peer's name for the key.
    pub key: u64,
    /// The peer may use the native keys, which the owner cannot check.
    pub native: bool,
    pub discard: Discard,
    /// Its access has been withdrawn, and it is kept until that is proved.
    pub leaving: bool,
    /// Its served writes that a GPU has yet to finish.
    pub gpu_writes: usize,
}

/// How far UCX is with destroying the transports of a holder's connection. A forced close returns
/// before that, and until then puts still land.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Discard {
    /// It has not begun, or does not matter.
    None,
    /// It has ended by this turn of the worker.
    ByTurn(u64),
    /// It has ended when a flush of the worker has.
    ByFlush,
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

impl Settings {
    /// UCX copies a connection's IPv6 address into a TCP endpoint that has room for its device's
    /// IPv4 one, and so overruns the heap. The other way round, the connection never opens.
    pub fn admit_family(&self, address: SocketAddr) -> Result<(), Error> {
        if self.ipv6.is_none_or(|ipv6| ipv6 == address.is_ipv6()) {
            return Ok(());
        }
        let text = format!(
            "UCX's TCP does not use the family of {address}: it takes IPv6, and then no IPv4, with \
             ContextBuilder::ipv6 or UCX_TCP_AF_PRIO=inet6"
        );
        Err(Error::new(ErrorKind::Unsupported, text))
    }
}

impl Connection {
    pub fn new(endpoint: native::Endpoint, label: String, by_address: bool, plain: bool) -> Self {
        Self {
            sequence: 0,
            endpoint: Some(endpoint),
            label,
            client: None,
            phase: Phase::Connecting,
            error: None,
            by_address,
            plain,
            peer: None,
            transports: Vec::new(),
            opened: false,
            broken: false,
            cut_short: false,
            undelivered: None,
            drained: false,
            close_by: None,
            linger_until: None,
            closer: None,
            owned: true,
            claimed: true,
            work: 0,
            work_watched: false,
            requests: 0,
            unsent: 0,
            unflushed_puts: Vec::new(),
            flushing: 0,
            serving: 0,
            unconfirmed: None,
            heard: false,
            receiving: false,
            put_since_pong: 0,
            silence: Duration::ZERO,
            pinged: false,
            credit: if plain { i64::MAX } else { 0 },
            blocked: VecDeque::new(),
            queued: 0,
            consumed: 0,
        }
    }

    /// The peer has sent something.
    #[inline]
    pub fn hear(&mut self) {
        self.heard = true;
        self.receiving = true;
    }

    /// Whether the name of one of its transports starts with one of `prefixes`.
    pub fn uses(&self, prefixes: &[&str]) -> bool {
        let listed = |name: &String| prefixes.iter().any(|prefix| name.starts_with(prefix));
        self.transports.iter().any(|(name, _)| listed(name))
    }

    /// Whether it has a transport that needs its buffers registered with an adapter.
    pub fn uses_verbs(&self) -> bool {
        self.transports.iter().any(|(name, _)| is_verbs(name))
    }

    /// Whether the peer can reach this side's memory even after the endpoint has closed.
    pub fn is_connectionless(&self) -> bool {
        self.uses(&[
            "dc", "srd", "cma", "knem", "xpmem", "posix", "sysv", "cuda_ipc", "rocm_ipc",
        ])
    }

    /// Whether UCX has reported no failure, by its callback or in a request.
    pub fn peer_may_live(&self) -> bool {
        let reported =
            |error: &Error| error.kind() == ErrorKind::PeerLost && error.status().is_some();
        !self.broken && !self.error.as_ref().is_some_and(reported)
    }

    /// The error for a connection that nothing has kept in the table.
    #[cold]
    pub fn gone() -> Error {
        Error::new(ErrorKind::PeerLost, "the connection has ended")
    }
}
