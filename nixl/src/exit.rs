//! Keeps other threads out of NIXL while `exit` destroys its globals.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, TryLockError, Weak};
use std::time::{Duration, Instant};
use std::{process, thread};

use memory::engine::lock;
use memory::{Error, ErrorKind, Result};

use crate::caller;

/// A call that never ends must not keep the process alive.
const PATIENCE: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_micros(50);

static AGENTS: Mutex<Vec<Weak<dyn Seize>>> = Mutex::new(Vec::new());
/// How many threads are building an agent, and have not been stopped.
static BUILDERS: AtomicUsize = AtomicUsize::new(0);
/// The process that registered the handler, and the thread that has run it, or zero.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicUsize = AtomicUsize::new(0);

thread_local!(static IS_BUILDING: Cell<bool> = const { Cell::new(false) });

/// The making of an agent. An exit waits until it is over, or has stopped between two steps.
pub(crate) struct Build(());

pub(crate) trait Seize: Send + Sync {
    /// Takes the lock under which NIXL is called, for good, unless `deadline` comes first.
    fn seize(&self, deadline: Instant);
}

impl Build {
    pub(crate) fn begin() -> Result<Self> {
        if EXITING.load(SeqCst) == caller::id() {
            return Err(Error::new(ErrorKind::Closed, "the process is exiting"));
        }
        BUILDERS.fetch_add(1, SeqCst);
        IS_BUILDING.set(true);
        after_loading("");
        Ok(Self(()))
    }
}

impl Drop for Build {
    fn drop(&mut self) {
        IS_BUILDING.set(false);
        BUILDERS.fetch_sub(1, SeqCst);
    }
}

/// Call this within the agent's [`Build`].
pub(crate) fn register(agent: Weak<dyn Seize>) {
    let mut agents = lock(&AGENTS);
    agents.retain(|agent| agent.strong_count() > 0);
    agents.push(agent);
}

/// Exit handlers run last first, and a `part` of NIXL adds its own when it is first used. So ours is
/// registered again after each. If the exit has begun meanwhile, it has run those, and a build stops
/// here for good.
pub(crate) fn after_loading(part: &str) {
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if lock(&SEEN).insert(part.to_owned()) {
        PROCESS.store(process::id(), SeqCst);
        // SAFETY: the handler is a plain function, and this library is never unloaded.
        unsafe { libc::atexit(seize_all) };
    }
    if IS_BUILDING.get() && EXITING.load(SeqCst) != 0 {
        BUILDERS.fetch_sub(1, SeqCst);
        loop {
            thread::sleep(Duration::MAX);
        }
    }
}

extern "C" fn seize_all() {
    // A forked child has none of the threads that may hold the locks.
    if PROCESS.load(SeqCst) != process::id() || EXITING.swap(caller::id(), SeqCst) != 0 {
        return;
    }
    let deadline = Instant::now() + PATIENCE;
    while BUILDERS.load(SeqCst) > 0 && Instant::now() < deadline {
        thread::sleep(NAP);
    }
    let agents = lock(&AGENTS).clone();
    for agent in agents.iter().filter_map(Weak::upgrade) {
        agent.seize(deadline);
    }
}

pub(crate) fn hold<T>(mutex: &Mutex<T>, deadline: Instant) -> Option<MutexGuard<'_, T>> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => thread::sleep(NAP),
            Err(TryLockError::WouldBlock) => return None,
        }
    }
}
