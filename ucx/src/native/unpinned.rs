//! Sends memory that an RDMA adapter cannot pin.
//!
//! UCX registers all that it sends without a copy, and always as writable. That fails for a static,
//! a file map, or more than the limit on locked memory, and the failure looks like a dead peer.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use memory::engine::Copier;
use memory::{Location, Result};
use ucx_sys::*;

use super::context::Context;
use super::log;
use super::request::Iov;
use super::status::Status;

/// A vectored buffer that UCX copies out piece by piece.
struct Packing {
    elements: *const [Iov],
    /// The element that the last piece ended in, and its offset in the buffer.
    index: usize,
    offset: usize,
}

const PACKED: ucp_generic_dt_ops_t = ucp_generic_dt_ops_t {
    start_pack: Some(start_pack),
    packed_size: Some(packed_size),
    pack: Some(pack),
    finish: Some(finish),
    start_unpack: None,
    unpack: None,
};

/// A datatype for sending an array of [`Iov`] that UCX never registers.
pub(super) fn packed_datatype(ucx: &Library) -> Result<ucp_datatype_t> {
    static DATATYPE: OnceLock<ucp_datatype_t> = OnceLock::new();
    if let Some(&datatype) = DATATYPE.get() {
        return Ok(datatype);
    }
    let mut datatype = 0;
    // SAFETY: UCX copies the table, and its functions use no context.
    Status(unsafe { (ucx.ucp_dt_create_generic)(&PACKED, ptr::null_mut(), &mut datatype) })
        .check("cannot create a datatype")?;
    Ok(*DATATYPE.get_or_init(|| datatype))
}

impl Context {
    /// Whether UCX can register this host memory. The registration stays in UCX's cache, where the
    /// request that follows finds it.
    ///
    /// # Safety
    /// The range is mapped.
    pub unsafe fn try_pin(&self, start: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise, and the handle is released at once.
        log::muted(|| unsafe {
            let handle = self.map(start, len, Location::Host)?;
            (self.ucx.ucp_mem_unmap)(self.raw, handle);
            Ok(())
        })
    }
}

unsafe extern "C" fn start_pack(_: *mut c_void, start: *const c_void, count: usize) -> *mut c_void {
    let packing = Packing {
        elements: ptr::slice_from_raw_parts(start.cast(), count),
        index: 0,
        offset: 0,
    };
    Box::into_raw(Box::new(packing)).cast()
}

unsafe extern "C" fn packed_size(state: *mut c_void) -> usize {
    // SAFETY: the state is from `start_pack`, and the elements last until the request ends.
    let elements = unsafe { &*(*state.cast::<Packing>()).elements };
    elements.iter().map(|each| each.parts().1).sum()
}

unsafe extern "C" fn pack(
    state: *mut c_void,
    offset: usize,
    target: *mut c_void,
    room: usize,
) -> usize {
    // SAFETY: as above. UCX calls these functions on one thread at a time.
    let packing = unsafe { &mut *state.cast::<Packing>() };
    // SAFETY: as above.
    let elements = unsafe { &*packing.elements };
    // UCX goes back when it has to send a piece again.
    while packing.offset > offset {
        packing.index -= 1;
        packing.offset -= elements[packing.index].parts().1;
    }
    let mut packed = 0;
    while let Some((start, len)) = elements.get(packing.index).map(|each| each.parts()) {
        let skipped = (offset + packed - packing.offset).min(len);
        let count = (len - skipped).min(room - packed);
        // SAFETY: the element has `len` bytes, and the target has `room`.
        unsafe {
            Copier::cached().copy(target.cast::<u8>().add(packed), start.add(skipped), count)
        };
        packed += count;
        if skipped + count < len {
            break;
        }
        packing.index += 1;
        packing.offset += len;
    }
    packed
}

unsafe extern "C" fn finish(state: *mut c_void) {
    // SAFETY: the state is from `start_pack`, and this is its last use.
    drop(unsafe { Box::from_raw(state.cast::<Packing>()) });
}
