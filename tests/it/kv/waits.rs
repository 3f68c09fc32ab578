//! Timeouts and snapshots say what an operation waits for.

use tokio::time::sleep;
use xferguard::kv::{OperationKind, TestNetwork};
use xferguard::{Error, ErrorKind};

use super::hybrid::groups;
use super::scheduler::{dial, join, offer, spawn, two};
use super::*;

const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
fn assert_waited<T>(outcome: Result<T, impl Into<Error>>, what: &str) {
    let error: Error = outcome.err().expect("it should time out").into();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    let text = error.to_string();
    let (request, waited) = text.split_once(", waiting for ").expect(&text);
    assert!(request.contains("\"r\""), "{text}");
    assert_eq!(waited, what);
}

#[tokio::test(start_paused = true)]
async fn a_consumers_timeout_names_the_one_rank_that_is_late_and_at_which_step() {
    let (network, shape) = (TestNetwork::new(), &groups()[..1]);
    let decode = join(&network, "decode", shape).await;
    let rank = |rank| [shape[0].clone().with_shard(rank, 2)];
    let prompt = join(&network, "prompt", &rank(0)).await;
    let late = join(&network, "late\n", &rank(1)).await;
    let _prompt = dial(&decode, &prompt).await.unwrap();
    let ranks = ["prompt", "late\n"].map(|name| decode.exchange.peer(name));
    let pull = async || {
        let pull = (decode.exchange).pull(&ranks, "r", decode.reserve(0, 4).await);
        pull.timeout(SECOND).await
    };
    let hold = || decode.exchange.hold(&ranks, "r").timeout(SECOND);
    let _first = spawn(offer(&prompt, "r", 1).await);
    assert_waited(pull().await, r#"a connection to "late\n""#);
    assert_waited(hold().await, r#"a connection to "late\n""#);

    let _late = dial(&decode, &late).await.unwrap();
    assert_waited(pull().await, r#"the offer of "late\n" (rank 1 of 2)"#);
    assert_waited(hold().await, r#"the offer of "late\n" (rank 1 of 2)"#);

    network.delay_reads("decode", 2 * SECOND);
    let pull = (decode.exchange).pull(&ranks, "r", decode.reserve(0, 4).await);
    assert_waited(
        pull.layers(1..3).heads(0..1).timeout(SECOND).await,
        r#"the read of layers 1..3, heads 0..1 from "prompt" (rank 0 of 2) over test network"#,
    );
}

#[tokio::test(start_paused = true)]
async fn a_timeout_of_a_push_or_receive_names_the_layers_and_blocks() {
    let (network, shape) = (TestNetwork::new(), &groups()[..1]);
    let decode = join(&network, "decode", shape).await;
    let stage = join(&network, "stage", &[shape[0].clone().with_stage(0..4)]).await;
    let peer = dial(&stage, &decode).await.unwrap();
    let push = async |blocks, layers| {
        let push = (stage.exchange).push(&peer, "r", stage.computed(0, 1, blocks).await);
        push.at(0).layers(layers).timeout(SECOND).await
    };
    assert_waited(
        push(0..1, 1..2).await,
        r#""decode" to receive layers 1..2, heads 0..4"#,
    );
    // The consumer hears that this push has been given up.
    sleep(SECOND).await;
    let receive = decode.exchange.receive("r", decode.reserve(0, 4).await);
    let received = spawn(receive.timeout(SECOND));
    push(0..2, 0..4).await.unwrap();
    assert_waited(
        received.await.unwrap(),
        "layers 4..6, heads 0..4 of blocks 0..2 in group 0 from any producer",
    );
    let received = decode.exchange.receive("s", decode.reserve(0, 4).await);
    let received = received
        .layers(0..4)
        .watch([&decode.exchange.peer("stage")]);
    let text = received.await.unwrap_err().to_string();
    let wait = r#"layers 0..4, heads 0..4 of blocks 0..4 in group 0 from "stage" (stage 0..4)"#;
    assert!(text.ends_with(wait), "{text}");
}

#[tokio::test(start_paused = true)]
async fn a_timeout_of_an_offer_or_notification_names_who_came() {
    let network = TestNetwork::new();
    let (prefill, decode, peer) = two(&network).await;
    let offered = spawn(offer(&prefill, "r", 1).await.consumers(3));
    let pull = (decode.exchange).pull([&peer], "r", decode.reserve(0, 4).await);
    pull.await.unwrap();
    assert_waited(offered.await.unwrap(), r#"2 consumers after "decode""#);

    let wait = |count| prefill.exchange.notifications("r", count).timeout(SECOND);
    assert_waited(wait(1).await, "the first notification");
    for _ in 0..10 {
        peer.notify("r", []).await.unwrap();
    }
    let senders = r#""decode" and "#.repeat(8);
    let rest = format!("2 more after those of {senders}2 more");
    assert_waited(wait(12).await, &rest);

    network.partition("prefill");
    let signal = peer.notify("r", []).timeout(SECOND);
    assert_waited(signal.await, r#"the answer of "prefill""#);
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_lists_peers_offers_and_transfers_with_their_ages_until_they_end() {
    use OperationKind::{Offer, Pull};

    let network = TestNetwork::new();
    let (prefill, decode, peer) = two(&network).await;
    sleep(SECOND).await;
    let held = spawn(offer(&prefill, "held", 1).await);
    let hold = decode.exchange.hold([&peer], "held").await.unwrap();
    sleep(SECOND).await;
    let read = spawn(offer(&prefill, "read", 1).await.consumers(2));
    let pull = async |key| spawn((decode.exchange).pull([&peer], key, decode.reserve(0, 4).await));
    let bytes = pull("read").await.await.unwrap().unwrap().len() as u64;
    network.delay_reads("decode", 2 * SECOND);
    let (moving, early) = (pull("read").await, pull("early").await);
    sleep(SECOND).await;

    let list = |exchange: &Exchange| {
        Vec::from_iter(exchange.snapshot().operations.into_iter().map(|it| {
            let (age, blocks) = (it.age.as_secs(), it.blocks);
            (it.kind, it.key, age, blocks, it.bytes, it.is_moving)
        }))
    };
    let offers = [
        (Offer, "held".into(), 2, 4, 0, false),
        (Offer, "read".into(), 1, 4, bytes, true),
    ];
    assert_eq!(list(&prefill.exchange), offers);
    let pulls = [
        (Pull, "read".into(), 1, 4, 0, true),
        (Pull, "early".into(), 1, 4, 0, false),
    ];
    assert_eq!(list(&decode.exchange), pulls);
    let snapshot = prefill.exchange.snapshot();
    let waiting_for = &snapshot.operations[0].waiting_for;
    assert_eq!(waiting_for, r#"1 consumer and "decode", which holds it"#);
    let (pool, [peer]) = (&snapshot.pools[0], &snapshot.peers[..]) else {
        panic!("{snapshot:?}");
    };
    assert_eq!((pool.free, pool.leased, pool.offered), (8, 8, 8));
    let peer = (peer.identity.name(), peer.age.as_secs(), peer.waiting);
    assert_eq!(peer, ("decode", 3, 1));

    drop(hold);
    early.abort();
    moving.await.unwrap().unwrap();
    read.await.unwrap().unwrap();
    held.await.unwrap().unwrap_err();
    for exchange in [&prefill.exchange, &decode.exchange] {
        assert_eq!(list(exchange), []);
    }
}
