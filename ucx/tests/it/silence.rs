//! What a peer that was given up on can still do when it wakes.

use std::env;
use std::time::Duration;

use support::{Channel, Env, PATIENCE, Peer, Probe, eventually, pattern};
use ucx::*;

use crate::common::*;

const LEN: usize = 1 << 20;
const TAG: u64 = 7;
/// UCX then uses `cma` as it would DC: the peer reaches this process with no connection to it.
const CONNECTIONLESS: Env = &[("UCX_TLS", "tcp,cma"), ("UCX_CMA_MEMORY_INVALIDATE", "y")];

fn hasty_server() -> Server {
    let hasty = builder().heartbeat(BRIEF, BRIEF * 20).build().unwrap();
    Server::new(hasty, Layout::paged(4, BLOCK))
}

/// Holds a key and waits for a tagged message, whose state it reports.
fn attend(parent: Channel) {
    let contact = Contact::receive(|| parent.recv());
    let index = |name| env::var(name).unwrap().parse::<usize>().unwrap();
    let (link, path) = (LINKS[index("LINK")], PATHS[index("PATH_INDEX")]);
    let worker = worker();
    let (endpoint, _key) = contact.open(&worker, link, path);
    let receive = worker.tag_receive(TAG, vec![0; LEN]);
    endpoint.send(2, vec![0]).wait().unwrap();
    parent.recv();
    parent.send(match receive.timeout(BRIEF * 10).wait() {
        Ok(message) if pattern::mismatch(SEED, message.buffer()).is_some() => "corrupt",
        _ => "sound",
    });
    parent.recv();
}

/// A holder of `server`'s export, and the server's end of its connection.
fn holder(server: &Server, link: Link, path: Path) -> (Peer, Endpoint) {
    let link = LINKS.iter().position(|&each| each == link).unwrap();
    let path = PATHS.iter().position(|&each| each == path).unwrap();
    let (link, path) = (link.to_string(), path.to_string());
    let peer = support::peer("peer", &[("LINK", &link), ("PATH_INDEX", &path)], attend);
    server.contact.send(|bytes| peer.send(bytes));
    let greeting = server.worker.receive(2).timeout(PATIENCE).wait().unwrap();
    (peer, greeting.sender().unwrap())
}

fn revoke_after_silence(link: Link) {
    let server = hasty_server();
    let (mut peer, endpoint) = holder(&server, link, Path::Native);
    peer.freeze();
    endpoint.lost().wait();
    if link == Link::Address {
        // Until then the connection cannot close.
        peer.resume();
    }
    eventually("the holder is given up", || server.export.holders() == 0);
    for _ in 0..2 {
        assert_eq!(kind(server.export.revoke().wait()), ErrorKind::PeerLost);
    }
}

#[test]
fn no_revocation_succeeds_after_a_holder_went_silent_on_a_connectionless_transport() {
    support::on_loopback(CONNECTIONLESS, || revoke_after_silence(Link::Socket));
}

#[test]
fn no_revocation_succeeds_after_a_holder_went_silent_on_tcp_by_address() {
    support::on_loopback(&[("UCX_TLS", "tcp")], || {
        revoke_after_silence(Link::Address)
    });
}

/// Leaves as much of a native put in the sockets as they hold.
fn flood(parent: Channel) {
    let contact = Contact::receive(|| parent.recv());
    let worker = worker();
    let (endpoint, key) = contact.open(&worker, Link::Socket, Path::Native);
    endpoint.send(2, vec![0]).wait().unwrap();
    parent.recv();
    let _put = endpoint.put(vec![0xee; 256 * BLOCK], key.slice(0..256 * BLOCK).unwrap());
    catch_up(&worker);
    parent.send("flooded");
    parent.recv();
}

