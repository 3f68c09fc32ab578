//! The reasons that an owner gives.

use memory::engine::wire::{NonZero, codec};
use memory::{Error, ErrorKind};

/// Why an owner turns a request down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Stale,
    Forbidden,
    OutOfRange,
    Overloaded,
    Unsupported,
}

codec!(enum Refusal {
    1 => Stale,
    2 => Forbidden,
    3 => OutOfRange,
    4 => Overloaded,
    5 => Unsupported,
});

impl NonZero for Refusal {}

impl Refusal {
    #[cold]
    pub fn error(self) -> Error {
        let (kind, why) = match self {
            Self::Stale => (ErrorKind::Stale, "the owner has revoked the export"),
            Self::Forbidden => (
                ErrorKind::Forbidden,
                "the export does not permit this access",
            ),
            Self::OutOfRange => (ErrorKind::OutOfRange, "the range is outside the export"),
            Self::Overloaded => (
                ErrorKind::LimitReached,
                "the owner has too many keys or requests open: try again later",
            ),
            Self::Unsupported => (ErrorKind::Unsupported, "atomics do not work on GPU memory"),
        };
        Error::new(kind, why)
    }
}
