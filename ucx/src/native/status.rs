//! Native status codes and the errors that they stand for.

use std::ffi::CStr;
use std::fmt;

use memory::NativeStatus::Ucx;
use memory::{Error, ErrorKind, Result};
use ucx_sys::*;

/// A `ucs_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(pub ucs_status_t);

impl Status {
    pub const OK: Self = Self(UCS_OK);
    pub const UNSUPPORTED: Self = Self(UCS_ERR_UNSUPPORTED);

    /// The result of a call that involves no peer.
    pub fn check(self, what: impl fmt::Display) -> Result<()> {
        if self == Self::OK {
            return Ok(());
        }
        let kind = self.local_kind().unwrap_or(match self.0 {
            UCS_ERR_BUSY | UCS_ERR_ALREADY_EXISTS => ErrorKind::Busy,
            UCS_ERR_INVALID_ADDR | UCS_ERR_NO_ELEM => ErrorKind::InvalidInput,
            UCS_ERR_NO_DEVICE => ErrorKind::Unsupported,
            UCS_ERR_CANCELED => ErrorKind::Cancelled,
            UCS_ERR_IO_ERROR => ErrorKind::Io,
            _ => ErrorKind::Native,
        });
        Err(self.error(kind, what))
    }

    /// The error of a request on an endpoint.
    ///
    /// What a request reports when its peer dies varies with version and transport, includes
    /// `CANCELED`, and may come before the error callback. So any status that is not plainly about
    /// the request itself means that the peer is lost.
    #[cold]
    pub fn request_error(self) -> Error {
        match self.local_kind() {
            Some(kind) => self.error(kind, "UCX refused the operation"),
            None if self.0 == UCS_ERR_CANCELED => {
                Error::new(ErrorKind::PeerLost, "the connection failed")
                    .with_status(Ucx(self.0.into()))
            }
            None => self.error(ErrorKind::PeerLost, "the connection failed"),
        }
    }

    pub fn error(self, kind: ErrorKind, what: impl fmt::Display) -> Error {
        Error::new(kind, format!("{what}: {self}")).with_status(Ucx(self.0.into()))
    }

    fn local_kind(self) -> Option<ErrorKind> {
        match self.0 {
            UCS_ERR_NO_MEMORY => Some(ErrorKind::OutOfMemory),
            UCS_ERR_INVALID_PARAM => Some(ErrorKind::InvalidInput),
            UCS_ERR_UNSUPPORTED | UCS_ERR_NOT_IMPLEMENTED => Some(ErrorKind::Unsupported),
            UCS_ERR_MESSAGE_TRUNCATED => Some(ErrorKind::OutOfRange),
            UCS_ERR_EXCEEDS_LIMIT => Some(ErrorKind::LimitReached),
            _ => None,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ok(ucx) = load() else {
            return write!(f, "status {}", self.0);
        };
        // SAFETY: the function returns a static C string for any value.
        let text = unsafe { CStr::from_ptr((ucx.ucs_status_string)(self.0)) };
        f.write_str(&text.to_string_lossy())
    }
}
