//! What a connection does with the peer's messages, and with keys and notifications.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use memory::{Access, Error, ErrorKind, Result};

use super::{Connection, MAX_OPERATIONS, Want, earlier, too_many};
use crate::completions::{Ticket, Value};
use crate::engine::call::PendingNotif;
use crate::engine::context::{Context, NOTIFICATION};
use crate::engine::device;
use crate::engine::remote_agent::UNCOUNTED;
use crate::format::control::{Message, Share, Verdict};
use crate::format::envelope::{Keys, place};
use crate::inbox::{self, Arrival, Sender};
use crate::info::{Domains, Transport};
use crate::queues::{Key, Resource, Token};

/// The most keys that one peer holds at a time.
const MAX_GRANTS: usize = 1 << 16;
/// The most bytes of notifications that wait for one peer.
const MAX_NOTIF_BYTES: usize = 1 << 30;

impl Connection {
    /// The message is addressed to this very connection, so the peer knows of it.
    pub(in crate::engine) fn receive(
        &mut self,
        cx: &mut Context,
        session: u64,
        message: Message<'_>,
    ) {
        if !self.is_established() {
            self.life.open();
            self.remote_agent.session = Some(session);
            cx.dirty = true;
            if let Some(peer) = self.peer.clone() {
                self.remote_agent.classify(cx, &peer.0);
                self.compare_segments(cx, peer.0.tcp_segment);
                self.check_puts(cx);
            }
            self.heartbeat(cx);
        }
        if Some(session) != self.remote_agent.session {
            return;
        }
        self.liveness.hear();
        cx.active |= !matches!(message, Message::Heartbeat { .. });
        match message {
            Message::Hello(_) => {}
            Message::Heartbeat { consumed } => {
                self.credited = self.credited.max(consumed);
                self.send_notifs(cx);
            }
            Message::Goodbye => self.on_goodbye(cx),
            // What it wrote before its endpoint failed may still be on its way.
            Message::Severed if self.remote_agent.has_unknown_sockets() => {
                self.abort(
                    cx,
                    ErrorKind::PeerLost,
                    "the connection to the peer has failed",
                );
            }
            Message::Severed => {
                // Over RDMA nothing else tells this side, which would keep the endpoint for reuse.
                self.remote_agent.faulty = true;
                self.remote_agent.cut_sockets();
                self.on_goodbye(cx);
            }
            Message::Ready {
                beacon,
                sequence,
                sockets,
            } => {
                let own = self.remote_agent.sequence;
                self.remote_agent.is_paired = sequence == own && own != UNCOUNTED;
                self.on_ready(cx, beacon, &sockets);
            }
            Message::Ping(number) if self.is_open() => {
                self.remote_agent.send(cx, Message::Pong(number))
            }
            // Our goodbye will answer it.
            Message::Ping(_) => {}
            Message::Pong(number) => {
                self.handshake.pongs = number;
                cx.dirty = true;
            }
            Message::Notify(bytes) => {
                let sender = Sender::Connected(self.info().clone());
                if !cx.deliver(Arrival {
                    sender,
                    bytes: Bytes::copy_from_slice(bytes),
                }) {
                    // The sender counts on delivery, so it must learn of the loss.
                    self.abort(
                        cx,
                        ErrorKind::LimitReached,
                        "the queue of notifications is full: take them as they come",
                    );
                }
            }
            Message::Import { key, export } => self.on_import(cx, key, export),
            Message::Grant {
                key,
                access,
                keys,
                share,
            } => self.on_grant(cx, key, access, &keys, share),
            Message::Revoke { key } => self.on_revoke(cx, key),
            Message::Release { key } => self
                .grants
                .remove(&key)
                .into_iter()
                .for_each(|export| cx.release_export(export)),
            Message::Target { target, keys } => {
                match self.load_key(cx, None, Access::Write, &keys, None) {
                    Ok(key) => _ = self.targets.insert(target, key),
                    Err(error) => cx.log(
                        move || tracing::debug!(%error, "could not load a pull's destination"),
                    ),
                }
            }
            Message::Forget { target } => _ = self.targets.remove(&target),
            Message::Pull {
                pull,
                key,
                target,
                selections,
            } => {
                if let Err(verdict) = self.serve(cx, pull, key, target, selections) {
                    self.remote_agent.send(cx, Message::Done { pull, verdict });
                }
            }
            Message::Cancel { pull } => {
                self.stop_serving(cx, Verdict::Cancelled, |id, _| id == pull)
            }
            Message::Done { pull, verdict } => self.on_done(cx, pull, verdict),
        }
    }

