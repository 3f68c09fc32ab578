//! Small pulls, whose bytes come with the producer's answer.

use xferguard::ErrorKind;
use xferguard::kv::{MAX_INLINE_BYTES, Operation, Path, Pull};

use super::hybrid::{Rank, groups};
use super::relay::Relay;
use super::*;

/// Over RDMA nothing is inline.
fn on_loopback(body: fn()) {
    support::on_loopback(&[("ENGINE", "ucx"), ("UCX_TLS", "tcp")], body);
}

/// Of the four layers of a block, two are few enough bytes.
fn small(exchange: &Exchange, peer: &Peer) -> Pull<xferguard::Host> {
    let blocks = exchange.pool().try_reserve(1).unwrap();
    exchange.pull([peer], "r", blocks).layers(0..2)
}

fn check(seed: u64, blocks: Lease<Exposed>) {
    pattern::check(seed, &blocks.to_vec()[..blocks.len() / 2]);
}

/// A producer, a consumer, the second's handle of the first, and what lies between them.
async fn relayed(engine: Engine) -> (Exchange, Exchange, Peer, Relay) {
    let producer = build(builder("producer").listen(([127, 0, 0, 1], 0))).await;
    let pool = Pool::exposed(shape().layout(BLOCKS)).unwrap();
    let consumer = builder("consumer").build(engine, &pool).await.unwrap();
    let relay = Relay::to(producer.local_addr().unwrap().to_string()).await;
    let peer = consumer.connect(relay.addr).await.unwrap();
    (producer, consumer, peer, relay)
}

fn offer(producer: &Exchange, seed: u64) -> Operation<xferguard::Result<()>> {
    begun(producer.offer("r", filled(producer, &[1], seed)))
}

#[test]
fn a_pull_takes_the_route_that_is_reported_for_its_size() {
    fn body() {
        run(async {
            let forced = engine().with_path(Path::Served);
            for (engine, is_forced) in [(engine(), false), (forced, true)] {
                let (producer, consumer, peer, relay) = relayed(engine).await;
                let _offer = begun(producer.offer("r", filled(&producer, &[1], 1)).consumers(9));
                for layers in [1, 2, 3] {
                    let before = relay.from_server.lock().unwrap().len();
                    let blocks = small(&consumer, &peer).layers(0..layers).await.unwrap();
                    let bytes = blocks.len() / 4 * layers;
                    pattern::check(1, &blocks.to_vec()[..bytes]);
                    let was_inline = relay.from_server.lock().unwrap().len() - before > bytes;
                    assert_eq!(was_inline, bytes <= MAX_INLINE_BYTES && !is_forced);
                    let route = peer.route_of_pull(bytes).unwrap();
                    assert_eq!(route.transport().contains("control"), was_inline);
                    assert_eq!(Some(route) == peer.route(), !was_inline);
                }
            }
        })
    }
    over_tcp(body);
    on_one_path(body);
}

#[test]
fn groups_heads_and_positions_come_inline_between_different_shards() {
    on_loopback(|| {
        run(async {
            let listening = |it: ExchangeBuilder| it.listen(([127, 0, 0, 1], 0));
            let prefill = Rank::new("prefill", &groups(), engine(), listening).await;
            let shapes = groups().map(|it| it.with_shard(1, 2).with_stage(1..2));
            let decode = Rank::new("decode", &shapes, engine(), listening).await;
            let relay = Relay::to(prefill.exchange.local_addr().unwrap().to_string()).await;
            let peer = decode.exchange.connect(relay.addr).await.unwrap();
            let offered = [0, 1].map(|group| prefill.computed(group, 1, 0..3));
            let offered = futures_util::future::join_all(offered).await;
            let offer = begun(prefill.exchange.offer("r", offered));

            let held = decode.exchange.hold([&peer], "r").await.unwrap();
            let too_many = held.pull(decode.reserve(0, 4).await).await;
            assert_eq!(too_many.unwrap_err().kind(), ErrorKind::Mismatch);
            let leases = [decode.reserve(1, 3).await, decode.reserve(0, 2).await];
            let [sliding, full] = held.pull(leases).group(0).at(1).await.unwrap();
            drop(held);
            decode.check(&sliding, 1, 0..3);
            decode.check(&full, 1, 1..3);
            let bytes = [sliding.to_vec(), full.to_vec()].concat();
            assert!(super::relay::find(&relay.from_server.lock().unwrap(), &bytes).is_some());
            offer.await.unwrap();
        })
    });
}

#[test]
fn a_pull_that_is_dropped_with_its_bytes_in_hand_leaves_the_offer_standing() {
    on_loopback(|| {
        run(async {
            let (producer, consumer, peer, _relay) = relayed(engine()).await;
            let mut offer = offer(&producer, 1);
            let dropped = begun(small(&consumer, &peer));
            catch_up(&peer).await;
            assert!((&mut offer).now_or_never().is_none());
            // These wait to hear whether the offer has a turn left, and only one gets it.
            let rivals = [(); 2].map(|()| begun(small(&consumer, &peer)));
            catch_up(&peer).await;
            drop(dropped);
            let outcomes = futures_util::future::join_all(rivals).await;
            let (won, lost): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
            assert_eq!((won.len(), lost.len()), (1, 1));
            won.into_iter().for_each(|it| check(1, it.unwrap()));
            assert_eq!(lost[0].as_ref().unwrap_err().kind(), ErrorKind::Stale);
            offer.await.unwrap();
        })
    });
}

#[test]
fn an_offer_that_never_hears_of_its_bytes_stands_for_a_retry() {
    on_loopback(|| {
        run(async {
            let (producer, consumer, peer, relay) = relayed(engine()).await;
            let offer = offer(&producer, 1);
            let pull = begun(small(&consumer, &peer));
            catch_up(&peer).await;
            relay.hold(b"KVCT");
            check(1, pull.await.unwrap());
            // The engine's connection tells the producer of this.
            drop(peer);
            let peer = consumer.connect(producer.local_addr().unwrap()).await;
            check(1, small(&consumer, &peer.unwrap()).await.unwrap());
            offer.await.unwrap();
        })
    });
}

#[test]
fn bytes_are_those_of_the_offer_that_answered_or_is_held() {
    on_loopback(|| {
        run(async {
            let (producer, consumer, peer, relay) = relayed(engine()).await;
            let first = offer(&producer, 1);
            let held = consumer.hold([&peer], "r").await.unwrap();
            let answered = begun(small(&consumer, &peer).partial());
            catch_up(&peer).await;
            relay.hold(b"KVCT");
            drop(first);
            let second = offer(&producer, 2);
            check(1, answered.await.unwrap());

            // This asks before the hold has heard, and looks again only when both answers are in.
            let late = begun(held.pull(lease(&consumer, &[9])).layers(0..2));
            relay.release();
            catch_up(&peer).await;
            assert_eq!(late.await.unwrap_err().kind(), ErrorKind::Stale);
            check(2, small(&consumer, &peer).await.unwrap());
            second.await.unwrap();
        })
    });
}
