//! Failures that production users of NIXL have met.

use std::sync::Barrier;
use std::{ptr, thread};

use nixl::{ErrorKind, Layout, Pool, Wait, Window, sys};
use support::{PATIENCE, Probe, eventually};

use crate::rig::*;

#[test]
fn loading_a_dead_peers_keys_or_using_them_is_peer_lost() {
    for tls in [CMA, transport()] {
        let (mut owner, client) = pair(tls, LARGE);
        owner.process.kill();
        assert_eq!(
            kind(client.peer.import(&owner.descriptors[1]).wait()),
            ErrorKind::PeerLost
        );
        let first = client.peer.lost().wait().to_string();
        for way in WAYS {
            let failure = client.start(way).wait().unwrap_err();
            assert_eq!(failure.to_string(), first);
            failure.try_buffer().unwrap();
        }
        assert_eq!(
            client.peer.notify(b"").wait().unwrap_err().to_string(),
            first
        );
        assert_eq!(
            kind(client.agent.connect(&owner.metadata).wait()),
            ErrorKind::PeerLost
        );
    }
}

#[test]
fn an_import_that_races_with_teardown_is_whole_or_refused() {
    let (owner, Client { agent, .. }) = pair(transport(), 1);
    for round in 0..30 {
        let (peer, barrier) = (
            agent.connect(&owner.metadata).wait().unwrap(),
            Barrier::new(2),
        );
        let imported = thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                thread::sleep(std::time::Duration::from_micros(round * 40));
                let closes = [peer.close(), peer.close()];
                closes.into_iter().for_each(|close| close.wait().unwrap());
            });
            barrier.wait();
            peer.import(&owner.descriptors[1]).wait()
        });
        let used =
            imported.and_then(|key| Ok(peer.read(vec![0; BLOCK], key.blocks(&[0])?).wait()?));
        assert_eq!(kind(used), ErrorKind::Closed);
        peer.close().wait().unwrap();
    }
    assert_eq!(owner.ask("revoke 1"), b"Ok(())");
}

#[test]
fn a_prepared_transfer_is_stale_after_its_peer_restarts_and_a_new_connection_works() {
    for tls in [CMA, transport()] {
        let (mut owner, client) = pair(tls, 2);
        let prepared = client
            .peer
            .prepare_read(client.local.lease_all().unwrap(), client.all())
            .unwrap();
        let prepared = prepared.post().wait().unwrap();
        owner.process.kill();
        let reborn = Owner::start(tls, 2);
        assert_eq!(reborn.metadata.name(), owner.metadata.name());
        let (peer, remote) = reborn.connect(&client.agent);

        assert_eq!(kind(prepared.estimate()), ErrorKind::Stale);
        let failure = prepared.post().wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Stale);
        support::provokes_row("prepare it again on a new one", &failure);
        let error = peer.import(&owner.descriptors[0]).wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Stale);
        support::provokes_row("not of this incarnation of the peer", error);
        let failure = peer
            .read(failure.try_buffer().unwrap(), client.all())
            .wait()
            .unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Stale);
        support::provokes_row("import it again", &failure);
        let again = peer.prepare_read(
            failure.try_buffer().unwrap(),
            remote.blocks(&[1, 0]).unwrap(),
        );
        assert!(again.unwrap().post().wait().unwrap().buffer().to_vec() == contents([1, 0]));
    }
}