/// The owner is locked until the holder is dead, so the put waits in its socket. Its driver is a task
/// of a runtime that runs only in `block_on`, so it pauses between the revocation and the reuse.
#[test]
fn no_put_that_a_dead_holder_left_in_a_socket_lands_after_a_revocation() {
    support::on_loopback(&[("UCX_TLS", "tcp")], || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().unwrap();
        let worker = runtime.block_on(async { worker() });
        let server = Server::new(worker, Layout::paged(256, BLOCK));
        let mut peer = support::peer("peer", &[], flood);
        server.contact.send(|bytes| peer.send(bytes));
        let greeting = server.worker.receive(2).timeout(PATIENCE);
        let endpoint = runtime.block_on(greeting).unwrap().sender().unwrap();
        // SAFETY: nothing of the worker's is used meanwhile.
        let stopped = unsafe { server.worker.lock_raw() };
        peer.send("flood");
        peer.expect("flooded");
        let probe = Probe::this();
        eventually("the put is here", || probe.unread_bytes() > BLOCK);
        peer.kill();
        // UCX's event thread has seen the death.
        probe.at_rest();
        drop(stopped);

        runtime.block_on(async {
            endpoint.lost().await;
            server.export.revoke().timeout(PATIENCE).await.unwrap();
        });
        server.pool.lease_all().unwrap().fill(0);
        // A thread takes the driver over.
        drop(runtime);
        eventually("no socket holds any of it", || probe.unread_bytes() == 0);
        catch_up(&server.worker);
        assert!(!server.bytes().contains(&0xee), "a put landed afterwards");
    });
}

#[test]
fn closing_on_an_idle_holder_leaves_no_doubt() {
    let server = Server::new(worker(), Layout::paged(4, BLOCK));
    let (_peer, endpoint) = holder(&server, Link::Address, Path::Native);
    endpoint.close().wait().unwrap();
    server.export.revoke().timeout(PATIENCE).wait().unwrap();
}

#[test]
fn no_revocation_succeeds_after_a_shutdown_that_left_a_mapping() {
    let server = Server::new(worker(), Layout::paged(4, BLOCK));
    let (mut peer, _endpoint) = holder(&server, Link::Socket, Path::Direct);
    peer.freeze();
    let _ = server.worker.shutdown(Duration::ZERO).wait();
    eventually("the worker has gone", || server.worker.describe().is_err());
    assert_eq!(kind(server.export.revoke().wait()), ErrorKind::Closed);
}

#[test]
fn a_failed_send_keeps_its_buffer_while_the_peer_can_still_read_it() {
    support::on_loopback(CONNECTIONLESS, || {
        let server = hasty_server();
        let (mut peer, endpoint) = holder(&server, Link::Socket, Path::Served);
        peer.freeze();
        let send = endpoint.tag_send(TAG, pattern::bytes(SEED, LEN));
        let failure = send.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost);
        catch_up(&server.worker);
        let failure = failure
            .try_buffer()
            .map(drop)
            .expect_err("the buffer came back early");
        let reuse = std::thread::spawn(|| {
            let mut buffer = failure.buffer().wait().unwrap();
            buffer.fill(0);
            buffer
        });
        peer.resume();
        peer.send("report");
        peer.expect("sound");
        assert_eq!(reuse.join().unwrap().len(), LEN);
    });
}

#[test]
fn a_connection_to_a_frozen_server_times_out_and_harms_neither_side() {
    support::isolated(PERTURB, || {
        let mut owner = Owner::start(PERTURB);
        let worker = worker();
        owner.process.freeze();
        for _ in 0..3 {
            let connect = worker.connect(owner.contact.socket).timeout(BRIEF);
            assert_eq!(kind(connect.wait()), ErrorKind::TimedOut);
        }
        let late = worker.connect(owner.contact.socket);
        owner.process.resume();
        let late = late.wait().unwrap();
        let transports = late.transports();
        let named = |each: &Transport| !each.name().is_empty() && !each.device().is_empty();
        assert!(!transports.is_empty() && transports.iter().all(named));
        late.close().wait().unwrap();

        owner.process.freeze();
        let connect = worker.connect(owner.contact.socket);
        catch_up(&worker);
        worker.shutdown(PATIENCE).wait().unwrap();
        assert_eq!(kind(connect.wait()), ErrorKind::Closed);
        owner.process.resume();
        owner.finish();
    });
}
