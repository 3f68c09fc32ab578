//! Reads over TCP, which by default the owner serves.

use nixl::{Access, ErrorKind, Layout, Pool, RemoteKey, Wait};
use support::PATIENCE;

use crate::rig::*;

/// The rig's own key allows emulated reads.
fn start(blocks: usize) -> (Owner, Client, RemoteKey) {
    let emulated = if support::on_verbs() { "ud" } else { TCP };
    let (owner, client) = pair(emulated, blocks);
    let key = client.peer.import(&owner.descriptors[1]).wait().unwrap();
    (owner, client, key)
}

#[test]
fn a_staged_read_fills_every_kind_of_buffer() {
    let (owner, Client { agent, peer, .. }, key) = start(400);
    let all = contents(0..400);
    let ranges = [0..0, 5..6, 7..all.len() - 3, 0..1 << 20, 1..(1 << 20) + 2];
    let reads = ranges
        .clone()
        .map(|range| peer.read(vec![0; range.len()], key.slice(range).unwrap()));
    for (read, range) in reads.into_iter().zip(ranges) {
        assert!(read.wait().unwrap() == all[range]);
    }
    let parts = vec![vec![0; 3], vec![], vec![0; 300_000], vec![0; 1]];
    let read = peer.read(parts, key.slice(9..300_013).unwrap());
    assert!(read.notify("read").wait().unwrap().concat() == all[9..300_013]);
    assert_eq!(owner.ask("notification"), b"read");

    let pool = Pool::new(Layout::paged(200, BLOCK)).unwrap();
    let ids = Vec::from_iter((0..90).map(|index| 199 - 2 * index));
    let blocks = key.blocks(&ids).unwrap();
    let unregistered = peer.read(pool.lease(&ids).unwrap(), blocks.clone());
    assert_eq!(kind(unregistered.wait()), ErrorKind::InvalidInput);
    let local = agent.register(&pool).unwrap();
    let mut prepared = peer
        .prepare_read(local.lease(&ids).unwrap(), blocks)
        .unwrap();
    for _ in 0..2 {
        prepared.buffer_mut().fill(0);
        prepared = prepared.post().wait().unwrap();
        assert!(prepared.buffer().to_vec() == contents(ids.clone()));
    }

    // A close drains it.
    let last = peer.read(vec![0; all.len()], key.slice(0..all.len()).unwrap());
    peer.close().wait().unwrap();
    assert!(last.wait().unwrap() == all);
    owner.finish();
}

#[test]
fn scattered_blocks_that_the_owner_gathers_arrive_in_their_order() {
    let (_owner, client, key) = start(600);
    for count in [2, 33, 300] {
        let ids = Vec::from_iter((0..count).map(|index| 599 - 2 * index));
        let lease = client.local.lease(&Vec::from_iter(0..count)).unwrap();
        let blocks = key.blocks(&ids).unwrap();
        let read = client.peer.read(vec![0; blocks.len()], blocks.clone());
        let pull = client.peer.pull(lease, blocks);
        assert!(pull.wait().unwrap().to_vec() == contents(ids.clone()));
        assert!(read.wait().unwrap() == contents(ids));
    }
}

#[test]
fn a_pull_into_scattered_blocks_goes_through_scratch_memory_over_tcp() {
    support::on_loopback(&[], || {
        let (mut owner, client, key) = start(8);
        let pull = |pool: &Pool<_>| {
            let lease = pool.lease(&[6, 4, 2, 0]).unwrap();
            client.peer.pull(lease, key.blocks(&[1, 2, 3, 7]).unwrap())
        };
        assert!(pull(&client.local).wait().unwrap().to_vec() == contents([1, 2, 3, 7]));
        let unregistered = Pool::exposed(Layout::paged(8, BLOCK)).unwrap();
        assert_eq!(kind(pull(&unregistered).wait()), ErrorKind::InvalidInput);
        owner.process.freeze();
        let failure = pull(&client.local).timeout(BRIEF).wait().unwrap_err();
        failure.try_buffer().unwrap();
    });
}

#[test]
fn a_staged_read_that_fails_has_its_buffer_back_at_once_and_spoils_no_later_one() {
    let (mut owner, client, key) = start(600);
    let read = |ids: std::ops::Range<usize>| {
        let bytes = ids.start * BLOCK..ids.end * BLOCK;
        client
            .peer
            .read(vec![0; bytes.len()], key.slice(bytes).unwrap())
    };
    let refused = |transfer: nixl::Transfer<Vec<u8>>| {
        let failure = transfer.wait().map(drop).unwrap_err();
        let kind = failure.kind();
        failure.try_buffer().map(|_| kind).unwrap()
    };
    owner.process.freeze();
    assert_eq!(refused(read(0..300).timeout(BRIEF)), ErrorKind::TimedOut);
    let (cancelled, later) = (read(0..1), read(300..600));
    cancelled.cancel();
    assert_eq!(refused(cancelled), ErrorKind::Cancelled);
    owner.process.resume();
    assert!(later.wait().unwrap() == contents(300..600));

    owner.process.freeze();
    let doomed = read(0..600);
    owner.process.kill();
    assert_eq!(refused(doomed), ErrorKind::PeerLost);
    assert_eq!(client.peer.error().unwrap().kind(), ErrorKind::PeerLost);
    assert!(client.agent.quarantined().is_empty());
    client.agent.shutdown(PATIENCE).wait().unwrap();
}

#[test]
fn a_staged_read_of_a_revoked_export_is_stale() {
    let (owner, client, key) = start(200);
    let read = || {
        client
            .peer
            .read(vec![0; 200 * BLOCK], key.slice(0..200 * BLOCK).unwrap())
    };
    // The read starts after the owner has begun to revoke, and before this side has heard.
    let late = client.agent.with_raw(|_| {
        owner.ask("start-revoking 1");
        read()
    });
    assert_eq!(kind(late.unwrap().wait().map(drop)), ErrorKind::Stale);
    assert_eq!(owner.ask("revoke 1"), b"Ok(())");
    assert_eq!(kind(read().wait().map(drop)), ErrorKind::Stale);
    assert!(client.peer.error().is_none());
}

#[test]
fn an_owner_outlives_clients_killed_mid_read_over_tcp() {
    support::on_loopback(&[], || {
        let agent = builder("owner", TCP).build().unwrap();
        let export = exposed(&agent, 256).export(Access::Read).unwrap();
        for _ in 0..5 {
            let mut holder = holder(&agent, &export, TCP);
            holder.send("keep reading");
            holder.expect("under way");
            // The owner meets the next requests only when their sender is dead.
            agent
                .with_raw(|_| {
                    std::thread::sleep(BRIEF / 5);
                    holder.kill()
                })
                .unwrap();
        }
        export.revoke().timeout(PATIENCE).wait().unwrap();
    });
}
