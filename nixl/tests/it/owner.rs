//! The owner's side: revocation, and clients that die.

use nixl::{Access, ErrorKind, Layout, Pool, Wait};
use support::{PATIENCE, Probe, eventually};

use crate::rig::*;

#[test]
fn a_revoked_export_is_stale_for_every_use_and_others_go_on() {
    let (owner, client) = pair(CMA, 2);
    let prepared = client
        .peer
        .prepare_write(client.local.lease_all().unwrap(), client.all())
        .unwrap();
    assert_eq!(owner.ask("revoke 0"), b"Ok(())");
    assert_eq!(kind(prepared.post().wait()), ErrorKind::Stale);
    WAYS.into_iter()
        .for_each(|way| assert_eq!(kind(client.start(way).wait()), ErrorKind::Stale));
    assert_eq!(
        kind(client.peer.import(&owner.descriptors[0]).wait()),
        ErrorKind::Stale
    );
    assert_eq!(owner.ask("revoke 0"), b"Ok(())");
    let other = client.peer.import(&owner.descriptors[1]).wait().unwrap();
    assert!(
        client
            .peer
            .read(vec![0; BLOCK], other.blocks(&[1]).unwrap())
            .wait()
            .unwrap()
            == contents([1])
    );
}

#[test]
fn no_write_lands_after_a_revocation_has_resolved() {
    for tls in [CMA, transport()] {
        let agent = builder("owner", tls).build().unwrap();
        let local = exposed(&agent, LARGE);
        let export = local.export(Access::Write).unwrap();
        let holder = holder(&agent, &export, tls);
        holder.send("keep writing");
        holder.expect("under way");
        export.revoke().timeout(PATIENCE).wait().unwrap();
        let mut lease = local.lease_all().unwrap();
        lease.fill(0);
        holder.expect("Err(Stale)");
        // This follows every write that the holder has posted.
        holder.send("notify");
        agent.notifications().receive().wait().unwrap();
        catch_up(&agent);
        assert!(lease.to_vec() == vec![0; LARGE * BLOCK]);
    }
}

#[test]
fn an_exported_pool_is_freed_only_when_its_frozen_holder_answers_or_dies() {
    for (tls, dies) in [
        (CMA, false),
        (CMA, true),
        (transport(), false),
        (transport(), true),
    ] {
        let agent = builder("owner", tls).build().unwrap();
        let (pool, freed) = witnessed(1);
        let export = agent
            .register(&pool)
            .unwrap()
            .export(Access::ReadWrite)
            .unwrap();
        let mut holder = holder(&agent, &export, tls);
        holder.freeze();
        assert_eq!(
            kind(export.revoke().timeout(BRIEF).wait()),
            ErrorKind::TimedOut
        );
        drop((export, pool));
        catch_up(&agent);
        assert!(freed.try_recv().is_err());
        if dies {
            _ = holder.kill()
        } else {
            holder.resume()
        }
        freed.recv_timeout(PATIENCE).unwrap();
    }
}

#[test]
fn a_range_that_is_registered_again_is_imported_again() {
    let [owner, client] = ["owner", "client"].map(|name| builder(name, CMA).build().unwrap());
    let peer = client.connect(&owner.metadata().unwrap()).wait().unwrap();
    let pool = Pool::exposed(Layout::paged(1, BLOCK)).unwrap();
    for round in 1..4 {
        pool.lease_all().unwrap().fill(round);
        let export = owner.register(&pool).unwrap().export(Access::Read).unwrap();
        let remote = peer.import(export.descriptor()).wait().unwrap();
        assert!(
            peer.read(vec![0; BLOCK], remote.blocks(&[0]).unwrap())
                .wait()
                .unwrap()
                == [round; BLOCK]
        );
        let local = exposed(&client, 1);
        assert!(
            peer.pull(local.lease_all().unwrap(), remote.blocks(&[0]).unwrap())
                .wait()
                .unwrap()
                .to_vec()
                == [round; BLOCK]
        );
        export.revoke().wait().unwrap();
    }
}

