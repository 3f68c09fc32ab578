//! Fences, and flushing a whole worker.

use support::{PATIENCE, pattern};
use ucx::*;

use crate::common::*;
use crate::partner::Partner;

const LEN: usize = 8 << 20;

/// The data goes by the owner, which is frozen, and the flag would need nothing from it.
fn keys(owner: &Owner, path: Path) -> (Endpoint, RemoteKey, RemoteKey) {
    let (endpoint, slow) = owner.contact.open(&worker(), Link::Socket, path);
    let direct = endpoint
        .import(&owner.contact.descriptor)
        .path(Path::Direct);
    (endpoint, slow, direct.wait().unwrap())
}

#[test]
fn a_fence_orders_operations_on_different_paths() {
    let mut owner = Owner::start(&[]);
    for (seed, path) in (10..).zip(TCP_PATHS) {
        let (endpoint, slow, direct) = keys(&owner, path);
        let data = pattern::bytes(seed, LEN);
        let last = u64::from_ne_bytes(data[LEN - 8..].try_into().unwrap());
        owner.process.freeze();
        let put = endpoint.put(data, slow.slice(0..LEN).unwrap());
        endpoint.fence().unwrap();
        let get = endpoint.get(vec![0; 8], direct.slice(0..8).unwrap());
        let swap = endpoint.atomic(&direct.slice(LEN - 8..LEN).unwrap(), Atomic::Swap(7_u64));
        (0..2).for_each(|_| endpoint.fence().unwrap());
        let after = endpoint.get(vec![0; 8], slow.slice(LEN - 8..LEN).unwrap());
        owner.process.resume();
        assert_eq!(after.wait().unwrap(), 7_u64.to_ne_bytes());
        assert_eq!(swap.wait().unwrap(), last);
        assert_eq!(get.wait().unwrap(), put.wait().unwrap()[..8]);
    }
    owner.finish();
}

#[test]
fn a_fence_outlasts_the_failure_of_one_operation_before_it() {
    let mut owner = Owner::start(&[]);
    let (endpoint, slow, direct) = keys(&owner, Path::Served);
    owner.process.freeze();
    let get = endpoint.get(vec![0; 8], slow.slice(0..8).unwrap());
    let data = endpoint.put(vec![1; 8], slow.slice(0..8).unwrap());
    endpoint.fence().unwrap();
    get.cancel();
    let flag = endpoint.put(vec![2; 8], direct.slice(0..8).unwrap());
    owner.process.resume();
    assert!(data.wait().is_ok() && flag.wait().is_ok());
    let read = endpoint.get(vec![0; 8], direct.slice(0..8).unwrap());
    assert_eq!(read.wait().unwrap(), [2; 8]);
    owner.finish();
}

#[test]
fn a_failure_calls_off_what_waits_behind_its_fence() {
    let mut owner = Owner::start(&[]);
    let before = owner.ask("bytes");
    let (endpoint, slow, direct) = keys(&owner, Path::Served);
    let flag = || endpoint.put(vec![1; 8], direct.slice(0..8).unwrap());
    owner.process.freeze();
    let first = endpoint.get(vec![0; 8], slow.slice(0..8).unwrap());
    endpoint.fence().unwrap();
    let (kept, timed_out) = (flag(), flag());
    endpoint.fence().unwrap();
    let behind = flag();
    assert_eq!(kind(timed_out.timeout(BRIEF).wait()), ErrorKind::TimedOut);
    assert_eq!(kind(behind.wait()), ErrorKind::Cancelled);
    assert_eq!(kind(first.timeout(BRIEF).wait()), ErrorKind::TimedOut);
    let failure = kept.wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Cancelled);
    assert_eq!(failure.try_buffer().unwrap(), [1; 8]);
    owner.process.resume();
    assert!(owner.ask("bytes") == before);
    flag().timeout(PATIENCE).wait().unwrap();
    owner.finish();
}

#[test]
fn the_owners_death_fails_what_waits_behind_a_fence() {
    let mut owner = Owner::start(&[]);
    let (endpoint, slow, direct) = keys(&owner, Path::Native);
    owner.process.freeze();
    drop(endpoint.get(vec![0; LEN], slow.slice(0..LEN).unwrap()));
    endpoint.fence().unwrap();
    drop(endpoint.get(vec![0; 8], direct.slice(0..8).unwrap()));
    let held = endpoint.get(vec![0; 8], direct.slice(0..8).unwrap());
    owner.process.kill();
    assert_eq!(
        [kind(held.wait()), kind(endpoint.fence())],
        [ErrorKind::PeerLost; 2]
    );
}

#[test]
fn a_workers_flush_waits_for_every_peer() {
    let worker = worker();
    let partners = LINKS.map(|link| Partner::start(&worker, link, &[]));
    for partner in &partners {
        drop(partner.endpoint.tag_send_sync(1, vec![1; 8]));
    }
    for partner in &partners {
        assert_eq!(
            kind(worker.flush().timeout(BRIEF).wait()),
            ErrorKind::TimedOut
        );
        partner.ask("receive", 1, 0);
    }
    worker.flush().timeout(PATIENCE).wait().unwrap();
    partners.into_iter().for_each(Partner::finish);
}
