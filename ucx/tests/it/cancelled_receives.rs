//! A receive that is dropped or times out loses nothing, and keeps the order.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use support::{PATIENCE, pattern};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use ucx::*;

use crate::common::*;
use crate::partner::Partner;

const LARGEST: usize = 1_200_000;
const SIZES: [usize; 5] = [8, LARGEST, 100, 5000, 300_000];
const COUNT: usize = 15;

type Receiving = Pin<Box<dyn Future<Output = Result<Vec<u8>>>>>;

#[derive(Clone, Copy, Debug)]
enum Call {
    Receive,
    ReceiveInto,
    ReceiveFromAny,
    TagReceive,
    TagReceiveVec,
}

const CALLS: [Call; 5] = [
    Call::Receive,
    Call::ReceiveInto,
    Call::ReceiveFromAny,
    Call::TagReceive,
    Call::TagReceiveVec,
];

impl Call {
    fn send(self, from: &Endpoint, data: Vec<u8>) -> Transfer<Vec<u8>> {
        match self {
            Self::TagReceive | Self::TagReceiveVec => from.tag_send(7, data),
            _ => from.send(7, data),
        }
    }

    fn start(self, worker: &Worker, endpoint: &Endpoint, limit: Duration) -> Receiving {
        let room = vec![0; LARGEST];
        match self {
            Self::Receive | Self::ReceiveFromAny => {
                let receive = match self {
                    Self::Receive => endpoint.receive(7).timeout(limit),
                    _ => worker.receive(7).timeout(limit),
                };
                Box::pin(async { Ok(receive.await?.into_vec()) })
            }
            Self::ReceiveInto => {
                let receive = endpoint.receive_into(7, room).timeout(limit);
                Box::pin(async { Ok(receive.await.map(|it| it.buffer()[..it.len()].to_vec())?) })
            }
            Self::TagReceive | Self::TagReceiveVec => {
                let receive = match self {
                    Self::TagReceive => endpoint.tag_receive(7, room).timeout(limit),
                    _ => worker.tag_receive_vec(Tags::ANY).timeout(limit),
                };
                Box::pin(async { Ok(receive.await.map(|it| it.buffer()[..it.len()].to_vec())?) })
            }
        }
    }
}

fn message(number: usize) -> Vec<u8> {
    pattern::bytes(number as u64, SIZES[number % SIZES.len()])
}

/// Every call, with a peer of each kind.
fn each_case(test: impl Fn(Call, &Worker, &Endpoint, &Endpoint)) {
    let (client, server) = (worker(), worker());
    let pairs = [pair(&client, &server), plain_pair(&client, &server)];
    for call in CALLS {
        for (plain, (from, to)) in [false, true].into_iter().zip(&pairs) {
            println!("case {call:?}, plain: {plain}");
            test(call, &server, from, to);
        }
    }
}

#[test]
fn receives_that_are_dropped_or_time_out_at_any_moment_lose_nothing() {
    each_case(|call, worker, from, to| {
        let sends = Vec::from_iter((0..COUNT).map(|number| call.send(from, message(number))));
        for number in 0..COUNT {
            let start = |limit| call.start(worker, to, limit);
            let mut dropped = Vec::from_iter((0..number % 4).map(|_| start(PATIENCE)));
            (0..number % 7).for_each(|_| thread::yield_now());
            if number % 3 == 0 {
                dropped.reverse();
            }
            drop(dropped);
            let data = start(Duration::ZERO).wait().or_else(|error| {
                assert_eq!(error.kind(), ErrorKind::TimedOut);
                start(PATIENCE).wait()
            });
            assert!(data.unwrap() == message(number), "message {number}");
        }
        assert!(sends.into_iter().all(|send| send.wait().is_ok()));
    });
}

#[test]
fn a_dropped_receive_loses_nothing_to_its_senders_close() {
    let (client, server) = (worker(), worker());
    for round in 0..if support::on_verbs() { 5 } else { 60 } {
        let (call, (from, to)) = (CALLS[round % CALLS.len()], pair(&client, &server));
        let dropped = call.start(&server, &to, PATIENCE);
        // SAFETY: nothing of that worker's is used meanwhile.
        let stopped = unsafe { server.lock_raw() };
        (1..4).for_each(|number| drop(call.send(&from, message(number))));
        let closing = from.close();
        drop(stopped);
        (0..round / CALLS.len()).for_each(|_| thread::yield_now());
        drop(dropped);
        for number in 1..4 {
            let data = call.start(&server, &to, PATIENCE).wait();
            assert!(data.unwrap() == message(number), "{call:?} {round}");
        }
        closing.wait().unwrap();
    }
}