#[test]
fn a_transfer_that_failed_in_flight_is_reissued_on_a_new_connection() {
    for way in WAYS {
        let (
            mut owner,
            Client {
                agent,
                local,
                peer,
                remote,
            },
        ) = pair(transport(), LARGE);
        owner.process.freeze();
        let mut transfer = way.start(
            &peer,
            local.lease_all().unwrap(),
            remote.slice(0..LARGE * BLOCK).unwrap(),
        );
        // The transfer alone keeps the key now.
        drop(remote);
        catch_up(&agent);
        assert!(is_pending(&mut transfer));
        owner.process.kill();
        let failure = transfer.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost, "{way:?}");
        let lease = failure.buffer().wait().unwrap();
        let reborn = Owner::start(transport(), LARGE);
        let (peer, remote) = reborn.connect(&agent);
        let lease = peer
            .pull(lease, remote.slice(0..LARGE * BLOCK).unwrap())
            .wait()
            .unwrap();
        assert!(lease.to_vec() == contents(0..LARGE as u32));
        assert!(agent.quarantined().is_empty());
    }
}

/// NIXL is made unable to build the request for one region, as it is when it cannot allocate one.
#[test]
fn a_request_that_cannot_be_set_up_fails_its_batch_once_and_leaks_nothing() {
    const REGION: usize = 4 << 20;
    let (mut owner, client) = pair(transport(), 3 * REGION / BLOCK);
    for missing in 0..3 {
        let pool = Pool::new(Layout::paged(1, REGION).with_regions(3)).unwrap();
        let local = client.agent.register(&pool).unwrap();
        let (nixl, start) = (
            sys::load().unwrap(),
            pool.as_raw().nth(missing).unwrap().addr().get(),
        );
        let mut list = ptr::null_mut();
        // SAFETY: the list lives from the first call to the last, and nothing uses the region.
        let status = client.agent.with_raw(|agent| unsafe {
            (nixl.nixl_capi_create_reg_dlist)(sys::NIXL_CAPI_MEM_DRAM, &mut list);
            (nixl.nixl_capi_reg_dlist_add_desc)(list, start, REGION, 0, ptr::null(), 0);
            let status = (nixl.nixl_capi_deregister_mem)(agent, list, ptr::null_mut());
            (nixl.nixl_capi_destroy_reg_dlist)(list);
            status
        });
        assert_eq!(status.unwrap(), sys::NIXL_CAPI_SUCCESS);
        assert_eq!(
            kind(
                client
                    .peer
                    .prepare_read(local.lease_all().unwrap(), client.all())
            ),
            ErrorKind::Native
        );

        owner.process.freeze();
        let failure = client
            .peer
            .read(local.lease_all().unwrap(), client.all())
            .wait()
            .unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Native);
        assert_eq!(
            client.agent.quarantined().operations(),
            missing.min(1),
            "earlier requests are in flight"
        );
        owner.process.resume();
        let arrived = failure.buffer().wait().unwrap().to_vec();
        assert!(arrived[..missing * REGION] == contents(0..(missing * REGION / BLOCK) as u32));
        assert!(client.agent.quarantined().is_empty());
        std::mem::forget(local);
    }
    assert!(client.start(Way::Read).wait().unwrap().to_vec() == contents(0..384));
}

#[test]
fn nothing_of_a_peer_stays_mapped_and_reconnecting_costs_no_descriptor() {
    support::on_loopback(&[], || {
        let (owner, agent) = (
            Owner::start(CMA, 4),
            builder("client", CMA).build().unwrap(),
        );
        let (probe, files) = (Probe::this(), Probe::this().mapped_files());
        let visit = || {
            let (peer, remote) = owner.connect(&agent);
            peer.read(vec![0; BLOCK], remote.blocks(&[1]).unwrap())
                .wait()
                .unwrap();
            peer.close().wait().unwrap();
        };
        // UCX keeps one socket while the peer lives.
        visit();
        let descriptors = probe.at_rest().descriptors();
        (0..20).for_each(|_| visit());
        assert_eq!(probe.mapped_files(), files);
        eventually("no descriptor is added", || {
            probe.descriptors() <= descriptors
        });
        owner.process.send("exit");
        eventually("that socket is closed", || {
            probe.descriptors() < descriptors
        });
    });
}

