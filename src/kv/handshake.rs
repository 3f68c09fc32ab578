//! From a TCP connection to a link: the token, identities, vetting, keys, and the engine's
//! own connection.

use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::net::TcpStream;

use super::authentication::Authentication;
use super::blocking;
use super::engine::Channel;
use super::identity::{Applicant, Identity};
use super::link::{Link, LinkTask};
use super::message::{Frame, Hello, Message, Welcome};
use super::node::{Node, Settings};
use super::stream::{broken, receive, send};
use crate::{Error, ErrorKind, Result};

/// Asks the exchange that listens at `addr`, a `host:port`, who it is, without becoming its peer. The
/// [token](super::ExchangeBuilder::token), if there is one, comes from `XFERGUARD_TOKEN`.
///
/// This needs a tokio runtime, whose `timeout` gives it a deadline. Cancel safe.
pub async fn inspect(addr: impl ToString) -> Result<Identity> {
    let authentication = Authentication::new(None, false)?;
    let addr = addr.to_string();
    Ok(open(&addr, &authentication).await?.1.identity)
}

/// [`inspect`], with this token.
pub async fn inspect_with_token(addr: impl ToString, token: impl AsRef<[u8]>) -> Result<Identity> {
    let authentication = Authentication::new(Some(token.as_ref()), false)?;
    let addr = addr.to_string();
    Ok(open(&addr, &authentication).await?.1.identity)
}

async fn open(addr: &str, authentication: &Authentication) -> Result<(TcpStream, Hello)> {
    let addrs = resolve(addr).await?;
    let mut socket = TcpStream::connect(&addrs[..])
        .await
        .map_err(cannot_connect)?;
    socket.set_nodelay(true).map_err(broken)?;
    authentication.as_client(&mut socket).await?;
    let hello = receive(&mut socket).await?;
    Ok((socket, hello))
}

pub(super) async fn dial(node: &Node, addr: &str) -> Result<LinkTask> {
    let (mut socket, server) = open(addr, &node.authentication).await?;
    node.identity.check_peer(&server.identity)?;
    send(&mut socket, &hello(node, &node.settings.credential)).await?;
    let theirs = receive::<Welcome>(&mut socket).await?.0?;
    let local = socket.local_addr().map_err(broken)?;
    let plane = node.planes.at(local.ip()).await?;
    let _descriptors = node.descriptors.reserve().await?;
    send(&mut socket, &Welcome(Ok(plane.keys(None)?))).await?;
    let joining = plane.join(None, socket.peer_addr().map_err(broken)?, theirs);
    let channel = connect_engines(&mut socket, joining, true).await?;
    Ok(Link::begin(server, channel, socket, true))
}

async fn resolve(addr: &str) -> Result<Vec<SocketAddr>> {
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
pub(super) async fn greet(node: &Node, socket: &mut TcpStream) -> Result<Hello> {
    socket.set_nodelay(true).map_err(broken)?;
    node.authentication.as_server(socket).await?;
    send(socket, &hello(node, &[])).await?;
    receive(socket).await
}

pub(super) fn hello(node: &Node, credential: &[u8]) -> Hello {
    Hello {
        identity: node.identity.clone(),
        incarnation: node.incarnation,
        credential: credential.into(),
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
    let local = socket.local_addr().map_err(broken)?;
    let invitation = async {
        authorize(node, &applicant, has_room)?;
        let descriptors = node.descriptors.reserve().await?;
        let plane = node.planes.at(local.ip()).await?;
        let listener = plane.listen(local)?;
        Ok::<_, Error>((plane.keys(listener.as_ref())?, plane, listener, descriptors))
    };
    let (ours, plane, listener, _descriptors) = match invitation.await {
        Ok(invitation) => invitation,
        Err(error) => {
            send(&mut socket, &Welcome(Err(error.clone()))).await?;
            return Err(error);
        }
    };
    send(&mut socket, &Welcome(Ok(ours))).await?;
    let theirs = receive::<Welcome>(&mut socket).await?.0?;
    let channel = connect_engines(&mut socket, plane.join(listener, addr, theirs), false).await?;
    Ok(Link::begin(client, channel, socket, false))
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
/// A server that succeeds says so later, in [`Link::begin`].
async fn connect_engines(
    socket: &mut TcpStream,
    joining: impl Future<Output = Result<Channel>>,
    dialled: bool,
) -> Result<Channel> {
    let (mut reader, mut writer) = socket.split();
    let ours = async {
        let channel = joining.await;
        if channel.is_ok() && !dialled {
            return channel;
        }
        let message = Message::End(channel.as_ref().map(drop).map_err(Error::clone));
        send(&mut writer, &Frame { ticket: 0, message }).await?;
        channel
    };
    let theirs = async {
        match receive::<Frame>(&mut reader).await?.message {
            Message::End(outcome) => outcome,
            _ => Err(Error::new(
                ErrorKind::Malformed,
                "the peer did not finish the handshake",
            )),
        }
    };
    Ok(tokio::try_join!(ours, theirs)?.0)
}
