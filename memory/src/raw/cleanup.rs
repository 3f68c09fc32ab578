//! One thread for the calls that can wait for a GPU, such as freeing its memory.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::mpsc::{SendError, Sender, channel};
use std::thread;

use super::dependency::Action;

/// A value that is dropped on the cleanup thread.
#[derive(Debug)]
pub struct Deferred<T: Send + 'static>(Option<T>);

/// Runs `action` on the cleanup thread, after all that were deferred before it. If no thread can
/// be started, it runs here.
pub fn defer(action: impl FnOnce() + Send + 'static) {
    static QUEUE: LazyLock<Sender<Action>> = LazyLock::new(|| {
        let (sender, actions) = channel::<Action>();
        let thread = thread::Builder::new().name("xferguard-clean".into());
        let _ = thread.spawn(move || {
            for action in actions {
                // Destructors of foreign memory are the application's code.
                let _ = catch_unwind(AssertUnwindSafe(action));
            }
        });
        sender
    });
    if let Err(SendError(action)) = QUEUE.send(Box::new(action)) {
        action();
    }
}

impl<T: Send> Deferred<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("the value leaves only on drop")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        defer(move || drop(value));
    }
}
