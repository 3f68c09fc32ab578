//! Listening for peers, and deciding which to accept.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use memory::Result;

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

    /// Turns the peer away, which sees `Refused`.
    #[doc(alias = "ucp_listener_reject")]
    pub fn reject(self) {}

    fn answer(self, plain: bool) -> Connect {
        let connection = self.handle.shared.lock().accept(self.id, plain);
        Connect::new(&self.handle, connection)
    }
}

impl Future for Accept {
    type Output = Result<Incoming>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.ticket.poll(context).map_ok(|(id, peer)| {
            let handle = self.handle.clone();
            Incoming { handle, id, peer }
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
