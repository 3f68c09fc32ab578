//! Atomic operations on a word of a peer's memory.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use memory::{Error, ErrorKind, Result};

use crate::direct::Direction;
use crate::endpoint::Endpoint;
use crate::engine::Ticket;
use crate::future::operation;
use crate::remote::RemoteBlocks;
use crate::update::{Update, Verb};

/// What an atomic operation can work on: `u32` or `u64`, in the owner's byte order.
pub trait Word: sealed::Word {}

/// What to do to a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ucp_atomic_op_t")]
pub enum Atomic<W: Word> {
    /// Adds, and wraps round. Adding 0 is a load.
    Add(W),
    /// Keeps only these bits.
    And(W),
    /// Sets these bits.
    Or(W),
    /// Flips these bits.
    Xor(W),
    /// Stores this.
    Swap(W),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// What the word must hold.
        expected: W,
        /// What it then holds.
        new: W,
    },
}

/// An atomic operation that is under way. It resolves to what the word held before.
///
/// # Cancel safety
/// If the future is dropped, the operation goes on. After a timeout, the loss of the peer or a
/// revocation that overlaps it, it may or may not have taken effect.
#[must_use = "the operation has started, but its result would be lost"]
pub struct Fetch<W> {
    ticket: Ticket<u64>,
    word: PhantomData<fn() -> W>,
}

operation!(Fetch<W>);

impl Endpoint {
    /// Applies `operation` to `word`, which is 4 or 8 aligned bytes of host memory that is exported
    /// for reading and writing.
    ///
    /// It takes its key's path. Direct and served operations use the processor, and so are atomic
    /// with each other. Native ones on RDMA hardware may be atomic only with others through the
    /// same adapter.
    ///
    /// UCX has no sound native atomics on an endpoint that survives its peer. The owner
    /// then serves them, and with a plain peer they are `Unsupported` unless the endpoint is from
    /// [`connect_to_raw_unguarded`](crate::Worker::connect_to_raw_unguarded).
    ///
    /// ```
    /// use ucx::{Access, Atomic, Context, Layout, Pool, Wait};
    ///
    /// let context = Context::builder().set("NET_DEVICES", "lo").build()?;
    /// let (owner, client) = (context.worker().build()?, context.worker().build()?);
    /// let export = owner.register(&Pool::exposed(Layout::paged(1, 4096))?)?.export(Access::ReadWrite)?;
    /// let endpoint = client.connect_to(&owner.address()?).wait()?;
    /// let counter = endpoint.import(export.descriptor()).wait()?.slice(8..16)?;
    ///
    /// assert_eq!(endpoint.atomic(&counter, Atomic::Add(5_u64)).wait()?, 0);
    /// let swap = Atomic::CompareSwap { expected: 5_u64, new: 9 };
    /// assert_eq!(endpoint.atomic(&counter, swap).wait()?, 5);
    /// # Ok::<(), ucx::Error>(())
    /// ```
    #[doc(alias = "ucp_atomic_op_nbx")]
    pub fn atomic<W: Word>(&self, word: &RemoteBlocks, operation: Atomic<W>) -> Fetch<W> {
        let ticket = self.start_atomic(word, operation.erase());
        Fetch {
            ticket: ticket.unwrap_or_else(|error| Ticket::ready(Err(error), None)),
            word: PhantomData,
        }
    }

    fn start_atomic(&self, word: &RemoteBlocks, update: Update) -> Result<Ticket<u64>> {
        let (shared, len) = (&self.handle.shared, update.bytes);
        word.key
            .check(shared, Direction::Get, len, &word.selection)?;
        let key = word
            .key
            .check(shared, Direction::Put, len, &word.selection)?;
        let first = word.selection.segments(0..len).next();
        let Some(segment) = first.filter(|each| each.len == len && each.offset.is_multiple_of(len))
        else {
            let text = format!("the word must be unbroken, and start at a multiple of {len} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        };
        // SAFETY: the checks, and the selection was made from the key.
        Ok(unsafe { self.lock().atomic(self.connection, key, segment, update) })
    }
}

impl<W: Word> Atomic<W> {
    fn erase(self) -> Update {
        let (verb, operand, expected) = match self {
            Self::Add(operand) => (Verb::Add, operand, 0),
            Self::And(operand) => (Verb::And, operand, 0),
            Self::Or(operand) => (Verb::Or, operand, 0),
            Self::Xor(operand) => (Verb::Xor, operand, 0),
            Self::Swap(operand) => (Verb::Swap, operand, 0),
            Self::CompareSwap { expected, new } => (Verb::CompareSwap, new, expected.into()),
        };
        Update {
            verb,
            bytes: size_of::<W>(),
            operand: operand.into(),
            expected,
        }
    }
}

impl<W: Word> Future for Fetch<W> {
    type Output = Result<W>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<W>> {
        self.ticket.poll(context).map_ok(W::narrow)
    }
}

impl Word for u32 {}
impl Word for u64 {}

mod sealed {
    pub trait Word: Copy + Into<u64> + Send + 'static {
        fn narrow(value: u64) -> Self;
    }

    impl Word for u32 {
        fn narrow(value: u64) -> Self {
            value as Self
        }
    }

    impl Word for u64 {
        fn narrow(value: u64) -> Self {
            value
        }
    }
}
