use std::mem;
use std::time::Instant;

/// Where a connection is in its life. It only moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The peer has not answered.
    Connecting,
    /// It has.
    Open,
    /// It takes no new work, and is finishing the old.
    Draining,
    /// Its operations have failed, and what they used is yet to be released.
    Ended,
    /// The native library has let go of it.
    Closed,
}

/// A connection's life.
#[derive(Debug)]
pub struct Connection<E> {
    phase: Phase,
    error: Option<E>,
    undelivered: Option<E>,
    deadline: Option<Instant>,
    has_opened: bool,
    has_said_goodbye: bool,
}

impl<E> Default for Connection<E> {
    fn default() -> Self {
        Self {
            phase: Phase::Connecting,
            error: None,
            undelivered: None,
            deadline: None,
            has_opened: false,
            has_said_goodbye: false,
        }
    }
}

impl<E> Connection<E> {
    /// Where it is.
    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Whether its operations have been failed.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.phase >= Phase::Ended
    }

    /// Why it takes no new work: the first thing that went wrong, or its close.
    #[inline]
    pub fn error(&self) -> Option<&E> {
        self.error.as_ref()
    }

    /// The peer has answered, which may be after this side has begun to close.
    pub fn open(&mut self) {
        self.has_opened = true;
        self.phase = self.phase.max(Phase::Open);
    }

    /// Whether the peer has ever answered.
    pub fn has_opened(&self) -> bool {
        self.has_opened
    }

    /// Refuses new work, and gives the old until the earliest `deadline` so far.
    pub fn drain(&mut self, error: E, deadline: Option<Instant>) {
        self.error.get_or_insert(error);
        self.phase = self.phase.max(Phase::Draining);
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }

    /// When draining is given up, unless it has closed by then.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| self.phase != Phase::Closed)
    }

    /// Ends it, and says whether that is news. If so, the engine fails every operation on it.
    pub fn fail(&mut self, error: E) -> bool {
        self.error.get_or_insert(error);
        let ended = self.phase.max(Phase::Ended);
        mem::replace(&mut self.phase, ended) < Phase::Ended
    }

    /// A message or write has failed with nobody to see it, so closing must not succeed.
    pub fn lose(&mut self, error: E) {
        self.undelivered.get_or_insert(error);
    }

    /// The first such error.
    pub fn undelivered(&self) -> Option<&E> {
        self.undelivered.as_ref()
    }

    /// Says whether to send the goodbye, which is once. Nothing of this side's follows it.
    pub fn say_goodbye(&mut self) -> bool {
        !mem::replace(&mut self.has_said_goodbye, true)
    }

    /// Whether the goodbye has been sent.
    pub fn has_said_goodbye(&self) -> bool {
        self.has_said_goodbye
    }

    /// The native library has let go of it.
    pub fn close(&mut self) {
        self.phase = Phase::Closed;
    }
}
