use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use crate::buffer::{Buffer, BufferMut, Convert, ExposedBuffer};
use crate::error::Result;
use crate::lease::{Lease, lease_buffer};
use crate::marker::{Exposed, Host, Place, Private, Visibility};
use crate::raw::raw_buffer::{Kind, RawBuffer};
use crate::raw::raw_lease::RawLease;
use crate::raw::sync::lock;
use crate::window::Window;

/// A [`Lease`] that several transfers fill at once, each through a [`Piece`].
///
/// The blocks come back, to [`join`](Self::join) or to the pool, only after every piece has been
/// dropped. A failed transfer keeps its piece until it has settled.
#[derive(Debug)]
pub struct Split<V: Visibility = Private, P: Place = Host> {
    lease: Lease<V, P>,
    pieces: Arc<Mutex<Pieces>>,
}

/// A window on a [`Split`] lease, to hand to one transfer.
///
/// Pieces may overlap, so they lend out no references:
///
/// ```compile_fail,E0599
/// fn misuse(piece: memory::Piece) {
///     piece.block(0);
/// }
/// ```
pub struct Piece<V: Visibility = Private, P: Place = Host> {
    pub(crate) raw: RawLease,
    marker: PhantomData<(V, P)>,
}

#[derive(Debug, Default)]
struct Pieces {
    live: usize,
    joiner: Option<Waker>,
}

struct Counted(Arc<Mutex<Pieces>>);

lease_buffer!(Piece);
impl<V: Visibility, P: Place> BufferMut for Piece<V, P> {}
impl<P: Place> ExposedBuffer for Piece<Exposed, P> {}

impl<V: Visibility, P: Place> Lease<V, P> {
    /// Prepares the blocks for several transfers at once.
    pub fn split(self) -> Split<V, P> {
        Split {
            lease: self,
            pieces: Arc::default(),
        }
    }
}

impl<V: Visibility, P: Place> Split<V, P> {
    /// The blocks, seen through `window`. Where two pieces overlap, each byte ends up as one of
    /// their transfers left it.
    pub fn piece(&self, window: Window) -> Result<Piece<V, P>> {
        let mut raw = self.lease.raw.clone();
        raw.set_window(&window)?;
        lock(&self.pieces).live += 1;
        raw.attach(Arc::new(Counted(self.pieces.clone())));
        Ok(Piece::new(raw))
    }

    /// Waits until every piece has been dropped, and returns the lease.
    ///
    /// Dropping the future drops the lease, whose blocks return to the pool with the last piece.
    pub async fn join(self) -> Lease<V, P> {
        poll_fn(|context| {
            let waker = context.waker().clone();
            let mut pieces = lock(&self.pieces);
            let (done, replaced) = (pieces.live == 0, pieces.joiner.replace(waker));
            drop((pieces, replaced));
            if done { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.lease
    }
}

impl Piece<Exposed, Host> {
    /// Copies all of `source` over the window's bytes from `offset` on, so that one layer can be
    /// produced while another is being sent.
    pub fn write(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        // SAFETY: host memory under an exclusive lease, and an exposed pool lends no references.
        unsafe { self.raw.write(offset, source) }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut pieces = lock(&self.0);
        pieces.live -= 1;
        let joiner = if pieces.live == 0 {
            pieces.joiner.take()
        } else {
            None
        };
        drop(pieces);
        if let Some(waker) = joiner {
            waker.wake();
        }
    }
}
