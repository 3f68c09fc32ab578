//! Active messages.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use memory::engine::into_raw;
use memory::{Buffer, BufferMut, Failure, Result};

use crate::endpoint::Endpoint;
use crate::engine::{Handle, Id, Peeked, ReceiveTicket, Received, Ticket};
use crate::future::{Transfer, operation};
use crate::worker::Worker;

/// An active message that has arrived. `B` is the buffer that it was received into, if any.
pub struct Message<B = ()> {
    received: Received,
    handle: Arc<Handle>,
    buffer: B,
}

/// Resolves to the next message.
///
/// # Cancel safety
/// Dropping the future, a timeout and `cancel` leave the message for the next one, ahead of its
/// sender's later ones.
#[must_use = "it does nothing unless awaited"]
pub struct Receive {
    ticket: ReceiveTicket,
}

/// Resolves to the next message, in a buffer of the caller's.
///
/// # Cancel safety
/// As for [`Receive`]. A message that has begun to arrive in the buffer is copied out of it.
#[must_use = "it does nothing unless awaited"]
pub struct ReceiveInto<B> {
    ticket: Ticket<Received>,
    handle: Option<Arc<Handle>>,
    buffer: PhantomData<fn() -> B>,
}

/// Resolves to the next message's header, size and sender.
///
/// # Cancel safety
/// Dropping the future loses nothing.
#[must_use = "it does nothing unless awaited"]
pub struct Peek {
    ticket: Ticket<Peeked>,
    handle: Arc<Handle>,
}

/// Stands for the data of a [`Message`] that has only been peeked at.
#[derive(Debug)]
#[non_exhaustive]
pub struct Queued;

operation!(Peek);
operation!(Receive);
operation!(ReceiveInto<B>);

impl Endpoint {
    /// Sends `buffer` as a message with `id`.
    ///
    /// It resolves when the buffer is free again. A large message goes by rendezvous, and waits for
    /// the peer to receive it; so does any message while the peer's receive queue is full. Messages
    /// are queued at the peer whether or not it is receiving yet.
    ///
    /// In a long run of short sends, messages are copied to a batch that leaves a little later, with
    /// no help from the caller. Only [`flush`](Self::flush) shows that a message has arrived.
    #[doc(alias = "ucp_am_send_nbx")]
    #[inline(never)]
    pub fn send<B: Buffer>(&self, id: u16, buffer: B) -> Transfer<B> {
        self.start_send(id, &[], buffer)
    }

    /// Like [`send`](Self::send), with a header that is copied. The transports limit its size:
    /// past [`Worker::max_header`] it fails with `LimitReached`.
    #[inline(never)]
    pub fn send_with_header<B: Buffer>(&self, id: u16, header: &[u8], buffer: B) -> Transfer<B> {
        self.start_send(id, header, buffer)
    }

    /// Each caller is a function of its own, since inlining so much would slow the loop around it.
    #[inline(always)]
    fn start_send<B: Buffer>(&self, id: u16, header: &[u8], buffer: B) -> Transfer<B> {
        let (shared, buffer) = (&self.handle.shared, into_raw(buffer));
        // SAFETY: the buffer was a `B`.
        let wrap = |ticket| unsafe { Transfer::new(ticket) };
        shared.send((self.connection, id), header, buffer, wrap)
    }

    /// Waits for this peer's next message with `id`. Messages that arrived whole before the
    /// endpoint ended can still be received; after them comes its error.
    ///
    /// A plain peer's message names no sender unless it has `UCP_AM_SEND_FLAG_REPLY`. It is received
    /// here if this is the worker's only endpoint, and the worker has not given out its address.
    /// Otherwise this fails with `Unsupported`, and the message is left for [`Worker::receive`].
    #[doc(
        alias = "ucp_worker_set_am_recv_handler",
        alias = "ucp_am_recv_data_nbx"
    )]
    pub fn receive(&self, id: u16) -> Receive {
        Receive::new(&self.handle, Some(self.connection), id)
    }

    /// Like [`receive`](Self::receive), into the start of a buffer in host memory. If that is too
    /// short it fails with `OutOfRange`, and the message stays queued.
    pub fn receive_into<B: BufferMut>(&self, id: u16, buffer: B) -> ReceiveInto<B> {
        ReceiveInto::new(&self.handle, Some(self.connection), id, buffer)
    }

    /// Waits as [`receive`](Self::receive) does, and leaves the message queued. Its header and size
    /// can then choose the buffer that it is received into, unless another receive takes it first.
    pub fn peek(&self, id: u16) -> Peek {
        Peek::new(&self.handle, Some(self.connection), id)
    }
}

