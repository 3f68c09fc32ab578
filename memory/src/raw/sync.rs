use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, ignoring poison: a destructor must not panic because another thread did.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
