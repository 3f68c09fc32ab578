//! Nothing is freed while NIXL or a peer can use it, whatever is dropped and in whatever order.

use std::any::Any;
use std::cell::OnceCell;
use std::mem;

use bytes::Bytes;
use nixl::{Access, Descriptor, ErrorKind, Layout, Metadata, Pool, Wait, Window};
use support::{PATIENCE, eventually, is_mapped, is_resident};

use crate::rig::*;

#[test]
fn a_dropped_64_mib_read_frees_its_memory_only_after_the_last_byte() {
    let mut owner = Owner::start(transport(), 2048);
    let agent = builder("client", transport()).build().unwrap();
    for way in [Way::Read, Way::Pull] {
        let (peer, remote) = owner.connect(&agent);
        let (pool, freed) = witnessed(2048);
        let local = agent.register(&pool).unwrap();
        owner.process.freeze();
        drop(way.start(
            &peer,
            local.lease_all().unwrap(),
            remote.slice(0..64 << 20).unwrap(),
        ));
        drop((local, pool, remote, peer));
        catch_up(&agent);
        assert!(freed.try_recv().is_err(), "{way:?}: freed in flight");
        owner.process.resume();
        assert!(
            freed.recv_timeout(PATIENCE).unwrap() == contents(0..2048),
            "{way:?}"
        );
    }
    assert!(agent.quarantined().is_empty());
    owner.finish();
}

#[test]
fn a_transfer_that_outlasts_its_drain_is_quarantined_until_it_settles() {
    let mut owner = Owner::start(transport(), LARGE);
    for way in WAYS {
        let client = owner.client(builder("client", transport()).drain_timeout(BRIEF));
        let (pool, freed) = witnessed(LARGE);
        let local = client.agent.register(&pool).unwrap();
        owner.process.freeze();
        drop((
            way.start(&client.peer, local.lease_all().unwrap(), client.all()),
            local,
            pool,
        ));
        eventually("it is quarantined", || {
            client.agent.quarantined().bytes() == LARGE * BLOCK
        });
        catch_up(&client.agent);
        assert!(freed.try_recv().is_err(), "{way:?}: freed in flight");
        owner.process.resume();
        freed.recv_timeout(PATIENCE).unwrap();
        assert!(client.agent.quarantined().is_empty());
        // Only a write leaves the peer short of something.
        let ended = client.peer.error().map(|error| error.kind());
        assert_eq!(ended, (way == Way::Write).then_some(ErrorKind::TimedOut));
    }
    owner.finish();
}

#[test]
fn a_timed_out_transfer_keeps_its_buffer_until_the_peer_resumes_or_dies() {
    for (tls, way) in [
        (transport(), Way::Read),
        (transport(), Way::Write),
        (transport(), Way::Pull),
        (CMA, Way::Pull),
    ] {
        let (mut owner, client) = pair(tls, LARGE);
        for dies in [false, true] {
            owner.process.freeze();
            let failure = client.start(way).timeout(BRIEF).wait().unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::TimedOut);
            let failure = failure
                .try_buffer()
                .expect_err("the buffer came back in flight");
            assert_eq!(
                (
                    client.local.free_blocks(),
                    client.agent.quarantined().operations()
                ),
                (0, 1)
            );
            if dies {
                _ = owner.process.kill()
            } else {
                owner.process.resume()
            }
            let mut lease = failure.buffer().wait().unwrap();
            assert!(client.agent.quarantined().is_empty());
            lease.fill(0xEE);
            if !dies {
                // The answer follows whatever the owner had left to send.
                client.peer.import(&owner.descriptors[1]).wait().unwrap();
            }
            catch_up(&client.agent);
            assert!(
                lease.to_vec() == vec![0xEE; LARGE * BLOCK],
                "{way:?} over {tls} landed late"
            );
        }
    }
}

#[test]
fn a_forgotten_future_harms_nothing() {
    let (owner, client) = pair(transport(), LARGE);
    mem::forget(
        client
            .peer
            .read(vec![0; LARGE * BLOCK], client.all())
            .notify(b"done"),
    );
    drop(client);
    assert_eq!(owner.ask("notification"), b"done");
    owner.finish();
}

