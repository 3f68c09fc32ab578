//! The futures. Each holds a ticket and nothing that NIXL uses.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};
use std::{mem, thread};

use bytes::Bytes;
use memory::engine::{RawBuffer, Returned, Selection, Share, failure, from_raw, into_raw, lock};
use memory::{Buffer, Error, ErrorKind, Failure, Result};

use crate::completions::{Outcome, Ticket, Value};
use crate::connection_info::{ConnectionInfo, shut_down};
use crate::driver::Driver;
use crate::engine::SMALL;
use crate::native::Direction;
use crate::queues::{Command, Key, ListRun, Op, OpUpdate, TransferKind, TransferRequest};

/// The most runs in a list that its caller posts itself.
const SMALL_RUNS: usize = 8;

/// A READ, WRITE or pull that is under way. It resolves to the buffer that it took.
///
/// # Cancel safety
///
/// Dropping or forgetting it is harmless, and does not stop the transfer. The agent keeps the buffer
/// and its registration until the last byte has moved. A dropped transfer that outlasts the
/// [drain timeout](crate::AgentBuilder::drain_timeout) is stopped, and quarantined until it settles.
/// If a dropped write, or a dropped transfer with a notification, fails, its connection ends.
#[must_use = "the transfer runs anyway, but its buffer and its error are lost"]
#[doc(alias = "nixl_capi_get_xfer_status")]
pub struct Transfer<B> {
    claim: Claim,
    connection: u64,
    notifies: bool,
    buffer: PhantomData<fn() -> B>,
}

/// An operation with no buffer that is under way.
///
/// # Cancel safety
///
/// Dropping or forgetting it is harmless. A close, revocation or shutdown goes on without it. A
/// notification is delivered, or else its connection ends with the error. A connect or an import is
/// called off.
#[must_use = "the operation runs anyway, but its result is lost"]
pub struct Completion<T = ()> {
    claim: Claim,
    finish: Option<Finish<T>>,
    /// The same operation on the agent's other engine, and then its error.
    twin: Option<Box<Completion>>,
    twin_error: Option<Error>,
}

type Finish<T> = Box<dyn FnOnce(Value) -> Option<T> + Send + Sync>;

/// Resolves to the error that ended a connection.
///
/// # Cancel safety
///
/// It only watches, and may be dropped at any time.
#[derive(Debug)]
#[must_use = "it does nothing but resolve"]
pub struct Lost(pub(crate) Completion);

struct Claim {
    driver: Arc<Driver>,
    /// `None` once the outcome has been taken.
    ticket: Option<Ticket>,
    deadline: Option<Instant>,
    /// The connection that the first poll should drive for a moment, if the operation is small.
    assists: Option<u64>,
    polled: bool,
    /// The connection of a notification or a write to a peer, whose failure must not go unnoticed.
    delivers: Option<u64>,
}

impl Claim {
    #[inline]
    fn open(driver: &Arc<Driver>) -> (Self, Ticket) {
        let ticket = lock(&driver.queues.completions).open();
        let claim = Self {
            driver: driver.clone(),
            ticket: Some(ticket),
            deadline: None,
            assists: None,
            polled: false,
            delivers: None,
        };
        (claim, ticket)
    }

    fn update(&self, update: OpUpdate) {
        if let Some(ticket) = self.ticket {
            let light = !matches!(&update, OpUpdate::Notify { bytes, .. } if bytes.len() > SMALL);
            self.driver.submit(Command::Update(ticket, update), light);
        }
    }

    fn timeout(&mut self, limit: Duration) {
        let deadline = *self.deadline.insert(deadline(limit));
        if let Some(ticket) = self.ticket
            && !lock(&self.driver.queues.completions).is_ready(ticket)
        {
            self.update(OpUpdate::Deadline(deadline));
        }
    }

    #[inline]
    fn take(&mut self, mut waker: Option<Waker>) -> Option<Outcome> {
        let ticket = self
            .ticket
            .expect("a future was polled after it had resolved");
        let outcome = lock(&self.driver.queues.completions).take(ticket, &mut waker)?;
        self.ticket = None;
        Some(outcome)
    }

    #[inline]
    fn poll(&mut self, context: &Context<'_>) -> Poll<Outcome> {
        if !self.polled {
            if let Some(outcome) = self.take(None) {
                return Poll::Ready(outcome);
            }
            if let (Some(connection), Some(ticket)) = (self.assists, self.ticket) {
                let slots = &self.driver.queues.completions;
                self.driver
                    .assist(connection, || lock(slots).is_ready(ticket));
            }
        }
        if let Some(outcome) = self.take(Some(context.waker().clone())) {
            return Poll::Ready(outcome);
        }
        if !mem::replace(&mut self.polled, true) {
            self.driver.queues.wanted.store(true, Relaxed);
            self.driver.queues.wakeup.wake();
        }
        Poll::Pending
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut waker = None;

        let outcome =
            lock(&self.driver.queues.completions).abandon(ticket, self.delivers, &mut waker);
        if outcome.is_none_or(|outcome| self.delivers.is_some() && outcome.result.is_err()) {
            self.update(OpUpdate::Abandon);
        }
    }
}

