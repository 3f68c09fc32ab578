//! Guards that the public API gives no way to reach on this hardware.

use memory::{Access, Pool, Wait};

use super::*;
use crate::Agent;

#[test]
fn an_owner_refuses_a_forbidden_out_of_range_or_stale_pull_and_writes_nothing() {
    let builders = ["owner", "client"].map(|name| Agent::builder(name).set("NET_DEVICES", "lo"));
    let [owner, client] = builders.map(|builder| builder.build().unwrap());
    let layout = Layout::paged(2, 4096);
    let source = owner.register(&Pool::exposed(layout).unwrap()).unwrap();
    source.lease_all().unwrap().fill(1);
    let local = client.register(&Pool::exposed(layout).unwrap()).unwrap();
    let peer = client.connect(&owner.metadata().unwrap()).wait().unwrap();
    let exports = [Access::Write, Access::Read].map(|access| source.export(access).unwrap());
    let [write_only, readable] = exports
        .each_ref()
        .map(|export| peer.import(export.descriptor()).wait().unwrap());

    // A requester that believes it may read a larger pool.
    let pull = |id, block| {
        let key = Arc::new(Key {
            id,
            geometry: memory::engine::Geometry::uniform(Layout::paged(1000, 4096)),
            access: Access::ReadWrite,
            connection: readable.key.connection.clone(),
            regions: readable.key.regions.clone(),
            _token: None,
            ..*readable.key
        });
        let blocks = RemoteKey { key }.blocks(&[block]).unwrap();
        peer.pull(local.lease(&[0]).unwrap(), blocks).wait()
    };
    let cases = [
        (write_only.key.id, 0, ErrorKind::Forbidden),
        (readable.key.id, 2, ErrorKind::OutOfRange),
        (readable.key.id, 999, ErrorKind::OutOfRange),
        (Some(0), 0, ErrorKind::Stale),
    ];
    for (key, block, expected) in cases {
        let failure = pull(key, block).unwrap_err();
        assert_eq!(failure.kind(), expected);
        assert_eq!(failure.try_buffer().unwrap().to_vec(), [0; 4096]);
    }
    assert_eq!(pull(readable.key.id, 1).unwrap().to_vec(), [1; 4096]);
}

/// Over `cma` and TCP a range always has the same key, so a second one is made by padding the first.
/// Given that, NIXL alone would forget the peer.
#[test]
fn a_new_key_for_a_loaded_range_leaves_the_connection_whole() {
    support::in_network_namespace(&[], || {
        let [owner, client] = ["owner", "client"].map(|name| Agent::builder(name).build().unwrap());
        let pool = Pool::exposed(Layout::paged(1, 8)).unwrap();
        pool.lease_all().unwrap().fill(5);
        let export = owner.register(&pool).unwrap().export(Access::Read).unwrap();
        let metadata = owner.raw_metadata([&export]).unwrap();
        let mut padded = RawMetadata::parse(&metadata).unwrap();
        padded.entries[0].key.push(0);
        // SAFETY: NIXL made the metadata, UCX reads no further than a key's own end, and the export lasts.
        let (peer, remote) = unsafe {
            let peer = client.connect_raw(&metadata).wait().unwrap();
            peer.load_raw(&padded.to_bytes()).unwrap();
            let addresses = [padded.entries[0].span.address];
            let remote = peer.import_raw(*pool.layout(), Location::Host, &addresses);
            (peer, remote.unwrap())
        };
        let read = peer.read(vec![0; 8], remote.slice(0..8).unwrap());
        assert_eq!(read.wait().unwrap(), [5; 8]);
    });
}
