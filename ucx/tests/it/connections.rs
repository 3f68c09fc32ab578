//! Making, refusing and closing connections.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use support::{PATIENCE, Probe, eventually, pattern};
use ucx::*;

use crate::common::*;

fn exchange(one: &Endpoint, other: &Endpoint) {
    for (from, to) in [(one, other), (other, one)] {
        from.send(3, vec![9; 8]).wait().unwrap();
        assert_eq!(
            to.receive(3).timeout(PATIENCE).wait().unwrap().data(),
            [9; 8]
        );
    }
}

#[test]
fn connecting_where_nobody_listens_is_refused_every_time() {
    // Nobody else can take the port in a namespace of our own.
    support::in_network_namespace(&[], || {
        let closed = TcpListener::bind(any_port()).unwrap().local_addr().unwrap();
        let worker = worker();
        for _ in 0..32 {
            assert_eq!(kind(worker.connect(closed).wait()), ErrorKind::Refused);
            assert_eq!(
                kind(worker.connect_plain(closed).wait()),
                ErrorKind::Refused
            );
        }
        let error = worker.connect(closed).wait().unwrap_err();
        support::provokes_row(
            "nobody is listening there, or the connection was not accepted",
            error,
        );
        worker.shutdown(PATIENCE).wait().unwrap();
    });
}

/// UCX moves a connect's flush to new lanes in one progress, and may hear of the refusal in the same.
#[test]
fn refusals_that_come_before_the_first_progress_crash_nothing() {
    support::in_network_namespace(&[], || {
        let closed = TcpListener::bind(any_port()).unwrap().local_addr().unwrap();
        let worker = worker();
        for _ in 0..40 {
            let connects = Vec::from_iter((0..16).map(|_| worker.connect_plain(closed)));
            for connect in connects {
                assert_eq!(kind(connect.wait()), ErrorKind::Refused);
            }
        }
        worker.shutdown(PATIENCE).wait().unwrap();
    });
}

#[test]
fn connects_that_are_dropped_at_any_step_crash_nothing() {
    support::in_network_namespace(&[], || {
        let silent = TcpListener::bind(any_port()).unwrap();
        let worker = worker();
        for round in 0..60 {
            let connects =
                Vec::from_iter((0..16).map(|_| worker.connect_plain(silent.local_addr().unwrap())));
            for connect in connects {
                (0..round % 4).for_each(|_| std::thread::yield_now());
                drop(connect);
            }
            silent.set_nonblocking(true).unwrap();
            while silent.accept().is_ok() {}
        }
        worker.shutdown(PATIENCE).wait().unwrap();
    });
}

#[test]
fn a_server_vets_a_client_before_it_gets_anything() {
    let (client, server) = (worker(), worker());
    let listener = server.listen(any_port()).unwrap();
    let connect = client.connect(listener.local_addr());
    let incoming = listener.accept().wait().unwrap();
    assert_eq!(incoming.peer_addr().ip(), support::host());
    incoming.reject();
    assert_eq!(kind(connect.wait()), ErrorKind::Refused);
}

#[test]
fn dropping_a_listener_rejects_what_is_unanswered_and_frees_its_port() {
    let (client, server) = (worker(), worker());
    let _established = pair(&client, &server);
    let listener = server.listen(any_port()).unwrap();
    let address = listener.local_addr();
    assert_eq!(kind(server.listen(address)), ErrorKind::Busy);
    let connects = [(); 3].map(|()| client.connect(address));
    let [first, second] = [(); 2].map(|()| listener.accept().wait().unwrap());
    drop(listener);
    first.reject();
    assert_eq!(kind(second.accept().wait()), ErrorKind::Closed);
    for connect in connects {
        assert_eq!(kind(connect.wait()), ErrorKind::Refused);
    }
    assert_eq!(server.listen(address).unwrap().local_addr(), address);
}

