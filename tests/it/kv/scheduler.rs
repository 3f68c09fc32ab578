//! What a scheduler relies on, on a test network and a paused clock. Time here passes only when
//! nothing else can happen, so an outcome that took none of it came from a message.

use std::ops::Range;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use xferguard::kv::{Element, MAX_PAYLOAD_BYTES, MAX_PEER_OPERATIONS, TestNetwork};
use xferguard::{ErrorKind, Result};

use super::hybrid::{Rank, groups};
use super::*;

pub const LEASE: Duration = Duration::from_secs(30);
const MOMENT: Duration = Duration::from_millis(1);

pub async fn join(network: &TestNetwork, name: &str, shapes: &[Shape]) -> Rank {
    let listening = |builder: ExchangeBuilder| builder.listen(([127, 0, 0, 1], 0));
    Rank::new(name, shapes, network.clone().into(), listening).await
}

pub async fn dial(from: &Rank, to: &Rank) -> Result<Peer> {
    from.exchange
        .connect(to.exchange.local_addr().unwrap())
        .await
}

/// "prefill", "decode", and the second's handle of the first.
pub async fn two(network: &TestNetwork) -> (Rank, Rank, Peer) {
    let prefill = join(network, "prefill", &groups()).await;
    let decode = join(network, "decode", &groups()).await;
    let peer = dial(&decode, &prefill).await.unwrap();
    (prefill, decode, peer)
}

pub fn spawn<T: Send + 'static>(
    operation: impl IntoFuture<Output = T, IntoFuture: Send + 'static>,
) -> JoinHandle<T> {
    tokio::spawn(operation.into_future())
}

async fn at_once<T>(operation: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(MOMENT, operation)
        .await
        .expect("it waits for a timer")
}

pub async fn offer(rank: &Rank, key: &str, seed: usize) -> xferguard::kv::Offer<xferguard::Host> {
    let blocks = rank.computed(0, seed, 0..4).await;
    rank.exchange.offer(key, blocks).payload([seed as u8])
}

/// Pushes a chunk of request "r" to "decode".
async fn chunk(
    rank: &Rank,
    group: usize,
    seed: usize,
    blocks: Range<usize>,
) -> Result<(), ErrorKind> {
    let lease = rank.computed(group, seed, blocks.clone()).await;
    push(rank, lease, blocks.start).await
}

async fn push(rank: &Rank, lease: SharedLease<Exposed>, at: usize) -> Result<(), ErrorKind> {
    let push = rank
        .exchange
        .push(&rank.exchange.peer("decode"), "r", lease);
    at_once(push.at(at)).await.map(drop).map_err(|it| it.kind())
}

#[tokio::test(start_paused = true)]
async fn a_held_offer_tells_its_size_outlasts_its_lease_and_is_pulled_by_position() {
    let (prefill, decode, peer) = two(&TestNetwork::new()).await;
    let hold = spawn(decode.exchange.hold([&peer], "r"));
    sleep(LEASE / 2).await;
    let offered = spawn(offer(&prefill, "r", 7).await);
    let unheld = spawn(offer(&prefill, "unheld", 8).await);
    let held = hold.await.unwrap().unwrap();
    assert_eq!(
        (held.payload(), held.group_blocks()),
        (&[7][..], &[4, 0, 0][..])
    );
    sleep(10 * LEASE).await;
    assert_eq!(
        unheld.await.unwrap().unwrap_err().kind(),
        ErrorKind::TimedOut
    );

    let pull = async |group, count| held.pull(decode.reserve(group, count).await);
    for (pull, kind) in [
        (pull(0, 3).await.at(2), ErrorKind::OutOfRange),
        (pull(0, 3).await, ErrorKind::Mismatch),
        (pull(1, 1).await, ErrorKind::Mismatch),
        (pull(0, 1).await.at(usize::MAX), ErrorKind::LimitReached),
        (pull(0, 1).await.at(0).blocks(&[0]), ErrorKind::InvalidInput),
        (pull(0, 4).await.group(1), ErrorKind::InvalidInput),
    ] {
        let failure = at_once(pull).await.unwrap_err();
        assert_eq!(failure.kind(), kind, "{failure}");
        failure.try_buffer().unwrap();
    }
    decode.check(&pull(0, 3).await.at(1).await.unwrap(), 7, 1..4);
    at_once(offered).await.unwrap().unwrap();
    assert_eq!(at_once(held.ended()).await.kind(), ErrorKind::Stale);
}

