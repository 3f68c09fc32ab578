//! What only an RDMA device shows.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::{ptr, slice};

use bytes::Bytes;
use nixl::{Backend, StorageSource, Transport, Wait};
use support::{PATIENCE, TempDir, pattern};

use crate::rig::*;

/// A connection with these transports on both sides, and a key that keeps its guard.
fn guarded(tls: &str) -> (Owner, Client) {
    let (owner, mut client) = pair(tls, 2);
    client.remote = client.peer.import(&owner.descriptors[0]).wait().unwrap();
    (owner, client)
}

/// Whether a read is left to NIXL, which keeps a record of what it posts.
fn reads_natively(owner: &Owner, tls: &str) -> bool {
    let Client { local, peer, .. } = owner.client(builder("reader", tls).telemetry(true));
    let remote = peer.import(&owner.descriptors[0]).wait().unwrap();
    let prepared = peer.prepare_read(local.lease(&[0]).unwrap(), remote.blocks(&[1]).unwrap());
    let prepared = prepared.unwrap().post().timeout(PATIENCE).wait().unwrap();
    let posted = prepared.telemetry().is_ok();
    assert!(prepared.into_buffer().to_vec() == contents([1]));
    posted
}

#[test]
fn rc_is_rdma_at_any_speed_and_reads_from_a_frozen_owner() {
    if !support::needs_verbs() {
        return;
    }
    // A keepalive goes over UD, and a read's flush would wait for the owner to acknowledge it.
    support::isolated(&[("UCX_KEEPALIVE_INTERVAL", "inf")], || {
        let (mut owner, client) = guarded("rc");
        let (peer, remote) = (&client.peer, &client.remote);
        assert_eq!(peer.transport(), Transport::Rdma);
        assert_eq!(remote.transport(), Transport::Rdma);
        assert_eq!(remote.transport_with(&client.local), Transport::Rdma);
        assert!(reads_natively(&owner, "rc"));
        client.start(Way::Read).wait().unwrap().fill(0);
        owner.process.freeze();
        let lease = client.start(Way::Read).timeout(PATIENCE).wait().unwrap();
        assert!(lease.to_vec() == contents(0..2));
    });
}

#[test]
fn ud_is_not_rdma_and_keeps_the_guard_beside_other_rdma_traffic() {
    if !support::needs_verbs() {
        return;
    }
    let neighbour = builder("neighbour", "rc").build().unwrap();
    let export = exposed(&neighbour, 1).export(nixl::Access::Read).unwrap();
    let busy = holder(&neighbour, &export, "rc");
    busy.send("keep reading");
    busy.expect("under way");
    let (owner, client) = guarded("ud");
    assert_eq!(client.peer.transport(), Transport::Unknown);
    assert!(!client.remote.is_one_sided());
    assert!(!reads_natively(&owner, "ud"));
}

#[test]
fn tcp_on_a_host_with_an_rdma_device_is_tcp() {
    if !support::needs_verbs() {
        return;
    }
    support::on_loopback(&[("UCX_TCP_MAX_BW", "auto")], || {
        // This leaves the RDMA transports on, with no device for them.
        let (owner, client) = guarded("^cma");
        assert_eq!(client.peer.transport(), Transport::Tcp);
        assert!(!reads_natively(&owner, "^cma"));
    });
}

/// The bytes, as a read-only map of a file.
pub fn mapped(folder: &TempDir, bytes: &[u8]) -> Bytes {
    let path = folder.path().join("weights");
    fs::write(&path, bytes).unwrap();
    let file = File::open(path).unwrap();
    // SAFETY: the map is new, as long as the file, never unmapped, and nobody writes the file.
    Bytes::from_static(unsafe {
        let (access, fd) = (libc::PROT_READ, file.as_raw_fd());
        let start = libc::mmap(
            ptr::null_mut(),
            bytes.len(),
            access,
            libc::MAP_SHARED,
            fd,
            0,
        );
        assert_ne!(start, libc::MAP_FAILED);
        slice::from_raw_parts(start.cast(), bytes.len())
    })
}

#[test]
fn read_only_memory_is_sent() {
    if !support::needs_verbs() {
        return;
    }
    static SMALL: &[u8] = b"a constant";
    static BIG: [u8; 300_000] = [7; 300_000];
    let folder = TempDir::new();
    // More than the bounce buffers hold at once.
    let weights = mapped(&folder, &pattern::bytes(9, 17 << 20));
    let agent = builder("owner", "rc").build().unwrap();
    let pool = exposed(&agent, weights.len() / BLOCK);
    let export = pool.export(nixl::Access::Write).unwrap();
    let writer = builder("writer", "rc").backend(Backend::new("UCX"));
    let writer = writer.backend(Backend::new("POSIX")).build().unwrap();
    let peer = writer.connect(&agent.metadata().unwrap()).wait().unwrap();
    let remote = peer.import(export.descriptor()).wait().unwrap();
    let (small, big) = (Bytes::from_static(SMALL), Bytes::from_static(&BIG));
    let mixed = vec![vec![1; 5].into(), small.clone(), weights.slice(3..70_000)];
    for parts in [vec![small.clone()], vec![big], mixed, vec![weights]] {
        let expected = parts.concat();
        let blocks = remote.slice(0..expected.len()).unwrap();
        peer.write(parts, blocks).timeout(PATIENCE).wait().unwrap();
        assert!(pool.lease_all().unwrap().to_vec()[..expected.len()] == expected);
    }

    peer.notify(SMALL).wait().unwrap();
    assert_eq!(
        agent.notifications().receive().wait().unwrap().data(),
        SMALL
    );
    let path = folder.path().join("copy");
    fs::write(&path, vec![0; SMALL.len()]).unwrap();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    let storage = writer
        .register_storage(StorageSource::file(file, SMALL.len()))
        .unwrap();
    storage
        .write(small, 0..SMALL.len())
        .timeout(PATIENCE)
        .wait()
        .unwrap();
    assert_eq!(fs::read(path).unwrap(), SMALL);
}
