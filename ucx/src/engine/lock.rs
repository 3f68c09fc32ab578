//! A worker's mutex. The standard one spends more on poisoning, which a worker ignores, than on locking.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::{hint, ptr};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// It is held, and a thread may be asleep on it.
const AWAITED: u32 = 2;
/// How often a thread looks again before it sleeps.
const SPINS: usize = 100;

pub(crate) struct Lock<T> {
    word: AtomicU32,
    contenders: AtomicUsize,
    value: UnsafeCell<T>,
}

/// It stays on its thread, and is shared only if `T` can be.
pub(crate) struct Locked<'a, T>(&'a Lock<T>, PhantomData<std::sync::MutexGuard<'a, T>>);

// SAFETY: only the holder of the lock reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}
impl<T> UnwindSafe for Lock<T> {}
impl<T> RefUnwindSafe for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self {
            word: FREE.into(),
            contenders: 0.into(),
            value: value.into(),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, T> {
        if !self.take() {
            self.contend();
        }
        Locked(self, PhantomData)
    }

    pub fn try_lock(&self) -> Option<Locked<'_, T>> {
        self.take().then(|| Locked(self, PhantomData))
    }

    /// Whether a thread waits for it. A spinning driver or future gives way to those.
    #[inline]
    pub fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    #[inline(always)]
    fn take(&self) -> bool {
        (self.word.compare_exchange(FREE, HELD, Acquire, Relaxed)).is_ok()
    }

    #[cold]
    fn contend(&self) {
        self.contenders.fetch_add(1, Relaxed);
        let try_again = |_| {
            hint::spin_loop();
            self.word.load(Relaxed) == FREE && self.take()
        };
        if !(0..SPINS).any(try_again) {
            while self.word.swap(AWAITED, Acquire) != FREE {
                self.futex(libc::FUTEX_WAIT, AWAITED);
            }
        }
        self.contenders.fetch_sub(1, Relaxed);
    }

    #[cold]
    fn futex(&self, operation: i32, value: u32) {
        let (word, operation) = (self.word.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG);
        let no_timeout = ptr::null::<libc::timespec>();
        // SAFETY: the word is live. A wait that fails is only an early wake-up.
        unsafe { libc::syscall(libc::SYS_futex, word, operation, value, no_timeout) };
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Locked<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this holds the lock, and is borrowed uniquely.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Locked<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.word.swap(FREE, Release) == AWAITED {
            self.0.futex(libc::FUTEX_WAKE, 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn threads_that_sleep_on_the_lock_are_woken_and_hold_it_one_at_a_time() {
        let lock = Lock::new(0);
        thread::scope(|scope| {
            let first = lock.lock();
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..50 {
                        let mut count = lock.lock();
                        let before = *count;
                        thread::yield_now();
                        *count = before + 1;
                    }
                });
            }
            support::eventually("one sleeps", || lock.word.load(Relaxed) == AWAITED);
            assert!(lock.is_contended() && lock.try_lock().is_none());
            drop(first);
        });
        assert_eq!(*lock.lock(), 200);
        assert!(!lock.is_contended());
    }
}
