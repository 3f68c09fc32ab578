//! What fences, streams and tagged receives keep in a worker's state.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use super::slab::{Id, Map};

pub(crate) type Fences = Map<Id, Line>;

/// The operations with a key on one connection. While nothing is `held`, they are not counted.
#[derive(Default)]
pub(crate) struct Line {
    /// Those that are before the first fence.
    pub running: usize,
    /// Operations, and `None` for a fence, which is what it starts with.
    pub held: VecDeque<Option<Id>>,
}

pub(crate) type Streams = Map<Id, Pipe>;

#[derive(Default)]
pub(crate) struct Pipe {
    pub inbound: VecDeque<u8>,
    /// Bytes read that the peer has not been told of.
    pub read: usize,
    /// Bytes written that count against the window.
    pub written: usize,
    pub peer_ended: bool,
    pub ended: bool,
    pub handle: Tenure,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Tenure {
    #[default]
    Unclaimed,
    Held,
    Dropped,
}

/// Which messages are wanted, and the endpoint whose end fails the wait.
#[derive(Clone, Copy, Default)]
pub(crate) struct Filter {
    pub tag: u64,
    pub mask: u64,
    pub endpoint: Option<Id>,
}

#[derive(Default)]
pub(crate) struct Tags {
    /// The operations that wait to see a message before they act, oldest first.
    pub probes: Vec<(Id, Filter)>,
    pub posted: u64,
    /// A peer has been lost, so part of a message may be queued.
    pub wary: bool,
    pub audit_at: Option<Instant>,
    /// Receives that may have part of a lost peer's message, and when to give up on each.
    pub doubtful: Vec<(Id, Instant)>,
}
