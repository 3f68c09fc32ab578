//! The owner's own checks, which a requester of this crate never gets as far as.

use memory::{Access, Pool, Wait};

use super::*;
use crate::Agent;

#[test]
fn an_owner_refuses_a_forbidden_out_of_range_or_stale_pull_and_writes_nothing() {
    let build = |name| {
        Agent::builder(name)
            .set("NET_DEVICES", "lo")
            .build()
            .unwrap()
    };
    let (owner, client, layout) = (build("owner"), build("client"), Layout::paged(2, 4096));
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
            layout: Layout::paged(1000, 4096),
            access: Access::ReadWrite,
            connection: readable.key.connection.clone(),
            regions: readable.key.regions.clone(),
            _token: None,
            ..*readable.key
        });
        peer.pull(
            local.lease(&[0]).unwrap(),
            RemoteKey { key }.blocks(&[block]).unwrap(),
        )
        .wait()
    };
    let cases = [
        (write_only.key.id, 0, ErrorKind::Forbidden),
        (readable.key.id, 2, ErrorKind::OutOfRange),
        (readable.key.id, 999, ErrorKind::OutOfRange),
        (0, 0, ErrorKind::Stale),
    ];
    for (key, block, expected) in cases {
        let failure = pull(key, block).unwrap_err();
        assert_eq!(failure.kind(), expected);
        assert_eq!(failure.try_buffer().unwrap().to_vec(), [0; 4096]);
    }
    assert_eq!(pull(readable.key.id, 1).unwrap().to_vec(), [1; 4096]);
}
