//! The reasons that an owner gives.

use memory::engine::wire::Reader;
use memory::{Error, ErrorKind, Result};

/// Why an owner turns a request down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Stale = 1,
    Forbidden = 2,
    OutOfRange = 3,
    Overloaded = 4,
    Unsupported = 5,
}

impl Refusal {
    pub(super) fn read(reader: &mut Reader<'_>) -> Result<Option<Self>> {
        Ok(Some(match reader.u8()? {
            0 => return Ok(None),
            1 => Self::Stale,
            2 => Self::Forbidden,
            3 => Self::OutOfRange,
            4 => Self::Overloaded,
            5 => Self::Unsupported,
            _ => return Err(reader.malformed("its reason is unknown")),
        }))
    }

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
