//! One exchange with a server, on a thread of its own that keeps to the caller's deadline.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use memory::engine::lock;
use memory::{Error, ErrorKind, Result};
use socket2::SockRef;

use crate::format::metadata::MAX_BYTES;
use crate::operation::deadline;

const DEFAULT_LIMIT: Duration = Duration::from_secs(30);
/// How often the thread looks at the deadline.
pub(super) const SLICE: Duration = Duration::from_millis(20);

/// An exchange of metadata that is under way. Its default deadline is 30 s.
///
/// # Cancel safety
///
/// Dropping it calls the exchange off, though the server may have acted on it already.
#[must_use = "dropping it calls the exchange off"]
pub struct DirectoryRequest<T> {
    deadline: Deadline,
    outcome: Arc<Mutex<Outcome<T>>>,
}

struct Outcome<T> {
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

#[derive(Clone)]
pub(super) struct Deadline {
    /// The caller's, who may move it.
    request: Arc<Mutex<Instant>>,
    /// That of one attempt.
    attempt: Option<Instant>,
}

pub(super) struct Socket<'a> {
    stream: TcpStream,
    deadline: &'a Deadline,
}

impl<T: Send + 'static> DirectoryRequest<T> {
    pub(super) fn start(
        server: String,
        work: impl FnOnce(&Deadline) -> Result<T> + Send + 'static,
    ) -> Self {
        let exchange = Self {
            deadline: Deadline {
                request: Arc::new(Mutex::new(deadline(DEFAULT_LIMIT))),
                attempt: None,
            },
            outcome: Arc::new(Mutex::new(Outcome {
                result: None,
                waker: None,
            })),
        };
        let (deadline, shared) = (exchange.deadline.clone(), exchange.outcome.clone());
        let spawned = thread::Builder::new()
            .name("nixl-exchange".into())
            .spawn(move || {
                let result = work(&deadline).map_err(|error| error.with_peer(server));
                let mut outcome = lock(&shared);
                outcome.result = Some(result);
                let waker = outcome.waker.take();
                drop(outcome);
                waker.into_iter().for_each(Waker::wake);
            });
        if let Err(error) = spawned {
            lock(&exchange.outcome).result =
                Some(Err(Error::io("could not start a thread", error)));
        }
        exchange
    }
}

impl<T> DirectoryRequest<T> {
    /// Fails with `TimedOut` unless it has finished within `limit` from now.
    pub fn timeout(self, limit: Duration) -> Self {
        *lock(&self.deadline.request) = deadline(limit);
        self
    }
}

impl<T> Future for DirectoryRequest<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let waker = context.waker().clone();
        let mut outcome = lock(&self.outcome);
        let (result, replaced) = (outcome.result.take(), outcome.waker.replace(waker));
        drop((outcome, replaced));
        result.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for DirectoryRequest<T> {
    fn drop(&mut self) {
        *lock(&self.deadline.request) = Instant::now();
    }
}

impl<T> fmt::Debug for DirectoryRequest<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DirectoryRequest").finish_non_exhaustive()
    }
}

impl Deadline {
    pub(super) fn within(&self, limit: Duration) -> Self {
        Self {
            request: self.request.clone(),
            attempt: Some(deadline(limit)),
        }
    }

    pub(super) fn left(&self) -> Result<Duration> {
        let request = *lock(&self.request);
        let end = self.attempt.map_or(request, |attempt| attempt.min(request));
        let left = end.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(Error::new(
                ErrorKind::TimedOut,
                "the exchange of metadata timed out",
            ));
        }
        Ok(left)
    }

    pub(super) fn connect(&self, server: SocketAddr) -> Result<Socket<'_>> {
        // The first attempts are short, since the caller may be about to shorten the deadline.
        let mut patience = SLICE;
        let stream = loop {
            match TcpStream::connect_timeout(&server, patience.min(self.left()?)) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    patience = (4 * patience).min(DEFAULT_LIMIT)
                }
                result => break result,
            }
        };
        let configured = stream.and_then(|stream| {
            stream.set_read_timeout(Some(SLICE))?;
            stream.set_write_timeout(Some(SLICE))?;
            stream.set_nodelay(true).map(|()| stream)
        });
        let stream = configured
            .map_err(|error| Error::io("could not connect to exchange metadata", error))?;
        Ok(Socket {
            stream,
            deadline: self,
        })
    }
}

impl Socket<'_> {
    /// Has the connection end with a reset. NIXL's listener takes an orderly end for a pause, and
    /// would keep its descriptor for good.
    pub(super) fn reset_on_close(&self) -> Result<()> {
        let set = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        set.map_err(|error| Error::io("could not set up the socket", error))
    }

    pub(super) fn send(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.retry(|stream| stream.write(bytes))?..];
        }
        Ok(())
    }

    /// Appends what comes next, and returns false at the end of the stream.
    pub(super) fn receive(&mut self, bytes: &mut Vec<u8>) -> Result<bool> {
        if bytes.len() > 2 * MAX_BYTES {
            return Err(Error::new(
                ErrorKind::Malformed,
                "the server's answer is too long",
            ));
        }
        let mut chunk = [0; 16 << 10];
        let len = self.retry(|stream| stream.read(&mut chunk))?;
        bytes.extend_from_slice(&chunk[..len]);
        Ok(len > 0)
    }

    fn retry(
        &mut self,
        mut call: impl FnMut(&mut TcpStream) -> io::Result<usize>,
    ) -> Result<usize> {
        loop {
            self.deadline.left()?;
            match call(&mut self.stream) {
                Err(error) if is_transient(&error) => {}
                result => {
                    return result.map_err(|error| Error::io("could not exchange metadata", error));
                }
            }
        }
    }
}

pub(super) fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
    )
}
