//! Tagged messages.

mod lifetime;
mod limits;

use support::{PATIENCE, eventually, pattern};
use ucx::*;

use crate::common::*;
use crate::partner::Partner;

/// Either side of where UCX changes protocol.
const SIZES: [usize; 7] = [0, 1, 2049, 9000, 70_000, 300_000, 5 << 20];

#[test]
fn messages_of_any_size_go_both_ways_whether_expected_or_not() {
    for link in LINKS {
        let worker = worker();
        let partner = Partner::start(&worker, link, &[]);
        for (tag, len) in (1..).zip(SIZES) {
            let expected = partner.endpoint.tag_receive(tag, vec![0; len + 1]);
            partner.ask("send", tag, len);
            partner.ask("send", tag, len);
            let first = expected.timeout(PATIENCE).wait().unwrap();
            let seen = worker
                .tag_probe(Tags::ANY)
                .timeout(PATIENCE)
                .wait()
                .unwrap();
            assert_eq!((seen.tag(), seen.len()), (tag, len));
            let second = worker.tag_receive(Tags::ANY, vec![0; len + 1]).wait();
            for message in [first, second.unwrap()] {
                assert_eq!((message.tag(), message.len()), (tag, len));
                pattern::check(tag, &message.buffer()[..len]);
            }
            assert!(worker.try_tag_probe(Tags::ANY).is_none());

            let send = partner.endpoint.tag_send(tag, pattern::bytes(tag, len));
            assert!(partner.ask("receive", tag, 0) == send.wait().unwrap());
        }
        partner.finish();
    }
}

#[test]
fn a_mask_chooses_messages_and_receives_match_in_order() {
    let worker = worker();
    let partner = Partner::start(&worker, Link::Socket, &[]);
    let receives = [0; 2].map(|_| worker.tag_receive(Tags::masked(0x2ff, 0xf00), vec![0; 8]));
    for tag in [0x101, 0x202, u64::MAX, 0x203] {
        partner.ask("send", tag, 8);
    }
    assert_eq!(
        receives.map(|each| each.wait().unwrap().tag()),
        [0x202, 0x203]
    );
    assert_eq!(worker.tag_receive_vec(u64::MAX).wait().unwrap().len(), 8);
    assert_eq!(worker.try_tag_probe(Tags::ANY).unwrap().tag(), 0x101);
    partner.finish();
}

#[test]
fn scattered_and_vectored_buffers_are_sent_and_filled() {
    let worker = worker();
    let partner = Partner::start(&worker, Link::Socket, &[]);
    let pool = worker
        .register(&Pool::new(Layout::paged(64, BLOCK)).unwrap())
        .unwrap();
    for ids in [vec![9, 2], (0..32).rev().map(|id| id * 2).collect()] {
        let receive = worker.tag_receive(1, pool.lease(&ids).unwrap());
        partner.ask("send", 1, ids.len() * BLOCK);
        let lease = receive.wait().unwrap().into_buffer();
        pattern::check(1, &lease.to_vec());
        let send = partner.endpoint.tag_send(2, lease);
        assert!(partner.ask("receive", 2, 0) == send.wait().unwrap().to_vec());
    }
    let pieces = vec![b"ab".to_vec(), Vec::new(), b"cde".to_vec()];
    let pieces = partner.endpoint.tag_send(3, pieces).wait().unwrap();
    assert_eq!(partner.ask("receive", 3, 0), b"abcde");
    partner.ask("send", 4, 5);
    pattern::check(
        4,
        &worker
            .tag_receive(4, pieces)
            .wait()
            .unwrap()
            .buffer()
            .concat(),
    );
    partner.finish();
}

#[test]
fn a_synchronous_send_waits_for_its_receive() {
    for link in LINKS {
        let partner = Partner::start(&worker(), link, &[]);
        let unmatched = partner.endpoint.tag_send_sync(1, vec![1; 8]).timeout(BRIEF);
        let failure = unmatched.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::TimedOut);
        let matched = partner.endpoint.tag_send_sync(2, vec![2; 8]);
        assert_eq!(partner.ask("receive", 2, 0), matched.wait().unwrap());
        assert_eq!(
            partner.ask("receive", 1, 0),
            failure.buffer().wait().unwrap()
        );
        partner.finish();
    }
}

#[test]
fn a_message_that_is_too_long_fails_only_its_receive() {
    let worker = worker();
    let partner = Partner::start(&worker, Link::Socket, &[]);
    for len in &SIZES[2..] {
        let expected = partner.endpoint.tag_receive(1, vec![0; 8]);
        (0..2).for_each(|_| drop(partner.ask("send", 1, *len)));
        worker.tag_probe(1).wait().unwrap();
        for receive in [expected, worker.tag_receive(1, vec![0; 8])] {
            let failure = receive.wait().unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::OutOfRange);
            assert!(
                failure.to_string().contains(&format!("{len} bytes")),
                "{failure}"
            );
            assert_eq!(failure.try_buffer().unwrap().len(), 8);
        }
    }
    assert!(partner.endpoint.error().is_none());
    partner.finish();
}

