//! Short messages that travel in batches. Only the engine can say that one is waiting in a batch.

use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

use super::*;
use crate::engine::Guard;
use crate::wire::{BATCH_HEADER, CONTROL_ID};

const ID: u16 = 7;

fn builder() -> WorkerBuilder {
    let context = Context::builder().devices([support::devices()]).build();
    context.unwrap().worker().heartbeat(PATIENCE, PATIENCE * 2)
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// An endpoint whose driver is a task that runs only in `block_on`, and so cuts few bursts short.
fn connect(to: &Address) -> (Runtime, Endpoint) {
    let runtime = runtime();
    let endpoint = runtime.block_on(async { builder().build()?.connect_to(to).await });
    (runtime, endpoint.unwrap())
}

/// Sends numbers from `next` on until some are in a batch, and returns the lock.
fn hold_a_batch<'a>(endpoint: &'a Endpoint, next: &mut u32) -> Guard<'a> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        endpoint
            .send(ID, next.to_le_bytes().to_vec())
            .wait()
            .unwrap();
        *next += 1;
        let state = endpoint.lock();
        if !state.connections[endpoint.connection]
            .burst
            .batch
            .is_empty()
        {
            return state;
        }
        assert!(Instant::now() < deadline, "no burst has begun");
    }
}

#[track_caller]
fn expect(worker: &Worker, numbers: std::ops::Range<u32>) {
    for number in numbers {
        let message = worker.receive(ID).timeout(PATIENCE).wait().unwrap();
        assert_eq!(message.data(), number.to_le_bytes());
    }
}

#[test]
fn every_kind_and_size_of_message_keeps_its_bytes_and_its_place_in_a_burst() {
    let server = builder().build().unwrap();
    let (_runtime, endpoint) = connect(&server.address().unwrap());
    let mut next = 0;
    for (header, len) in [
        (0, 0),
        (30, 30),
        (31, 8),
        (255, 255),
        (256, 1),
        (1, 256),
        (0, 1 << 20),
    ] {
        let (header, data) = (pattern::bytes(1, header), pattern::bytes(2, len));
        let mut sends = Vec::new();
        for id in [Some(ID), Some(CONTROL_ID), None] {
            let first = next;
            drop(hold_a_batch(&endpoint, &mut next));
            sends.push(match id {
                Some(id) => endpoint.send_with_header(id, &header, data.clone()),
                None => endpoint.tag_send(9, data.clone()),
            });
            expect(&server, first..next);
            if let Some(id) = id {
                let message = server.receive(id).timeout(PATIENCE).wait().unwrap();
                assert!(message.header() == header && message.data() == data);
            } else {
                let tagged = server.tag_receive_vec(9).timeout(PATIENCE).wait();
                assert!(tagged.unwrap().into_buffer() == data);
            }
        }
        sends.into_iter().for_each(|it| drop(it.wait().unwrap()));
    }
}

#[test]
fn a_burst_of_many_batches_waits_for_room_in_the_peers_queue() {
    const COUNT: u32 = 5000;
    let server = builder().receive_queue(200 << 10).build().unwrap();
    let (_runtime, endpoint) = connect(&server.address().unwrap());
    let mut next = 0;
    drop(hold_a_batch(&endpoint, &mut next));
    let sends = (next..next + COUNT).map(|it| endpoint.send(ID, it.to_le_bytes().to_vec()));
    let mut sends = Vec::from_iter(sends);
    assert!(support::is_pending(sends.last_mut().unwrap()));
    expect(&server, 0..next + COUNT);
}

#[test]
fn a_batch_leaves_while_its_sender_blocks_the_runtime() {
    let server = builder().build().unwrap();
    let (runtime, endpoint) = connect(&server.address().unwrap());
    let mut next = 0;
    // The driver would take over in the end, and clear `active`. A slow machine may let it.
    eventually("a batch leaves before that", || {
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(2)).await });
        let first = next;
        hold_a_batch(&endpoint, &mut next).active = true;
        expect(&server, first..next);
        endpoint.lock().active
    });
}

