//! Deadlines, the drain's clock and heartbeats. The driver keeps them, so they need no runtime.

use std::mem;
use std::time::Instant;

use memory::engine::Quarantine;
use memory::{Error, ErrorKind};
use proto::{Expiry, Health, Phase};

use super::slab::Id;
use super::state::State;
use crate::wire::Control;

impl State {
    pub fn run_timers(&mut self, now: Instant) {
        if self.next_deadline.take_if(|due| *due <= now).is_some() {
            let drain_timeout = self.settings.drain_timeout;
            for id in (self.operations).select(|it| it.life.due(drain_timeout).is_some()) {
                self.expire(id, now);
            }
            self.reap_listeners(now);
            for id in self.connections.select(|it| !it.ending.cut_short) {
                match self.connections[id].life.deadline() {
                    Some(deadline) if deadline <= now => self.give_up_draining(id),
                    later => self.wake_at(later),
                }
            }
        }
        if now >= self.last_tick + self.settings.heartbeat.period() {
            self.last_tick = now;
            self.watch_fetches(now);
            let mut cursor = 0;
            while let Some(id) = self.connections.next_id(&mut cursor) {
                let connection = &self.connections[id];
                let ending = &connection.ending;
                let lingers = ending.linger_until.is_some() && connection.endpoint.is_some();
                if lingers || (connection.life.error().is_some() && ending.closer.is_none()) {
                    self.run_closer(id);
                }
                self.confirm_writes(id);
                self.keepalive(id, now);
            }
        }
    }

    fn expire(&mut self, id: Id, now: Instant) {
        let Some(entry) = self.operations.get_mut(id) else {
            return;
        };
        let bytes = entry.bytes;
        match entry.life.expire(now, self.settings.drain_timeout) {
            None => return self.set_timer(id),
            Some(Expiry::Slow(waited)) => {
                self.log(move || tracing::warn!(bytes, ?waited, "an operation is still draining"));
                return self.set_timer(id);
            }
            Some(Expiry::TimedOut) => {
                let text = "the operation's deadline passed";
                self.fail(id, Error::new(ErrorKind::TimedOut, text));
            }
            // Calling it off would lose a message or a put, and a later flush would succeed.
            Some(Expiry::Overdue(waited)) => self
                .log(move || tracing::warn!(bytes, ?waited, "an operation did not drain in time")),
        }
        if let Some(entry) = self.operations.get_mut(id)
            && !entry.life.is_settled()
            && entry.held.is_none()
        {
            entry.held = Some(self.quarantine.hold_silently(bytes));
            self.log(move || Quarantine::log_held(bytes));
        }
    }

    /// UCX never notices a frozen peer, so a quiet one is asked for a sign of life.
    fn keepalive(&mut self, id: Id, now: Instant) {
        let connection = &mut self.connections[id];
        let connecting = connection.life.phase() == Phase::Connecting;
        if connection.life.has_ended() || (connection.plain && !connecting) {
            return;
        }
        let limit = self.settings.heartbeat.limit;
        let receiving = mem::take(&mut connection.receiving);
        match connection.liveness.tick(now) {
            Health::Lost if connecting => {
                let text = format!(
                    "the peer did not answer the connection in {limit:?}; a plain UCX program \
                     needs one of the methods for plain peers"
                );
                self.fail_connection(id, Error::new(ErrorKind::TimedOut, text));
            }
            Health::Lost => {
                let text = format!("the peer has not answered heartbeats for {limit:?}");
                self.fail_connection(id, Error::new(ErrorKind::PeerLost, text));
            }
            _ if connecting => {}
            Health::Quiet => self.send_control(id, Control::Ping, &[]),
            Health::Alive if receiving => self.send_control(id, Control::Pong, &[]),
            Health::Alive => {}
        }
    }
}