#[test]
fn a_scattered_transfer_that_fails_at_any_element_reports_the_peers_error() {
    let owner = Owner::start(CMA, 8);
    let agent = builder("client", CMA).build().unwrap();
    owner.ask("protect 7");
    for way in [Way::Read, Way::Write] {
        for ids in [[7, 1, 3], [1, 7, 3], [1, 3, 7]] {
            let (peer, remote) = owner.connect(&agent);
            let (buffer, blocks) = (
                vec![
                    vec![0; BLOCK],
                    vec![],
                    vec![0; BLOCK],
                    vec![],
                    vec![0; BLOCK],
                ],
                remote.blocks(&ids).unwrap(),
            );
            let transfer = if way == Way::Read {
                peer.read(buffer, blocks)
            } else {
                peer.write(buffer, blocks)
            };
            let failure = transfer
                .timeout(PATIENCE)
                .wait()
                .expect_err("it reported success");
            assert_eq!(
                (failure.kind(), failure.to_string()),
                (ErrorKind::PeerLost, peer.lost().wait().to_string()),
                "{way:?} of {ids:?}"
            );
            assert_eq!(failure.buffer().wait().unwrap().len(), 5);
        }
    }
    let (peer, remote) = owner.connect(&agent);
    let alone = peer
        .read(vec![0; BLOCK], remote.blocks(&[7]).unwrap())
        .wait()
        .map(drop)
        .unwrap_err();
    assert_eq!(
        (alone.kind(), alone.buffer().wait().is_some()),
        (ErrorKind::PeerLost, true)
    );
    assert!(agent.quarantined().is_empty());
    // The owner lives and could use `cma`, so only a goodbye over a new connection frees its keys.
    let _last = owner.connect(&agent);
    assert_eq!(owner.ask("revoke 0"), b"Ok(())");
}

/// An RDMA card takes a write for a frozen peer.
#[test]
fn a_write_that_its_peer_never_saw_is_no_success() {
    support::on_loopback(&[], || {
        for blocks in [1, 3, 100] {
            let (mut owner, client) = pair(TCP, blocks);
            owner.process.freeze();
            let mut writes = Vec::from_iter(
                (0..4).map(|_| client.peer.write(vec![1; blocks * BLOCK], client.all())),
            );
            owner.process.kill();
            writes.push(client.peer.write(vec![1; blocks * BLOCK], client.all()));
            writes
                .into_iter()
                .for_each(|write| assert_eq!(kind(write.wait().map(drop)), ErrorKind::PeerLost));
        }
    });
}

#[test]
fn blocks_that_several_transfers_fill_come_back_only_after_all_have_settled() {
    let ((mut dying, client), mut frozen) = (pair(transport(), 2), Owner::start(transport(), 2));
    let (slow, slow_key) = frozen.connect(&client.agent);
    dying.process.freeze();
    frozen.process.freeze();
    let split = client.local.lease_all().unwrap().split();
    let half = |index: usize| {
        split
            .piece(Window::all().bytes(index * BLOCK..(index + 1) * BLOCK))
            .unwrap()
    };
    let failing = client
        .peer
        .pull(half(0), client.remote.blocks(&[0]).unwrap());
    drop(slow.pull(half(1), slow_key.blocks(&[1]).unwrap()));
    dying.process.kill();
    let failure = failing.wait().unwrap_err();
    // Over RDMA, the proof that the dead peer has gone waits for the frozen one.
    if !support::on_verbs() {
        drop(failure.buffer().wait());
    } else {
        drop(failure);
    }
    let mut joined = Box::pin(split.join());
    catch_up(&client.agent);
    assert!(is_pending(&mut joined));
    frozen.process.resume();
    assert!(joined.wait().to_vec()[BLOCK..] == contents([1]));
}

#[test]
fn a_backend_that_cannot_be_made_reports_nixls_status() {
    let error = builder("agent", "nothing").build().unwrap_err();
    assert!(
        matches!(error.status(), Some(nixl::NativeStatus::Nixl(_))),
        "{error}"
    );
}
