//! A store that misbehaves, and files that shrink, under an agent that also has a peer.
//!
//! Every outcome is the right bytes or the right error, no buffer is written after it has come
//! back, and the peer is never lost. Each round is a process with a store of its own.

use std::fs::{self, File};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use support::{Channel, ObjectStore, PATIENCE, StoreFault, TempDir, eventually, pattern};
use xferguard::nixl::{
    Access, Agent, Backend, Descriptor, ErrorKind, Failure, Layout, Lease, MemoryKind, Metadata,
    Peer, Pool, Registration, RemoteKey, StorageSource, Transfer, Wait,
};

use crate::finding::{is_wanted, number};

const FAULTS_PER_ROUND: u64 = 50;
const BLOCK: usize = 16 << 10;
const MOST_BLOCKS: u32 = 24;
const CANARY: u8 = 0xCA;
/// A deadline that is meant to pass, and how late its error may be on a loaded machine.
const BRIEF: Duration = Duration::from_millis(100);
const LATENESS: Duration = Duration::from_secs(10);

#[test]
fn no_fault_of_a_store_gives_wrong_bytes_or_loses_a_peer() {
    if !is_wanted("store") {
        return support::skip("other faults were asked for");
    }
    let seed = number("CHAOS_SEED").unwrap_or(1);
    let rounds = number("CHAOS_ROUNDS").unwrap_or(1);
    for round in 0..rounds {
        // A round that fails is replayed with this as CHAOS_SEED.
        let seed = seed.wrapping_add(round).to_string();
        support::on_loopback(&[("CHAOS_SEED", &seed)], play_round);
    }
    let faults = rounds * FAULTS_PER_ROUND;
    println!("\nseed {seed}, {faults} faults of stores and files");
}

fn play_round() {
    let mut round = Round::start(number("CHAOS_SEED").unwrap());
    for case in 0..FAULTS_PER_ROUND {
        match case % 10 {
            0 | 1 => round.shrink_file(case),
            2 => round.silence_query(case),
            3 | 4 => round.write_object(case),
            _ => round.read_object(case),
        }
        round.use_peer();
    }
    round.agent.shutdown(PATIENCE).wait().unwrap();
    assert!(round.agent.quarantined().is_empty());
    for (case, lease) in &round.returned {
        let intact = lease.to_vec().iter().all(|&byte| byte == CANARY);
        assert!(
            intact,
            "case {case}: its buffer was written after it came back"
        );
    }
}

struct Round {
    random: Rng,
    store: ObjectStore,
    agent: Agent,
    pool: Registration,
    peer: Peer,
    remote: RemoteKey,
    _owner: support::Peer,
    /// The buffers that have come back, filled with `CANARY`.
    returned: Vec<(u64, Lease)>,
}

impl Round {
    fn start(seed: u64) -> Self {
        let (store, owner) = (ObjectStore::start(), support::peer("owner", &[], own));
        let set = |backend: Backend, (key, value)| backend.parameter(key, value);
        let agent = Agent::builder("client")
            .backend(Backend::new("UCX"))
            .backend(Backend::new("POSIX"))
            .backend(store.parameters().fold(Backend::new("OBJ"), set))
            .build()
            .unwrap();
        let blocks = FAULTS_PER_ROUND as usize * MOST_BLOCKS as usize;
        let pool = Pool::new(Layout::paged(blocks, BLOCK)).unwrap();
        let metadata = Metadata::from_bytes(&owner.recv()).unwrap();
        let descriptor = Descriptor::from_bytes(&owner.recv()).unwrap();
        let peer = agent.connect(&metadata).timeout(PATIENCE).wait().unwrap();
        Self {
            random: Rng::with_seed(seed),
            store,
            pool: agent.register(&pool).unwrap(),
            remote: peer.import(&descriptor).timeout(PATIENCE).wait().unwrap(),
            agent,
            peer,
            _owner: owner,
            returned: Vec::new(),
        }
    }

    fn read_object(&mut self, case: u64) {
        let is_scattered = self.random.bool();
        let lease = self.lease(case, is_scattered);
        let (key, len) = (case.to_string(), lease.len());
        self.store.put(&key, pattern::bytes(case, len));
        let fault = match self.random.u8(..4) {
            0 => StoreFault::Short(self.random.usize(1..len)),
            1 => StoreFault::Replaced(pattern::bytes(!case, len)),
            _ => self.fault(),
        };
        // An object that is replaced may be read again, and is then the new one.
        let seeds = [case, !case];
        let allowed = self.inject(&key, &fault);
        let source = StorageSource::object(&key, len);
        let storage = self.agent.register_storage(source).unwrap();
        let read = storage.read(lease, 0..len);
        self.judge(case, &fault, read, allowed, |bytes| {
            seeds
                .iter()
                .any(|&seed| pattern::mismatch(seed, bytes).is_none())
        });
    }

    fn write_object(&mut self, case: u64) {
        let mut lease = self.lease(case, false);
        let (key, len, fault) = (case.to_string(), lease.len(), self.fault());
        lease.write(0, &pattern::bytes(case, len)).unwrap();
        let allowed = self.inject(&key, &fault);
        let source = StorageSource::object(&key, len);
        let storage = self.agent.register_storage(source).unwrap();
        let (write, store) = (storage.write(lease, 0..len), self.store.clone());
        self.judge(case, &fault, write, allowed, |_| store.get(&key).is_some());
        // A write that timed out may have arrived, but not with the canary in it.
        let stored = self.store.get(&key).unwrap_or_default();
        assert_eq!(pattern::mismatch(case, &stored), None, "case {case}");
    }