/// Fails an operation without the engine.
fn refuse(driver: &Driver, ticket: Ticket, error: Error, value: Value) {
    let result = Err(error);
    driver.complete(ticket, Outcome { result, value });
}

/// `limit` from now, or in thirty years if that is sooner.
pub(crate) fn deadline(limit: Duration) -> Instant {
    Instant::now() + limit.min(Duration::from_secs(1 << 30))
}

impl<B: Buffer> Transfer<B> {
    /// The buffer must be writable unless `how` only reads it.
    #[inline]
    pub(crate) fn start(
        driver: &Arc<Driver>,
        how: TransferKind,
        buffer: B,
        key: Arc<Key>,
        remote: Selection,
        check: impl FnOnce(&Key, &RawBuffer, &Selection) -> Result<()>,
    ) -> Self {
        let (mut claim, ticket) = Claim::open(driver);
        let connection = key.connection.id;
        let writes = matches!(how, TransferKind::Native(Direction::Write));
        claim.delivers = (writes && key.is_memory()).then_some(connection);
        let buffer = into_raw(buffer);
        match check(&key, &buffer, &remote) {
            Ok(()) => {
                let is_small = remote.len() <= SMALL && key.is_memory();
                claim.assists = is_small.then_some(connection);
                let request = TransferRequest {
                    how,
                    buffer,
                    key,
                    remote,
                    is_small,
                };
                driver.submit(Command::Start(ticket, Op::Transfer(request)), is_small);
            }
            Err(error) => refuse(driver, ticket, error, Value::Buffer(Returned::Now(buffer))),
        }
        Self {
            claim,
            connection,
            notifies: false,
            buffer: PhantomData,
        }
    }
}

impl Transfer<Share> {
    /// Starts the runs of a range list, with a peer or else with storage, as one transfer. It gives
    /// their buffers back together. Each must be writable unless its run only reads it.
    pub(crate) fn start_list(
        driver: &Arc<Driver>,
        peer: Option<&ConnectionInfo>,
        direction: Direction,
        runs: Result<Vec<ListRun>>,
    ) -> Self {
        let (mut claim, ticket) = Claim::open(driver);
        let mut connection = peer.map_or(0, |peer| peer.id);
        claim.delivers = peer.and((direction == Direction::Write).then_some(connection));
        match runs {
            Ok(mut runs) if !runs.is_empty() => {
                let bytes = runs.iter().map(|run| run.order.remote.len());
                let is_small = peer.is_some()
                    && runs.len() <= SMALL_RUNS
                    && bytes.fold(0, usize::saturating_add) <= SMALL;
                runs.iter_mut().for_each(|it| it.order.is_small = is_small);
                connection = runs[0].order.key.connection.id;
                claim.assists = is_small.then_some(connection);
                driver.submit(Command::Start(ticket, Op::List(runs)), is_small);
            }
            nothing => {
                let ended = peer.and_then(|peer| peer.error.get().cloned());
                let result = nothing.and(ended.map_or(Ok(()), Err));
                let value = Value::Buffer(Returned::Now(RawBuffer::bundle(Vec::new())));
                driver.complete(ticket, Outcome { result, value });
            }
        }
        Self {
            claim,
            connection,
            notifies: false,
            buffer: PhantomData,
        }
    }
}

impl<B> Transfer<B> {
    /// Fails with `TimedOut` unless it has finished within `limit` from now.
    ///
    /// The error comes on time and nothing more is posted. The buffer comes, through the
    /// [`Failure`], once what was in flight has settled.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.claim.timeout(limit);
        self
    }

    /// Sends the peer a notification once every byte has arrived, and none if the transfer fails.
    /// The future then resolves as [`Peer::notify`](crate::Peer::notify) does. A transfer has one
    /// notification, so a second call does nothing.
    #[doc(alias = "nixl_capi_opt_args_set_notif_msg")]
    pub fn notify(mut self, bytes: impl AsRef<[u8]>) -> Self {
        if let (Some(ticket), false) = (self.claim.ticket, mem::replace(&mut self.notifies, true)) {
            let bytes = Bytes::copy_from_slice(bytes.as_ref());
            let (connection, deadline) = (self.connection, self.claim.deadline);
            self.claim.delivers = Some(connection);
            lock(&self.claim.driver.queues.completions).hold(ticket);
            self.claim.update(OpUpdate::Notify {
                bytes,
                connection,
                deadline,
            });
        }
        self
    }

    /// Stops it as a timeout would, with a `Cancelled` error, unless it has finished by then.
    pub fn cancel(&self) {
        self.claim.update(OpUpdate::Cancel);
    }
}

