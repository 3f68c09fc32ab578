//! Leases with windows, as the stages of a pipeline have.

use std::ops::Range;

use xferguard::{ErrorKind, Window};

use super::*;

/// The size of one head of one token.
const HEAD: usize = 128;

/// Whole layers, and of them only `heads`.
fn window(layers: Range<usize>, heads: Range<usize>) -> Window {
    let parts = Window::all().parts(2 * layers.start..2 * layers.end);
    parts.runs(heads.start * HEAD..heads.end * HEAD, 4 * HEAD, 16)
}

/// A block that is right only within `window`.
fn computed(exchange: &Exchange, window: Window) -> SharedLease<Exposed> {
    let mut right = filled(exchange, &[0], 1);
    right.set_window(window.clone()).unwrap();
    let mut blocks = lease(exchange, &[1]);
    blocks.set_window(window).unwrap();
    blocks.write(0, &right.to_vec()).unwrap();
    blocks.into_shared()
}

/// Offers the layers and heads that it is sent. All stages go by one name.
fn stage(parent: Channel) {
    run(async {
        let exchange = producer(&parent).await;
        let bounds: Vec<usize> = parent.recv().into_iter().map(usize::from).collect();
        let window = window(bounds[0]..bounds[1], bounds[2]..bounds[3]);
        let offer = exchange.offer("r", computed(&exchange, window));
        offer.await.unwrap();
    });
}

async fn start(exchange: &Exchange, bounds: [u8; 4]) -> (support::Peer, Peer) {
    let child = support::peer("stage", &[], stage);
    let peer = exchange.connect(child.recv_string()).await.unwrap();
    child.send(bounds);
    (child, peer)
}

#[test]
fn a_pull_takes_from_each_stage_what_its_window_has_and_every_stage_counts_it() {
    on_each_path(|| {
        run(async {
            let exchange = build(builder("consumer")).await;
            let (mut children, mut stages) = (Vec::new(), Vec::new());
            // The second overlaps the first on every side.
            for bounds in [[1, 2, 1, 3], [0, 3, 0, 4], [3, 4, 0, 4]] {
                let (child, peer) = start(&exchange, bounds).await;
                children.push(child);
                stages.push(peer);
            }
            let blocks = exchange.pull(&stages, "r", lease(&exchange, &[5])).await;
            pattern::check(1, &blocks.unwrap().to_vec());
            children.iter_mut().for_each(|child| child.join());
        })
    });
}

#[test]
fn a_pull_of_layers_that_no_stage_has_is_a_mismatch_and_is_not_counted() {
    on_the_network(|| {
        run(async {
            let exchange = build(builder("consumer")).await;
            let (mut child, stage) = start(&exchange, [0, 2, 0, 4]).await;
            let pull = |id| exchange.pull([&stage], "r", lease(&exchange, &[id]));
            assert_eq!(pull(0).await.unwrap_err().kind(), ErrorKind::Mismatch);
            let blocks = pull(1).layers(0..2).await.unwrap();
            pattern::check(1, &blocks.to_vec()[..blocks.len() / 2]);
            child.join();
        })
    });
}

#[test]
fn nothing_outside_a_window_is_offered_or_pushed() {
    on_one_path(|| {
        run(async {
            let exchange = build(builder("producer").timeout(BRIEF).lease_duration(BRIEF)).await;
            let consumer = exchange.peer("consumer");
            let push = |window| exchange.push(&consumer, "r", computed(&exchange, window));
            let kind = push(window(0..4, 1..3)).await.unwrap_err().kind();
            assert_eq!(kind, ErrorKind::OutOfRange);
            let within = push(window(0..4, 1..3))
                .heads(1..3)
                .await
                .unwrap_err()
                .kind();
            assert_eq!(within, ErrorKind::TimedOut);
            for window in [
                Window::all().bytes(0..100),
                Window::all().parts(1..2),
                Window::all().runs(0..4 * HEAD, 4 * HEAD, 15),
            ] {
                let kind = push(window.clone()).await.unwrap_err().kind();
                assert_eq!(kind, ErrorKind::OutOfRange);
                let offer = exchange.offer("r", computed(&exchange, window));
                assert_eq!(offer.await.unwrap_err().kind(), ErrorKind::OutOfRange);
            }
        })
    });
}
