//! How a case can fail.

use std::fmt::Display;
use std::process::{self, Command};
use std::time::Duration;

use crate::case::words;

const FIRST_STATUS: i32 = 80;

/// A wait that lasts this long is a hang.
pub fn patience() -> Duration {
    Duration::from_secs(number("CHAOS_PATIENCE").unwrap_or(40))
}

/// The value of an environment variable.
pub fn number(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")),
    )
}

/// Whether the environment asks for the part of the suite that `CHAOS_ONLY` calls `name`.
pub fn is_wanted(name: &str) -> bool {
    let only = std::env::var("CHAOS_ONLY").unwrap_or_default();
    let names_it = |group: &str| group.split(',').any(|word| word == name);
    std::env::var_os("CHAOS_CASE").is_none() && only.split_whitespace().all(names_it)
}

words! {
    Class {
        Crash = "crashes",
        Hang = "hangs",
        Corrupt = "corrupt bytes",
        FalseSuccess = "false successes",
        /// An error where there should be none, or of a kind that tells the caller nothing.
        WrongError = "wrong errors",
        /// Descriptors, memory or quarantine that never came back.
        Leak = "leaks",
    }
}

#[derive(Debug)]
pub struct Finding {
    pub class: Class,
    pub text: String,
}

impl Class {
    pub fn found<T>(self, text: impl Display) -> Result<T, Finding> {
        Err(Finding {
            class: self,
            text: text.to_string(),
        })
    }

    /// Ends a node at once, with a status that tells the class.
    pub fn exit(self, text: impl Display) -> ! {
        eprintln!("{text}");
        if std::env::var_os("CHAOS_GDB").is_some() {
            let stacks = ["-batch", "-ex", "thread apply all bt 25", "-p"];
            _ = Command::new("gdb")
                .args(stacks)
                .arg(process::id().to_string())
                .status();
        }
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(FIRST_STATUS + self as i32) }
    }

    pub fn of_status(code: Option<i32>) -> Self {
        let known = |class: &Self| code == Some(FIRST_STATUS + *class as i32);
        Self::ALL.iter().copied().find(known).unwrap_or(Self::Crash)
    }
}
