//! The limit on operations towards one peer.

use xferguard::ErrorKind;
use xferguard::kv::MAX_PEER_OPERATIONS;

use super::*;

/// Has a reservation that takes pushes, and is never polled to read them.
fn stuck(parent: Channel) {
    run(async {
        let exchange = producer(&parent).await;
        let _stuck = begun(exchange.receive("r", lease(&exchange, &[0])));
        parent.send("reserved");
        parent.recv();
    })
}

#[test]
fn pushes_that_were_given_up_do_not_pile_up_behind_a_reservation_that_is_never_polled() {
    on_one_path(|| {
        run(async {
            let (child, exchange, peer) = pair(stuck).await;
            child.expect("reserved");
            let (blocks, lost) = (filled(&exchange, &[0], 1), peer.lost());
            for _ in 0..3 {
                let push = |_| begun(exchange.push(&peer, "r", blocks.clone()));
                let _pushes: Vec<_> = (1..MAX_PEER_OPERATIONS).map(push).collect();
                catch_up(&peer).await;
            }
            assert!(lost.now_or_never().is_none());
        })
    });
}

#[test]
fn an_operation_beyond_the_limit_waits_until_another_ends() {
    on_one_path(|| {
        run(async {
            let (child, exchange, peer) = pair(stuck).await;
            child.expect("reserved");
            let blocks = filled(&exchange, &[0], 1);
            let push = |_| begun(exchange.push(&peer, "r", blocks.clone()));
            let mut pushes: Vec<_> = (0..MAX_PEER_OPERATIONS).map(push).collect();
            let beyond = peer.notify("n", []).timeout(3 * BRIEF).await;
            assert_eq!(beyond.unwrap_err().kind(), ErrorKind::TimedOut);
            pushes.pop();
            peer.notify("n", []).await.unwrap();
        })
    });
}

#[test]
fn operations_that_wait_for_the_peer_leave_room_for_those_that_it_waits_for() {
    const EARLY: usize = MAX_PEER_OPERATIONS + 9;
    on_one_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let blocks = exchange
                        .receive("first", lease(&exchange, &[0]))
                        .await
                        .unwrap();
                    pattern::check(1, &blocks.to_vec());
                    exchange.notifications("go", 1).await.unwrap();
                    exchange
                        .offer("later", blocks.into_shared())
                        .consumers(EARLY)
                        .await
                        .unwrap();
                })
            })
            .await;
            let pull = |_| {
                exchange
                    .pull([&peer], "later", lease(&exchange, &[]))
                    .blocks(&[])
            };
            let early: Vec<_> = (0..EARLY).map(pull).map(begun).map(tokio::spawn).collect();
            exchange
                .push(&peer, "first", filled(&exchange, &[0], 1))
                .await
                .unwrap();
            peer.notify("go", []).await.unwrap();
            for pull in early {
                pull.await.unwrap().unwrap();
            }
            child.join();
        })
    });
}