    fn silence_query(&mut self, case: u64) {
        let key = case.to_string();
        self.store.put(&key, vec![0]);
        self.inject(&key, &StoreFault::Silent);
        let agent = self.agent.clone();
        let query = thread::spawn(move || agent.query(MemoryKind::Object, key));
        eventually("the store has the query", || self.store.held() > 0);
        self.use_peer();
        self.store.resume();
        assert!(query.join().unwrap().unwrap().is_some(), "case {case}");
    }

    fn shrink_file(&mut self, case: u64) {
        let is_scattered = self.random.bool();
        let (lease, folder) = (self.lease(case, is_scattered), TempDir::new());
        let (path, len) = (folder.path().join("file"), lease.len());
        fs::write(&path, pattern::bytes(case, len)).unwrap();
        let file = File::options().read(true).write(true).open(path).unwrap();
        let source = StorageSource::file(file.try_clone().unwrap(), len);
        let storage = self.agent.register_storage(source).unwrap();
        let left = self.random.usize(..len);
        let shrink = || file.set_len(left as u64).unwrap();
        if self.random.bool() {
            shrink();
        }
        let read = storage.read(lease, 0..len);
        shrink();
        // The kernel can see a file's new size before its status shows it.
        let allowed = &[ErrorKind::OutOfRange, ErrorKind::Native];
        self.judge(case, &StoreFault::Short(left), read, allowed, |bytes| {
            pattern::mismatch(case, bytes).is_none()
        });
    }

    /// A fault that reads and writes can both meet.
    fn fault(&mut self) -> StoreFault {
        match self.random.u8(..7) {
            0 => StoreFault::Slow(Duration::from_millis(self.random.u64(1..100))),
            1 | 2 => StoreFault::Silent,
            3 => StoreFault::Status(500),
            4 => StoreFault::Status(503),
            5 => StoreFault::Status(403),
            _ => StoreFault::Cut,
        }
    }

    /// Returns the errors that the fault may cause.
    fn inject(&mut self, key: &str, fault: &StoreFault) -> &'static [ErrorKind] {
        let (times, allowed): (_, &[_]) = match fault {
            StoreFault::Short(_) => (20, &[ErrorKind::OutOfRange]),
            StoreFault::Silent => (20, &[ErrorKind::TimedOut]),
            StoreFault::Status(403) => (self.random.u8(1..5), &[ErrorKind::Native]),
            _ => (self.random.u8(1..3), &[]),
        };
        (0..times).for_each(|_| self.store.inject(key, fault.clone()));
        allowed
    }

    fn judge(
        &mut self,
        case: u64,
        fault: &StoreFault,
        transfer: Transfer<Lease>,
        allowed: &[ErrorKind],
        is_right: impl FnOnce(&[u8]) -> bool,
    ) {
        let mut limit = PATIENCE;
        if let StoreFault::Silent = fault {
            eventually("the store has the request", || self.store.held() > 0);
            self.use_peer();
            limit = BRIEF;
        }
        let deadline = Instant::now() + limit;
        let result = transfer.timeout(limit).wait();
        assert!(
            Instant::now() < deadline + LATENESS,
            "case {case} ended late"
        );
        let lease = match result {
            Ok(mut lease) => {
                assert!(is_right(&lease.to_vec()), "case {case}: a false success");
                lease.fill(CANARY);
                lease
            }
            Err(failure) => {
                assert!(
                    allowed.contains(&failure.kind()),
                    "case {case}: {failure:?}"
                );
                self.take_back(failure)
            }
        };
        self.store.resume();
        self.returned.push((case, lease));
    }

    /// A buffer that comes back early has its canary before the store goes on.
    fn take_back(&self, failure: Failure<Lease>) -> Lease {
        let mut buffer = pin!(failure.buffer());
        let lease = match buffer
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(lease) => lease,
            Poll::Pending => {
                self.store.resume();
                buffer.wait()
            }
        };
        let mut lease = lease.expect("the buffer comes back");
        lease.fill(CANARY);
        lease
    }

    /// Blocks that no other case uses.
    fn lease(&mut self, case: u64, is_scattered: bool) -> Lease {
        let first = case as u32 * MOST_BLOCKS;
        let mut ids = Vec::from_iter(first..first + self.random.u32(1..=MOST_BLOCKS));
        if is_scattered {
            self.random.shuffle(&mut ids);
        }
        self.pool.lease(&ids).unwrap()
    }

    fn use_peer(&self) {
        let read = self
            .peer
            .read(vec![0; BLOCK], self.remote.blocks(&[0]).unwrap());
        pattern::check(
            0,
            &read.timeout(LATENESS).wait().expect("the peer is served"),
        );
    }
}

fn own(parent: Channel) {
    let agent = Agent::builder("owner").build().unwrap();
    let pool = Pool::exposed(Layout::paged(1, BLOCK)).unwrap();
    let pool = agent.register(&pool).unwrap();
    let mut lease = pool.lease_all().unwrap();
    lease.write(0, &pattern::bytes(0, BLOCK)).unwrap();
    let export = pool.export(Access::Read).unwrap();
    parent.send(agent.metadata().unwrap().to_bytes());
    parent.send(export.descriptor().to_bytes());
    // The parent says nothing: this lasts until it ends.
    _ = parent.recv_timeout(3 * PATIENCE);
}
