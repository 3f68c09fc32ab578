use futures_util::future::try_join_all;
use xferguard::ErrorKind;
use xferguard::kv::{MAX_EARLY_NOTIFICATIONS, MAX_NOTIFICATION_BYTES};

use super::*;

#[test]
fn notifications_are_routed_by_key_and_a_timeout_takes_none() {
    on_one_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    let consumer = exchange.peer("consumer");
                    consumer.notify("a", [0, 255]).await.unwrap();
                    consumer.notify("b", "other").await.unwrap();
                    parent.send("early");
                    parent.expect("more");
                    consumer.notify("a", [1]).await.unwrap();
                })
            })
            .await;
            child.expect("early");
            assert_eq!(
                exchange
                    .notifications("a", 2)
                    .timeout(BRIEF)
                    .await
                    .unwrap_err()
                    .kind(),
                ErrorKind::TimedOut
            );
            let oversized = peer.notify("a", vec![0; MAX_NOTIFICATION_BYTES + 1]).await;
            assert_eq!(oversized.unwrap_err().kind(), ErrorKind::LimitReached);
            child.send("more");
            let both = exchange.notifications("a", 2).await.unwrap();
            let both: Vec<_> = both.iter().map(|it| (it.sender(), it.data())).collect();
            assert_eq!(both, [("producer", &[0, 255][..]), ("producer", &[1])]);
            assert_eq!(
                exchange.notifications("b", 1).await.unwrap()[0].data(),
                b"other"
            );
            child.join();
        })
    });
}

#[test]
fn a_full_mailbox_holds_senders_back_but_not_what_is_awaited() {
    on_one_path(|| {
        run(async {
            let (mut child, _exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    exchange.notifications("awaited", 1).await.unwrap();
                    exchange
                        .notifications("early", MAX_EARLY_NOTIFICATIONS)
                        .await
                        .unwrap();
                    assert_eq!(
                        exchange.notifications("extra", 1).await.unwrap()[0].data(),
                        b"second"
                    );
                    parent.recv();
                })
            })
            .await;
            try_join_all(
                (0..MAX_EARLY_NOTIFICATIONS).map(|_| peer.notify("early", []).into_future()),
            )
            .await
            .unwrap();
            assert_eq!(
                peer.notify("extra", "first")
                    .timeout(BRIEF)
                    .await
                    .unwrap_err()
                    .kind(),
                ErrorKind::TimedOut
            );
            tokio::try_join!(biased; peer.notify("extra", "second"), peer.notify("awaited", []))
                .unwrap();
            child.send("done");
            child.join();
        })
    });
}

#[test]
fn a_full_mailbox_admits_no_more_than_are_awaited() {
    on_one_path(|| {
        run(async {
            let (child, _exchange, peer) = pair(|parent| {
                // On this runtime, every waiting sender gets to look before the first is answered.
                let runtime = tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build();
                runtime.unwrap().block_on(async {
                    let exchange = producer(&parent).await;
                    parent.recv_async().await;
                    exchange.notifications("work", 1).await.unwrap();
                    parent.send("taken");
                    parent.recv_async().await;
                })
            })
            .await;
            let early =
                (0..MAX_EARLY_NOTIFICATIONS).map(|_| peer.notify("early", []).into_future());
            try_join_all(early).await.unwrap();
            let burst: Vec<_> = (0..50).map(|_| begun(peer.notify("work", []))).collect();
            catch_up(&peer).await;
            child.send("take one");
            child.expect("taken");
            catch_up(&peer).await;
            assert_eq!(
                burst
                    .into_iter()
                    .filter_map(FutureExt::now_or_never)
                    .count(),
                1
            );
        })
    });
}

#[test]
fn a_queue_that_is_being_worked_through_outlasts_the_lease_time() {
    const ORDERS: u32 = 20;
    // The whole life of the producer's exchange is on a clock that moves only when told to.
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    async fn work(parent: Channel) {
        // The clock does not advance by itself while a blocking task runs.
        let (_running, ended) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || ended.recv());
        let exchange = listen(builder("producer").lease_duration(PATIENCE / 4), &parent).await;
        assert_eq!(parent.recv_async().await, b"queued");
        for _ in 0..ORDERS {
            exchange.notifications("work", 1).await.unwrap();
            tokio::time::advance(PATIENCE / 2 / ORDERS).await;
        }
    }
    on_one_path(|| {
        run(async {
            let (mut child, _exchange, peer) = pair(work).await;
            try_join_all((0..ORDERS).map(|_| peer.notify("work", []).into_future()))
                .await
                .unwrap();
            child.send("queued");
            child.join();
        })
    });
}

#[test]
fn notifications_that_nobody_asks_for_make_room_after_the_lease_time() {
    on_one_path(|| {
        run(async {
            let (_child, _exchange, peer) = pair(|parent| {
                run(async {
                    let _exchange =
                        listen(builder("producer").lease_duration(BRIEF), &parent).await;
                    parent.recv();
                })
            })
            .await;
            let unasked = (0..MAX_EARLY_NOTIFICATIONS + 9)
                .map(|n| peer.notify(&n.to_string(), []).into_future());
            assert_eq!(
                try_join_all(unasked).await.unwrap().len(),
                MAX_EARLY_NOTIFICATIONS + 9
            );
        })
    });
}
