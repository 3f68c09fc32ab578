//! From a TCP connection to a link: identities, vetting, keys, and the engine's own connection.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::net::{TcpStream, ToSocketAddrs};

use super::engine::Channel;
use super::identity::{Applicant, Identity};
use super::link::{Link, Pump};
use super::message::{Frame, Hello, Message, Welcome};
use super::node::Node;
use super::stream::{broken, receive, send};
use crate::{Error, ErrorKind, Result};

/// Asks the exchange that listens at `addr` who it is, without becoming its peer.
///
/// This needs a tokio runtime, whose `timeout` gives it a deadline. Cancel safe.
pub async fn inspect(addr: impl ToSocketAddrs) -> Result<Identity> {
    Ok(open(addr).await?.1)
}

async fn open(addr: impl ToSocketAddrs) -> Result<(TcpStream, Identity)> {
    let mut socket = TcpStream::connect(addr)
        .await
        .map_err(|error| Error::io("cannot connect", error))?;
    socket.set_nodelay(true).map_err(broken)?;
    let hello: Hello = receive(&mut socket).await?;
    Ok((socket, hello.identity))
}

pub(super) async fn dial(node: &Node, addr: &str) -> Result<Pump> {
    let (mut socket, server) = open(addr).await?;
    node.identity.check_peer(&server)?;
    send(
        &mut socket,
        &Hello {
            identity: node.identity.clone(),
            credential: node.settings.credential.clone(),
        },
    )
    .await?;
    let theirs = receive::<Welcome>(&mut socket).await?.0?;
    let (ours, meeting) = node.plane.visit(socket.peer_addr().map_err(broken)?)?;
    send(&mut socket, &Welcome(Ok(ours))).await?;
    let channel = meet(&mut socket, meeting.join(theirs)).await?;
    Ok(Link::begin(server, channel, socket, true))
}

/// The part that any stranger gets.
pub(super) async fn greet(
    node: &Node,
    socket: &mut TcpStream,
    addr: SocketAddr,
) -> Result<Applicant> {
    socket.set_nodelay(true).map_err(broken)?;
    send(
        socket,
        &Hello {
            identity: node.identity.clone(),
            credential: Vec::new(),
        },
    )
    .await?;
    let Hello {
        identity,
        credential,
    } = receive(socket).await?;
    Ok(Applicant {
        identity,
        addr,
        credential,
    })
}

pub(super) async fn admit(
    node: &Node,
    mut socket: TcpStream,
    applicant: Applicant,
    has_room: bool,
) -> Result<Pump> {
    let local = socket.local_addr().map_err(broken)?;
    let (ours, meeting) = match judge(node, &applicant, has_room)
        .and_then(|()| node.plane.host(local, applicant.addr))
    {
        Ok(invitation) => invitation,
        Err(error) => {
            send(&mut socket, &Welcome(Err(error.clone()))).await?;
            return Err(error);
        }
    };
    send(&mut socket, &Welcome(Ok(ours))).await?;
    let theirs = receive::<Welcome>(&mut socket).await?.0?;
    let channel = meet(&mut socket, meeting.join(theirs)).await?;
    Ok(Link::begin(applicant.identity, channel, socket, false))
}

fn judge(node: &Node, applicant: &Applicant, has_room: bool) -> Result<()> {
    node.identity.check_peer(&applicant.identity)?;
    let passed = node
        .settings
        .vet
        .as_ref()
        .is_none_or(|vet| catch_unwind(AssertUnwindSafe(|| vet(applicant))).unwrap_or(false));
    if !passed {
        return Err(Error::new(
            ErrorKind::Refused,
            "the client did not pass vetting",
        ));
    }
    if !has_room {
        return Err(Error::new(
            ErrorKind::LimitReached,
            format!(
                "the exchange has its limit of {} peers",
                node.settings.max_peers
            ),
        ));
    }
    Ok(())
}

/// Connects the engines. Each side then says how that went, so neither waits on one that failed.
async fn meet(
    socket: &mut TcpStream,
    joining: impl Future<Output = Result<Channel>>,
) -> Result<Channel> {
    let (mut reader, mut writer) = socket.split();
    let ours = async {
        let channel = joining.await;
        let outcome = channel.as_ref().map(|_| ()).map_err(Error::clone);
        send(
            &mut writer,
            &Frame {
                ticket: 0,
                message: Message::End(outcome),
            },
        )
        .await?;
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
