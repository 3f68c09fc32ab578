//! An object store that is short, slow, silent or failing.

use std::thread;
use std::time::Duration;

use nixl::{
    Agent, AgentBuilder, Backend, ErrorKind, Layout, MemoryKind, Pool, Storage, StorageSource, Wait,
};
use support::{ObjectStore, PATIENCE, StoreFault, eventually, pattern};

use crate::rig::*;

const KEY: &str = "cache";
const LEN: usize = 4 * BLOCK;

/// A store that holds pattern 1 under `KEY`, and an agent that has registered that object.
fn stored(builder: AgentBuilder) -> (ObjectStore, Agent, Storage) {
    let store = ObjectStore::start();
    store.put(KEY, pattern::bytes(1, LEN));
    let set = |backend: Backend, (key, value)| backend.parameter(key, value);
    let backend = store.parameters().fold(Backend::new("OBJ"), set);
    let agent = builder
        .backend(backend.parameter("num_threads", "2"))
        .build()
        .unwrap();
    let storage = agent.register_storage(StorageSource::object(KEY, LEN));
    (store, agent, storage.unwrap())
}

#[test]
fn a_read_past_the_end_of_a_short_object_fails() {
    support::in_network_namespace(&[], || {
        let (store, _agent, storage) = stored(Agent::builder("objects"));
        for len in [1000, 3 * BLOCK + 1, LEN - 1] {
            store.put(KEY, pattern::bytes(1, len));
            let whole = storage.read(vec![0; LEN], 0..LEN).wait();
            assert_eq!(kind(whole.map(drop)), ErrorKind::OutOfRange);
            let scattered = storage.read(vec![vec![0; BLOCK]; 4], 0..LEN).wait();
            assert_eq!(kind(scattered.map(drop)), ErrorKind::OutOfRange);
            pattern::check(1, &storage.read(vec![0; len], 0..len).wait().unwrap());
        }
    });
}

#[test]
fn no_last_byte_is_taken_for_a_short_object() {
    support::in_network_namespace(&[], || {
        let (store, _agent, storage) = stored(Agent::builder("objects"));
        store.put(KEY, Vec::from_iter(0..=255));
        for last in 0..256 {
            let read = storage.read(vec![0; 1], last..last + 1).wait();
            assert_eq!(read.unwrap(), [last as u8]);
        }
    });
}

#[test]
fn an_object_that_is_replaced_during_a_scattered_read_gives_no_blend() {
    support::in_network_namespace(&[], || {
        let (store, agent, _) = stored(Agent::builder("objects"));
        let (blocks, len) = (160, 160 * BLOCK);
        store.put("large", pattern::bytes(1, len));
        store.inject("large", StoreFault::Replaced(pattern::bytes(2, len)));
        let pool = Pool::new(Layout::paged(blocks, BLOCK)).unwrap();
        let registration = agent.register(&pool).unwrap();
        let lease = registration.lease(&Vec::from_iter((0..blocks as u32).rev()));
        let storage = agent.register_storage(StorageSource::object("large", len));
        let read = storage.unwrap().read(lease.unwrap(), 0..len);
        pattern::check(1, &read.wait().unwrap().to_vec());
    });
}

#[test]
fn one_failed_answer_fails_no_transfer() {
    support::in_network_namespace(&[], || {
        let (store, _agent, storage) = stored(Agent::builder("objects"));
        let faults = [
            StoreFault::Status(503),
            StoreFault::Status(500),
            StoreFault::Cut,
        ];
        for (seed, fault) in (2..).zip(faults) {
            store.inject(KEY, fault.clone());
            let write = storage.write(pattern::bytes(seed, LEN), 0..LEN);
            write.wait().unwrap();
            assert!(store.get(KEY).unwrap() == pattern::bytes(seed, LEN));
            for len in [LEN, 8] {
                store.inject(KEY, fault.clone());
                let read = storage.read(vec![0; len], 0..len).wait();
                pattern::check(seed, &read.unwrap());
            }
        }
    });
}

#[test]
fn a_key_that_nixl_would_change_is_refused() {
    support::in_network_namespace(&[], || {
        let (store, agent, _) = stored(Agent::builder("objects"));
        for key in ["", "/", "/a", "a//b", "./a", "a/../b", "../b"] {
            let refused = agent.register_storage(StorageSource::object(key, 1));
            assert_eq!(kind(refused), ErrorKind::InvalidInput);
            let refused = agent.query(MemoryKind::Object, key);
            assert_eq!(kind(refused), ErrorKind::InvalidInput);
        }
        for (key, sent) in [("a/b.c/", "a/b.c/"), ("a?b#\r\n", "a%3Fb%23%0D%0A")] {
            let storage = agent.register_storage(StorageSource::object(key, 1));
            storage.unwrap().write(vec![7], 0..1).wait().unwrap();
            assert_eq!(store.get(sent), Some(vec![7]));
        }
    });
}

