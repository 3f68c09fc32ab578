//! Making connections, and finding the connection that a message is for.

use std::ffi::CStr;
use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use memory::engine::check_descriptors;
use memory::{Error, ErrorKind, Result};

use super::Engine;

use super::connection::{Connection, Want};
use super::remote_agent::{RemoteAgent, UNCOUNTED};
use crate::completions::{Ticket, Value};
use crate::connection_info::{ConnectionInfo, shut_down};
use crate::format::control::{self, Frame, Message};
use crate::format::envelope::Metadata;
use crate::format::serdes::RawMetadata;
use crate::inbox::{Arrival, Sender};
use crate::native::c_string;
use crate::settings::unique_name;

const MAX_SPARES: usize = 64;

impl Engine {
    pub(super) fn connect(&mut self, ticket: Ticket, metadata: Metadata) {
        let running = self.stopping.map_or(Ok(()), |_| Err(shut_down()));
        if let Err(error) = running.and(metadata.check_protocol()) {
            return self.cx.complete(ticket, Err(error), Value::None);
        }
        // An earlier incarnation that has died unnoticed should be known as such from here on.
        let namesakes =
            (self.connections.values_mut()).filter(|it| it.info().name == metadata.name());
        namesakes.for_each(|conn| conn.check(&mut self.cx));
        if let Some(id) = self.find(metadata.incarnation(), Connection::is_open) {
            return self.with_conn(id, |conn, cx| conn.join(cx, ticket));
        }
        let id = self.metadata().and_then(|own| {
            let id = self.open(metadata)?;
            self.with_conn(id, |conn, cx| {
                conn.greeted = true;
                conn.remote_agent.send(cx, Message::Hello(own));
            });
            Ok(id)
        });
        self.await_connection(ticket, id);
    }

    /// Starts the connects again that joined a connection which the peer had closed.
    pub(super) fn reconnect(&mut self) {
        let connections = self.connections.values_mut();
        let joined: Vec<_> = connections
            .flat_map(|conn| conn.reconnects.drain(..))
            .collect();
        for (ticket, metadata) in joined {
            self.connect(ticket, metadata);
        }
    }

    pub(super) fn connect_plain(&mut self, ticket: Ticket, blob: RawMetadata) {
        let id = self.metadata().and_then(|own| {
            let backend = &own.0.backend;
            let Some((_, address)) = blob.addresses.iter().find(|(name, _)| name == backend) else {
                let message = format!("the metadata has no address for the {backend} backend: ask for it with connection information");
                return Err(Error::new(ErrorKind::Mismatch, message).with_peer(&blob.name));
            };
            let mut remote_agent = self.new_remote_agent(&blob.name, None)?;
            let entries: Vec<_> = blob.entries.iter().filter(|entry| *entry.backend == **backend).cloned().collect();
            // SAFETY: the caller of `Agent::connect_raw` vouches for the address and the keys.
            let opened = unsafe { remote_agent.open(&self.cx, backend, address).and_then(|()| remote_agent.load(&mut self.cx, entries)) };
            self.adopt(remote_agent, None, opened.map(drop))
        });
        self.await_connection(ticket, id);
    }

    fn await_connection(&mut self, ticket: Ticket, id: Result<u64>) {
        match id {
            Ok(id) => self.with_conn(id, |conn, cx| {
                conn.wait(cx, ticket, Want::Connected { ping: None })
            }),
            Err(error) => self.cx.complete(ticket, Err(error), Value::None),
        }
    }

    fn open(&mut self, metadata: Metadata) -> Result<u64> {
        let (own, peer) = (self.metadata()?, &*metadata.0);
        if peer.backend != own.0.backend {
            let message = format!(
                "the peer uses the {} backend and this agent {}",
                peer.backend, own.0.backend
            );
            return Err(Error::new(ErrorKind::Mismatch, message).with_peer(&peer.name));
        }
        let mut remote_agent = self.new_remote_agent(&peer.name, Some(peer.incarnation))?;
        let spare = self
            .spares
            .iter()
            .position(|spare| spare.connection.incarnation == Some(peer.incarnation));
        if let Some(mut spare) = spare.and_then(|index| self.spares.remove(index)) {
            spare.check(&mut self.cx);
            if spare.is_reusable() {
                let alias = spare.connection.alias.to_string_lossy();
                let id = remote_agent.connection.id;
                spare.connection = connection(id, &peer.name, &alias, Some(peer.incarnation))?;
                spare.watch_process(&own.0, peer);
                return self.adopt(spare, Some(metadata), Ok(()));
            }
            // SAFETY: a spare remote agent has no transfer, request or view.
            unsafe { spare.unload(&self.cx) };
        }
        remote_agent.watch_process(&own.0, peer);
        remote_agent.check_process();
        if let Some(cause) = remote_agent.failure_cause() {
            return Err(remote_agent.connection.error(ErrorKind::PeerLost, cause));
        }
        let made = self.endpoints_made.entry(peer.incarnation).or_default();
        remote_agent.sequence = std::mem::replace(made, made.saturating_add(1));
        if self.cx.settings.adopted.is_some() {
            remote_agent.sequence = UNCOUNTED;
        }
        // SAFETY: an agent of this crate sealed the address, and its checksum has been verified.
        let opened = unsafe { remote_agent.open(&self.cx, &peer.backend, &peer.address) };
        let opened = opened.and_then(|()| remote_agent.load_pool(&mut self.cx, &peer.probe_buffer));
        self.adopt(remote_agent, Some(metadata), opened.map(drop))
    }

