use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Match on [`kind`](Self::kind); the text is for people. It is one line, with
/// control characters escaped, because parts of it come from peers.
#[derive(Clone)]
pub struct Error(Arc<Details>);

/// The classes of [`Error`] that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The peer died, closed the connection or stopped answering. Connect again.
    PeerLost,
    /// The deadline passed.
    TimedOut,
    /// This side or the peer called the operation off.
    Cancelled,
    /// The handle names something that was revoked, has expired, or belongs to an earlier incarnation
    /// of the peer.
    Stale,
    /// An argument makes no sense.
    InvalidInput,
    /// A block, range or window lies outside its memory.
    OutOfRange,
    /// The export does not permit this access.
    Forbidden,
    /// The blocks or the name are in use.
    Busy,
    /// Bytes from outside are truncated, corrupted, oversized or of another kind.
    Malformed,
    /// This library version, transport or machine cannot do it.
    Unsupported,
    /// A native library was not found, or is too old.
    LibraryMissing,
    /// An allocation failed.
    OutOfMemory,
    /// A stated limit was reached.
    LimitReached,
    /// This side has closed the handle or shut down.
    Closed,
    /// The peer did not accept the connection.
    Refused,
    /// Two things that must agree do not.
    Mismatch,
    /// Nothing goes by that name.
    NotFound,
    /// The operating system reported an error.
    Io,
    /// The native library reported an error that fits no other kind.
    Native,
}

/// A status code, and the library whose it is. Their numbers overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NativeStatus {
    /// A `ucs_status_t`.
    Ucx(i32),
    /// A `nixl_capi_status_t`.
    Nixl(i32),
    /// A `CUresult`.
    Cuda(u32),
}

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    peer: Option<String>,
    status: Option<NativeStatus>,
    /// An `io::Error` alone would keep `Error` from crossing `catch_unwind`.
    source: Option<Arc<AssertUnwindSafe<io::Error>>>,
}

impl Error {
    /// An error whose `message` says what was tried and what to do next.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            peer: None,
            status: None,
            source: None,
        }))
    }

    /// An error of the operating system, met while doing `what`. It stays the
    /// [`source`](std::error::Error::source), with its errno.
    #[cold]
    pub fn io(what: impl fmt::Display, error: io::Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            Io::ConnectionRefused => ErrorKind::Refused,
            Io::ConnectionReset | Io::ConnectionAborted | Io::BrokenPipe | Io::UnexpectedEof => {
                ErrorKind::PeerLost
            }
            Io::TimedOut => ErrorKind::TimedOut,
            Io::OutOfMemory => ErrorKind::OutOfMemory,
            Io::InvalidInput if error.raw_os_error().is_none() => ErrorKind::InvalidInput,
            Io::AddrInUse => ErrorKind::Busy,
            Io::NotFound => ErrorKind::NotFound,
            _ => ErrorKind::Io,
        };
        let mut this = Self::new(kind, format!("{what}: {error}"));
        Arc::make_mut(&mut this.0).source = Some(Arc::new(AssertUnwindSafe(error)));
        this
    }

    /// Puts `what` was being done before the text, and keeps all else.
    #[doc(hidden)]
    #[must_use]
    pub fn context(mut self, what: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).message = format!("{what}: {}", self.0.message);
        self
    }

    /// Names the peer that the error concerns.
    #[must_use]
    pub fn with_peer(mut self, peer: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).peer = Some(peer.to_string());
        self
    }

    /// Records the native library's status code.
    #[must_use]
    pub fn with_status(mut self, status: NativeStatus) -> Self {
        Arc::make_mut(&mut self.0).status = Some(status);
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The peer that the error concerns, if any, with nothing escaped.
    pub fn peer(&self) -> Option<&str> {
        self.0.peer.as_deref()
    }

    /// The native library's status code, if it reported the error.
    pub fn status(&self) -> Option<NativeStatus> {
        self.0.status
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Escaped(&self.0.message))?;
        self.peer()
            .map_or(Ok(()), |peer| write!(f, " (peer {})", Escaped(peer)))
    }
}

/// Text that cannot end a line, drive a terminal or reorder what follows it.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            // Escaping these would escape text twice when one error quotes another.
            '"' | '\'' | '\\' => write!(f, "{character}"),
            _ => write!(f, "{}", character.escape_debug()),
        })
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.source.as_ref()?.0)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::PeerLost => Io::ConnectionReset,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Refused => Io::ConnectionRefused,
            ErrorKind::Closed => Io::NotConnected,
            ErrorKind::InvalidInput | ErrorKind::OutOfRange => Io::InvalidInput,
            ErrorKind::Malformed => Io::InvalidData,
            ErrorKind::Forbidden => Io::PermissionDenied,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::OutOfMemory => Io::OutOfMemory,
            ErrorKind::NotFound => Io::NotFound,
            _ => Io::Other,
        };
        Self::new(kind, error)
    }
}

#[test]
fn an_error_of_the_system_keeps_its_errno() {
    let error = Error::io("cannot open", io::Error::from_raw_os_error(libc::EMFILE)).with_peer("a");
    let source =
        std::error::Error::source(&error).and_then(|each| each.downcast_ref::<io::Error>());
    assert_eq!(source.unwrap().raw_os_error(), Some(libc::EMFILE));
}
