//! The combinations that no wrapper can make safe. `docs/safety.md` lists them.
//!
//! Those in [`LIMITS`] run like all others. Only the very abort that is named here is put down to
//! the library, and the tally counts these cases apart.

use crate::case::{Case, Route};

pub struct Limit {
    /// Its name in the tally and in the manual.
    pub name: &'static str,
    pub applies: fn(&Case) -> bool,
    /// What the library may print as it aborts the owner.
    pub last_words: &'static [&'static str],
}

/// Without RDMA hardware, UCX emulates a put or get with messages, and the owner's handlers in
/// `rma_sw.c` treat a reply that cannot be sent as fatal. One that had to wait first stays in the
/// queue of the failed endpoint, which asserts that it is empty.
pub const LIMITS: &[Limit] = &[Limit {
    name: "`Path::Native` over TCP",
    applies: |case| {
        !support::on_verbs() && case.setting.route == Route::Native && case.traffic.needs_key()
    },
    last_words: &["Fatal: unexpected error", "stubs.c"],
}];

pub fn of(case: &Case) -> Option<&'static Limit> {
    LIMITS.iter().find(|limit| (limit.applies)(case))
}

#[test]
fn the_manual_lists_every_limit() {
    let manual = include_str!("../../docs/safety.md");
    for limit in LIMITS {
        for words in limit.last_words.iter().chain([&limit.name]) {
            assert!(manual.contains(words), "{words}");
        }
    }
}
