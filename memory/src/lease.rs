use std::fmt;
use std::marker::PhantomData;

use crate::buffer::{Buffer, BufferMut, Convert, ExposedBuffer};
use crate::error::Result;
use crate::marker::{Exposed, Host, Place, Private, Visibility};
use crate::raw::copy::fill;
use crate::raw::raw_buffer::{Kind, RawBuffer};
use crate::raw::raw_lease::RawLease;
use crate::window::Window;

/// Sole use of some blocks of a pool, until it is dropped.
///
/// A lease keeps the pool's memory alive. Transfers, and all the methods here but `block` and
/// `block_mut`, see the blocks through the lease's [`Window`].
///
/// A reference into a block ends before the lease moves into a transfer:
///
/// ```compile_fail,E0505
/// fn transfer(_: impl memory::BufferMut) {}
/// fn misuse(lease: memory::Lease) {
///     let bytes = lease.block(0).unwrap();
///     transfer(lease);
///     println!("{bytes:?}");
/// }
/// ```
///
/// Nothing reads the blocks while they are lent out to write:
///
/// ```compile_fail,E0502
/// fn misuse(mut lease: memory::Lease) {
///     let chunk = lease.chunks_mut().next().unwrap();
///     lease.read(0, chunk);
/// }
/// ```
///
/// Sole use cannot be cloned:
///
/// ```compile_fail,E0599
/// fn misuse(lease: memory::Lease) {
///     lease.clone();
/// }
/// ```
pub struct Lease<V: Visibility = Private, P: Place = Host> {
    pub(crate) raw: RawLease,
    marker: PhantomData<(V, P)>,
}

/// Shared, read-only use of some blocks of a pool, until its last clone is dropped.
///
/// Each clone has a [`Window`] of its own. None can write:
///
/// ```compile_fail,E0599
/// fn misuse(mut shared: memory::SharedLease) {
///     shared.fill(0);
/// }
/// ```
pub struct SharedLease<V: Visibility = Private, P: Place = Host> {
    pub(crate) raw: RawLease,
    marker: PhantomData<(V, P)>,
}

/// What every typed wrapper of a `RawLease` has.
macro_rules! lease_buffer {
    ($name:ident) => {
        impl<V: Visibility, P: Place> $name<V, P> {
            pub(crate) fn new(raw: RawLease) -> Self {
                Self {
                    raw,
                    marker: PhantomData,
                }
            }

            /// The number of bytes in the window.
            pub fn len(&self) -> usize {
                self.raw.selection().len()
            }

            /// Whether the window holds no bytes.
            pub fn is_empty(&self) -> bool {
                self.raw.selection().is_empty()
            }
        }

        impl<V: Visibility> $name<V, Host> {
            /// Copies the window's bytes from `offset` on into all of `target`.
            pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
                // SAFETY: host memory, and a mutable reference would have borrowed `self`.
                unsafe { self.raw.read(offset, target) }
            }

            /// A copy of the window's bytes.
            pub fn to_vec(&self) -> Vec<u8> {
                let mut bytes = vec![0; self.len()];
                self.read(0, &mut bytes)
                    .expect("the whole window is in range");
                bytes
            }
        }

        impl<V: Visibility> $crate::buffer::OnHost for $name<V, Host> {}

        impl<V: Visibility, P: Place> fmt::Debug for $name<V, P> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.raw).finish()
            }
        }

        impl<V: Visibility, P: Place> Buffer for $name<V, P> {}

        impl<V: Visibility, P: Place> $crate::buffer::Leased for $name<V, P> {
            fn ids(&self) -> impl ExactSizeIterator<Item = u32> {
                self.raw.selection().ids()
            }

            fn parts(&self) -> std::ops::Range<usize> {
                let shape = self.raw.selection().shape;
                shape.first_part..shape.first_part + shape.parts
            }

            fn covers(&self, window: &$crate::window::Window) -> bool {
                self.raw.selection().covers(window)
            }

            fn ready(&self) -> impl Future<Output = Result<()>> + Send {
                self.raw.dependencies().clone().opened()
            }
        }

        impl<V: Visibility, P: Place> Convert for $name<V, P> {
            fn pool_id(&self) -> Option<u64> {
                Some(self.raw.pool().id())
            }

            #[inline]
            fn into_raw(self) -> RawBuffer {
                RawBuffer(Kind::Lease(self.raw))
            }

            #[inline]
            unsafe fn from_raw(raw: RawBuffer) -> Self {
                match raw.0 {
                    Kind::Lease(raw) => Self::new(raw),
                    other => {
                        // Dropping it in the panic would have the fast path copy it first.
                        std::mem::forget(other);
                        unreachable!("a lease came back as another type")
                    }
                }
            }
        }
    };
}
pub(crate) use lease_buffer;

