//! Pulls that name several producers, of which some fail or are not needed.

use xferguard::ErrorKind;

use super::*;

/// Rank `RANK` of two, or of `RANKS`. It offers "r" when told to, and reports how the offer ended.
fn rank(parent: Channel) {
    run(async {
        let rank = std::env::var("RANK").unwrap();
        let ranks = std::env::var("RANKS").map_or(2, |ranks| ranks.parse().unwrap());
        let shape = shape().with_shard(rank.parse().unwrap(), ranks);
        let pool = Pool::exposed(shape.layout(BLOCKS)).unwrap();
        let builder = Exchange::builder(rank, shape)
            .heartbeat(BRIEF, PATIENCE)
            .lease_duration(PATIENCE);
        let exchange = builder
            .listen(support::any_port())
            .build(engine(), &pool)
            .await
            .unwrap();
        parent.send(exchange.local_addr().unwrap().to_string());
        parent.expect("offer");
        let mut blocks = pool.lease_all().unwrap();
        blocks.fill(7);
        let offer = begun(exchange.offer("r", blocks.into_shared()));
        parent.send("offered");
        offer.await.unwrap();
        parent.send("pulled");
        parent.recv();
    });
}

async fn connect(exchange: &Exchange, index: &str) -> (support::Peer, Peer) {
    let child = support::peer(index, &[("RANK", index)], rank);
    let peer = exchange.connect(child.recv_string()).await.unwrap();
    (child, peer)
}

fn offer(child: &support::Peer) {
    child.send("offer");
    child.expect("offered");
}

#[test]
fn a_failed_pull_keeps_its_blocks_while_another_producer_is_frozen_mid_read() {
    over_tcp(|| {
        run(async {
            let exchange = build(builder("consumer")).await;
            let (mut frozen, first) = connect(&exchange, "0").await;
            let (mut dying, second) = connect(&exchange, "1").await;
            offer(&frozen);
            let blocks = exchange.pool().lease_all().unwrap();
            let pull = begun(exchange.pull([&first, &second], "r", blocks));
            catch_up(&first).await;
            frozen.freeze();
            let pull = begun(pull);
            dying.kill();

            let failure = pull.await.unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::PeerLost);
            // Connecting takes round trips through the same engine.
            let _reborn = connect(&exchange, "1").await;
            let failure = failure.try_buffer().unwrap_err();
            assert_eq!(exchange.pool().free_blocks(), 0);

            frozen.resume();
            let mut blocks = failure.buffer().await.unwrap();
            blocks.fill(0);
            // This follows the abandoned read on the wire, and fills a quarter of its bytes.
            let again = exchange
                .pull([&first], "r", blocks)
                .heads(0..2)
                .layers(0..1);
            let bytes = again.await.unwrap().to_vec();
            assert_eq!(
                bytes.iter().filter(|&&byte| byte == 7).count(),
                bytes.len() / 8
            );
        })
    });
}

#[test]
fn a_pull_that_failed_at_one_producer_is_counted_by_none_and_can_be_tried_again() {
    on_one_path(|| {
        run(async {
            let exchange = build(builder("consumer")).await;
            let (early, first) = connect(&exchange, "0").await;
            let (late, second) = connect(&exchange, "1").await;
            offer(&early);
            let pull = |blocks| exchange.pull([&first, &second], "r", blocks);
            let failure = pull(exchange.pool().lease_all().unwrap())
                .timeout(3 * BRIEF)
                .await
                .unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::TimedOut);
            offer(&late);
            let blocks = pull(failure.buffer().await.unwrap()).await.unwrap();
            assert!(blocks.to_vec() == vec![7; blocks.len()]);
            early.expect("pulled");
            late.expect("pulled");
        })
    });
}

#[test]
fn a_producer_that_is_away_stalls_only_pulls_of_its_heads() {
    on_one_path(|| {
        run(async {
            let exchange = build(builder("consumer")).await;
            let (child, first) = connect(&exchange, "0").await;
            offer(&child);
            let ranks = [exchange.peer("1"), first];
            let blocks = exchange.pool().lease_all().unwrap();
            let failure = exchange
                .pull(&ranks, "r", blocks)
                .timeout(BRIEF)
                .await
                .unwrap_err();
            assert!(
                failure.to_string().contains("1 (not connected)"),
                "{failure}"
            );
            let blocks = failure.try_buffer().unwrap();
            exchange
                .pull(&ranks, "r", blocks)
                .heads(0..2)
                .await
                .unwrap();
            child.expect("pulled");
        })
    });
}

#[test]
fn a_frozen_producer_whose_heads_another_has_stalls_no_pull_and_counts_it_later() {
    // Of eight ranks, the first two both hold head 0.
    support::isolated(&[("ENGINE", "ucx"), ("RANKS", "8")], || {
        run(async {
            let tireless = builder("consumer").heartbeat(BRIEF, 10 * PATIENCE);
            let exchange = build(tireless.timeout(10 * PATIENCE)).await;
            let (healthy, first) = connect(&exchange, "0").await;
            let (mut frozen, second) = connect(&exchange, "1").await;
            offer(&healthy);
            offer(&frozen);
            frozen.freeze();
            let pull = exchange.pull([&first, &second], "r", exchange.pool().lease_all().unwrap());
            let pulled = tokio::time::timeout(PATIENCE, pull.heads(0..1)).await;
            pulled.expect("it waits for the frozen one").unwrap();
            healthy.expect("pulled");
            frozen.resume();
            frozen.expect("pulled");
        })
    });
}

#[test]
fn a_producer_named_twice_counts_the_pull_once() {
    on_one_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(|parent| {
                run(async {
                    let exchange = producer(&parent).await;
                    exchange
                        .offer("r", filled(&exchange, &[1], 1))
                        .consumers(2)
                        .await
                        .unwrap();
                })
            })
            .await;
            let twice = [peer, exchange.peer("producer")];
            for id in 0..2 {
                let blocks = exchange.pull(&twice, "r", lease(&exchange, &[id])).await;
                pattern::check(1, &blocks.unwrap().to_vec());
            }
            child.join();
        })
    });
}
