//! The server's side of NIXL's listener protocol.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use bytes::{Buf, Bytes};
use memory::engine::lock;
use memory::{Error, Result};
use socket2::SockRef;

use super::request::{SLICE, is_transient};
use crate::format::metadata::{Command, MAX_BYTES};

const MAX_CLIENTS: usize = 256;
/// The most that is held of unfinished messages, and again of announcements.
const MAX_HELD: usize = 4 * MAX_BYTES;
const MAX_ANNOUNCEMENTS: usize = 1024;
/// The time a client has for its first message, for the rest of any message, and for an answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// Answers NIXL's metadata listener protocol on one address, until it is dropped.
///
/// Anybody who connects can fetch the metadata that it was given, so bind it where only peers
/// reach. What they send is only queued for [`receive`](Self::receive). It holds 256 connections, closing
/// the longest idle for a new one, and hangs up on a client that stalls for 5 s or whose message
/// finds the queue full, at 1,024 announcements or 64 MiB.
pub struct MetadataListener {
    address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
    socket: Arc<TcpListener>,
    /// Closing it ends the thread.
    _alive: UnixStream,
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

#[derive(Default)]
struct Shared {
    answer: Bytes,
    queue: VecDeque<(Announcement, usize)>,
    waker: Option<Waker>,
}

struct Client {
    stream: TcpStream,
    incoming: Vec<u8>,
    outgoing: Bytes,
    /// When it connected or last finished a message, and by when it must finish the next.
    active: Instant,
    deadline: Option<Instant>,
}

impl MetadataListener {
    /// Listens on `address`, where port 0 picks one, and gives `metadata` to whoever asks.
    pub fn bind(address: SocketAddr, metadata: &[u8]) -> Result<Self> {
        let start = || {
            let listener = Arc::new(TcpListener::bind(address)?);
            listener.set_nonblocking(true)?;
            let (alive, watch) = UnixStream::pair()?;
            let this = Self {
                address: listener.local_addr()?,
                shared: Arc::default(),
                socket: listener.clone(),
                _alive: alive,
            };
            this.set_metadata(metadata);
            let shared = this.shared.clone();
            thread::Builder::new()
                .name("nixl-listener".into())
                .spawn(move || serve(&listener, &watch, &shared))?;
            Ok(this)
        };
        start().map_err(|error| Error::io(format!("could not listen on {address}"), error))
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Replaces the metadata that it gives out.
    pub fn set_metadata(&self, metadata: &[u8]) {
        lock(&self.shared).answer = Command::Load(metadata).to_bytes().into();
    }

    /// The next announcement.
    ///
    /// # Cancel safety
    ///
    /// One leaves the queue only as the future resolves, so dropping it loses none.
    pub async fn receive(&mut self) -> Announcement {
        poll_fn(|context| {
            let waker = context.waker().clone();
            let mut shared = lock(&self.shared);
            let (next, replaced) = (shared.queue.pop_front(), shared.waker.replace(waker));
            drop((shared, replaced));
            next.map_or(Poll::Pending, |(announcement, _)| Poll::Ready(announcement))
        })
        .await
    }
}

impl Drop for MetadataListener {
    /// Frees the port now, and not only when the thread ends.
    fn drop(&mut self) {
        _ = SockRef::from(&*self.socket).shutdown(Shutdown::Both);
    }
}

impl fmt::Debug for MetadataListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MetadataListener")
            .field(&self.address)
            .finish()
    }
}

