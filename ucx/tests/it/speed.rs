//! What speed rests on and a test can check: allocations, shortcuts, and sleeping when idle.

use std::alloc::{GlobalAlloc, Layout as Shape, System};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;

use support::{PATIENCE, Probe, pattern};
use ucx::*;

use crate::common::*;

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
/// Requests for exactly this many bytes fail.
static REFUSED: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on to the system's allocator, or reports failure.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, shape: Shape) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        if shape.size() == REFUSED.load(SeqCst) {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(shape) }
    }

    unsafe fn alloc_zeroed(&self, shape: Shape) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(shape) }
    }

    unsafe fn dealloc(&self, start: *mut u8, shape: Shape) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, shape) }
    }
}

/// Queues grow to fit the worst timing that they have met, so a few rounds may allocate. The steady
/// state is a long run of rounds that do not.
#[track_caller]
fn assert_settles_to_no_allocation(what: &str, mut round: impl FnMut()) {
    // A round takes up to a second in an emulated guest.
    let run = if support::on_verbs() { 10 } else { 100 };
    let (mut clean, mut growths) = (0, 0);
    while clean < run {
        let before = ALLOCATIONS.load(SeqCst);
        round();
        clean += 1;
        if ALLOCATIONS.load(SeqCst) != before {
            (clean, growths) = (0, growths + 1);
            assert!(growths < 32, "{what} keeps allocating");
        }
    }
}

/// Both sides are in the process, so the owner's allocations count too.
#[test]
fn steady_state_operations_allocate_nothing() {
    support::isolated(&[], || {
        let (client, server) = (worker(), worker());
        let (endpoint, accepted) = pair(&client, &server);
        let layout = Layout::paged(2048, 4096);
        let theirs = server.register(&Pool::exposed(layout).unwrap()).unwrap();
        let ours = client.register(&Pool::new(layout).unwrap()).unwrap();
        let export = theirs.export(Access::ReadWrite).unwrap();
        for count in [1, 1024] {
            let ids: Vec<_> = (0..count).map(|index| index * 2).collect();
            let mut lease = ours.lease(&ids).ok();
            for path in PATHS {
                let remote = endpoint
                    .import(export.descriptor())
                    .path(path)
                    .wait()
                    .unwrap();
                let blocks = remote.blocks(&ids).unwrap();
                assert_settles_to_no_allocation(&format!("{count} blocks, {path}"), || {
                    let got = endpoint
                        .get(lease.take().unwrap(), blocks.clone())
                        .wait()
                        .unwrap();
                    lease = Some(endpoint.put(got, blocks.clone()).wait().unwrap());
                    endpoint.flush().wait().unwrap();
                });
            }
            let mut target = theirs.lease(&ids).ok();
            assert_settles_to_no_allocation(&format!("a message of {count} blocks"), || {
                let send = endpoint.send(7, lease.take().unwrap());
                let message = accepted
                    .receive_into(7, target.take().unwrap())
                    .wait()
                    .unwrap();
                (lease, target) = (Some(send.wait().unwrap()), Some(message.into_buffer()));
            });
        }
        let mut word = Some(vec![0; 8]);
        assert_settles_to_no_allocation("a short message", || {
            word = Some(endpoint.send(7, word.take().unwrap()).wait().unwrap());
            accepted.receive(7).wait().unwrap();
        });
    });
}

#[test]
fn tags_streams_atomics_and_fences_allocate_nothing() {
    support::isolated(&[], || {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};

        let (client, server) = (worker(), worker());
        let (endpoint, accepted) = pair(&client, &server);
        for len in [8, 1 << 20] {
            let mut buffers = Some((vec![0; len], vec![0; len]));
            assert_settles_to_no_allocation(&format!("a tag of {len} bytes"), || {
                let (source, target) = buffers.take().unwrap();
                let receive = accepted.tag_receive(1, target);
                let source = endpoint.tag_send(1, source).wait().unwrap();
                buffers = Some((source, receive.wait().unwrap().into_buffer()));
            });
        }
        let (mut writer, mut reader) = (endpoint.stream().unwrap(), accepted.stream().unwrap());
        assert_settles_to_no_allocation("a stream", || {
            writer.write_all(&[0; 30_000]).wait().unwrap();
            reader.read_exact(&mut [0; 30_000]).wait().unwrap();
        });
        let pool = server.register(&Pool::exposed(layered()).unwrap()).unwrap();
        let export = pool.export(Access::ReadWrite).unwrap();
        for path in PATHS {
            let remote = endpoint.import(export.descriptor()).path(path).wait();
            let word = remote.unwrap().slice(0..8).unwrap();
            assert_settles_to_no_allocation(&format!("fenced atomics, {path}"), || {
                let first = endpoint.atomic(&word, Atomic::Add(1_u64));
                endpoint.fence().unwrap();
                let second = endpoint.atomic(&word, Atomic::Add(1_u64)).wait().unwrap();
                assert_eq!(first.wait().unwrap() + 1, second);
            });
        }
    });
}

