//! From a TCP connection to a link: the token, identities, vetting, keys, and the engine's
//! own connection.

use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use futures_util::future::select_ok;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SetOnce, mpsc};

use super::authentication::Authentication;
use super::engine::{Channel, DataPlane, Handover, Meeting};
use super::goodbye::begin_link;
use super::identity::{Applicant, Identity};
use super::link::LinkTask;
use super::message::{Frame, Hello, Keys, Message, Padding, Welcome};
use super::node::{Node, Settings};
use super::stream::{Barrier, broken, receive, send};
use super::token::Nonce;
use super::{blocking, data_sockets};
use crate::{Error, ErrorKind, Result};

/// How long each of a name's addresses is tried before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);
/// More than a jumbo frame holds.
const PADDING_BYTES: usize = 10 << 10;

/// What a client's handshake does, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Looks up the name, and connects to the port.
    Port,
    /// Proves the token, and compares identities.
    Identity,
    /// Sends and receives packets of the full size.
    LargePackets,
    /// Waits for the server's vetting and its keys.
    Admission,
    /// Starts this side's engine.
    OwnEngine,
    /// Makes the engines' sockets.
    DataSockets,
    /// Connects the engines, and imports the pools.
    Engines,
}

/// The step under way, and what it means if the network fails during it.
type Progress = (Step, Option<String>);

/// Who has connected to the exchange's port.
pub(super) enum Caller {
    Client(Hello),
    /// A socket for the engine, and the handshake that waits for it.
    DataSocket(mpsc::Sender<TcpStream>),
}

/// Asks the exchange that listens at `addr`, a `host:port`, who it is, without becoming its peer. The
/// [token](super::ExchangeBuilder::token), if there is one, comes from `XFERGUARD_TOKEN`.
///
/// This needs a tokio runtime, whose `timeout` gives it a deadline. Cancel safe.
pub async fn inspect(addr: impl ToString) -> Result<Identity> {
    let addr = addr.to_string();
    inspect_over(connect(&addr).await?).await
}

/// [`inspect`], over a new connection to the exchange's port.
pub async fn inspect_over(mut socket: TcpStream) -> Result<Identity> {
    let authentication = Authentication::new(None, false)?;
    Ok(introduction(&mut socket, &authentication).await?.identity)
}

/// [`inspect`], with this token.
pub async fn inspect_with_token(addr: impl ToString, token: impl AsRef<[u8]>) -> Result<Identity> {
    let authentication = Authentication::new(Some(token.as_ref()), false)?;
    let addr = addr.to_string();
    let mut socket = connect(&addr).await?;
    Ok(introduction(&mut socket, &authentication).await?.identity)
}

/// Takes the first of the name's addresses that answers, since one family may lead nowhere.
pub async fn connect(addr: &str) -> Result<TcpStream> {
    let addrs = resolve(addr).await?;
    let attempts = (0..).zip(&addrs).map(|(turn, addr)| {
        Box::pin(async move {
            if turn > 0 {
                tokio::time::sleep(HEAD_START * turn).await;
            }
            TcpStream::connect(addr).await
        })
    });
    if addrs.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, "the name has no address"));
    }
    let (socket, _) = select_ok(attempts).await.map_err(cannot_connect)?;
    socket.set_nodelay(true).map_err(broken)?;
    Ok(socket)
}

async fn introduction(socket: &mut TcpStream, authentication: &Authentication) -> Result<Hello> {
    authentication.as_client(socket).await?;
    receive(socket).await
}

/// Makes one attempt, within the exchange's deadline. A failure of the network says at which step.
pub(super) async fn dial(node: &Node, addr: &str) -> Result<LinkTask, (Step, Error)> {
    let mut progress = (Step::Port, None);
    let unfinished = || "the handshake did not finish".into();
    let dialled = dial_in_steps(node, addr, &mut progress);
    let attempt = node
        .within(node.settings.timeout, unfinished, dialled)
        .await;
    let (step, symptom) = progress;
    attempt.map_err(|error| match (symptom, error.kind()) {
        (Some(symptom), ErrorKind::TimedOut | ErrorKind::PeerLost | ErrorKind::Refused) => {
            (step, error.context(symptom))
        }
        _ => (step, error),
    })
}

