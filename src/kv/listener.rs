//! Accepts connections, and turns away those that there is no room for.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use memory::engine::lock;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::sleep;

use super::descriptors::shortage;
use super::engine::TestConnection;
use super::handshake::Caller;
use super::message::{Framed, Greeting};
use super::node::Node;
use super::{connection, handshake, in_process};
use crate::{Error, ErrorKind, Result};

/// Connections that have not said who they are. One more drops the oldest, so that silent ones
/// cannot keep a real client out.
const MAX_STRANGERS: usize = 256;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a stranger may keep a descriptor that a newcomer lacks.
const STRANGER_GRACE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(20);
/// Anyone can fail a handshake, so only this many failures in a minute are logged at `info`.
const LOGGED_FAILURES: usize = 16;
const MINUTE: Duration = Duration::from_secs(60);

struct Stranger {
    arrived: Instant,
    /// Dropping this hangs up, and the other end is dropped once the stranger has said who it is.
    patience: oneshot::Sender<()>,
}

/// The handshakes that have failed in the minute from `since`.
struct Failures {
    since: Instant,
    count: usize,
}

impl Failures {
    /// Counts one more, and returns its number in its minute.
    fn add(&mut self, now: Instant) -> usize {
        if now.duration_since(self.since) >= MINUTE {
            (self.since, self.count) = (now, 0);
        }
        self.count += 1;
        self.count
    }
}

pub(super) async fn bind(addr: SocketAddr) -> Result<TcpListener> {
    let failed = |error| Error::io(format_args!("cannot listen on {addr}"), error);
    TcpListener::bind(addr).await.map_err(failed)
}

/// Opens the spare descriptor in this call, so that a server has it before it says that it listens.
pub(super) fn start(node: &Arc<Node>, listener: TcpListener) {
    node.spawn(accept(node.clone(), listener, spare_descriptor()));
}

/// The same on a test network.
pub(super) fn start_in_process(
    node: &Arc<Node>,
    mut arrivals: mpsc::UnboundedReceiver<TestConnection>,
) {
    let (served, room) = (node.clone(), seats(node));
    node.spawn(async move {
        while let Some(connection) = arrivals.recv().await {
            let (node, seat) = (served.clone(), room.clone().try_acquire_owned());
            served.spawn(async move {
                let has_room = seat.is_ok();
                if let Ok(task) = in_process::admit(&node, connection, has_room).await {
                    connection::run(&node, task).await;
                }
            });
        }
    });
}

fn seats(node: &Node) -> Arc<Semaphore> {
    let seats = node.settings.max_peers.min(Semaphore::MAX_PERMITS);
    Arc::new(Semaphore::new(seats))
}

async fn accept(node: Arc<Node>, listener: TcpListener, mut spare: Option<File>) {
    let room = seats(&node);
    let mut strangers = VecDeque::<Stranger>::new();
    let mut is_refusing = false;
    let (since, count) = (Instant::now(), 0);
    let failures = Arc::new(Mutex::new(Failures { since, count }));
    loop {
        let accepted = match listener.accept().await {
            Ok(accepted) => Ok(accepted),
            Err(error) => {
                // Mostly no descriptor is free, and it takes one to tell the client so.
                drop(spare.take());
                match listener.accept().now_or_never() {
                    Some(Ok((socket, _))) => refuse(socket),
                    _ => sleep(PAUSE).await,
                }
                Err(Error::io("cannot accept a connection", error))
            }
        };
        spare = spare.or_else(spare_descriptor);
        strangers.retain(|stranger| !stranger.patience.is_closed());
        let has_room = make_room(&node, &mut strangers).await;
        let (socket, addr) = match accepted {
            Ok(accepted) if has_room => accepted,
            refused => {
                let error = refused.map(|(socket, _)| refuse(socket)).err();
                if !std::mem::replace(&mut is_refusing, true) {
                    tracing::warn!(error = %error.unwrap_or_else(shortage), "refusing new clients");
                }
                continue;
            }
        };
        is_refusing = false;
        if strangers.len() == MAX_STRANGERS {
            strangers.pop_front();
        }
        let (patience, evicted) = oneshot::channel();
        let arrived = Instant::now();
        strangers.push_back(Stranger { arrived, patience });
        let (served, room, failures) = (node.clone(), room.clone(), failures.clone());
        node.spawn(async move {
            match serve(&served, socket, addr, evicted, &room).await {
                Ok(()) => {}
                // Probes of the port and `inspect` hang up early.
                Err(error) if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed) => {
                    tracing::debug!(%addr, %error, "a connection ended in its handshake")
                }
                Err(error) => {
                    let number = lock(&failures).add(Instant::now());
                    log_failure(number, addr, &error)
                }
            }
        });
    }
}

fn log_failure(number: usize, addr: SocketAddr, error: &Error) {
    match number {
        ..=LOGGED_FAILURES => tracing::info!(%addr, %error, "a client could not connect"),
        _ => tracing::debug!(%addr, %error, "a client could not connect"),
    }
    if number == LOGGED_FAILURES {
        tracing::info!("this minute's further failed handshakes are logged at debug");
    }
}

fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

/// Whether there are descriptors for a handshake, if need be those of silent connections.
async fn make_room(node: &Node, strangers: &mut VecDeque<Stranger>) -> bool {
    while !node.descriptors.admit_caller() {
        let before = strangers.len();
        strangers.retain(|stranger| stranger.arrived.elapsed() < STRANGER_GRACE);
        if strangers.len() == before {
            return false;
        }
        // Their tasks close the sockets.
        sleep(PAUSE).await;
    }
    true
}

/// A new socket has room for this, so it does not wait.
fn refuse(socket: TcpStream) {
    if let Ok(mut socket) = socket.into_std() {
        _ = socket.write_all(&Greeting(Err(shortage())).to_bytes());
    }
}

async fn serve(
    node: &Arc<Node>,
    mut socket: TcpStream,
    addr: SocketAddr,
    evicted: oneshot::Receiver<()>,
    room: &Semaphore,
) -> Result<()> {
    let unfinished = || "the client did not finish the handshake".into();
    let (timeout, greeted) = (node.settings.timeout, handshake::greet(node, &mut socket));
    let caller = tokio::select! {
        caller = node.within(HELLO_TIMEOUT.min(timeout), unfinished, greeted) => caller?,
        _ = evicted => return Err(Error::new(ErrorKind::LimitReached, "too many connections are silent")),
    };
    let client = match caller {
        Caller::Client(client) => client,
        // A handshake that has no use for it hangs up.
        Caller::DataSocket(handshake) => return Ok(_ = handshake.try_send(socket)),
    };
    let seat = room.try_acquire();
    let admitted = handshake::admit(node, socket, addr, client, seat.is_ok());
    let task = node.within(timeout, unfinished, admitted).await?;
    connection::run(node, task).await;
    Ok(())
}

#[test]
fn each_minute_counts_its_failures_afresh() {
    let since = Instant::now();
    let mut failures = Failures { since, count: 0 };
    let numbers = [0, 59, 60, 119, 500].map(|at| failures.add(since + Duration::from_secs(at)));
    assert_eq!(numbers, [1, 2, 1, 2, 1]);
}