#[test]
fn a_failed_allocation_fails_one_receive_and_keeps_the_message() {
    support::isolated(&[], || {
        let (sender, receiver) = pair(&worker(), &worker());
        let len = (8 << 20) + 13;
        let send = sender.send(7, vec![3; len]);
        REFUSED.store(len, SeqCst);
        assert_eq!(kind(receiver.receive(7).wait()), ErrorKind::OutOfMemory);
        REFUSED.store(0, SeqCst);
        assert!(receiver.receive(7).wait().unwrap().data() == send.wait().unwrap());
    });
}

/// With busy polling, the latest receive has no entry in the table until it needs one.
#[test]
fn a_busy_receive_keeps_its_place_and_its_message() {
    let busy = builder().busy_poll(true).build().unwrap();
    let (sender, receiver) = pair(&worker(), &busy);
    let send = |byte| drop(sender.send(7, vec![byte]));
    let byte = |receive: Receive| receive.timeout(PATIENCE).wait().unwrap().data()[0];

    let line = [busy.receive(7), receiver.receive(7), receiver.receive(7)];
    (1..=3).for_each(send);
    assert_eq!(line.map(byte), [3, 1, 2]);
    let line = [receiver.receive(7), busy.receive(7)];
    (1..=2).for_each(send);
    assert_eq!(line.map(byte), [1, 2]);

    let (marker, dropped) = (receiver.receive(8), receiver.receive(7));
    (4..=5).for_each(send);
    drop(sender.send(8, vec![0]));
    marker.timeout(PATIENCE).wait().unwrap();
    drop(dropped);
    assert_eq!([(); 2].map(|()| byte(receiver.receive(7))), [4, 5]);

    let taken = receiver.receive(7);
    send(6);
    assert_eq!(taken.wait().unwrap().data(), [6]);

    let unpolled = receiver.receive(7);
    let large = sender.send(7, pattern::bytes(5, 4 << 20));
    let large = large.timeout(PATIENCE).wait().unwrap();
    assert!(unpolled.wait().unwrap().data() == large);
}

#[test]
fn a_busy_receive_ends_in_every_way_that_another_does() {
    let busy = builder().busy_poll(true).build().unwrap();
    let (sender, receiver) = pair(&worker(), &busy);
    let late = receiver.receive(7).timeout(BRIEF);
    assert_eq!(kind(late.wait()), ErrorKind::TimedOut);
    let cancelled = receiver.receive(7);
    cancelled.cancel();
    assert_eq!(kind(cancelled.wait()), ErrorKind::Cancelled);
    let lost = receiver.receive(7);
    drop(sender);
    assert_eq!(kind(lost.wait()), ErrorKind::PeerLost);

    let (_sender, receiver) = pair(&worker(), &busy);
    let closed = receiver.receive(7);
    drop(receiver);
    assert_eq!(kind(closed.wait()), ErrorKind::Closed);
    let stopped = busy.receive(7);
    busy.shutdown(PATIENCE).wait().unwrap();
    assert_eq!(kind(stopped.wait()), ErrorKind::Closed);
}

/// Native puts over TCP share their flushes.
#[test]
fn no_put_of_a_burst_resolves_before_it_has_landed() {
    support::on_loopback(&[], || {
        // UCX then emulates a put, which ends before it has landed.
        let context = context_builder().devices(["lo"]).set("TCP_PUT_ENABLE", "n");
        let worker = context.build().unwrap().worker();
        let worker = worker.heartbeat(Duration::from_secs(1), PATIENCE);
        let (mut owner, worker) = (Owner::start(&[]), worker.build().unwrap());
        let (endpoint, remote) = owner.contact.open(&worker, Link::Socket, Path::Native);
        let burst = |round: u8| -> Vec<_> {
            let put = |index| endpoint.put(vec![round; 8], remote.slice(index..index + 8).unwrap());
            (0..256).step_by(8).map(put).collect()
        };
        for round in 0..3 {
            owner.process.freeze();
            let mut puts = burst(round);
            // Whichever puts make the flushes, some of them fail while others wait for those.
            let called_off = puts.iter().skip(round.into()).step_by(3);
            let called_off = called_off.inspect(|put| put.cancel()).count();
            catch_up(&worker);
            let mut context = std::task::Context::from_waker(std::task::Waker::noop());
            puts.retain_mut(|put| match Pin::new(put).poll(&mut context) {
                Poll::Ready(result) => kind(result) != ErrorKind::Cancelled,
                Poll::Pending => true,
            });
            assert_eq!(puts.len(), 32 - called_off);
            owner.process.resume();
            for put in puts {
                put.timeout(PATIENCE).wait().unwrap();
            }
            endpoint.flush().wait().unwrap();
            assert_eq!(owner.ask("bytes")[..256], [round; 256]);
        }
        owner.process.freeze();
        let puts = burst(9);
        owner.process.kill();
        for put in puts {
            assert_eq!(kind(put.timeout(PATIENCE).wait()), ErrorKind::PeerLost);
        }
    });
}

/// Each peer costs a ping and a pong a second. Polling would wake it a thousand times.
#[test]
fn an_idle_worker_with_many_peers_sleeps() {
    support::on_loopback(&[], || {
        let (owner, worker) = (Owner::start(&[]), worker());
        let _endpoints: Vec<_> = (0..64)
            .map(|index| owner.contact.connect(&worker, LINKS[index % 2]))
            .collect();
        Probe::this().assert_idle(400);
        owner.process.probe().assert_idle(400);
    });
}
