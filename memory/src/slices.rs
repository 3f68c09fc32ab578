//! Typed slices of a lease's blocks, to compute in place.

use std::any::type_name;

use bytemuck::Pod;

use crate::error::{Error, ErrorKind, Result};
use crate::lease::{Lease, SharedLease};
use crate::marker::{Host, Visibility};
use crate::raw::raw_lease::RawLease;
use crate::split::{Piece, SharedPiece};

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl<V: Visibility> $name<V, Host> {
            /// One part of the `index`th block, such as a layer's keys, as elements.
            ///
            /// From now until these blocks are released, the pool cannot be exported to write.
            ///
            /// # Errors
            /// `OutOfRange` unless the window has all of that part, and `Mismatch` unless it is
            /// aligned whole elements. `Busy` while a peer may write the pool through an export, or
            /// the lease waits for a CUDA event.
            pub fn slice<T: Pod>(&self, index: usize, part: usize) -> Result<&[T]> {
                // SAFETY: no peer writes the pool unasked, a transfer that writes these bytes would
                // own `self`, and no other lease or piece may write them.
                typed(&self.raw, index, part).map(|slice| unsafe { &*slice })
            }

            /// Every [`slice`](Self::slice) in the window, block by block.
            pub fn slices<T: Pod>(&self) -> Result<Vec<&[T]>> {
                parts(&self.raw).map(|(index, part)| self.slice(index, part)).collect()
            }
        }
    )*};
}

macro_rules! writable {
    ($($name:ident),*) => {$(
        impl<V: Visibility> $name<V, Host> {
            /// Like [`slice`](Self::slice), to write. A peer that reads the pool meanwhile gets
            /// unspecified bytes of it.
            pub fn slice_mut<T: Pod>(&mut self, index: usize, part: usize) -> Result<&mut [T]> {
                // SAFETY: as for `slice`, and `self` alone holds the bytes. A read for a peer is a
                // copy that the compiler cannot see into.
                typed(&self.raw, index, part).map(|slice| unsafe { &mut *slice })
            }

            /// Like [`slices`](Self::slices), to write.
            pub fn slices_mut<T: Pod>(&mut self) -> Result<Vec<&mut [T]>> {
                let slices = parts(&self.raw).map(|(index, part)| typed(&self.raw, index, part));
                // SAFETY: as for `slice_mut`. The blocks are distinct, and parts do not overlap.
                slices.map(|slice| Ok(unsafe { &mut *slice? })).collect()
            }
        }
    )*};
}

readable!(Lease, SharedLease, Piece, SharedPiece);
writable!(Lease, Piece);

/// Each block's index with each part in the window.
fn parts(lease: &RawLease) -> impl Iterator<Item = (usize, usize)> + use<> {
    let (blocks, shape) = (lease.selection().ids().len(), lease.selection().shape);
    let parts = shape.first_part..shape.first_part + shape.parts;
    (0..blocks).flat_map(move |index| parts.clone().map(move |part| (index, part)))
}

fn typed<T: Pod>(lease: &RawLease, index: usize, part: usize) -> Result<*mut [T]> {
    let bytes = lease.part(index, part)?;
    let start = match bytes.len() {
        0 => std::ptr::dangling_mut(),
        _ => bytes.cast::<T>(),
    };
    if !start.is_aligned() || bytes.len().checked_rem(size_of::<T>()) != Some(0) {
        let (len, name) = (bytes.len(), type_name::<T>());
        let text = format!("the part's {len} bytes at {start:p} are not aligned whole {name}s");
        return Err(Error::new(ErrorKind::Mismatch, text));
    }
    lease.lend()?;
    Ok(std::ptr::slice_from_raw_parts_mut(
        start,
        bytes.len() / size_of::<T>(),
    ))
}
