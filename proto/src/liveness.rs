use std::time::{Duration, Instant};

/// After how much silence a peer is asked for a sign of life, and after how much it is lost.
#[derive(Clone, Copy, Debug)]
pub struct Heartbeat {
    /// The first of the two.
    pub interval: Duration,
    /// The second.
    pub limit: Duration,
}

/// How long a peer has been silent.
#[derive(Debug)]
pub struct Liveness {
    heartbeat: Heartbeat,
    period: Duration,
    last_tick: Instant,
    /// `None` if the peer has been heard since the last tick.
    silence: Option<Duration>,
}

/// What a tick has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Nothing is due.
    Alive,
    /// The silence has just reached the interval.
    Quiet,
    /// It has reached the limit.
    Lost,
}

impl Heartbeat {
    /// One second and ten.
    pub const DEFAULT: Self = Self {
        interval: Duration::from_secs(1),
        limit: Duration::from_secs(10),
    };

    /// Says what is wrong with the two, if anything. `Duration::MAX` turns either off.
    pub fn check(self) -> Result<(), &'static str> {
        if self.interval.is_zero() || (self.interval >= self.limit && self.limit != Duration::MAX) {
            return Err("the heartbeat's interval must be above zero and below its limit");
        }
        Ok(())
    }

    /// A time between ticks that is fine enough for the interval.
    pub fn period(self) -> Duration {
        (self.interval / 2).clamp(Duration::from_millis(1), Duration::from_millis(100))
    }
}

impl Liveness {
    /// Starts the count at `now`. Ticks are to come every `period`, or sooner.
    pub fn new(heartbeat: Heartbeat, period: Duration, now: Instant) -> Self {
        Self {
            heartbeat,
            period,
            last_tick: now,
            silence: Some(Duration::ZERO),
        }
    }

    /// Takes a sign of life, which moving bytes are too.
    #[inline]
    pub fn hear(&mut self) {
        self.silence = None;
    }

    /// Whether there has been one since the last tick.
    pub fn has_heard(&self) -> bool {
        self.silence.is_none()
    }

    /// Counts the time since the last tick.
    pub fn tick(&mut self, now: Instant) -> Health {
        // A tick that is late shows that this process was frozen or starved, and not the peer.
        let step = (now - self.last_tick).min(self.period.saturating_mul(2));
        self.last_tick = now;
        let before = self.silence.unwrap_or_default();
        let after = *(self.silence).insert(self.silence.map_or(before, |_| before + step));
        if after >= self.heartbeat.limit {
            Health::Lost
        } else if before < self.heartbeat.interval && self.heartbeat.interval <= after {
            Health::Quiet
        } else {
            Health::Alive
        }
    }
}
