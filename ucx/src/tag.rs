//! Tagged messages.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use memory::engine::into_raw;
use memory::{Buffer, BufferMut, Failure, Result};

use crate::endpoint::Endpoint;
use crate::engine::{Filter, Handle, Id, Received, Ticket};
use crate::future::{Transfer, operation};
use crate::native::TagInfo;
use crate::worker::Worker;

/// The tags that a receive or probe takes. A plain `u64` converts to exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tags {
    tag: u64,
    mask: u64,
}

/// A tagged message. `B` is the buffer that it was received into, and nothing after a probe.
#[doc(alias = "ucp_tag_recv_info_t")]
pub struct Tagged<B = ()> {
    label: TagInfo,
    buffer: B,
}

/// A posted tag receive.
///
/// # Cancel safety
/// Dropping the future, or its timing out, takes the receive back. A message that has matched it
/// goes to the next receive, ahead of its sender's later ones.
#[must_use = "dropping it takes the receive back"]
pub struct TagReceive<B> {
    ticket: Ticket<Received>,
    /// Makes the buffer from the message's own vector, if the receive was given none.
    allocate: Option<fn(Vec<u8>) -> B>,
}

/// Resolves when a message is waiting, and leaves it there.
///
/// # Cancel safety
/// Dropping the future loses nothing.
#[must_use = "it does nothing unless awaited"]
pub struct TagProbe {
    ticket: Ticket<TagInfo>,
}

operation!(TagProbe);

impl Endpoint {
    /// Sends `buffer` with `tag`. It resolves when the buffer is free again, which for a large
    /// message is when the peer has received it.
    ///
    /// A small message is queued at the peer. While that queue is full, the send waits.
    ///
    /// ```
    /// use ucx::{Context, Tags, Wait};
    ///
    /// let context = Context::builder().set("NET_DEVICES", "lo").build()?;
    /// let (client, server) = (context.worker().build()?, context.worker().build()?);
    /// let endpoint = client.connect_to(&server.address()?).wait()?;
    ///
    /// let receive = server.tag_receive(Tags::masked(0x700, 0xf00), vec![0; 64]);
    /// endpoint.tag_send(0x742, b"hello".to_vec()).wait()?;
    /// let message = receive.wait()?;
    /// assert_eq!(message.tag(), 0x742);
    /// assert_eq!(&message.buffer()[..message.len()], b"hello");
    /// # Ok::<(), ucx::Error>(())
    /// ```
    #[doc(alias = "ucp_tag_send_nbx")]
    #[inline]
    pub fn tag_send<B: Buffer>(&self, tag: u64, buffer: B) -> Transfer<B> {
        self.send_tagged(tag, false, buffer)
    }

    /// Like [`tag_send`](Self::tag_send), but resolves only once a receive has matched it.
    #[doc(alias = "ucp_tag_send_sync_nbx")]
    pub fn tag_send_sync<B: Buffer>(&self, tag: u64, buffer: B) -> Transfer<B> {
        self.send_tagged(tag, true, buffer)
    }

    /// Like [`Worker::tag_receive`], but fails when this endpoint ends, unless the whole message
    /// has arrived. It still matches any peer's message, so give each peer tags of its own.
    #[inline]
    pub fn tag_receive<B: BufferMut>(&self, tags: impl Into<Tags>, buffer: B) -> TagReceive<B> {
        let filter = tags.into().filter(Some(self.connection));
        TagReceive::fill(&self.handle, filter, buffer)
    }

    /// Like [`Worker::tag_receive_vec`], but fails when this endpoint ends.
    pub fn tag_receive_vec(&self, tags: impl Into<Tags>) -> TagReceive<Vec<u8>> {
        TagReceive::allocate(&self.handle, tags.into().filter(Some(self.connection)))
    }

    /// Like [`Worker::tag_probe`], but fails when this endpoint ends.
    pub fn tag_probe(&self, tags: impl Into<Tags>) -> TagProbe {
        TagProbe::new(&self.handle, tags.into().filter(Some(self.connection)))
    }

    #[inline]
    fn send_tagged<B: Buffer>(&self, tag: u64, synchronous: bool, buffer: B) -> Transfer<B> {
        let (shared, buffer) = (&self.handle.shared, into_raw(buffer));
        let ticket = shared.tag_send(self.connection, tag, synchronous, buffer);
        // SAFETY: the buffer was a `B`.
        unsafe { Transfer::new(ticket) }
    }
}

