//! One connection of a test network, and what the network's faults do to it.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use memory::engine::{Copier, RawPool, Selection, from_raw, into_raw};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use super::pool::AnyPool;
use crate::kv::watch_map::Watched;
use crate::{Error, ErrorKind, Exposed, Failure, Piece, Place, Result, Window};

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default)]
pub(super) struct Faults {
    pub disconnects: u64,
    pub is_partitioned: bool,
    pub failing_reads: usize,
    pub read_time: Duration,
}

pub(super) struct TestHost {
    pub name: String,
    pub pools: Vec<Arc<dyn AnyPool>>,
    /// The limit of its heartbeat.
    pub patience: Duration,
    pub faults: Arc<Watched<HashMap<String, Faults>>>,
}

/// A connection, as one of its ends sees it.
pub(in crate::kv) struct TestWire {
    here: Arc<TestHost>,
    there: Arc<TestHost>,
    /// How often the two had been disconnected when it was made.
    disconnects: u64,
    runtime: Handle,
}

type Outcome<P> = Result<Piece<Exposed, P>, Failure<Piece<Exposed, P>>>;

pub(in crate::kv) type TestRead<P> = Pin<Box<dyn Future<Output = Outcome<P>> + Send + Sync>>;

impl TestWire {
    /// The client's end and the server's.
    pub(super) fn connect(
        client: Arc<TestHost>,
        server: Arc<TestHost>,
    ) -> [(DuplexStream, Arc<Self>); 2] {
        let end = |here: &Arc<TestHost>, there: &Arc<TestHost>| {
            let mut wire = Self {
                here: here.clone(),
                there: there.clone(),
                disconnects: 0,
                runtime: Handle::current(),
            };
            wire.disconnects = here.faults.read(|all| wire.state(all).0);
            let (stream, inner) = duplex(BUFFER_BYTES);
            ((stream, Arc::new(wire)), split(inner))
        };
        let (near, (from_client, to_client)) = end(&client, &server);
        let (far, (from_server, to_server)) = end(&server, &client);
        let wire = near.1.clone();
        tokio::spawn(async move {
            let relays = async {
                tokio::join!(
                    wire.relay(from_client, to_server),
                    wire.relay(from_server, to_client)
                )
            };
            tokio::select! {
                biased;
                () = wire.broken() => {}
                _ = relays => {}
            }
        });
        [near, far]
    }

    /// Like a real engine, this keeps `piece` until the read has ended, whoever gives up on it.
    pub(super) fn read<P: Place>(
        self: &Arc<Self>,
        group: usize,
        piece: Piece<Exposed, P>,
        ids: &[u32],
        window: Window,
    ) -> Result<TestRead<P>> {
        let pool = self.there.pools[group].raw().clone();
        let mut blocks = pool.geometry().blocks(ids)?;
        blocks.set_window(&window)?;
        let faults = self.here.faults.update(|all| {
            let faults = all.entry(self.here.name.clone()).or_default();
            let before = *faults;
            faults.failing_reads = faults.failing_reads.saturating_sub(1);
            before
        });
        let wire = self.clone();
        let task = self.runtime.spawn(async move {
            let arrived = async {
                if !faults.read_time.is_zero() {
                    sleep(faults.read_time).await;
                }
                wire.partitioned(false).await;
            };
            tokio::select! {
                biased;
                error = wire.lost() => return Err(Failure::new(error, piece)),
                () = arrived => {}
            }
            if faults.failing_reads == 0 {
                return Ok(copy(piece, &pool, &blocks, blocks.len()));
            }
            let error = Error::new(ErrorKind::Native, "the test network failed the read");
            Err(Failure::new(
                error,
                copy(piece, &pool, &blocks, blocks.len() / 2),
            ))
        });
        Ok(Box::pin(async {
            task.await.unwrap_or_else(|_| {
                let error = Error::new(ErrorKind::Closed, "the exchange has shut down");
                Err(Failure::settling_or_lost(error, async { None }))
            })
        }))
    }

    /// The engine's own heartbeat, which judges a peer while blocks move.
    pub(super) async fn lost(&self) -> Error {
        let silent = async {
            loop {
                self.partitioned(true).await;
                if timeout(self.here.patience, self.partitioned(false))
                    .await
                    .is_err()
                {
                    break;
                }
            }
        };
        let text = tokio::select! {
            biased;
            () = self.broken() => "the test network broke the connection",
            () = silent => "no heartbeat came through the test network's partition",
        };
        Error::new(ErrorKind::PeerLost, text)
    }

    async fn relay(&self, mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
        let mut bytes = vec![0; BUFFER_BYTES];
        loop {
            let len = from.read(&mut bytes).await.unwrap_or(0);
            self.partitioned(false).await;
            if len == 0 || to.write_all(&bytes[..len]).await.is_err() {
                _ = to.shutdown().await;
                return;
            }
        }
    }

    async fn broken(&self) {
        let is_broken = |all: &_| (self.state(all).0 != self.disconnects).then_some(());
        self.here.faults.until(is_broken).await
    }

    async fn partitioned(&self, wanted: bool) {
        let is_so = |all: &_| (self.state(all).1 == wanted).then_some(());
        self.here.faults.until(is_so).await
    }

    /// How often its ends have been disconnected, and whether one is partitioned.
    fn state(&self, all: &HashMap<String, Faults>) -> (u64, bool) {
        let [a, b] =
            [&self.here, &self.there].map(|it| all.get(&it.name).copied().unwrap_or_default());
        (
            a.disconnects + b.disconnects,
            a.is_partitioned || b.is_partitioned,
        )
    }
}

/// Copies the first `len` bytes of `blocks`, which were checked against `pool`, into `piece`.
#[expect(unsafe_code)]
fn copy<P: Place>(
    piece: Piece<Exposed, P>,
    pool: &RawPool,
    blocks: &Selection,
    len: usize,
) -> Piece<Exposed, P> {
    let (target, mut bytes) = (into_raw(piece), Vec::<u8>::new());
    // The two may overlap, if an exchange pulls a withdrawn offer of its own into the same blocks.
    for (to, from) in target.segments(0..len).pair(blocks.segments(0..len)) {
        bytes.resize(from.len, 0);
        // SAFETY: both pools are host memory and alive, and the piece alone holds its bytes. The source
        // is an exposed pool, read as a peer on the direct path reads it, with no reference into it.
        unsafe {
            Copier::cached().copy(bytes.as_mut_ptr(), pool.address(from), from.len);
            Copier::cached().copy(target.address(to), bytes.as_ptr(), to.len);
        }
    }
    // SAFETY: it came from `into_raw` above, and nothing uses it any more.
    unsafe { from_raw(target) }
}
