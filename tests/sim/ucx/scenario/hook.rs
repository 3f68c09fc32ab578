//! A child of the engine's `driver` module, which hands each driver to the simulator.

use super::Driver;

pub(super) fn adopt(_driver: Driver) -> memory::Result<()> {
    Ok(())
}
