//! Who drives the engine: the agent's thread, or a caller with something small to do.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError, mpsc};
use std::time::{Duration, Instant};
use std::{hint, mem, thread};

use memory::cuda::Gpu;
use memory::cuda::engine::{Bound, bind};
use memory::engine::{Quarantine, Returned, check_descriptors, check_threads, lock};
use memory::{Error, ErrorKind, Result};

use crate::caller;
use crate::completions::{Outcome, Ticket, Value};
use crate::connection_info::shut_down;
use crate::engine::{Deferred, Engine};
use crate::exit::{self, Seize};
use crate::queues::{Command, ListRun, Op, OpUpdate, Queues};
use crate::settings::Settings;
use crate::wakeup::Wakeup;

/// How long the thread goes on polling after work, and a caller for its own small transfer.
const SPIN: Duration = Duration::from_micros(100);
/// Long enough for a caller's small transfer, or an idle turn of the thread, to end.
const HANDOVER: Duration = Duration::from_micros(30);
const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// The longest sleep when arrivals wake the thread, with something to wait for and without, and
/// when they may not.
const TICK: Duration = Duration::from_millis(20);
const IDLE_TICK: Duration = Duration::from_millis(100);
const CALLER_POLLING_TICK: Duration = Duration::from_millis(4);
/// The longest sleep while callers are driving, since they may take traffic off the sockets.
const SHORT_TICK: Duration = Duration::from_millis(1);

pub(crate) struct Driver {
    pub(crate) queues: Arc<Queues>,
    /// The GPU of the first device pool, whose context is current while the engine is locked.
    pub(crate) gpu: OnceLock<Gpu>,
    /// `None` once the agent is destroyed.
    engine: Mutex<Option<Engine>>,
    /// Callers blocked on the lock, which the thread would otherwise win every time.
    contenders: AtomicUsize,
    /// The thread is blocked on it in its turn, and new callers wait behind it.
    thread_waits: AtomicBool,
    /// The thread that runs a user's code with the lock held, or zero.
    lent_to: AtomicUsize,
    spare: Mutex<Vec<Deferred>>,
    /// Since the last turn a caller has called NIXL, or has been polling it.
    visited: AtomicBool,
    assisted: AtomicBool,
    /// The thread will look again within `SHORT_TICK`.
    short_tick: AtomicBool,
}

/// The engine, locked. What it has deferred is done once it is unlocked.
pub(crate) struct Locked<'a> {
    driver: &'a Driver,
    guard: Option<MutexGuard<'a, Option<Engine>>>,
    bound: Option<Bound>,
}

impl Driver {
    pub(crate) fn start(settings: Settings, quarantine: Quarantine) -> Result<Arc<Self>> {
        check_descriptors()?;
        let wakeup = Wakeup::new()
            .map_err(|error| Error::io("could not make the agent's descriptors", error))?;
        let queues = Arc::new(Queues::new(wakeup, quarantine));
        #[cfg(sim)]
        use crate::scenario::spawn;
        let hand_over = spawn(settings.busy_poll)?;
        let engine = Engine::new(settings, queues.clone());
        let driver = Arc::new(Self {
            queues,
            gpu: OnceLock::new(),
            engine: Mutex::new(Some(engine?)),
            contenders: AtomicUsize::new(0),
            thread_waits: AtomicBool::new(false),
            lent_to: AtomicUsize::new(0),
            spare: Mutex::default(),
            visited: AtomicBool::new(false),
            assisted: AtomicBool::new(false),
            short_tick: AtomicBool::new(false),
        });
        exit::register(Arc::<Self>::downgrade(&driver));
        _ = hand_over.send(driver.clone());
        Ok(driver)
    }