#[tokio::test(start_paused = true)]
async fn an_offer_ends_when_its_only_consumer_goes() {
    let network = TestNetwork::new();
    let (prefill, decode, peer) = two(&network).await;
    let offered = spawn(offer(&prefill, "dropped", 1).await);
    drop(decode.exchange.hold([&peer], "dropped").await.unwrap());
    let error = at_once(offered).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);

    let held = spawn(offer(&prefill, "held", 1).await);
    let named = offer(&prefill, "named", 1).await;
    let named = spawn(named.while_connected(&prefill.exchange.peer("decode")));
    let _hold = decode.exchange.hold([&peer], "held").await.unwrap();
    network.disconnect("decode");
    for offered in [held, named] {
        let error = at_once(offered).await.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
    }
    assert_eq!(prefill.pools[0].free_blocks(), 16);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_leaves_or_comes_back_takes_no_other_consumers_turn() {
    let network = TestNetwork::new();
    let (prefill, first, peer) = two(&network).await;
    let second = join(&network, "second", &groups()).await;
    let other = dial(&second, &prefill).await.unwrap();
    let offered = spawn(offer(&prefill, "r", 1).await.consumers(2));
    for _ in 0..2 {
        drop(first.exchange.hold([&peer], "r").await.unwrap());
    }
    let held = first.exchange.hold([&peer], "r").await.unwrap();
    held.pull(first.reserve(0, 4).await).await.unwrap();
    drop(held);
    sleep(MOMENT).await;
    let pull = second
        .exchange
        .pull([&other], "r", second.reserve(0, 4).await);
    second.check(&pull.await.unwrap(), 1, 0..4);
    at_once(offered).await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_hold_that_fails_at_one_stage_leaves_the_others_offer_standing() {
    let network = TestNetwork::new();
    let shape = &groups()[..1];
    let decode = join(&network, "decode", shape).await;
    let early = join(&network, "early", &[shape[0].clone().with_stage(0..2)]).await;
    let late = join(&network, "late", &[shape[0].clone().with_stage(2..6)]).await;
    let stages = [
        dial(&decode, &early).await.unwrap(),
        dial(&decode, &late).await.unwrap(),
    ];
    let first = spawn(offer(&early, "r", 1).await.payload([]));
    let hold = || decode.exchange.hold(&stages, "r").timeout(LEASE / 2);
    assert_eq!(hold().await.unwrap_err().kind(), ErrorKind::TimedOut);
    let last = spawn(offer(&late, "r", 1).await);
    let held = hold().await.unwrap();
    assert_eq!(held.payload(), [1]);
    decode.check(
        &held.pull(decode.reserve(0, 4).await).await.unwrap(),
        1,
        0..4,
    );
    drop(held);
    first.await.unwrap().unwrap();
    last.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_consumer_hears_at_once_of_a_request_that_its_producer_gave_up() {
    let network = TestNetwork::new();
    let (prefill, decode, peer) = two(&network).await;
    let offered = spawn(offer(&prefill, "withdrawn", 1).await);
    let held = decode.exchange.hold([&peer], "withdrawn").await.unwrap();
    offered.abort();
    assert_eq!(at_once(held.ended()).await.kind(), ErrorKind::Stale);

    let hold = spawn(decode.exchange.hold([&peer], "bad"));
    let bad = offer(&prefill, "bad", 1)
        .await
        .payload(vec![0; MAX_PAYLOAD_BYTES + 1]);
    assert_eq!(bad.await.unwrap_err().kind(), ErrorKind::LimitReached);
    assert_eq!(
        at_once(hold).await.unwrap().unwrap_err().kind(),
        ErrorKind::Stale
    );

    let receive = async |key| decode.exchange.receive(key, decode.reserve(0, 4).await);
    let (begun, unbegun) = (
        spawn(receive("r").await),
        spawn(receive("s").await.watch([&peer])),
    );
    chunk(&prefill, 0, 1, 0..2).await.unwrap();
    for (key, received) in [("r", begun), ("s", unbegun)] {
        prefill.exchange.abort(key).unwrap();
        let failure = at_once(received).await.unwrap().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Cancelled);
    }
    let orphan = spawn(receive("t").await.watch([&peer]));
    sleep(MOMENT).await;
    drop(prefill);
    assert_eq!(
        at_once(orphan).await.unwrap().unwrap_err().kind(),
        ErrorKind::PeerLost
    );
}

#[tokio::test(start_paused = true)]
async fn a_hold_never_pulls_a_later_offer_under_its_key() {
    let (prefill, decode, peer) = two(&TestNetwork::new()).await;
    let first = begun(offer(&prefill, "r", 1).await);
    let held = decode.exchange.hold([&peer], "r").await.unwrap();
    drop(first);
    let _second = begun(offer(&prefill, "r", 2).await);
    // The pull asks before the hold has heard, and looks again only when both answers are in.
    let pull = begun(held.pull(decode.reserve(0, 4).await));
    sleep(MOMENT).await;
    assert_eq!(pull.await.unwrap_err().kind(), ErrorKind::Stale);
}

#[tokio::test(start_paused = true)]
async fn a_hold_is_not_counted_by_a_later_offer_of_a_producer_that_it_did_not_read() {
    let network = TestNetwork::new();
    let (prefill, decode, peer) = two(&network).await;
    let spare = join(&network, "spare", &groups()).await;
    let other = dial(&decode, &spare).await.unwrap();
    let offered = spawn(offer(&prefill, "r", 1).await);
    let first = begun(offer(&spare, "r", 1).await);
    let held = decode.exchange.hold([&peer, &other], "r").await.unwrap();
    let pull = begun(held.pull(decode.reserve(0, 4).await));
    drop(first);
    let second = spawn(begun(offer(&spare, "r", 2).await));
    sleep(MOMENT).await;
    decode.check(&pull.await.unwrap(), 1, 0..4);
    offered.await.unwrap().unwrap();

    let pull = (decode.exchange).pull([&other], "r", decode.reserve(0, 4).await);
    decode.check(&pull.await.unwrap(), 2, 0..4);
    second.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_pull_ends_its_own_hold_and_no_other_of_the_same_exchange() {
    let (prefill, decode, peer) = two(&TestNetwork::new()).await;
    let offered = spawn(offer(&prefill, "r", 1).await.consumers(2));
    let first = decode.exchange.hold([&peer], "r").await.unwrap();
    let second = decode.exchange.hold([&peer], "r").await.unwrap();
    for held in [second, first] {
        let pulled = held.pull(decode.reserve(0, 4).await).await;
        decode.check(&pulled.unwrap(), 1, 0..4);
        drop(held);
        sleep(2 * LEASE).await;
    }
    offered.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn held_offers_leave_room_for_the_pulls_that_end_them() {
    let (prefill, decode, peer) = two(&TestNetwork::new()).await;
    let (blocks, mut held) = (prefill.computed(0, 1, 0..1).await, Vec::new());
    for key in (0..MAX_PEER_OPERATIONS).map(|it| it.to_string()) {
        spawn(prefill.exchange.offer(&key, blocks.clone()));
        held.push(decode.exchange.hold([&peer], &key).await.unwrap());
    }
    let pulled = at_once(held[0].pull(decode.reserve(0, 1).await)).await;
    decode.check(&pulled.unwrap(), 1, 0..1);
}

#[tokio::test(start_paused = true)]
async fn chunks_count_once_and_skip_what_the_consumer_has() {
    let (prefill, decode, _peer) = two(&TestNetwork::new()).await;
    let received = spawn(
        decode
            .exchange
            .receive("r", decode.reserve(0, 4).await)
            .at(2),
    );
    chunk(&prefill, 0, 1, 0..1).await.unwrap();
    let straddling = prefill.computed(0, 1, 1..3).await;
    push(&prefill, straddling.clone(), 1).await.unwrap();
    assert_eq!(push(&prefill, straddling, 1).await, Err(ErrorKind::Busy));
    chunk(&prefill, 0, 1, 5..6).await.unwrap();
    let (consumer, rest) = (
        prefill.exchange.peer("decode"),
        prefill.computed(0, 1, 3..5).await,
    );
    for layers in [4..6, 0..4] {
        let push = prefill.exchange.push(&consumer, "r", rest.clone());
        push.at(3).layers(layers).await.unwrap();
    }
    decode.check(&received.await.unwrap().unwrap(), 1, 2..6);

    let received = spawn(decode.exchange.receive("r", decode.reserve(0, 2).await));
    assert_eq!(
        chunk(&prefill, 0, 1, 1..3).await,
        Err(ErrorKind::OutOfRange)
    );
    assert_eq!(
        received.await.unwrap().unwrap_err().kind(),
        ErrorKind::OutOfRange
    );
}

#[tokio::test(start_paused = true)]
async fn the_chunks_and_groups_of_two_requests_never_blend() {
    let network = TestNetwork::new();
    let (prefill, decode, _peer) = two(&network).await;
    let rival = join(&network, "rival", &groups()).await;
    let _rival = dial(&decode, &rival).await.unwrap();
    let receive = || {
        let leases = [(0, 2), (2, 1)].map(|(group, count)| decode.pools[group].try_reserve(count));
        spawn(decode.exchange.receive("r", leases.map(Result::unwrap)))
    };
    let received = receive();
    chunk(&prefill, 0, 1, 0..1).await.unwrap();
    assert_eq!(chunk(&rival, 0, 2, 1..2).await, Err(ErrorKind::Busy));
    assert_eq!(chunk(&rival, 2, 2, 0..1).await, Err(ErrorKind::Busy));
    chunk(&prefill, 2, 1, 0..1).await.unwrap();
    chunk(&prefill, 0, 1, 1..2).await.unwrap();
    let [full, state] = received.await.unwrap().unwrap();
    decode.check(&full, 1, 0..2);
    decode.check(&state, 1, 0..1);

    // Nothing would tell a retry's second chunk from the first request's.
    let (received, first) = (receive(), prefill.computed(0, 1, 0..1).await);
    push(&prefill, first.clone(), 0).await.unwrap();
    assert_eq!(chunk(&prefill, 0, 2, 0..1).await, Err(ErrorKind::Mismatch));
    assert_eq!(
        received.await.unwrap().unwrap_err().kind(),
        ErrorKind::Mismatch
    );
}

#[tokio::test(start_paused = true)]
async fn groups_and_element_types_that_differ_are_refused_by_name() {
    let network = TestNetwork::new();
    let (prefill, decode, peer) = two(&network).await;
    let [full, sliding, state] = groups();
    let untyped = Shape::opaque(50)
        .with_layers(2)
        .with_heads(4)
        .with_element_bytes(4);
    for (shapes, text) in [
        (
            vec![
                full.clone().with_element(Element::F16),
                sliding.clone(),
                state,
            ],
            "group 0, element differs",
        ),
        (
            vec![full.clone(), sliding, untyped],
            "group 2, element differs",
        ),
        (vec![full], "the number of groups differs"),
    ] {
        let error = dial(&join(&network, "odd", &shapes).await, &prefill)
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains(text), "{error}");
    }
    for leases in [
        vec![],
        vec![decode.reserve(1, 1).await, decode.reserve(1, 1).await],
    ] {
        let count = leases.len();
        let failure = decode
            .exchange
            .pull([&peer], "r", leases)
            .await
            .unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::InvalidInput);
        assert_eq!(failure.try_buffer().unwrap().len(), count);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_reaches_the_replica_that_asked_and_their_name_is_refused() {
    let network = TestNetwork::new();
    let (prefill, first, peer) = two(&network).await;
    let second = join(&network, "decode", &groups()).await;
    let other = dial(&second, &prefill).await.unwrap();
    assert_eq!(prefill.exchange.peers().len(), 2);
    for (index, (replica, peer)) in [(&first, &peer), (&second, &other)].into_iter().enumerate() {
        peer.notify("ask", [index as u8]).await.unwrap();
        let asked = prefill.exchange.notifications("ask", 1).await.unwrap();
        let sender = prefill.exchange.sender(&asked[0]);
        sender.notify("reply", asked[0].data()).await.unwrap();
        let reply = at_once(replica.exchange.notifications("reply", 1)).await;
        assert_eq!(reply.unwrap()[0].data(), [index as u8]);
    }
    let named = prefill.exchange.peer("decode");
    let pulled = at_once(
        prefill
            .exchange
            .pull([&named], "r", prefill.reserve(0, 1).await),
    )
    .await;
    let told = at_once(named.notify("reply", [])).await;
    let offered = at_once(offer(&prefill, "r", 1).await.while_connected(&named)).await;
    for error in [
        pulled.unwrap_err().into(),
        told.unwrap_err(),
        offered.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Busy);
        assert!(error.to_string().contains("called \"decode\""), "{error}");
    }
    // Its connection is still listed, as after a restart that nobody has noticed yet.
    drop((first, peer));
    named.notify("reply", []).await.unwrap();
    at_once(second.exchange.notifications("reply", 1))
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_test_networks_faults_are_those_of_a_real_one() {
    let network = TestNetwork::new();
    let (prefill, decode, peer) = two(&network).await;
    let _offered = spawn(offer(&prefill, "r", 1).await.lease_duration(Duration::MAX));
    let pull = |blocks| decode.exchange.pull([&peer], "r", blocks);
    network.fail_reads("decode", 1);
    let failure = pull(decode.reserve(0, 4).await).await.unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Native);

    network.delay_reads("decode", 5 * MOMENT);
    let failure = pull(failure.buffer().await.unwrap())
        .timeout(MOMENT)
        .await
        .unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::TimedOut);
    let blocks = failure.try_buffer().unwrap_err().buffer().await.unwrap();

    let (stuck, started) = (spawn(pull(blocks)), Instant::now());
    sleep(MOMENT).await;
    network.partition("prefill");
    let failure = stuck.await.unwrap().unwrap_err();
    assert_eq!(
        (failure.kind(), started.elapsed().as_secs()),
        (ErrorKind::PeerLost, 10)
    );
    sleep(LEASE / 10).await;
    network.heal("prefill");
    decode.check(
        &pull(failure.buffer().await.unwrap()).await.unwrap(),
        1,
        0..4,
    );
}

/// One request, pulled or pushed in chunks. Whatever goes wrong, a success has the right bytes.
async fn request(
    prefill: &Rank,
    decode: &Rank,
    peer: &Peer,
    seed: usize,
    queued: Duration,
) -> bool {
    let (key, is_pulled) = (&seed.to_string(), seed.is_multiple_of(2));
    let produce = async {
        let state = prefill.computed(2, seed, 0..1).await;
        if is_pulled {
            let leases = [prefill.computed(0, seed, 0..3).await, state];
            return prefill
                .exchange
                .offer(key, leases)
                .payload([seed as u8])
                .await;
        }
        let consumer = prefill.exchange.peer("decode");
        for at in 0..3 {
            let chunk = prefill.computed(0, seed, at..at + 1).await;
            prefill.exchange.push(&consumer, key, chunk).at(at).await?;
        }
        prefill.exchange.push(&consumer, key, state).await?;
        Ok(())
    };
    let consume = async {
        let leases = [decode.reserve(0, 3).await, decode.reserve(2, 1).await];
        let [full, state] = if is_pulled {
            let held = decode.exchange.hold([peer], key).await?;
            assert_eq!(held.payload(), [seed as u8]);
            sleep(queued).await;
            held.pull(leases).await?
        } else {
            decode.exchange.receive(key, leases).watch([peer]).await?
        };
        decode.check(&full, seed, 0..3);
        decode.check(&state, seed, 0..1);
        Ok::<_, xferguard::Error>(())
    };
    tokio::join!(produce, consume).1.is_ok()
}

#[tokio::test(start_paused = true)]
async fn under_seeded_faults_every_request_ends_and_every_block_comes_back() {
    let mut outcomes = [0, 0];
    for seed in 0..6 {
        let (network, mut random) = (TestNetwork::new(), fastrand::Rng::with_seed(seed));
        let (prefill, decode, peer) = two(&network).await;
        network.delay_reads("decode", Duration::from_secs(2));
        let lane = async |lane: usize, mut random: fastrand::Rng| {
            let mut successes = 0;
            for index in 0..5 {
                let queued = Duration::from_secs(random.u64(..40));
                successes +=
                    usize::from(request(&prefill, &decode, &peer, lane * 5 + index, queued).await);
            }
            successes
        };
        let lanes = Vec::from_iter((0..4).map(|index| lane(index, random.fork())));
        let faults = async {
            for _ in 0..8 {
                sleep(Duration::from_millis(random.u64(..15_000))).await;
                let name = ["prefill", "decode"][random.usize(..2)];
                match random.u8(..5) {
                    0 => network.disconnect(name),
                    1 => network.fail_reads("decode", 1),
                    2 => prefill
                        .exchange
                        .abort(&random.usize(..20).to_string())
                        .unwrap(),
                    3 => decode
                        .exchange
                        .abort(&random.usize(..20).to_string())
                        .unwrap(),
                    _ => {
                        network.partition(name);
                        sleep(Duration::from_millis(random.u64(..15_000))).await;
                        network.heal(name);
                    }
                }
            }
        };
        let all = async { tokio::join!(futures_util::future::join_all(lanes), faults).0 };
        let successes = tokio::time::timeout(30 * LEASE, all).await;
        let successes: usize = successes
            .unwrap_or_else(|_| panic!("seed {seed} hangs"))
            .iter()
            .sum();
        outcomes = [outcomes[0] + successes, outcomes[1] + 20 - successes];
        network.fail_reads("decode", 0);
        sleep(LEASE).await;
        for pool in prefill.pools.iter().chain(&decode.pools) {
            assert_eq!(pool.free_blocks(), 16, "seed {seed}");
        }
        for key in [20, 21] {
            assert!(
                request(&prefill, &decode, &peer, key, 2 * LEASE).await,
                "seed {seed}"
            );
        }
    }
    assert!(outcomes.iter().all(|&count| count > 10), "{outcomes:?}");
}
