use xferguard::ErrorKind;

use super::*;

#[test]
fn blocks_return_after_the_last_of_several_consumers() {
    on_each_path(|| {
        run(async {
            let (mut child, first, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let offer = exchange
                        .offer("r", filled(&exchange, &[9, 2, 40], 1))
                        .consumers(2);
                    let offer = tokio::spawn(offer.into_future());
                    parent.expect("one has pulled");
                    assert_eq!(exchange.pool().free_blocks(), BLOCKS - 3);
                    parent.send(exchange.local_addr().unwrap().to_string());
                    offer.await.unwrap().unwrap();
                    assert_eq!(exchange.pool().free_blocks(), BLOCKS);
                })
            })
            .await;
            pattern::check(
                1,
                &first
                    .pull([&peer], "r", lease(&first, &[5, 6, 1]))
                    .await
                    .unwrap()
                    .to_vec(),
            );
            child.send("one has pulled");
            let second = build(builder("second")).await;
            let peer = second.connect(child.recv_string()).await.unwrap();
            // The producer exits the moment that this pull is counted.
            pattern::check(
                1,
                &second
                    .pull([&peer], "r", lease(&second, &[0, 1, 2]))
                    .await
                    .unwrap()
                    .to_vec(),
            );
            child.join();
        })
    });
}

#[test]
fn a_pull_may_come_before_its_offer_and_requests_may_share_blocks() {
    on_one_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    exchange.notifications("asked", 1).await.unwrap();
                    let prefix = filled(&exchange, &[3, 4], 2);
                    let again = exchange.pool().share(&[3, 4]).unwrap();
                    exchange.offer("a", prefix).await.unwrap();
                    assert_eq!(
                        exchange.pool().lease(&[3]).unwrap_err().kind(),
                        ErrorKind::Busy
                    );
                    exchange.offer("b", again).await.unwrap();
                })
            })
            .await;
            let (a, b, asked) = tokio::join!(
                biased;
                exchange.pull([&peer], "a", lease(&exchange, &[0, 1])),
                exchange.pull([&peer], "b", lease(&exchange, &[2, 3])),
                peer.notify("asked", []),
            );
            asked.unwrap();
            pattern::check(2, &a.unwrap().to_vec());
            pattern::check(2, &b.unwrap().to_vec());
            child.join();
        })
    });
}

#[test]
fn a_bad_pull_is_a_typed_error_that_loses_neither_the_lease_nor_the_offer() {
    on_one_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let offer = tokio::spawn(
                        exchange
                            .offer("r", filled(&exchange, &[7, 8], 3))
                            .into_future(),
                    );
                    parent.expect("offer it again");
                    let twice = exchange.offer("r", filled(&exchange, &[1], 0)).await;
                    parent.send(format!("{:?}", twice.unwrap_err().kind()));
                    offer.await.unwrap().unwrap();
                })
            })
            .await;
            let other = build(builder("other")).await;
            let (long, stranger) = ("k".repeat(257), other.peer("producer"));
            let pull = |key: &str, ids: &[u32]| exchange.pull([&peer], key, lease(&exchange, ids));
            for (pull, kind) in [
                (pull("r", &[0]).blocks(&[9]), ErrorKind::Forbidden),
                (pull("r", &[1]), ErrorKind::Mismatch),
                (pull("r", &[2]).blocks(&[7, 8]), ErrorKind::Mismatch),
                (pull("r", &[3, 4]).layers(3..5), ErrorKind::OutOfRange),
                (pull("r", &[5, 6]).heads(2..2), ErrorKind::OutOfRange),
                (pull(&long, &[7, 8]), ErrorKind::LimitReached),
                (
                    pull("never offered", &[9]).timeout(BRIEF),
                    ErrorKind::TimedOut,
                ),
                (
                    exchange.pull([], "r", lease(&exchange, &[10, 11])),
                    ErrorKind::Mismatch,
                ),
                (
                    exchange.pull([&stranger], "r", lease(&exchange, &[12, 13])),
                    ErrorKind::InvalidInput,
                ),
                (
                    exchange.pull([&peer], "r", lease(&other, &[0, 1])),
                    ErrorKind::InvalidInput,
                ),
            ] {
                let failure = pull.await.unwrap_err();
                assert_eq!(failure.kind(), kind, "{failure}");
                failure.try_buffer().unwrap();
            }
            child.send("offer it again");
            child.expect("Busy");
            let first = pull("r", &[0, 1]).layers(0..1).partial().await.unwrap();
            pattern::check(
                3,
                &exchange
                    .pull([&peer], "r", first)
                    .layers(1..4)
                    .await
                    .unwrap()
                    .to_vec(),
            );
            child.join();
        })
    });
}

#[test]
fn an_expired_offer_frees_its_blocks_and_a_late_pull_is_stale() {
    on_one_path(|| {
        run(async {
            let (child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let expired = exchange
                        .offer("r", filled(&exchange, &[1], 4))
                        .lease_duration(BRIEF)
                        .await;
                    assert_eq!(expired.unwrap_err().kind(), ErrorKind::TimedOut);
                    assert_eq!(exchange.pool().free_blocks(), BLOCKS);
                    parent.send("expired");
                    parent.recv();
                })
            })
            .await;
            child.expect("expired");
            let failure = exchange
                .pull([&peer], "r", lease(&exchange, &[0]))
                .await
                .unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::Stale);
            support::provokes_row(
                "its offer was completed or withdrawn, or its lease expired",
                failure,
            );
        })
    });
}

