//! Connections to peers.

use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use memory::{Error, ErrorKind, Result};

use crate::context::Transport;
use crate::engine::{Guard, Handle, Id, Pairing, Shared, Ticket};
use crate::future::{Completion, operation};
use crate::wire::Address;
use crate::worker::Worker;

/// A connection to one peer. Clones are handles to the same connection.
///
/// The first error ends it, and every operation on it then reports that error. Dropping the last
/// clone closes it in the background, as [`close`](Self::close) does.
#[derive(Clone)]
#[doc(alias = "ucp_ep_h")]
pub struct Endpoint {
    /// Absent from the endpoint of a message, which does not keep its connection open.
    _owner: Option<Arc<Owner>>,
    pub(crate) handle: Arc<Handle>,
    pub(crate) connection: Id,
}

struct Owner(Arc<Shared>, Id);

/// A connection that is being made. It resolves when the peer has answered.
///
/// # Cancel safety
/// Dropping the future abandons the connection.
#[must_use = "dropping it abandons the connection"]
pub struct Connect {
    ticket: Ticket<()>,
    endpoint: Option<Endpoint>,
    required: Vec<String>,
}

/// Resolves to the reason when an endpoint has failed or been closed.
///
/// # Cancel safety
/// Dropping the future loses nothing.
#[must_use = "it does nothing unless awaited"]
pub struct Lost {
    ticket: Ticket<()>,
}

operation!(Connect);
operation!(Lost);

impl Worker {
    /// Connects to a peer's [`Listener`](crate::Listener).
    ///
    /// It fails with `Refused` if nobody listens there or the peer rejects it, and with `TimedOut`
    /// if the peer is silent for the heartbeat's limit.
    #[doc(alias = "ucp_ep_create")]
    pub fn connect(&self, address: SocketAddr) -> Connect {
        let connection = self.lock().connect(address, false);
        Connect::new(&self.handle, connection)
    }

    /// Connects to the listener of a plain UCX program, which must use error mode PEER.
    ///
    /// It gets none of this crate's own messages. So there are no heartbeats, descriptors or flow
    /// control, and only the native path. It is `Unsupported` with a TCP segment above 64 KiB.
    pub fn connect_plain(&self, address: SocketAddr) -> Connect {
        let connection = self.lock().connect(address, true);
        Connect::new(&self.handle, connection)
    }

    /// Connects to a worker by its address. The peer need do nothing: it can receive with
    /// [`Worker::receive`], and gets its end of this connection if it connects back.
    ///
    /// It fails with `PeerLost` if that worker has gone, or `Stale` if another has its place, and
    /// with `Unsupported` if it speaks another version of the protocol.
    pub fn connect_to(&self, address: &Address) -> Connect {
        self.connect_paired(address, Pairing::Any)
    }

    /// For the exchange, which can have several connections between two workers.
    #[doc(hidden)]
    pub fn connect_paired(&self, address: &Address, pairing: Pairing) -> Connect {
        let connection = self.lock().connect_to(address, pairing);
        Connect::new(&self.handle, connection)
    }

    /// Connects by address to the worker of a plain UCX program, with the limits of
    /// [`connect_plain`](Self::connect_plain).
    ///
    /// # Safety
    /// `address` is all of what `ucp_worker_query` gave that program. UCX parses it unchecked. That
    /// program has the same `TCP_RX_SEG_SIZE` as this context.
    pub unsafe fn connect_to_raw(&self, address: &[u8]) -> Connect {
        // SAFETY: the caller's promise.
        let connection = unsafe { self.lock().connect_to_raw(address, true) };
        Connect::new(&self.handle, connection)
    }

    /// Like [`connect_to_raw`](Self::connect_to_raw), in UCX's error mode NONE. UCX has sound
    /// atomics in no other mode, so this is the way to reach a plain program with them.
    ///
    /// # Safety
    /// As for `connect_to_raw`, and the peer keeps running until the endpoint has closed. In this
    /// mode UCX does not recover from a peer's failure, and may hang or abort.
    pub unsafe fn connect_to_raw_unguarded(&self, address: &[u8]) -> Connect {
        // SAFETY: the caller's promise.
        let connection = unsafe { self.lock().connect_to_raw(address, false) };
        Connect::new(&self.handle, connection)
    }
}

impl Endpoint {
    pub(crate) fn borrowed(handle: Arc<Handle>, connection: Id) -> Self {
        Self {
            _owner: None,
            handle,
            connection,
        }
    }

    /// Has errors and logs call the peer `label`. For the exchange.
    #[doc(hidden)]
    pub fn set_label(&self, label: String) {
        self.lock().set_label(self.connection, label);
    }

    /// What both ends of a connection by address know it by. For the exchange.
    #[doc(hidden)]
    pub fn sequence(&self) -> Option<u32> {
        Some(self.lock().connections.get(self.connection)?.sequence)
    }