async fn dial_in_steps(node: &Node, addr: &str, progress: &mut Progress) -> Result<LinkTask> {
    let symptom = format!("nothing answers at {addr}, or a firewall drops the connection");
    *progress = (Step::Port, Some(symptom));
    let connected = connect(addr).await;
    progress.1 = None;
    let mut socket = connected?;

    *progress = (Step::Identity, None);
    let server = introduction(&mut socket, &node.authentication).await?;
    node.identity.check_peer(&server.identity)?;

    // Were this not tried now, the connection would be made and every pull would time out.
    let symptom = format!(
        "{addr} answers small packets and not large ones, as when a link on the way has a smaller MTU"
    );
    *progress = (Step::LargePackets, Some(symptom));
    send(&mut socket, &hello(node, &node.settings.credential)).await?;
    send(&mut socket, &Padding(vec![0; PADDING_BYTES])).await?;
    receive::<Padding>(&mut socket).await?;

    *progress = (Step::Admission, None);
    let theirs = receive::<Welcome>(&mut socket).await?.0?;

    *progress = (Step::OwnEngine, None);
    let meeting = meeting(node, &socket, &server, true, theirs.contact.ticket)?;
    let plane = node.planes.at(&meeting).await?;
    let _descriptors = node.descriptors.reserve().await?;
    let ours = plane.keys(&meeting)?;
    let count = plane.sockets_needed(&meeting, &theirs.contact);
    let path = node
        .planes
        .describe(&meeting, &ours.contact, &theirs.contact);
    send(&mut socket, &Welcome(Ok(ours))).await?;
    let Meeting { remote, ticket, .. } = meeting;
    let sockets = async {
        let symptom = format!("a further connection to {remote}, for data, does not get through");
        *progress = (Step::DataSockets, Some(symptom));
        let sockets = data_sockets::dial(remote, ticket, count).await?;
        *progress = (Step::Engines, Some(path));
        Ok(sockets)
    };
    let channel = connect_engines(node, &mut socket, &plane, &meeting, theirs, sockets).await?;
    Ok(begin_link(server, channel, socket, true))
}

fn meeting(
    node: &Node,
    socket: &TcpStream,
    peer: &Hello,
    is_client: bool,
    ticket: Nonce,
) -> Result<Meeting> {
    Ok(Meeting {
        local: socket.local_addr().map_err(broken)?.ip().to_canonical(),
        remote: socket.peer_addr().map_err(broken)?,
        shares_port: node.planes.shares_port() && peer.shares_port,
        is_client,
        ticket,
    })
}

/// The addresses of a `host:port`.
pub async fn resolve(addr: &str) -> Result<Vec<SocketAddr>> {
    if let Ok(addr) = addr.parse() {
        return Ok(vec![addr]);
    }
    let addr = addr.to_owned();
    let look_up = move || Ok(addr.to_socket_addrs().map_err(cannot_connect)?.collect());
    blocking::spawn("look up the address", look_up).await
}

fn cannot_connect(error: std::io::Error) -> Error {
    Error::io("cannot connect", error)
}

/// The part that comes before vetting.
pub(super) async fn greet(node: &Node, socket: &mut TcpStream) -> Result<Caller> {
    socket.set_nodelay(true).map_err(broken)?;
    let (nonce, answer) = Authentication::challenge(socket).await?;
    if let Some(handshake) = node.tickets.find(&answer.nonce) {
        return Ok(Caller::DataSocket(handshake));
    }
    node.authentication.as_server(socket, nonce, answer).await?;
    send(socket, &hello(node, &[])).await?;
    let client = receive(socket).await?;
    let padding: Padding = receive(socket).await?;
    send(socket, &padding).await?;
    Ok(Caller::Client(client))
}

