//! The buffer of a tagged message is freed only when UCX has finished with it.

use std::mem;

use support::{PATIENCE, eventually, pattern};
use ucx::*;

use crate::common::*;
use crate::partner::Partner;

const LEN: usize = 16 << 20;

#[test]
fn a_dropped_send_keeps_its_buffer_until_the_peer_has_received_it() {
    for link in LINKS {
        let worker = builder().drain_timeout(PATIENCE).build().unwrap();
        let partner = Partner::start(&worker, link, &[]);
        let (pool, freed) = Freed::pool::<Private>(LEN);
        let mut lease = worker.register(&pool).unwrap().lease_all().unwrap();
        lease.write(0, &pattern::bytes(1, LEN)).unwrap();
        drop((partner.endpoint.tag_send(1, lease), pool));
        catch_up(&worker);
        assert!(!freed.has_happened());
        assert!(partner.ask("receive", 1, 0) == freed.contents());
        partner.finish();
    }
}

#[test]
fn a_dropped_receive_that_has_matched_keeps_its_buffer_until_the_last_byte() {
    support::on_loopback(&[], || {
        for link in LINKS {
            let worker = builder().drain_timeout(BRIEF).build().unwrap();
            let mut partner = Partner::start(&worker, link, &[("UCX_TLS", transport())]);
            partner.ask("send", 1, LEN);
            worker.tag_probe(1).wait().unwrap();
            partner.process.freeze();
            let (pool, freed) = Freed::pool::<Private>(LEN);
            drop((worker.tag_receive(1, pool.lease_all().unwrap()), pool));
            eventually("it is quarantined", || worker.quarantined().bytes() == LEN);
            assert!(!freed.has_happened());
            partner.process.resume();
            pattern::check(1, &freed.contents());
            assert!(worker.quarantined().is_empty());
            partner.finish();
        }
    });
}

#[test]
fn a_rendezvous_on_registered_memory_settles_when_its_peer_dies() {
    let scattered: Vec<_> = (0..256).map(|id| id * 2).collect();
    for (link, ids) in LINKS
        .into_iter()
        .flat_map(|link| [(link, (0..256).collect()), (link, scattered.clone())])
    {
        let worker = worker();
        let mut partner = Partner::start(&worker, link, &[]);
        let pools = [0; 2].map(|_| {
            worker
                .register(&Pool::new(Layout::paged(512, BLOCK)).unwrap())
                .unwrap()
        });
        partner.ask("send", 1, 256 * BLOCK);
        worker.tag_probe(1).wait().unwrap();
        partner.process.freeze();
        let send = partner.endpoint.tag_send(2, pools[0].lease(&ids).unwrap());
        drop(
            partner
                .endpoint
                .tag_receive(1, pools[1].lease(&ids).unwrap()),
        );
        partner.process.kill();
        assert_eq!(kind(send.wait()), ErrorKind::PeerLost);
        eventually("both settle", || {
            pools.iter().all(|pool| pool.free_blocks() == 512)
        });
    }
}

#[test]
fn half_an_eager_message_of_a_killed_sender_leaves_nothing_in_quarantine() {
    for expected in [true, false] {
        let worker = builder().drain_timeout(BRIEF).build().unwrap();
        let mut partner = Partner::start(&worker, Link::Socket, &[("UCX_RNDV_THRESH", "inf")]);
        let endpoint = partner.endpoint.clone();
        let receive = || endpoint.tag_receive(1, vec![0; LEN]);
        let posted = expected.then(receive);
        // SAFETY: nothing of the worker's is used meanwhile.
        let stopped = unsafe { worker.lock_raw() };
        partner.ask("send", 1, LEN);
        partner.process.freeze();
        drop(stopped);
        catch_up(&worker);
        partner.process.kill();
        let failure = posted.unwrap_or_else(receive).wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost);
        assert!(failure.try_buffer().is_ok());
        worker.shutdown(PATIENCE).wait().unwrap();
    }
}

#[test]
fn half_of_a_plain_peers_message_fails_its_receive_and_holds_its_buffer_for_the_workers_life() {
    let worker = builder().drain_timeout(BRIEF).build().unwrap();
    let listener = worker.listen(any_port()).unwrap();
    let mut sender = support::peer("sender", &[("UCX_RNDV_THRESH", "inf")], |parent| {
        let address = parent.recv_string().parse().unwrap();
        let endpoint = crate::common::worker()
            .connect_plain(address)
            .wait()
            .unwrap();
        parent.send("connected");
        parent.expect("send");
        drop(endpoint.tag_send(1, vec![1; LEN]));
        parent.send("sent");
        parent.recv();
    });
    sender.send(listener.local_addr().to_string());
    let _endpoint = listener
        .accept()
        .wait()
        .unwrap()
        .accept_plain()
        .wait()
        .unwrap();
    sender.expect("connected");
    let (pool, freed) = Freed::pool::<Private>(LEN);
    // SAFETY: nothing of the worker's is used meanwhile.
    let stopped = unsafe { worker.lock_raw() };
    sender.send("send");
    sender.expect("sent");
    sender.freeze();
    drop(stopped);
    worker.tag_probe(1).wait().unwrap();
    let receive = worker.tag_receive(1, pool.lease_all().unwrap());
    sender.kill();
    assert_eq!(kind(receive.timeout(PATIENCE).wait()), ErrorKind::PeerLost);
    drop(pool);
    eventually("it is quarantined", || worker.quarantined().bytes() == LEN);
    assert!(!freed.has_happened());
    assert_eq!(kind(worker.shutdown(BRIEF).wait()), ErrorKind::TimedOut);
    if library().unwrap().version() >= Version::new(1, 17, 0) {
        freed.contents();
    }
}

#[test]
fn shutting_down_takes_back_posted_receives_even_forgotten_ones() {
    let worker = worker();
    let (pool, freed) = Freed::pool::<Private>(BLOCK);
    mem::forget(worker.tag_receive(1, vec![0; 8]));
    let (receive, probe) = (
        worker.tag_receive(2, pool.lease_all().unwrap()),
        worker.tag_probe(3),
    );
    drop(pool);
    worker.shutdown(PATIENCE).wait().unwrap();
    assert_eq!(
        [kind(receive.wait()), kind(probe.wait())],
        [ErrorKind::Closed; 2]
    );
    freed.contents();
    assert_eq!(kind(worker.tag_receive_vec(1).wait()), ErrorKind::Closed);
}

#[test]
fn a_send_that_a_live_peer_never_receives_is_freed_by_closing() {
    for link in LINKS {
        let worker = builder().drain_timeout(BRIEF).build().unwrap();
        let partner = Partner::start(&worker, link, &[]);
        let (pool, freed) = Freed::pool::<Private>(LEN);
        drop((
            partner.endpoint.tag_send(1, pool.lease_all().unwrap()),
            pool,
        ));
        drop(partner.endpoint.tag_send_sync(2, vec![0; 8]));
        assert_eq!(kind(partner.endpoint.close().wait()), ErrorKind::TimedOut);
        freed.contents();
        eventually("nothing is held", || worker.quarantined().is_empty());
        partner.finish();
    }
}
