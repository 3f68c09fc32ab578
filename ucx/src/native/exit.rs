//! Keeps every other thread out of UCX once the process has begun to exit.
//!
//! UCX's destructors free its global tables under whatever is still running, its own event thread
//! included. An exit handler that is registered after the library has loaded runs before them.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use memory::engine::lock;

use super::events::Pause;
use super::log;

/// The longest that an exit waits, in case the exiting thread is itself inside UCX.
const PATIENCE: Duration = Duration::from_secs(2);

static EXITING: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);
static LOCKS: Mutex<Vec<Weak<dyn Lock>>> = Mutex::new(Vec::new());
static PROCESS: AtomicU32 = AtomicU32::new(0);
thread_local!(static EXITS: Cell<bool> = const { Cell::new(false) });

/// A lock under which UCX is called.
pub(crate) trait Lock: Send + Sync {
    /// From now on, whoever takes it asks [`must_park`] first thing.
    fn alert(&self);

    /// Whether it is free, and has passed on the messages whose sends have succeeded. It works on that.
    fn is_at_rest(&self) -> bool;
}

/// Native calls that are under no [`Lock`]. An exit waits until this is dropped.
pub(crate) struct Calls(());

pub(super) fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        PROCESS.store(process::id(), SeqCst);
        // SAFETY: the handler is a plain function.
        unsafe { libc::atexit(park_others) };
    });
}

pub(crate) fn register(new: &Arc<impl Lock + 'static>) {
    let mut locks = lock(&LOCKS);
    locks.retain(|each| each.strong_count() > 0);
    locks.push(Arc::downgrade(new) as _);
    if EXITING.load(SeqCst) {
        new.alert();
    }
}

pub(crate) fn must_park() -> bool {
    EXITING.load(SeqCst) && !EXITS.get()
}

#[cold]
pub(crate) fn park() -> ! {
    loop {
        thread::sleep(Duration::MAX);
    }
}

impl Calls {
    pub fn begin() -> Self {
        CALLS.fetch_add(1, SeqCst);
        let calls = Self(());
        if must_park() {
            drop(calls);
            park();
        }
        calls
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

extern "C" fn park_others() {
    // A forked child has none of the threads, and shares the event thread's descriptors.
    if PROCESS.load(SeqCst) != process::id() {
        return;
    }
    // This thread's thread-locals are gone, and a subscriber that uses one would panic.
    if log::is_pending()
        && let Ok(flush) = thread::Builder::new().spawn(log::flush)
    {
        wait_until(Instant::now() + PATIENCE, &|| flush.is_finished());
    }
    EXITS.set(true);
    EXITING.store(true, SeqCst);
    let deadline = Instant::now() + PATIENCE;
    let wait = |done: &dyn Fn() -> bool| wait_until(deadline, done);
    let locks: Vec<_> = lock(&LOCKS).iter().filter_map(Weak::upgrade).collect();
    locks.iter().for_each(|each| each.alert());
    // In turns, so that a worker whose peer is frozen does not use up the others' time.
    wait(&|| locks.iter().filter(|each| !each.is_at_rest()).count() == 0);
    wait(&|| CALLS.load(SeqCst) == 0);
    mem::forget((!locks.is_empty()).then(Pause::new));
    mem::forget(locks);
}

fn wait_until(deadline: Instant, done: &dyn Fn() -> bool) {
    while !done() && Instant::now() < deadline {
        thread::sleep(Duration::from_micros(100));
    }
}