impl Worker {
    /// Waits for the next message with `id` from any peer, taking peers in turn. One that waits on
    /// the sender's own endpoint comes first.
    pub fn receive(&self, id: u16) -> Receive {
        Receive::new(&self.handle, None, id)
    }

    /// Like [`Endpoint::receive_into`], from any peer.
    pub fn receive_into<B: BufferMut>(&self, id: u16, buffer: B) -> ReceiveInto<B> {
        ReceiveInto::new(&self.handle, None, id, buffer)
    }

    /// Like [`Endpoint::peek`], from any peer. Receive the message on its [`Message::sender`].
    pub fn peek(&self, id: u16) -> Peek {
        Peek::new(&self.handle, None, id)
    }
}

impl Message {
    /// The highest message id.
    pub const MAX_ID: u16 = u16::MAX;

    /// The data.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.received.data.as_slice()
    }

    /// Takes the data.
    pub fn into_vec(self) -> Vec<u8> {
        self.received.data.into_vec()
    }
}

impl<B: BufferMut> Message<B> {
    /// The buffer, whose first [`len`](Self::len) bytes are the data.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// Takes the buffer.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

impl<B> Message<B> {
    /// The id that it was sent with.
    pub fn id(&self) -> u16 {
        self.received.id as u16
    }

    /// The header, which may be empty.
    pub fn header(&self) -> &[u8] {
        self.received.header.as_slice()
    }

    /// The size of the data.
    pub fn len(&self) -> usize {
        self.received.len
    }

    /// Whether it has no data.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The endpoint to reply on. This handle does not keep the connection open.
    ///
    /// There is none if the sender connected by address and has gone, or is a plain program that
    /// did not set `UCP_AM_SEND_FLAG_REPLY` or that this worker has no endpoint to.
    pub fn sender(&self) -> Option<Endpoint> {
        let source = self.received.source;
        source.map(|connection| Endpoint::borrowed(self.handle.clone(), connection))
    }
}

memory::impl_debug!(Message<B>, |it| id = it.id(), len = it.len());

impl Receive {
    #[inline(always)]
    fn new(handle: &Arc<Handle>, from: Option<Id>, id: u16) -> Self {
        let ticket = ReceiveTicket::new(handle, from, id.into());
        Self { ticket }
    }
}

impl Future for Receive {
    type Output = Result<Message>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.ticket
            .poll(context)
            .map_ok(|(received, handle)| Message {
                received,
                handle,
                buffer: (),
            })
    }
}

impl<B: BufferMut> ReceiveInto<B> {
    #[inline]
    fn new(handle: &Arc<Handle>, from: Option<Id>, id: u16, buffer: B) -> Self {
        let buffer = Some(into_raw(buffer));
        let ticket = handle.shared.lock().receive(from, id.into(), buffer);
        Self {
            ticket,
            handle: Some(handle.clone()),
            buffer: PhantomData,
        }
    }
}

impl<B: BufferMut> Future for ReceiveInto<B> {
    type Output = Result<Message<B>, Failure<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // SAFETY: `new` gave the ticket a `B`.
        unsafe { self.ticket.poll_buffer(context) }.map_ok(|(received, buffer)| Message {
            received,
            handle: self.handle.take().expect("it resolves once"),
            buffer,
        })
    }
}

impl Peek {
    fn new(handle: &Arc<Handle>, from: Option<Id>, id: u16) -> Self {
        let ticket = handle.shared.lock().peek(from, id);
        let handle = handle.clone();
        Self { ticket, handle }
    }
}

impl Future for Peek {
    type Output = Result<Message<Queued>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.ticket.poll(context).map_ok(|peeked| Message {
            received: peeked.0,
            handle: self.handle.clone(),
            buffer: Queued,
        })
    }
}
