//! The server's side of NIXL's listener protocol.

use std::collections::HashMap;
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use memory::engine::lock;
use memory::{Error, ErrorKind, Result};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::{self, AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::task::{Task, Thread};
use crate::format::metadata::{Command, MAX_BYTES};

const MAX_CLIENTS: usize = 256;
/// The most that is held of unfinished messages, and again of announcements.
const MAX_HELD: usize = 4 * MAX_BYTES;
const MAX_ANNOUNCEMENTS: usize = 1024;
/// The time that a client has to finish a message and take its answer. For the first message it
/// runs from the connection, and for later ones from their first byte.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long to wait for a free descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// Answers NIXL's metadata listener protocol on one address, until it is dropped.
///
/// Anybody who connects can fetch the metadata that it was given, so bind it where only peers
/// reach. What they send is only queued for [`receive`](Self::receive). It holds 256 connections, closing
/// the longest idle for a new one, and hangs up on a client that stalls for 5 s or whose message
/// finds the queue full, at 1,024 announcements or 64 MiB.
pub struct MetadataListener {
    address: SocketAddr,
    shared: Arc<Shared>,
    announcements: mpsc::Receiver<(Announcement, OwnedSemaphorePermit)>,
    socket: Arc<TcpListener>,
    task: Task<()>,
}

/// What a client has told a [`MetadataListener`]. Nothing vouches for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Announcement {
    /// Somebody's metadata.
    Published(Vec<u8>),
    /// The agent of this name is said to be leaving.
    Withdrawn(String),
}

struct Shared {
    answer: Mutex<Bytes>,
    announcements: mpsc::Sender<(Announcement, OwnedSemaphorePermit)>,
    /// The bytes that further announcements may have.
    room: Arc<Semaphore>,
    clients: Mutex<HashMap<task::Id, Client>>,
}

struct Client {
    task: AbortHandle,
    /// When it connected or last finished a message.
    active: Instant,
    /// The bytes of its unfinished message.
    held: usize,
}

impl MetadataListener {
    /// Listens on `address`, where port 0 picks one, and gives `metadata` to whoever asks. More than
    /// 16 MiB is `InvalidInput`.
    pub fn bind(address: SocketAddr, metadata: &[u8]) -> Result<Self> {
        let answer = Mutex::new(answer(metadata)?);
        let thread = Thread::get()?;
        let listen = || {
            let socket = std::net::TcpListener::bind(address)?;
            socket.set_nonblocking(true)?;
            let _entered = thread.runtime.enter();
            let address = socket.local_addr()?;
            Ok((address, Arc::new(TcpListener::from_std(socket)?)))
        };
        let (address, socket) =
            listen().map_err(|error| Error::io(format!("could not listen on {address}"), error))?;
        let (sender, announcements) = mpsc::channel(MAX_ANNOUNCEMENTS);
        let shared = Arc::new(Shared {
            answer,
            announcements: sender,
            room: Arc::new(Semaphore::new(MAX_HELD)),
            clients: Mutex::default(),
        });
        Ok(Self {
            address,
            task: Task::spawn(accept(socket.clone(), shared.clone()))?,
            shared,
            announcements,
            socket,
        })
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Replaces the metadata that it gives out, within the same limit.
    pub fn set_metadata(&self, metadata: &[u8]) -> Result<()> {
        answer(metadata).map(|answer| *lock(&self.shared.answer) = answer)
    }

    /// The next announcement.
    ///
    /// # Cancel safety
    ///
    /// One leaves the queue only as the future resolves, so dropping it loses none.
    pub async fn receive(&mut self) -> Announcement {
        let next = task::coop::unconstrained(self.announcements.recv()).await;
        next.expect("the listener holds a sender").0
    }
}

impl Drop for MetadataListener {
    /// Frees the port now, and not only when its task has stopped.
    fn drop(&mut self) {
        if !self.task.is_inherited() {
            _ = SockRef::from(&*self.socket).shutdown(Shutdown::Both);
        }
    }
}

memory::impl_debug!(MetadataListener, |it| address = it.address);

fn answer(metadata: &[u8]) -> Result<Bytes> {
    if metadata.len() > MAX_BYTES {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            "metadata has at most 16 MiB",
        ));
    }
    Ok(Command::Load(metadata).to_bytes().into())
}

async fn accept(listener: Arc<TcpListener>, shared: Arc<Shared>) {
    let mut tasks = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        let client = Client {
            task: tasks.spawn(serve(stream, shared.clone())),
            active: Instant::now(),
            held: 0,
        };
        shared.update(|clients| _ = clients.insert(client.task.id(), client));
    }
}

/// Serves one client. It returns, with `None`, to hang up.
async fn serve(mut stream: TcpStream, shared: Arc<Shared>) -> Option<()> {
    let mut incoming = Vec::new();
    loop {
        let message = serve_message(&mut stream, &mut incoming, &shared);
        timeout(PATIENCE, message).await.ok()??;
        // NIXL keeps its connection between messages, and would lose the next if it were closed.
        if incoming.is_empty() {
            stream.peek(&mut [0]).await.ok()?;
        }
    }
}

async fn serve_message(
    stream: &mut TcpStream,
    incoming: &mut Vec<u8>,
    shared: &Shared,
) -> Option<()> {
    let (command, len) = loop {
        if let Some(parsed) = Command::parse(incoming).ok()? {
            break parsed;
        }
        shared.update_own(|client| client.held = incoming.len());
        if stream.read_buf(incoming).await.ok()? == 0 {
            return None;
        }
    };
    match command {
        Command::Send => {
            let answer = lock(&shared.answer).clone();
            stream.write_all(&answer).await.ok()?;
        }
        Command::Load(metadata) => {
            shared.announce(Announcement::Published(metadata.into()), len)?
        }
        Command::Invalidate(name) => shared.announce(Announcement::Withdrawn(name.into()), len)?,
    }
    *incoming = incoming.split_off(len);
    shared.update_own(|client| {
        client.active = Instant::now();
        client.held = incoming.len();
    });
    Some(())
}

impl Shared {
    fn announce(&self, announcement: Announcement, len: usize) -> Option<()> {
        let room = self.room.clone().try_acquire_many_owned(len as u32).ok()?;
        self.announcements.try_send((announcement, room)).ok()
    }

    /// Changes the record of the client whose task this is.
    fn update_own(&self, change: impl FnOnce(&mut Client)) {
        self.update(|clients| _ = clients.get_mut(&task::id()).map(change));
    }

    /// Makes a change, and hangs up on a client if that passes a limit.
    fn update(&self, change: impl FnOnce(&mut HashMap<task::Id, Client>)) {
        let mut clients = lock(&self.clients);
        change(&mut clients);
        clients.retain(|_, client| !client.task.is_finished());
        let evicted = if clients.len() > MAX_CLIENTS {
            clients.values().min_by_key(|client| client.active)
        } else if clients.values().map(|client| client.held).sum::<usize>() > MAX_HELD {
            clients.values().max_by_key(|client| client.held)
        } else {
            None
        };
        if let Some(task) = evicted.map(|client| client.task.clone()) {
            clients.remove(&task.id());
            task.abort();
        }
    }
}
