//! One exchange with a server, which keeps to the caller's deadline.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use memory::{Error, ErrorKind, Result};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::sleep_until;

use super::task::Task;
use crate::operation::deadline;

const DEFAULT_LIMIT: Duration = Duration::from_secs(30);

/// An exchange of metadata that is under way. Its default deadline is 30 s.
///
/// # Cancel safety
///
/// Dropping it calls the exchange off, though the server may have acted on it already.
#[must_use = "dropping it calls the exchange off"]
pub struct DirectoryRequest<T> {
    /// `None` once it is cancelled.
    deadline: watch::Sender<Option<Instant>>,
    task: Result<Task<Result<T>>>,
}

impl<T: Send + 'static> DirectoryRequest<T> {
    pub(super) fn start(
        server: String,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let (deadline, changes) = watch::channel(Some(deadline(DEFAULT_LIMIT)));
        let task = Task::spawn(async move {
            let result = until(changes, work).await;
            result.map_err(|error| error.with_peer(server))
        });
        Self { deadline, task }
    }
}

impl<T> DirectoryRequest<T> {
    /// Fails with `TimedOut` unless it has finished within `limit` from now.
    pub fn timeout(self, limit: Duration) -> Self {
        self.deadline
            .send_modify(|end| *end = end.and(Some(deadline(limit))));
        self
    }

    /// Fails with `Cancelled` unless it has finished. The server may have acted on it already.
    pub fn cancel(&self) {
        self.deadline.send_replace(None);
    }
}

impl<T> Future for DirectoryRequest<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let task = self.task.as_mut().map_err(|error| error.clone())?;
        Poll::Ready(ready!(task.poll(context))?)
    }
}

memory::impl_debug!(DirectoryRequest<T>);

/// Runs `work` until the deadline, which the caller may move.
async fn until<T>(
    mut deadline: watch::Receiver<Option<Instant>>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut work = pin!(work);
    loop {
        let Some(end) = *deadline.borrow_and_update() else {
            let text = "the exchange of metadata was cancelled";
            return Err(Error::new(ErrorKind::Cancelled, text));
        };
        tokio::select! {
            biased;
            Ok(()) = deadline.changed() => {}
            result = &mut work => return result,
            () = sleep_until(end.into()) => {
                return Err(Error::new(ErrorKind::TimedOut, "the exchange of metadata timed out"));
            }
        }
    }
}

pub(super) async fn connect(server: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect(server).await;
    stream
        .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
        .map_err(|error| Error::io("could not connect to exchange metadata", error))
}

pub(super) fn broken(error: io::Error) -> Error {
    Error::io("could not exchange metadata", error)
}