#[test]
fn a_dropped_accept_leaves_its_request_for_the_next() {
    let (client, server) = (worker(), worker());
    let listener = server.listen(any_port()).unwrap();
    let (dropped, behind) = (listener.accept(), listener.accept());
    let connects = [(); 2].map(|()| client.connect(listener.local_addr()));
    // The one behind gets a request only once the first has its own.
    behind.timeout(PATIENCE).wait().unwrap().reject();
    drop(dropped);
    let accepted = listener.accept().timeout(PATIENCE).wait().unwrap().accept();
    let connected = connects.into_iter().find_map(|connect| connect.wait().ok());
    exchange(&connected.unwrap(), &accepted.wait().unwrap());
}

#[test]
fn an_unanswered_connection_times_out() {
    let hasty = builder().heartbeat(BRIEF / 2, BRIEF * 2).build().unwrap();
    let listener = worker().listen(any_port()).unwrap();
    let error = hasty.connect(listener.local_addr()).wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    support::provokes_row("the peer did not answer the connection", error);
    let connect = worker().connect(listener.local_addr()).timeout(BRIEF);
    assert_eq!(kind(connect.wait()), ErrorKind::TimedOut);
    // Answering clients that have given up is harmless.
    while let Ok(incoming) = listener.accept().timeout(BRIEF).wait() {
        assert!(incoming.accept().timeout(BRIEF * 5).wait().is_err());
    }
    hasty.shutdown(PATIENCE).wait().unwrap();
}

#[test]
fn workers_that_connect_to_each_other_share_one_connection() {
    for simultaneous in [false, true] {
        let (one, other) = (worker(), worker());
        for _ in 0..3 {
            let there = one.connect_to(&other.address().unwrap());
            let back = || other.connect_to(&one.address().unwrap());
            let early = simultaneous.then(back);
            let there = there.wait().unwrap();
            let back = early.unwrap_or_else(back).wait().unwrap();
            exchange(&there, &back);
            there.close().wait().unwrap();
            assert_eq!(
                back.lost().timeout(PATIENCE).wait().kind(),
                ErrorKind::PeerLost
            );
        }
        one.shutdown(PATIENCE).wait().unwrap();
        other.shutdown(PATIENCE).wait().unwrap();
    }
}

#[test]
fn abandoned_attempts_do_not_spoil_a_later_connection_by_address() {
    let (owner, worker) = (Owner::start(&[]), worker());
    for round in 0..8 {
        (0..round).for_each(|_| drop(worker.connect_to(&owner.contact.address)));
        let endpoint = owner.contact.connect(&worker, Link::Address);
        endpoint.send(ECHO, vec![round]).wait().unwrap();
        assert_eq!(
            endpoint
                .receive(ECHO)
                .timeout(PATIENCE)
                .wait()
                .unwrap()
                .data(),
            [round]
        );
    }
    owner.finish();
}

#[test]
fn a_worker_can_be_reached_by_a_peer_that_it_gave_up_on() {
    let worker = worker();
    let mut peer = support::peer("peer", &[], |parent| {
        let worker = crate::common::worker();
        parent.send(worker.address().unwrap().to_bytes());
        let address = Address::from_bytes(&parent.recv()).unwrap();
        let exchange = || {
            let endpoint = worker.connect_to(&address).timeout(PATIENCE).wait()?;
            endpoint.send(7, vec![1]).wait()?;
            endpoint.receive(7).timeout(PATIENCE).wait()
        };
        // An attempt may meet one of the six that were given up, and so end with it.
        let lost = |result: &Result<_>| matches!(result, Err(e) if e.kind() == ErrorKind::PeerLost);
        let reply = (0..7).map(|_| exchange()).find(|result| !lost(result));
        assert_eq!(reply.unwrap().unwrap().data(), [1]);
    });
    let address = Address::from_bytes(&peer.recv()).unwrap();
    peer.freeze();
    for _ in 0..6 {
        assert_eq!(
            kind(worker.connect_to(&address).timeout(BRIEF / 10).wait()),
            ErrorKind::TimedOut
        );
    }
    peer.resume();
    peer.send(worker.address().unwrap().to_bytes());
    let message = worker.receive(7).timeout(PATIENCE).wait().unwrap();
    message
        .sender()
        .unwrap()
        .send(7, message.into_vec())
        .wait()
        .unwrap();
    peer.join();
}

