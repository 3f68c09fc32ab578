//! Peers that die, freeze and restart.

use std::sync::Barrier;
use std::thread;

use support::{PATIENCE, eventually, pattern};
use ucx::*;

use crate::common::*;

fn hasty() -> Worker {
    builder().heartbeat(BRIEF, BRIEF * 20).build().unwrap()
}

#[test]
fn a_killed_peer_is_noticed_while_idle_and_its_keys_give_a_typed_error() {
    for (link, path) in cases(&PATHS) {
        let mut owner = Owner::start(&[("BLOCKS", "4")]);
        let (endpoint, remote) = owner.contact.open(&worker(), link, path);
        let (lost, receive) = (endpoint.lost(), endpoint.receive(7));
        owner.process.kill();
        let first = lost.timeout(PATIENCE).wait();
        assert_eq!(first.kind(), ErrorKind::PeerLost);
        let range = |len| remote.slice(0..len).unwrap();
        let later: [Error; 7] = [
            receive.wait().unwrap_err(),
            endpoint
                .import(&owner.contact.descriptor)
                .wait()
                .unwrap_err(),
            endpoint
                .get(vec![0; 8], range(8))
                .wait()
                .unwrap_err()
                .into(),
            endpoint
                .put(vec![0; 8], range(8))
                .wait()
                .unwrap_err()
                .into(),
            endpoint
                .put(vec![0; 0], range(0))
                .wait()
                .unwrap_err()
                .into(),
            endpoint.send(7, vec![0]).wait().unwrap_err().into(),
            endpoint.flush().wait().unwrap_err(),
        ];
        assert!(
            later
                .iter()
                .all(|error| error.to_string() == first.to_string()),
            "{later:?}"
        );
        endpoint.close().wait().unwrap();
    }
}

#[test]
fn a_key_granted_before_the_endpoint_ended_is_not_unpacked_after() {
    for (link, killed) in LINKS
        .into_iter()
        .flat_map(|link| [(link, false), (link, true)])
    {
        let mut owner = Owner::start(&[("BLOCKS", "4")]);
        let endpoint = owner.contact.connect(&worker(), link);
        let import = endpoint
            .import(&owner.contact.descriptor)
            .path(Path::Native);
        endpoint.send(ECHO, vec![0]).wait().unwrap();
        endpoint.receive(ECHO).wait().unwrap();
        let expected = if killed {
            owner.process.kill();
            endpoint.lost().wait().kind()
        } else {
            endpoint.close().wait().unwrap();
            ErrorKind::Closed
        };
        assert_eq!(kind(import.wait()), expected);
    }
}

#[test]
fn key_unpack_races_with_close_in_both_orders() {
    let (server, worker) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    let regions = server.export.raw_regions().unwrap();
    for round in 0..40 {
        let endpoint = server.contact.connect(&worker, LINKS[round % 2]);
        // SAFETY: the keys are the peer's, for this layout.
        let unpack =
            || unsafe { endpoint.import_raw(*server.pool.layout(), Access::Read, &regions) };
        let (before, start) = (unpack().unwrap(), Barrier::new(2));
        thread::scope(|scope| {
            scope.spawn(|| {
                start.wait();
                endpoint.close().wait().unwrap();
            });
            start.wait();
            eventually("unpacking is refused", || {
                (0..50).any(|_| unpack().is_err())
            });
        });
        assert_eq!(kind(unpack()), ErrorKind::Closed);
        assert_eq!(
            kind(endpoint.get(vec![0], before.slice(0..1).unwrap()).wait()),
            ErrorKind::Closed
        );
    }
}

#[test]
fn handles_of_a_restarted_peer_are_stale_and_a_new_connection_works() {
    let worker = worker();
    for (link, path) in cases(&PATHS) {
        let mut old = Owner::start(&[("BLOCKS", "4")]);
        let (old_endpoint, old_key) = old.contact.open(&worker, link, path);
        old.process.kill();
        old_endpoint.lost().wait();
        assert_eq!(kind(old_endpoint.estimate(64)), ErrorKind::PeerLost);
        let new = Owner::start(&[("BLOCKS", "4")]);
        let (endpoint, new_key) = new.contact.open(&worker, link, path);
        let error = endpoint.import(&old.contact.descriptor).wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Stale);
        support::provokes_row("an earlier life of this peer", error);
        let failure = endpoint
            .get(vec![0; 64], old_key.slice(0..64).unwrap())
            .wait()
            .unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Stale);
        let again = endpoint.get(failure.try_buffer().unwrap(), new_key.slice(0..64).unwrap());
        pattern::check(SEED, &again.wait().unwrap());
    }
}

