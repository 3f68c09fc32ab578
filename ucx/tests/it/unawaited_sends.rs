//! What nobody awaits is delivered, or its connection fails.

use support::{PATIENCE, eventually, pattern};
use ucx::*;

use crate::common::*;

#[test]
fn sends_that_wait_past_the_drain_timeout_all_arrive_in_order() {
    const COUNT: u8 = 60;
    let client = builder().drain_timeout(BRIEF).build().unwrap();
    let server = builder().receive_queue(16 << 10).build().unwrap();
    let (from, to) = pair(&client, &server);
    for number in 0..COUNT {
        drop(from.send(7, vec![number; 1000]));
    }
    drop(from.send(7, vec![COUNT; 2 << 20]));
    let is_overdue = || client.quarantined().bytes() >= 2 << 20;
    eventually("the last is overdue", is_overdue);
    let last = from.send(7, vec![COUNT + 1]);
    for number in 0..=COUNT + 1 {
        assert_eq!(
            to.receive(7).timeout(PATIENCE).wait().unwrap().data()[0],
            number
        );
    }
    last.wait().unwrap();
    // A close would have only the drain timeout for its round trip.
    from.flush().timeout(PATIENCE).wait().unwrap();
    eventually("nothing is held", || client.quarantined().is_empty());
    assert!(from.error().is_none());
}

#[test]
fn a_flush_after_a_put_that_nobody_awaits_means_that_it_has_arrived() {
    let mut owner = Owner::start(LARGE);
    let worker = builder().drain_timeout(BRIEF).build().unwrap();
    let (endpoint, remote) = owner.contact.open(&worker, Link::Socket, Path::Served);
    let data = pattern::bytes(2, LARGE_BYTES / 2);
    owner.process.freeze();
    drop(endpoint.put(data.clone(), remote.slice(0..data.len()).unwrap()));
    eventually("it is overdue", || !worker.quarantined().is_empty());
    owner.process.resume();
    endpoint.flush().timeout(PATIENCE).wait().unwrap();
    assert!(owner.ask("bytes").starts_with(&data));
    owner.finish();
}

#[test]
fn a_close_fails_if_the_peer_dies_before_what_nobody_awaits_has_arrived() {
    for is_put in [false, true] {
        let mut owner = Owner::start(LARGE);
        let worker = builder().drain_timeout(PATIENCE).build().unwrap();
        let (endpoint, remote) = owner.contact.open(&worker, Link::Socket, Path::Served);
        let data = pattern::bytes(2, LARGE_BYTES / 2);
        owner.process.freeze();
        match is_put {
            true => drop(endpoint.put(data, remote.slice(0..LARGE_BYTES / 2).unwrap())),
            false => drop(endpoint.send(7, data)),
        }
        let closing = endpoint.close();
        owner.process.kill();
        assert_eq!(closing.wait().unwrap_err().kind(), ErrorKind::PeerLost);
    }
}

#[test]
fn a_put_that_fails_with_nobody_to_see_it_fails_the_flush_and_the_close() {
    for path in PATHS {
        let owner = Owner::start(&[]);
        let (endpoint, remote) = owner.contact.open(&worker(), Link::Socket, path);
        let put = || endpoint.put(vec![1; 8], remote.slice(0..8).unwrap());
        owner.ask("revoke");
        assert_eq!(kind(put().wait()), ErrorKind::Stale);
        endpoint.flush().wait().unwrap();
        drop(put());
        assert_eq!(kind(endpoint.flush().wait()), ErrorKind::PeerLost);
        let error = endpoint.close().wait().unwrap_err();
        support::provokes_row("a message or put on it was lost", &error);
        support::provokes_row("the owner has revoked", error);
    }
}

#[test]
fn a_put_whose_future_is_dropped_after_it_has_failed_fails_the_close() {
    let mut owner = Owner::start(&[]);
    let (endpoint, remote) = owner.contact.open(&worker(), Link::Socket, Path::Served);
    owner.process.freeze();
    let put = endpoint.put(vec![1; 8], remote.slice(0..8).unwrap());
    owner.process.kill();
    endpoint.lost().timeout(PATIENCE).wait();
    drop(put);
    eventually("the close fails", || endpoint.close().wait().is_err());
}

#[test]
fn a_late_receiver_gets_no_message_that_followed_one_that_went_with_its_sender() {
    let client = builder().drain_timeout(BRIEF).build().unwrap();
    let (from, to) = pair(&client, &worker());
    for len in [8, 9, 2 << 20, 10, 2 << 20, 11] {
        drop((from.send(7, vec![0; len]), from.tag_send(7, vec![0; len])));
    }
    from.send(8, vec![0]).wait().unwrap();
    to.receive(8).timeout(PATIENCE).wait().unwrap();
    assert_eq!(kind(from.close().wait()), ErrorKind::TimedOut);
    to.lost().timeout(PATIENCE).wait();
    let active = std::iter::from_fn(|| Some(to.receive(7).wait().ok()?.data().len()));
    assert_eq!(Vec::from_iter(active), [8, 9]);
    let tagged = std::iter::from_fn(|| Some(to.tag_receive_vec(7).wait().ok()?.len()));
    assert_eq!(Vec::from_iter(tagged), [8, 9]);
}

#[test]
fn a_refused_send_ends_its_connection_only_if_nobody_sees_the_error() {
    let client = builder()
        .drain_timeout(BRIEF)
        .quarantine_limit(1)
        .build()
        .unwrap();
    let (from, to) = pair(&client, &worker());
    drop(from.send(7, vec![0; 2 << 20]));
    eventually("the quarantine is full", || {
        !client.quarantined().is_empty()
    });
    assert_eq!(kind(from.send(7, vec![1]).wait()), ErrorKind::LimitReached);
    assert!(from.error().is_none());
    drop(from.send(7, vec![1]));
    let error = from.error().expect("the connection has a gap");
    assert!(error.to_string().contains("quarantine"), "{error}");
    assert_eq!(
        to.lost().timeout(PATIENCE).wait().kind(),
        ErrorKind::PeerLost
    );
}
