//! What a worker knows about a listener and its connection requests.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::slab::Id;
use crate::native::{self, ConnectionRequest};

pub(crate) struct Listener {
    pub native: native::Listener,
    /// Requests that no `accept` has taken.
    pub queue: VecDeque<Id>,
    pub unanswered: usize,
    /// Once it has been closed: when to try to destroy it, and how long the last wait was.
    pub retired: Option<(Instant, Duration)>,
}

pub(crate) struct Request {
    pub listener: Id,
    pub native: ConnectionRequest,
}