/// Gives a future those three methods of its field `transfer`.
macro_rules! forward_to_transfer {
    ($future:ident) => {
        impl<B> $future<B> {
            /// See [`Transfer::timeout`].
            pub fn timeout(mut self, limit: std::time::Duration) -> Self {
                self.transfer = self.transfer.timeout(limit);
                self
            }

            /// Sends the peer one notification once every byte has arrived. See [`Transfer::notify`].
            pub fn notify(mut self, bytes: impl AsRef<[u8]>) -> Self {
                self.transfer = self.transfer.notify(bytes);
                self
            }

            /// See [`Transfer::cancel`].
            pub fn cancel(&self) {
                self.transfer.cancel();
            }
        }
    };
}

pub(crate) use forward_to_transfer;

impl<B: Buffer> Future for Transfer<B> {
    type Output = Result<B, Failure<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Outcome { result, value } = ready!(self.claim.poll(context));
        // SAFETY: the ticket's buffer is the `B` that `start` took, and the engine gives a buffer
        // back, now or later, only once it has settled.
        Poll::Ready(unsafe {
            match (result, value.into_buffer()) {
                (Ok(()), Returned::Now(buffer)) => Ok(from_raw(buffer)),
                (result, returned) => {
                    Err(failure(result.err().unwrap_or_else(shut_down), returned))
                }
            }
        })
    }
}

impl Completion {
    pub(crate) fn start(driver: &Arc<Driver>, start: Op) -> Self {
        Self::start_then(driver, Ok(start), |_| Some(()))
    }

    /// Resolves once both have, and fails if either does.
    pub(crate) fn and(mut self, twin: Self) -> Self {
        self.twin = Some(Box::new(twin));
        self
    }

    /// Has a shutdown time out at `deadline` even if storage or a GPU blocks the engine's thread.
    pub(crate) fn watched(mut self, deadline: Instant) -> Self {
        let Some(ticket) = self.claim.ticket else {
            return self;
        };
        let (driver, (alive, ended)) = (self.claim.driver.clone(), mpsc::channel::<()>());
        let watch = move || {
            let limit = deadline.saturating_duration_since(Instant::now());
            if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout)
                && !lock(&driver.queues.completions).is_ready(ticket)
            {
                let message = "storage or the GPU has not finished: the agent ends once it has";
                let error = Error::new(ErrorKind::TimedOut, message);
                refuse(&driver, ticket, error, Value::None);
            }
        };
        let spawned = thread::Builder::new()
            .name("nixl-shutdown".into())
            .spawn(watch);
        if let Err(error) = spawned {
            let error = Error::io("could not start a thread to wait for the shutdown", error);
            refuse(&self.claim.driver, ticket, error, Value::None);
        }
        // The thread ends when this future resolves or is dropped.
        self.finish = Some(Box::new(move |_| {
            drop(alive);
            Some(())
        }));
        self
    }
}

impl<T> Completion<T> {
    pub(crate) fn start_then(
        driver: &Arc<Driver>,
        start: Result<Op>,
        finish: impl FnOnce(Value) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let (mut claim, ticket) = Claim::open(driver);
        if let Ok(Op::Notify(connection, _)) = &start {
            claim.delivers = Some(connection.id);
        }
        match start {
            Ok(start) => {
                let light = matches!(&start, Op::Notify(_, bytes) if bytes.len() <= SMALL);
                driver.submit(Command::Start(ticket, start), light);
            }
            Err(error) => refuse(driver, ticket, error, Value::None),
        }
        Self {
            claim,
            finish: Some(Box::new(finish)),
            twin: None,
            twin_error: None,
        }
    }

    /// Fails with `TimedOut` unless it has finished within `limit` from now.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.claim.timeout(limit);
        self.twin = self.twin.map(|twin| Box::new(twin.timeout(limit)));
        self
    }

    /// Fails with `Cancelled` unless it has finished by then. It stops what a timeout would: a close,
    /// revocation or shutdown goes on.
    pub fn cancel(&self) {
        self.claim.update(OpUpdate::Cancel);
        self.twin.iter().for_each(|twin| twin.cancel());
    }
}

impl<T> Future for Completion<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(twin) = &mut self.twin {
            self.twin_error = ready!(Pin::new(&mut **twin).poll(context)).err();
            self.twin = None;
        }
        let Outcome { result, value } = ready!(self.claim.poll(context));
        let result = result.and(self.twin_error.take().map_or(Ok(()), Err));
        Poll::Ready(result.and_then(|()| {
            let output = self.finish.take().and_then(|finish| finish(value));
            output.ok_or_else(shut_down)
        }))
    }
}

impl Lost {
    /// Resolves to a `TimedOut` error if the connection is still up after `limit`.
    pub fn timeout(self, limit: Duration) -> Self {
        Self(self.0.timeout(limit))
    }

    /// Resolves to a `Cancelled` error if the connection is still up.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

impl Future for Lost {
    type Output = Error;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Error> {
        Pin::new(&mut self.0)
            .poll(context)
            .map(|result| result.err().unwrap_or_else(shut_down))
    }
}

memory::impl_debug!(Transfer<B>);

memory::impl_debug!(Completion<T>);