#[test]
fn later_messages_wait_for_one_that_was_arriving_when_its_receive_timed_out() {
    each_case(|call, worker, from, to| {
        let client = self::worker();
        let (stalled, accepted) = pair(&client, worker);
        let sends = [1, 2].map(|number| call.send(&stalled, message(number)));
        stalled.send(8, vec![0]).wait().unwrap();
        accepted.receive(8).timeout(PATIENCE).wait().unwrap();
        // SAFETY: nothing of that worker's is used meanwhile.
        let stopped = unsafe { client.lock_raw() };
        // On RDMA the data comes all the same.
        let attempt = || call.start(worker, &accepted, BRIEF / 10).wait();
        let first = attempt().or_else(|_| attempt());
        if !support::on_verbs() && first.is_err() {
            // Another peer's message is not held up.
            call.send(from, message(0))
                .timeout(PATIENCE)
                .wait()
                .unwrap();
            assert!(call.start(worker, to, PATIENCE).wait().unwrap() == message(0));
        }
        drop(stopped);
        let next = || call.start(worker, &accepted, PATIENCE).wait().unwrap();
        assert!(first.unwrap_or_else(|_| next()) == message(1));
        assert!(next() == message(2));
        assert!(sends.into_iter().all(|send| send.wait().is_ok()));
    });
}

#[test]
fn a_busy_polling_receive_is_not_held_up_by_another_peers_message_that_is_arriving() {
    let (server, client) = (builder().busy_poll(true).build().unwrap(), worker());
    let (from, to) = pair(&worker(), &server);
    let (stalled, accepted) = pair(&client, &server);
    for call in CALLS {
        let send = call.send(&stalled, message(1));
        stalled.send(8, vec![0]).wait().unwrap();
        accepted.receive(8).timeout(PATIENCE).wait().unwrap();
        // SAFETY: nothing of that worker's is used meanwhile.
        let stopped = unsafe { client.lock_raw() };
        drop(call.start(&server, &accepted, PATIENCE));
        // With a timeout it would wait in the table, as every other receive does.
        let receive = to.receive(9);
        from.send(9, message(0)).wait().unwrap();
        assert!(receive.wait().unwrap().data() == message(0));
        drop(stopped);
        assert!(call.start(&server, &accepted, PATIENCE).wait().unwrap() == message(1));
        send.wait().unwrap();
    }
}

#[test]
fn a_dropped_receive_that_was_too_short_drops_no_tagged_message() {
    let worker = worker();
    let partner = Partner::start(&worker, Link::Socket, &[]);
    for len in [100, LARGEST] {
        partner.ask("send", 1, len);
        worker.tag_probe(1).wait().unwrap();
        drop(worker.tag_receive(1, vec![0; 8]));
        let message = worker.tag_receive_vec(1).timeout(PATIENCE).wait().unwrap();
        assert!(*message.buffer() == pattern::bytes(1, len));
    }
    partner.finish();
}

#[test]
fn a_large_message_that_a_close_follows_at_once_is_received() {
    let (client, server) = (worker(), worker());
    for call in CALLS.into_iter().cycle().take(20) {
        let (from, to) = pair(&client, &server);
        let receive = call.start(&server, &to, PATIENCE);
        drop(call.send(&from, message(4)));
        from.close().wait().unwrap();
        assert!(receive.wait().unwrap() == message(4));
    }
}

#[test]
fn dropped_reads_of_a_stream_lose_no_byte() {
    let (from, to) = pair(&worker(), &worker());
    let (mut from, mut to) = (from.stream().unwrap(), to.stream().unwrap());
    let writer = thread::spawn(move || from.write_all(&message(1)).wait().unwrap());
    let (mut bytes, mut room) = (Vec::new(), [0; 5000]);
    while bytes.len() < LARGEST {
        let hasty =
            std::pin::pin!(to.read(&mut room)).poll(&mut Context::from_waker(Waker::noop()));
        let len = match hasty {
            std::task::Poll::Ready(read) => read,
            std::task::Poll::Pending => to.read(&mut room).wait(),
        };
        bytes.extend_from_slice(&room[..len.unwrap()]);
    }
    assert!(bytes == message(1));
    writer.join().unwrap();
}
