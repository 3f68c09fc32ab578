//! Requests that come twice under one key, as after a router's retry.

use std::ops::Range;

use xferguard::{ErrorKind, Result};

use super::*;

/// Two producers, and two requests at the first. Each order pushes layers of one and reports the outcome.
fn pushers(parent: Channel) {
    run(async {
        let addr = parent.recv_string();
        let mut sources = Vec::new();
        for name in ["first", "second"] {
            let exchange = build(builder(name)).await;
            let peer = exchange.connect(&addr).await.unwrap();
            sources.push((exchange, peer));
        }
        sources.push(sources[0].clone());
        let blocks = [0, 1, 2].map(|at| filled(&sources[at].0, &[at as u32 / 2], at as u64));
        loop {
            let [source, start, end] = parent.recv()[..] else {
                panic!("an order has three bytes");
            };
            let (exchange, peer) = &sources[usize::from(source)];
            let push = exchange.push(peer, "r", blocks[usize::from(source)].clone());
            let pushed = push.layers(start.into()..end.into()).await;
            parent.send(pushed.map_or_else(|error| format!("{:?}", error.kind()), |_| "Ok".into()));
        }
    });
}

async fn consumer() -> (support::Peer, Exchange) {
    let exchange = build(builder("consumer").listen(support::any_port())).await;
    let child = support::peer("pushers", &[], pushers);
    child.send(exchange.local_addr().unwrap().to_string());
    (child, exchange)
}

fn receive(exchange: &Exchange, id: u32) -> tokio::task::JoinHandle<Result<Vec<u8>>> {
    let receive = begun(exchange.receive("r", lease(exchange, &[id])));
    tokio::spawn(async { Ok(receive.await?.to_vec()) })
}

#[track_caller]
fn push(child: &support::Peer, source: u8, layers: Range<u8>, outcome: &str) {
    child.send([source, layers.start, layers.end]);
    child.expect(outcome);
}

#[test]
fn a_second_push_of_a_layer_is_busy_and_so_is_the_rest_of_its_request() {
    on_the_network(|| {
        run(async {
            let (child, exchange) = consumer().await;
            let received = receive(&exchange, 0);
            push(&child, 0, 0..2, "Ok");
            push(&child, 0, 1..2, "Busy");
            for rival in [1, 2] {
                push(&child, rival, 1..3, "Busy");
                push(&child, rival, 3..4, "Busy");
            }
            push(&child, 0, 2..4, "Ok");
            pattern::check(0, &received.await.unwrap().unwrap());
        })
    });
}

#[test]
fn a_reservation_that_holds_layers_of_two_rivals_fails() {
    on_the_network(|| {
        run(async {
            let (child, exchange) = consumer().await;
            let received = receive(&exchange, 0);
            push(&child, 0, 0..1, "Ok");
            push(&child, 1, 1..2, "Ok");
            push(&child, 1, 0..1, "Mismatch");
            let error = received.await.unwrap().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            all_free(&exchange).await;
        })
    });
}

#[test]
fn the_rest_of_a_failed_push_does_not_complete_its_retry() {
    on_the_network(|| {
        run(async {
            let (child, exchange) = consumer().await;
            let given_up = receive(&exchange, 0);
            push(&child, 0, 0..2, "Ok");
            given_up.abort();
            given_up.await.unwrap_err();
            let received = receive(&exchange, 1);
            push(&child, 1, 0..2, "Ok");
            push(&child, 0, 2..4, "Busy");
            push(&child, 1, 2..4, "Ok");
            pattern::check(1, &received.await.unwrap().unwrap());
        })
    });
}