pub(super) fn hello(node: &Node, credential: &[u8]) -> Hello {
    Hello {
        identity: node.identity.clone(),
        incarnation: node.incarnation,
        credential: credential.into(),
        shares_port: node.planes.shares_port(),
    }
}

pub(super) async fn admit(
    node: &Node,
    mut socket: TcpStream,
    addr: SocketAddr,
    client: Hello,
    has_room: bool,
) -> Result<LinkTask> {
    let applicant = Applicant {
        identity: client.identity.clone(),
        addr,
        credential: client.credential.clone(),
    };
    let ticket = node.tickets.issue()?;
    let meeting = meeting(node, &socket, &client, false, ticket.number)?;
    let invitation = async {
        authorize(node, &applicant, has_room)?;
        let descriptors = node.descriptors.reserve().await?;
        let plane = node.planes.at(&meeting).await?;
        Ok::<_, Error>((plane.keys(&meeting)?, plane, descriptors))
    };
    let (ours, plane, _descriptors) = match invitation.await {
        Ok(invitation) => invitation,
        Err(error) => {
            send(&mut socket, &Welcome(Err(error.clone()))).await?;
            return Err(error);
        }
    };
    send(&mut socket, &Welcome(Ok(ours))).await?;
    let theirs = receive::<Welcome>(&mut socket).await?.0?;
    let sockets = ticket.collect(plane.sockets_needed(&meeting, &theirs.contact));
    let channel = connect_engines(node, &mut socket, &plane, &meeting, theirs, sockets).await?;
    Ok(begin_link(client, channel, socket, false))
}

pub(super) fn authorize(node: &Node, applicant: &Applicant, has_room: bool) -> Result<()> {
    node.identity.check_peer(&applicant.identity)?;
    let Settings { vet, max_peers, .. } = &node.settings;
    if let Some(vet) = vet
        && !catch_unwind(AssertUnwindSafe(|| vet(applicant))).unwrap_or(false)
    {
        let text = "the client did not pass vetting";
        return Err(Error::new(ErrorKind::Refused, text));
    }
    if !has_room {
        let text = format!("the exchange has its limit of {max_peers} peers");
        return Err(Error::new(ErrorKind::LimitReached, text));
    }
    Ok(())
}

/// Connects the engines. Each side then says how that went, so neither waits on one that failed.
/// A server that succeeds says so later, in [`begin_link`].
async fn connect_engines(
    node: &Node,
    socket: &mut TcpStream,
    plane: &DataPlane,
    meeting: &Meeting,
    theirs: Keys,
    sockets: impl Future<Output = Result<Vec<TcpStream>>>,
) -> Result<Channel> {
    let ((mut reader, writer), arrivals) = (socket.split(), &Semaphore::new(0));
    let mut barrier = Barrier { writer, arrivals };
    // The peer's engine may need this side's to dial until both have finished.
    let mut handover = Handover::new(node.identity.engine);
    let has_sockets = SetOnce::new();
    let ours = async {
        let joining = async {
            let sockets = sockets.await?;
            _ = has_sockets.set(());
            plane
                .join(meeting, theirs, sockets, &mut handover, &mut barrier)
                .await
        };
        let channel = joining.await;
        if channel.is_ok() && !meeting.is_client {
            return channel;
        }
        let message = Message::End(channel.as_ref().map(drop).map_err(Error::clone));
        send(&mut barrier.writer, &Frame { ticket: 0, message }).await?;
        channel
    };
    let theirs = async {
        loop {
            match receive::<Frame>(&mut reader).await?.message {
                Message::Ping => arrivals.add_permits(1),
                Message::End(outcome) => {
                    // The server has answered every socket by now, so they are not what has failed.
                    if meeting.is_client {
                        has_sockets.wait().await;
                    }
                    return outcome;
                }
                _ => {
                    let text = "the peer did not finish the handshake";
                    return Err(Error::new(ErrorKind::Malformed, text));
                }
            }
        }
    };
    Ok(tokio::try_join!(ours, theirs)?.0)
}
