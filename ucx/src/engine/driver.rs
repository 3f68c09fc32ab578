//! Keeps a worker moving: it spins briefly after activity, then sleeps on the wake-up descriptor.

use std::future::poll_fn;
use std::io::{self, ErrorKind::WouldBlock, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use memory::{Error, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::state::{Deferred, Shared};

#[cfg(sim)]
#[path = "../../../tests/sim/ucx/scenario/hook.rs"]
mod hook;

/// The shortest sleep, used where the wake-up descriptor cannot be relied on.
const NAP: Duration = Duration::from_millis(1);
/// Turns with nothing to show after which the driver stops believing that it is needed. Arming
/// fails without end against a frozen shared-memory peer.
const PATIENCE: u32 = 64;
/// Steps without a sleep after which a driver in a task takes its descriptor from the runtime.
const LONG_AWAKE: u32 = 1024;
/// A task that has made no step for this long, which is over two ticks, is not being run.
const STALL: Duration = Duration::from_millis(250);

struct Driver {
    shared: Arc<Shared>,
    /// A context on EFA has none, and is polled.
    wake_up: Option<Arc<OwnedFd>>,
    last_active: Instant,
    fruitless: u32,
    armed_at: Option<Instant>,
    busy_turns: u64,
}

enum Next {
    Again,
    /// If `armed`, the wake-up descriptor also ends the sleep.
    Sleep {
        until: Instant,
        armed: bool,
    },
    Exit,
}

/// A driver in a tokio task. A thread stands in while the runtime does not run it.
struct Task {
    driver: Driver,
    pulse: Arc<Pulse>,
    stand_in: Thread,
}

#[derive(Default)]
struct Pulse {
    /// The task has made a step since its stand-in last looked.
    stepped: AtomicBool,
    ended: AtomicBool,
}

struct Wakeup(UnixStream);

struct Unpark(Thread);

/// Starts the driver of a new worker.
pub(crate) fn start(shared: &Arc<Shared>, wake_up: Option<OwnedFd>) -> Result<()> {
    let wake_up = wake_up.map(Arc::new);
    let driver = || Driver {
        shared: shared.clone(),
        wake_up: wake_up.clone(),
        last_active: Instant::now(),
        fruitless: 0,
        armed_at: None,
        busy_turns: 0,
    };
    #[cfg(sim)]
    return hook::adopt(driver());
    let runtime = (Handle::try_current().ok()).filter(|_| !shared.settings.own_thread);
    let pulse = Arc::new(Pulse {
        stepped: true.into(),
        ended: runtime.is_none().into(),
    });
    let stand_in = (driver().spawn(pulse.clone()))
        .map_err(|error| Error::io("cannot start the driver's thread", error))?;
    if let Some(runtime) = runtime {
        let driver = driver();
        runtime.spawn(
            Task {
                driver,
                pulse,
                stand_in,
            }
            .run(),
        );
    }
    Ok(())
}

impl Driver {
    fn step(&mut self, waker: &Waker) -> Next {
        let mut guard = self.shared.lock();
        let state = &mut *guard;
        state
            .deferred
            .extend(state.sleeper.take().map(Deferred::Waker));
        // While futures poll for themselves, arming would only slow them and their senders.
        let relieved = mem::replace(&mut self.busy_turns, state.busy_turns) != state.busy_turns
            && !state.has_batches();
        let worked = !relieved && state.turn();
        let now = Instant::now();
        state.run_timers(now);
        state.sweep_holders();
        state.try_destroy(now);
        let worked = state.catch_up() | worked;
        if state.destroyed {
            state.stand_in = None;
            return Next::Exit;
        }
        let (mut until, mut armed) = (now + NAP * 2, false);
        if relieved {
            return Next::Sleep { until, armed };
        }
        if mem::take(&mut state.active) {
            self.last_active = now;
        }
        if worked || self.armed_at.take().is_some_and(|since| now - since > NAP) {
            self.fruitless = 0;
        }
        let idle = now - self.last_active;
        if worked || idle < state.settings.spin {
            return Next::Again;
        }
        self.fruitless = self.fruitless.saturating_add(1);
        if self.wake_up.is_none() {
            until = now + (idle / 2).clamp(NAP / 20, NAP);
        } else if self.fruitless <= PATIENCE {
            armed = state.native.as_ref().is_some_and(|native| native.arm());
            if !armed {
                return Next::Again;
            }
            until = state.next_timer();
            self.armed_at = Some(now);
            // Some completions, and the end of a peer's mapping, do not show on the descriptor.
            if state.requests > 0 || state.grants.has_leaving() || state.stop_by.is_some() {
                until = until.min(now + (idle / 2).max(NAP));
            }
        } else {
            // One more try at arming follows each nap.
            until = now + NAP;
            self.fruitless = PATIENCE - 1;
        }
        state.sleeper = Some(waker.clone());
        state.wake_driver = false;
        Next::Sleep { until, armed }
    }

    fn give_way(&self) {
        for _ in 0..PATIENCE {
            if !self.shared.is_contended() {
                return;
            }
            thread::yield_now();
        }
    }

    fn spawn(self, task: Arc<Pulse>) -> io::Result<Thread> {
        let (wakeup, ear) = UnixStream::pair()?;
        wakeup.set_nonblocking(true)?;
        ear.set_nonblocking(true)?;
        let waker = Arc::new(Wakeup(wakeup)).into();
        let builder = thread::Builder::new().name("ucx-driver".into());
        let spawned = builder.spawn(move || self.run(&task, &waker, &ear))?;
        Ok(spawned.thread().clone())
    }

    fn run(mut self, task: &Pulse, waker: &Waker, mut ear: &UnixStream) {
        let unpark = Arc::new(Unpark(thread::current())).into();
        loop {
            while !task.ended.load(Relaxed) && task.stepped.swap(false, Relaxed) {
                self.stand_by(task, &unpark);
            }
            if !task.ended.load(Relaxed) {
                self.shared.lock().stand_in = Some(waker.clone());
            }
            match self.step(waker) {
                Next::Again => self.give_way(),
                Next::Sleep { until, armed } => {
                    let wake_up = self.wake_up.as_deref().filter(|_| armed);
                    let wake_up = wake_up.map_or(-1, AsRawFd::as_raw_fd);
                    if sleep([ear.as_raw_fd(), wake_up], until) {
                        let _ = ear.read(&mut [0; 64]);
                    }
                }
                Next::Exit => return,
            }
        }
    }

    /// Leaves the worker to its task for a while. The sender of a burst may block that task's
    /// runtime, so batches are sent from here too.
    fn stand_by(&self, task: &Pulse, waker: &Waker) {
        let until = Instant::now() + STALL;
        let is_over = || task.ended.load(Relaxed) || Instant::now() >= until;
        while !is_over() {
            let mut state = self.shared.lock();
            if state.has_batches() {
                state.turn();
                state.keep_driving();
                drop(state);
            } else {
                state.stand_in = Some(waker.clone());
                drop(state);
                thread::park_timeout(until.saturating_duration_since(Instant::now()));
            }
            if !is_over() {
                thread::sleep(NAP);
            }
        }
    }
}

/// Waits for either descriptor to be readable, and says whether the first is.
fn sleep(descriptors: [RawFd; 2], until: Instant) -> bool {
    let mut descriptors = descriptors.map(|fd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    });
    let left = until.saturating_duration_since(Instant::now());
    let timeout = libc::timespec {
        tv_sec: left.as_secs() as _,
        tv_nsec: left.subsec_nanos().into(),
    };
    // SAFETY: the array has two entries. An interruption is only an early wake-up.
    unsafe { libc::ppoll(descriptors.as_mut_ptr(), 2, &timeout, ptr::null()) };
    descriptors[0].revents != 0
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        // A full socket is ringing already.
        if let Err(error) = (&self.0).write(&[0])
            && error.kind() != WouldBlock
        {
            tracing::debug!(%error, "the driver has gone");
        }
    }
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Task {
    async fn run(mut self) {
        let Self { driver, pulse, .. } = &mut self;
        let (mut wake_up, mut awake) = (None, 0u32);
        let mut timer = pin!(tokio::time::sleep(NAP));
        poll_fn(|context| {
            pulse.stepped.store(true, Relaxed);
            let next = driver.step(context.waker());
            awake = match next {
                Next::Sleep { armed: true, .. } => 0,
                Next::Sleep { .. } => LONG_AWAKE,
                _ => awake.saturating_add(1),
            };
            // While the runtime watches the descriptor, every packet pays for telling it.
            if awake >= LONG_AWAKE {
                wake_up = None;
            } else if awake == 0 && wake_up.is_none() {
                wake_up = driver.wake_up.as_ref().and_then(|each| watch(each).ok());
            }
            let again = match next {
                Next::Exit => return Poll::Ready(()),
                Next::Again => {
                    driver.give_way();
                    true
                }
                Next::Sleep { until, armed } => {
                    if timer.deadline() != until.into() || timer.is_elapsed() {
                        timer.as_mut().reset(until.into());
                    }
                    let readable = armed
                        && match wake_up.as_ref().map(|fd| fd.poll_read_ready(context)) {
                            Some(Poll::Ready(Ok(mut ready))) => {
                                ready.clear_ready();
                                true
                            }
                            Some(Poll::Pending) => false,
                            _ => return Poll::Ready(()),
                        };
                    readable || timer.as_mut().poll(context).is_ready()
                }
            };
            // One step a poll, so that the runtime's other tasks run in between. A plain wake would
            // keep its timers, its sockets and its `block_on` future waiting for dozens of steps.
            if again {
                let _ = pin!(tokio::task::yield_now()).poll(context);
            }
            Poll::Pending
        })
        .await;
    }
}

/// The result must be dropped before `descriptor`.
fn watch(descriptor: &OwnedFd) -> io::Result<AsyncFd<RawFd>> {
    // Its successor needs a far newer tokio.
    #[allow(deprecated)]
    AsyncFd::with_interest(descriptor.as_raw_fd(), Interest::READABLE)
}

impl Drop for Task {
    fn drop(&mut self) {
        self.pulse.ended.store(true, Relaxed);
        self.stand_in.unpark();
    }
}
