//! Transfers that are built once and posted many times.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use memory::engine::{RawBuffer, RawPool, Run, Selection, from_raw, into_raw};
use memory::{Buffer, BufferMut, Error, ErrorKind, Failure, Leased, RangeList, Result};

use crate::connection_info::ConnectionInfo;
use crate::driver::Running;
use crate::info::{Cost, Telemetry};
use crate::native::Direction;
use crate::operation::{Transfer, forward_to_transfer};
use crate::peer::Peer;
use crate::queues::{ListRun, Token, TransferKind, TransferRequest};
use crate::ranges::{RangeTransfer, order, runs_with_peer, with_raw_leases};
use crate::remote::{RemoteBlocks, RemoteKey};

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

/// A READ or WRITE of a [`RangeList`] with its native requests built, and its leases.
///
/// It belongs to one connection, as a [`Prepared`] does.
pub struct PreparedRanges<B> {
    leases: Vec<B>,
    plans: Box<Plans>,
}

struct Plans {
    list: RangeList<RemoteKey>,
    direction: Direction,
    /// Each lease's pool and bytes, as they were checked.
    leases: Vec<(u64, Selection)>,
    runs: Vec<PlannedRun>,
    connection: Arc<ConnectionInfo>,
    running: Arc<Running>,
}

struct PlannedRun {
    index: usize,
    lease: usize,
    local: Selection,
    blocks: RemoteBlocks,
    plan: Arc<Token>,
}

/// A [`PreparedRanges`] that is under way. It resolves to it again, or to an error and the leases.
///
/// # Cancel safety
///
/// As for [`Transfer`].
#[must_use = "the transfer runs anyway, but its leases and its error are lost"]
pub struct PostedRanges<B> {
    transfer: RangeTransfer<B>,
    plans: Option<Box<Plans>>,
}

impl Peer {
    /// Builds a READ of `blocks` into a lease once, to post many times. Each post goes as
    /// [`read`](Self::read) does, and where UCX would emulate the READ it leaves no telemetry.
    pub fn prepare_read<B: BufferMut>(
        &self,
        lease: B,
        blocks: RemoteBlocks,
    ) -> Result<Prepared<B>, Failure<B>> {
        Prepared::new(self, Direction::Read, lease, blocks)
    }

    /// Builds a WRITE of a lease to `blocks` once, to post many times.
    pub fn prepare_write<B: Buffer>(
        &self,
        lease: B,
        blocks: RemoteBlocks,
    ) -> Result<Prepared<B>, Failure<B>> {
        Prepared::new(self, Direction::Write, lease, blocks)
    }

