use std::io::{Read, Write};
use std::net::TcpStream;

use xferguard::kv::{Order, inspect};
use xferguard::{ErrorKind, Layout};

use super::*;

fn idle(parent: Channel) {
    run(async {
        let _exchange = producer(&parent).await;
        parent.recv();
    });
}

#[test]
fn a_shape_or_engine_that_differs_is_refused_by_the_name_of_the_field() {
    on_one_path(|| {
        run(async {
            let child = support::peer("producer", &[], idle);
            let addr = child.recv_string();
            for (field, shape, engine) in [
                ("model", shape().with_model("other"), engine()),
                ("layers", shape().with_layers(5), engine()),
                ("tensors", shape().with_tensors(1), engine()),
                ("heads", shape().with_heads(8), engine()),
                ("head_size", shape().with_head_size(32), engine()),
                ("element_bytes", shape().with_element_bytes(1), engine()),
                ("tokens", shape().with_tokens(32), engine()),
                ("order", shape().with_order(Order::HeadsFirst), engine()),
                ("engine", shape(), Engine::nixl()),
            ] {
                let pool = Pool::exposed(shape.layout(1)).unwrap();
                let exchange = Exchange::builder("consumer", shape)
                    .build(engine, &pool)
                    .await
                    .unwrap();
                let error = exchange.connect(&addr).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Mismatch);
                assert!(
                    error.to_string().starts_with(&format!("{field} differs")),
                    "{error}"
                );
                support::provokes_row("differs:", error);
            }
        })
    });
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    run(async {
        let pool = Pool::exposed(shape().layout(1)).unwrap();
        let flat = Pool::exposed(Layout::paged(1, pool.layout().block_bytes())).unwrap();
        let with = |shape| Exchange::builder("x", shape);
        for (builder, pool, kind) in [
            (with(shape().with_tokens(0)), &pool, ErrorKind::InvalidInput),
            (
                with(shape().with_shard(0, 3)),
                &pool,
                ErrorKind::InvalidInput,
            ),
            (
                with(shape().with_shard(2, 2)),
                &pool,
                ErrorKind::InvalidInput,
            ),
            (
                with(shape().with_shard(0, 0)),
                &pool,
                ErrorKind::InvalidInput,
            ),
            (
                with(shape().with_head_size(usize::MAX)),
                &pool,
                ErrorKind::LimitReached,
            ),
            (with(shape().with_shard(0, 2)), &pool, ErrorKind::Mismatch),
            (with(shape()), &flat, ErrorKind::Mismatch),
            (
                with(shape()).heartbeat(BRIEF, BRIEF),
                &pool,
                ErrorKind::InvalidInput,
            ),
            (
                with(shape()).label(vec![0; 5000]),
                &pool,
                ErrorKind::LimitReached,
            ),
        ] {
            assert_eq!(
                builder.build(Engine::ucx(), pool).await.unwrap_err().kind(),
                kind
            );
        }
    });
}

#[test]
fn a_server_vets_clients_and_limits_their_number() {
    on_one_path(|| {
        run(async {
            let child = support::peer("producer", &[], |parent| {
                run(async {
                    let vetted = builder("producer")
                        .label("open")
                        .max_peers(1)
                        .vet(|client| {
                            assert_ne!(client.credential(), b"panic");
                            client.credential() == b"secret"
                                && client.addr().ip() == support::host()
                        });
                    let _exchange = listen(vetted, &parent).await;
                    parent.recv();
                })
            });
            let addr = child.recv_string();
            assert_eq!(inspect(&addr).await.unwrap().label(), b"open");
            let connect = async |credential: &str| {
                build(builder("consumer").credential(credential))
                    .await
                    .connect(&addr)
                    .await
            };
            for credential in ["", "wrong", "panic"] {
                let error = connect(credential).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Refused);
                support::provokes_row("the client did not pass vetting", error);
            }
            let _admitted = connect("secret").await.unwrap();
            assert_eq!(
                connect("secret").await.unwrap_err().kind(),
                ErrorKind::LimitReached
            );
        })
    });
}

