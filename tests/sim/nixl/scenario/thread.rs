//! An agent's thread, which the simulator steps. Nothing else in the scenario sees the engine's insides.

use std::cell::Cell;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crate::driver::Driver;

thread_local!(static HANDED: Cell<Option<mpsc::Receiver<Arc<Driver>>>> = const { Cell::new(None) });

pub(super) struct Thread {
    driver: Arc<Driver>,
    last: [Instant; 3],
}

/// In place of the driver's own.
pub(crate) fn spawn(_busy_poll: bool) -> crate::Result<mpsc::Sender<Arc<Driver>>> {
    let (hand_over, handed) = mpsc::channel();
    HANDED.set(Some(handed));
    Ok(hand_over)
}

impl Thread {
    /// That of the agent which has just been built.
    pub(super) fn take() -> Self {
        Self {
            driver: HANDED.take().unwrap().try_recv().unwrap(),
            last: [Instant::now(); 3],
        }
    }

    /// When it can next run.
    pub(super) fn due(&self) -> Duration {
        self.driver.queues.wakeup.due()
    }

    /// Returns false if it has ended.
    pub(super) fn step(&mut self) -> bool {
        self.driver.queues.wakeup.resume();
        let goes_on = self.driver.step(false, &mut self.last);
        if !goes_on {
            self.driver.finish();
        }
        goes_on
    }
}
