//! Memory that was allocated elsewhere.

use std::ptr::NonNull;

use bytemuck::Pod;
use bytes::{Bytes, BytesMut};

/// Host memory, allocated elsewhere, that a [`Pool`](crate::Pool) can take over.
///
/// # Safety
/// [`bytes`](Self::bytes) returns initialised memory that the processor can read, and write unless
/// [`is_writable`](Self::is_writable) is false. It must stay so until the value is dropped or used
/// again. In that time nothing else may write it, or read it if it is writable. The pool does not
/// move the value.
pub unsafe trait Memory: Send + Sync + 'static {
    /// The memory.
    fn bytes(&mut self) -> NonNull<[u8]>;

    /// Whether it may be written. If not, its pool gives only shared leases, and exports to read.
    fn is_writable(&self) -> bool {
        true
    }
}

/// A vector of any plain type, such as `half::f16` or `u32`, as a buffer or a pool's memory.
///
/// `Vec<u8>`, `Vec<f32>` and `Vec<f64>` need no wrapper. If other integers needed none,
/// `vec![0; n]` would become `n` words instead of `n` bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Elements<T>(pub Vec<T>);

macro_rules! writable {
    ($($(#[$attribute:meta])* $type:ty),*) => {$(
        $(#[$attribute])*
        // SAFETY: it owns its elements, of which any bytes are a value. Whoever maps a file has
        // promised that nothing else changes it.
        unsafe impl Memory for $type {
            fn bytes(&mut self) -> NonNull<[u8]> {
                bytes_of(self)
            }
        }
    )*};
}

writable!(
    Vec<u8>,
    Box<[u8]>,
    Vec<f32>,
    Vec<f64>,
    BytesMut,
    #[cfg(feature = "memmap2")]
    memmap2::MmapMut
);

macro_rules! read_only {
    ($($(#[$attribute:meta])* $type:ty),*) => {$(
        $(#[$attribute])*
        // SAFETY: it keeps its bytes alive, and nobody changes them.
        unsafe impl Memory for $type {
            fn bytes(&mut self) -> NonNull<[u8]> {
                NonNull::from(&self[..])
            }

            fn is_writable(&self) -> bool {
                false
            }
        }
    )*};
}

read_only!(
    Bytes,
    #[cfg(feature = "memmap2")]
    memmap2::Mmap
);

// SAFETY: a vector owns its elements, and any bytes are a value of a `Pod`.
unsafe impl<T: Pod + Send + Sync> Memory for Elements<T> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        bytes_of(&mut self.0)
    }
}

// SAFETY: the promise of what is in the box.
unsafe impl Memory for Box<dyn Memory> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        (**self).bytes()
    }

    fn is_writable(&self) -> bool {
        (**self).is_writable()
    }
}

fn bytes_of<T: Pod>(elements: &mut [T]) -> NonNull<[u8]> {
    let len = size_of_val(elements);
    NonNull::slice_from_raw_parts(NonNull::from(elements).cast(), len)
}