#[test]
fn an_agent_serves_peers_and_storage_while_a_query_waits() {
    support::in_network_namespace(&[], || {
        let both = builder("objects", TCP).backend(Backend::new("UCX"));
        let (store, agent, storage) = stored(both);
        let owner = Owner::start(TCP, 1);
        let (peer, remote) = owner.connect(&agent);
        // The SDK gives up on a silent request, and sends another.
        (0..20).for_each(|_| store.inject("other", StoreFault::Silent));
        thread::scope(|scope| {
            let query = scope.spawn(|| agent.query(MemoryKind::Object, "other"));
            eventually("the store has the query", || store.held() > 0);
            let read = peer.read(vec![0; BLOCK], remote.blocks(&[0]).unwrap());
            assert!(read.wait().unwrap() == contents([0]));
            pattern::check(1, &storage.read(vec![0; LEN], 0..LEN).wait().unwrap());
            assert_eq!(kind(agent.shutdown(BRIEF).wait()), ErrorKind::TimedOut);
            store.resume();
            assert_eq!(query.join().unwrap().unwrap(), None);
        });
    });
}

#[test]
fn many_queries_of_many_objects_are_answered_in_order() {
    support::in_network_namespace(&[], || {
        let (store, agent, _) = stored(Agent::builder("objects"));
        let keys = Vec::from_iter((0..150).map(|index| format!("block/{index}")));
        (keys.iter().step_by(7)).for_each(|key| store.put(key, vec![1]));
        let lengths = [150, 0, 64, 65, 1, 2, 3, 4, 5, 6, 7, 8];
        let queries = lengths.map(|len| agent.query_many(MemoryKind::Object, &keys[..len]));
        for (len, query) in lengths.into_iter().zip(queries) {
            let found = Vec::from_iter(query.wait().unwrap().iter().map(Option::is_some));
            assert_eq!(found, Vec::from_iter((0..len).map(|index| index % 7 == 0)));
        }
        let refused = agent.query_many(MemoryKind::Object, ["a", "a//b"]).wait();
        assert!(refused.unwrap_err().to_string().contains("name 1"));
        // A failure is not an answer of "none".
        store.inject("forbidden", StoreFault::Status(403));
        let failed = agent.query_many(MemoryKind::Object, [KEY, "forbidden"]);
        assert_eq!(kind(failed.wait()), ErrorKind::Native);
    });
}

#[test]
fn a_query_to_a_silent_store_times_out_and_asks_no_more() {
    support::in_network_namespace(&[], || {
        let (store, agent, _) = stored(Agent::builder("objects"));
        (0..200).for_each(|_| store.inject("silent", StoreFault::Silent));
        let names = [["silent"; 64], ["later"; 64]].concat();
        let first = agent.query_many(MemoryKind::Object, names);
        eventually("the store has the query", || store.held() > 0);
        assert_eq!(kind(first.timeout(BRIEF).wait()), ErrorKind::TimedOut);
        // The last of these finds every thread taken.
        let queries = [(); 8].map(|()| agent.query_many(MemoryKind::Object, ["silent"]));
        queries[7].cancel();
        let kinds = queries.map(|query| kind(query.timeout(Duration::ZERO).wait()));
        assert_eq!(kinds[6..], [ErrorKind::TimedOut, ErrorKind::Cancelled]);
        store.resume();
        store.inject("later", StoreFault::Status(403));
        assert!(agent.query(MemoryKind::Object, KEY).unwrap().is_some());
        agent.shutdown(PATIENCE).wait().unwrap();
        assert_eq!(store.faults_left("later"), 1);
        let late = agent.query_many(MemoryKind::Object, [KEY]);
        assert_eq!(kind(late.wait()), ErrorKind::Closed);
    });
}

#[test]
fn a_shutdown_does_not_wait_for_a_silent_store() {
    support::in_network_namespace(&[], || {
        let (store, agent, storage) = stored(Agent::builder("objects"));
        (0..20).for_each(|_| store.inject(KEY, StoreFault::Silent));
        let read = storage.read(vec![0; LEN], 0..LEN);
        eventually("the store has the read", || store.held() > 0);
        let shutdown = agent.shutdown(Duration::ZERO);
        assert_eq!(kind(shutdown.wait()), ErrorKind::TimedOut);
        let failure = read.wait().map(drop).unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Cancelled);
        assert_eq!(agent.quarantined().bytes(), LEN);
        store.resume();
        assert!(failure.buffer().wait().is_some());
    });
}

#[test]
fn a_process_exits_while_a_store_is_silent() {
    support::in_network_namespace(&[], || {
        let (store, agent, storage) = stored(Agent::builder("objects"));
        (0..20).for_each(|_| store.inject(KEY, StoreFault::Silent));
        drop(storage.read(vec![0; LEN], 0..LEN).timeout(PATIENCE));
        eventually("the store has the read", || store.held() > 0);
        assert_eq!(kind(agent.shutdown(BRIEF).wait()), ErrorKind::TimedOut);
    });
}