    /// Blocks for the engine. The thread gives it up between turns.
    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        if self.lent_to.load(Relaxed) == caller::id() {
            return Err(Error::new(
                ErrorKind::Busy,
                "the agent is locked by with_raw on this thread: make this call outside it",
            ));
        }
        while self.thread_waits.load(Relaxed) {
            thread::sleep(SHORTEST_NAP);
        }
        self.contenders.fetch_add(1, Relaxed);
        let guard = lock(&self.engine);
        self.contenders.fetch_sub(1, Relaxed);
        guard.as_ref().ok_or_else(shut_down)?;
        self.visit(guard).ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "this thread is exiting and can no longer call NIXL: only transfers and other futures work",
            )
        })
    }

    /// Runs a user's code with the engine locked.
    pub(crate) fn lend<T>(&self, body: impl FnOnce(&Engine) -> T) -> Result<T> {
        let engine = self.lock()?;
        self.lent_to.store(caller::id(), Relaxed);
        let result = catch_unwind(AssertUnwindSafe(|| body(&engine)));
        self.lent_to.store(0, Relaxed);
        drop(engine);
        Ok(result.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// Lets blocked callers go first, but not so many that heartbeats and deadlines stop.
    fn lock_for_turn(&self) -> MutexGuard<'_, Option<Engine>> {
        let mut since = None;
        while self.contenders.load(Relaxed) > 0
            && since.get_or_insert_with(Instant::now).elapsed() < SHORT_TICK
        {
            thread::yield_now();
        }
        if let Ok(guard) = self.engine.try_lock() {
            return guard;
        }
        // Sleeping on the lock would cost a busy caller a system call each time it lets go.
        self.thread_waits.store(true, Relaxed);
        let guard = briefly(|| self.engine.try_lock().ok()).unwrap_or_else(|| lock(&self.engine));
        self.thread_waits.store(false, Relaxed);
        guard
    }

    /// Outwaits an idle turn of the thread, and no more.
    #[inline]
    fn try_lock(&self) -> Option<Locked<'_>> {
        self.visit(briefly(|| {
            if self.thread_waits.load(Relaxed) {
                return None;
            }
            match self.engine.try_lock() {
                Ok(guard) => Some(guard),
                Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            }
        })?)
    }

    #[inline]
    fn visit<'a>(&'a self, mut guard: MutexGuard<'a, Option<Engine>>) -> Option<Locked<'a>> {
        let engine = guard.as_mut()?;
        caller::may_call(|| engine.init_thread_state()).then_some(())?;
        self.visited.store(true, Relaxed);
        Some(Locked {
            driver: self,
            guard: Some(guard),
            bound: self.bind(),
        })
    }

    #[inline]
    fn bind(&self) -> Option<Bound> {
        bind(self.gpu.get()?).ok()
    }

    /// Runs a `light` command here if the engine is free, and else leaves it to the thread.
    #[inline]
    pub(crate) fn submit(&self, command: Command, light: bool) {
        if light
            && !self.queues.queued.load(Relaxed)
            && let Some(mut engine) = self.try_lock()
            && !self.queues.queued.load(Relaxed)
        {
            return engine.handle(command);
        }
        if let Some(command) = self.queues.push(command) {
            self.reject(command);
        }
    }

    /// Drives a connection's small operations for a moment, until `done`.
    pub(crate) fn assist(&self, connection: u64, mut done: impl FnMut() -> bool) {
        let deadline = Instant::now() + SPIN;
        self.assisted.store(true, Relaxed);
        loop {
            let failure_cause = self
                .try_lock()
                .is_some_and(|mut engine| engine.assist(connection));
            if done() || failure_cause || Instant::now() >= deadline {
                return;
            }
        }
    }

    pub(crate) fn complete(&self, ticket: Ticket, outcome: Outcome) {
        let completed = lock(&self.queues.completions).complete(ticket, outcome);
        run(completed.map_or_else(
            |unwanted| Some(Deferred::Outcome(unwanted)),
            |waker| waker.map(Deferred::Wake),
        ));
    }

    /// Answers a command that came after the agent's end.
    fn reject(&self, command: Command) {
        let (ticket, result, value) = match command {
            Command::Start(ticket, Op::Transfer(order)) => (
                ticket,
                Err(order.key.connection.ended()),
                Value::Buffer(Returned::Now(order.buffer)),
            ),
            Command::Start(ticket, Op::List(runs)) => (
                ticket,
                Err(runs[0].order.key.connection.ended()),
                Value::Buffer(Returned::Now(ListRun::bundle(runs))),
            ),
            Command::Start(ticket, Op::Shutdown(_) | Op::Close(_)) => (ticket, Ok(()), Value::None),
            Command::Start(ticket, _) => (ticket, Err(shut_down()), Value::None),
            Command::Update(ticket, OpUpdate::Notify { .. }) => {
                let Some(outcome) = lock(&self.queues.completions).resume(ticket) else {
                    return;
                };
                (ticket, outcome.result.and(Err(shut_down())), outcome.value)
            }
            _ => return,
        };
        self.complete(ticket, Outcome { result, value });
    }

    /// One turn of the thread, and the sleep after it. Returns false once the engine has finished.
    pub(crate) fn step(&self, busy_poll: bool, last: &mut [Instant; 3]) -> bool {
        let (queues, [worked, heard, visited]) = (&*self.queues, last);
        let traffic = queues.wakeup.take_traffic();
        let mut engine = Locked {
            driver: self,
            guard: Some(self.lock_for_turn()),
            bound: self.bind(),
        };
        let turn = engine.turn();
        let (now, hears) = (Instant::now(), engine.hears_traffic);
        if self.visited.swap(false, Relaxed) {
            *visited = now;
        }
        let short_tick = now < *visited + TICK;
        self.short_tick.store(short_tick, Relaxed);
        engine.unlock();
        if turn.finished {
            return false;
        }

        // A lone arrival, such as a heartbeat, is no reason to expect another.
        if turn.active || (traffic && now < *heard + SHORT_TICK) {
            *worked = now;
        }
        if traffic {
            *heard = now;
        }
        // A caller that polls is faster without a second thread reaching for the lock.
        let yields = self.assisted.swap(false, Relaxed) & !queues.wanted.swap(false, Relaxed)
            && !turn.active;
        if !yields && (busy_poll || now < *worked + SPIN) {
            thread::yield_now();
            return true;
        }
        let tick = if short_tick {
            SHORT_TICK
        } else if hears && turn.busy {
            TICK
        } else if hears {
            IDLE_TICK
        } else {
            CALLER_POLLING_TICK
        };
        let backing_off = !yields && (turn.busy || !hears);
        let nap = if backing_off {
            ((now - *worked) / 8).clamp(SHORTEST_NAP, tick)
        } else {
            tick
        };
        queues.caller_polling.store(yields, Relaxed);
        queues.wakeup.sleep(
            turn.due
                .map_or(nap, |due| nap.min(due.saturating_duration_since(now))),
            !yields,
        );
        true
    }

    pub(crate) fn finish(&self) {
        let (mut engine, bound) = (lock(&self.engine), self.bind());
        let destroyed = catch_unwind(AssertUnwindSafe(|| engine.take().map(Engine::destroy)));
        drop((engine, bound));
        let (deferred, shutdowns) = destroyed.ok().flatten().unwrap_or_default();
        run(deferred);
        let commands = lock(&self.queues.commands).take();
        commands
            .into_iter()
            .flatten()
            .for_each(|command| self.reject(command));
        let mut inbox = lock(&self.queues.inbox);
        inbox.closed = true;
        let waiters = mem::take(&mut inbox.waiters);
        drop(inbox);
        run(waiters.into_iter().map(|(_, waker)| Deferred::Wake(waker)));
        shutdowns
            .into_iter()
            .for_each(|(ticket, outcome)| self.complete(ticket, outcome));
        let wakers = lock(&self.queues.completions).fail_all();
        run(wakers.into_iter().map(Deferred::Wake));
    }
}

