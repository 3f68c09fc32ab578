//! What an agent costs the process that has it.

use std::alloc::{GlobalAlloc, System};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, mem, ptr, thread};

use nixl::{Agent, Backend, ErrorKind, Wait};
use support::{Probe, eventually};

use crate::rig::*;

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: std::alloc::Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: std::alloc::Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// NIXL's own allocations, in C++, are not counted.
#[test]
fn steady_transfers_allocate_nothing_on_any_thread() {
    support::isolated(&[], || {
        for (tls, blocks) in [(CMA, 1), (transport(), 1), (CMA, 300), (transport(), 300)] {
            let (_owner, client) = pair(tls, 600);
            let ids = Vec::from_iter((0..blocks).map(|index| 599 - 2 * index));
            let (mut lease, remote) = (
                Some(client.local.lease(&ids).unwrap()),
                client.remote.blocks(&ids).unwrap(),
            );
            let mut round = || {
                let before = ALLOCATIONS.load(Relaxed);
                for way in WAYS.into_iter().cycle().take(15) {
                    let transfer = way.start(&client.peer, lease.take().unwrap(), remote.clone());
                    lease = Some(transfer.timeout(support::PATIENCE).wait().unwrap());
                }
                ALLOCATIONS.load(Relaxed) - before
            };
            // Queues grow to their working size first, each when timing first sends work through it.
            let counts = [(); 6].map(|()| round());
            assert!(
                counts.iter().filter(|&&count| count == 0).count() >= 2,
                "{blocks} over {tls}: {counts:?}"
            );
            drop(client.agent.shutdown(Duration::ZERO).wait());
        }
    });
}

#[test]
fn an_idle_agent_with_64_peers_sleeps() {
    support::on_loopback(&[], || {
        let server = support::peer("server", &[], |parent| {
            let agent = Agent::builder("server").build().unwrap();
            parent.send(agent.metadata().unwrap().to_bytes());
            parent.recv();
        });
        let metadata = server.recv();
        let crowd = support::peer("crowd", &[], |parent| {
            let metadata = nixl::Metadata::from_bytes(&parent.recv()).unwrap();
            let connect = |_| {
                Agent::builder("one of many")
                    .set("TLS", transport())
                    .build()
                    .unwrap()
                    .connect(&metadata)
                    .wait()
                    .unwrap()
            };
            let _peers = Vec::from_iter((0..64).map(connect));
            parent.send("connected");
            parent.recv();
        });
        crowd.send(metadata);
        crowd.expect("connected");
        // Each peer costs a heartbeat a second. On a host with RDMA it also polls, 250 times.
        let polls = fs::exists("/dev/infiniband").unwrap();
        server.probe().assert_idle(if polls { 800 } else { 250 });
    });
}

#[test]
fn an_agent_leaves_signals_alone_and_nothing_behind() {
    support::isolated(&[], || {
        let handlers = || {
            Vec::from_iter((1..32).map(|signal| {
                // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
                unsafe {
                    let mut action: libc::sigaction = mem::zeroed();
                    libc::sigaction(signal, ptr::null(), &mut action);
                    action.sa_sigaction
                }
            }))
        };
        let (before, probe) = (handlers(), Probe::this());
        builder("first", CMA)
            .build()
            .unwrap()
            .shutdown(support::PATIENCE)
            .wait()
            .unwrap();
        assert_eq!(handlers(), before);
        eventually("its thread has ended", || !has_agent_thread());
        let (descriptors, threads) = (probe.at_rest().descriptors(), probe.threads());
        (0..3).for_each(|_| drop(builder("next", CMA).build().unwrap()));
        eventually("nothing is left", || {
            probe.descriptors() <= descriptors && probe.threads() <= threads
        });
    });
}

fn has_agent_thread() -> bool {
    let mut tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks.any(|task| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.trim() == "nixl-agent")
    })
}