    /// The side with the larger TCP segment would overrun the other's buffer.
    fn compare_segments(&mut self, cx: &mut Context, theirs: u32) {
        let ours = cx.info().map_or(theirs, |info| info.tcp_segment);
        if ours != theirs && self.remote_agent.lanes.may_use_tcp() {
            let cause = format!(
                "TCP_RX_SEG_SIZE is {ours} bytes here and {theirs} there: set the same on both sides"
            );
            self.abort(cx, ErrorKind::Mismatch, &cause);
        }
    }

    /// The target answers an emulated put, and aborts if the writer has died meanwhile.
    fn check_puts(&mut self, cx: &mut Context) {
        if self.info().transport() == Transport::Tcp
            && let Some(setting) = cx.settings.ucx.emulates_puts()
        {
            let cause = format!(
                "with {setting}, this process's death during a write over TCP would abort the peer: leave it unset"
            );
            self.abort(cx, ErrorKind::Unsupported, &cause);
        }
    }

    pub(in crate::engine) fn on_goodbye(&mut self, cx: &mut Context) {
        self.heard_goodbye = true;
        cx.dirty = true;
        self.abort(
            cx,
            ErrorKind::PeerLost,
            "the peer has closed the connection",
        );
    }

    pub(in crate::engine) fn import(&mut self, cx: &mut Context, ticket: Ticket, export: u64) {
        let key = cx.next_id();
        if self.is_open() {
            self.remote_agent.send(cx, Message::Import { key, export });
        }
        self.wait(cx, ticket, Want::Key(key));
    }

    fn on_import(&mut self, cx: &mut Context, key: u64, id: u64) {
        if !self.is_open() {
            return;
        }
        let room = self.grants.len() < MAX_GRANTS && !self.grants.contains_key(&key);
        let export = cx.registry.exports.get_mut(&id).filter(|_| room);
        let answer = match export.and_then(|it| it.life.grant().then_some(it)) {
            Some(export) => {
                self.grants.insert(key, id);
                Message::Grant {
                    key,
                    access: export.access,
                    keys: export.keys.clone(),
                    share: export.share.filter(|_| self.remote_agent.may_use_cma()),
                }
            }
            None => Message::Revoke { key },
        };
        self.remote_agent.send(cx, answer);
    }

    fn on_grant(
        &mut self,
        cx: &mut Context,
        id: u64,
        access: Access,
        keys: &Keys,
        share: Option<Share>,
    ) {
        let Some(ticket) = self.take_import(id) else {
            return;
        };
        let token = cx.queues.token(Resource::Key {
            connection: self.info().id,
            key: id,
        });
        self.keys.insert(id, proto::Key::default());
        match self.load_key(cx, Some(id), access, keys, Some(token)) {
            Ok(key) => {
                if let Some(share) = share.filter(|_| key.transport == Transport::Cma) {
                    self.remote_agent.open_memory(cx, id, &share, keys);
                }
                cx.complete(ticket, Ok(()), Value::Handle(Box::new(key)));
            }
            Err(error) => cx.complete(ticket, Err(error), Value::None),
        }
    }

