//! Listening for peers, and deciding which to accept.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use memory::{Error, ErrorKind, Result};

use crate::endpoint::Connect;
use crate::engine::{Handle, Id, Ticket};
use crate::future::operation;
use crate::worker::Worker;

/// Takes connection requests on a socket address.
///
/// It holds up to 1,024 unanswered requests and rejects further ones. Dropping it rejects all that
/// are unanswered, and the worker frees the port soon after, once no client is midway through asking.
#[doc(alias = "ucp_listener_h", alias = "ucp_listener_destroy")]
pub struct Listener {
    pub(crate) handle: Arc<Handle>,
    pub(crate) id: Id,
    address: SocketAddr,
}

/// A peer that asks to connect, and has been given nothing yet. Dropping it rejects the peer.
#[doc(alias = "ucp_conn_request_h")]
pub struct Incoming {
    pub(crate) handle: Arc<Handle>,
    pub(crate) id: Id,
    peer: SocketAddr,
    /// The worker that is to have the connection.
    acceptor: Arc<Handle>,
}

/// Resolves to a listener's next request.
///
/// # Cancel safety
/// Dropping the future leaves the request for the next one.
#[must_use = "it does nothing unless awaited"]
pub struct Accept {
    ticket: Ticket<(Id, SocketAddr)>,
    handle: Arc<Handle>,
}

operation!(Accept);

impl Worker {
    /// Listens on `address`. Port 0 picks a free one.
    ///
    /// UCX also has a TCP port on each device. Other hosts cannot reach those until the worker
    /// listens or connects beyond loopback, connects by address, or gives its own.
    ///
    /// # Errors
    /// `Busy` if the port is taken, and `LimitReached` if the process is short of descriptors.
    #[doc(alias = "ucp_listener_create")]
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let (id, address) = self.lock().listen(address)?;
        let handle = self.handle.clone();
        Ok(Listener {
            handle,
            id,
            address,
        })
    }
}

impl Listener {
    /// The address that it listens on.
    #[doc(alias = "ucp_listener_query")]
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next request.
    pub fn accept(&self) -> Accept {
        let ticket = self.handle.shared.lock().next_request(self.id);
        let handle = self.handle.clone();
        Accept { ticket, handle }
    }
}

impl Incoming {
    /// Where the request comes from.
    #[doc(alias = "ucp_conn_request_query")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// Has [`accept`](Self::accept) or [`accept_plain`](Self::accept_plain) make the endpoint on
    /// `worker`. It then needs neither the listener nor the listener's worker.
    ///
    /// Accepting fails, and the peer is rejected, with `InvalidInput` if `worker` is of another
    /// context, and with `Closed` if it has shut down.
    #[must_use = "dropping it rejects the peer"]
    pub fn on(mut self, worker: &Worker) -> Self {
        self.acceptor = worker.handle.clone();
        self
    }

    /// Accepts a peer that uses this crate. A silent one holds the future up for the heartbeat's
    /// limit, so a server awaits it in the task for that peer.
    #[doc(alias = "ucp_ep_create")]
    pub fn accept(self) -> Connect {
        self.answer(false)
    }

    /// Accepts a plain UCX program, with the limits of [`Worker::connect_plain`].
    pub fn accept_plain(self) -> Connect {
        self.answer(true)
    }

    /// Like [`accept_plain`](Self::accept_plain), for a program in UCX's default error mode, NONE.
    /// The other calls fail with `Unsupported` for such a peer, and this one for any other.
    ///
    /// # Safety
    /// The peer keeps running until the endpoint has closed. In this mode UCX does not recover from
    /// a peer's failure, and may hang or abort.
    pub unsafe fn accept_plain_unguarded(self) -> Connect {
        if let Some(request) = self.handle.shared.lock().incoming.get_mut(self.id) {
            request.native.guarded = false;
        }
        self.answer(true)
    }

    /// Turns the peer away, which sees `Refused`.
    #[doc(alias = "ucp_listener_reject")]
    pub fn reject(self) {}

    fn answer(self, plain: bool) -> Connect {
        let (listening, acceptor) = (&self.handle, &self.acceptor);
        let connection = if Arc::ptr_eq(listening, acceptor) {
            listening.shared.lock().accept(self.id, plain)
        } else if Arc::ptr_eq(&listening.siblings, &acceptor.siblings) {
            (acceptor.shared).lock_with(&listening.shared, |acceptor, listening| {
                acceptor.accept_from(listening, self.id, plain)
            })
        } else {
            let text = "a request can be accepted only on a worker of its listener's context";
            Err(Error::new(ErrorKind::InvalidInput, text))
        };
        Connect::new(acceptor, connection)
    }
}

impl Future for Accept {
    type Output = Result<Incoming>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.ticket.poll(context).map_ok(|(id, peer)| Incoming {
            handle: self.handle.clone(),
            id,
            peer,
            acceptor: self.handle.clone(),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.handle.shared.lock().close_listener(self.id);
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.handle.shared.lock().reject(self.id);
    }
}

memory::impl_debug!(Listener, |it| address = it.address);

memory::impl_debug!(Incoming, |it| peer = it.peer);
