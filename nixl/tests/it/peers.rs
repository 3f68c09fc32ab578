//! Peers that die, freeze, close and come back.

use std::time::Duration;

use nixl::{Agent, ErrorKind, Metadata, Wait};
use support::{PATIENCE, eventually};

use crate::rig::*;

/// It takes a frozen peer for lost, and a slow one too, so its peers are frozen early.
fn impatient(tls: &str) -> nixl::AgentBuilder {
    builder("client", tls).heartbeat(Duration::from_millis(50), Duration::from_secs(2))
}

#[test]
fn an_idle_peers_death_is_an_event() {
    for tls in [CMA, transport()] {
        let (mut owner, client) = pair(tls, 1);
        assert_eq!(
            client.peer.lost().timeout(BRIEF).wait().kind(),
            ErrorKind::TimedOut
        );
        let lost = client.peer.lost();
        owner.process.kill();
        let error = lost.wait();
        assert_eq!(
            (error.kind(), error.peer()),
            (ErrorKind::PeerLost, Some("owner"))
        );
    }
}

#[test]
fn heartbeats_find_a_frozen_peer_and_it_can_be_connected_again_when_it_resumes() {
    for (tls, way) in [(transport(), Way::stalling()), (CMA, Way::Pull)] {
        let mut owner = Owner::start(tls, LARGE);
        let client = owner.client(impatient(tls));
        owner.process.freeze();
        let failure = client.start(way).wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost);
        support::provokes_row("frozen or cut off", &failure);
        assert_eq!(client.agent.quarantined().operations(), 1);
        let connecting = client.agent.connect(&owner.metadata);
        owner.process.resume();
        let (peer, lease) = (connecting.wait().unwrap(), failure.buffer().wait().unwrap());
        let remote = peer.import(&owner.descriptors[0]).wait().unwrap();
        let lease = way
            .start(&peer, lease, remote.slice(0..LARGE * BLOCK).unwrap())
            .wait()
            .unwrap();
        assert!(lease.to_vec() == contents(0..LARGE as u32));
        owner.finish();
    }
}

#[test]
fn a_new_life_connects_while_the_old_one_still_has_transfers_in_quarantine() {
    let (mut old, client) = pair(transport(), LARGE);
    old.process.freeze();
    let failure = client
        .start(Way::stalling())
        .timeout(BRIEF)
        .wait()
        .unwrap_err();
    drop(client.peer.close());
    let new = Owner::start(transport(), 1);
    let (peer, remote) = new.connect(&client.agent);
    assert!(
        peer.read(vec![0; BLOCK], remote.blocks(&[0]).unwrap())
            .wait()
            .unwrap()
            == contents([0])
    );
    // Had NIXL been told to forget the old life, the transfer's end could no longer be seen.
    assert_eq!(client.agent.quarantined().operations(), 1);
    old.process.resume();
    assert!(failure.buffer().wait().is_some());
    old.finish();
}

#[test]
fn a_frozen_peer_stalls_no_other() {
    let ((mut frozen, client), healthy) =
        (pair(transport(), LARGE), Owner::start(transport(), LARGE));
    frozen.process.freeze();
    let mut stuck =
        Vec::from_iter((0..3).map(|_| client.peer.write(vec![0; LARGE * BLOCK], client.all())));
    let (peer, remote) = healthy.connect(&client.agent);
    for way in WAYS {
        way.start(
            &peer,
            client.local.lease_all().unwrap(),
            remote.slice(0..LARGE * BLOCK).unwrap(),
        )
        .timeout(PATIENCE)
        .wait()
        .unwrap();
    }
    catch_up(&client.agent);
    assert!(is_pending(&mut stuck[0]));
}

