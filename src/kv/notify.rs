//! Small messages about a request: notifications and aborts.

use std::sync::Arc;
use std::time::Duration;

use super::Running;
use super::limits::{MAX_EARLY_NOTIFICATIONS, at_most};
use super::message::{Message, Purpose};
use super::node::Owner;
use super::notification_queue::Notification;
use super::peer::Peer;
use crate::Result;

/// A notification or an abort on its way. It resolves when the peer has it.
#[derive(Debug)]
#[must_use = "nothing is sent until this is awaited"]
pub struct Signal {
    peer: Peer,
    key: String,
    purpose: Purpose,
    timeout: Duration,
}

/// A wait for notifications. See [`Exchange::notifications`](super::Exchange::notifications).
#[must_use = "nothing is awaited until this is"]
pub struct Notifications {
    node: Arc<Owner>,
    key: String,
    count: usize,
    timeout: Duration,
}

impl Peer {
    /// Sends `data` to whoever [awaits](super::Exchange::notifications) `key` there, now or
    /// within the peer's lease time. While the peer has no room for early notifications, this waits.
    /// Notifications have no order.
    ///
    /// If the future is dropped or fails, the notification may or may not have arrived.
    pub fn notify(&self, key: &str, data: impl Into<Vec<u8>>) -> Signal {
        self.signal(key, Purpose::Notify(data.into()))
    }

    /// [Aborts](super::Exchange::abort) the request `key` on this side, and then at the peer.
    pub fn abort(&self, key: &str) -> Signal {
        self.signal(key, Purpose::Abort)
    }

    fn signal(&self, key: &str, purpose: Purpose) -> Signal {
        Signal {
            peer: self.clone(),
            key: key.into(),
            purpose,
            timeout: self.node.settings.timeout,
        }
    }
}

impl Signal {
    /// Replaces the exchange's [timeout](super::ExchangeBuilder::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

impl IntoFuture for Signal {
    type Output = Result<()>;
    type IntoFuture = Running<Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self {
            peer,
            key,
            purpose,
            timeout,
        } = self;
        Box::pin(async move {
            purpose.check(&key)?;
            if matches!(purpose, Purpose::Abort) {
                peer.node.requests.abort(&key)?;
            }
            let work = async {
                let link = peer.link().await;
                link.ask(&key, purpose, Message::end).await.map(drop)
            };
            peer.node
                .within(
                    timeout,
                    || format!("{} did not take a message about {key:?}", peer.describe()),
                    work,
                )
                .await
        })
    }
}

impl Notifications {
    pub(super) fn new(node: &Arc<Owner>, key: &str, count: usize) -> Self {
        Self {
            node: node.clone(),
            key: key.into(),
            count,
            timeout: node.settings.timeout,
        }
    }

    /// Replaces the exchange's [timeout](super::ExchangeBuilder::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

impl IntoFuture for Notifications {
    type Output = Result<Vec<Notification>>;
    type IntoFuture = Running<Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self {
            node,
            key,
            count,
            timeout,
        } = self;
        Box::pin(async move {
            at_most(
                "the number of notifications",
                count,
                MAX_EARLY_NOTIFICATIONS,
            )?;
            let request = node.requests.enter(&key)?;
            let work =
                request.unless_aborted(async { Ok(node.notifications.take(&key, count).await) });
            node.within(
                timeout,
                || format!("{count} notifications for {key:?} did not arrive"),
                work,
            )
            .await
        })
    }
}

memory::impl_debug!(Notifications, |it| key = it.key, count = it.count);
