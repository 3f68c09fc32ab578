//! Tells a peer that is frozen or cut off from one that is slow.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::sleep;

use super::watch_map::OnDrop;
use crate::{Error, ErrorKind};

/// Silence is counted in this many steps, so a stall of this process costs the peer only one.
const SILENT_STEPS: u32 = 8;

/// How often to send a heartbeat, and how much silence means that the peer is lost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heartbeat {
    pub interval: Duration,
    pub limit: Duration,
}

/// How long a control connection has been silent.
#[derive(Default)]
pub(super) struct Silence {
    steps: AtomicU32,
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

    /// Resolves once it has lasted for `limit` of this side's running time.
    pub async fn exceeds(&self, limit: Duration) -> Error {
        while self.steps.fetch_add(1, Relaxed) < SILENT_STEPS {
            sleep(limit / SILENT_STEPS).await;
            if self.transfers.load(Relaxed) > 0 {
                self.steps.store(0, Relaxed);
            }
        }
        Error::new(
            ErrorKind::PeerLost,
            format!("no heartbeat for {limit:?}: the peer is frozen or cut off"),
        )
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for Heard<'_, R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        read.map_ok(|()| self.silence.steps.store(0, Relaxed))
    }
}
