//! Tells a peer that is frozen or cut off from one that is slow.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll};

use proto::{Health, Heartbeat, Liveness};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::{Instant, sleep};

use super::watch_map::OnDrop;
use crate::{Error, ErrorKind};

/// Silence is counted in this many ticks.
const TICKS: u32 = 16;

/// How long a control connection has been silent.
#[derive(Default)]
pub(super) struct Silence {
    heard: AtomicBool,
    transfers: AtomicU32,
}

/// A stream whose every byte ends a silence. One message can take longer than the limit.
pub(super) struct Heard<'a, R> {
    pub stream: R,
    pub silence: &'a Silence,
}

impl Silence {
    /// Stops the count until the guard is dropped. Blocks that fill a slow link can starve the
    /// control connection, so while they move, the engine's own heartbeat judges the peer.
    pub fn excuse(&self) -> impl Drop + '_ {
        self.transfers.fetch_add(1, Relaxed);
        OnDrop(|| _ = self.transfers.fetch_sub(1, Relaxed))
    }

    /// Resolves once it has lasted for the limit.
    pub async fn exceeds(&self, heartbeat: Heartbeat) -> Error {
        let (limit, period) = (heartbeat.limit, heartbeat.limit / TICKS);
        let mut liveness = Liveness::new(heartbeat, period, Instant::now().into_std());
        while liveness.tick(Instant::now().into_std()) != Health::Lost {
            sleep(period).await;
            if self.heard.swap(false, Relaxed) || self.transfers.load(Relaxed) > 0 {
                liveness.hear();
            }
        }
        let text = format!("no heartbeat for {limit:?}: the peer is frozen or cut off");
        Error::new(ErrorKind::PeerLost, text)
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for Heard<'_, R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        read.map_ok(|()| self.silence.heard.store(true, Relaxed))
    }
}
