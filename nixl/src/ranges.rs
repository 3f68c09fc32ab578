//! Transfers of range lists.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use memory::engine::{RawBuffer, Run, Share, from_raw, into_raw};
use memory::{BufferMut, ExposedBuffer, Failure, Leased, RangeList, Result};

use crate::connection_info::ConnectionInfo;
use crate::driver::Driver;
use crate::native::Direction;
use crate::operation::{Transfer, forward_to_transfer};
use crate::peer::Peer;
use crate::queues::{Key, ListRun, TransferKind, TransferRequest};
use crate::remote::RemoteKey;

/// A transfer of a [`RangeList`] that is under way. It resolves to its leases.
///
/// # Cancel safety
///
/// As for [`Transfer`].
#[must_use = "the transfer runs anyway, but its leases and its error are lost"]
pub struct RangeTransfer<B> {
    /// Its buffer is the runs' shares, which keep the blocks leased whatever becomes of `leases`.
    transfer: Transfer<Share>,
    leases: Option<Vec<B>>,
}

impl Peer {
    /// Fills the list's ranges of `leases` from its ranges of this peer's keys, as one transfer. Each
    /// goes as [`read`](Self::read) does. The leases are of registered pools.
    pub fn read_ranges<B: Leased + BufferMut>(
        &self,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> RangeTransfer<B> {
        self.start_ranges(TransferKind::Native(Direction::Read), leases, list)
    }

    /// WRITEs the list's ranges of `leases` to its ranges of this peer's keys, as one transfer.
    /// Success means that all have arrived. After a failure, any part of them may have.
    pub fn write_ranges<B: Leased>(
        &self,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> RangeTransfer<B> {
        self.start_ranges(TransferKind::Native(Direction::Write), leases, list)
    }

    /// Has the owner WRITE the list's ranges of its keys into `leases`, as [`pull`](Self::pull) does.
    pub fn pull_ranges<B: Leased + ExposedBuffer>(
        &self,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> RangeTransfer<B> {
        self.start_ranges(TransferKind::Pull, leases, list)
    }

    fn start_ranges<B: Leased>(
        &self,
        how: TransferKind,
        leases: Vec<B>,
        list: &RangeList<RemoteKey>,
    ) -> RangeTransfer<B> {
        let ((running, connection), direction) = (self.parts(), how.direction());
        let (leases, runs) = with_raw_leases(leases, |leases| {
            let runs = runs_with_peer(connection, direction, leases, list)?.into_iter();
            Ok(runs
                .map(|run| order(how.clone(), &run.key.key, run))
                .collect())
        });
        RangeTransfer::start(running, Some(connection), direction, leases, runs)
    }
}

impl<B> RangeTransfer<B> {
    /// The runs' buffers are shares of `leases`, which are writable unless the runs only read them.
    pub(crate) fn start(
        driver: &Arc<Driver>,
        peer: Option<&ConnectionInfo>,
        direction: Direction,
        leases: Vec<B>,
        runs: Result<Vec<ListRun>>,
    ) -> Self {
        Self {
            transfer: Transfer::start_list(driver, peer, direction, runs),
            leases: Some(leases),
        }
    }
}

forward_to_transfer!(RangeTransfer);

impl<B: Leased> Future for RangeTransfer<B> {
    type Output = Result<Vec<B>, Failure<Vec<B>>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.transfer).poll(context));
        let leases = self.leases.take().expect("a transfer resolves once");
        Poll::Ready(match result {
            Ok(_shares) => Ok(leases),
            Err(failure) => Err(Failure::settling_or_lost(failure.error().clone(), async {
                failure.buffer().await.map(|_shares| leases)
            })),
        })
    }
}

memory::impl_debug!(RangeTransfer<B>);

/// Lends `body` the leases in the engine's form. Whoever gets them back must keep them from the
/// user until every share that `body` has made of them has settled.
pub(crate) fn with_raw_leases<B: Leased, T>(
    leases: Vec<B>,
    body: impl FnOnce(&[RawBuffer]) -> Result<T>,
) -> (Vec<B>, Result<T>) {
    let raw: Vec<_> = leases.into_iter().map(into_raw).collect();
    let made = body(&raw);
    // SAFETY: they were `B`s, and nothing has been posted.
    let leases = raw.into_iter().map(|raw| unsafe { from_raw(raw) });
    (leases.collect(), made)
}

/// Checks all that can be checked without the engine.
pub(crate) fn runs_with_peer<'a>(
    connection: &Arc<ConnectionInfo>,
    direction: Direction,
    leases: &[RawBuffer],
    list: &'a RangeList<RemoteKey>,
) -> Result<Vec<Run<'a, RemoteKey>>> {
    list.runs(leases, direction == Direction::Write, |remote, _| {
        remote.key.check_connection(connection)?;
        remote.key.check(direction, 0, 0)
    })
}

/// What the engine is asked for a run with `key`.
pub(crate) fn order<K>(how: TransferKind, key: &Arc<Key>, run: Run<'_, K>) -> ListRun {
    ListRun {
        index: run.index,
        order: TransferRequest {
            how,
            buffer: run.local,
            key: key.clone(),
            remote: run.remote,
            is_small: false,
        },
    }
}
