//! Small messages about a request: notifications and aborts.

use std::time::Duration;

use super::limits::{MAX_EARLY_NOTIFICATIONS, at_most};
use super::message::{Message, Purpose};
use super::notification_queue::Notification;
use super::operation::{Scope, operation};
use super::peer::Peer;
use super::snapshot::OperationKind;
use crate::Result;

/// A notification or an abort on its way. It resolves when the peer has it.
#[must_use = "nothing is sent until this is awaited"]
pub struct Signal {
    peer: Peer,
    purpose: Purpose,
    scope: Scope,
}

/// A wait for notifications. See [`Exchange::notifications`](super::Exchange::notifications).
#[must_use = "nothing is awaited until this is"]
pub struct Notifications {
    pub(super) scope: Scope,
    pub(super) count: usize,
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
            purpose,
            scope: Scope::new(&self.node, OperationKind::Signal, key),
        }
    }
}

impl Signal {
    /// Replaces the exchange's [timeout](super::ExchangeBuilder::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.scope.timeout = timeout;
        self
    }

    async fn run(self) -> Result<()> {
        let (scope @ Scope { node, key, .. }, peer) = (&self.scope, &self.peer);
        self.purpose.check(key)?;
        let _listed = scope.list(0);
        let work = async {
            if matches!(self.purpose, Purpose::Abort) {
                node.requests.abort(key)?;
            }
            let link = scope.link(peer).await?;
            let to = link.clone();
            let _waiting =
                (scope.progress).wait(move || format!("the answer of {}", to.describe()));
            link.ask(key, self.purpose, Message::end).await.map(drop)
        };
        let unfinished = || format!("{} did not take a message about {key:?}", peer.describe());
        self.scope.within(unfinished, work).await
    }
}

impl Notifications {
    /// Replaces the exchange's [timeout](super::ExchangeBuilder::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.scope.timeout = timeout;
        self
    }

    async fn run(self) -> Result<Vec<Notification>> {
        let (scope @ Scope { node, key, .. }, count) = (&self.scope, self.count);
        let what = "the number of notifications";
        at_most(what, count, MAX_EARLY_NOTIFICATIONS)?;
        let describe = node.notifications.describe(key, count);
        let _listed = (scope.list(0), scope.progress.wait(describe));
        let work = async { Ok(node.notifications.take(key, count).await) };
        let unfinished = || format!("{count} notifications for {key:?} did not arrive");
        self.scope.run(unfinished, work).await
    }
}

operation!(Signal, scope => Result<()>);
operation!(Notifications, scope => Result<Vec<Notification>>);
memory::impl_debug!(Signal, |it| key = it.scope.key, peer = it.peer);
memory::impl_debug!(Notifications, |it| key = it.scope.key, count = it.count);
