//! Steps a worker's driver only when its thread would run.

use std::cell::Cell;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use fake_ucx::control;
use sim::Flag;
use sim::clock::now;

thread_local!(static ADOPTED: Cell<Option<Step>> = const { Cell::new(None) });

/// One step of the engine's driver. `None` says that it has ended.
type Step = Box<dyn FnMut(&Waker) -> Option<Sleep>>;

#[derive(Default)]
pub struct Sleep {
    pub time: Duration,
    /// The wake-up descriptor ends it too.
    pub armed: bool,
}

pub struct Driver {
    step: Step,
    worker: usize,
    flag: Arc<Flag>,
    until: Duration,
    armed: bool,
}

pub fn adopt(step: Step) {
    ADOPTED.set(Some(step));
}

impl Driver {
    /// The driver of the worker that has just been built.
    pub fn new(worker: usize) -> Self {
        Self {
            step: ADOPTED.take().expect("a worker has a driver"),
            worker,
            flag: Flag::new(),
            until: now(),
            armed: false,
        }
    }

    /// When it next runs, as things stand.
    pub fn due(&self) -> Duration {
        if self.flag.is_set() {
            return now();
        }
        let signal = self.armed.then(|| control::next_signal(self.worker));
        signal.flatten().unwrap_or(self.until).min(self.until)
    }

    /// Says whether it goes on.
    pub fn step(&mut self) -> bool {
        self.flag.take();
        let Some(sleep) = (self.step)(&self.flag.clone().into()) else {
            return false;
        };
        self.until = now() + sleep.time;
        self.armed = sleep.armed;
        true
    }
}
