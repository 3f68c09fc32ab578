//! The handshake on a test network: the token, identities and vetting, and no keys to exchange.

use std::net::{Ipv4Addr, SocketAddr};

use super::authentication::Authentication;
use super::engine::{Channel, TestConnection};
use super::goodbye::begin_link;
use super::handshake::{authorize, hello};
use super::identity::Applicant;
use super::link::LinkTask;
use super::message::{Frame, Hello, Message};
use super::node::Node;
use super::stream::{receive, send};
use crate::Result;

pub(super) async fn dial(node: &Node, (mut stream, wire): TestConnection) -> Result<LinkTask> {
    node.authentication.as_client(&mut stream).await?;
    let server: Hello = receive(&mut stream).await?;
    node.identity.check_peer(&server.identity)?;
    send(&mut stream, &hello(node, &node.settings.credential)).await?;
    if let Message::End(outcome) = receive::<Frame>(&mut stream).await?.message {
        outcome?;
    }
    Ok(begin_link(server, Channel::Test(wire), stream, true))
}

pub(super) async fn admit(
    node: &Node,
    (mut stream, wire): TestConnection,
    has_room: bool,
) -> Result<LinkTask> {
    let (nonce, answer) = Authentication::challenge(&mut stream).await?;
    node.authentication
        .as_server(&mut stream, nonce, answer)
        .await?;
    send(&mut stream, &hello(node, &[])).await?;
    let client: Hello = receive(&mut stream).await?;
    let applicant = Applicant {
        identity: client.identity.clone(),
        addr: SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
        credential: client.credential.clone(),
    };
    if let Err(error) = authorize(node, &applicant, has_room) {
        let message = Message::End(Err(error.clone()));
        send(&mut stream, &Frame { ticket: 0, message }).await?;
        return Err(error);
    }
    Ok(begin_link(client, Channel::Test(wire), stream, false))
}