#[test]
fn silent_and_babbling_connections_cost_a_server_nothing_lasting() {
    on_one_path(|| {
        run(async {
            let child = support::peer("producer", &[], idle);
            let addr = child.recv_string();
            let descriptors = child.probe().descriptors();
            let huge = [&b"XFGDKVHI\x02\x00"[..], &[0xff; 4]].concat();
            for babble in [
                &[0; 16][..],
                &[0xff; 4096],
                b"GET / HTTP/1.1\r\n\r\n",
                &huge,
            ] {
                let mut socket = TcpStream::connect(&addr).unwrap();
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                socket.write_all(babble).unwrap();
                let ended = socket.read_to_end(&mut Vec::new());
                assert!(ended.is_ok() || ended.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset));
            }
            let silent: Vec<_> = (0..600)
                .map(|_| {
                    let mut socket = TcpStream::connect(&addr).unwrap();
                    socket.read_exact(&mut [0]).unwrap();
                    socket
                })
                .collect();
            // Counted at once, before they time out. The last few to be dropped may still be open.
            assert!(child.probe().descriptors() <= descriptors + 256 + 16);
            inspect(&addr).await.unwrap();
            drop(silent);
            support::eventually("descriptors to come back", || {
                child.probe().descriptors() <= descriptors
            });
            build(builder("consumer"))
                .await
                .connect(&addr)
                .await
                .unwrap();
        })
    });
}

#[test]
fn connecting_to_something_else_is_a_typed_error() {
    on_one_path(|| {
        run(async {
            let exchange = build(builder("consumer")).await;
            let hasty = build(builder("hasty").timeout(BRIEF)).await;
            let no_port = exchange.connect("127.0.0.1").await;
            assert_eq!(no_port.unwrap_err().kind(), ErrorKind::InvalidInput);
            let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let addr = listener.local_addr().unwrap();
            let server = std::thread::spawn(move || {
                let (mut socket, _) = listener.accept().unwrap();
                socket.write_all(b"SSH-2.0-some-other-server\r\n").unwrap();
                (listener, socket)
            });
            let error = exchange.connect(addr).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Malformed);
            support::provokes_row("not an xferguard envelope", error);
            let listener = server.join().unwrap();
            let error = hasty.connect(addr).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            support::provokes_row("the handshake did not finish", error);
            drop(listener);
            assert_eq!(
                exchange.connect(addr).await.unwrap_err().kind(),
                ErrorKind::Refused
            );
        })
    });
}

#[test]
fn a_handshake_that_stalls_or_is_abandoned_harms_no_other_between_the_same_engines() {
    fn body() {
        // SAFETY: the process has one thread. The engines now share the exchange's port.
        unsafe { std::env::remove_var("UCX_NET_DEVICES") };
        run(async {
            let server = build(builder("server").listen((Ipv4Addr::LOCALHOST, 0))).await;
            let (client, addr) = (build(builder("client")).await, server.local_addr().unwrap());
            let relay = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let mut stalled = begun(Box::pin(client.connect(relay.local_addr().unwrap())));
            let sockets = 4 + usize::from(std::env::var("ENGINE").unwrap() == "ucx");
            let _open = relay::stall(relay, addr, sockets).await;

            let peer = client.connect(addr).await.unwrap();
            assert!(
                support::is_pending(&mut stalled),
                "it had to time out first"
            );
            drop(stalled);
            let ids = [0, 1, 2, 3];
            let (offered, pulled) = tokio::join!(
                server.offer("r", filled(&server, &ids, 1)),
                client.pull([&peer], "r", lease(&client, &ids))
            );
            offered.unwrap();
            pattern::check(1, &pulled.unwrap().to_vec());
        })
    }
    for engine in ["ucx", "nixl"] {
        support::in_network_namespace(&[("ENGINE", engine), ("UCX_TLS", "tcp")], body);
    }
}
