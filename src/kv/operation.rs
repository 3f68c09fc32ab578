//! What every operation has: its key, its deadline, and the future that it becomes.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::SetOnce;

use super::node::Owner;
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
    pub key: String,
    pub timeout: Duration,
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
    pub fn new(node: &Arc<Owner>, key: &str) -> Self {
        Self {
            node: node.clone(),
            key: key.into(),
            timeout: node.settings.timeout,
            cancelled: Arc::default(),
        }
    }

    /// Runs `work` until the deadline, unless the operation is cancelled.
    pub async fn within<T>(
        &self,
        what: impl FnOnce() -> String,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let cancelled = || Error::new(ErrorKind::Cancelled, "the operation was cancelled");
        let work = async {
            tokio::select! {
                biased;
                _ = self.cancelled.wait() => Err(cancelled()),
                result = work => result,
            }
        };
        self.node.within(self.timeout, what, work).await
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