#[test]
fn a_cancelled_receive_has_its_buffer_at_once_and_takes_no_message() {
    let worker = worker();
    let partner = Partner::start(&worker, Link::Socket, &[]);
    let cancelled = worker.tag_receive(1, vec![7; 8]);
    let timed_out = worker.tag_receive(1, vec![7; 8]).timeout(BRIEF);
    drop((
        worker.tag_receive(1, vec![7; 8]),
        worker.tag_receive_vec(1),
        worker.tag_probe(1),
    ));
    cancelled.cancel();
    for (receive, expected) in [
        (cancelled, ErrorKind::Cancelled),
        (timed_out, ErrorKind::TimedOut),
    ] {
        let failure = receive.wait().unwrap_err();
        assert_eq!(failure.kind(), expected);
        assert_eq!(failure.try_buffer().unwrap(), [7; 8]);
    }
    partner.ask("send", 1, 8);
    pattern::check(
        1,
        worker
            .tag_receive_vec(1)
            .timeout(PATIENCE)
            .wait()
            .unwrap()
            .buffer(),
    );
    partner.finish();
}

#[test]
fn cancelling_a_matched_receive_loses_no_message() {
    let worker = worker();
    let mut partner = Partner::start(&worker, Link::Socket, &[]);
    partner.ask("send", 1, 16 << 20);
    worker.tag_probe(1).wait().unwrap();
    partner.process.freeze();
    let receive = worker.tag_receive(1, vec![0; 16 << 20]);
    receive.cancel();
    partner.process.resume();
    pattern::check(1, receive.wait().unwrap().buffer());
    partner.finish();
}

#[test]
fn messages_sent_before_a_close_are_still_received() {
    let partner = Partner::start(&worker(), Link::Socket, &[]);
    partner.ask("send", 1, 100);
    partner.ask("close", 0, 0);
    partner.endpoint.lost().wait();
    pattern::check(
        1,
        partner.endpoint.tag_receive_vec(1).wait().unwrap().buffer(),
    );
    assert_eq!(
        kind(partner.endpoint.tag_receive(1, vec![0; 8]).wait()),
        ErrorKind::PeerLost
    );
    partner.finish();
}

#[test]
fn a_peers_death_fails_its_own_operations_and_no_others() {
    for link in LINKS {
        let worker = worker();
        let mut dying = Partner::start(&worker, link, &[]);
        let healthy = Partner::start(&worker, link, &[]);
        let others = [0; 3].map(|_| worker.tag_receive(Tags::masked(0x10, 0x10), vec![0; 8]));
        let receive = dying.endpoint.tag_receive(1, vec![0; 8]);
        let (any_size, probe) = (
            dying.endpoint.tag_receive_vec(2),
            dying.endpoint.tag_probe(2),
        );
        let synchronous = dying.endpoint.tag_send_sync(3, vec![0; 8]);
        let large = dying.endpoint.tag_send(4, vec![0; 16 << 20]);
        // The announcement of this one outlives its sender.
        dying.ask("send", 5, 16 << 20);
        worker.tag_probe(5).wait().unwrap();
        dying.process.kill();

        let failures = [
            receive.wait().unwrap_err(),
            any_size.wait().unwrap_err(),
            synchronous.wait().unwrap_err(),
            large.wait().unwrap_err(),
            dying
                .endpoint
                .tag_send(1, Vec::<u8>::new())
                .wait()
                .unwrap_err(),
        ];
        for failure in failures {
            assert_eq!(failure.kind(), ErrorKind::PeerLost);
            assert!(failure.buffer().wait().is_some());
        }
        assert_eq!(kind(probe.wait()), ErrorKind::PeerLost);

        catch_up(&worker);
        let past_the_dead = worker.tag_receive(5, vec![0; 16 << 20]);
        for tag in [5, 0x11, 0x12, 0x13] {
            healthy.ask("send", tag, 8);
        }
        assert_eq!(past_the_dead.timeout(PATIENCE).wait().unwrap().len(), 8);
        assert_eq!(
            others.map(|each| each.wait().unwrap().tag()),
            [0x11, 0x12, 0x13]
        );
        healthy.finish();
    }
}

#[test]
fn a_frozen_peer_fails_what_waits_for_it() {
    for link in LINKS {
        let worker = builder().heartbeat(BRIEF, BRIEF * 30).build().unwrap();
        let mut partner = Partner::start(&worker, link, &[]);
        partner.process.freeze();
        let send = partner.endpoint.tag_send_sync(1, vec![0; 8]);
        let receive = partner.endpoint.tag_receive(1, vec![0; 8]);
        assert_eq!(
            [kind(send.wait()), kind(receive.wait())],
            [ErrorKind::PeerLost; 2]
        );
    }
}

#[test]
fn a_worker_finds_what_it_sends_to_itself() {
    let worker = worker();
    let endpoint = worker
        .connect_to(&worker.address().unwrap())
        .wait()
        .unwrap();
    let receive = worker.tag_receive_vec(1).timeout(PATIENCE);
    endpoint.tag_send(1, vec![5; 3]).wait().unwrap();
    assert_eq!(receive.wait().unwrap().buffer(), &[5; 3]);
    endpoint.tag_send(2, vec![5; 3]).wait().unwrap();
    eventually("it is queued", || worker.try_tag_probe(2).is_some());
}
