//! Notifications that wait for whoever asks for their key.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

use super::limits::MAX_EARLY_NOTIFICATIONS;
use super::link::Call;
use super::observe;
use super::progress::enumerate;
use super::watch_map::{OnDrop, WatchMap};

/// A message that a peer [sent](super::Peer::notify) under a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    sender: String,
    pub(super) incarnation: u64,
    data: Vec<u8>,
}

pub(super) struct NotificationQueue {
    queues: WatchMap<KeyQueue>,
    room: Semaphore,
}

#[derive(Default)]
struct KeyQueue {
    /// Dropping a notification's sender ends the task that keeps it.
    kept: VecDeque<(Notification, oneshot::Sender<()>)>,
    /// Notifications that have been admitted, and whose confirmation has not left yet.
    arriving: usize,
    wanted: usize,
    /// How many waits there have been.
    asks: u64,
}

impl Notification {
    /// The sender's name. To answer it, see [`Exchange::sender`](super::Exchange::sender).
    pub fn sender(&self) -> &str {
        &self.sender
    }

    /// What it sent.
    pub fn data(&self) -> &[u8] {
        &self.data
    }
}

impl KeyQueue {
    fn is_wanted(&self) -> bool {
        self.kept.len() + self.arriving < self.wanted
    }
}

impl NotificationQueue {
    pub fn new() -> Self {
        Self {
            queues: WatchMap::default(),
            room: Semaphore::new(MAX_EARLY_NOTIFICATIONS),
        }
    }

    /// Accepts a notification when there is room or it is awaited, and keeps it until it is taken
    /// or nobody has asked for its key for `lifetime`.
    pub async fn keep(&self, mut call: Call, key: &str, data: Vec<u8>, lifetime: Duration) {
        let queue = self.queues.enter(key);
        let awaited = queue.update_when(KeyQueue::is_wanted, |queue| queue.arriving += 1);
        let admitted = call.park(async {
            tokio::select! {
                biased;
                () = awaited => Ok(None),
                room = self.room.acquire() => {
                    queue.update(|queue| queue.arriving += 1);
                    Ok(room.ok())
                }
            }
        });
        let _room = match admitted.await {
            Ok(room) => room,
            Err(error) => return drop(call.refuse(error)),
        };
        let (sender, mut taken) = oneshot::channel();
        let notification = Notification {
            sender: call.link().peer.name.clone(),
            incarnation: call.link().incarnation,
            data,
        };
        call.confirm().await;
        let mut asks = queue.update(|queue| {
            queue.arriving -= 1;
            queue.kept.push_back((notification, sender));
            queue.asks
        });

        while tokio::time::timeout(lifetime, &mut taken).await.is_err() {
            let expired = queue.update(|queue| {
                // A notification far back in a queue that is being worked through has not been forgotten.
                let expired =
                    std::mem::replace(&mut asks, queue.asks) == queue.asks && queue.wanted == 0;
                if expired {
                    taken.close();
                    queue.kept.retain(|(_, sender)| !sender.is_closed());
                }
                expired
            });
            if expired {
                tracing::warn!(
                    key,
                    "dropped a notification that nobody asked for in {lifetime:?}"
                );
                return observe::notification_expired();
            }
        }
    }

    /// Describes what a wait for `count` notifications lacks, whenever it is called.
    pub fn describe(&self, key: &str, count: usize) -> impl Fn() -> String + use<> {
        let queue = self.queues.enter(key);
        move || {
            queue.read(|KeyQueue { kept, .. }| {
                let senders = enumerate(kept.iter(), |(it, _)| format!("{:?}", it.sender));
                match kept.len() {
                    0 => "the first notification".into(),
                    have => format!(
                        "{} more after those of {senders}",
                        count.saturating_sub(have)
                    ),
                }
            })
        }
    }

    /// Takes `count` notifications in one step, so a wait that is given up takes none.
    pub async fn take(&self, key: &str, count: usize) -> Vec<Notification> {
        let queue = self.queues.enter(key);
        queue.update(|queue| {
            queue.wanted += count;
            queue.asks += 1;
        });
        let waiting = OnDrop(|| queue.update(|queue| queue.wanted -= count));
        let has_enough = |queue: &KeyQueue| queue.kept.len() >= count;
        let take = |queue: &mut KeyQueue| {
            // In the same step, or a full queue would admit as many again meanwhile.
            queue.wanted -= count;
            let taken = queue.kept.drain(..count);
            taken.map(|(notification, _)| notification).collect()
        };
        let notifications = queue.update_when(has_enough, take).await;
        std::mem::forget(waiting);
        notifications
    }
}
