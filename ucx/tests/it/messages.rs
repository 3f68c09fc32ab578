//! Active messages.

use std::thread;

use support::{PATIENCE, pattern};
use ucx::*;

use crate::common::*;

const SIZES: [usize; 7] = [0, 8, 47, 4096, 65_536, 300_000, 20 << 20];

#[test]
fn messages_of_any_size_come_back_with_their_headers() {
    let (owner, worker) = (Owner::start(&[]), worker());
    for link in LINKS {
        let endpoint = owner.contact.connect(&worker, link);
        for len in SIZES {
            let (header, data) = (pattern::bytes(2, len % 1000), pattern::bytes(3, len));
            endpoint
                .send_with_header(ECHO, &header, data.clone())
                .wait()
                .unwrap();
            let reply = endpoint.receive(ECHO).timeout(PATIENCE).wait().unwrap();
            assert_eq!(
                (reply.id(), reply.header(), reply.len()),
                (ECHO, &header[..], len)
            );
            assert_eq!(reply.sender().as_ref(), Some(&endpoint));
            assert!(reply.into_vec() == data);
        }
    }
    owner.finish();
}

#[test]
fn scattered_leases_are_sent_and_received_into() {
    let (owner, worker) = (Owner::start(&[]), worker());
    let endpoint = owner.contact.connect(&worker, Link::Socket);
    let pool = worker
        .register(&Pool::new(Layout::paged(512, BLOCK)).unwrap())
        .unwrap();
    for (count, early) in [
        (1, true),
        (1, false),
        (3, true),
        (3, false),
        (200, true),
        (200, false),
    ] {
        let ids = |first: u32| {
            (0..count)
                .map(|index| first + index * 2)
                .collect::<Vec<_>>()
        };
        let (mut source, mut target) = (pool.lease(&ids(0)).unwrap(), pool.lease(&ids(1)).unwrap());
        let data = pattern::bytes(count.into(), source.len());
        source.write(0, &data).unwrap();
        target.fill(0);
        let send = endpoint.send(ECHO, source);
        if !early {
            // This fails once the reply is here, and leaves it queued.
            let short = endpoint.receive_into(ECHO, vec![0]).timeout(PATIENCE);
            assert_eq!(kind(short.wait()), ErrorKind::OutOfRange);
        }
        let reply = endpoint
            .receive_into(ECHO, target)
            .timeout(PATIENCE)
            .wait()
            .unwrap();
        assert!(reply.len() == data.len() && reply.buffer().to_vec() == data);
        send.wait().unwrap();
    }
    owner.finish();
}

#[test]
fn a_message_that_does_not_fit_stays_queued() {
    let (sender, receiver) = pair(&worker(), &worker());
    for len in [100, 4 << 20] {
        let short = receiver.receive_into(7, vec![0; len - 1]);
        let send = sender.send(7, pattern::bytes(4, len));
        assert_eq!(kind(short.wait()), ErrorKind::OutOfRange);
        let message = receiver.receive_into(7, vec![0; len + 1]).wait().unwrap();
        assert_eq!(message.len(), len);
        pattern::check(4, &message.into_buffer()[..len]);
        send.wait().unwrap();
    }
}

#[test]
fn a_dropped_receive_loses_no_message() {
    let (sender, receiver) = pair(&worker(), &worker());
    for len in [8, 4 << 20] {
        let dropped = receiver.receive(7);
        sender.send(7, pattern::bytes(5, len)).wait().unwrap();
        sender.send(8, Vec::<u8>::new()).wait().unwrap();
        receiver.receive(8).wait().unwrap();
        drop(dropped);
        let message = receiver.receive(7).timeout(PATIENCE).wait().unwrap();
        assert!(message.data() == pattern::bytes(5, len));
    }
}

