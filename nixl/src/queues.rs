//! The queues between handles and the engine: commands go in, and completions come out.
//!
//! Its locks are held for moments and never over a native call, so an executor can always take
//! them, however long the engine is busy.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use memory::engine::{Geometry, Quarantine, RawBuffer, Selection, lock};
use memory::{Access, Error, ErrorKind, Layout, Location, Result};

use crate::completions::{CompletionTable, Ticket};
use crate::connection_info::ConnectionInfo;
use crate::format::envelope::Metadata;
use crate::format::serdes::RawMetadata;
use crate::inbox::Inbox;
use crate::info::{Domains, MemoryKind, Transport};
use crate::native::{Answer, Direction};
use crate::wakeup::Wakeup;

pub(crate) struct Queues {
    /// `None` once the engine has stopped.
    pub(crate) commands: Mutex<Option<VecDeque<Command>>>,
    /// Whether `commands` may be non-empty.
    pub(crate) queued: AtomicBool,
    pub(crate) completions: Mutex<CompletionTable>,
    pub(crate) inbox: Mutex<Inbox>,
    pub(crate) wakeup: Wakeup,
    pub(crate) quarantine: Quarantine,
    /// A task has gone to sleep and relies on the agent's thread.
    pub(crate) wanted: AtomicBool,
    /// The agent's thread is ignoring traffic, because a caller is polling inline.
    pub(crate) caller_polling: AtomicBool,
}

pub(crate) enum Command {
    Start(Ticket, Op),
    Update(Ticket, OpUpdate),
    Release(Resource),
    /// The user has made room for this connection's notifications.
    Credit(u64),
    /// A storage backend has answered this batch of a query.
    Answers(u64, Result<Vec<Answer>>),
    Stop,
}

pub(crate) enum Op {
    Transfer(TransferRequest),
    /// The runs of a range list, which share the ticket. There is at least one.
    List(Vec<ListRun>),
    Notify(Arc<ConnectionInfo>, Bytes),
    Connect(Metadata),
    ConnectPlain(RawMetadata),
    Import(Arc<ConnectionInfo>, u64),
    Lost(Arc<ConnectionInfo>),
    Close(Arc<ConnectionInfo>),
    Query(MemoryKind, Vec<Vec<u8>>),
    Revoke {
        export: u64,
        plain: bool,
    },
    Shutdown(Instant),
}

pub(crate) struct TransferRequest {
    pub(crate) how: TransferKind,
    pub(crate) buffer: RawBuffer,
    pub(crate) key: Arc<Key>,
    pub(crate) remote: Selection,
    /// Whether the whole transfer, of which this may be one run, is at most `SMALL`.
    pub(crate) is_small: bool,
}

pub(crate) struct ListRun {
    /// The index of its first range.
    pub(crate) index: usize,
    pub(crate) order: TransferRequest,
}

#[derive(Clone)]
pub(crate) enum TransferKind {
    Native(Direction),
    Prepared(Arc<Token>),
    Pull,
}

pub(crate) enum OpUpdate {
    Deadline(Instant),
    /// Adds a notification to a transfer, which may have ended and taken the rest with it.
    Notify {
        bytes: Bytes,
        connection: u64,
        deadline: Option<Instant>,
    },
    Cancel,
    Abandon,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource {
    Connection(u64),
    Registration { pool: u64 },
    Export(u64),
    Key { connection: u64, key: u64 },
    Plan { connection: u64, plan: u64 },
    View(u64),
}

/// Tells the engine when the last user of a resource has gone.
pub(crate) struct Token {
    pub(crate) queues: Arc<Queues>,
    pub(crate) resource: Resource,
}

/// Memory or storage at the far end of a connection, as NIXL has it loaded.
#[derive(Clone, Debug)]
pub(crate) struct Key {
    pub(crate) connection: Arc<ConnectionInfo>,
    /// Its number, if the owner granted it and so can revoke it.
    pub(crate) id: Option<u64>,
    pub(crate) geometry: Geometry,
    pub(crate) kind: MemoryKind,
    pub(crate) location: Location,
    pub(crate) transport: Transport,
    /// The domains here from which RDMA reaches it.
    pub(crate) rdma: Domains,
    /// The same for CUDA IPC, with which UCX does not register stream-ordered memory.
    pub(crate) cuda_ipc: Domains,
    /// Whether a READ that UCX would emulate is to be staged instead.
    pub(crate) guarded: bool,
    /// The owner could not register the pool, so NIXL has no key, and every read is staged.
    pub(crate) served: bool,
    pub(crate) access: Access,
    /// Each region's address and device number.
    pub(crate) regions: Box<[(usize, u64)]>,
    pub(crate) _token: Option<Arc<Token>>,
}

impl Queues {
    pub(crate) fn new(wakeup: Wakeup, quarantine: Quarantine) -> Self {
        Self {
            commands: Mutex::new(Some(VecDeque::with_capacity(16))),
            queued: AtomicBool::new(false),
            completions: Mutex::default(),
            inbox: Mutex::default(),
            wakeup,
            quarantine,
            wanted: AtomicBool::new(false),
            caller_polling: AtomicBool::new(false),
        }
    }

