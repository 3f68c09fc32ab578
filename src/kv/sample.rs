//! Known bytes that any exchange lends to a peer that wants to test the way to it.
//!
//! They are in a pool of their own, which lasts for one call, so the test touches no offer and no
//! block of the application's.

use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use super::blocking;
use super::engine::{Channel, Exported};
use super::link::Call;
use super::list::List;
use super::message::{Message, Terms};
use crate::{Error, ErrorKind, Exposed, Layout, Pool, Result, Window};

const BLOCK_BYTES: usize = 32 << 10;
const BLOCKS: usize = 256;

/// A process lends this many at once. Further peers wait.
static LOANS: Semaphore = Semaphore::const_new(4);
/// So that a peer cannot keep the others waiting for ever.
const LONGEST_LOAN: Duration = Duration::from_secs(600);

/// A peer's sample, which it lends until this is dropped.
pub struct Sample {
    channel: Channel,
    pool: Pool<Exposed>,
    expected: Vec<u8>,
    _exported: Exported,
    call: Call,
}

impl Sample {
    /// The size of a sample.
    pub const BYTES: usize = BLOCKS * BLOCK_BYTES;

    /// Takes up what the peer has offered in `terms`.
    pub(super) async fn borrow(call: Call, terms: Terms) -> Result<Self> {
        let (pool, link) = (pool()?, call.link().channel()?);
        let (channel, _exported) = link.import(&terms.payload, &pool).await?;
        Ok(Self {
            channel,
            pool,
            expected: contents(),
            _exported,
            call,
        })
    }

    /// Reads and checks the first `len` bytes, and returns how long the reading took.
    pub async fn read(&mut self, len: usize, timeout: Duration) -> Result<Duration> {
        if len > Self::BYTES {
            return Err(Error::new(ErrorKind::OutOfRange, "a sample has 8 MiB"));
        }
        let ids = Vec::from_iter(0..len.div_ceil(BLOCK_BYTES) as u32);
        let mut blocks = self.pool.lease(&ids)?;
        blocks.fill(0);
        let window = || Window::all().bytes(0..len);
        let piece = blocks.split().piece(window())?;
        let link = self.call.link().clone();
        let (_moving, started) = (link.silence.excuse(), Instant::now());
        let read = self.channel.read(0, piece, &ids, window(), timeout)?;
        let piece = self.call.during(async { Ok(read.await?) }).await?;
        let elapsed = started.elapsed();
        if piece.to_vec() != self.expected[..len] {
            let text = format!("the {len} bytes that arrived are not those that were sent");
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        Ok(elapsed)
    }
}

memory::impl_debug!(Sample);

/// Answers a peer that asks for a sample.
pub(super) async fn lend(mut call: Call) {
    match serve(&mut call).await {
        Ok(()) => call.confirm().await,
        Err(error) => _ = call.refuse(error),
    }
}

async fn serve(call: &mut Call) -> Result<()> {
    let loan = call.during(async { Ok(LOANS.acquire().await) }).await?;
    let channel = call.link().channel()?;
    let made = blocking::spawn("make a sample", move || {
        let pool = pool()?;
        pool.lease_all()?.write(0, &contents())?;
        Ok((channel.export(&pool)?, loan))
    });
    let ((descriptor, _exported), _loan) = made.await?;
    call.send(Message::Terms(Terms {
        offer: 0,
        payload: descriptor,
        blocks: List(vec![BLOCKS]),
    }));
    let done = tokio::time::timeout(LONGEST_LOAN, call.done()).await;
    let overdue = |_| {
        Error::new(
            ErrorKind::TimedOut,
            "a sample is lent for ten minutes at most",
        )
    };
    done.map_err(overdue)?.map(drop)
}

fn pool() -> Result<Pool<Exposed>> {
    Pool::exposed(Layout::paged(BLOCKS, BLOCK_BYTES))
}

/// No two words are alike, and none is zero.
fn contents() -> Vec<u8> {
    let word = |index: u64| index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    Vec::from_iter((1..Sample::BYTES as u64 / 8 + 1).map(word)).into_flattened()
}
