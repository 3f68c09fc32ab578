use std::mem;
use std::time::{Duration, Instant};

const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// An operation's life. Its memory is free again only in the last state.
#[derive(Debug)]
pub struct Operation<E>(State<E>);

#[derive(Debug)]
enum State<E> {
    InFlight {
        deadline: Option<Instant>,
    },
    /// Its future has been dropped, and it goes on.
    Abandoned(Drain),
    Failed(E, Drain),
    /// It has not drained in time.
    Quarantined(Option<E>),
    Settled(Option<E>),
}

#[derive(Clone, Copy, Debug)]
struct Drain {
    since: Instant,
    warnings: u32,
}

/// What the passing of time means for an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// The caller's deadline has passed: fail it.
    TimedOut,
    /// It has been draining for this long.
    Slow(Duration),
    /// The same, and that is past the drain timeout: count its memory as quarantined.
    Overdue(Duration),
}

impl<E> Default for Operation<E> {
    #[inline]
    fn default() -> Self {
        Self(State::InFlight { deadline: None })
    }
}

impl<E> Operation<E> {
    /// Its first error, after which nothing more is posted for it.
    #[inline]
    pub fn error(&self) -> Option<&E> {
        match &self.0 {
            State::InFlight { .. } | State::Abandoned(_) => None,
            State::Failed(error, _) => Some(error),
            State::Quarantined(error) | State::Settled(error) => error.as_ref(),
        }
    }

    /// Whether it is unsettled, has not failed and has its future.
    #[inline]
    pub fn is_in_flight(&self) -> bool {
        matches!(self.0, State::InFlight { .. })
    }

    /// Whether nothing can touch its memory any more.
    #[inline]
    pub fn is_settled(&self) -> bool {
        matches!(self.0, State::Settled(_))
    }

    /// Replaces the deadline, which lasts only while it is in flight.
    pub fn set_deadline(&mut self, new: Option<Instant>) {
        if let State::InFlight { deadline } = &mut self.0 {
            *deadline = new;
        }
    }

    /// Its future has been dropped.
    pub fn abandon(&mut self, now: Instant) {
        if self.is_in_flight() {
            self.0 = State::Abandoned(Drain::new(now));
        }
    }

    /// Gives it `error`, unless it has one or has settled. Says whether it did.
    pub fn fail(&mut self, error: E, now: Instant) -> bool {
        self.0 = match self.0 {
            State::InFlight { .. } => State::Failed(error, Drain::new(now)),
            State::Abandoned(drain) => State::Failed(error, drain),
            State::Quarantined(None) => State::Quarantined(Some(error)),
            _ => return false,
        };
        true
    }

    /// The engine has proved that nothing can touch its memory any more. No timer does that.
    #[inline(always)]
    pub fn settle(&mut self) {
        match self.0 {
            // It holds nothing, and an assignment would still call the destructor.
            State::InFlight { .. } => mem::forget(mem::replace(&mut self.0, State::Settled(None))),
            _ => self.0 = State::Settled(self.take_error()),
        }
    }

    /// When [`expire`](Self::expire) next has something to say.
    pub fn due(&self, drain_timeout: Duration) -> Option<Instant> {
        match self.0 {
            State::InFlight { deadline } => deadline,
            State::Abandoned(drain) | State::Failed(_, drain) => {
                Some(drain.since + (WARNING_INTERVAL * (drain.warnings + 1)).min(drain_timeout))
            }
            State::Quarantined(_) | State::Settled(_) => None,
        }
    }

    /// Takes the time.
    pub fn expire(&mut self, now: Instant, drain_timeout: Duration) -> Option<Expiry> {
        self.due(drain_timeout).filter(|&due| due <= now)?;
        let (State::Abandoned(drain) | State::Failed(_, drain)) = &mut self.0 else {
            return Some(Expiry::TimedOut);
        };
        let waited = now - drain.since;
        if waited < drain_timeout {
            drain.warnings = waited.div_duration_f64(WARNING_INTERVAL) as u32;
            return Some(Expiry::Slow(waited));
        }
        self.0 = State::Quarantined(self.take_error());
        Some(Expiry::Overdue(waited))
    }

    #[cold]
    fn take_error(&mut self) -> Option<E> {
        match mem::replace(&mut self.0, State::Settled(None)) {
            State::Failed(error, _) => Some(error),
            State::Quarantined(error) | State::Settled(error) => error,
            State::InFlight { .. } | State::Abandoned(_) => None,
        }
    }
}

impl Drain {
    fn new(since: Instant) -> Self {
        Self { since, warnings: 0 }
    }
}
