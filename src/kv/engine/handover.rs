//! Gives the sockets that a handshake has made to the engine's UCX.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;

use memory::engine::lock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::oneshot;
use ucx_sys::handover::is_alias;

use crate::kv::identity::EngineKind;
use crate::kv::stream::Barrier;
use crate::kv::watch_map::OnDrop;
use crate::{Error, ErrorKind, Result};

/// How many sockets each side's UCX may dial for its lanes. It mostly needs one, and the rest close.
pub(super) const LANE_SOCKETS: usize = 2;

/// The start of a connection request, without which a listener takes no caller.
const KNOCK: [u8; 16] = 1_u128.to_ne_bytes();

/// A worker takes addresses of one family.
const LOOPBACK: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0),
    SocketAddr::new(IpAddr::V6(Ipv6Addr::LOCALHOST), 0),
];

/// The sockets of one handshake. Dropping it closes those that UCX has not taken.
pub(in crate::kv) struct Handover {
    library: EngineKind,
    held: Vec<Box<dyn Send + Sync>>,
}

/// A worker's one listener, which is on loopback and gets its callers by handover.
pub(super) struct Listener {
    native: ucx::Listener,
    expected: Mutex<HashMap<SocketAddr, oneshot::Sender<ucx::Incoming>>>,
}

impl Handover {
    pub fn new(library: EngineKind) -> Self {
        let held = Vec::new();
        Self { library, held }
    }

    /// Has UCX's lanes from `ours` to `theirs` use `sockets`, whichever side dials.
    ///
    /// UCX does not say for which handshake it dials, so another between the same two engines may get
    /// one of these. A socket is therefore offered only once the peer's UCX has its other end, which
    /// then lasts whatever becomes of this handshake.
    pub(super) async fn lanes(
        &mut self,
        [ours, theirs]: [SocketAddr; 2],
        sockets: Vec<TcpStream>,
        ticket: u16,
        is_client: bool,
        barrier: &mut Barrier<'_>,
    ) -> Result<()> {
        check_alias(theirs)?;
        let mut dialled = Vec::new();
        for (index, socket) in sockets.into_iter().enumerate() {
            // Both sides give a socket the same ends, by which `nixl` knows whose it is.
            let number = ticket.wrapping_add(index as u16);
            let ends = [ours, theirs].map(|end| SocketAddr::new(end.ip(), number));
            if (index < LANE_SOCKETS) == is_client {
                dialled.push((socket, ends));
            } else {
                let caller = reserve_address(ours)?;
                self.accept(caller, ours, socket, ends, "lo").await?;
            }
        }
        barrier.wait().await?;
        for (socket, ends) in dialled {
            self.offer(theirs, socket.into_std(), ends, "lo")?;
        }
        // UCX dials as soon as it hears from the peer.
        barrier.wait().await
    }

    /// Connects `worker`, whose lane is at `ours` on `device`, to the listener behind `socket`.
    pub(super) async fn connect(
        &mut self,
        worker: &ucx::Worker,
        socket: TcpStream,
        [ours, theirs]: [SocketAddr; 2],
        device: &str,
    ) -> Result<ucx::Endpoint> {
        let socket = socket.into_std().map_err(failed)?;
        let mut connect = |family| {
            let (reserved, address) = reserve_address(family)?;
            self.held.push(Box::new(reserved));
            self.offer(address, socket.try_clone(), [ours, theirs], device)?;
            Ok::<_, Error>(worker.connect(address))
        };
        match connect(LOOPBACK[0])?.await {
            Err(error) if error.kind() == ErrorKind::Unsupported && ours.is_ipv6() => {
                connect(LOOPBACK[1])?.await
            }
            outcome => outcome,
        }
    }

    /// Has the socket that listens at `port` accept `socket`, in place of a call from `caller`.
    async fn accept(
        &mut self,
        (caller, address): (TcpSocket, SocketAddr),
        port: SocketAddr,
        socket: TcpStream,
        ends: [SocketAddr; 2],
        device: &str,
    ) -> Result<()> {
        self.offer(address, socket.into_std(), ends, device)?;
        let mut call = caller.connect(port).await.map_err(failed)?;
        // The call ends when UCX has taken the other in its place.
        _ = call.write_all(&KNOCK).await;
        _ = call.read_u8().await;
        // Another caller may get that address from now on.
        self.held.pop();
        Ok(())
    }

