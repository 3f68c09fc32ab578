use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use crate::buffer::{Buffer, from_raw};
use crate::error::{Error, ErrorKind};
use crate::raw::settle::Returned;

/// An [`Error`], and the buffer that the failed call had taken.
///
/// The error comes at once. The buffer comes only when nothing can touch it any more, which after
/// a timeout may be much later. Dropping the failure, as `?` does, frees the buffer at that time.
pub struct Failure<B>(Box<Inner<B>>);

struct Inner<B> {
    error: Error,
    buffer: BufferState<B>,
}

enum BufferState<B> {
    Here(B),
    Coming(Pin<Box<dyn Future<Output = Option<B>> + Send + Sync>>),
    Lost,
}

impl<B> Failure<B> {
    /// A failure whose buffer is at hand, for layers built on these crates.
    #[cold]
    pub fn new(error: Error, buffer: B) -> Self {
        Self(Box::new(Inner {
            error,
            buffer: BufferState::Here(buffer),
        }))
    }

    /// A failure whose buffer `settled` yields, such as [`Split::join`](crate::Split::join).
    #[cold]
    pub fn settling(
        error: Error,
        settled: impl Future<Output = B> + Send + Sync + 'static,
    ) -> Self {
        Self::settling_or_lost(error, async { Some(settled.await) })
    }

    /// Like [`settling`](Self::settling), where `None` means that the buffer will never come.
    #[cold]
    pub fn settling_or_lost(
        error: Error,
        settled: impl Future<Output = Option<B>> + Send + Sync + 'static,
    ) -> Self {
        Self(Box::new(Inner {
            error,
            buffer: BufferState::Coming(Box::pin(settled)),
        }))
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.0.error
    }

    /// The error's kind.
    pub fn kind(&self) -> ErrorKind {
        self.0.error.kind()
    }

    /// The buffer if it has settled, or else the failure again.
    pub fn try_buffer(mut self) -> Result<B, Self> {
        let mut context = Context::from_waker(Waker::noop());
        match self.0.buffer {
            BufferState::Here(buffer) => Ok(buffer),
            BufferState::Coming(ref mut settled) => match settled.as_mut().poll(&mut context) {
                Poll::Ready(Some(buffer)) => Ok(buffer),
                Poll::Ready(None) => {
                    self.0.buffer = BufferState::Lost;
                    Err(self)
                }
                Poll::Pending => Err(self),
            },
            BufferState::Lost => Err(self),
        }
    }

    /// Waits for the buffer to settle. What a failed transfer left in it is unspecified.
    ///
    /// `None` means that the transport could never be proved finished with it, so that it stays
    /// allocated for good. Dropping the future frees the buffer once it has settled.
    pub async fn buffer(self) -> Option<B> {
        match self.0.buffer {
            BufferState::Here(buffer) => Some(buffer),
            BufferState::Coming(settled) => settled.await,
            BufferState::Lost => None,
        }
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.0.error
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.error(), f)
    }
}

impl<B> std::error::Error for Failure<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        std::error::Error::source(self.error())
    }
}

/// A failure whose buffer a driver returns.
///
/// # Safety
/// The buffer in `returned`, now or later, meets the conditions of [`from_raw`] for `B`.
#[cold]
pub unsafe fn failure<B: Buffer>(error: Error, returned: Returned) -> Failure<B> {
    match returned {
        // SAFETY: the caller's promise.
        Returned::Now(raw) => Failure::new(error, unsafe { from_raw(raw) }),
        Returned::Later(pending) => Failure::settling_or_lost(error, async move {
            let raw = poll_fn(|context| pending.poll(context)).await?;
            // SAFETY: the caller's promise.
            Some(unsafe { from_raw(raw) })
        }),
    }
}