#[test]
fn a_pull_never_yields_blocks_that_the_producer_has_reused() {
    on_each_path(|| {
        run(async {
            // Each offer ends as a pull gets going, and its blocks are overwritten at once.
            let (_child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let mut random = fastrand::Rng::with_seed(5);
                    for round in 1..=101 {
                        let mut blocks = exchange.pool().lease_all().unwrap();
                        blocks.fill(round);
                        let offer = exchange.offer(&round.to_string(), blocks.into_shared());
                        let withdraw = async {
                            exchange.notifications("pulling", 1).await.unwrap();
                            match round {
                                101 => std::future::pending().await,
                                _ => std::thread::sleep(Duration::from_micros(random.u64(..1500))),
                            }
                        };
                        tokio::select! { biased; _ = offer => {}, () = withdraw => {} }
                        exchange.pool().lease_all().unwrap().fill(0);
                    }
                    parent.recv();
                })
            })
            .await;
            for round in 1..=101u8 {
                let blocks = exchange.pool().reserve(BLOCKS).await.unwrap();
                let pull = exchange.pull([&peer], &round.to_string(), blocks).partial();
                let (pulled, told) = tokio::join!(pull, peer.notify("pulling", []));
                told.unwrap();
                match pulled {
                    Ok(blocks) => assert!(
                        blocks.to_vec() == vec![round; blocks.len()],
                        "round {round}"
                    ),
                    Err(failure) => {
                        assert_eq!((failure.kind(), round < 101), (ErrorKind::Stale, true))
                    }
                }
            }
            all_free(&exchange).await;
        })
    });
}

#[test]
fn a_read_that_began_under_an_offer_is_stale_once_the_key_is_offered_anew() {
    on_one_path(|| {
        run(async {
            let (child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let first = begun(exchange.offer("r", filled(&exchange, &[1], 1)));
                    parent.send("offered");
                    parent.expect("granted");
                    drop(first);
                    let _second = begun(exchange.offer("r", filled(&exchange, &[1], 2)));
                    parent.send("reused");
                    parent.recv();
                })
            })
            .await;
            child.expect("offered");
            let pull = begun(exchange.pull([&peer], "r", lease(&exchange, &[0])));
            catch_up(&peer).await;
            child.send("granted");
            child.expect("reused");
            assert_eq!(pull.await.unwrap_err().kind(), ErrorKind::Stale);
        })
    });
}

#[test]
fn a_completed_offer_serves_no_further_pull_however_late_its_owner_looks() {
    on_one_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let offer = begun(exchange.offer("r", filled(&exchange, &[1], 1)));
                    parent.expect("look");
                    offer.await.unwrap();
                })
            })
            .await;
            let blocks = exchange.pull([&peer], "r", lease(&exchange, &[0])).await;
            let again = exchange.pull([&peer], "r", blocks.unwrap()).await;
            assert_eq!(again.unwrap_err().kind(), ErrorKind::Stale);
            child.send("look");
            child.join();
        })
    });
}

#[test]
fn either_side_can_abort_a_request_even_before_it_is_offered() {
    on_one_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    for key in ["waiting", "not yet offered"] {
                        let aborted = exchange.offer(key, filled(&exchange, &[1], 6)).await;
                        assert_eq!(aborted.unwrap_err().kind(), ErrorKind::Cancelled);
                    }
                    exchange.notifications("pulling", 1).await.unwrap();
                    exchange.abort("by the producer").unwrap();
                    all_free(&exchange).await;
                    parent.recv();
                })
            })
            .await;
            peer.abort("not yet offered").await.unwrap();
            peer.abort("waiting").await.unwrap();
            let pull = exchange.pull([&peer], "by the producer", lease(&exchange, &[0]));
            let (pulled, _) = tokio::join!(biased; pull, peer.notify("pulling", []));
            assert_eq!(pulled.unwrap_err().kind(), ErrorKind::Cancelled);
            all_free(&exchange).await;
            child.send("done");
            child.join();
        })
    });
}

#[test]
fn more_pulls_than_a_peer_may_run_at_once_wait_their_turn() {
    on_each_path(|| {
        run(async {
            const PULLS: usize = 2 * xferguard::kv::MAX_PEER_OPERATIONS + 7;
            async fn tiny(builder: ExchangeBuilder) -> Exchange {
                let pool = Pool::exposed(Shape::opaque(8).layout(PULLS)).unwrap();
                builder
                    .timeout(PATIENCE)
                    .lease_duration(PATIENCE)
                    .build(engine(), &pool)
                    .await
                    .unwrap()
            }
            let mut child = support::peer("producer", &[], |parent| {
                run(async {
                    let exchange =
                        tiny(Exchange::builder("p", Shape::opaque(8)).listen(support::any_port()))
                            .await;
                    parent.send(exchange.local_addr().unwrap().to_string());
                    exchange
                        .offer("r", filled(&exchange, &[0], 7))
                        .consumers(PULLS)
                        .await
                        .unwrap();
                })
            });
            let exchange = tiny(Exchange::builder("c", Shape::opaque(8))).await;
            let peer = exchange.connect(child.recv_string()).await.unwrap();
            let pull = |id| {
                tokio::spawn(
                    exchange
                        .pull([&peer], "r", lease(&exchange, &[id]))
                        .into_future(),
                )
            };
            for pull in (0..PULLS as u32).map(pull).collect::<Vec<_>>() {
                pattern::check(7, &pull.await.unwrap().unwrap().to_vec());
            }
            child.join();
        })
    });
}
