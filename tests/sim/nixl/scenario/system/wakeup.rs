//! In place of the engine's `wakeup` module. A sleep returns at once, and is only noted.

use std::io;
use std::os::fd::RawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nixl_sys::{system, up_to};
use sim::clock::now;

/// How far a thread oversleeps, at most.
const SLACK: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) struct Wakeup {
    process: usize,
    is_woken: AtomicBool,
    /// When the sleep ends, and whether traffic ends it sooner.
    sleep: Mutex<Option<(Duration, bool)>>,
}

impl Wakeup {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            process: system::newest(),
            is_woken: false.into(),
            sleep: None.into(),
        })
    }

    pub(crate) fn watch(&self, _set: RawFd) -> bool {
        true
    }

    pub(crate) fn wake(&self) {
        self.is_woken.store(true, Relaxed);
    }

    pub(crate) fn take_traffic(&self) -> bool {
        system::next_traffic(self.process).is_some_and(|time| time <= now())
    }

    pub(crate) fn sleep(&self, limit: Duration, on_traffic: bool) {
        *self.sleep.lock().unwrap() = Some((now() + limit + up_to(SLACK), on_traffic));
    }

    /// When the thread can next run.
    pub(crate) fn due(&self) -> Duration {
        match *self.sleep.lock().unwrap() {
            Some((until, on_traffic)) if !self.is_woken.load(Relaxed) => {
                let traffic = system::next_traffic(self.process).filter(|_| on_traffic);
                traffic.map_or(until, |traffic| traffic.min(until))
            }
            _ => Duration::ZERO,
        }
    }

    /// Ends the sleep, if there is one.
    pub(crate) fn resume(&self) {
        if self.sleep.lock().unwrap().take().is_some() {
            self.is_woken.store(false, Relaxed);
        }
    }
}
