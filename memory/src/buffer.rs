use bytemuck::Pod;
use bytes::{Bytes, BytesMut};

use crate::error::Result;
use crate::foreign::{Elements, Memory};
use crate::raw::raw_buffer::{Kind, RawBuffer};
use crate::window::Window;

/// Memory that a transfer can take by value and read, without a copy.
///
/// That is any lease; `Vec<u8>`, `Box<[u8]>`, [`Bytes`] and [`BytesMut`]; `Vec<f32>`, `Vec<f64>` and
/// [`Elements`]; with the `memmap2` feature, its maps; the vectored `Vec<Vec<u8>>` and `Vec<Bytes>`;
/// and a pair of buffers on the host, such as `(header, lease)`. A vector counts with its length, not
/// its capacity. Another owner becomes a buffer through [`Bytes::from_owner`], and a writable one
/// through [`Pool::from_memory`](crate::Pool::from_memory).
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
pub trait Convert: Sized + Sync {
    fn pool_id(&self) -> Option<u64> {
        None
    }

    fn into_raw(self) -> RawBuffer;

    /// # Safety
    /// `raw` came from `into_raw` of this type.
    unsafe fn from_raw(raw: RawBuffer) -> Self;
}

/// A buffer that the processor can address.
pub trait OnHost: Buffer {}

/// Erases a buffer's type. A lease, or a vector of bytes, takes no allocation.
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
        impl OnHost for $type {}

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
        impl OnHost for Vec<$link> {}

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

macro_rules! foreign {
    ($([$($generics:tt)*] $type:ty,)*) => {$(
        impl<$($generics)*> Buffer for $type {}
        impl<$($generics)*> OnHost for $type {}

        impl<$($generics)*> Convert for $type {
            fn into_raw(self) -> RawBuffer {
                RawBuffer::foreign(self)
            }

            unsafe fn from_raw(raw: RawBuffer) -> Self {
                owner_of(raw)
            }
        }
    )*};
}

foreign! {
    [] Vec<f32>,
    [] Vec<f64>,
    [] BytesMut,
    [T: Pod + Send + Sync + Unpin] Elements<T>,
}

#[cfg(feature = "memmap2")]
foreign! {
    [] memmap2::Mmap,
    [] memmap2::MmapMut,
}

fn owner_of<M: Memory>(raw: RawBuffer) -> M {
    match raw.0 {
        Kind::Foreign(foreign) => *foreign.1.downcast().expect("it went in as this type"),
        _ => unreachable!("a buffer came back as another type"),
    }
}

impl<A: OnHost, B: OnHost> Buffer for (A, B) {}
impl<A: OnHost, B: OnHost> OnHost for (A, B) {}

impl<A: OnHost, B: OnHost> Convert for (A, B) {
    fn into_raw(self) -> RawBuffer {
        RawBuffer::chain(vec![self.0.into_raw(), self.1.into_raw()])
    }

    unsafe fn from_raw(raw: RawBuffer) -> Self {
        let [first, second] = raw.into_links().try_into().expect("a pair has two links");
        // SAFETY: each link came from `into_raw` above.
        unsafe { (A::from_raw(first), B::from_raw(second)) }
    }
}

impl<A: OnHost + BufferMut, B: OnHost + BufferMut> BufferMut for (A, B) {}
impl<T: Pod + Send + Sync + Unpin> BufferMut for Elements<T> {}
#[cfg(feature = "memmap2")]
impl BufferMut for memmap2::MmapMut {}
impl BufferMut for BytesMut {}
impl BufferMut for Vec<f32> {}
impl BufferMut for Vec<f64> {}
impl BufferMut for Vec<u8> {}
impl BufferMut for Box<[u8]> {}
impl BufferMut for Vec<Vec<u8>> {}
