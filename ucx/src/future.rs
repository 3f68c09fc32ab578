//! The futures that many operations share, and what every future has.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use memory::{Buffer, Failure, Result};

use crate::engine::{Ticket, Tickets};

/// Gives a future with a `ticket` field its `timeout`, `cancel` and `Debug`.
macro_rules! operation {
    ($name:ident $(<$generic:ident>)?) => {
        impl$(<$generic>)? $name$(<$generic>)? {
            /// Fails with `TimedOut` unless it is done within `limit` from now. The worker keeps
            /// the deadline, so it needs no runtime.
            pub fn timeout(self, limit: std::time::Duration) -> Self {
                self.ticket.set_timeout(limit);
                self
            }

            /// Fails with `Cancelled` unless it is done already. What has been sent stays sent.
            pub fn cancel(&self) {
                self.ticket.cancel();
            }
        }

        memory::impl_debug!($name$(<$generic>)?);
    };
}
pub(crate) use operation;

/// A get, put or send that is under way. It resolves to its buffer.
///
/// # Cancel safety
/// If the future is dropped, the operation goes on until it or its connection ends. Its buffer is
/// freed only when the transport has finished with it. A send that fails with nobody to see the
/// error ends its connection, so that no message goes missing unnoticed.
#[must_use = "the operation has started, but its result and buffer would be lost"]
pub struct Transfer<B> {
    ticket: Ticket<()>,
    buffer: PhantomData<fn() -> B>,
}

/// A flush, close, revocation or shutdown that is under way.
///
/// # Cancel safety
/// Dropping the future, or its timing out, stops only the waiting.
#[must_use = "the operation has started, but its result would be lost"]
pub struct Completion {
    pub(crate) ticket: Tickets,
}

operation!(Transfer<B>);
operation!(Completion);

impl<B: Buffer> Transfer<B> {
    /// # Safety
    /// The ticket's buffer was a `B`.
    #[inline]
    pub(crate) unsafe fn new(ticket: Ticket<()>) -> Self {
        let buffer = PhantomData;
        Self { ticket, buffer }
    }
}

impl<B: Buffer> Future for Transfer<B> {
    type Output = Result<B, Failure<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // SAFETY: the promise made to `new`.
        unsafe { self.ticket.poll_transfer(context) }
    }
}

impl Completion {
    #[inline]
    pub(crate) fn new(ticket: Ticket<()>) -> Self {
        let ticket = Tickets::new(Vec::new(), ticket);
        Self { ticket }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.ticket.poll(context)
    }
}
