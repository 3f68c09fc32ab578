//! The stream of notifications.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_core::Stream;
use memory::engine::lock;
use memory::{Error, ErrorKind, Result};

use crate::connection_info::shut_down;
use crate::driver::Running;
use crate::inbox::{self, Arrival, Sender, WINDOW, cost};
use crate::peer::Peer;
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
    receiver: Arc<Receiver>,
    id: u64,
}

/// A message from a peer.
#[derive(Clone)]
pub struct Notification {
    arrival: Arrival,
    receiver: Arc<Receiver>,
}

/// What a `Peer` needs of the agent, which no stream or notification keeps running.
struct Receiver {
    running: Weak<Running>,
    backend: String,
}

impl Notification {
    /// The largest notification that can be sent: 1 MiB.
    pub const MAX_BYTES: usize = inbox::MAX_BYTES;

    /// The name of the agent that sent it.
    pub fn sender(&self) -> &str {
        match &self.arrival.sender {
            Sender::Connected(connection) => &connection.name,
            Sender::Plain(name, _) => name,
        }
    }

    /// The sender's [`incarnation`](crate::Metadata::incarnation), unless it is a plain NIXL agent.
    pub fn incarnation(&self) -> Option<u64> {
        match &self.arrival.sender {
            Sender::Connected(connection) => connection.incarnation,
            Sender::Plain(..) => None,
        }
    }

    /// The connection that it came on, to reply or to transfer with. Dropping this handle leaves the
    /// connection open. If that has ended, its calls give the error, and reach no later incarnation.
    ///
    /// A plain NIXL agent sends only its name. Its peer is the newest connection that
    /// [`connect_raw`](crate::Agent::connect_raw) had made to that name when the notification
    /// arrived, and with none this is `NotFound`.
    pub fn peer(&self) -> Result<Peer> {
        let (Sender::Connected(connection) | Sender::Plain(_, Some(connection))) =
            &self.arrival.sender
        else {
            let text = "a plain NIXL agent sends no address: connect to it with its metadata";
            return Err(Error::new(ErrorKind::NotFound, text).with_peer(self.sender()));
        };
        let running = self.receiver.running.upgrade().ok_or_else(shut_down)?;
        let backend = self.receiver.backend.clone();
        Ok(Peer::new(running, connection.clone(), None, backend))
    }

    /// The message.
    pub fn data(&self) -> &[u8] {
        &self.arrival.bytes
    }

    /// The message, without a copy.
    pub fn into_bytes(self) -> Bytes {
        self.arrival.bytes
    }
}

impl Notifications {
    pub(crate) fn new(running: &Arc<Running>, backend: String) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            queues: running.queues.clone(),
            receiver: Arc::new(Receiver {
                running: Arc::downgrade(running),
                backend,
            }),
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
        let arrival = lock(&self.queues.inbox).pop();
        arrival.map(|arrival| self.consume(arrival))
    }

    fn consume(&self, arrival: Arrival) -> Notification {
        if let Sender::Connected(connection) = &arrival.sender {
            let cost = cost(arrival.bytes.len());
            let before = connection.consumed.fetch_add(cost, Relaxed);
            if before / CREDIT_STEP != (before + cost) / CREDIT_STEP {
                self.queues.push(Command::Credit(connection.id));
            }
        }
        let receiver = self.receiver.clone();
        Notification { arrival, receiver }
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
            return Poll::Ready(next.map(|arrival| self.consume(arrival)));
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

memory::impl_debug!(
    Notification,
    |it| sender = it.sender(),
    data = it.arrival.bytes
);
