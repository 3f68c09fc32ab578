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
    peer: String,
    payload: Vec<u8>,
}

pub(super) struct Mailbox {
    board: Board<Tray>,
    room: Semaphore,
}

#[derive(Default)]
struct Tray {
    /// Dropping a letter's sender ends the task that keeps it.
    letters: VecDeque<(Notification, oneshot::Sender<()>)>,
    wanted: usize,
}

impl Notification {
    /// The sender's name.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// What it sent.
    pub fn payload(&self) -> &[u8] {
        &self.payload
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
    /// or nobody has asked for it for `life`.
    pub async fn keep(&self, mut call: Call, key: &str, payload: Vec<u8>, life: Duration) {
        let tray = self.board.enter(key);
        let admitted = call.during(async {
            tokio::select! {
                biased;
                () = tray.until(|tray| (tray.letters.len() < tray.wanted).then_some(())) => Ok(None),
                room = self.room.acquire() => Ok(room.ok()),
            }
        });
        let Ok(_room) = admitted.await else { return };
        let (sender, mut taken) = oneshot::channel();
        let letter = Notification {
            peer: call.link().peer.name.clone(),
            payload,
        };
        call.confirm().await;
        tray.update(|tray| tray.letters.push_back((letter, sender)));

        while tokio::time::timeout(life, &mut taken).await.is_err() {
            let expired = tray.update(|tray| {
                if tray.wanted == 0 {
                    taken.close();
                    tray.letters.retain(|(_, sender)| !sender.is_closed());
                }
                tray.wanted == 0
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
        tray.update(|tray| tray.wanted += count);
        let _waiting = OnDrop(|| tray.update(|tray| tray.wanted -= count));
        loop {
            tray.until(|tray| (tray.letters.len() >= count).then_some(()))
                .await;
            let taken = tray.update(|tray| {
                (tray.letters.len() >= count).then(|| {
                    tray.letters
                        .drain(..count)
                        .map(|(letter, _)| letter)
                        .collect()
                })
            });
            if let Some(letters) = taken {
                return letters;
            }
        }
    }
}
