use futures_util::future::maybe_done;
use xferguard::{ErrorKind, Wait};

use super::*;

/// Offers the same blocks for as long as it lives, and exits when told to.
fn standing(parent: Channel) {
    run(async {
        let exchange = producer(&parent).await;
        let offer = exchange
            .offer("r", filled(&exchange, &[4, 1], 1))
            .consumers(usize::MAX);
        tokio::spawn(offer.lease_duration(Duration::MAX).into_future());
        parent.recv();
        exchange.shutdown(PATIENCE).await.unwrap();
    });
}

async fn pull(exchange: &Exchange, peer: &Peer) {
    let blocks = exchange.pool().reserve(2).await.unwrap();
    pattern::check(
        1,
        &exchange.pull([peer], "r", blocks).await.unwrap().to_vec(),
    );
}

#[test]
fn a_restarted_peer_is_reconnected_and_waited_for() {
    on_each_path(|| {
        // Nothing else can take the port between the two lives.
        support::in_network_namespace(&[("PORT", "7000")], || {
            run(async {
                let (mut child, exchange, peer) = pair(standing).await;
                pull(&exchange, &peer).await;
                let lost = peer.lost();
                child.kill();
                assert_eq!(lost.await.kind(), ErrorKind::PeerLost);
                assert!(peer.identity().is_none() && exchange.peers().is_empty());
                let _reborn = support::peer("reborn", &[], standing);
                pull(&exchange, &peer).await;
                pull(&exchange, &exchange.peer("producer")).await;
            })
        });
    });
}

#[test]
fn a_frozen_peer_is_found_by_heartbeat_and_stalls_no_other() {
    on_each_path(|| {
        run(async {
            let [mut frozen, healthy] =
                ["frozen", "healthy"].map(|name| support::peer(name, &[], standing));
            let exchange =
                build(builder("consumer").heartbeat(BRIEF, Duration::from_secs(4))).await;
            let stuck = exchange.connect(frozen.recv_string()).await.unwrap();
            let other = exchange.connect(healthy.recv_string()).await.unwrap();
            frozen.freeze();
            let doomed = tokio::spawn(
                exchange
                    .pull([&stuck], "r", lease(&exchange, &[0, 1]))
                    .into_future(),
            );
            pull(&exchange, &other).await;
            assert_eq!(
                doomed.await.unwrap().unwrap_err().kind(),
                ErrorKind::PeerLost
            );
            pull(&exchange, &other).await;
            frozen.resume();
            pull(&exchange, &stuck).await;
            all_free(&exchange).await;
        })
    });
}

#[test]
fn a_timeout_names_the_request_even_if_the_engine_reports_it_first() {
    on_the_network(|| {
        run(async {
            let (mut frozen, exchange, peer) = pair(standing).await;
            pull(&exchange, &peer).await;
            let late = exchange.pull([&peer], "r", lease(&exchange, &[8, 9]));
            let mut late = Box::pin(maybe_done(begun(late.timeout(BRIEF))));
            catch_up(&peer).await;
            frozen.freeze();
            // The read starts now, and is not polled again until both deadlines have passed.
            (&mut late).now_or_never();
            std::thread::sleep(2 * BRIEF);
            (&mut late).await;
            let failure = late.as_mut().take_output().unwrap().unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::TimedOut);
            let text = failure.to_string();
            assert!(text.contains("\"r\" did not come"), "{text}");
            // Over RDMA the read needs nothing of the frozen producer.
            let waits = ["the read of layers 0..4", "\"producer\" to confirm"];
            assert!(waits.iter().any(|wait| text.contains(wait)), "{text}");
        })
    });
}