    /// Locks its worker.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        self.handle.shared.lock()
    }

    fn label(&self) -> Option<String> {
        Some(self.lock().connections.get(self.connection)?.label.clone())
    }

    /// The worker that it is on.
    pub fn worker(&self) -> Worker {
        let handle = self.handle.clone();
        Worker { handle }
    }

    /// The transports that the connection uses.
    #[doc(alias = "ucp_ep_query")]
    pub fn transports(&self) -> Vec<Transport> {
        let state = self.lock();
        let connection = state.connections.get(self.connection);
        let lanes = connection.map_or(&[][..], |each| each.lanes.names());
        lanes.iter().map(Transport::new).collect()
    }

    fn require(&self, wanted: &str) -> Result<()> {
        let transports = self.transports();
        let is_wanted = |name: &str| name == wanted || name.split('_').next() == Some(wanted);
        if transports.iter().any(|each| is_wanted(each.name())) {
            return Ok(());
        }
        let used: Vec<_> = transports.iter().map(Transport::to_string).collect();
        let text = format!(
            "the connection would use {used:?} and not {wanted}: check both sides' devices and TLS settings"
        );
        Err((self.error()).unwrap_or_else(|| Error::new(ErrorKind::Unsupported, text)))
    }

    /// Why the endpoint takes no more work, if it does not.
    pub fn error(&self) -> Option<Error> {
        self.lock().connection_error(self.connection)
    }

    /// Waits for the peer to die, freeze, be cut off or close, or for this side to close, whether
    /// or not anything is in flight. The future does not keep the endpoint open.
    pub fn lost(&self) -> Lost {
        let ticket = self.lock().lost(self.connection);
        Lost { ticket }
    }

    /// Waits until every get, put and send that was started before it has ended, and what they
    /// sent has reached the peer.
    #[doc(alias = "ucp_ep_flush_nbx")]
    pub fn flush(&self) -> Completion {
        let ticket = self.lock().flush(self.connection);
        Completion::new(ticket)
    }

    /// Refuses new work, lets the work in flight finish, ends the endpoint's keys and closes it.
    ///
    /// It fails with `TimedOut` if the peer holds that up for the worker's drain timeout, and with
    /// the connection's error if a send or put failed with nobody to see it. Otherwise closing a
    /// closed or failed endpoint succeeds, so [`flush`](Self::flush) first to know of delivery.
    #[doc(alias = "ucp_ep_close_nbx")]
    pub fn close(&self) -> Completion {
        let ticket = self.lock().close(self.connection);
        Completion::new(ticket)
    }

    /// Ends the connection now, with no drain. The work in flight fails with `Cancelled`, and
    /// each buffer comes back once it has settled.
    #[doc(alias = "UCP_EP_CLOSE_FLAG_FORCE")]
    pub fn abort(&self) {
        let mut state = self.lock();
        if !state.has_ended(self.connection) {
            let error = Error::new(ErrorKind::Cancelled, "the endpoint has been aborted");
            state.fail_connection(self.connection, error);
        }
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.connection == other.connection && Arc::ptr_eq(&self.handle, &other.handle)
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.connection, Arc::as_ptr(&self.handle)).hash(state);
    }
}

memory::impl_debug!(Endpoint, |it| peer = it.label());

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.lock().disown(self.1);
    }
}

impl Connect {
    pub(crate) fn new(handle: &Arc<Handle>, connection: Result<Id>) -> Self {
        let ticket = match &connection {
            Ok(connection) => handle.shared.lock().opened(*connection),
            Err(error) => Ticket::ready(Err(error.clone()), None),
        };
        let endpoint = connection.ok().map(|connection| Endpoint {
            _owner: Some(Arc::new(Owner(handle.shared.clone(), connection))),
            handle: handle.clone(),
            connection,
        });
        Self {
            ticket,
            endpoint,
            required: Vec::new(),
        }
    }

    /// Fails with `Unsupported`, and closes the connection, unless UCX chose `transport` for it.
    /// A family such as `rc` stands for each of its members, such as `rc_mlx5`.
    pub fn require_transport(mut self, transport: impl Into<String>) -> Self {
        self.required.push(transport.into());
        self
    }

    /// Sends active messages of every size at once, and none by rendezvous. This is for a plain
    /// peer whose handler does not call `ucp_am_recv_data_nbx`.
    #[doc(alias = "UCP_AM_SEND_FLAG_EAGER")]
    pub fn eager_only(self) -> Self {
        if let Some(endpoint) = &self.endpoint {
            endpoint.lock().connections[endpoint.connection].eager_only = true;
        }
        self
    }
}

impl Future for Connect {
    type Output = Result<Endpoint>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.ticket.poll(context));
        let endpoint = self.endpoint.take();
        result?;
        let endpoint = endpoint.expect("a connection that opened has an endpoint");
        self.required
            .iter()
            .try_for_each(|name| endpoint.require(name))?;
        Poll::Ready(Ok(endpoint))
    }
}

impl Future for Lost {
    type Output = Error;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Error> {
        let closed = || Error::new(ErrorKind::Closed, "the endpoint has been closed");
        self.ticket
            .poll(context)
            .map(|result| result.err().unwrap_or_else(closed))
    }
}
