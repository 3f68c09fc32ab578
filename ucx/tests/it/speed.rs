//! What speed rests on and a test can count: allocations, and sleeping when idle.

use std::alloc::{GlobalAlloc, Layout as Shape, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use support::Probe;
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

/// Queues grow to fit the worst timing that they have met, so the steady state is the first run of
/// `round`s that needs no more.
#[track_caller]
fn assert_settles_to_no_allocation(what: &str, mut round: impl FnMut()) {
    let mut counts = Vec::with_capacity(20);
    while counts.last() != Some(&0) {
        assert!(counts.len() < 20, "{what} allocated {counts:?} times");
        let before = ALLOCATIONS.load(SeqCst);
        (0..10).for_each(|_| round());
        counts.push(ALLOCATIONS.load(SeqCst) - before);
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

/// The bound is far from the benchmark's. It tells sleeping from spinning in any build.
#[test]
fn an_idle_worker_with_many_peers_sleeps() {
    support::isolated(&[], || {
        let (owner, worker) = (Owner::start(&[]), worker());
        let _endpoints: Vec<_> = (0..64)
            .map(|index| owner.contact.connect(&worker, LINKS[index % 2]))
            .collect();
        let probes = [Probe::this(), owner.process.probe()];
        let before = probes.each_ref().map(Probe::cpu_time);
        thread::sleep(Duration::from_secs(3));
        for (probe, before) in probes.iter().zip(before) {
            let used = probe.cpu_time() - before;
            assert!(used < Duration::from_millis(150), "{used:?}");
        }
    });
}