    fn new_remote_agent(&mut self, name: &str, incarnation: Option<u64>) -> Result<RemoteAgent> {
        let limit = self.cx.settings.max_peers;
        let peers = (self.connections.values()).filter(|it| it.remote_agent.storage.is_none());
        if peers.count() >= limit {
            return Err(Error::new(
                ErrorKind::LimitReached,
                format!("the agent has its limit of {limit} peers: close some, or raise it"),
            ));
        }
        check_descriptors()?;
        let id = self.cx.next_id();
        // NIXL prints these names as they are.
        let alias = match (self.cx.is_libfabric(), incarnation) {
            (true, Some(incarnation)) => unique_name(name, incarnation),
            (true, None) => name.to_owned(),
            (false, _) => format!("{}#{id}", name.escape_debug()),
        };
        Ok(RemoteAgent::new(connection(id, name, &alias, incarnation)?))
    }

    fn adopt(
        &mut self,
        remote_agent: RemoteAgent,
        peer: Option<Metadata>,
        opened: Result<()>,
    ) -> Result<u64> {
        self.cx.now = Instant::now();
        let id = remote_agent.connection.id;
        let conn = Connection::new(&self.cx, remote_agent, peer);
        match opened {
            Ok(()) => _ = self.connections.insert(id, conn),
            // SAFETY: it has never had a transfer.
            Err(_) => unsafe { conn.remote_agent.unload(&self.cx) },
        }
        self.cx.dirty = true;
        opened.map(|()| id)
    }

    /// Removes the connections that have ended.
    ///
    /// NIXL closes an endpoint gracefully, and UCX then keeps its socket for as long as the peer
    /// lives. So a sound remote agent is kept for the next connection to that peer, which would otherwise
    /// cost another socket.
    pub(super) fn sweep(&mut self) {
        self.relay_goodbyes();
        let ended = self
            .connections
            .iter()
            .filter(|(_, conn)| conn.is_finished());
        for id in ended.map(|(&id, _)| id).collect::<Vec<_>>() {
            let Some(conn) = self.connections.remove(&id) else {
                continue;
            };
            let mut remote_agent = Some(conn.into_remote_agent(&mut self.cx));
            if let Some(spare) = remote_agent.take_if(|remote_agent| remote_agent.is_reusable()) {
                self.spares.push_front(spare);
                remote_agent = self.spares.remove(MAX_SPARES);
            }
            if let Some(remote_agent) = remote_agent {
                // SAFETY: its goodbye was said with no job or view left, and its plans are released.
                unsafe { remote_agent.unload(&self.cx) };
            }
        }
    }

    /// A peer that lives on after its endpoint has failed holds our memory until it hears a goodbye.
    fn relay_goodbyes(&mut self) {
        let stranded = self
            .connections
            .values()
            .filter(|conn| conn.has_stranded_goodbye());
        let carriers = stranded.filter_map(|conn| {
            let carrier = self.find(conn.info().incarnation?, |other| {
                other.is_established() && other.is_open()
            })?;
            Some((carrier, (conn.info().id, conn.remote_agent.session)))
        });
        for (carrier, sessions) in carriers.collect::<Vec<_>>() {
            self.with_conn(carrier, |conn, cx| {
                conn.remote_agent.send_for(cx, sessions, Message::Severed)
            });
            self.with_conn(sessions.0, |conn, _| conn.relayed = true);
        }
    }