#[test]
fn a_worker_connects_to_itself() {
    let server = Server::new(worker(), Layout::paged(4, BLOCK));
    for (link, path) in cases(&PATHS) {
        let (endpoint, remote) = server.contact.open(&server.worker, link, path);
        let all = remote.slice(0..4 * BLOCK).unwrap();
        pattern::check(SEED, &endpoint.get(vec![0; 4 * BLOCK], all).wait().unwrap());
        endpoint.close().wait().unwrap();
    }
}

#[test]
fn plain_endpoints_use_raw_addresses_and_keys() {
    let (server, worker) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    let regions = server.export.raw_regions().unwrap();
    // SAFETY: the address is whole.
    let endpoint = unsafe { worker.connect_to_raw(server.contact.address.as_raw()) }
        .wait()
        .unwrap();
    assert_eq!(
        kind(endpoint.import(&server.contact.descriptor).wait()),
        ErrorKind::Unsupported
    );
    // SAFETY: the keys are the peer's, for this layout.
    let import =
        |regions| unsafe { endpoint.import_raw(*server.pool.layout(), Access::ReadWrite, regions) };
    assert_eq!(kind(import(&[])), ErrorKind::InvalidInput);
    let all = import(&regions).unwrap().slice(0..4 * BLOCK).unwrap();
    pattern::check(
        SEED,
        &endpoint
            .get(vec![0; 4 * BLOCK], all.clone())
            .wait()
            .unwrap(),
    );
    endpoint
        .put(pattern::bytes(2, 4 * BLOCK), all)
        .wait()
        .unwrap();
    pattern::check(2, &server.bytes());
    // The sender is known only to a side that has made an endpoint, as a greeting would have had it.
    endpoint.send(7, vec![1]).wait().unwrap();
    assert!(
        server
            .worker
            .receive(7)
            .timeout(PATIENCE)
            .wait()
            .unwrap()
            .sender()
            .is_none()
    );
    endpoint.close().wait().unwrap();
}

#[test]
fn closing_twice_is_harmless_and_refuses_new_work() {
    let (server, worker) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    for (link, path) in cases(&PATHS) {
        let (endpoint, remote) = server.contact.open(&worker, link, path);
        let (receive, lost) = (endpoint.receive(7), endpoint.lost());
        let closes = [endpoint.close(), endpoint.close()];
        assert!(closes.into_iter().all(|close| close.wait().is_ok()));
        endpoint.close().wait().unwrap();
        assert_eq!(
            (kind(receive.wait()), lost.wait().kind()),
            (ErrorKind::Closed, ErrorKind::Closed)
        );
        assert_eq!(
            kind(endpoint.get(vec![0], remote.slice(0..1).unwrap()).wait()),
            ErrorKind::Closed
        );
        assert_eq!(kind(endpoint.send(7, vec![0]).wait()), ErrorKind::Closed);
        assert_eq!(kind(endpoint.flush().wait()), ErrorKind::Closed);
    }
}

#[test]
fn a_worker_that_has_shut_down_refuses_everything() {
    let (server, worker) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    let (endpoint, remote) = server.contact.open(&worker, Link::Socket, Path::Native);
    let pool = worker
        .register(&Pool::exposed(Layout::paged(1, 8)).unwrap())
        .unwrap();
    let (listener, export) = (
        worker.listen(any_port()).unwrap(),
        pool.export(Access::Read).unwrap(),
    );
    let (accept, receive) = (listener.accept(), worker.receive(7));
    worker.shutdown(PATIENCE).wait().unwrap();
    worker.shutdown(Duration::ZERO).wait().unwrap();
    export.revoke().wait().unwrap();
    let kinds = [
        kind(accept.wait()),
        kind(receive.wait()),
        kind(listener.accept().wait()),
        kind(worker.receive(7).wait()),
        kind(worker.address()),
        kind(worker.listen(any_port())),
        kind(worker.register(&*pool)),
        kind(pool.export(Access::Read)),
        kind(worker.connect(server.contact.socket).wait()),
        kind(endpoint.get(vec![0], remote.slice(0..1).unwrap()).wait()),
    ];
    assert_eq!(kinds, [ErrorKind::Closed; 10]);
}

