//! Deadlines, the drain's clock and heartbeats. The driver keeps them, so they need no runtime.

use std::mem;
use std::time::{Duration, Instant};

use memory::engine::Quarantine;
use memory::{Error, ErrorKind};

use super::records::Phase;
use super::slab::Id;
use super::state::{Entry, State};
use crate::wire::Control;

const TICK: Duration = Duration::from_millis(100);
const DRAIN_WARNING: Duration = Duration::from_secs(5);

impl State {
    /// The longest that the driver sleeps.
    pub fn tick_period(&self) -> Duration {
        (self.settings.heartbeat_interval / 2).clamp(Duration::from_millis(1), TICK)
    }

    /// When [`run_timers`](Self::run_timers) next has something to do.
    pub fn next_timer(&self) -> Instant {
        let tick = self.last_tick + self.tick_period();
        self.next_deadline
            .map_or(tick, |deadline| deadline.min(tick))
    }

    pub fn set_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        self.operations[id].deadline = deadline;
        self.wake_at(deadline);
    }

    /// Makes the timers run no later than `deadline`.
    pub fn wake_at(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = deadline
            && self.next_deadline.is_none_or(|next| deadline < next)
        {
            self.wake_driver |= deadline < self.next_timer();
            self.next_deadline = Some(deadline);
        }
    }

    /// The next time to warn about, or quarantine, an operation that is draining.
    pub fn set_drain_deadline(&mut self, id: Id, now: Instant) {
        let since = self.operations[id].draining_since.unwrap_or(now);
        let warning = now + DRAIN_WARNING;
        let limit = since.checked_add(self.settings.drain_timeout);
        self.set_deadline(id, Some(limit.map_or(warning, |limit| limit.min(warning))));
    }

    pub fn run_timers(&mut self, now: Instant) {
        if now < self.next_timer() {
            return;
        }
        if self
            .next_deadline
            .take_if(|deadline| *deadline <= now)
            .is_some()
        {
            let mut cursor = 0;
            while let Some(id) = self.operations.next_id(&mut cursor) {
                match self.operations[id].deadline {
                    Some(deadline) if deadline <= now => self.expire(id, now),
                    later => self.wake_at(later),
                }
            }
            self.reap_listeners(now);
            let mut cursor = 0;
            while let Some(id) = self.connections.next_id(&mut cursor) {
                match self.connections[id].close_by {
                    Some(deadline) if deadline <= now => self.give_up_draining(id),
                    later => self.wake_at(later),
                }
            }
        }
        let (period, elapsed) = (self.tick_period(), now - self.last_tick);
        if elapsed >= period {
            self.last_tick = now;
            self.watch_fetches(now);
            let mut cursor = 0;
            while let Some(id) = self.connections.next_id(&mut cursor) {
                let connection = &self.connections[id];
                let lingers = connection.linger_until.is_some() && connection.endpoint.is_some();
                if lingers || (connection.error.is_some() && connection.closer.is_none()) {
                    self.run_closer(id);
                }
                self.confirm_writes(id);
                // Time that this process spent stopped or starved is not the peer's silence.
                self.keepalive(id, elapsed.min(period * 2));
            }
        }
    }

    fn expire(&mut self, id: Id, now: Instant) {
        let Entry {
            bytes,
            draining_since,
            ..
        } = self.operations[id];
        match draining_since.map(|since| now - since) {
            None => self.fail(
                id,
                Error::new(ErrorKind::TimedOut, "the operation's deadline passed"),
            ),
            Some(waited) if waited < self.settings.drain_timeout => {
                self.log(move || tracing::warn!(bytes, ?waited, "an operation is still draining"));
                return self.set_drain_deadline(id, now);
            }
            // Calling it off would lose a message or a put, and a later flush would succeed.
            Some(waited) => self
                .log(move || tracing::warn!(bytes, ?waited, "an operation did not drain in time")),
        }
        if let Some(entry) = self.operations.get_mut(id).filter(|entry| !entry.settled) {
            entry.deadline = None;
            if entry.held.is_none() {
                entry.held = Some(self.quarantine.hold_silently(bytes));
                self.log(move || Quarantine::log_held(bytes));
            }
        }
    }

    /// UCX never notices a frozen peer, so a quiet one is asked for a sign of life.
    fn keepalive(&mut self, id: Id, elapsed: Duration) {
        let connection = &mut self.connections[id];
        let connecting = connection.phase == Phase::Connecting;
        if connection.phase >= Phase::Ended || (connection.plain && !connecting) {
            return;
        }
        if mem::take(&mut connection.heard) {
            connection.silence = Duration::ZERO;
            connection.pinged = false;
            if mem::take(&mut connection.receiving) && !connecting {
                self.send_control(id, Control::Pong, &[]);
            }
            return;
        }
        connection.silence += elapsed;
        let limit = self.settings.heartbeat_limit;
        if connection.silence >= limit {
            let error = if connecting {
                let text = format!(
                    "the peer did not answer the connection in {limit:?}; a plain UCX program \
                     needs one of the methods for plain peers"
                );
                Error::new(ErrorKind::TimedOut, text)
            } else {
                let text = format!("the peer has not answered heartbeats for {limit:?}");
                Error::new(ErrorKind::PeerLost, text)
            };
            self.fail_connection(id, error);
        } else if connection.silence >= self.settings.heartbeat_interval
            && !connecting
            && !mem::replace(&mut connection.pinged, true)
        {
            self.send_control(id, Control::Ping, &[]);
        }
    }
}