    /// Runs the transports, and handles every notification that has arrived.
    pub(super) fn receive(&mut self) {
        self.cx.progress();
        let Some(mut arrived) = self.arrived.take() else {
            return;
        };
        mem::swap(&mut arrived, &mut self.cx.notif_map);
        arrived.drain(|sender, bytes| self.dispatch(sender, bytes));
        self.arrived = Some(arrived);
    }

    fn dispatch(&mut self, sender: &CStr, bytes: &[u8]) {
        if !bytes.starts_with(control::MAGIC) {
            let name = sender.to_string_lossy().into_owned();
            let is_sender = |conn: &&Connection| {
                let is_plain = conn.peer.is_none() && conn.remote_agent.storage.is_none();
                is_plain && conn.is_open() && conn.info().name == name
            };
            let connection = self.connections.values().rfind(is_sender);
            let connection = connection.map(|conn| conn.info().clone());
            let sender = Sender::Plain(name, connection);
            self.cx.deliver(Arrival {
                sender,
                bytes: Bytes::copy_from_slice(bytes),
            });
            return;
        }
        let own = self.cx.info().map(|info| info.incarnation);
        let Frame { from, to, message } = match Frame::parse(bytes) {
            Ok(frame) if Some(frame.to.incarnation) == own => frame,
            Ok(_) => {
                let sender = sender.to_owned();
                let emit = move || {
                    tracing::debug!(?sender, "ignoring a message for an earlier incarnation")
                };
                return self.cx.log(emit);
            }
            Err(error) => {
                let sender = sender.to_owned();
                return self.cx.log(move || match error.kind() {
                    ErrorKind::Unsupported => tracing::warn!(?sender, %error, "ignoring a message"),
                    _ => tracing::debug!(?sender, %error, "ignoring a message"),
                });
            }
        };
        let bound = |conn: &Connection| conn.remote_agent.session == Some(from.session);
        match message {
            Message::Hello(metadata)
                if metadata.incarnation() == from.incarnation
                    && from.session != 0
                    && self.stopping.is_none() =>
            {
                // If both sides connect at once, each takes the other's greeting for its own.
                let waiting = |conn: &Connection| {
                    bound(conn) || (conn.remote_agent.session.is_none() && conn.is_open())
                };
                let known = self.find(from.incarnation, waiting);
                match known.map_or_else(|| self.open(metadata), Ok) {
                    Ok(id) => self.with_conn(id, |conn, cx| {
                        conn.remote_agent.session = Some(from.session);
                        conn.heartbeat(cx);
                    }),
                    Err(error) => self
                        .cx
                        .log(move || tracing::warn!(%error, "could not accept a connection")),
                }
                self.cx.active = true;
            }
            // The peer gave up before it had our answer. A connect of ours goes on without it.
            Message::Goodbye if to.session == 0 => {
                let Some(id) = self.find(from.incarnation, bound) else {
                    return;
                };
                self.with_conn(id, |conn, cx| {
                    match conn.greeted && !conn.is_established() {
                        true => conn.remote_agent.session = None,
                        false => conn.on_goodbye(cx),
                    }
                });
            }
            // Our goodbye was lost, and a later connection's bytes would pass for signs of life.
            Message::Heartbeat { .. }
                if self
                    .connections
                    .get(&to.session)
                    .is_none_or(|conn| conn.relayed) =>
            {
                if let Some(carrier) = self.find(from.incarnation, Connection::is_open) {
                    let sessions = (to.session, Some(from.session));
                    self.with_conn(carrier, |conn, cx| {
                        conn.remote_agent.send_for(cx, sessions, Message::Severed)
                    });
                }
            }
            message => self.with_conn(to.session, |conn, cx| {
                if conn.info().incarnation == Some(from.incarnation) {
                    conn.receive(cx, from.session, message);
                }
            }),
        }
    }

    /// The newest connection to this incarnation of a peer that meets `condition`.
    fn find(&self, incarnation: u64, condition: impl Fn(&Connection) -> bool) -> Option<u64> {
        let is_it = |it: &Connection| it.info().incarnation == Some(incarnation) && condition(it);
        (self.connections.iter().rev()).find_map(|(&id, conn)| is_it(conn).then_some(id))
    }
}

pub(super) fn connection(
    id: u64,
    name: &str,
    alias: &str,
    incarnation: Option<u64>,
) -> Result<Arc<ConnectionInfo>> {
    Ok(Arc::new(ConnectionInfo {
        id,
        name: name.to_owned(),
        alias: c_string(alias)?,
        incarnation,
        transport: OnceLock::new(),
        error: OnceLock::new(),
        undelivered: OnceLock::new(),
        consumed: 0.into(),
    }))
}