#[test]
fn racing_and_dropped_receives_yield_each_message_once() {
    const COUNT: u16 = 300;
    for busy_poll in [false, true] {
        let server = builder().busy_poll(busy_poll).receive_queue(64 << 10);
        let (server, client) = (server.build().unwrap(), worker());
        let pairs = [pair(&client, &server), pair(&client, &server)];
        for number in 0..COUNT {
            let len = [8, 8, 100, 8, 5000, 8, 600_000][usize::from(number % 7)];
            let sender = &pairs[usize::from(number % 2)].0;
            drop(sender.send_with_header(7, &number.to_le_bytes(), vec![number as u8; len]));
        }
        let take = |turn: usize| {
            // Receives are dropped before, while and after their messages arrive.
            let dropped = [server.receive(7), pairs[turn % 2].1.receive(7)];
            (0..turn % 3).for_each(|_| thread::yield_now());
            drop(dropped);
            let message = server.receive(7).timeout(PATIENCE).wait().unwrap();
            let number = u16::from_le_bytes(message.header().try_into().unwrap());
            assert!(message.data() == vec![number as u8; message.len()]);
            number
        };
        let half = || Vec::from_iter((0..usize::from(COUNT / 2)).map(take));
        let mut numbers = thread::scope(|scope| {
            let other = scope.spawn(half);
            [half(), other.join().unwrap()].concat()
        });
        numbers.sort();
        assert_eq!(numbers, Vec::from_iter(0..COUNT));
        let extra = server.receive(7).timeout(BRIEF);
        assert_eq!(kind(extra.wait()), ErrorKind::TimedOut);
    }
}

#[test]
fn a_full_receive_queue_holds_the_sender_back_and_keeps_the_order() {
    let small = builder().receive_queue(16 << 10).build().unwrap();
    let (sender, receiver) = pair(&worker(), &small);
    let sends: Vec<_> = (0..200_u8)
        .map(|index| sender.send(7, vec![index; 1000]))
        .collect();
    assert_eq!(
        kind(sender.send(7, vec![0; 1000]).timeout(BRIEF).wait()),
        ErrorKind::TimedOut
    );
    for index in 0..200 {
        assert_eq!(
            receiver.receive(7).timeout(PATIENCE).wait().unwrap().data(),
            [index; 1000]
        );
    }
    assert!(sends.into_iter().all(|send| send.wait().is_ok()));
    assert_eq!(
        kind(receiver.receive(7).timeout(BRIEF).wait()),
        ErrorKind::TimedOut
    );
}

#[test]
fn a_plain_peer_that_overruns_the_receive_queue_is_disconnected() {
    let small = builder().receive_queue(16 << 10).build().unwrap();
    let listener = small.listen(any_port()).unwrap();
    let connect = worker().connect_plain(listener.local_addr());
    let receiver = listener
        .accept()
        .wait()
        .unwrap()
        .accept_plain()
        .wait()
        .unwrap();
    let sender = connect.wait().unwrap();
    (0..100).for_each(|_| drop(sender.send(7, vec![1; 1000])));
    assert_eq!(
        receiver.lost().timeout(PATIENCE).wait().kind(),
        ErrorKind::LimitReached
    );
    let kept = std::iter::from_fn(|| receiver.receive(7).wait().ok()).count();
    assert!((10..20).contains(&kept), "{kept}");
}

#[test]
fn a_worker_takes_its_peers_in_turn() {
    let (server, client) = (worker(), worker());
    let pairs = [pair(&client, &server), pair(&client, &server)];
    for (index, (sender, receiver)) in (0..).zip(&pairs) {
        (0..3).for_each(|_| drop(sender.send(7, vec![index])));
        sender.send(8, vec![0]).wait().unwrap();
        receiver.receive(8).wait().unwrap();
    }
    let order = [(); 6].map(|()| server.receive(7).wait().unwrap().data()[0]);
    assert_eq!(order, [0, 1, 0, 1, 0, 1]);
}

#[test]
fn a_peer_with_a_large_message_keeps_its_turn() {
    let (server, client) = (worker(), worker());
    let pairs = [pair(&client, &server), pair(&client, &server)];
    let sizes = [&[4 << 20][..], &[1, 2, 3]];
    for ((sender, receiver), sizes) in pairs.iter().zip(sizes) {
        (sizes.iter()).for_each(|&len| drop(sender.send(7, vec![0; len])));
        sender.send(8, vec![0]).wait().unwrap();
        receiver.receive(8).wait().unwrap();
    }
    let order = [(); 4].map(|()| server.receive(7).wait().unwrap().len());
    assert_eq!(order, [4 << 20, 1, 2, 3]);
}