#[test]
fn connecting_to_a_frozen_peer_times_out_and_works_later() {
    let (mut owner, agent) = (
        Owner::start(transport(), 1),
        builder("client", transport()).build().unwrap(),
    );
    owner.process.freeze();
    assert_eq!(
        kind(agent.connect(&owner.metadata).timeout(BRIEF).wait()),
        ErrorKind::TimedOut
    );
    drop(agent.connect(&owner.metadata));
    owner.process.resume();
    let (peer, remote) = owner.connect(&agent);
    assert!(
        peer.read(vec![0; BLOCK], remote.blocks(&[0]).unwrap())
            .wait()
            .unwrap()
            == contents([0])
    );
    owner.finish();
}

#[test]
fn two_agents_that_connect_at_once_share_one_connection() {
    let [a, b] = ["a", "b"].map(|name| builder(name, transport()).build().unwrap());
    let metadata =
        |agent: &Agent| Metadata::from_bytes(&agent.metadata().unwrap().to_bytes()).unwrap();
    for _ in 0..20 {
        let connecting = [a.connect(&metadata(&b)), b.connect(&metadata(&a))];
        let [to_b, to_a] = connecting.map(|connect| connect.timeout(PATIENCE).wait().unwrap());
        assert_eq!((to_b.name(), to_a.name()), ("b", "a"));
        to_b.close().wait().unwrap();
        assert_eq!(
            (to_b.lost().wait().kind(), to_a.lost().wait().kind()),
            (ErrorKind::Closed, ErrorKind::PeerLost)
        );
    }
}

#[test]
fn closing_drains_first_and_cancels_what_outlasts_the_deadline() {
    let (mut owner, client) = pair(transport(), LARGE);
    let (transfer, close) = (client.start(Way::Pull), client.peer.close());
    assert_eq!(kind(client.peer.notify(b"").wait()), ErrorKind::Closed);
    assert_eq!(
        kind(
            client
                .peer
                .read(vec![0], client.remote.slice(0..1).unwrap())
                .wait()
        ),
        ErrorKind::Closed
    );
    close.wait().unwrap();
    assert!(transfer.wait().unwrap().to_vec() == contents(0..LARGE as u32));

    let client = owner.client(builder("client", transport()).drain_timeout(BRIEF));
    owner.process.freeze();
    let transfer = client.start(Way::Read);
    assert_eq!(kind(client.peer.close().wait()), ErrorKind::TimedOut);
    assert_eq!(kind(transfer.wait()), ErrorKind::Cancelled);
    owner.process.resume();
    eventually("the lease is back", || client.local.free_blocks() == LARGE);
    owner.finish();
}

#[test]
fn a_cancelled_transfer_stops_and_the_connection_goes_on() {
    let (mut owner, client) = pair(transport(), LARGE);
    for way in [Way::Read, Way::Pull] {
        client.local.lease_all().unwrap().fill(0);
        owner.process.freeze();
        let transfer = client.start(way);
        transfer.cancel();
        let failure = transfer.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Cancelled);
        owner.process.resume();
        assert!(
            failure
                .buffer()
                .wait()
                .unwrap()
                .to_vec()
                .ends_with(&[0; BLOCK]),
            "{way:?} ran to its end"
        );
    }
}

#[test]
fn a_full_quarantine_refuses_new_work_until_it_empties() {
    let mut owner = Owner::start(transport(), 1);
    let client = owner.client(builder("client", transport()).quarantine_limit(BLOCK));
    owner.process.freeze();
    let failure = client
        .start(Way::stalling())
        .timeout(BRIEF)
        .wait()
        .unwrap_err();
    assert_eq!(
        kind(
            client
                .peer
                .read(vec![0; BLOCK], client.all())
                .timeout(BRIEF)
                .wait()
        ),
        ErrorKind::LimitReached
    );
    owner.process.resume();
    drop(failure.buffer().wait());
    client.start(Way::stalling()).wait().unwrap();
}

