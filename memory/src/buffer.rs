use bytes::Bytes;

use crate::error::Result;
use crate::raw::raw_buffer::{Kind, RawBuffer};
use crate::window::Window;

/// Memory that a transfer can take by value and read, without a copy.
///
/// That is any lease, `Vec<u8>`, `Box<[u8]>` and [`Bytes`], and the vectored `Vec<Vec<u8>>` and
/// `Vec<Bytes>`. A vector counts with its length, not its capacity. A read-only memory map or other
/// owner becomes a buffer through [`Bytes::from_owner`], and a writable one through
/// [`Pool::from_memory`](crate::Pool::from_memory).
///
/// Borrowed memory is none, because a transfer can outlive its future:
///
/// ```compile_fail,E0277
/// fn send(_: impl memory::Buffer) {}
/// send(&b"borrowed"[..]);
/// ```
pub trait Buffer: Convert + Send + Unpin + 'static {}

/// A [`Buffer`] that a transfer can also write. Shared leases and [`Bytes`] are not.
///
/// ```compile_fail,E0277
/// fn fill(_: impl memory::BufferMut) {}
/// fn misuse(shared: memory::SharedLease) {
///     fill(shared)
/// }
/// ```
///
/// ```compile_fail,E0277
/// fn fill(_: impl memory::BufferMut) {}
/// fill(bytes::Bytes::from_static(b"constant"));
/// ```
pub trait BufferMut: Buffer {}

/// A [`BufferMut`] in an exposed pool, which a peer can be asked to write.
///
/// ```compile_fail,E0277
/// fn pull(_: impl memory::ExposedBuffer) {}
/// fn misuse(private: memory::Lease) {
///     pull(private)
/// }
/// ```
pub trait ExposedBuffer: BufferMut {}

/// A [`Buffer`] that is blocks of a pool: a lease of either kind, or a piece of one.
pub trait Leased: Buffer {
    /// The ids of the blocks, in the lease's order.
    fn ids(&self) -> impl ExactSizeIterator<Item = u32>;

    /// The parts of each block that the window takes bytes from.
    fn parts(&self) -> std::ops::Range<usize>;

    /// Whether the window has every byte that `window` selects. One that
    /// [`Window::bytes`] has narrowed covers nothing.
    fn covers(&self, window: &Window) -> bool;

    /// See [`Lease::ready`](crate::Lease::ready).
    fn ready(&self) -> impl Future<Output = Result<()>> + Send;
}

/// Seals [`Buffer`].
pub trait Convert: Sized {
    fn pool_id(&self) -> Option<u64> {
        None
    }

    fn into_raw(self) -> RawBuffer;

    /// # Safety
    /// `raw` came from `into_raw` of this type.
    unsafe fn from_raw(raw: RawBuffer) -> Self;
}

/// Erases a buffer's type. Only a vectored buffer allocates.
#[inline]
pub fn into_raw<B: Buffer>(buffer: B) -> RawBuffer {
    buffer.into_raw()
}

/// Restores a buffer's type.
///
/// # Safety
/// `raw` came from [`into_raw`] of a `B`, and no native library uses it any more.
#[inline]
pub unsafe fn from_raw<B: Buffer>(raw: RawBuffer) -> B {
    // SAFETY: the caller's promise.
    unsafe { B::from_raw(raw) }
}

macro_rules! plain {
    ($($type:ty: $kind:ident,)*) => {$(
        impl Buffer for $type {}

        impl Convert for $type {
            #[inline]
            fn into_raw(self) -> RawBuffer {
                RawBuffer(Kind::$kind(self.into()))
            }

            #[inline]
            unsafe fn from_raw(raw: RawBuffer) -> Self {
                match raw.0 {
                    Kind::$kind(bytes) => bytes.into(),
                    _ => unreachable!("a buffer came back as another type"),
                }
            }
        }
    )*};
}

// A box is stored as a vector because moving a box invalidates pointers into it.
plain! {
    Vec<u8>: Vec,
    Box<[u8]>: Vec,
    Bytes: Bytes,
}

macro_rules! vectored {
    ($($link:ty),*) => {$(
        impl Buffer for Vec<$link> {}

        impl Convert for Vec<$link> {
            fn into_raw(self) -> RawBuffer {
                RawBuffer::chain(self.into_iter().map(Convert::into_raw).collect())
            }

            unsafe fn from_raw(raw: RawBuffer) -> Self {
                // SAFETY: each link came from `into_raw` above.
                raw.into_links().into_iter().map(|link| unsafe { <$link>::from_raw(link) }).collect()
            }
        }
    )*};
}

vectored!(Vec<u8>, Bytes);

impl BufferMut for Vec<u8> {}
impl BufferMut for Box<[u8]> {}
impl BufferMut for Vec<Vec<u8>> {}
