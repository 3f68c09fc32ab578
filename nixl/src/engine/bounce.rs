//! Bounce buffers, through which a write sends memory that cannot be registered.
//!
//! UCX registers all memory with an RDMA device as writable, which fails for a static or a read-only
//! file map.

use std::ptr;

use memory::Result;
use memory::engine::{RawBuffer, into_raw};

use super::context::Context;
use crate::info::MemoryKind;
use crate::native::Desc;

/// Registered memory for one request at a time. It is dropped only by `release`, or after the agent.
pub(super) struct Bounce {
    pub(super) buffer: RawBuffer,
    pub(super) span: Desc,
}

impl Bounce {
    pub(super) fn new(cx: &mut Context, len: usize) -> Result<Self> {
        let mut bytes = vec![0; len];
        let span = Desc {
            address: bytes.as_mut_ptr().expose_provenance(),
            len,
            device: cx.next_id(),
        };
        // SAFETY: the value keeps the bytes until it deregisters them, or the agent has gone.
        unsafe { cx.native.register(MemoryKind::Dram, &[span], &[], None) }?;
        let buffer = into_raw(bytes);
        Ok(Self { buffer, span })
    }

    /// Copies the first `len` bytes of `source`, given as addresses and lengths, to the start.
    ///
    /// # Safety
    ///
    /// No request that names this is in flight. `source` is host memory that nothing writes.
    pub(super) unsafe fn fill(
        &mut self,
        source: impl Iterator<Item = (*mut u8, usize)>,
        mut len: usize,
    ) {
        assert!(len <= self.span.len);
        let mut target = ptr::with_exposed_provenance_mut::<u8>(self.span.address);
        for (start, bytes) in source {
            let bytes = bytes.min(len);
            // SAFETY: the caller's promise, and the copies add up to no more than the span.
            unsafe {
                ptr::copy_nonoverlapping(start, target, bytes);
                target = target.add(bytes);
            }
            len -= bytes;
            if len == 0 {
                break;
            }
        }
    }

    /// # Safety
    ///
    /// Every request that named this has settled.
    pub(super) unsafe fn release(self, cx: &Context) {
        // SAFETY: the caller's promise, and nothing else has this device number.
        unsafe { cx.native.deregister(MemoryKind::Dram, &[self.span], None) }
    }
}
