//! Envelopes on a byte stream.

use memory::engine::wire::HEADER_BYTES;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
};
use tokio::net::tcp::WriteHalf;
use tokio::sync::Semaphore;

use super::message::{Frame, Framed, Message};
use crate::{Error, ErrorKind, Result};

/// A control connection.
pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A point of the handshake that neither side passes before both have come to it.
pub(super) struct Barrier<'a> {
    pub writer: WriteHalf<'a>,
    /// Whoever reads the connection adds a permit for each `Ping`.
    pub arrivals: &'a Semaphore,
}

impl Barrier<'_> {
    pub async fn wait(&mut self) -> Result<()> {
        let message = Message::Ping;
        send(&mut self.writer, &Frame { ticket: 0, message }).await?;
        let arrival = self.arrivals.acquire().await;
        arrival.expect("it is never closed").forget();
        Ok(())
    }
}

pub(super) async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    value: &impl Framed,
) -> Result<()> {
    stream.write_all(&value.to_bytes()).await.map_err(broken)
}

/// Memory grows with the bytes that arrive, not with the length that the header claims.
pub(super) async fn receive<T: Framed>(stream: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    let mut bytes = vec![0; HEADER_BYTES];
    stream.read_exact(&mut bytes).await.map_err(broken)?;
    let len = T::FORMAT.envelope_bytes(&bytes)?;
    let mut rest = stream.take((len - HEADER_BYTES) as u64);
    rest.read_to_end(&mut bytes).await.map_err(broken)?;
    if bytes.len() < len {
        return Err(broken(std::io::ErrorKind::UnexpectedEof.into()));
    }
    T::from_bytes(&bytes)
}

/// Like `receive`, with no copy of an envelope that came in one piece.
pub(super) async fn receive_buffered<T: Framed>(
    stream: &mut (impl AsyncBufRead + Unpin),
) -> Result<T> {
    let buffer = stream.fill_buf().await.map_err(broken)?;
    if buffer.len() >= HEADER_BYTES
        && let Some(envelope) = buffer.get(..T::FORMAT.envelope_bytes(buffer)?)
    {
        let (len, value) = (envelope.len(), T::from_bytes(envelope));
        stream.consume(len);
        return value;
    }
    receive(stream).await
}

pub(super) fn broken(error: std::io::Error) -> Error {
    let why = match error.kind() {
        std::io::ErrorKind::UnexpectedEof => "the peer closed the connection".into(),
        _ => format!("the connection broke: {error}"),
    };
    Error::new(ErrorKind::PeerLost, why)
}
