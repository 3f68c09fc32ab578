//! An atomic operation with its type erased, as every path carries it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The numbers are those on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Verb {
    #[default]
    Add = 0,
    And = 1,
    Or = 2,
    Xor = 3,
    Swap = 4,
    CompareSwap = 5,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Update {
    pub verb: Verb,
    /// The word's size: 4 or 8.
    pub bytes: usize,
    pub operand: u64,
    /// What a compare-and-swap must find.
    pub expected: u64,
}

impl Verb {
    pub fn from_number(number: u8) -> Option<Self> {
        use Verb::*;
        [Add, And, Or, Xor, Swap, CompareSwap]
            .get(usize::from(number))
            .copied()
    }
}

impl Update {
    /// Applies it with the processor and returns what the word held, or `None` if it is misaligned.
    ///
    /// # Safety
    /// The word is writable host memory into which no reference exists.
    pub unsafe fn apply(self, word: *mut u8) -> Option<u64> {
        macro_rules! apply {
            ($atomic:ty) => {{
                // SAFETY: the caller's promise, and the word is aligned.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                match self.verb {
                    Verb::Add => word.fetch_add(self.operand as _, SeqCst),
                    Verb::And => word.fetch_and(self.operand as _, SeqCst),
                    Verb::Or => word.fetch_or(self.operand as _, SeqCst),
                    Verb::Xor => word.fetch_xor(self.operand as _, SeqCst),
                    Verb::Swap => word.swap(self.operand as _, SeqCst),
                    Verb::CompareSwap => word
                        .compare_exchange(self.expected as _, self.operand as _, SeqCst, SeqCst)
                        .unwrap_or_else(|found| found),
                }
            }};
        }
        match self.bytes {
            _ if !word.addr().is_multiple_of(self.bytes) => None,
            4 => Some(apply!(AtomicU32).into()),
            8 => Some(apply!(AtomicU64)),
            _ => None,
        }
    }
}
