//! An atomic operation holds its key and its reply's place for as long as it needs them.

use support::{PATIENCE, eventually};
use ucx::*;

use crate::common::*;

#[test]
fn dropped_operations_outlive_their_key_and_endpoint_and_take_effect() {
    let mut owner = Owner::start(&[]);
    let count = |owner: &Owner| u64::from_ne_bytes(owner.ask("bytes")[..8].try_into().unwrap());
    for (link, path) in cases(&PATHS) {
        let (before, worker) = (
            count(&owner),
            builder().drain_timeout(PATIENCE).build().unwrap(),
        );
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        owner.process.freeze();
        for _ in 0..100 {
            drop(endpoint.atomic(&remote.slice(0..8).unwrap(), Atomic::Add(1_u64)));
        }
        drop((endpoint, remote));
        owner.process.resume();
        worker.shutdown(PATIENCE).wait().unwrap();
        assert_eq!(count(&owner), before.wrapping_add(100));
        eventually("the key is given back", || owner.ask("holders") == [0]);
    }
    owner.finish();
}