impl Worker {
    /// Receives the first message with one of `tags`, from any peer, into the start of `buffer`.
    /// Receives match in the order in which they were called.
    ///
    /// A message that is too long is dropped, and the receive fails with `OutOfRange`. The loss of
    /// a peer fails it, with `PeerLost`, only if that peer's message has matched it and is on its
    /// way.
    #[doc(alias = "ucp_tag_recv_nbx")]
    #[inline]
    pub fn tag_receive<B: BufferMut>(&self, tags: impl Into<Tags>, buffer: B) -> TagReceive<B> {
        TagReceive::fill(&self.handle, tags.into().filter(None), buffer)
    }

    /// Receives a message of any size into a vector of that size. It takes only messages that no
    /// [`tag_receive`](Self::tag_receive) is waiting for.
    #[doc(alias = "ucp_tag_msg_recv_nbx")]
    pub fn tag_receive_vec(&self, tags: impl Into<Tags>) -> TagReceive<Vec<u8>> {
        TagReceive::allocate(&self.handle, tags.into().filter(None))
    }

    /// Waits for a message with one of `tags` that no receive has matched, and gives its tag and
    /// size.
    pub fn tag_probe(&self, tags: impl Into<Tags>) -> TagProbe {
        TagProbe::new(&self.handle, tags.into().filter(None))
    }

    /// Like [`tag_probe`](Self::tag_probe), without waiting.
    #[doc(alias = "ucp_tag_probe_nb")]
    pub fn try_tag_probe(&self, tags: impl Into<Tags>) -> Option<Tagged> {
        let filter = tags.into().filter(None);
        let label = self.lock().try_tag_probe(filter)?;
        Some(Tagged { label, buffer: () })
    }
}

impl Tags {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// The tags that agree with `tag` in the bits that are set in `mask`.
    pub const fn masked(tag: u64, mask: u64) -> Self {
        let tag = tag & mask;
        Self { tag, mask }
    }

    #[inline]
    fn filter(self, endpoint: Option<Id>) -> Filter {
        let Self { tag, mask } = self;
        Filter {
            tag,
            mask,
            endpoint,
        }
    }
}

impl From<u64> for Tags {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

impl<B> Tagged<B> {
    /// The tag that it was sent with.
    pub fn tag(&self) -> u64 {
        self.label.tag
    }

    /// The size of the data.
    pub fn len(&self) -> usize {
        self.label.len
    }

    /// Whether it has no data.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<B: BufferMut> Tagged<B> {
    /// The buffer, whose first [`len`](Self::len) bytes are the data.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// Takes the buffer.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

memory::impl_debug!(Tagged<B>, |it| tag = it.tag(), len = it.len());

impl<B> TagReceive<B> {
    /// Fails with `TimedOut` unless it is done within `limit` from now. The worker keeps the
    /// deadline, so it needs no runtime.
    pub fn timeout(self, limit: Duration) -> Self {
        self.ticket.set_timeout(limit);
        self
    }

    /// Takes the receive back if no message has matched it: it then fails with `Cancelled`, and
    /// has its buffer at once. Otherwise it goes on, and resolves to that message.
    #[doc(alias = "ucp_request_cancel")]
    pub fn cancel(&self) {
        self.ticket.visit(|state, id| state.cancel_tag_receive(id));
    }
}

impl<B: BufferMut> TagReceive<B> {
    #[inline]
    fn fill(handle: &Handle, filter: Filter, buffer: B) -> Self {
        let buffer = Some(into_raw(buffer));
        let ticket = handle.shared.lock().tag_receive(filter, buffer);
        let allocate = None;
        Self { ticket, allocate }
    }
}

impl TagReceive<Vec<u8>> {
    fn allocate(handle: &Handle, filter: Filter) -> Self {
        Self {
            ticket: handle.shared.lock().tag_receive(filter, None),
            allocate: Some(std::convert::identity),
        }
    }
}

impl<B: BufferMut> Future for TagReceive<B> {
    type Output = Result<Tagged<B>, Failure<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(allocate) = self.allocate else {
            // SAFETY: the ticket was given a `B`.
            return unsafe { self.ticket.poll_buffer(context) }.map_ok(|(message, buffer)| {
                let label = message.label();
                Tagged { label, buffer }
            });
        };
        let outcome = self.ticket.poll(context).map_ok(|message| Tagged {
            label: message.label(),
            buffer: allocate(message.data.into_vec()),
        });
        outcome.map_err(|error| Failure::new(error, allocate(Vec::new())))
    }
}

memory::impl_debug!(TagReceive<B>);

impl TagProbe {
    fn new(handle: &Handle, filter: Filter) -> Self {
        let ticket = handle.shared.lock().tag_probe(filter);
        Self { ticket }
    }
}

impl Future for TagProbe {
    type Output = Result<Tagged>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.ticket
            .poll(context)
            .map_ok(|label| Tagged { label, buffer: () })
    }
}