macro_rules! readable {
    ($name:ident) => {
        lease_buffer!($name);

        impl<V: Visibility, P: Place> $name<V, P> {
            /// The ids of the blocks, in the lease's order.
            pub fn ids(&self) -> impl ExactSizeIterator<Item = u32> {
                self.raw.selection().ids()
            }

            /// Replaces the window. An error leaves it as it was.
            pub fn set_window(&mut self, window: Window) -> Result<()> {
                self.raw.set_window(&window)
            }

            /// Waits for the CUDA events that the lease was told to wait for. A transfer does
            /// that itself; await this before telling a peer that it may access the blocks.
            ///
            /// Cancel safe: it only waits.
            pub fn ready(&self) -> impl Future<Output = Result<()>> + Send + use<V, P> {
                self.raw.dependencies().clone().opened()
            }
        }

        impl $name<Private, Host> {
            /// The whole of the lease's `index`th block. This fails for a layout that scatters a
            /// block's parts.
            pub fn block(&self, index: usize) -> Result<&[u8]> {
                // SAFETY: no peer reaches a private pool, and the lease keeps writers out.
                Ok(unsafe { &*self.raw.block(index)? })
            }

            /// The window's bytes, in as few slices as they allow.
            pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
                // SAFETY: no peer reaches a private pool, and the lease keeps writers out.
                self.raw.spans(0..self.len()).map(|span| unsafe { &*span })
            }
        }
    };
}

readable!(Lease);
readable!(SharedLease);

impl<V: Visibility, P: Place> BufferMut for Lease<V, P> {}
impl<P: Place> ExposedBuffer for Lease<Exposed, P> {}

impl<V: Visibility, P: Place> Lease<V, P> {
    /// Turns sole use into shared use, without letting go of the blocks in between.
    pub fn into_shared(self) -> SharedLease<V, P> {
        self.raw.downgrade();
        SharedLease::new(self.raw)
    }
}

impl<V: Visibility> Lease<V, Host> {
    /// Copies all of `source` over the window's bytes from `offset` on.
    pub fn write(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        // SAFETY: host memory, held exclusively, and `self` is borrowed mutably.
        unsafe { self.raw.write(offset, source) }
    }

    /// Sets every byte of the window.
    pub fn fill(&mut self, byte: u8) {
        for span in self.raw.spans(0..self.len()) {
            // SAFETY: host memory, held exclusively, and `self` is borrowed mutably.
            unsafe { fill(span, byte) };
        }
    }
}

impl Lease<Private, Host> {
    /// Like [`block`](Self::block), to write.
    pub fn block_mut(&mut self, index: usize) -> Result<&mut [u8]> {
        // SAFETY: no peer reaches a private pool, and the lease is the block's only one.
        Ok(unsafe { &mut *self.raw.block(index)? })
    }

    /// Like [`chunks`](Self::chunks), to write.
    pub fn chunks_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        // SAFETY: as for `block_mut`. The spans are disjoint, because the ids are distinct and
        // neither a checked layout's parts nor a fitted window's runs overlap.
        self.raw
            .spans(0..self.len())
            .map(|span| unsafe { &mut *span })
    }
}

impl<V: Visibility, P: Place> Clone for SharedLease<V, P> {
    fn clone(&self) -> Self {
        Self::new(self.raw.clone())
    }
}