#[test]
fn handles_can_be_dropped_in_any_order_with_transfers_in_flight() {
    let owner = Owner::start(transport(), 256);
    for seed in 0..12 {
        let agent = builder("client", transport()).build().unwrap();
        let ((peer, remote), (pool, freed)) = (owner.connect(&agent), witnessed(256));
        let local = agent.register(&pool).unwrap();
        let ids = |quarter: u32| Vec::from_iter(quarter * 64..quarter * 64 + 64);
        let sides = |quarter| {
            (
                local.lease(&ids(quarter)).unwrap(),
                remote.blocks(&ids(quarter)).unwrap(),
            )
        };
        let [first, second, third, fourth] = [0, 1, 2, 3].map(sides);
        let mut handles: Vec<Box<dyn Any>> = vec![
            Box::new(peer.read(first.0, first.1)),
            Box::new(peer.pull(second.0, second.1)),
            Box::new(peer.prepare_read(third.0, third.1).unwrap().post()),
            Box::new(peer.prepare_read(fourth.0, fourth.1).unwrap()),
            Box::new(peer.read(vec![0; 64 * BLOCK], remote.blocks(&ids(0)).unwrap())),
            Box::new(local.export(Access::Read).unwrap()),
            Box::new(peer.lost()),
            Box::new(agent.notifications()),
        ];
        handles.extend::<[Box<dyn Any>; 5]>([
            Box::new(local),
            Box::new(pool),
            Box::new(remote),
            Box::new(peer),
            Box::new(agent),
        ]);
        fastrand::Rng::with_seed(seed).shuffle(&mut handles);
        drop(handles);
        assert!(
            freed.recv_timeout(PATIENCE).unwrap()[..192 * BLOCK] == contents(0..192),
            "seed {seed}"
        );
    }
    owner.finish();
}

#[test]
fn a_transfer_outlives_the_runtime_that_awaited_it() {
    let (mut owner, client) = pair(transport(), LARGE);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .build()
        .unwrap();
    owner.process.freeze();
    runtime.spawn(client.start(Way::Read));
    // Its one thread polls the tasks in order.
    runtime.spawn(async {}).wait().unwrap();
    drop(runtime);
    catch_up(&client.agent);
    assert_eq!(client.local.free_blocks(), 0);
    owner.process.resume();
    eventually("the lease is back", || client.local.free_blocks() == LARGE);
    assert!(client.local.lease_all().unwrap().to_vec() == contents(0..LARGE as u32));
}

#[test]
fn shutting_down_stops_transfers_to_a_frozen_peer_and_returns_their_buffers() {
    for way in WAYS {
        let (mut owner, client) = pair(transport(), LARGE);
        owner.process.freeze();
        let transfer = client.start(way);
        assert_eq!(
            kind(client.agent.shutdown(BRIEF).wait()),
            ErrorKind::TimedOut
        );
        let failure = transfer.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Cancelled);
        drop(failure.try_buffer().unwrap());
        assert!(client.agent.quarantined().is_empty());
        let late = client.start(way).notify(b"").wait().unwrap_err();
        assert_eq!(late.kind(), ErrorKind::Closed);
        assert_eq!(
            kind(
                client.agent.register(
                    &late
                        .try_buffer()
                        .map(|_| Pool::new(Layout::paged(1, 1)).unwrap())
                        .unwrap()
                )
            ),
            ErrorKind::Closed
        );
        client.agent.shutdown(PATIENCE).wait().unwrap();
    }
}

/// `cma` needs nothing of the process that it writes.
#[test]
fn a_pull_that_a_neighbour_may_still_write_is_never_freed() {
    let mut owner = Owner::start(CMA, 4);
    let agent = builder("client", CMA).build().unwrap();
    let ((peer, remote), (pool, freed)) = (owner.connect(&agent), witnessed(4));
    let local = agent.register(&pool).unwrap();
    owner.process.freeze();
    let pull = peer.pull(
        local.lease_all().unwrap(),
        remote.slice(0..4 * BLOCK).unwrap(),
    );
    assert_eq!(kind(agent.shutdown(BRIEF).wait()), ErrorKind::TimedOut);
    assert!(pull.wait().unwrap_err().buffer().wait().is_none());
    // The agent has been destroyed, so a free would happen within this drop.
    drop((local, pool, remote, peer, agent));
    owner.process.resume();
    owner.finish();
    assert!(freed.try_recv().is_err());
}

#[test]
fn a_pool_whose_holder_never_acknowledges_keeps_its_range_and_loses_its_pages() {
    support::isolated(&[], || {
        let agent = builder("owner", CMA).build().unwrap();
        let local = exposed(&agent, 4);
        let (start, export) = (address(&local), local.export(Access::ReadWrite).unwrap());
        let mut holder = holder(&agent, &export, CMA);
        holder.freeze();
        drop((local, export));
        assert_eq!(kind(agent.shutdown(BRIEF).wait()), ErrorKind::TimedOut);
        assert!(is_mapped(start) && !is_resident(start));
    });
}

