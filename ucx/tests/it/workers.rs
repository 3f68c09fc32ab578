//! A server with several workers: requests that move between them, and exports that they share.

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use support::{Channel, PATIENCE, eventually, pattern};
use ucx::*;

use crate::common::*;
use crate::exports::holder;

fn siblings<const N: usize>() -> [Worker; N] {
    let builder = builder();
    [(); N].map(|()| builder.clone().build().unwrap())
}

/// Servers on the workers of one context, which all give out the first one's descriptor.
fn servers<const N: usize>() -> [Server; N] {
    let mut servers = siblings().map(|worker| Server::new(worker, Layout::paged(4, BLOCK)));
    let descriptor = servers[0].contact.descriptor.clone();
    for server in &mut servers[1..] {
        server.pool.lease_all().unwrap().fill(0);
        server.contact.descriptor = descriptor.clone();
    }
    servers
}

fn check_read(endpoint: &Endpoint, remote: &RemoteKey) {
    let get = endpoint.get(vec![0; BLOCK], remote.slice(0..BLOCK).unwrap());
    pattern::check(SEED, &get.timeout(PATIENCE).wait().unwrap());
}

fn next(listener: &Listener) -> Incoming {
    listener.accept().timeout(PATIENCE).wait().unwrap()
}

fn echo_client(parent: Channel) {
    let socket: SocketAddr = parent.recv_string().parse().unwrap();
    let endpoint = worker().connect(socket).wait().unwrap();
    while let Ok(message) = endpoint.receive(ECHO).wait() {
        drop(endpoint.send(ECHO, message.into_vec()));
    }
}

#[test]
fn a_request_accepted_on_another_worker_needs_nothing_of_its_listener() {
    let [listening, serving] = siblings();
    let listener = listening.listen(any_port()).unwrap();
    let socket = listener.local_addr();
    let mut client = support::peer("client", &[], echo_client);
    client.send(socket.to_string());
    let endpoint = next(&listener).on(&serving).accept().wait().unwrap();
    let echo = || {
        drop(endpoint.send(ECHO, pattern::bytes(SEED, 2 << 20)));
        let reply = serving.receive(ECHO).timeout(PATIENCE).wait().unwrap();
        pattern::check(SEED, reply.data());
    };
    drop(listener);
    eventually("the port is free", || TcpListener::bind(socket).is_ok());
    echo();
    listening.shutdown(PATIENCE).wait().unwrap();
    echo();
    client.kill();
    let error = endpoint.lost().timeout(PATIENCE).wait();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
}

#[test]
fn a_plain_peer_is_accepted_on_another_worker() {
    let ([listening, serving], client) = (siblings(), worker());
    let listener = listening.listen(any_port()).unwrap();
    let connect = client.connect_plain(listener.local_addr());
    let _accepted = next(&listener).on(&serving).accept_plain().wait().unwrap();
    let endpoint = connect.wait().unwrap();
    endpoint.tag_send(3, vec![7]).wait().unwrap();
    let message = serving.tag_receive_vec(3).timeout(PATIENCE).wait().unwrap();
    assert_eq!(message.buffer(), &[7]);
}

#[test]
fn a_request_that_cannot_move_is_rejected() {
    let ([listening, stopped, serving], client) = (siblings(), worker());
    let listener = listening.listen(any_port()).unwrap();
    stopped.shutdown(PATIENCE).wait().unwrap();
    for (acceptor, expected) in [
        (&client, ErrorKind::InvalidInput),
        (&stopped, ErrorKind::Closed),
        (&serving, ErrorKind::Closed),
    ] {
        let connect = client.connect(listener.local_addr());
        let incoming = next(&listener).on(acceptor);
        if std::ptr::eq(acceptor, &serving) {
            listening.shutdown(PATIENCE).wait().unwrap();
        }
        assert_eq!(kind(incoming.accept().wait()), expected);
        assert_eq!(kind(connect.wait()), ErrorKind::Refused);
    }
}

/// Two workers take each other's requests, while the callers hang up at every stage.
#[test]
fn requests_move_both_ways_at_once_while_their_callers_go() {
    support::isolated(PERTURB, || {
        let (workers, done) = (siblings::<2>(), AtomicBool::new(false));
        let listeners = (workers.each_ref()).map(|each| each.listen(any_port()).unwrap());
        let sockets = listeners.each_ref().map(Listener::local_addr);
        let mut callers = support::peer("callers", &[], |parent| {
            let sockets = [(); 2].map(|()| parent.recv_string().parse().unwrap());
            let worker = worker();
            for round in 0.. {
                let connects = sockets.map(|socket| worker.connect(socket));
                match round % 4 {
                    0 => connects.map(|each| each.wait().unwrap()).map(drop),
                    _ => connects.map(|_| thread::sleep(Duration::from_micros(round * 20))),
                };
                if round == 40 {
                    parent.send("enough");
                }
            }
        });
        sockets.iter().for_each(|it| callers.send(it.to_string()));
        thread::scope(|scope| {
            for (listener, other) in listeners.iter().zip(workers.iter().rev()) {
                scope.spawn(|| {
                    let mut accepted = Vec::new();
                    while !done.load(Relaxed) {
                        if let Ok(incoming) = listener.accept().timeout(BRIEF).wait() {
                            accepted.push(incoming.on(other).accept());
                        }
                    }
                });
            }
            let enough = callers.recv_timeout(PATIENCE);
            callers.kill();
            done.store(true, Relaxed);
            enough.unwrap();
        });
        drop(listeners);
        let (client, server) = pair(&workers[0], &workers[1]);
        client.send(ECHO, vec![1]).wait().unwrap();
        assert_eq!(server.receive(ECHO).wait().unwrap().data(), [1]);
    });
}