#[test]
fn time_spent_frozen_is_not_counted_as_the_peers_silence() {
    const LIMIT: Duration = Duration::from_secs(4);
    on_the_network(|| {
        let mut consumer = support::peer("consumer", &[], |_| {
            run(async {
                let mut producer = support::peer("producer", &[], standing);
                let exchange = build(builder("consumer").heartbeat(BRIEF, LIMIT)).await;
                let peer = exchange.connect(producer.recv_string()).await.unwrap();
                let mut lost = std::pin::pin!(peer.lost());
                // As when their machine is suspended. Nothing is left to read on waking.
                producer.freeze();
                let probe = support::Probe::this();
                support::eventually("all has been read", || probe.unread_bytes() == 0);
                // SAFETY: the call takes no pointer.
                unsafe { libc::raise(libc::SIGSTOP) };
                // This timer is behind the exchange's, which are overdue.
                assert!(tokio::time::timeout(BRIEF, &mut lost).await.is_err());
                producer.resume();
                pull(&exchange, &peer).await;
                assert!(lost.now_or_never().is_none());
            })
        });
        support::eventually("it has stopped", || {
            consumer.status().is_some() || consumer.probe().is_stopped()
        });
        std::thread::sleep(LIMIT + BRIEF);
        consumer.resume();
        consumer.join();
    });
}

#[test]
fn sixty_four_peers_work_on_one_engine() {
    /// Each consumer starts an engine, which takes seconds in an emulated guest.
    fn peers() -> usize {
        if support::on_verbs() { 8 } else { 64 }
    }
    on_the_network(|| {
        run(async {
            let children: Vec<_> = (0..2)
                .map(|_| {
                    support::peer("consumers", &[], |parent| {
                        run(async {
                            let (addr, mut consumers) = (parent.recv_string(), Vec::new());
                            for index in 0..peers() / 2 {
                                let pool = Pool::exposed(shape().layout(2)).unwrap();
                                let name = format!("{}-{index}", std::process::id());
                                let exchange = builder(&name).build(engine(), &pool).await.unwrap();
                                consumers.push((exchange.connect(&addr).await.unwrap(), exchange));
                            }
                            futures_util::future::join_all(
                                consumers
                                    .iter()
                                    .map(|(peer, exchange)| pull(exchange, peer)),
                            )
                            .await;
                            parent.recv();
                        })
                    })
                })
                .collect();
            let exchange = build(builder("producer").listen(support::any_port())).await;
            children
                .iter()
                .for_each(|child| child.send(exchange.local_addr().unwrap().to_string()));
            exchange
                .offer("r", filled(&exchange, &[4, 1], 1))
                .consumers(peers())
                .lease_duration(2 * PATIENCE)
                .await
                .unwrap();
            assert_eq!(exchange.peers().len(), peers());
            for mut child in children {
                child.send("done");
                child.join();
            }
            support::eventually_async("the peers to go", || exchange.peers().is_empty()).await;
        })
    });
}

#[test]
fn dropping_the_last_handle_of_a_peer_hangs_up() {
    on_one_path(|| {
        run(async {
            let (mut child, _exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let consumer = exchange.peer("consumer");
                    assert_eq!(consumer.connected().await.unwrap().shape(), &shape());
                    let lost = consumer.lost();
                    parent.send("watching");
                    assert_eq!(lost.await.kind(), ErrorKind::PeerLost);
                })
            })
            .await;
            child.expect("watching");
            drop(peer);
            child.join();
        })
    });
}

#[test]
fn shutting_down_fails_what_is_running_on_both_sides() {
    on_each_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(standing).await;
            let waiting = tokio::spawn(
                exchange
                    .pull([&peer], "never", lease(&exchange, &[0]))
                    .into_future(),
            );
            let reserved = tokio::spawn(
                exchange
                    .receive("never", lease(&exchange, &[1]))
                    .into_future(),
            );
            pull(&exchange, &peer).await;
            child.send("shut down");
            child.join();
            assert_eq!(
                waiting.await.unwrap().unwrap_err().kind(),
                ErrorKind::PeerLost
            );
            exchange.shutdown(PATIENCE).await.unwrap();
            assert_eq!(
                reserved.await.unwrap().unwrap_err().kind(),
                ErrorKind::Closed
            );
            assert_eq!(
                exchange.connect("127.0.0.1:0").await.unwrap_err().kind(),
                ErrorKind::Closed
            );
            all_free(&exchange).await;
        })
    });
}