    fn load_key(
        &mut self,
        cx: &mut Context,
        id: Option<u64>,
        access: Access,
        keys: &Keys,
        token: Option<Token>,
    ) -> Result<Arc<Key>> {
        let served = keys.are_served();
        let regions = if !self.is_open() {
            Err(self.info().ended())
        } else if served {
            Ok(keys.regions.iter().map(|&(start, _)| (start, 0)).collect())
        } else {
            self.remote_agent.load_pool(cx, keys)
        };
        self.check_endpoint(cx);
        let connection = self.info().clone();
        let regions = regions.map_err(|error| connection.error.get().cloned().unwrap_or(error))?;
        let cuda_ipc = device::cuda_ipc_domains(cx, &self.remote_agent.lanes, keys);
        Ok(Arc::new(Key {
            transport: match cuda_ipc {
                _ if served => Transport::Unknown,
                Domains::NONE => self.remote_agent.transport_to(cx, keys),
                _ => Transport::CudaIpc,
            },
            cuda_ipc,
            rdma: match cx.settings.ucx.has_default_protocols() {
                true => self.remote_agent.lanes.rdma_domains(keys),
                false => Domains::NONE,
            },
            connection,
            id,
            geometry: keys.geometry.clone(),
            kind: place(keys.location).0,
            location: keys.location,
            guarded: cx.is_ucx() || served,
            served,
            access,
            regions,
            _token: token.map(Arc::new),
        }))
    }

    fn on_revoke(&mut self, cx: &mut Context, key: u64) {
        let error = self.revoked();
        if let Some(ticket) = self.take_import(key) {
            return cx.complete(ticket, Err(error), Value::None);
        }
        self.jobs
            .iter_mut()
            .filter(|job| job.key.id == Some(key))
            .for_each(|job| job.stop(cx, &error, Verdict::Stale));
        self.retire_key(cx, key);
    }

    fn take_import(&mut self, key: u64) -> Option<Ticket> {
        let index = self
            .waits
            .iter()
            .position(|(_, want)| *want == Want::Key(key))?;
        Some(self.waits.swap_remove(index).0)
    }

    /// Refuses new work with the key, and gives it back once what is in flight has settled.
    pub(in crate::engine) fn retire_key(&mut self, cx: &mut Context, id: u64) {
        let error = self.revoked();
        if let Some(key) = self.keys.get_mut(&id).filter(|key| key.error().is_none()) {
            key.end(error);
            self.returning.push(id);
            cx.dirty = true;
        }
    }

    #[cold]
    pub(super) fn revoked(&self) -> Error {
        (self.info()).error(ErrorKind::Stale, "the owner has revoked this export")
    }

    /// The grant behind a key, if it has one.
    #[inline]
    pub(super) fn grant_of(&mut self, key: &Key) -> Option<&mut proto::Key<Error>> {
        self.keys.get_mut(&key.id?)
    }

    pub(in crate::engine) fn add_view(&mut self, key: &Key) {
        self.views += 1;
        if let Some(grant) = self.grant_of(key) {
            grant.acquire();
        }
    }

    pub(in crate::engine) fn remove_view(&mut self, key: &Key) {
        self.views -= 1;
        if let Some(grant) = self.grant_of(key) {
            grant.release();
        }
    }

    pub(super) fn return_keys(&mut self, cx: &mut Context) {
        self.returning.retain(|&key| {
            if self
                .keys
                .get(&key)
                .is_some_and(|key| !key.can_be_returned())
            {
                return true;
            }
            self.keys.remove(&key);
            self.remote_agent.memories.remove(&key);
            if !self.life.has_said_goodbye() {
                self.remote_agent.send(cx, Message::Release { key });
            }
            false
        });
    }

    /// Asks the peer to give back its keys to one of our exports.
    pub(in crate::engine) fn revoke(&mut self, cx: &mut Context, id: u64) {
        self.stop_serving(cx, Verdict::Stale, |_, export| export == id);
        for (&key, _) in self.grants.iter().filter(|&(_, &export)| export == id) {
            self.remote_agent.send(cx, Message::Revoke { key });
        }
    }