#[test]
fn one_export_is_used_and_revoked_through_every_worker() {
    let client = worker();
    for link in LINKS {
        let servers = servers::<3>();
        let open = |server: &Server| PATHS.map(|path| server.contact.open(&client, link, path));
        let keys = Vec::from_iter(servers.iter().flat_map(open));
        keys.iter().for_each(|(to, key)| check_read(to, key));
        let export = &servers[0].export;
        assert_eq!(export.holders(), 9);
        export.revoke().timeout(PATIENCE).wait().unwrap();
        assert_eq!(export.holders(), 0);
        for (endpoint, remote) in &keys {
            let put = endpoint.put(vec![0; 8], remote.slice(0..8).unwrap());
            assert_eq!(kind(put.wait()), ErrorKind::Stale);
            let import = endpoint.import(export.descriptor());
            assert_eq!(kind(import.wait()), ErrorKind::Stale);
        }
        pattern::check(SEED, &servers[0].bytes());
    }
}

#[test]
fn a_descriptor_of_another_context_is_stale() {
    let [ours, theirs] = [(); 2].map(|()| Server::new(worker(), Layout::paged(4, BLOCK)));
    let endpoint = ours.contact.connect(&worker(), Link::Socket);
    let import = endpoint.import(theirs.export.descriptor());
    let error = import.wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Stale);
    assert!(error.to_string().contains("another context"), "{error}");
}

#[test]
fn a_revocation_waits_for_the_holders_of_every_worker_after_the_exporter_has_gone() {
    for path in [Path::Direct, Path::Native] {
        let [exporter, first, second] = servers();
        exporter.worker.shutdown(PATIENCE).wait().unwrap();
        let mut holders = [&first, &second].map(|it| holder(&it.contact, Link::Socket, Some(path)));
        holders[0].send("get");
        holders[0].expect("Ok(())");
        holders.iter_mut().for_each(|each| each.freeze());
        let revoke = |limit| exporter.export.revoke().timeout(limit).wait();
        assert_eq!(kind(revoke(BRIEF)), ErrorKind::TimedOut);
        holders[0].resume();
        eventually("one is left", || exporter.export.holders() == 1);
        assert_eq!(kind(revoke(BRIEF)), ErrorKind::TimedOut);
        holders[1].kill();
        revoke(PATIENCE).unwrap();
    }
}

#[test]
fn a_worker_that_goes_takes_only_its_own_holders() {
    let client = worker();
    for path in PATHS {
        let [exporter, leaving] = servers();
        let (endpoint, remote) = exporter.contact.open(&client, Link::Socket, path);
        let (lost, _key) = leaving.contact.open(&client, Link::Socket, path);
        leaving.worker.shutdown(PATIENCE).wait().unwrap();
        assert_eq!(lost.lost().wait().kind(), ErrorKind::PeerLost);
        check_read(&endpoint, &remote);
        exporter.export.revoke().timeout(PATIENCE).wait().unwrap();
    }
}

#[test]
fn a_mapping_that_outlives_its_worker_still_holds_a_revocation_up() {
    let [exporter, leaving] = servers();
    let mut holder = holder(&leaving.contact, Link::Socket, Some(Path::Direct));
    holder.freeze();
    drop(leaving.worker.shutdown(Duration::ZERO));
    eventually("it is destroyed", || leaving.worker.describe().is_err());
    assert_eq!(exporter.export.holders(), 1);
    let revoke = |limit| exporter.export.revoke().timeout(limit).wait();
    assert_eq!(kind(revoke(BRIEF)), ErrorKind::TimedOut);
    holder.kill();
    revoke(PATIENCE).unwrap();
}

#[test]
fn a_dropped_export_keeps_its_pool_for_the_holder_of_another_worker() {
    let [exporter, mut serving] = servers();
    let (pool, freed) = Freed::pool::<Exposed>(BLOCK);
    let registration = exporter.worker.register(&pool).unwrap();
    let export = registration.export(Access::ReadWrite).unwrap();
    serving.contact.descriptor = export.descriptor().clone();
    let mut holder = holder(&serving.contact, Link::Socket, Some(Path::Native));
    holder.send("put");
    holder.expect("Ok(())");
    holder.freeze();
    drop((pool, registration, export, exporter));
    catch_up(&serving.worker);
    assert!(!freed.has_happened());
    holder.resume();
    assert_eq!(freed.contents(), [0xee; BLOCK]);
}
