//! The tasks that dial, redial and run links.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::sleep;

use super::board::{Cell, OnDrop};
use super::link::{Call, Link, Pump};
use super::message::Purpose;
use super::node::{Links, Node};
use super::request::Delivery;
use super::{handshake, observe, offer, receive};
use crate::{ErrorKind, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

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
pub(super) fn run(node: &Arc<Node>, pump: Pump) -> impl Future<Output = ()> {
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
