//! Byte messages between a test and its peer.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use crate::wait::{PATIENCE, unblock};

/// One end of an ordered stream of messages. Use it from one thread at a time in each direction.
#[derive(Clone, Debug)]
pub struct Channel {
    stream: Arc<UnixStream>,
    other: Arc<str>,
}

impl Channel {
    pub(crate) fn new(stream: UnixStream, other: &str) -> Self {
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self {
            stream: Arc::new(stream),
            other: other.into(),
        }
    }

    /// Sends one message. A large one blocks until the other end reads.
    #[track_caller]
    pub fn send(&self, message: impl AsRef<[u8]>) {
        let message = message.as_ref();
        let frame = [&message.len().to_le_bytes(), message].concat();
        if let Err(error) = (&*self.stream).write_all(&frame) {
            panic!("cannot send to {}: {error}", self.other);
        }
    }

    /// Blocks for the next message.
    #[track_caller]
    pub fn recv(&self) -> Vec<u8> {
        match self.recv_timeout(PATIENCE) {
            Ok(message) => message,
            Err(error) => panic!("no message from {}: {error}", self.other),
        }
    }

    /// Blocks for the next message, which is text.
    #[track_caller]
    pub fn recv_string(&self) -> String {
        String::from_utf8(self.recv()).unwrap()
    }

    /// Blocks for the next message, which must be `message`.
    #[track_caller]
    pub fn expect(&self, message: &str) {
        assert_eq!(self.recv_string(), message, "from {}", self.other);
    }

    /// [`recv`](Self::recv) for a task whose thread has other tasks to run. If the future is
    /// dropped once polled, the next message is lost.
    pub async fn recv_async(&self) -> Vec<u8> {
        let channel = self.clone();
        unblock(move || channel.recv()).await
    }

    /// The next message, `TimedOut` if none begins within `limit`, or another error if the other
    /// end is gone.
    pub fn recv_timeout(&self, limit: Duration) -> io::Result<Vec<u8>> {
        let mut stream = &*self.stream;
        let mut length = [0; size_of::<usize>()];
        stream.set_read_timeout(Some(limit.max(Duration::from_micros(1))))?;
        stream
            .read_exact(&mut length[..1])
            .map_err(|error| match error.kind() {
                ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
                ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "it has exited"),
                _ => error,
            })?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.read_exact(&mut length[1..])?;
        let mut message = vec![0; usize::from_le_bytes(length)];
        stream.read_exact(&mut message)?;
        Ok(message)
    }
}
