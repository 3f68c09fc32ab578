//! The thread that sees one GPU's copies and events through, so that no other waits for them.
//!
//! It polls. A host function on the stream would wake it later, and never after a GPU fault.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::context::Context;
use super::extent::{Addressing, Extent};
use super::slot::{LaunchSlot, load_kernel};
use crate::error::{Error, ErrorKind, Result};
use crate::raw::dependency::{Action, Dependency};
use crate::raw::sync::lock;

/// The launches that run at once.
const SLOTS: usize = 4;
/// The copies that may wait for a slot.
const MAX_QUEUED: usize = 1 << 16;
/// A large batch takes about a tenth of a millisecond, which a sleep would double.
const SPIN: Duration = Duration::from_micros(500);
const MAX_SLEEP: Duration = Duration::from_millis(1);

pub(super) struct CopyEngine {
    pub context: Context,
    inbox: Mutex<CopyQueue>,
    arrived: Condvar,
}

pub(super) struct CopyJob {
    pub source: Extent,
    pub target: Extent,
    pub done: Box<dyn FnOnce(Result<()>) + Send>,
}

#[derive(Default)]
struct CopyQueue {
    idle: Vec<LaunchSlot>,
    queued: VecDeque<CopyJob>,
    running: Vec<Launch>,
    watched: Vec<(Arc<dyn Dependency>, Action)>,
}

struct Launch {
    slot: LaunchSlot,
    job: CopyJob,
    launched: Result<()>,
}

impl CopyEngine {
    /// Starts an engine that lasts as long as the process.
    pub fn start(context: Context) -> Result<Arc<Self>> {
        let kernel = load_kernel(context)?;
        let idle = (0..SLOTS)
            .map(|_| LaunchSlot::new(context, kernel))
            .collect::<Result<_>>()?;
        let copy_engine = Arc::new(Self {
            context,
            inbox: Mutex::new(CopyQueue {
                idle,
                ..CopyQueue::default()
            }),
            arrived: Condvar::new(),
        });
        let own = copy_engine.clone();
        thread::Builder::new()
            .name(format!("xferguard-gpu{}", context.ordinal))
            .spawn(move || own.run())
            .map_err(|error| Error::io("cannot start the GPU's thread", error))?;
        Ok(copy_engine)
    }

    /// Starts a copy. Its `done` is called on the engine's thread, unless this fails.
    ///
    /// # Safety
    /// The extents are of one size and on this GPU or the host, and stay valid until `done`.
    pub unsafe fn submit(&self, job: CopyJob) -> Result<()> {
        let mut inbox = lock(&self.inbox);
        if inbox.queued.len() >= MAX_QUEUED {
            let text = format!("{MAX_QUEUED} copies are waiting for the GPU: await some first");
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        // A launch on an idle stream only enqueues, and doing it here hides the time that the
        // engine's thread takes to wake. Staging is real work, and stays on that thread.
        if inbox.queued.is_empty()
            && matches!(job.source.0, Addressing::Kernel(_))
            && let Some(slot) = inbox.idle.pop()
        {
            drop(inbox);
            let running = Launch::start(slot, job);
            lock(&self.inbox).running.push(running);
        } else {
            inbox.queued.push_back(job);
            drop(inbox);
        }
        self.arrived.notify_one();
        Ok(())
    }

    /// Runs `action` on the engine's thread once `dependency` has happened or failed.
    pub fn watch(&self, dependency: Arc<dyn Dependency>, action: Action) {
        lock(&self.inbox).watched.push((dependency, action));
        self.arrived.notify_one();
    }

    fn run(&self) {
        let (mut running, mut watched) = (Vec::new(), Vec::new());
        let mut last_change = Instant::now();
        loop {
            let mut inbox = lock(&self.inbox);
            let quiet = last_change.elapsed();
            if !inbox.has_work() {
                if running.is_empty() && watched.is_empty() {
                    let woken = self.arrived.wait(inbox);
                    inbox = woken.unwrap_or_else(PoisonError::into_inner);
                } else if running.is_empty() || quiet > SPIN {
                    let woken = self.arrived.wait_timeout(inbox, MAX_SLEEP.min(quiet / 8));
                    inbox = woken.unwrap_or_else(PoisonError::into_inner).0;
                }
            }
            let mut changed = inbox.has_work();
            running.append(&mut inbox.running);
            watched.append(&mut inbox.watched);
            let next = inbox.next_launch();
            drop(inbox);

            running.extend(next.map(|(slot, job)| Launch::start(slot, job)));
            let mut index = 0;
            while let Some(launch) = running.get_mut(index) {
                match launch.poll() {
                    Some(outcome) => {
                        self.finish(running.remove(index), outcome);
                        changed = true;
                    }
                    None => index += 1,
                }
            }
            for (_, action) in
                watched.extract_if(.., |(dependency, _)| dependency.is_open().unwrap_or(true))
            {
                shielded(action);
                changed = true;
            }
            if changed {
                last_change = Instant::now();
            } else {
                thread::yield_now();
            }
        }
    }

    /// A copy that needs more launches goes to the back of the queue, so that it delays no other.
    fn finish(&self, Launch { slot, job, .. }: Launch, outcome: Result<()>) {
        let mut inbox = lock(&self.inbox);
        inbox.idle.push(slot);
        if outcome.is_ok() && job.target.len() > 0 {
            inbox.queued.push_back(job);
        } else {
            drop(inbox);
            shielded(|| (job.done)(outcome));
        }
    }
}

impl CopyQueue {
    fn has_work(&self) -> bool {
        !self.running.is_empty()
            || !self.watched.is_empty()
            || (!self.queued.is_empty() && !self.idle.is_empty())
    }

    fn next_launch(&mut self) -> Option<(LaunchSlot, CopyJob)> {
        if self.queued.is_empty() {
            return None;
        }
        let slot = self.idle.pop()?;
        self.queued.pop_front().map(|job| (slot, job))
    }
}

impl Launch {
    fn start(mut slot: LaunchSlot, mut job: CopyJob) -> Self {
        let launched = match job.target.len() {
            0 => Ok(()),
            // SAFETY: the slot came from the idle list, and `submit`'s caller vouched for the job.
            _ => unsafe { slot.launch(&mut job.source, &mut job.target) },
        };
        Self {
            slot,
            job,
            launched,
        }
    }

    fn poll(&mut self) -> Option<Result<()>> {
        // SAFETY: the target is the one that was launched.
        match unsafe { self.slot.poll(&mut self.job.target) } {
            Ok(false) => None,
            ended => Some(self.launched.clone().and(ended.map(drop))),
        }
    }
}

/// Wakers and destructors are the application's code, and the engine must outlive their panics.
fn shielded(call: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(call));
}
