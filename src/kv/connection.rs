//! The tasks that dial, redial and run links.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::sleep;

use super::link::{Call, Link, LinkTask};
use super::message::Purpose;
use super::node::{Links, Node};
use super::request::Delivery;
use super::watch_map::{OnDrop, Watched};
use super::{handshake, in_process, observe, receive, sample, serve};
use crate::{ErrorKind, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Keeps `entry` linked to whoever listens at its address. If the first attempt fails, that is all.
pub(super) async fn dial(
    node: Arc<Node>,
    entry: Arc<Watched<Links>>,
    first: oneshot::Sender<Result<()>>,
) {
    let (addr, mut first, mut pause) = (entry.name(), Some(first), FIRST_PAUSE);
    loop {
        let attempt = match node.planes.test() {
            Some(plane) => {
                let unfinished = || "the handshake did not finish".into();
                let dialled = async { in_process::dial(&node, plane.dial(addr)?).await };
                node.within(node.settings.timeout, unfinished, dialled)
                    .await
            }
            None => (handshake::dial(&node, addr).await).map_err(|(_, error)| error),
        };
        match (attempt.map_err(|error| error.with_peer(addr)), first.take()) {
            (Ok(task), first) => {
                let _listed = list(entry.clone(), task.link());
                let running = run(&node, task);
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
pub(super) fn run(node: &Arc<Node>, task: LinkTask) -> impl Future<Output = ()> {
    let link = task.link().clone();
    let listed = list(node.peers.enter(&link.peer.name), &link);
    tracing::info!(peer = link.peer.name, path = ?link.route.path(), "connected");
    async move {
        let _listed = listed;
        // It is kept, since dropping a call answers it.
        let goodbye = OnceLock::new();
        let answer = |call, key, purpose| match purpose {
            Purpose::Goodbye => _ = goodbye.set(call),
            purpose => node.spawn(answer(node.clone(), call, key, purpose)),
        };
        let heartbeat = node.settings.heartbeat;
        let error = task.run(heartbeat, node.closed(), answer).await;
        if goodbye.get().is_some() {
            tracing::info!(peer = link.peer.name, "a peer has left");
        } else if error.kind() != ErrorKind::Closed {
            tracing::info!(%error, "lost a peer");
            observe::peer_lost();
        }
    }
}

fn list(entry: Arc<Watched<Links>>, link: &Arc<Link>) -> impl Drop + use<> {
    let link = link.clone();
    entry.update(|links| links.push(link.clone()));
    OnDrop(move || entry.update(|links| links.retain(|listed| !Arc::ptr_eq(listed, &link))))
}

async fn answer(node: Arc<Node>, call: Call, key: String, purpose: Purpose) {
    match purpose {
        Purpose::Pull(pull) => serve::pull(&node, call, &key, &pull).await,
        Purpose::Hold(id) => serve::hold(&node, call, &key, id).await,
        Purpose::Watch => serve::watch(&node, call, &key).await,
        Purpose::Probe | Purpose::Goodbye => call.confirm().await,
        Purpose::Sample => sample::lend(call).await,
        Purpose::Push(push) => receive::answer(&node, &key, Delivery { call, push }).await,
        Purpose::Notify(payload) => {
            let lifetime = node.settings.lease;
            node.notifications.keep(call, &key, payload, lifetime).await
        }
        Purpose::Abort => match node.requests.abort(&key) {
            Ok(()) => call.confirm().await,
            Err(error) => _ = call.refuse(error),
        },
    }
}
