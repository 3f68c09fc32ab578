//! Ties the rows of `docs/troubleshooting.md` to the tests that provoke them.

use std::fmt::Display;

/// Requires that `text`, a real error or output, has `message` in it.
///
/// `message` is a string literal, and the same as one in the first column of
/// `docs/troubleshooting.md`. `tests/it/troubleshooting.rs` fails for a message there that has no
/// such call, and for a call that has no row.
#[track_caller]
pub fn provokes_row(message: &'static str, text: impl Display) {
    let text = text.to_string();
    assert!(text.contains(message), "{text:?} does not say {message:?}");
}