    /// Checks and builds [`read_ranges`](Self::read_ranges) once, to post many times.
    #[doc(alias = "nixl_capi_prep_xfer_dlist")]
    pub fn prepare_read_ranges<B: Leased + BufferMut>(
        &self,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> Result<PreparedRanges<B>, Failure<Vec<B>>> {
        PreparedRanges::new(self, Direction::Read, leases, list)
    }

    /// Checks and builds [`write_ranges`](Self::write_ranges) once, to post many times.
    pub fn prepare_write_ranges<B: Leased>(
        &self,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> Result<PreparedRanges<B>, Failure<Vec<B>>> {
        PreparedRanges::new(self, Direction::Write, leases, list)
    }
}

impl<B: Buffer> Prepared<B> {
    fn new(
        peer: &Peer,
        direction: Direction,
        buffer: B,
        blocks: RemoteBlocks,
    ) -> Result<Self, Failure<B>> {
        let (raw, (running, _)) = (into_raw(buffer), peer.parts());
        let checked = peer.check(direction, &blocks.key, raw.len(), &blocks.selection);
        let plan = checked.and_then(|()| {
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
        let transfer = Transfer::start(running, how, self.buffer, key, selection, |_, _, _| Ok(()));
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

forward_to_transfer!(Posted);

impl<B: Buffer> Future for Posted<B> {
    type Output = Result<Prepared<B>, Failure<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.transfer).poll(context));
        let parts = self.parts.take().expect("a transfer resolves once");
        Poll::Ready(result.map(|buffer| Prepared { buffer, parts }))
    }
}

impl<B: Leased> PreparedRanges<B> {
    fn new(
        peer: &Peer,
        direction: Direction,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> Result<Self, Failure<Vec<B>>> {
        let (running, connection) = peer.parts();
        let (leases, plans) = with_raw_leases(leases, |leases| {
            let runs = runs_with_peer(connection, direction, leases, list)?;
            let mut engine = running.lock()?;
            let plan = |run: &Run<'_, RemoteKey>| {
                let (local, key) = (lease_of(&run.local), run.key.key.clone());
                let plan = engine.prepare(direction, local, &key, &run.remote);
                let selection = run.remote.clone();
                Ok(PlannedRun {
                    index: run.index,
                    lease: run.lease,
                    local: local.1.clone(),
                    blocks: RemoteBlocks { key, selection },
                    plan: Arc::new(plan.map_err(ListRun::blame(run.index))?),
                })
            };
            let bytes = leases.iter().map(lease_of);
            Ok(Box::new(Plans {
                runs: runs.iter().map(plan).collect::<Result<_>>()?,
                list: list.clone(),
                direction,
                leases: bytes.map(|(pool, it)| (pool.id(), it.clone())).collect(),
                connection: connection.clone(),
                running: running.clone(),
            }))
        });
        match plans {
            Ok(plans) => Ok(Self { leases, plans }),
            Err(error) => Err(Failure::new(error, leases)),
        }
    }

    /// Posts the whole list, with the requests that were built for it.
    pub fn post(self) -> PostedRanges<B> {
        self.start(Plans::runs)
    }

    /// Posts only the pairs at `indices`, in time that depends on their number alone. NIXL cannot
    /// post a part of a request, so these get new ones.
    #[doc(alias = "nixl_capi_make_xfer_req")]
    pub fn post_indices(self, indices: &[usize]) -> PostedRanges<B> {
        self.start(|plans, leases| {
            let list = plans.list.select(indices)?;
            let runs = runs_with_peer(&plans.connection, plans.direction, leases, &list)?;
            let how = TransferKind::Native(plans.direction);
            Ok(Vec::from_iter(
                runs.into_iter()
                    .map(|run| order(how.clone(), &run.key.key, run)),
            ))
        })
    }

    fn start(
        self,
        runs: impl FnOnce(&Plans, &[RawBuffer]) -> Result<Vec<ListRun>>,
    ) -> PostedRanges<B> {
        let Self { leases, plans } = self;
        let (leases, runs) = with_raw_leases(leases, |leases| runs(&plans, leases));
        let peer = Some(&*plans.connection);
        PostedRanges {
            transfer: RangeTransfer::start(&plans.running, peer, plans.direction, leases, runs),
            plans: Some(plans),
        }
    }
}

impl<B> PreparedRanges<B> {
    /// The leases.
    pub fn leases(&self) -> &[B] {
        &self.leases
    }

    /// The leases, to fill. If one no longer covers the same bytes, [`post`](Self::post) is a `Mismatch`.
    pub fn leases_mut(&mut self) -> &mut [B] {
        &mut self.leases
    }

    /// Releases the native requests and keeps the leases.
    pub fn into_leases(self) -> Vec<B> {
        self.leases
    }
}

impl Plans {
    fn runs(&self, leases: &[RawBuffer]) -> Result<Vec<ListRun>> {
        let differs = |(lease, (id, bytes)): (&RawBuffer, &(u64, Selection))| {
            let (pool, selection) = lease_of(lease);
            pool.id() != *id || !selection.has_same_bytes(bytes)
        };
        if let Some(index) = leases.iter().zip(&self.leases).position(differs) {
            let text = format!("lease {index} is not the one that the list was prepared for");
            return Err(self.connection.error(ErrorKind::Mismatch, text));
        }
        let run = |run: &PlannedRun| ListRun {
            index: run.index,
            order: TransferRequest {
                how: TransferKind::Prepared(run.plan.clone()),
                // SAFETY: the lease has the bytes of the one that this selection was cut from.
                buffer: unsafe { leases[run.lease].share(run.local.clone()) },
                key: run.blocks.key.clone(),
                remote: run.blocks.selection.clone(),
                is_small: false,
            },
        };
        Ok(self.runs.iter().map(run).collect())
    }
}

fn lease_of(lease: &RawBuffer) -> (&RawPool, &Selection) {
    lease.lease().expect("a range list takes only leases")
}

forward_to_transfer!(PostedRanges);

impl<B: Leased> Future for PostedRanges<B> {
    type Output = Result<PreparedRanges<B>, Failure<Vec<B>>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.transfer).poll(context));
        let plans = self.plans.take().expect("a transfer resolves once");
        Poll::Ready(result.map(|leases| PreparedRanges { leases, plans }))
    }
}

memory::impl_debug!(PreparedRanges<B>, |it| list = it.plans.list);

memory::impl_debug!(PostedRanges<B>);

memory::impl_debug!(Prepared<B>, |it| blocks = it.parts.blocks);

memory::impl_debug!(Posted<B>);
