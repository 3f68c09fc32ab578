//! Odd but legal ways to use an exchange.

use std::net::SocketAddr;

use xferguard::ErrorKind;

use super::*;

/// Moves a block from `from` to `to`, which knows it as `peer`.
async fn pull(from: &Exchange, to: &Exchange, peer: &Peer, key: &str) {
    let offer = from.offer(key, filled(from, &[1], 1)).into_future();
    let (offered, pulled) = tokio::join!(offer, to.pull([peer], key, lease(to, &[2])));
    pattern::check(1, &pulled.unwrap().to_vec());
    offered.unwrap();
}

#[test]
fn transfers_of_no_blocks_and_times_without_end_work() {
    fn endless(name: &str) -> ExchangeBuilder {
        let builder = builder(name)
            .timeout(Duration::MAX)
            .lease_duration(Duration::MAX);
        builder
            .heartbeat(Duration::MAX / 2, Duration::MAX)
            .max_peers(usize::MAX)
    }
    on_each_path(|| {
        run(async {
            let mut child = support::peer("producer", &[], |parent| {
                run(async {
                    let exchange = listen(endless("producer"), &parent).await;
                    let consumer = exchange.peer("consumer");
                    for (key, ids) in [("none", &[][..]), ("one", &[1])] {
                        exchange
                            .offer(key, filled(&exchange, ids, 1))
                            .await
                            .unwrap();
                        exchange
                            .push(&consumer, key, filled(&exchange, ids, 2))
                            .await
                            .unwrap();
                    }
                    exchange.shutdown(Duration::MAX).await.unwrap();
                })
            });
            let exchange = build(endless("consumer")).await;
            let peer = exchange.connect(child.recv_string()).await.unwrap();
            let hasty = exchange.pull([&peer], "never", lease(&exchange, &[0]));
            assert_eq!(
                hasty.timeout(Duration::ZERO).await.unwrap_err().kind(),
                ErrorKind::TimedOut
            );
            assert!(exchange.notifications("never", 0).await.unwrap().is_empty());
            for (key, ids) in [("none", &[][..]), ("one", &[0])] {
                let blocks = exchange
                    .pull([&peer], key, lease(&exchange, ids))
                    .await
                    .unwrap();
                pattern::check(1, &blocks.to_vec());
                pattern::check(2, &exchange.receive(key, blocks).await.unwrap().to_vec());
            }
            child.join();
            exchange.shutdown(Duration::MAX).await.unwrap();
        })
    });
}

#[test]
fn an_exchange_can_be_its_own_peer() {
    on_each_path(|| {
        run(async {
            let exchange = build(builder("both").listen(support::any_port())).await;
            let peer = exchange
                .connect(exchange.local_addr().unwrap())
                .await
                .unwrap();
            pull(&exchange, &exchange, &peer, "r").await;
        })
    });
}

#[test]
fn two_exchanges_may_dial_each_other_at_once_and_hang_up_apart() {
    on_each_path(|| {
        run(async {
            let a = build(builder("a").listen(support::any_port())).await;
            let b = build(builder("b").listen(support::any_port())).await;
            let (at_a, at_b) = (a.local_addr().unwrap(), b.local_addr().unwrap());
            for round in 0..3 {
                let (to_b, to_a) = tokio::try_join!(a.connect(at_b), b.connect(at_a)).unwrap();
                pull(&b, &a, &to_b, &format!("{round} there")).await;
                drop(to_b);
                pull(&a, &b, &to_a, &format!("{round} back")).await;
            }
        })
    });
}

#[test]
fn exchanges_that_share_an_engine_end_apart() {
    on_each_path(|| {
        run(async {
            let shared = match std::env::var("ENGINE").unwrap().as_str() {
                "ucx" => Engine::from(ucx::Context::new().unwrap().worker().build().unwrap()),
                _ => Engine::from(nixl::Agent::builder("shared").build().unwrap()),
            };
            let on_shared = async |name| {
                let pool = Pool::exposed(shape().layout(BLOCKS)).unwrap();
                builder(name)
                    .listen(support::any_port())
                    .build(shared.clone(), &pool)
                    .await
                    .unwrap()
            };
            let (a, b) = (on_shared("a").await, on_shared("b").await);
            let other = build(builder("other")).await;
            let to_a = other.connect(a.local_addr().unwrap()).await.unwrap();
            let to_b = other.connect(b.local_addr().unwrap()).await.unwrap();
            pull(&a, &other, &to_a, "a").await;
            a.shutdown(PATIENCE).await.unwrap();
            pull(&b, &other, &to_b, "b").await;
            pull(&other, &b, &b.peer("other"), "back").await;
        })
    });
}

