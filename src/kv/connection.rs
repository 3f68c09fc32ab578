//! The tasks that accept, dial, redial and run links.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::sleep;

use super::board::{Cell, OnDrop};
use super::link::{Call, Link, Pump};
use super::message::Purpose;
use super::node::{Links, Node};
use super::request::Delivery;
use super::{handshake, observe, offer, receive};
use crate::{Error, ErrorKind, Result};

/// Connections that have not said who they are. One more drops the oldest, so that silent ones
/// cannot keep a real client out.
const MAX_STRANGERS: usize = 256;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn accept(node: Arc<Node>, listener: TcpListener) {
    let room = Arc::new(Semaphore::new(
        node.settings.max_peers.min(Semaphore::MAX_PERMITS),
    ));
    let mut strangers = VecDeque::<oneshot::Sender<()>>::new();
    loop {
        let accepted = listener.accept().await;
        strangers.retain(|stranger| !stranger.is_closed());
        let Ok((socket, addr)) =
            accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection"))
        else {
            // Mostly the process is out of descriptors.
            strangers.pop_front();
            sleep(FIRST_PAUSE).await;
            continue;
        };
        if strangers.len() == MAX_STRANGERS {
            strangers.pop_front();
        }
        let (stranger, evicted) = oneshot::channel();
        strangers.push_back(stranger);
        let (served, room) = (node.clone(), room.clone());
        node.spawn(async move {
            if let Err(error) = serve(&served, socket, addr, evicted, &room).await {
                tracing::debug!(%addr, %error, "a connection ended in its handshake");
            }
        });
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
    let client = tokio::select! {
        client = node.within(HELLO_TIMEOUT.min(node.settings.timeout), unfinished, handshake::greet(node, &mut socket)) => client?,
        _ = evicted => return Err(Error::new(ErrorKind::LimitReached, "too many connections are silent")),
    };
    let seat = room.try_acquire();
    let pump = node
        .within(
            node.settings.timeout,
            unfinished,
            handshake::admit(node, socket, addr, client, seat.is_ok()),
        )
        .await?;
    run(node, pump).await;
    Ok(())
}

/// Keeps `cell` linked to whoever listens at its address. If the first attempt fails, that is all.
pub(super) async fn dial(
    node: Arc<Node>,
    cell: Arc<Cell<Links>>,
    first: oneshot::Sender<Result<()>>,
) {
    let (addr, mut first, mut pause) = (cell.name(), Some(first), FIRST_PAUSE);
    loop {
        let attempt = node.within(
            node.settings.timeout,
            || "the handshake did not finish".into(),
            handshake::dial(&node, addr),
        );
        match (
            attempt.await.map_err(|error| error.with_peer(addr)),
            first.take(),
        ) {
            (Ok(pump), first) => {
                let _listed = list(cell.clone(), pump.link());
                let running = run(&node, pump);
                first.map(|first| first.send(Ok(())));
                running.await;
                pause = FIRST_PAUSE;
            }
            (Err(error), Some(first)) => return drop(first.send(Err(error))),
            (Err(error), None) if error.kind() == ErrorKind::Mismatch => {
                tracing::warn!(%error, "cannot reconnect")
            }
            (Err(error), None) => tracing::debug!(%error, "cannot reconnect yet"),
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Lists the link under its peer's name at once, and runs it when awaited.
fn run(node: &Arc<Node>, pump: Pump) -> impl Future<Output = ()> {
    let link = pump.link().clone();
    let listed = list(node.peers.enter(&link.peer.name), &link);
    tracing::info!(peer = link.peer.name, path = ?link.route.path(), "connected");
    async move {
        let _listed = listed;
        let answer = |call, key, purpose| node.spawn(answer(node.clone(), call, key, purpose));
        let error = pump
            .run(node.settings.heartbeat, node.closed(), answer)
            .await;
        if error.kind() != ErrorKind::Closed {
            tracing::info!(%error, "lost a peer");
            observe::peer_lost();
        }
    }
}

fn list(cell: Arc<Cell<Links>>, link: &Arc<Link>) -> impl Drop + use<> {
    let link = link.clone();
    cell.update(|links| links.push(link.clone()));
    OnDrop(move || cell.update(|links| links.retain(|listed| !Arc::ptr_eq(listed, &link))))
}

async fn answer(node: Arc<Node>, call: Call, key: String, purpose: Purpose) {
    match purpose {
        Purpose::Pull { blocks, last } => offer::answer(&node, call, &key, blocks, last).await,
        Purpose::Push { blocks, extent } => {
            receive::answer(
                &node,
                &key,
                Delivery {
                    call,
                    blocks,
                    extent,
                },
            )
            .await
        }
        Purpose::Notify(payload) => {
            node.mailbox
                .keep(call, &key, payload, node.settings.lease)
                .await
        }
        Purpose::Abort => match node.requests.abort(&key) {
            Ok(()) => call.confirm().await,
            Err(error) => _ = call.refuse(error),
        },
    }
}