fn serve(listener: &TcpListener, alive: &UnixStream, shared: &Mutex<Shared>) {
    let mut clients: Vec<Client> = Vec::new();
    loop {
        let entry = |fd: RawFd, events| libc::pollfd {
            fd,
            events,
            revents: 0,
        };
        let mut fds = vec![
            entry(alive.as_raw_fd(), libc::POLLIN),
            entry(listener.as_raw_fd(), libc::POLLIN),
        ];
        let wanted = |client: &Client| {
            if client.outgoing.is_empty() {
                libc::POLLIN
            } else {
                libc::POLLOUT
            }
        };
        fds.extend(
            clients
                .iter()
                .map(|client| entry(client.stream.as_raw_fd(), wanted(client))),
        );
        let limit = if clients.iter().any(|client| client.deadline.is_some()) {
            250
        } else {
            -1
        };
        // SAFETY: the pointer and the count are the vector's.
        unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, limit) };
        if fds[0].revents != 0 {
            return;
        }
        let (now, mut ready) = (Instant::now(), fds[2..].iter().map(|fd| fd.revents != 0));
        clients.retain_mut(|client| {
            let sound = ready.next() != Some(true) || client.advance(shared, now).is_some();
            sound && client.deadline.is_none_or(|deadline| now < deadline)
        });
        if clients
            .iter()
            .map(|client| client.incoming.len())
            .sum::<usize>()
            > MAX_HELD
        {
            clients.sort_by_key(|client| client.incoming.len());
            clients.pop();
        }
        if fds[1].revents != 0 {
            accept(listener, &mut clients, now);
        }
    }
}

fn accept(listener: &TcpListener, clients: &mut Vec<Client>, now: Instant) {
    match listener
        .accept()
        .and_then(|(stream, _)| stream.set_nonblocking(true).map(|()| stream))
    {
        Ok(stream) => {
            if clients.len() == MAX_CLIENTS {
                clients.sort_by_key(|client| client.active);
                clients.remove(0);
            }
            clients.push(Client {
                stream,
                incoming: Vec::new(),
                outgoing: Bytes::new(),
                active: now,
                deadline: Some(now + PATIENCE),
            });
        }
        // With no descriptor to spare, the listener stays readable.
        Err(_) => thread::sleep(SLICE),
    }
}

impl Client {
    /// Reads or writes once, and acts on whole messages. `None` means to hang up.
    fn advance(&mut self, shared: &Mutex<Shared>, now: Instant) -> Option<()> {
        let mut chunk = [0; 64 << 10];
        let moved = match self.outgoing.is_empty() {
            true => self
                .stream
                .read(&mut chunk)
                .inspect(|&len| self.incoming.extend_from_slice(&chunk[..len])),
            false => self
                .stream
                .write(&self.outgoing)
                .inspect(|&len| self.outgoing.advance(len)),
        };
        match moved {
            Err(error) => return is_transient(&error).then_some(()),
            Ok(len) => (len > 0).then_some(())?,
        }
        while self.outgoing.is_empty()
            && let Some((command, len)) = Command::parse(&self.incoming).ok()?
        {
            match command {
                Command::Send => self.outgoing = lock(shared).answer.clone(),
                Command::Load(metadata) => {
                    announce(shared, Announcement::Published(metadata.to_vec()), len)?
                }
                Command::Invalidate(name) => {
                    announce(shared, Announcement::Withdrawn(name.to_owned()), len)?
                }
            }
            self.incoming = self.incoming.split_off(len);
            self.active = now;
            self.deadline = None;
        }
        // NIXL keeps its connection between messages, and would lose the next if it were closed.
        let idle = self.incoming.is_empty() && self.outgoing.is_empty();
        self.deadline = (!idle).then(|| self.deadline.unwrap_or(now + PATIENCE));
        Some(())
    }
}

fn announce(shared: &Mutex<Shared>, announcement: Announcement, len: usize) -> Option<()> {
    let mut shared = lock(shared);
    let held: usize = shared.queue.iter().map(|(_, len)| len).sum();
    (shared.queue.len() < MAX_ANNOUNCEMENTS && held + len <= MAX_HELD).then_some(())?;
    shared.queue.push_back((announcement, len));
    let waker = shared.waker.take();
    drop(shared);
    waker.into_iter().for_each(Waker::wake);
    Some(())
}