#[test]
fn a_listener_may_have_a_wildcard_or_ipv6_address() {
    on_the_network(|| {
        support::in_network_namespace(&[("UCX_TLS", "tcp"), (TOKEN, "secret")], || {
            run(async {
                let client = build(builder("client")).await;
                let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
                for (listen, dial) in [
                    ("0.0.0.0", "0.0.0.0"),
                    ("0.0.0.0", "localhost"),
                    // Debian gives the host's own name this address.
                    ("0.0.0.0", "127.0.1.1"),
                    ("[::]", "127.0.0.1"),
                    ("[::1]", "[::1]"),
                ] {
                    if listen.contains(':') && !has_ipv6 {
                        return support::skip("this host has no IPv6");
                    }
                    let addr: SocketAddr = format!("{listen}:0").parse().unwrap();
                    let server = build(builder("server").listen(addr)).await;
                    let addr = format!("{dial}:{}", server.local_addr().unwrap().port());
                    pull(
                        &server,
                        &client,
                        &client.connect(&addr).await.unwrap(),
                        &addr,
                    )
                    .await;
                }
            })
        })
    });
}

#[test]
fn a_named_device_serves_ipv6_whichever_family_ucx_prefers() {
    fn body() {
        if std::net::TcpListener::bind("[::1]:0").is_err() {
            return support::skip("this host has no IPv6");
        }
        let over = async |addr: &str| {
            let client = build(builder("client")).await;
            let server = build(builder("server").listen(([0; 16], 0)).allow_anyone()).await;
            let port = server.local_addr().unwrap().port();
            let peer = client.connect(format!("{addr}:{port}")).await?;
            pull(&server, &client, &peer, "r").await;
            Ok::<_, xferguard::Error>(())
        };
        shell("ip address add fd00::1/128 dev lo nodad");
        for addr in ["[::1]", "[fd00::1]"] {
            run(over(addr)).unwrap();
        }
    }
    let (ucx, tcp) = (("ENGINE", "ucx"), ("UCX_TLS", "tcp"));
    support::in_network_namespace(&[ucx, tcp], body);
    support::in_network_namespace(&[ucx, tcp, ("UCX_TCP_AF_PRIO", "inet6")], body);
    support::in_network_namespace(&[("ENGINE", "nixl"), tcp], body);
}

#[test]
fn a_runtime_may_end_while_another_thread_is_inside_an_operation() {
    use std::sync::{Arc, Mutex};
    use std::task::{Context, RawWaker, RawWakerVTable, Waker};

    type Ending = Mutex<(usize, Option<tokio::runtime::Runtime>)>;
    /// The operation clones its waker at each thing that it waits for. One of those ends the runtime.
    fn waker(ending: *const ()) -> RawWaker {
        // SAFETY: the test leaks what this points to.
        let mut state = unsafe { &*ending.cast::<Ending>() }.lock().unwrap();
        state.0 = state.0.wrapping_sub(1);
        let runtime = (state.0 == 0).then(|| state.1.take());
        drop(state);
        drop(runtime);
        RawWaker::new(
            ending,
            &const { RawWakerVTable::new(waker, drop, drop, drop) },
        )
    }
    on_one_path(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let exchange = runtime.block_on(build(builder("alone")));
        // The first clone is made here, the second waits for the close, and the third for the work.
        let ending: Arc<Ending> = Arc::new(Mutex::new((3, Some(runtime))));
        // SAFETY: the functions of the table are safe on any thread.
        let waker = unsafe { Waker::from_raw(waker(Arc::into_raw(ending.clone()).cast())) };
        let mut wait = exchange.notifications("never", 1).into_future();
        assert!(
            wait.poll_unpin(&mut Context::from_waker(&waker))
                .is_pending()
        );
        assert!(ending.lock().unwrap().1.is_none());
        assert_eq!(
            xferguard::Wait::wait(wait).unwrap_err().kind(),
            ErrorKind::Closed
        );
    });
}