#[test]
fn connecting_to_the_address_of_a_dead_worker_fails() {
    support::in_network_namespace(&[], || {
        let (mut owner, worker) = (Owner::start(&[("BLOCKS", "4")]), worker());
        owner.process.kill();
        assert_eq!(
            kind(worker.connect_to(&owner.contact.address).wait()),
            ErrorKind::PeerLost
        );
        worker.shutdown(PATIENCE).wait().unwrap();
    });
}

#[test]
fn a_failed_transfer_is_reissued_on_a_new_endpoint() {
    let (spare, worker) = (Owner::start(&[]), worker());
    let local = worker
        .register(&Pool::new(Layout::paged(256, BLOCK)).unwrap())
        .unwrap();
    for (link, path) in cases(&TCP_PATHS) {
        let mut owner = Owner::start(&[]);
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        owner.process.freeze();
        let mut lease = local.lease_all().unwrap();
        lease.fill(0);
        let get = endpoint.get(lease, remote.slice(0..256 * BLOCK).unwrap());
        drop(remote);
        owner.process.kill();
        let failure = get.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost);
        let lease = failure.buffer().wait().unwrap();
        let (endpoint, remote) = spare.contact.open(&worker, link, path);
        let lease = endpoint
            .get(lease, remote.slice(0..256 * BLOCK).unwrap())
            .wait()
            .unwrap();
        pattern::check(SEED, &lease.to_vec());
    }
}

#[test]
fn what_is_sent_to_a_peer_that_dies_never_succeeds() {
    let worker = worker();
    let local = worker
        .register(&Pool::new(Layout::paged(512, BLOCK)).unwrap())
        .unwrap();
    for (link, path) in cases(stalling_paths()) {
        let mut owner = Owner::start(&[]);
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        owner.process.freeze();
        // The first fits the socket, so only its flush is left when the peer dies.
        let small = endpoint.put(vec![0; 64], remote.slice(0..64).unwrap());
        let ids: Vec<_> = (0..512).collect();
        let large = endpoint.put(
            local.lease(&ids[..256]).unwrap(),
            remote.blocks(&ids[..256]).unwrap(),
        );
        let (send, flush) = (
            endpoint.send(7, local.lease(&ids[256..]).unwrap()),
            endpoint.flush(),
        );
        catch_up(&worker);
        owner.process.kill();
        let kinds = [
            kind(small.wait()),
            kind(large.wait()),
            kind(send.wait()),
            kind(flush.wait()),
        ];
        assert_eq!(kinds, [ErrorKind::PeerLost; 4]);
        eventually("the leases are back", || local.free_blocks() == 512);
    }
}

#[test]
fn heartbeats_find_a_frozen_peer_and_spare_a_quiet_one() {
    let (mut frozen, quiet, worker) = (Owner::start(&[]), Owner::start(&[]), hasty());
    let connect = |owner: &Owner| LINKS.map(|link| owner.contact.connect(&worker, link));
    let (to_quiet, to_frozen) = (connect(&quiet), connect(&frozen));
    frozen.process.freeze();
    for endpoint in to_frozen {
        let error = endpoint.lost().timeout(PATIENCE).wait();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        support::provokes_row("has not answered heartbeats", error);
    }
    // These are older, so they have been quiet for longer than the limit too.
    for endpoint in to_quiet {
        endpoint.send(ECHO, vec![0]).wait().unwrap();
        endpoint.receive(ECHO).wait().unwrap();
    }
}

