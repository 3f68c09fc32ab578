//! Copies of memory that a peer may be using at the same time.
//!
//! They are assembly or calls that the compiler cannot see through, so a race gives unspecified
//! bytes and nothing worse.

use std::hint::black_box;
use std::marker::PhantomData;

/// From this size a batch would only evict the cache, and streaming stores save reading the target.
const STREAM_FROM: usize = 4 << 20;
const LINE: usize = 64;
/// What one turn of a streaming loop moves.
const STEP: usize = 4 * LINE;

/// Copies `len` bytes, a non-zero multiple of `STEP`, to a target aligned to `LINE`.
type Stream = unsafe fn(target: *mut u8, source: *const u8, len: usize);

/// Copies the segments of one batch. Other threads see them all once it has been dropped.
#[derive(Debug)]
pub struct Copier {
    stream: Option<Stream>,
    /// The fence must run on the thread that stored.
    on_one_thread: PhantomData<*const ()>,
}

impl Copier {
    /// The fastest way on this processor to copy a batch of `total` bytes.
    #[inline]
    pub fn new(total: usize) -> Self {
        Self {
            stream: if total < STREAM_FROM {
                None
            } else {
                arch::streams().next()
            },
            on_one_thread: PhantomData,
        }
    }

    /// Copies through the cache.
    #[inline]
    pub fn cached() -> Self {
        Self::new(0)
    }

    /// Copies one segment.
    ///
    /// # Safety
    /// Both ranges are mapped host memory, and no Rust reference that is in use covers the target.
    #[inline]
    pub unsafe fn copy(&self, target: *mut u8, source: *const u8, len: usize) {
        let memmove = black_box(libc::memmove as unsafe extern "C" fn(_, _, _) -> _);
        // SAFETY: head, body and tail lie in the caller's ranges, and the body is as `Stream` needs.
        unsafe {
            let Some(stream) = self.stream.filter(|_| {
                len >= STEP + LINE || (len >= STEP && target.addr().is_multiple_of(LINE))
            }) else {
                memmove(target.cast(), source.cast(), len);
                return;
            };
            let head = target.addr().wrapping_neg() % LINE;
            let end = head + (len - head) / STEP * STEP;
            if head > 0 {
                memmove(target.cast(), source.cast(), head);
            }
            stream(target.add(head), source.add(head), end - head);
            if end < len {
                memmove(target.add(end).cast(), source.add(end).cast(), len - end);
            }
        }
    }
}

impl Drop for Copier {
    #[inline]
    fn drop(&mut self) {
        if self.stream.is_some() {
            arch::fence();
        }
    }
}

/// # Safety
/// As for the target of [`Copier::copy`].
pub(crate) unsafe fn fill(target: *mut [u8], byte: u8) {
    let memset = black_box(libc::memset as unsafe extern "C" fn(_, _, _) -> _);
    // SAFETY: the caller's promise.
    unsafe { memset(target.cast(), byte.into(), target.len()) };
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;

    use super::{STEP, Stream};

    /// From this size a segment's halves are copied side by side, which keeps more reads in flight.
    const HALVES_FROM: usize = 8 << 10;

    /// The loops that this processor can run, best first.
    pub fn streams() -> impl Iterator<Item = Stream> {
        let all: [(bool, Stream); 2] = [
            (is_x86_feature_detected!("avx512f"), avx512),
            (is_x86_feature_detected!("avx"), avx),
        ];
        all.into_iter()
            .filter_map(|(present, stream)| present.then_some(stream))
    }

    pub fn fence() {
        // SAFETY: every x86-64 processor has this instruction, and it only orders stores.
        unsafe { asm!("sfence", options(nostack, preserves_flags)) };
    }

    /// Moves one `STEP` from `rsi` to `rdi`, both plus `$offset`.
    macro_rules! step {
        ($offset:literal, $register:literal, $width:literal, $($index:literal)*) => {
            concat!($(
                "vmovups ", $register, "0, [rsi + ", $offset, " + ", $width, " * ", $index, "]\n",
                "vmovntps [rdi + ", $offset, " + ", $width, " * ", $index, "], ", $register, "0\n",
            )*)
        };
    }

    /// Runs `$steps` all along `$len` bytes, with `$len` in `rcx`.
    macro_rules! sweep {
        ($target:expr, $source:expr, $len:expr, $($steps:expr),*) => {
            asm!(
                "mov rdx, rcx",
                "2:",
                $($steps,)*
                "add rsi, {step}",
                "add rdi, {step}",
                "sub rdx, {step}",
                "jnz 2b",
                "vzeroupper",
                step = const STEP,
                inout("rdi") $target => _,
                inout("rsi") $source => _,
                inout("rcx") $len => _,
                clobber_abi("C"),
                options(nostack),
            )
        };
    }

    macro_rules! stream {
        ($name:ident, $($shape:tt)*) => {
            unsafe fn $name(target: *mut u8, source: *const u8, len: usize) {
                let half = if len < HALVES_FROM { 0 } else { len / (2 * STEP) * STEP };
                // SAFETY: the contract of `Stream`, and `streams` has checked for the instructions.
                // Both lengths are multiples of `STEP`, and two halves and the rest make `len`.
                unsafe {
                    if half > 0 {
                        sweep!(target, source, half, step!("0", $($shape)*), step!("rcx", $($shape)*));
                    }
                    let done = 2 * half;
                    if done < len {
                        sweep!(target.add(done), source.add(done), len - done, step!("0", $($shape)*));
                    }
                }
            }
        };
    }

    stream!(avx512, "zmm", 64, 0 1 2 3);
    stream!(avx, "ymm", 32, 0 1 2 3 4 5 6 7);
}

#[cfg(not(target_arch = "x86_64"))]
mod arch {
    pub fn streams() -> impl Iterator<Item = super::Stream> {
        std::iter::empty()
    }

    pub fn fence() {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_loop_copies_exactly_its_range_at_any_alignment() {
        let source: Vec<u8> = (0..9000u32).map(|i| (i % 251) as u8 + 1).collect();
        for stream in arch::streams().map(Some).chain([None]) {
            for (to, from) in (0..LINE).map(|to| (to, to * 7 % LINE)) {
                for len in [
                    0, 1, 63, 255, 256, 257, 319, 320, 321, 512, 1500, 8192, 8448, 8800,
                ] {
                    let mut target = vec![0; 9000];
                    let copier = Copier {
                        stream,
                        on_one_thread: PhantomData,
                    };
                    // SAFETY: both ranges are inside their vectors.
                    unsafe {
                        copier.copy(target.as_mut_ptr().add(to), source.as_ptr().add(from), len)
                    };
                    drop(copier);
                    let mut expected = vec![0; 9000];
                    expected[to..to + len].copy_from_slice(&source[from..from + len]);
                    assert_eq!(target, expected, "{len} bytes from {from} to {to}");
                }
            }
        }
    }
}