#[test]
fn messages_sent_before_a_close_are_still_received() {
    let (client, server) = (worker(), worker());
    let (sender, receiver) = pair(&client, &server);
    let by_address = client
        .connect_to(&server.address().unwrap())
        .wait()
        .unwrap();
    for (id, sender) in [(7, sender), (8, by_address)] {
        (0..50).for_each(|index| drop(sender.send(id, vec![index; 3000])));
        sender.close().wait().unwrap();
    }
    receiver.lost().timeout(PATIENCE).wait();
    catch_up(&server);
    for index in 0..50 {
        assert_eq!(receiver.receive(7).wait().unwrap().data(), [index; 3000]);
        assert_eq!(
            server.receive(8).timeout(PATIENCE).wait().unwrap().data(),
            [index; 3000]
        );
    }
    assert_eq!(kind(receiver.receive(7).wait()), ErrorKind::PeerLost);
}

#[test]
fn a_large_message_that_is_never_received_fails_its_send() {
    let (sender, receiver) = pair(&worker(), &worker());
    let send = sender.send(7, vec![0; 12 << 20]);
    sender.send(8, vec![0]).wait().unwrap();
    receiver.receive(8).wait().unwrap();
    drop(receiver);
    assert_eq!(kind(send.timeout(PATIENCE).wait()), ErrorKind::PeerLost);
}

#[test]
fn an_oversized_header_is_refused() {
    let (sender, _receiver) = pair(&worker(), &worker());
    let oversized = sender.send_with_header(7, &vec![0; 1 << 20], vec![0]);
    assert_eq!(kind(oversized.wait()), ErrorKind::LimitReached);
}

/// The control messages' id is 4,095, and these are the headers of a greeting, a goodbye, a ping, a
/// tagged message and a wrapped one.
#[test]
fn every_id_is_the_users_whatever_the_header() {
    let headers: [&[u8]; 6] = [&[], &[1], &[2, 1], &[3], &[36; 9], &[37]];
    let receiving = worker();
    let (ours, _accepted) = pair(&worker(), &receiving);
    // SAFETY: the address is whole, and both contexts have the same settings.
    let stranger = unsafe { worker().connect_to_raw(receiving.address().unwrap().as_raw()) };
    for sender in [ours, stranger.wait().unwrap()] {
        for id in [4094, 4095, 4096, Message::MAX_ID] {
            for (header, len) in headers.into_iter().flat_map(|it| [(it, 9), (it, 2 << 20)]) {
                let send = sender.send_with_header(id, header, pattern::bytes(1, len));
                let message = receiving.receive(id).timeout(PATIENCE).wait().unwrap();
                assert_eq!((message.id(), message.header()), (id, header));
                assert!(message.data() == send.wait().unwrap());
            }
        }
    }
}

#[test]
fn messages_with_the_control_id_get_all_their_credit_back() {
    let small = builder().receive_queue(1 << 10).build().unwrap();
    let (sender, receiver) = pair(&worker(), &small);
    for _ in 0..1100 {
        let send = sender.send(4095, vec![1]);
        receiver.receive(4095).timeout(PATIENCE).wait().unwrap();
        send.wait().unwrap();
    }
}

#[test]
fn a_peek_shows_the_header_and_leaves_the_message_for_a_buffer_of_its_size() {
    for busy_poll in [false, true] {
        let (client, server) = (worker(), builder().busy_poll(busy_poll).build().unwrap());
        let (endpoint, accepted) = pair(&client, &server);
        for len in [0, 47, 2 << 20] {
            // One waits for the message, and the later ones find it queued.
            let waiting = server.peek(ECHO).timeout(PATIENCE);
            drop(endpoint.send_with_header(ECHO, &[7; 40], pattern::bytes(SEED, len)));
            drop(endpoint.send(ECHO, vec![9]));
            let first = waiting.wait().unwrap();
            drop(server.peek(ECHO));
            for peeked in [first, accepted.peek(ECHO).wait().unwrap()] {
                assert_eq!((peeked.header(), peeked.len()), (&[7; 40][..], len));
                assert_eq!(peeked.sender().as_ref(), Some(&accepted));
            }
            let message = accepted.receive_into(ECHO, vec![0; len]).wait().unwrap();
            assert_eq!((message.header(), message.len()), (&[7; 40][..], len));
            pattern::check(SEED, message.buffer());
            assert_eq!(server.receive(ECHO).wait().unwrap().data(), [9]);
        }
        let waiting = accepted.peek(ECHO).timeout(PATIENCE);
        endpoint.close().wait().unwrap();
        assert_eq!(kind(waiting.wait()), ErrorKind::PeerLost);
    }
}