    pub(in crate::engine) fn queue_notif(&mut self, cx: &mut Context, notif: PendingNotif) {
        let (connection, len) = (self.info(), notif.bytes.len());
        let error = if let Some(error) = cx.calls.error(notif.ticket) {
            error.clone()
        } else if len > inbox::MAX_BYTES {
            connection.error(
                ErrorKind::LimitReached,
                "a notification holds at most 1 MiB",
            )
        } else if self.remote_agent.storage.is_some() {
            connection.error(ErrorKind::Unsupported, "storage takes no notifications")
        } else if self.notifs.len() >= MAX_OPERATIONS {
            too_many(connection)
        } else if self.notif_bytes + len > MAX_NOTIF_BYTES {
            let cause = "1 GiB of notifications is waiting for this peer: await some first";
            connection.error(ErrorKind::LimitReached, cause)
        } else if self.life.has_ended() || self.life.has_said_goodbye() {
            connection.ended()
        } else {
            self.notif_bytes += len;
            self.notifs.push_back(notif);
            return self.send_notifs(cx);
        };
        cx.complete(notif.ticket, Err(error), notif.value);
    }

    /// Sends notifications, in order, while the peer's window has room.
    fn send_notifs(&mut self, cx: &mut Context) {
        while let Some(notif) = self
            .notifs
            .front()
            .filter(|notif| cx.calls.error(notif.ticket).is_none())
        {
            let sent = self.sent + inbox::cost(notif.bytes.len());
            let has_window = self.peer.is_some() || self.remote_agent.can_probe();
            if has_window && sent > self.credited.saturating_add(inbox::WINDOW) {
                cx.dirty |= self.peer.is_none() && self.flushing.is_none();
                return;
            }
            self.sent = sent;
            match self.peer {
                Some(_) => self.remote_agent.send(cx, Message::Notify(&notif.bytes)),
                None => self.remote_agent.send_plain(cx, &notif.bytes),
            }
            if self.remote_agent.failure_cause().is_some() {
                return self.check_endpoint(cx);
            }
            if let Some(notif) = self.notifs.pop_front() {
                self.notif_bytes -= notif.bytes.len();
                cx.complete(notif.ticket, Ok(()), notif.value);
            }
            cx.active = true;
        }
    }

    pub(super) fn tick_notifs(&mut self, cx: &mut Context) -> Option<Instant> {
        let mut next = None;
        for _ in 0..self.notifs.len() {
            let Some(notif) = self.notifs.pop_front() else {
                break;
            };
            let peer = Some(&*self.info().name);
            next = earlier(next, cx.expire(notif.ticket, peer, NOTIFICATION));
            match cx.calls.error(notif.ticket).cloned() {
                Some(error) => {
                    self.notif_bytes -= notif.bytes.len();
                    cx.complete(notif.ticket, Err(error), notif.value);
                }
                None => self.notifs.push_back(notif),
            }
        }
        if self.has_unflushed_notifs()
            && !self.life.has_ended()
            && !(self.notifs.is_empty() && self.is_open())
        {
            self.flush_notifs(cx);
        }
        self.send_notifs(cx);
        next
    }

    /// Whether a plain peer has been sent notifications that may not have left this process.
    pub(super) fn has_unflushed_notifs(&self) -> bool {
        self.peer.is_none() && self.remote_agent.can_probe() && self.credited < self.sent
    }

    fn flush_notifs(&mut self, cx: &mut Context) {
        let next = (self.remote_agent.probes + 1, self.sent);
        let (probe, sent) = *self.flushing.get_or_insert(next);
        self.check(cx);
        if self.remote_agent.flushed >= probe {
            self.credited = sent;
            self.flushing = None;
            cx.dirty = true;
        }
    }

    /// Opens the peer's window, if the user has consumed anything since it was last told.
    pub(in crate::engine) fn credit(&mut self, cx: &mut Context) {
        if self.info().consumed.load(Relaxed) > self.reported && !self.life.has_said_goodbye() {
            self.heartbeat(cx);
        }
    }
}