/// With no UCX backend, every new descriptor is the crate's own.
#[test]
fn our_descriptors_are_close_on_exec() {
    support::isolated(&[], || {
        // SAFETY: the call only reads a descriptor's flags, and fails for one that is not open.
        let flags = |fd| unsafe { libc::fcntl(fd, libc::F_GETFD) };
        let inherited = || Vec::from_iter((0..1024).filter(|&fd| flags(fd) == 0));
        let (before, count) = (inherited(), Probe::this().descriptors());
        let _agent = Agent::builder("files")
            .backend(Backend::new("POSIX"))
            .build()
            .unwrap();
        assert!(Probe::this().descriptors() > count);
        assert_eq!(inherited(), before);
    });
}

#[test]
fn a_process_exits_cleanly_while_its_agents_are_busy() {
    /// Registered first, so it runs after NIXL's globals have been destroyed.
    extern "C" fn linger() {
        thread::sleep(BRIEF);
    }
    for _ in 0..3 {
        support::isolated(&[], || {
            // SAFETY: the handler only sleeps.
            unsafe { libc::atexit(linger) };
            let [a, b] =
                ["a", "b"].map(|name| builder(name, transport()).busy_poll(true).build().unwrap());
            let export = exposed(&a, 256).export(nixl::Access::ReadWrite).unwrap();
            let peer = b.connect(&a.metadata().unwrap()).wait().unwrap();
            let blocks = peer
                .import(export.descriptor())
                .wait()
                .unwrap()
                .slice(0..256 * BLOCK)
                .unwrap();
            let bytes = bytes::Bytes::from(vec![1; 256 * BLOCK]);
            (0..200).for_each(|_| drop(peer.write(bytes.clone(), blocks.clone())));
            mem::forget((export, peer));
            drop(builder("ending", transport()).build().unwrap());
        });
    }
}

#[test]
fn bad_settings_are_refused() {
    let refusal = |builder: nixl::AgentBuilder| kind(builder.build());
    for name in ["", "a\0b", &"n".repeat(256)] {
        assert_eq!(refusal(builder(name, CMA)), ErrorKind::InvalidInput);
    }
    assert_eq!(refusal(builder("a", "tcp,cma")), ErrorKind::InvalidInput);
    assert_eq!(
        refusal(builder("a", CMA).heartbeat(Duration::from_nanos(1), BRIEF)),
        ErrorKind::InvalidInput
    );
    let unknown = builder("a", CMA).backend(Backend::new("NO_SUCH"));
    let error = unknown.build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    support::provokes_row("NIXL has no plugin", error);
    let careless = Backend::new("UCX").parameter("ucx_error_handling_mode", "none");
    assert_eq!(
        refusal(builder("a", CMA).backend(careless)),
        ErrorKind::Unsupported
    );
    let patient = builder("a", CMA)
        .heartbeat(Duration::MAX, Duration::MAX)
        .drain_timeout(Duration::MAX)
        .build()
        .unwrap();
    let peer = patient
        .connect(&patient.metadata().unwrap())
        .timeout(Duration::MAX)
        .wait()
        .unwrap();
    peer.close().wait().unwrap();
    patient.shutdown(Duration::MAX).wait().unwrap();
}

#[test]
fn a_blocking_call_within_with_raw_is_refused() {
    let agent = builder("a", transport()).build().unwrap();
    let inside = agent.with_raw(|raw| (raw == agent.as_raw(), kind(agent.plugins())));
    assert_eq!(inside.unwrap(), (true, ErrorKind::Busy));
    agent.plugins().unwrap();
}

#[test]
fn callers_that_never_stop_locking_an_agent_do_not_starve_its_thread() {
    let (_owner, client) = pair(transport(), 1);
    let (calls, timer) = (AtomicUsize::new(0), Mutex::new(None));
    let done = AtomicBool::new(false);
    // The callers start the timer and watch it, so only their own calls count against it.
    let call = || {
        let hold = |_| thread::sleep(Duration::from_millis(2));
        client.agent.with_raw(hold).unwrap();
        let mut timer = timer.lock().unwrap();
        if calls.fetch_add(1, Relaxed) > 8 && !done.load(Relaxed) {
            let timer = timer.get_or_insert_with(|| client.peer.lost().timeout(Duration::ZERO));
            done.store(!is_pending(timer), Relaxed);
        }
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while !done.load(Relaxed) && calls.load(Relaxed) < 500 {
                    call();
                }
            });
        }
    });
    assert!(done.load(Relaxed) && client.peer.error().is_none());
}
