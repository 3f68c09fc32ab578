//! Whether the calling thread may call NIXL.
//!
//! The UCX plugin has a thread-local table, and goes on using it after the thread's exit has
//! destroyed it. The destructor of a user's older thread-local runs at just that time.

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
enum State {
    New,
    Known,
    Exiting,
}

/// Made right after the plugin's table. Locals are destroyed newest first, so it is dropped before that.
struct ThreadExitGuard;

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::New) };
    static EXIT_GUARD: ThreadExitGuard = const { ThreadExitGuard };
}

impl Drop for ThreadExitGuard {
    fn drop(&mut self) {
        STATE.set(State::Exiting);
    }
}

/// `make_table` has the plugin make this thread's table, or returns false if there is no plugin.
#[inline]
pub(crate) fn may_call(make_table: impl FnOnce() -> bool) -> bool {
    let state = STATE.get();
    if state == State::New && make_table() {
        EXIT_GUARD.with(|_| STATE.set(State::Known));
    }
    state != State::Exiting
}

/// A number other than zero that no other living thread has.
pub(crate) fn id() -> usize {
    STATE.with(|state| std::ptr::from_ref(state).addr())
}
