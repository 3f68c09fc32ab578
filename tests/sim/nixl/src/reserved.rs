//! Memory that the engine has given back, and on which no access may begin.
//!
//! The ledger knows only the accesses that have begun. A peer may also begin one later.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

thread_local! {
    /// Each range's end, and how it came back, by its start.
    static RANGES: RefCell<BTreeMap<usize, (usize, &'static str)>> = RefCell::default();
}

/// Fails the seed if an access can land on `range`, now or later, although `event` has happened.
pub fn insert(range: Range<usize>, event: &'static str) {
    sim::ledger::assert_idle(range.start, range.len(), event);
    RANGES.with_borrow_mut(|ranges| ranges.insert(range.start, (range.end, event)));
}

/// Lets accesses begin again on the range that starts at `start`.
pub fn remove(start: usize) {
    RANGES.with_borrow_mut(|ranges| ranges.remove(&start));
}

pub(crate) fn check(address: usize, len: usize, what: &str) {
    RANGES.with_borrow(|ranges| {
        if let Some((_, &(end, event))) = ranges.range(..address + len).next_back() {
            assert!(end <= address, "{what} has begun after {event}");
        }
    });
}