#[test]
fn silent_connections_cost_a_server_nothing_lasting() {
    support::isolated(&[], || {
        let hasty = builder().heartbeat(BRIEF, BRIEF * 20).build().unwrap();
        let (server, client) = (Server::new(hasty, Layout::paged(1, 8)), worker());
        // librdmacm keeps a device open from its first connection on.
        let _connected = support::on_verbs().then(|| server.contact.connect(&client, Link::Socket));
        let before = Probe::this().at_rest().descriptors();
        let sockets = [(); 8].map(|()| TcpStream::connect(server.contact.socket).unwrap());
        // These complete UCX's handshake and never greet.
        let mute = [(); 8].map(|()| client.connect_plain(server.contact.socket));
        for endpoint in mute.map(Wait::wait).into_iter().flatten() {
            assert_eq!(
                endpoint.lost().timeout(PATIENCE).wait().kind(),
                ErrorKind::PeerLost
            );
        }
        drop(sockets);
        eventually("the descriptors are back", || {
            Probe::this().descriptors() <= before
        });
        server.contact.connect(&client, Link::Socket);
    });
}

#[test]
fn a_peer_with_other_tcp_segments_is_refused_before_it_can_overrun_them() {
    support::on_loopback(&[], || {
        let owner = Owner::start(&[("UCX_TCP_RX_SEG_SIZE", "256k")]);
        // Whichever side reads the other's greeting first ends the connection.
        let refused = kind(worker().connect(owner.contact.socket).wait());
        assert!(
            [ErrorKind::Mismatch, ErrorKind::Refused].contains(&refused),
            "{refused:?}"
        );
        let large = Context::builder()
            .set("NET_DEVICES", "lo")
            .set("TCP_RX_SEG_SIZE", "256kb");
        let worker = large.build().unwrap().worker().build().unwrap();
        let (endpoint, remote) = owner.contact.open(&worker, Link::Socket, Path::Served);
        let all = remote.slice(0..256 * BLOCK).unwrap();
        pattern::check(SEED, &endpoint.get(vec![0; all.len()], all).wait().unwrap());
        owner.finish();
    });
}

#[test]
fn bad_settings_are_refused() {
    let set = |name: &str, value: &str| {
        kind(
            Context::builder()
                .set("NET_DEVICES", "lo")
                .set(name, value)
                .build(),
        )
    };
    assert_eq!(set("RNDV_THRESH", "soon"), ErrorKind::InvalidInput);
    assert_eq!(set("TLS", "t\0cp"), ErrorKind::InvalidInput);
    assert_eq!(set("TCP_RX_SEG_SIZE", "1"), ErrorKind::InvalidInput);
    assert_eq!(set("TLS", "pigeon"), ErrorKind::Unsupported);
    for bad in [
        builder().heartbeat(BRIEF, BRIEF),
        builder().copy_threads(0),
        builder().receive_queue(0),
    ] {
        assert_eq!(kind(bad.build()), ErrorKind::InvalidInput);
    }
    let never = builder()
        .heartbeat(Duration::MAX, Duration::MAX)
        .drain_timeout(Duration::MAX);
    let never = never.build().unwrap();
    drop(pair(&never, &never));
    never.shutdown(Duration::MAX).wait().unwrap();
}

#[test]
fn an_aborted_endpoint_waits_for_nothing_and_gives_its_buffers_back() {
    let (client, server) = (worker(), worker());
    let (endpoint, accepted) = pair(&client, &server);
    // Nobody receives it, so a close would wait for the drain timeout.
    let send = endpoint.send(ECHO, vec![7; 2 << 20]);
    endpoint.abort();
    assert_eq!(endpoint.error().unwrap().kind(), ErrorKind::Cancelled);
    let failure = send.wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Cancelled);
    assert_eq!(failure.buffer().wait().unwrap(), vec![7; 2 << 20]);
    let lost = accepted.lost().timeout(PATIENCE).wait();
    assert_eq!(lost.kind(), ErrorKind::PeerLost);
    endpoint.close().timeout(PATIENCE).wait().unwrap();
}
