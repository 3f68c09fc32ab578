use std::ptr::NonNull;

/// Host memory, allocated elsewhere, that a [`Pool`](crate::Pool) can take over.
///
/// # Safety
/// [`bytes`](Self::bytes) returns initialised memory that the processor can read and write. It must
/// stay so, and nothing else may use it, until the value is dropped or used again. The pool does
/// not move the value in that time.
pub unsafe trait Memory: Send + Sync + 'static {
    /// The memory.
    fn bytes(&mut self) -> NonNull<[u8]>;
}

// SAFETY: a vector owns its elements.
unsafe impl Memory for Vec<u8> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut self[..])
    }
}

// SAFETY: a box owns its contents.
unsafe impl Memory for Box<[u8]> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut self[..])
    }
}

// SAFETY: the map owns its range. Whoever maps a file has promised that nothing else changes it.
#[cfg(feature = "memmap2")]
unsafe impl Memory for memmap2::MmapMut {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut self[..])
    }
}
