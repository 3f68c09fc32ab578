//! Atomic operations, on every path.

mod lifetime;

use std::thread;

use support::PATIENCE;
use ucx::*;

use crate::common::*;

/// Runs seeded operations on the word at `$offset`, and checks each against a local copy.
macro_rules! check_against_a_model {
    ($word:ident, $endpoint:expr, $remote:expr, $offset:expr) => {{
        let word = $remote
            .slice($offset..$offset + size_of::<$word>())
            .unwrap();
        let apply = |operation| $endpoint.atomic(&word, operation).wait().unwrap();
        let (mut random, mut model) = (fastrand::Rng::with_seed(1), apply(Atomic::Add(0 as $word)));
        for step in 0..28 {
            let new = random.$word(..);
            let (operation, next) = match step % 7 {
                0 => (Atomic::Add(new), model.wrapping_add(new)),
                1 => (Atomic::And(new), model & new),
                2 => (Atomic::Or(new), model | new),
                3 => (Atomic::Xor(new), model ^ new),
                4 => (Atomic::Swap(new), new),
                5 => (
                    Atomic::CompareSwap {
                        expected: model,
                        new,
                    },
                    new,
                ),
                _ => (
                    Atomic::CompareSwap {
                        expected: !model,
                        new,
                    },
                    model,
                ),
            };
            assert_eq!(apply(operation), model, "step {step}");
            model = next;
        }
        model.to_ne_bytes()
    }};
}

#[test]
fn every_operation_changes_its_word_and_nothing_else() {
    let owner = Owner::start(&[]);
    let mut expected = owner.ask("bytes");
    for (link, path) in cases(&PATHS) {
        let (endpoint, remote) = owner.contact.open(&worker(), link, path);
        expected[12..16].copy_from_slice(&check_against_a_model!(u32, endpoint, remote, 12));
        expected[BLOCK..][..8]
            .copy_from_slice(&check_against_a_model!(u64, endpoint, remote, BLOCK));
        assert!(owner.ask("bytes") == expected);
    }
    owner.finish();
}

#[test]
fn concurrent_additions_on_all_paths_lose_none() {
    let owner = Owner::start(&[]);
    let mut found: Vec<u64> = thread::scope(|scope| {
        let adders = PATHS.map(|path| {
            let (endpoint, remote) = owner.contact.open(&worker(), Link::Socket, path);
            scope.spawn(move || {
                let word = remote.slice(0..8).unwrap();
                let adds: Vec<_> = (0..500)
                    .map(|_| endpoint.atomic(&word, Atomic::Add(1)))
                    .collect();
                adds.into_iter()
                    .map(|add| add.wait().unwrap())
                    .collect::<Vec<_>>()
            })
        });
        adders
            .into_iter()
            .flat_map(|adder| adder.join().unwrap())
            .collect()
    });
    found.sort_unstable();
    assert!(found.iter().copied().eq(found[0]..found[0] + 1500));
    owner.finish();
}

#[test]
fn bad_words_permissions_and_revoked_keys_are_refused() {
    let server = Server::new(worker(), Layout::paged(4, 12));
    let before = server.bytes();
    for path in PATHS {
        let endpoint = server.contact.connect(&worker(), Link::Socket);
        let import = |export: &Export| {
            endpoint
                .import(export.descriptor())
                .path(path)
                .wait()
                .unwrap()
        };
        let add = |word: Result<RemoteBlocks>| {
            kind(endpoint.atomic(&word.unwrap(), Atomic::Add(1_u64)).wait())
        };
        let export = server.pool.export(Access::ReadWrite).unwrap();
        let remote = import(&export);
        assert_eq!(add(remote.slice(0..4)), ErrorKind::Mismatch);
        assert_eq!(add(remote.slice(4..12)), ErrorKind::InvalidInput);
        for access in [Access::Read, Access::Write] {
            let export = server.pool.export(access).unwrap();
            assert_eq!(add(import(&export).slice(0..8)), ErrorKind::Forbidden);
        }
        export.revoke().timeout(PATIENCE).wait().unwrap();
        assert_eq!(add(remote.slice(0..8)), ErrorKind::Stale);
    }
    assert_eq!(server.bytes(), before);
}

#[test]
fn the_owners_death_fails_operations_in_flight() {
    for (link, path) in cases(&TCP_PATHS) {
        let mut owner = Owner::start(&[("UCX_TLS", transport())]);
        let worker = worker();
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        let add = || endpoint.atomic(&remote.slice(0..8).unwrap(), Atomic::Add(1_u64));
        owner.process.freeze();
        assert_eq!(kind(add().timeout(BRIEF).wait()), ErrorKind::TimedOut);
        let waiting = add();
        owner.process.kill();
        assert_eq!(
            [kind(waiting.wait()), kind(add().wait())],
            [ErrorKind::PeerLost; 2]
        );
        worker.shutdown(PATIENCE).wait().unwrap();
    }
}

#[test]
fn clients_that_die_with_operations_in_flight_do_not_abort_the_owner() {
    let mut owner = Owner::start(&[("UCX_TLS", transport())]);
    for _ in 0..5 {
        let mut client = support::peer("client", &[], |parent| {
            let contact = Contact::receive(|| parent.recv());
            let endpoint = contact.connect(&worker(), Link::Socket);
            let word = endpoint
                .import(&contact.descriptor)
                .wait()
                .unwrap()
                .slice(0..8)
                .unwrap();
            parent.send("ready");
            parent.expect("go");
            (0..200).for_each(|_| drop(endpoint.atomic(&word, Atomic::Add(1_u64))));
            parent.send("sent");
            parent.recv();
        });
        owner.contact.send(|bytes| client.send(bytes));
        client.expect("ready");
        // The owner then answers into a socket that has been closed.
        owner.process.freeze();
        client.send("go");
        client.expect("sent");
        client.kill();
        owner.process.resume();
        support::eventually("it lets the client go", || owner.ask("holders") == [0]);
    }
    owner.finish();
}