#[test]
fn a_peer_that_shuts_down_is_lost_and_the_limit_on_peers_holds() {
    let (first, second) = (Owner::start(transport(), 1), Owner::start(transport(), 1));
    let client = first.client(builder("client", transport()).max_peers(1));
    assert_eq!(
        kind(client.agent.connect(&second.metadata).wait()),
        ErrorKind::LimitReached
    );
    assert_eq!(first.ask("shutdown"), b"Ok(())");
    assert_eq!(client.peer.lost().wait().kind(), ErrorKind::PeerLost);
    client.peer.close().wait().unwrap();
    let (peer, _) = second.connect(&client.agent);
    assert_eq!(
        kind(peer.import(&first.descriptors[0]).wait()),
        ErrorKind::Stale
    );
    first.finish();
}

#[test]
fn agents_whose_tcp_segments_differ_refuse_each_other() {
    support::on_loopback(&[], || {
        let owner = Owner::start(TCP, 1);
        let with = |size| builder("client", TCP).set("TCP_RX_SEG_SIZE", size);
        let larger = with("1M").build().unwrap();
        let refused = larger.connect(&owner.metadata).wait();
        assert_eq!(kind(refused), ErrorKind::Mismatch);
        larger.shutdown(PATIENCE).wait().unwrap();
        let same = owner.client(with("65536"));
        assert!(same.start(Way::Read).wait().unwrap().to_vec() == contents([0]));
        owner.finish();
    });
}

#[test]
fn a_connect_is_not_given_a_connection_that_the_peer_has_closed() {
    let [a, b] = ["a", "b"].map(|name| builder(name, transport()).build().unwrap());
    let (to_a, to_b) = (a.metadata().unwrap(), b.metadata().unwrap());
    let mut notifications = b.notifications();
    let mut old = a.connect(&to_b).wait().unwrap();
    for _ in 0..20 {
        let theirs = b.connect(&to_a).wait().unwrap();
        // The connect comes before the news of the close.
        let connect = a.with_raw(|_| {
            drop(theirs.close());
            assert_eq!(theirs.lost().wait().kind(), ErrorKind::Closed);
            a.connect(&to_b).timeout(PATIENCE)
        });
        let new = connect.unwrap().wait().unwrap();
        assert_eq!(old.lost().wait().kind(), ErrorKind::PeerLost);
        new.notify("hello").wait().unwrap();
        assert_eq!(notifications.receive().wait().unwrap().data(), b"hello");
        old = new;
    }
}

#[test]
fn a_shutdown_that_waits_for_a_frozen_peer_can_time_out() {
    let (mut owner, client) = pair(transport(), 1);
    owner.process.freeze();
    let shutdown = client.agent.shutdown(PATIENCE).timeout(BRIEF);
    let error = shutdown.wait().unwrap_err();
    assert!(
        error.to_string().contains("the shutdown timed out"),
        "{error}"
    );
    owner.process.resume();
    client.agent.shutdown(PATIENCE).wait().unwrap();
}

#[test]
fn settings_with_which_a_peer_could_be_aborted_or_overrun_are_refused() {
    support::on_loopback(&[], || {
        let metadata = builder("owner", TCP).build().unwrap();
        let (_owner, metadata) = (metadata.clone(), metadata.metadata().unwrap());
        for (key, value) in [
            ("RNDV_THRESH", "8000"),
            ("ZCOPY_THRESH", "inf"),
            ("TCP_PUT_ENABLE", "n"),
        ] {
            let writer = |transports| builder("writer", transports).set(key, value).build();
            assert_eq!(kind(writer(TCP)), ErrorKind::Unsupported);
            let writer = writer(CMA).unwrap();
            let error = writer.connect(&metadata).wait().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains(key), "{error}");
        }
        let small = builder("small", TCP).set("TCP_TX_SEG_SIZE", "8k");
        let small = small.set("TCP_RX_SEG_SIZE", "8k").build().unwrap();
        assert_eq!(kind(small.raw_metadata([])), ErrorKind::Unsupported);
    });
}