#[test]
fn a_buffer_whose_owner_panics_when_dropped_leaves_the_agent_running() {
    struct Bomb(Vec<u8>);
    impl AsRef<[u8]> for Bomb {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("this panic is the test's own");
        }
    }
    let (mut owner, client) = pair(transport(), 4);
    owner.process.freeze();
    drop(
        client
            .peer
            .write(Bytes::from_owner(Bomb(contents(0..4))), client.all())
            .notify(b"sent"),
    );
    owner.process.resume();
    assert_eq!(owner.ask("notification"), b"sent");
    assert!(client.start(Way::Read).wait().unwrap().to_vec() == contents(0..4));
}

/// NIXL has a thread-local table, which is destroyed before any local that was made earlier.
#[test]
fn a_thread_locals_destructor_can_use_a_peer() {
    struct Farewell(nixl::Peer, nixl::RemoteBlocks);
    impl Drop for Farewell {
        fn drop(&mut self) {
            for _ in 0..10 {
                self.0.write(vec![7; BLOCK], self.1.clone()).wait().unwrap();
            }
            self.0.notify("farewell").wait().unwrap();
        }
    }
    thread_local!(static LAST: OnceCell<Farewell> = const { OnceCell::new() });
    support::isolated(POISONED_HEAP, || {
        let (owner, client) = pair(CMA, 1);
        let farewell = Farewell(client.peer.clone(), client.all());
        let thread = std::thread::spawn(move || {
            LAST.with(|last| _ = last.set(farewell));
            // Preparing calls NIXL on this thread for certain.
            let lease = client.local.lease_all().unwrap();
            client.peer.prepare_read(lease, client.all()).unwrap();
        });
        thread.join().unwrap();
        assert_eq!(owner.ask("notification"), b"farewell");
    });
}

/// `cma` reads such a range as zeros, and a mapping shows what the owner writes next. The reader must
/// be stopped between UCX's look at its sockets and the copy, which takes a few tries.
#[test]
fn a_late_read_of_a_pool_that_has_lost_its_pages_is_no_success() {
    let mut reader = support::peer("reader", &[], |parent| {
        let agent = builder("reader", CMA).build().unwrap();
        let local = exposed(&agent, 1);
        while let Ok(metadata) = Metadata::from_bytes(&parent.recv()) {
            let descriptor = Descriptor::from_bytes(&parent.recv()).unwrap();
            let peer = agent.connect(&metadata).wait().unwrap();
            let mut key = peer.import(&descriptor).wait().unwrap();
            if parent.recv() == [0] {
                // SAFETY: the owner is the test's own process.
                key = unsafe { key.allow_emulated_reads() };
            }
            let (mut lease, mut bytes) = (local.lease_all().unwrap(), [1; 8]);
            lease.set_window(Window::all().bytes(0..8)).unwrap();
            let mut prepared = peer.prepare_read(lease, key.slice(0..8).unwrap()).unwrap();
            parent.send("reading");
            while bytes == [1; 8]
                && let Ok(read) = prepared.post().wait()
            {
                read.buffer().read(0, &mut bytes).unwrap();
                prepared = read;
            }
            eventually("the lease is back", || {
                bytes != [1; 8] || local.free_blocks() == 1
            });
            parent.send(bytes);
        }
    });
    for is_direct in (0..16).map(|round| round >= 12) {
        let owner = builder("owner", CMA).build().unwrap();
        let source = exposed(&owner, 1);
        source.lease_all().unwrap().fill(1);
        let export = source.export(Access::Read).unwrap();
        reader.send(owner.metadata().unwrap().to_bytes());
        reader.send(export.descriptor().to_bytes());
        reader.send([u8::from(is_direct)]);
        reader.expect("reading");
        std::thread::sleep(BRIEF / 30);
        reader.freeze();
        let shutdown = owner.shutdown(std::time::Duration::ZERO);
        let kept = is_direct.then(|| source.lease_all().unwrap());
        drop((source, export));
        assert_eq!(kind(shutdown.wait()), ErrorKind::TimedOut);
        kept.into_iter().for_each(|mut lease| lease.fill(2));
        reader.resume();
        assert_eq!(reader.recv(), [1; 8]);
    }
}
