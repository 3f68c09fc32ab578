//! Who may connect. Each test sets `XFERGUARD_TOKEN` for itself.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use xferguard::kv::{inspect, inspect_with_token};
use xferguard::{ErrorKind, ucx};

use futures_util::future::select_all;

use super::relay::{Relay, find};
use super::*;

const SECRET: &str = "a-long-and-random-secret";

/// With each engine, and no token but those that `body` gives.
fn with_no_token(body: fn()) {
    for engine in ["ucx", "nixl"] {
        support::on_loopback(&[("ENGINE", engine), (TOKEN, "")], body);
    }
}

/// A producer whose variable is as a secret file has it, and its address.
fn guarded() -> (support::Peer, String) {
    let child = support::peer("producer", &[(TOKEN, &format!("{SECRET}\r\n"))], |parent| {
        run(async {
            let exchange = listen(builder("producer").label("label"), &parent).await;
            let offer = exchange.offer("r", filled(&exchange, &[0], 1));
            offer.await.unwrap();
            parent.recv();
        })
    });
    let addr = child.recv_string();
    (child, addr)
}

async fn pull(exchange: &Exchange, peer: &Peer) {
    let blocks = exchange.pull([peer], "r", lease(exchange, &[0])).await;
    pattern::check(1, &blocks.unwrap().to_vec());
}

#[test]
fn a_listener_beyond_loopback_needs_a_token_a_vet_or_to_allow_anyone() {
    support::in_network_namespace(&[("ENGINE", "ucx"), (TOKEN, " \n")], || {
        run(async {
            let pool = Pool::exposed(shape().layout(1)).unwrap();
            let at = |addr: &str| builder("server").listen(addr.parse::<SocketAddr>().unwrap());
            for (builder, cause) in [
                (at("0.0.0.0:0"), "XFERGUARD_TOKEN is empty"),
                (at("[::]:0"), "XFERGUARD_TOKEN is empty"),
                (at("192.0.2.1:0"), "XFERGUARD_TOKEN is empty"),
                (at("127.0.0.1:0").token("\n"), "the token is empty"),
            ] {
                let error = builder.build(engine(), &pool).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidInput);
                assert!(error.to_string().contains(cause), "{error}");
            }
            let error = at("0.0.0.0:0").build(engine(), &pool).await.unwrap_err();
            support::provokes_row("could read the whole pool", error);
            let everywhere = || at("0.0.0.0:0");
            for (server, client) in [
                (at("127.0.0.2:0"), builder("client")),
                (everywhere().token(SECRET), builder("client").token(SECRET)),
                (everywhere().vet(|_| true), builder("client")),
                (everywhere().allow_anyone(), builder("client")),
                (everywhere().allow_anyone().token(SECRET), builder("client")),
            ] {
                assert!(!format!("{server:?}").contains(SECRET));
                let (server, client) = (build(server).await, build(client).await);
                client.connect(server.local_addr().unwrap()).await.unwrap();
            }
        })
    });
}

#[test]
fn a_client_without_the_token_learns_nothing_and_one_with_it_never_sends_it() {
    with_no_token(|| {
        run(async {
            let (_child, addr) = guarded();
            let error = inspect(&addr).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Refused);
            support::provokes_row("the server needs a token", error);
            let error = inspect_with_token(&addr, "wrong").await.unwrap_err();
            support::provokes_row("the client's token is not the server's", error);
            let identity = inspect_with_token(&addr, SECRET).await.unwrap();
            assert_eq!(identity.label(), b"label");
            for (stranger, cause) in [
                (builder("stranger"), "needs a token"),
                (
                    builder("stranger").token("wrong").allow_anyone(),
                    "not the server's",
                ),
            ] {
                let relay = Relay::to(addr.clone()).await;
                let error = build(stranger).await.connect(relay.addr).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Refused);
                assert!(error.to_string().contains(cause), "{error}");
                assert_eq!(find(&relay.from_server.lock().unwrap(), b"KVID"), None);
            }

            let relay = Relay::to(addr.clone()).await;
            let exchange = build(builder("consumer").token(SECRET)).await;
            pull(&exchange, &exchange.connect(relay.addr).await.unwrap()).await;
            let [sent, heard] =
                [relay.from_client, relay.from_server].map(|bytes| bytes.lock().unwrap().clone());
            assert_eq!(find(&[&sent[..], &heard].concat(), SECRET.as_bytes()), None);

            let mut replay = TcpStream::connect(&addr).unwrap();
            let proof = &sent[..find(&sent, b"XFGDKVID").unwrap()];
            replay.write_all(proof).unwrap();
            let mut answer = Vec::new();
            replay.read_to_end(&mut answer).unwrap();
            assert!(find(&answer, b"not the server's").is_some());
            assert_eq!(find(&answer, b"KVID"), None);
        })
    });
}

#[test]
fn a_client_with_a_token_tells_a_server_without_it_nothing() {
    with_no_token(|| {
        run(async {
            let server = build(builder("server").listen(support::any_port())).await;
            let relay = Relay::to(server.local_addr().unwrap().to_string()).await;
            let client = build(builder("client").token(SECRET)).await;
            let error = client.connect(relay.addr).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Refused);
            support::provokes_row("the server does not have this side's token", error);
            assert_eq!(find(&relay.from_client.lock().unwrap(), b"KVID"), None);
        })
    });
}

#[test]
fn a_stranger_at_the_workers_listener_is_refused_and_the_client_gets_in() {
    support::in_network_namespace(&[("ENGINE", "ucx"), (TOKEN, SECRET)], || {
        run(async {
            let (_child, addr) = guarded();
            let ports = listening().into_iter().filter(|at| at.to_string() != addr);
            let worker = ucx::Context::new().unwrap().worker().build().unwrap();
            let strangers = Vec::from_iter(ports.map(|at| worker.connect(at)));
            assert_eq!(strangers.len(), 2, "the listener, and the transport's port");
            let (refused, exchange) = (select_all(strangers), build(builder("consumer")).await);
            let mut refused = std::pin::pin!(refused);
            // Only a handshake looks at who has called.
            let peer = loop {
                let peer = exchange.connect(&addr).await.unwrap();
                if let Some((outcome, ..)) = refused.as_mut().now_or_never() {
                    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Refused);
                    break peer;
                }
            };
            pull(&exchange, &peer).await;
        })
    });
}

#[test]
fn a_peer_of_version_1_is_refused_by_both_versions() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = listener.local_addr().unwrap();
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(b"XFGDKVHI\x01\0\x56\0\0\0").unwrap();
    });
    let error = run(inspect(addr)).unwrap_err();
    server.join().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let text = error.to_string();
    support::provokes_row("upgrade xferguard", &text);
    assert!(
        text.contains("version 1") && text.contains("version 2"),
        "{text}"
    );
}