#[test]
fn an_exchange_that_outlives_its_runtime_is_closed() {
    on_each_path(|| {
        let (_child, exchange, peer) = run(pair(standing));
        let failure = exchange
            .pull([&peer], "r", lease(&exchange, &[0, 1]))
            .wait()
            .unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Closed);
        assert_eq!(peer.lost().wait().kind(), ErrorKind::PeerLost);
        exchange.shutdown(PATIENCE).wait().unwrap();
    });
}

#[test]
fn what_starts_after_a_reconnect_runs_on_the_new_connection() {
    on_the_network(|| {
        run(async {
            let server = build(builder("server").listen(support::any_port())).await;
            let client = build(builder("client")).await;
            let addr = server.local_addr().unwrap();
            for round in 0..if support::on_verbs() { 10 } else { 60 } {
                let peer = client.connect(addr).await.unwrap();
                // The server has the connection by the time that the client does.
                let known = server.peer("client");
                assert!(known.identity().is_some(), "round {round}");
                known.notify("hello", []).await.unwrap();
                let key = round.to_string();
                let offer = server.offer(&key, filled(&server, &[4, 1], round));
                let pull = client.pull([&peer], &key, lease(&client, &[0, 1]));
                let (offered, pulled) = tokio::join!(offer, pull);
                pattern::check(round, &pulled.unwrap().to_vec());
                offered.unwrap();
            }
        })
    });
}

#[test]
fn a_forced_native_path_over_tcp_is_refused_unless_the_caller_takes_the_risk() {
    fn body() {
        run(async {
            let child = support::peer("producer", &[], standing);
            let addr = child.recv_string();
            let pulled = async |engine: Engine| {
                let pool = Pool::exposed(shape().layout(BLOCKS)).unwrap();
                let engine = engine.with_path(xferguard::kv::Path::Native);
                let exchange = builder("consumer").build(engine, &pool).await?;
                let peer = exchange.connect(&*addr).await?;
                let blocks = lease(&exchange, &[0, 1]);
                Ok::<_, xferguard::Error>(exchange.pull([&peer], "r", blocks).await?.len())
            };
            let error = pulled(engine()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains("allow_unguarded"), "{error}");
            // SAFETY: the producer is the test's own process.
            assert!(pulled(unsafe { engine().allow_unguarded() }).await.unwrap() > 0);
        });
    }
    over_tcp(body);
}

#[test]
fn the_blocks_of_a_pull_from_a_frozen_neighbour_are_accounted_for_after_a_shutdown() {
    fn body() {
        run(async {
            let mut child = support::peer("producer", &[], standing);
            let pool = Pool::exposed(shape().layout(BLOCKS)).unwrap();
            let engine = engine().with_path(xferguard::kv::Path::Served);
            let exchange = builder("consumer").build(engine, &pool).await.unwrap();
            let peer = exchange.connect(child.recv_string()).await.unwrap();
            pull(&exchange, &peer).await;
            let late = exchange.pull([&peer], "r", lease(&exchange, &[8, 9]));
            let late = begun(late.timeout(4 * BRIEF));
            catch_up(&peer).await;
            child.freeze();
            let failure = late.await.unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::TimedOut);
            _ = exchange.shutdown(BRIEF).await;
            child.kill();
            // They come, or they are known never to.
            let blocks = tokio::time::timeout(PATIENCE / 2, failure.buffer()).await;
            blocks.expect("the wait has no end");
        });
    }
    for engine in ["ucx", "nixl"] {
        support::on_loopback(&[("ENGINE", engine)], body);
    }
}
