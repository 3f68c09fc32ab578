//! A child of the engine's `driver` module, which hands each driver to the simulator.

use std::time::Instant;

use super::{Driver, Next};
use crate::scenario::driver::{self, Sleep};

pub(super) fn adopt(mut driver: Driver) -> memory::Result<()> {
    driver::adopt(Box::new(move |waker| match driver.step(waker) {
        Next::Again => Some(Sleep::default()),
        Next::Sleep { until, armed } => Some(Sleep {
            time: until.saturating_duration_since(Instant::now()),
            armed,
        }),
        Next::Exit => None,
    }));
    Ok(())
}
