//! The engine's TCP connections, which the client makes to the exchange's one port.
//!
//! They take the way that the control connection took, so they work wherever that does. Each shows
//! the ticket that the server gave the client once it had vetted it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;

use memory::engine::lock;
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::message::{Greeting, Proof};
use super::stream::{broken, receive, send};
use super::token::{Nonce, nonce};
use crate::{Error, ErrorKind, Result};

/// How often a load balancer may pick another server before the client gives up.
const MAX_TRIES: usize = 512;

/// The server's handshakes that wait for sockets, by their tickets.
#[derive(Default)]
pub(super) struct Tickets(Mutex<HashMap<Nonce, mpsc::Sender<TcpStream>>>);

/// Valid until it is dropped.
pub(super) struct Ticket<'a> {
    pub number: Nonce,
    tickets: &'a Tickets,
    arrivals: mpsc::Receiver<TcpStream>,
}

impl Tickets {
    pub fn issue(&self) -> Result<Ticket<'_>> {
        let (number, (sender, arrivals)) = (nonce()?, mpsc::channel(1));
        lock(&self.0).insert(number, sender);
        Ok(Ticket {
            number,
            tickets: self,
            arrivals,
        })
    }

    /// Where to send a socket that has shown `number`, if that is a ticket.
    pub fn find(&self, number: &Nonce) -> Option<mpsc::Sender<TcpStream>> {
        lock(&self.0).get(number).cloned()
    }
}

impl Ticket<'_> {
    /// The client makes each once the last is answered, so both sides have them in one order.
    pub async fn collect(mut self, count: usize) -> Result<Vec<TcpStream>> {
        let mut sockets = Vec::new();
        while sockets.len() < count
            && let Some(mut socket) = self.arrivals.recv().await
        {
            send(&mut socket, &showing(self.number)).await?;
            sockets.push(socket);
        }
        Ok(sockets)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.tickets.0).remove(&self.number);
    }
}

/// Makes `count` connections to the server at `addr` that has issued `ticket`.
pub(super) async fn dial(addr: SocketAddr, ticket: Nonce, count: usize) -> Result<Vec<TcpStream>> {
    let mut sockets = Vec::new();
    for _ in 0..count {
        sockets.push(dial_one(addr, ticket).await?);
    }
    Ok(sockets)
}

async fn dial_one(addr: SocketAddr, ticket: Nonce) -> Result<TcpStream> {
    for _ in 0..MAX_TRIES {
        let connected = TcpStream::connect(addr).await;
        let mut socket = connected.map_err(|error| Error::io("cannot connect", error))?;
        socket.set_nodelay(true).map_err(broken)?;
        receive::<Greeting>(&mut socket).await?.0?;
        send(&mut socket, &showing(ticket)).await?;
        let answer = receive::<Greeting>(&mut socket).await?.0;
        if answer.is_ok_and(|answer| answer.nonce == ticket) {
            return Ok(socket);
        }
    }
    let text = format!(
        "{MAX_TRIES} further connections to {addr} reached other servers: dial one server's own \
         address, or have the load balancer keep a client with one server"
    );
    Err(Error::new(ErrorKind::Refused, text))
}

fn showing(ticket: Nonce) -> Greeting {
    Greeting(Ok(Proof {
        nonce: ticket,
        mac: Vec::new(),
    }))
}
