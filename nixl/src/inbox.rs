//! The bounded queue of notifications that have arrived.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;

use crate::connection_info::ConnectionInfo;

/// The cost that one peer may have sent and not seen consumed.
pub(crate) const WINDOW: u64 = 4 << 20;
/// The cost of everything in the queue. Only plain NIXL agents, which know no window, and very
/// many peers can reach it.
const LIMIT: u64 = 256 << 20;
pub(crate) const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Arrival {
    pub(crate) sender: Sender,
    pub(crate) bytes: Bytes,
}

#[derive(Clone, Debug)]
pub(crate) enum Sender {
    Connected(Arc<ConnectionInfo>),
    /// Its name, and the connection that this side has made to a plain agent of that name.
    Plain(String, Option<Arc<ConnectionInfo>>),
}

#[derive(Default)]
pub(crate) struct Inbox {
    queue: VecDeque<Arrival>,
    cost: u64,
    pub(crate) dropped: u64,
    pub(crate) closed: bool,
    /// Each waiting stream's number and task.
    pub(crate) waiters: Vec<(u64, Waker)>,
}

/// What a notification of `len` bytes counts for, so that empty ones are bounded too.
pub(crate) fn cost(len: usize) -> u64 {
    len as u64 + 256
}

impl Inbox {
    /// Queues the notification, or drops and counts it if the queue is full.
    pub(crate) fn push(&mut self, notification: Arrival) -> bool {
        if self.cost >= LIMIT {
            self.dropped += 1;
            return false;
        }
        self.cost += cost(notification.bytes.len());
        self.queue.push_back(notification);
        true
    }

    pub(crate) fn forget_waiter(&mut self, stream: u64) -> Option<Waker> {
        let index = self.waiters.iter().position(|(id, _)| *id == stream)?;
        Some(self.waiters.swap_remove(index).1)
    }

    pub(crate) fn pop(&mut self) -> Option<Arrival> {
        let notification = self.queue.pop_front()?;
        self.cost -= cost(notification.bytes.len());
        Some(notification)
    }
}