    fn offer(
        &mut self,
        address: SocketAddr,
        socket: io::Result<std::net::TcpStream>,
        ends: [SocketAddr; 2],
        device: &str,
    ) -> Result<()> {
        let socket = socket.map_err(failed)?;
        self.held.push(match self.library {
            EngineKind::Nixl => {
                Box::new(nixl_sys::handover::offer(address, socket, ends, device).map_err(failed)?)
            }
            _ => Box::new(ucx_sys::handover::offer(address, socket, ends, device).map_err(failed)?),
        });
        Ok(())
    }
}

impl Listener {
    pub fn new(worker: &ucx::Worker) -> Result<Self> {
        let native = match worker.listen(LOOPBACK[0]) {
            Err(error) if error.kind() == ErrorKind::Unsupported => worker.listen(LOOPBACK[1]),
            listener => listener,
        };
        Ok(Self {
            native: native?,
            expected: Mutex::default(),
        })
    }

    /// Accepts the client behind `socket`, whose lane is at `theirs`, on `device`.
    pub async fn accept(
        &self,
        handover: &mut Handover,
        socket: TcpStream,
        mut theirs: SocketAddr,
        device: &str,
    ) -> Result<ucx::Endpoint> {
        let port = self.native.local_addr();
        // Clients may share an address. UCX only reports this port, so it can tell them apart.
        let (_reserved, unique) = reserve_address(port)?;
        theirs.set_port(unique.port());
        let (sender, mut request) = oneshot::channel();
        lock(&self.expected).insert(theirs, sender);
        let _expected = OnDrop(|| _ = lock(&self.expected).remove(&theirs));
        let caller = reserve_address(port)?;
        (handover.accept(caller, port, socket, [port, theirs], device)).await?;
        loop {
            tokio::select! {
                biased;
                Ok(incoming) = &mut request => return incoming.accept().await,
                incoming = self.native.accept() => {
                    // Dropping it rejects a caller that nobody expects.
                    let incoming = incoming?;
                    let expected = lock(&self.expected).remove(&incoming.peer_addr());
                    _ = expected.map(|sender| sender.send(incoming));
                }
            }
        }
    }
}

/// With any other address, the peer's socket would go to whoever in this process dials that next.
fn check_alias(theirs: SocketAddr) -> Result<()> {
    if is_alias(theirs) {
        return Ok(());
    }
    let text = format!("the peer's engine shares its port, and so cannot be at {theirs}");
    Err(Error::new(ErrorKind::Malformed, text))
}

/// A loopback address of the family of `like`, which nothing else has while the socket lasts.
fn reserve_address(like: SocketAddr) -> Result<(TcpSocket, SocketAddr)> {
    let (socket, any_port) = match like {
        SocketAddr::V4(_) => (TcpSocket::new_v4(), LOOPBACK[0]),
        SocketAddr::V6(_) => (TcpSocket::new_v6(), LOOPBACK[1]),
    };
    let socket = socket.map_err(failed)?;
    let bound = socket.bind(any_port).and_then(|()| socket.local_addr());
    Ok((socket, bound.map_err(failed)?))
}

fn failed(error: io::Error) -> Error {
    Error::io("cannot give UCX a socket over loopback", error)
}

#[cfg(test)]
#[tokio::test]
async fn a_peer_that_shares_its_port_can_only_be_at_an_alias() {
    let listener = std::net::TcpListener::bind(LOOPBACK[0]).unwrap();
    let other = listener.local_addr().unwrap();
    let mut control = TcpStream::connect(other).await.unwrap();
    let (writer, arrivals) = (control.split().1, &tokio::sync::Semaphore::new(4));
    let mut barrier = Barrier { writer, arrivals };
    let alias = SocketAddr::from(([127, 128, 0, 1], other.port()));
    for (theirs, refusal) in [(other, Some(ErrorKind::Malformed)), (alias, None)] {
        let mut handover = Handover::new(EngineKind::Ucx);
        let lanes = handover.lanes([alias, theirs], Vec::new(), 0, true, &mut barrier);
        assert_eq!(lanes.await.err().map(|error| error.kind()), refusal);
    }
}
