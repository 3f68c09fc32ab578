//! What every operation has: its key, its deadline, and the future that it becomes.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::link::Link;
use super::node::Owner;
use super::peer::Peer;
use super::progress::{Listed, Progress, Wait};
use super::snapshot::{OperationKind, Running};
use crate::{Error, ErrorKind, Result};

/// The future of an offer, hold, pull, push, receive, signal or wait for notifications, from its
/// `into_future`. It starts when it is first polled, and dropping it calls it off.
#[must_use = "nothing happens until this is awaited"]
pub struct Operation<T> {
    pub(super) future: Pin<Box<dyn Future<Output = T> + Send>>,
    pub(super) cancelled: Arc<SetOnce<()>>,
}

#[derive(Clone)]
pub(super) struct Scope {
    pub node: Arc<Owner>,
    pub kind: OperationKind,
    pub key: Arc<str>,
    pub timeout: Duration,
    pub progress: Arc<Progress>,
    pub cancelled: Arc<SetOnce<()>>,
}

impl<T> Operation<T> {
    /// Fails with `Cancelled` unless it is done already, and gives its blocks back as any failure
    /// does. Unlike an [abort](super::Exchange::abort), this leaves the key free for another try.
    pub fn cancel(&self) {
        _ = self.cancelled.set(());
    }
}

impl<T> Future for Operation<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        self.future.as_mut().poll(context)
    }
}

memory::impl_debug!(Operation<T>);

impl Scope {
    pub fn new(node: &Arc<Owner>, kind: OperationKind, key: &str) -> Self {
        Self {
            node: node.clone(),
            kind,
            key: key.into(),
            timeout: node.settings.timeout,
            progress: Arc::default(),
            cancelled: Arc::default(),
        }
    }

    /// Shows the operation in snapshots, from now until the guard is dropped.
    pub fn list(&self, blocks: usize) -> Listed<'_, Running> {
        self.node.operations.list(Running {
            kind: self.kind,
            key: self.key.clone(),
            blocks,
            started: Instant::now(),
            progress: self.progress.clone(),
        })
    }

    /// Waits for a live link to `peer`.
    pub async fn link(&self, peer: &Peer) -> Result<Arc<Link>> {
        if let Some(link) = peer.link_now() {
            return Ok(link);
        }
        let name = peer.links.name().to_owned();
        let _waiting = (self.progress).wait(move || format!("a connection to {name:?}"));
        // It is seldom needed, and large.
        Box::pin(peer.link()).await
    }

    /// Notes a wait for the offer of the peer of `link`.
    pub fn wait_for_offer(&self, link: &Arc<Link>) -> Listed<'_, Wait> {
        let link = link.clone();
        (self.progress).wait(move || format!("the offer of {}", link.describe()))
    }

    /// Waits for the CUDA events of a lease.
    pub async fn ready(&self, ready: impl Future<Output = Result<()>>) -> Result<()> {
        let _waiting = self.progress.wait(|| "the lease's CUDA events".into());
        ready.await
    }

    /// Runs `work` until the deadline, unless the operation is cancelled.
    pub async fn within<T>(
        &self,
        what: impl FnOnce() -> String,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let cancelled = || Error::new(ErrorKind::Cancelled, "the operation was cancelled");
        let work = pin!(async {
            tokio::select! {
                biased;
                _ = self.cancelled.wait() => Err(cancelled()),
                result = work => result,
            }
        });
        let outcome = self.node.in_time(self.timeout, work).await;
        outcome.unwrap_or_else(|| Err(self.timed_out(what())))
    }

    /// Says that `what` was so at the deadline, and what the operation waits for.
    pub fn timed_out(&self, what: String) -> Error {
        let text = format!("{what} within {:?}", self.timeout);
        Error::new(ErrorKind::TimedOut, self.progress.explain(text))
    }

    /// Like [`within`](Self::within), unless the request is aborted.
    pub async fn run<T>(
        &self,
        what: impl FnOnce() -> String,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let request = self.node.requests.enter(&self.key)?;
        self.within(what, request.unless_aborted(work)).await
    }
}

/// Makes an operation of a builder that has a `run(self)`, and a [`Scope`] in the given field.
macro_rules! operation {
    ($name:ident $(<$($generic:ident: $bound:path),+>)?, $($scope:ident).+ => $output:ty) => {
        impl$(<$($generic: $bound),+>)? IntoFuture for $name$(<$($generic),+>)? {
            type Output = $output;
            type IntoFuture = super::Operation<$output>;

            fn into_future(self) -> Self::IntoFuture {
                super::Operation {
                    cancelled: self$(.$scope)+.cancelled.clone(),
                    future: Box::pin(self.run()),
                }
            }
        }
    };
}
pub(super) use operation;
