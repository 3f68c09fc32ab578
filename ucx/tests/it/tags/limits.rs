//! Tagged messages that nobody receives.

use support::PATIENCE;
use ucx::*;

use crate::common::*;

fn small() -> Worker {
    builder().receive_queue(16 << 10).build().unwrap()
}

#[test]
fn a_full_queue_holds_the_sender_back() {
    let (from, to) = pair(&worker(), &small());
    let sends = Vec::from_iter((0..100).map(|tag| from.tag_send(tag, vec![0; 1000])));
    let held_back = from.tag_send(100, vec![0; 1000]).timeout(BRIEF);
    assert_eq!(kind(held_back.wait()), ErrorKind::TimedOut);
    for tag in 0..100 {
        let message = to.tag_receive_vec(Tags::ANY).timeout(PATIENCE).wait();
        assert_eq!(message.unwrap().tag(), tag);
    }
    assert!(sends.into_iter().all(|send| send.wait().is_ok()));
}

#[test]
fn large_messages_wait_with_their_sender_and_hold_no_other_tag_back() {
    let (from, to) = pair(&worker(), &small());
    let [first, second] = [1, 2].map(|tag| from.tag_send(tag, vec![0; 2 << 20]));
    to.tag_receive_vec(2).timeout(PATIENCE).wait().unwrap();
    second.wait().unwrap();
    assert_eq!(kind(first.timeout(BRIEF).wait()), ErrorKind::TimedOut);
}

#[test]
fn the_messages_of_closed_connections_are_kept_and_too_many_refuse_new_ones() {
    let (client, server) = (worker(), small());
    let listener = server.listen(any_port()).unwrap();
    let mut sent = 0;
    let error = loop {
        assert!(sent < 200, "no connection was refused");
        let connect = client.connect(listener.local_addr());
        let to = match listener.accept().wait().and_then(|it| it.accept().wait()) {
            Ok(to) => to,
            Err(error) => break error,
        };
        let from = connect.wait().unwrap();
        from.tag_send(sent, vec![0; 15_000]).wait().unwrap();
        from.close().wait().unwrap();
        to.close().wait().unwrap();
        sent += 1;
    };
    assert!(
        sent >= 64 && error.kind() == ErrorKind::LimitReached,
        "{error}"
    );
    for tag in 0..sent {
        server
            .tag_receive_vec(tag)
            .timeout(PATIENCE)
            .wait()
            .unwrap();
    }
    pair(&client, &server);
}

#[test]
fn a_plain_peer_that_overruns_the_queue_is_disconnected() {
    let server = small();
    let (from, to) = plain_pair(&worker(), &server);
    (0..100).for_each(|_| drop(from.tag_send(1, vec![0; 1000])));
    let error = to.lost().timeout(PATIENCE).wait();
    assert_eq!(error.kind(), ErrorKind::LimitReached);
    let kept = std::iter::from_fn(|| to.tag_receive_vec(1).wait().ok()).count();
    assert!((10..20).contains(&kept), "{kept}");
}
