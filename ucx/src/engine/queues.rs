//! What fences and streams keep in a worker's state.

use std::collections::VecDeque;
use std::task::Waker;

use super::slab::{Id, Map};

pub(crate) type Fences = Map<Id, FenceQueue>;

/// The operations with a key on one connection. While nothing is `held`, they are not counted.
#[derive(Default)]
pub(crate) struct FenceQueue {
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
    pub handle: StreamOwnership,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum StreamOwnership {
    #[default]
    Unclaimed,
    Held,
    Dropped,
}