#[test]
fn no_metadata_names_a_private_pool() {
    let agent = builder("owner", CMA).build().unwrap();
    let private = agent
        .register(&Pool::new(Layout::paged(1, BLOCK)).unwrap())
        .unwrap();
    let (offered, withheld) = (exposed(&agent, 1), exposed(&agent, 1));
    let export = offered.export(Access::Read).unwrap();
    let named = |bytes: Vec<u8>| {
        [address(&private), address(&withheld), address(&offered)]
            .map(|start| bytes.windows(8).any(|word| word == start.to_le_bytes()))
    };
    assert_eq!(named(agent.metadata().unwrap().to_bytes()), [false; 3]);
    assert_eq!(named(export.descriptor().to_bytes()), [false; 3]);
    assert_eq!(
        named(agent.raw_metadata([&export]).unwrap()),
        [false, false, true]
    );
    assert_eq!(kind(export.revoke().wait()), ErrorKind::Unsupported);
}

#[test]
fn an_owner_outlives_clients_killed_mid_pull_over_tcp() {
    if support::on_verbs() {
        return support::skip("it is about TCP");
    }
    support::peer("owner", &[], |_| {
        let agent = builder("owner", transport()).build().unwrap();
        let export = exposed(&agent, 160).export(Access::Read).unwrap();
        let (probe, mut random) = (Probe::this(), fastrand::Rng::with_seed(2));
        let (descriptors, mut resident) = (probe.at_rest().descriptors(), 0);
        for client in 1..=40 {
            let mut holder = holder(&agent, &export, transport());
            holder.send("keep pulling");
            holder.expect("under way");
            std::thread::sleep(std::time::Duration::from_micros(random.u64(..2000)));
            holder.kill();
            if client == 15 {
                resident = probe.resident_bytes();
            }
        }
        eventually("the descriptors are back", || {
            probe.descriptors() <= descriptors
        });
        let grown = probe.resident_bytes().saturating_sub(resident);
        assert!(grown < 4 << 20, "the owner grew by {grown} bytes");
        let last = holder(&agent, &export, transport());
        last.send("pull");
        last.expect("Ok(())");
        export.revoke().timeout(PATIENCE).wait().unwrap();
    })
    .wait_within(10 * PATIENCE)
    .success()
    .then_some(())
    .expect("the owner failed");
}

#[test]
fn an_export_that_plain_agents_have_is_never_reported_revoked() {
    let agent = builder("owner", transport()).build().unwrap();
    let export = exposed(&agent, 1).export(Access::Read).unwrap();
    agent.raw_metadata([&export]).unwrap();
    for _ in 0..2 {
        assert_eq!(kind(export.revoke().wait()), ErrorKind::Unsupported);
    }
}

/// UCX has a protocol for each size of put, and with these thresholds would choose one that answers the writer.
#[test]
fn an_owner_outlives_writers_of_any_size_killed_over_tcp() {
    let thresholds = [("UCX_RNDV_THRESH", "8000"), ("UCX_ZCOPY_THRESH", "inf")];
    support::on_loopback(&thresholds, || {
        let agent = builder("owner", transport()).build().unwrap();
        let export = exposed(&agent, 128).export(Access::Write).unwrap();
        for size in ["8", "32768", "4194304"] {
            let mut writer = support::peer("writer", &[("SIZE", size)], |parent| {
                let size: usize = std::env::var("SIZE").unwrap().parse().unwrap();
                let agent = builder("writer", transport()).build().unwrap();
                let metadata = nixl::Metadata::from_bytes(&parent.recv()).unwrap();
                let descriptor = nixl::Descriptor::from_bytes(&parent.recv()).unwrap();
                let peer = agent.connect(&metadata).wait().unwrap();
                let key = peer.import(&descriptor).wait().unwrap();
                let bytes = bytes::Bytes::from(vec![1; size]);
                let write = || peer.write(bytes.clone(), key.slice(0..size).unwrap());
                write().wait().unwrap();
                parent.send("ready");
                parent.recv();
                let mut writes = [(); 50].map(|()| write());
                catch_up(&agent);
                parent.send([u8::from(is_pending(&mut writes[49]))]);
                parent.recv();
            });
            writer.send(agent.metadata().unwrap().to_bytes());
            writer.send(export.descriptor().to_bytes());
            writer.expect("ready");
            // The owner meets the writes only when their sender is dead.
            let killed = agent.with_raw(|_| {
                writer.send("write");
                assert_eq!(writer.recv(), [1]);
                writer.kill()
            });
            killed.unwrap();
        }
        export.revoke().timeout(PATIENCE).wait().unwrap();
    });
}
