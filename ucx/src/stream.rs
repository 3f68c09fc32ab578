//! An endpoint's byte stream.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use memory::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::endpoint::Endpoint;
use crate::future::Completion;

/// The bytes that an endpoint and its peer exchange in order, like a TCP stream's.
///
/// Reads and writes copy, so they borrow their buffers safely. A writer waits when it is 1 MiB ahead
/// of the reader. Shutting it down or dropping it ends this side's bytes, and the peer then reads
/// the end of the stream. If the endpoint ends without that, the peer reads what had arrived and
/// then an error, whose inner error is an [`Error`].
///
/// A plain peer gets UCX's own stream, which has no end and no flow control. It is disconnected if
/// it gets further ahead than the worker's receive queue or 1 MiB, whichever is more.
///
/// # Cancel safety
/// A read or write that is pending has done nothing, so any timer can give it a deadline.
///
/// ```
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let context = ucx::Context::builder().set("NET_DEVICES", "lo").build()?;
/// let (client, server) = (context.worker().build()?, context.worker().build()?);
/// let listener = server.listen("127.0.0.1:0".parse()?)?;
/// let connecting = client.connect(listener.local_addr());
/// let mut reader = listener.accept().await?.accept().await?.stream()?;
/// let mut writer = connecting.await?.stream()?;
///
/// writer.write_all(b"in order").await?;
/// writer.shutdown().await?;
/// let mut text = String::new();
/// reader.read_to_string(&mut text).await?;
/// assert_eq!(text, "in order");
/// # Ok(())
/// # }
/// ```
#[doc(alias = "ucp_stream_send_nbx", alias = "ucp_stream_recv_nbx")]
pub struct Stream {
    endpoint: Endpoint,
    flushing: Option<Completion>,
    /// Something has been sent that no flush covers.
    dirty: bool,
    ended: bool,
}

impl Endpoint {
    /// Takes the endpoint's stream, which keeps it open as a clone would. To read and write in
    /// two tasks, use `tokio::io::split`.
    ///
    /// # Errors
    /// `Busy` if it has been taken before.
    pub fn stream(&self) -> Result<Stream> {
        self.lock().claim_stream(self.connection)?;
        Ok(Stream {
            endpoint: self.clone(),
            flushing: None,
            dirty: false,
            ended: false,
        })
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (mut state, connection) = (self.endpoint.lock(), self.endpoint.connection);
        (state.read_stream(connection, context.waker(), buffer)).map_err(to_io)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.dirty = true;
        let (mut state, connection) = (self.endpoint.lock(), self.endpoint.connection);
        state
            .write_stream(connection, context.waker(), data)
            .map_err(to_io)
    }

    /// Waits until what was written has left this process.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        if std::mem::take(&mut this.dirty) {
            this.flushing = Some(this.endpoint.flush());
        }
        let Some(flushing) = &mut this.flushing else {
            return Poll::Ready(Ok(()));
        };
        let result = ready!(Pin::new(flushing).poll(context));
        this.flushing = None;
        this.dirty = result.is_err();
        Poll::Ready(result.map_err(to_io))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.ended {
            let connection = self.endpoint.connection;
            self.endpoint.lock().end_stream(connection).map_err(to_io)?;
            self.ended = true;
            self.dirty = true;
        }
        self.poll_flush(context)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.endpoint.lock().drop_stream(self.endpoint.connection);
    }
}

memory::impl_debug!(Stream, |it| endpoint = it.endpoint);

/// A stream that has been shut down is a broken pipe.
fn to_io(error: Error) -> io::Error {
    match error.kind() {
        ErrorKind::Closed => io::Error::new(io::ErrorKind::BrokenPipe, error),
        _ => error.into(),
    }
}