#[test]
fn a_process_that_was_frozen_does_not_blame_its_peers() {
    // This peer never pings, so the sleeper wakes to silence.
    let quiet = builder().heartbeat(PATIENCE, PATIENCE * 2).build().unwrap();
    let owner = Server::new(quiet, Layout::paged(1, 8));
    let mut sleeper = support::peer("sleeper", &[], |parent| {
        let worker = builder().heartbeat(BRIEF * 10, BRIEF * 20).build().unwrap();
        let endpoint = Contact::receive(|| parent.recv()).connect(&worker, Link::Socket);
        // The timers take note of the greeting, which would otherwise excuse the silence.
        catch_up(&worker);
        parent.send("connected");
        parent.recv();
        catch_up(&worker);
        assert!(endpoint.error().is_none());
    });
    owner.contact.send(|bytes| sleeper.send(bytes));
    sleeper.expect("connected");
    sleeper.freeze();
    thread::sleep(BRIEF * 25);
    sleeper.resume();
    sleeper.send("go on");
    sleeper.join();
}

#[test]
fn giving_up_on_a_frozen_peer_with_a_full_socket_stalls_no_other() {
    let healthy = Owner::start(&[]);
    let endings = cases(&TCP_PATHS).flat_map(|case| [(case, true), (case, false)]);
    for ((link, path), resume) in endings {
        let mut owner = Owner::start(LARGE);
        let worker = builder().drain_timeout(BRIEF).build().unwrap();
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        let other = healthy.contact.connect(&worker, link);
        owner.process.freeze();
        let put = endpoint.put(vec![0; LARGE_BYTES], remote.slice(0..LARGE_BYTES).unwrap());
        (0..400).for_each(|_| drop(endpoint.send(7, vec![0; 30_000])));
        assert_eq!(
            kind(endpoint.close().timeout(PATIENCE).wait()),
            ErrorKind::TimedOut
        );
        let failure = put.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Cancelled);
        other.send(ECHO, vec![0]).wait().unwrap();
        other.receive(ECHO).timeout(PATIENCE).wait().unwrap();
        // An owner can abort on what is left of an emulated put, so it is not asked after.
        if resume {
            owner.process.resume();
        } else {
            owner.process.kill();
        }
        assert!(failure.buffer().wait().is_some());
        worker.shutdown(PATIENCE).wait().unwrap();
        assert!(worker.quarantined().is_empty());
    }
}

#[test]
fn cutting_off_a_connection_by_address_mid_message_crashes_neither_side() {
    let mut owner = Owner::start(LARGE);
    let (worker, mut buffer) = (
        builder().drain_timeout(BRIEF / 5).build().unwrap(),
        vec![0; LARGE_BYTES],
    );
    for _ in 0..8 {
        let (endpoint, remote) = owner.contact.open(&worker, Link::Address, Path::Served);
        owner.process.freeze();
        let put = endpoint.put(buffer, remote.slice(0..LARGE_BYTES).unwrap());
        assert_eq!(kind(endpoint.close().wait()), ErrorKind::TimedOut);
        owner.process.resume();
        buffer = put.wait().unwrap_err().buffer().wait().unwrap();
    }
    worker.shutdown(PATIENCE).wait().unwrap();
    owner.finish();
}

#[test]
fn blocks_that_several_transfers_fill_come_back_after_all_have_settled() {
    let (mut frozen, mut killed, worker) = (Owner::start(&[]), Owner::start(&[]), worker());
    let local = worker
        .register(&Pool::new(Layout::paged(2, BLOCK)).unwrap())
        .unwrap();
    let split = local.lease_all().unwrap().split();
    let [slow, failed] = [(&mut frozen, 0), (&mut killed, BLOCK)].map(|(owner, start)| {
        let (endpoint, remote) = owner
            .contact
            .open(&worker, Link::Socket, stalling_paths()[0]);
        owner.process.freeze();
        let piece = split
            .piece(Window::all().bytes(start..start + BLOCK))
            .unwrap();
        (endpoint.get(piece, remote.blocks(&[0]).unwrap()), endpoint)
    });
    killed.process.kill();
    assert_eq!(kind(failed.0.wait()), ErrorKind::PeerLost);
    drop((slow.0, split));
    catch_up(&worker);
    assert_eq!(local.free_blocks(), 0);
    frozen.process.resume();
    eventually("the blocks are back", || local.free_blocks() == 2);
}