/// Starts the thread, which runs the driver that it is sent.
fn spawn(busy_poll: bool) -> Result<mpsc::Sender<Arc<Driver>>> {
    let (hand_over, handed) = mpsc::channel::<Arc<Driver>>();
    let body = move || {
        let Ok(driver) = handed.recv() else { return };
        let mut last = [Instant::now(); 3];
        let run = || while driver.step(busy_poll, &mut last) {};
        // A panic can only be ours. Every caller then gets an error.
        _ = catch_unwind(AssertUnwindSafe(run));
        driver.finish();
    };
    let spawned = thread::Builder::new().name("nixl-agent".into()).spawn(body);
    spawned.map_err(|error| Error::io("could not start the agent's thread", error))?;
    check_threads().map(|()| hand_over)
}

/// Repeats `attempt` until it succeeds or `HANDOVER` has passed.
#[inline]
fn briefly<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let mut since = None;
    loop {
        let value = attempt();
        if value.is_some() || since.get_or_insert_with(Instant::now).elapsed() >= HANDOVER {
            return value;
        }
        hint::spin_loop();
    }
}

/// A waker or a buffer's owner may panic, which must cost nobody else anything.
fn run(deferred: impl IntoIterator<Item = Deferred>) {
    for item in deferred {
        _ = catch_unwind(AssertUnwindSafe(|| item.run()));
    }
}

impl Seize for Driver {
    fn seize(&self, deadline: Instant) {
        self.contenders.fetch_add(1, Relaxed);
        mem::forget(exit::hold(&self.engine, deadline));
        self.contenders.fetch_sub(1, Relaxed);
    }
}

impl Locked<'_> {
    #[inline]
    fn unlock(&mut self) {
        self.bound = None;
        if self.deferred().is_empty() {
            self.guard = None;
            return;
        }
        let spare = mem::take(&mut *lock(&self.driver.spare));
        let mut deferred = mem::replace(self.deferred(), spare);
        self.guard = None;
        run(deferred.drain(..));
        *lock(&self.driver.spare) = deferred;
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.guard.is_some() {
            let needs_thread = self.is_dirty() || !self.driver.short_tick.load(Relaxed);
            self.unlock();
            if needs_thread {
                self.driver.queues.wakeup.wake();
            }
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        self.guard
            .as_ref()
            .and_then(|guard| guard.as_ref())
            .expect("the engine is locked")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        self.guard
            .as_mut()
            .and_then(|guard| guard.as_mut())
            .expect("the engine is locked")
    }
}

/// Shared by the handles that keep an agent running. The last to go stops it.
pub(crate) struct Running(pub(crate) Arc<Driver>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.queues.push(Command::Stop);
    }
}

impl Deref for Running {
    type Target = Arc<Driver>;

    fn deref(&self) -> &Arc<Driver> {
        &self.0
    }
}