#[test]
fn a_batch_leaves_before_a_flush_a_close_or_an_abort() {
    support::on_loopback(&[], || {
        for ending in ["flush", "close", "abort"] {
            let server = builder().build().unwrap();
            let (_runtime, endpoint) = connect(&server.address().unwrap());
            let (id, mut next) = (endpoint.connection, 0);
            let mut state = hold_a_batch(&endpoint, &mut next);
            let ticket = match ending {
                "flush" => state.flush(id),
                "close" => state.close(id),
                _ => {
                    state.fail_connection(id, Error::new(ErrorKind::Cancelled, "aborted"));
                    state.close(id)
                }
            };
            state.catch_up();
            let has_left = state.connections[id].burst.batch.is_empty();
            drop(state);
            assert!(has_left, "{ending}");
            expect(&server, 0..next);
            Completion::new(ticket).wait().unwrap();
        }
    });
}

#[test]
fn a_batch_leaves_when_its_process_exits() {
    support::on_loopback(&[], || {
        let server = builder().build().unwrap();
        let mut sender = support::peer("sender", &[], |parent| {
            let (_runtime, endpoint) = connect(&Address::from_bytes(&parent.recv()).unwrap());
            let mut next = 0;
            let mut state = hold_a_batch(&endpoint, &mut next);
            // Until the exit, no turn finds it.
            state.bursts.clear();
            parent.send(next.to_le_bytes());
            drop(state);
            parent.expect("exit");
            let mut state = endpoint.lock();
            state.bursts.push(endpoint.connection);
            drop(state);
            std::process::exit(0);
        });
        sender.send(server.address().unwrap().to_bytes());
        let count = u32::from_le_bytes(sender.recv().try_into().unwrap());
        sender.send("exit");
        expect(&server, 0..count);
        assert!(sender.wait().success());
    });
}

#[test]
fn a_batch_that_is_lost_ends_its_connection_and_fails_the_close() {
    let server = builder().build().unwrap();
    let (_runtime, endpoint) = connect(&server.address().unwrap());
    let state = hold_a_batch(&endpoint, &mut 0);
    let fault = Some((0, Status(UCS_ERR_NO_MEMORY)));
    state.worker().unwrap().fault.set(fault);
    drop(state);
    let error = endpoint.lost().timeout(PATIENCE).wait();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    assert_eq!(
        endpoint.close().wait().unwrap_err().kind(),
        ErrorKind::PeerLost
    );
}

#[test]
fn a_plain_peer_gets_no_batch() {
    let server = builder().build().unwrap();
    let runtime = runtime();
    let address = server.address().unwrap();
    let worker = runtime.block_on(async { builder().build() }).unwrap();
    // SAFETY: the address is whole.
    let connect = unsafe { worker.connect_to_raw(address.as_raw()) };
    let endpoint = runtime.block_on(connect).unwrap();
    for number in 0..500_u32 {
        endpoint
            .send(ID, number.to_le_bytes().to_vec())
            .wait()
            .unwrap();
        assert!(!endpoint.lock().has_batches());
    }
    expect(&server, 0..500);
}

#[test]
fn a_sender_that_pauses_between_its_messages_begins_no_burst() {
    let server = builder().build().unwrap();
    let (_runtime, endpoint) = connect(&server.address().unwrap());
    let burst = &mut endpoint.lock().connections[endpoint.connection].burst;
    let (start, micros) = (Instant::now(), Duration::from_micros);
    let mut is_dense = |at, took| burst.is_dense(start + micros(at), start + micros(at + took));
    assert!(!is_dense(0, 5));
    assert!(!is_dense(1000, 5));
    // This one was interrupted.
    assert!(!is_dense(2000, 3000));
    assert!(!is_dense(6000, 5));
    assert!(is_dense(6100, 5));
}

#[test]
fn a_malformed_batch_ends_its_connection_after_its_sound_messages() {
    let control = [0xff, 0x0f, 1, 0, 3];
    for rest in [&[7, 0, 0, 9, 1][..], &control] {
        let server = builder().build().unwrap();
        let (_runtime, endpoint) = connect(&server.address().unwrap());
        endpoint.send(ID + 1, Vec::<u8>::new()).wait().unwrap();
        let greeting = server.receive(ID + 1).timeout(PATIENCE).wait().unwrap();
        let accepted = greeting.sender().unwrap();
        let (lost, first) = (accepted.lost(), accepted.receive(ID));
        let batch = [&[7, 0, 0, 1, 42], rest].concat();
        let header = Control::Optional(BATCH_HEADER);
        endpoint
            .lock()
            .send_control(endpoint.connection, header, &batch);
        assert_eq!(first.timeout(PATIENCE).wait().unwrap().data(), [42]);
        assert_eq!(lost.timeout(PATIENCE).wait().kind(), ErrorKind::Malformed);
    }
}
