//! Odd but legal ways to use an exchange.

use std::net::SocketAddr;

use xferguard::ErrorKind;

use super::*;

const LOOPBACK: ([u8; 4], u16) = ([127, 0, 0, 1], 0);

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
            let exchange = build(builder("both").listen(LOOPBACK)).await;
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
            let a = build(builder("a").listen(LOOPBACK)).await;
            let b = build(builder("b").listen(LOOPBACK)).await;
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
                    .listen(LOOPBACK)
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
    on_tcp(|| {
        support::in_network_namespace(&[], || {
            run(async {
                let client = build(builder("client")).await;
                let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
                for (listen, dial) in [
                    ("0.0.0.0", "0.0.0.0"),
                    ("0.0.0.0", "localhost"),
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
