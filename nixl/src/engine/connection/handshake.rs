//! What a connection needs before its user gets it: a `Ready` message from each side.

use std::io;
use std::os::fd::RawFd;

use memory::ErrorKind;

use super::{Connection, Want};
use crate::completions::Ticket;
use crate::engine::context::Context;
use crate::engine::sockets;
use crate::format::control::Message;

#[derive(Default)]
pub(super) struct Handshake {
    said_ready: bool,
    heard_ready: bool,
    /// The number of the last ping sent, and of the last one answered.
    pings: u64,
    pub(super) pongs: u64,
}

impl Connection {
    /// Has a connect wait for this connection, which was there before it. The peer may have closed
    /// its end already, so that must answer once more.
    pub(in crate::engine) fn join(&mut self, cx: &mut Context, ticket: Ticket) {
        if self.is_established() {
            self.handshake.pings += 1;
            self.remote_agent
                .send(cx, Message::Ping(self.handshake.pings));
        }
        let ping = Some(self.handshake.pings);
        self.wait(cx, ticket, Want::Connected { ping });
    }

    /// Whether a connect may resolve. No memory is exposed to the peer before that, so its sockets
    /// are known by the time that they matter.
    pub(super) fn is_ready(&self, ping: Option<u64>) -> bool {
        let both_ready = self.handshake.said_ready && self.handshake.heard_ready;
        let answered = ping.is_none_or(|ping| ping <= self.handshake.pongs);
        self.is_established() && (self.peer.is_none() || (both_ready && answered))
    }

    pub(super) fn owes_ready(&self) -> bool {
        self.peer.is_some() && self.is_established() && !self.handshake.said_ready && self.is_open()
    }

    /// A flush ends only once every lane is connected, and so has the socket that it will keep.
    pub(super) fn say_ready(&mut self, cx: &mut Context) {
        let connected = self.remote_agent.is_connected();
        let Some(network) = cx.network.as_ref().filter(|_| connected) else {
            return;
        };
        let (beacon, sequence) = (network.beacon.fd(), self.remote_agent.sequence);
        let sets = match self.remote_agent.lanes.may_use_tcp() {
            true => [&cx.native.socket_sets[..], &cx.native.pool_socket_sets].concat(),
            false => Vec::new(),
        };
        match sockets::fingerprints(&sets) {
            Ok(sockets) => {
                let ready = Message::Ready {
                    beacon,
                    sequence,
                    sockets,
                };
                self.remote_agent.send(cx, ready)
            }
            Err(error) => self.refuse(cx, &error),
        }
        self.handshake.said_ready = true;
    }

    pub(super) fn on_ready(&mut self, cx: &mut Context, beacon: RawFd, sockets: &[u64]) {
        if let Some(peer) = &self.peer
            && let Err(error) = self.remote_agent.on_ready(cx, &peer.0, beacon, sockets)
        {
            self.refuse(cx, &error);
        }
        // A socket that has closed already is not found, so the peer could never be proved gone.
        // The connection must end before it exposes anything.
        if self.remote_agent.has_unknown_sockets() {
            self.check(cx);
        }
        self.handshake.heard_ready = true;
        cx.dirty = true;
    }

    fn refuse(&mut self, cx: &mut Context, error: &io::Error) {
        let cause = format!("could not set up the connection: {error}");
        self.abort(cx, ErrorKind::Io, &cause);
    }
}
