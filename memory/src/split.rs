use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use crate::buffer::{Buffer, BufferMut, Convert, ExposedBuffer};
use crate::error::{Error, ErrorKind, Result};
use crate::lease::{Lease, lease_buffer};
use crate::marker::{Exposed, Host, Place, Private, Visibility};
use crate::raw::disjoint::Disjoint;
use crate::raw::raw_buffer::{Kind, RawBuffer};
use crate::raw::raw_lease::RawLease;
use crate::raw::selection::Selection;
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

/// A window on some blocks, from a [`Split`] lease or [`Pool::piece`](crate::Pool::piece), to hand
/// to one transfer.
///
/// No two pieces share a byte. They may share a block, so they lend out none:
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

/// A read-only [`Piece`], whose clones can be sent to several peers at once.
pub struct SharedPiece<V: Visibility = Private, P: Place = Host> {
    pub(crate) raw: RawLease,
    marker: PhantomData<(V, P)>,
}

#[derive(Debug, Default)]
struct Pieces {
    live: usize,
    windows: Disjoint,
    joiner: Option<Waker>,
}

/// One piece's entry among the live ones.
struct Claim {
    pieces: Arc<Mutex<Pieces>>,
    selection: Selection,
}

lease_buffer!(Piece);
lease_buffer!(SharedPiece);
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
    /// The blocks, seen through `window`.
    ///
    /// # Errors
    /// `Busy` if a piece that has not been dropped holds one of these bytes.
    pub fn piece(&self, window: Window) -> Result<Piece<V, P>> {
        let mut raw = self.lease.raw.clone();
        raw.set_window(&window)?;
        let mut pieces = lock(&self.pieces);
        if !pieces.windows.insert(raw.selection()) {
            let text = "the window overlaps another piece of the lease";
            return Err(Error::new(ErrorKind::Busy, text));
        }
        pieces.live += 1;
        drop(pieces);
        raw.attach(Arc::new(Claim {
            pieces: self.pieces.clone(),
            selection: raw.selection().clone(),
        }));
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

impl<V: Visibility, P: Place> Piece<V, P> {
    /// Gives up writing, so that the piece can be cloned.
    pub fn into_shared(self) -> SharedPiece<V, P> {
        SharedPiece::new(self.raw)
    }
}

impl<V: Visibility, P: Place> Clone for SharedPiece<V, P> {
    fn clone(&self) -> Self {
        Self::new(self.raw.clone())
    }
}

impl<V: Visibility> Piece<V, Host> {
    /// Copies all of `source` over the window's bytes from `offset` on, so that one layer can be
    /// produced while another is being sent.
    pub fn write(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        // SAFETY: host memory that this piece alone holds, and no lease lends a reference to it.
        unsafe { self.raw.write(offset, source) }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut pieces = lock(&self.pieces);
        pieces.windows.remove(&self.selection);
        pieces.live -= 1;
        let is_last = pieces.live == 0;
        let joiner = pieces.joiner.take_if(|_| is_last);
        drop(pieces);
        if let Some(waker) = joiner {
            waker.wake();
        }
    }
}
