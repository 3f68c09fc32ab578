//! Notifications that wait for whoever asks for their key.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

use super::board::{Board, OnDrop};
use super::limits::MAX_EARLY_NOTIFICATIONS;
use super::link::Call;
use super::observe;

/// A message that a peer [sent](super::Peer::notify) under a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    sender: String,
    data: Vec<u8>,
}

pub(super) struct Mailbox {
    board: Board<Tray>,
    room: Semaphore,
}

#[derive(Default)]
struct Tray {
    /// Dropping a letter's sender ends the task that keeps it.
    letters: VecDeque<(Notification, oneshot::Sender<()>)>,
    /// Letters that have been admitted, and whose confirmation has not left yet.
    arriving: usize,
    wanted: usize,
    /// How many waits there have been.
    asks: u64,
}

impl Notification {
    /// The sender's name.
    pub fn sender(&self) -> &str {
        &self.sender
    }

    /// What it sent.
    pub fn data(&self) -> &[u8] {
        &self.data
    }
}

impl Tray {
    fn lacks_letters(&self) -> bool {
        self.letters.len() + self.arriving < self.wanted
    }
}

impl Mailbox {
    pub fn new() -> Self {
        Self {
            board: Board::new(),
            room: Semaphore::new(MAX_EARLY_NOTIFICATIONS),
        }
    }

    /// Accepts a notification when there is room or it is awaited, and keeps it until it is taken
    /// or nobody has asked for its key for `life`.
    pub async fn keep(&self, mut call: Call, key: &str, data: Vec<u8>, life: Duration) {
        let tray = self.board.enter(key);
        let awaited = async {
            loop {
                tray.until(|tray| tray.lacks_letters().then_some(())).await;
                if tray
                    .update(|tray| tray.lacks_letters().then(|| tray.arriving += 1))
                    .is_some()
                {
                    break;
                }
            }
        };
        let admitted = call.park(async {
            tokio::select! {
                biased;
                () = awaited => Ok(None),
                room = self.room.acquire() => {
                    tray.update(|tray| tray.arriving += 1);
                    Ok(room.ok())
                }
            }
        });
        let _room = match admitted.await {
            Ok(room) => room,
            Err(error) => return drop(call.refuse(error)),
        };
        let (sender, mut taken) = oneshot::channel();
        let letter = Notification {
            sender: call.link().peer.name.clone(),
            data,
        };
        call.confirm().await;
        let mut asks = tray.update(|tray| {
            tray.arriving -= 1;
            tray.letters.push_back((letter, sender));
            tray.asks
        });

        while tokio::time::timeout(life, &mut taken).await.is_err() {
            let expired = tray.update(|tray| {
                // A letter far back in a queue that is being worked through has not been forgotten.
                let expired =
                    std::mem::replace(&mut asks, tray.asks) == tray.asks && tray.wanted == 0;
                if expired {
                    taken.close();
                    tray.letters.retain(|(_, sender)| !sender.is_closed());
                }
                expired
            });
            if expired {
                tracing::warn!(
                    key,
                    "dropped a notification that nobody asked for in {life:?}"
                );
                return observe::notification_expired();
            }
        }
    }

    /// Takes `count` notifications in one step, so a wait that is given up takes none.
    pub async fn take(&self, key: &str, count: usize) -> Vec<Notification> {
        let tray = self.board.enter(key);
        tray.update(|tray| {
            tray.wanted += count;
            tray.asks += 1;
        });
        let waiting = OnDrop(|| tray.update(|tray| tray.wanted -= count));
        loop {
            tray.until(|tray| (tray.letters.len() >= count).then_some(()))
                .await;
            let taken = tray.update(|tray| {
                (tray.letters.len() >= count).then(|| {
                    // In the same step, or a full mailbox would admit as many again meanwhile.
                    tray.wanted -= count;
                    tray.letters
                        .drain(..count)
                        .map(|(letter, _)| letter)
                        .collect()
                })
            });
            if let Some(letters) = taken {
                std::mem::forget(waiting);
                return letters;
            }
        }
    }
}
