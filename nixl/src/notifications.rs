//! The stream of notifications.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

use futures_core::Stream;
use memory::engine::lock;

use crate::inbox::{Notification, Sender, WINDOW, cost};
use crate::queues::{Command, Queues};

/// A peer is told of room each time this much has been consumed.
const CREDIT_STEP: u64 = WINDOW / 4;

/// The notifications that an agent receives, in each sender's order. It ends with the agent.
///
/// The queue is bounded. A peer of this crate waits when 4 MiB of its own are unconsumed. Past
/// 256 MiB in all, arrivals are [dropped and counted](crate::Agent::dropped_notifications), and a
/// sender of this crate is disconnected so that it knows.
pub struct Notifications {
    queues: Arc<Queues>,
    id: u64,
}

impl Notifications {
    pub(crate) fn new(queues: Arc<Queues>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            queues,
            id: NEXT_ID.fetch_add(1, Relaxed),
        }
    }

    /// The next notification, or `None` once the agent has stopped and the queue is empty.
    ///
    /// # Cancel safety
    ///
    /// A notification leaves the queue only as the future resolves, so dropping it loses none.
    pub async fn receive(&mut self) -> Option<Notification> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// The next notification, if one has arrived.
    pub fn try_receive(&mut self) -> Option<Notification> {
        let notification = lock(&self.queues.inbox).pop();
        notification.inspect(|notification| self.consume(notification))
    }

    fn consume(&self, notification: &Notification) {
        if let Sender::Connected(connection) = &notification.sender {
            let cost = cost(notification.bytes.len());
            let before = connection.consumed.fetch_add(cost, Relaxed);
            if before / CREDIT_STEP != (before + cost) / CREDIT_STEP {
                self.queues.push(Command::Credit(connection.id));
            }
        }
    }
}

impl Stream for Notifications {
    type Item = Notification;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Notification>> {
        let waker = context.waker().clone();
        let mut inbox = lock(&self.queues.inbox);
        let next = inbox.pop();
        if next.is_some() || inbox.closed {
            drop(inbox);
            return Poll::Ready(next.inspect(|notification| self.consume(notification)));
        }
        let replaced = inbox.forget_waiter(self.id);
        inbox.waiters.push((self.id, waker));
        drop((inbox, replaced));
        self.queues.wanted.store(true, Relaxed);
        if self.queues.caller_polling.load(Relaxed) {
            self.queues.wakeup.wake();
        }
        Poll::Pending
    }
}

impl Drop for Notifications {
    fn drop(&mut self) {
        let waker = lock(&self.queues.inbox).forget_waiter(self.id);
        drop(waker);
    }
}

memory::impl_debug!(Notifications);
