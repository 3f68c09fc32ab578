//! Transfers that are built once and posted many times.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use memory::engine::{from_raw, into_raw};
use memory::{Buffer, Error, ErrorKind, Failure, Result};

use crate::driver::Running;
use crate::info::{Cost, Telemetry};
use crate::native::Direction;
use crate::operation::Transfer;
use crate::queues::{Key, Token, TransferKind};
use crate::remote::RemoteBlocks;

/// A READ or WRITE with its native requests built, and the lease that it moves.
///
/// It belongs to one connection. Once the peer is lost, whether or not it has come back under the
/// same name, every method that would call NIXL gives `Stale`.
///
/// Posting takes it by value, so it cannot be posted while it is in flight:
///
/// ```compile_fail,E0382
/// fn misuse(prepared: nixl::Prepared<nixl::Lease>) {
///     let first = prepared.post();
///     let second = prepared.post();
/// }
/// ```
#[doc(alias = "nixl_capi_xfer_req_t", alias = "nixl_capi_release_xfer_req")]
pub struct Prepared<B> {
    buffer: B,
    parts: Parts,
}

struct Parts {
    plan: Arc<Token>,
    blocks: RemoteBlocks,
    running: Arc<Running>,
}

/// A [`Prepared`] transfer that is under way. It resolves to it again, or to an error and the lease.
///
/// # Cancel safety
///
/// As for [`Transfer`].
#[must_use = "the transfer runs anyway, but its buffer and its error are lost"]
pub struct Posted<B> {
    transfer: Transfer<B>,
    parts: Option<Parts>,
}

impl<B: Buffer> Prepared<B> {
    pub(crate) fn new(
        running: &Arc<Running>,
        direction: Direction,
        buffer: B,
        blocks: RemoteBlocks,
        check: impl FnOnce(&Key, usize) -> Result<()>,
    ) -> Result<Self, Failure<B>> {
        let raw = into_raw(buffer);
        let plan = check(&blocks.key, raw.len()).and_then(|()| {
            let text = "only a lease of a registered pool can be prepared";
            let mut engine = running.lock()?;
            let lease = raw
                .lease()
                .ok_or_else(|| Error::new(ErrorKind::InvalidInput, text))?;
            engine.prepare(direction, lease, &blocks.key, &blocks.selection)
        });
        // SAFETY: it was a `B`, and nothing has been posted.
        let buffer = unsafe { from_raw(raw) };
        match plan {
            Ok(plan) => Ok(Self {
                buffer,
                parts: Parts {
                    plan: Arc::new(plan),
                    blocks,
                    running: running.clone(),
                },
            }),
            Err(error) => Err(Failure::new(error, buffer)),
        }
    }

    /// Posts it.
    #[inline]
    pub fn post(self) -> Posted<B> {
        let RemoteBlocks { key, selection } = self.parts.blocks.clone();
        let how = TransferKind::Prepared(self.parts.plan.clone());
        let running = &self.parts.running;
        let transfer = Transfer::start(running, how, self.buffer, key, selection, |_, _| Ok(()));
        Posted {
            transfer,
            parts: Some(self.parts),
        }
    }
}

impl<B> Prepared<B> {
    /// The lease.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// The lease, to fill. If it no longer covers the same bytes, posting is a `Mismatch`.
    pub fn buffer_mut(&mut self) -> &mut B {
        &mut self.buffer
    }

    /// Releases the native requests and keeps the lease.
    pub fn into_buffer(self) -> B {
        self.buffer
    }

    /// How long the backend expects it to take.
    #[doc(alias = "nixl_capi_estimate_xfer_cost")]
    pub fn estimate(&self) -> Result<Cost> {
        let mut engine = self.parts.running.lock()?;
        engine.estimate(&self.parts.blocks.key, &self.parts.plan)
    }

    /// What NIXL measured when it was last posted. This is `Unsupported` unless the agent was built
    /// with [`telemetry`](crate::AgentBuilder::telemetry).
    #[doc(alias = "nixl_capi_get_xfer_telemetry")]
    pub fn telemetry(&self) -> Result<Telemetry> {
        let engine = self.parts.running.lock()?;
        engine.telemetry(&self.parts.blocks.key, &self.parts.plan)
    }

    /// Its native requests, to take before [`Agent::with_raw`](crate::Agent::with_raw) and use within
    /// it while the connection lasts. A large transfer has several.
    pub fn as_raw(&self) -> Result<Vec<nixl_sys::nixl_capi_xfer_req_t>> {
        let engine = self.parts.running.lock()?;
        let requests = engine.requests(&self.parts.blocks.key, &self.parts.plan)?;
        Ok(requests.map(|request| request.0).collect())
    }
}

impl<B> Posted<B> {
    /// See [`Transfer::timeout`].
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.transfer = self.transfer.timeout(limit);
        self
    }

    /// See [`Transfer::notify`].
    pub fn notify(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.transfer = self.transfer.notify(bytes);
        self
    }

    /// See [`Transfer::cancel`].
    pub fn cancel(&self) {
        self.transfer.cancel();
    }
}

impl<B: Buffer> Future for Posted<B> {
    type Output = Result<Prepared<B>, Failure<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.transfer).poll(context));
        let parts = self.parts.take().expect("a transfer resolves once");
        Poll::Ready(result.map(|buffer| Prepared { buffer, parts }))
    }
}

memory::impl_debug!(Prepared<B>, |it| blocks = it.parts.blocks);

memory::impl_debug!(Posted<B>);
