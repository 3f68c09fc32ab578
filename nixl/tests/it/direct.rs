//! Reads on one host, which by default go round NIXL.

use std::fs;

use nixl::{Access, ErrorKind, Layout, Pool, RemoteKey, Wait, Window};
use support::{eventually, pattern};

use crate::rig::*;

/// The rig's own key leaves every read to NIXL.
fn import(owner: &Owner, client: &Client) -> RemoteKey {
    client.peer.import(&owner.descriptors[1]).wait().unwrap()
}

fn mapped_pools() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.matches("/memfd:xferguard-").count()
}

#[test]
fn a_mapped_pool_fills_every_kind_of_buffer() {
    support::on_loopback(&[], || {
        let (owner, client) = pair(CMA, 200);
        let (key, peer, all) = (import(&owner, &client), &client.peer, contents(0..200));
        // `cma` could not read this block any more.
        owner.ask("protect 0");
        for range in [0..0, 5..6, 7..all.len() - 3] {
            let read = peer.read(vec![0; range.len()], key.slice(range.clone()).unwrap());
            assert!(read.wait().unwrap() == all[range]);
        }
        let parts = vec![vec![0; 3], vec![], vec![0; 300_000], vec![0; 1]];
        let read = peer.read(parts, key.slice(9..300_013).unwrap());
        assert!(read.notify("read").wait().unwrap().concat() == all[9..300_013]);
        assert_eq!(owner.ask("notification"), b"read");

        let ids = Vec::from_iter((0..150).rev());
        let lease = client.local.lease(&Vec::from_iter(50..200)).unwrap();
        let mut prepared = peer.prepare_read(lease, key.blocks(&ids).unwrap()).unwrap();
        for _ in 0..2 {
            prepared.buffer_mut().fill(0);
            prepared = prepared.post().wait().unwrap();
            assert!(prepared.buffer().to_vec() == contents(ids.clone()));
        }
    });
}

#[test]
fn thousands_of_pieces_arrive_from_shared_and_from_adopted_memory() {
    let [owner, reader] = ["owner", "reader"].map(|name| builder(name, CMA).build().unwrap());
    let peer = reader.connect(&owner.metadata().unwrap()).wait().unwrap();
    let bytes = pattern::bytes(1, 2 * BLOCK);
    let expected = Vec::from_iter(bytes.chunks(16).flat_map(|run| run[3..8].to_vec()));
    let shared = Pool::exposed(Layout::paged(2, BLOCK)).unwrap();
    for pool in [shared, witnessed(2).0] {
        pool.lease_all().unwrap().write(0, &bytes).unwrap();
        let export = owner.register(&pool).unwrap().export(Access::Read).unwrap();
        let key = peer.import(export.descriptor()).wait().unwrap();
        let window = Window::all().runs(3..8, 16, BLOCK / 16);
        let pieces = key.blocks(&[0, 1]).unwrap().window(window).unwrap();
        assert!(peer.read(vec![0; pieces.len()], pieces).wait().unwrap() == expected);
    }
}

#[test]
fn a_key_that_has_ended_keeps_no_mapping_of_its_pool() {
    support::on_loopback(&[], || {
        let (owner, client) = pair(CMA, 1);
        let with_one_key = mapped_pools();
        let key = import(&owner, &client);
        assert_eq!(mapped_pools(), with_one_key + 1);
        assert_eq!(owner.ask("revoke 1"), b"Ok(())");
        assert_eq!(mapped_pools(), with_one_key);
        let read = client.peer.read(vec![0; BLOCK], key.blocks(&[0]).unwrap());
        assert_eq!(kind(read.wait()), ErrorKind::Stale);
        client.peer.close().wait().unwrap();
        eventually("the other key's has gone", || mapped_pools() < with_one_key);
    });
}

#[test]
fn a_read_of_a_dead_owners_mapped_pool_is_peer_lost() {
    let (mut owner, client) = pair(CMA, 1);
    let key = import(&owner, &client);
    // The read is the first thing that the agent does after the death.
    let read = client.agent.with_raw(|_| {
        owner.process.kill();
        client.peer.read(vec![0; BLOCK], key.blocks(&[0]).unwrap())
    });
    assert_eq!(kind(read.unwrap().wait().map(drop)), ErrorKind::PeerLost);
}