    /// Queues a command for the agent's thread, or gives it back if that has stopped.
    pub(crate) fn push(&self, command: Command) -> Option<Command> {
        let mut commands = lock(&self.commands);
        let Some(queue) = &mut *commands else {
            return Some(command);
        };
        queue.push_back(command);
        self.queued.store(true, Relaxed);
        drop(commands);
        self.wakeup.wake();
        None
    }

    /// Called by whoever holds the engine's lock, so commands are handled in order.
    pub(crate) fn pop(&self) -> Option<Command> {
        let mut commands = lock(&self.commands);
        let command = commands.as_mut()?.pop_front();
        self.queued.store(command.is_some(), Relaxed);
        command
    }

    pub(crate) fn token(self: &Arc<Self>, resource: Resource) -> Token {
        Token {
            queues: self.clone(),
            resource,
        }
    }
}

impl Key {
    /// A key to host memory that nobody granted, and of whose transport nothing is known.
    pub(crate) fn new(
        connection: Arc<ConnectionInfo>,
        layout: Layout,
        regions: Box<[(usize, u64)]>,
    ) -> Self {
        Self {
            connection,
            id: None,
            geometry: Geometry::uniform(layout),
            kind: MemoryKind::Dram,
            location: Location::Host,
            transport: Transport::Unknown,
            rdma: Domains::NONE,
            cuda_ipc: Domains::NONE,
            guarded: false,
            served: false,
            access: Access::ReadWrite,
            regions,
            _token: None,
        }
    }

    /// Refuses a key of another connection.
    #[inline]
    pub(crate) fn check_connection(&self, connection: &Arc<ConnectionInfo>) -> Result<()> {
        if Arc::ptr_eq(connection, &self.connection) {
            return Ok(());
        }
        let owner = &self.connection.name;
        let text = format!("the key is of another connection, to {owner}: import it again");
        Err(connection.error(ErrorKind::Stale, text))
    }

    /// Checks a transfer's permission, and that its two sides are of one length.
    #[inline]
    pub(crate) fn check(&self, direction: Direction, local: usize, remote: usize) -> Result<()> {
        let (permitted, verb) = match direction {
            Direction::Read => (self.access.can_read(), "reading"),
            Direction::Write => (self.access.can_write(), "writing"),
        };
        if !permitted {
            let text = format!("{verb} is not permitted: the access is {:?}", self.access);
            return Err(self.connection.error(ErrorKind::Forbidden, text));
        }
        if local != remote {
            let text = format!("the buffer has {local} bytes, but the other side {remote}");
            return Err(self.connection.error(ErrorKind::Mismatch, text));
        }
        Ok(())
    }

    /// What carries transfers with memory here that is registered with `domains`. Between the host
    /// and a GPU, only RDMA is one-sided.
    #[inline]
    pub(crate) fn transport_with(&self, local: Location, domains: Domains) -> Transport {
        let alike = (local == Location::Host) == (self.location == Location::Host);
        match self.transport {
            Transport::Cma if alike => Transport::Cma,
            _ if alike && self.cuda_ipc.shared_with(domains) != Domains::NONE => Transport::CudaIpc,
            _ if self.rdma.shared_with(domains) != Domains::NONE => Transport::Rdma,
            Transport::Tcp => Transport::Tcp,
            _ => Transport::Unknown,
        }
    }

    pub(crate) fn is_memory(&self) -> bool {
        matches!(self.kind, MemoryKind::Dram | MemoryKind::Vram)
    }
}

impl TransferRequest {
    /// Its error once the engine no longer has its connection.
    pub(crate) fn ended(&self) -> Error {
        match self.how {
            TransferKind::Prepared(_) => self.key.connection.outlived(),
            _ => self.key.connection.ended(),
        }
    }
}

impl TransferKind {
    /// Which way the bytes go, unless a plan says that.
    #[inline]
    pub(crate) fn direction(&self) -> Direction {
        match self {
            Self::Native(direction) => *direction,
            _ => Direction::Read,
        }
    }
}

impl ListRun {
    /// Names the range at fault.
    pub(crate) fn blame(index: usize) -> impl Fn(Error) -> Error {
        move |error| error.context(format_args!("range {index}"))
    }

    /// The buffers of runs that are refused.
    pub(crate) fn bundle(runs: Vec<Self>) -> RawBuffer {
        RawBuffer::bundle(runs.into_iter().map(|run| run.order.buffer).collect())
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.queues.push(Command::Release(self.resource));
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.resource.fmt(f)
    }
}
