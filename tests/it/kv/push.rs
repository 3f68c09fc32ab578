use xferguard::{ErrorKind, Window};

use super::*;

#[test]
fn layers_pushed_in_any_order_fill_the_reservation() {
    on_each_path(|| {
        run(async {
            let (mut child, exchange, _peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let (consumer, blocks) =
                        (exchange.peer("consumer"), filled(&exchange, &[30, 2], 1));
                    let push =
                        |layers| exchange.push(&consumer, "r", blocks.clone()).layers(layers);
                    let (early, _) =
                        tokio::join!(biased; push(3..4), consumer.notify("pushing", []));
                    early.unwrap();
                    tokio::try_join!(push(1..3), push(0..1)).unwrap();
                })
            })
            .await;
            exchange.notifications("pushing", 1).await.unwrap();
            pattern::check(
                1,
                &exchange
                    .receive("r", lease(&exchange, &[8, 3]))
                    .await
                    .unwrap()
                    .to_vec(),
            );
            child.join();
        })
    });
}

#[test]
fn a_piece_cannot_push_layers_outside_its_window() {
    on_one_path(|| {
        run(async {
            let exchange = build(builder("producer").timeout(BRIEF)).await;
            let (consumer, split) = (exchange.peer("consumer"), lease(&exchange, &[1]).split());
            for (parts, layers, kind) in [
                (2..4, None, ErrorKind::OutOfRange),
                (2..4, Some(0..1), ErrorKind::OutOfRange),
                (2..3, Some(1..2), ErrorKind::OutOfRange),
                (2..4, Some(1..2), ErrorKind::TimedOut),
            ] {
                let piece = split.piece(Window::all().parts(parts)).unwrap();
                let mut push = exchange.push(&consumer, "r", piece.into_shared());
                if let Some(layers) = layers {
                    push = push.layers(layers);
                }
                assert_eq!(push.await.unwrap_err().kind(), kind);
            }
        })
    });
}

#[test]
fn a_producer_that_dies_between_layers_fails_the_reservation() {
    on_each_path(|| {
        run(async {
            let (mut child, exchange, _peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    exchange
                        .push(&exchange.peer("consumer"), "r", filled(&exchange, &[1], 2))
                        .layers(0..2)
                        .await
                        .unwrap();
                    parent.send("half");
                    parent.recv();
                })
            })
            .await;
            let receive = tokio::spawn(exchange.receive("r", lease(&exchange, &[0])).into_future());
            child.expect("half");
            child.kill();
            assert_eq!(
                receive.await.unwrap().unwrap_err().kind(),
                ErrorKind::PeerLost
            );
            all_free(&exchange).await;
        })
    });
}

#[test]
fn a_push_after_its_reservation_ended_is_stale_and_lands_nowhere() {
    on_each_path(|| {
        run(async {
            let (mut child, exchange, _peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    parent.expect("given up");
                    let late =
                        exchange.push(&exchange.peer("consumer"), "r", filled(&exchange, &[1], 3));
                    let failure = late.await.unwrap_err();
                    assert_eq!(failure.kind(), ErrorKind::Stale);
                    pattern::check(3, &failure.try_buffer().unwrap().to_vec());
                })
            })
            .await;
            let failure = exchange
                .receive("r", lease(&exchange, &[0]))
                .timeout(BRIEF)
                .await
                .unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::TimedOut);
            let blocks = failure.buffer().await.unwrap();
            child.send("given up");
            child.join();
            assert!(blocks.to_vec() == vec![0; blocks.len()]);
        })
    });
}

#[test]
fn a_push_that_is_dropped_after_it_was_read_fails_the_reservation() {
    on_one_path(|| {
        run(async {
            let (child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let consumer = exchange.peer("consumer");
                    consumer.connected().await.unwrap();
                    // It is never polled to say that it held the blocks throughout.
                    let push = begun(exchange.push(&consumer, "r", filled(&exchange, &[1], 4)));
                    parent.send("pushing");
                    let later = exchange.push(&consumer, "s", filled(&exchange, &[2], 4));
                    later.await.unwrap();
                    parent.expect("drop it");
                    drop(push);
                    parent.recv();
                })
            })
            .await;
            child.expect("pushing");
            catch_up(&peer).await;
            let mut receive = exchange.receive("r", lease(&exchange, &[0])).into_future();
            // This one is read after it, on the same connection.
            let later = exchange.receive("s", lease(&exchange, &[1]));
            tokio::select! {
                biased;
                _ = &mut receive => panic!("it ended before the producer had confirmed"),
                later = later => drop(later.unwrap()),
            }
            child.send("drop it");
            assert_eq!(receive.await.unwrap_err().kind(), ErrorKind::Cancelled);
        })
    });
}

#[test]
fn a_producer_can_abort_a_push_between_layers() {
    on_one_path(|| {
        run(async {
            let (mut child, exchange, _peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let consumer = exchange.peer("consumer");
                    exchange
                        .push(&consumer, "r", filled(&exchange, &[1], 4))
                        .layers(0..1)
                        .await
                        .unwrap();
                    consumer.abort("r").await.unwrap();
                    parent.recv();
                })
            })
            .await;
            let failure = exchange
                .receive("r", lease(&exchange, &[0]))
                .await
                .unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::Cancelled);
            child.send("done");
            child.join();
        })
    });
}

#[test]
fn a_push_that_does_not_fit_the_reservation_fails_on_both_sides() {
    on_one_path(|| {
        run(async {
            let (mut child, exchange, _peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    for (key, kind) in [
                        ("blocks", ErrorKind::Mismatch),
                        ("layers", ErrorKind::OutOfRange),
                    ] {
                        let push = exchange.push(
                            &exchange.peer("consumer"),
                            key,
                            filled(&exchange, &[1], 5),
                        );
                        assert_eq!(push.await.unwrap_err().kind(), kind);
                    }
                })
            })
            .await;
            let blocks = exchange.receive("blocks", lease(&exchange, &[0, 1])).await;
            assert_eq!(blocks.unwrap_err().kind(), ErrorKind::Mismatch);
            let layers = exchange
                .receive("layers", lease(&exchange, &[2]))
                .layers(0..2)
                .await;
            assert_eq!(layers.unwrap_err().kind(), ErrorKind::OutOfRange);
            child.join();
        })
    });
}
