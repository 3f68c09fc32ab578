//! Tells a peer that this side closes the connection by choice, so that the peer counts no loss.
//!
//! A link may end in a `Drop`, which cannot wait. So the goodbye goes only if the stream takes it at once.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::unconstrained;

use super::engine::Channel;
use super::link::{Link, LinkTask};
use super::message::{Frame, Hello, Message, Purpose};
use super::stream::{Stream, send};
use crate::ErrorKind;

/// A control connection that says goodbye when it is dropped, unless its link has failed.
struct Parting<S: Stream> {
    stream: S,
    link: Arc<OnceLock<Arc<Link>>>,
    /// A link flushes only whole frames, so nothing is half sent then.
    is_flushed: bool,
}

/// [`Link::begin`], for a link that ends with a goodbye.
pub(super) fn begin_link(
    peer: Hello,
    channel: Channel,
    stream: impl Stream + 'static,
    dialled: bool,
) -> LinkTask {
    let link = Arc::new(OnceLock::new());
    let parting = Parting {
        stream,
        link: link.clone(),
        // A server has yet to send the handshake's last message.
        is_flushed: dialled,
    };
    let task = Link::begin(peer, channel, parting, dialled);
    _ = link.set(task.link().clone());
    task
}

impl<S: Stream> Drop for Parting<S> {
    fn drop(&mut self) {
        let goodbye = async {
            if self.is_flushed && self.link.get()?.lost().await.kind() == ErrorKind::Closed {
                let (key, purpose) = (String::new(), Purpose::Goodbye);
                let message = Message::Open { key, purpose };
                _ = send(&mut self.stream, &Frame { ticket: 0, message }).await;
            }
            Some(())
        };
        unconstrained(goodbye).now_or_never();
    }
}

impl<S: Stream> AsyncRead for Parting<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: Stream> AsyncWrite for Parting<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.is_flushed = false;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = ready!(Pin::new(&mut self.stream).poll_flush(context));
        self.is_flushed = flushed.is_ok();
        Poll::Ready(flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
