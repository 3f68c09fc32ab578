//! Failures that the public API cannot bring about: refused requests and misbehaving peers.

mod bursts;
mod lists;
mod overload;
mod verbs;

use memory::engine::{Selection, into_raw};
use support::{PATIENCE, eventually, pattern};
use ucx_sys::{UCS_ERR_CANCELED, UCS_ERR_NO_MEMORY, ucs_status_t};

use crate::direct::Direction;
use crate::native::Status;
use crate::wire::Control;
use crate::*;

const BLOCK: usize = 32 << 10;
const BLOCKS: usize = 8;

/// Two workers. The owner's pool is filled from seed 1.
struct Rig {
    reader: Worker,
    owner: Worker,
    pool: Registration<Exposed>,
    export: Export,
}

impl Rig {
    fn new(access: Access) -> Self {
        // SAFETY: both workers are in this process.
        let context = unsafe { Context::builder().allow_unguarded() }
            .devices([support::devices()])
            .build()
            .unwrap();
        // A heartbeat must not use up an injected fault.
        let builder = context.worker().heartbeat(PATIENCE, PATIENCE * 2);
        let (reader, owner) = (builder.clone().build().unwrap(), builder.build().unwrap());
        let pool = Pool::exposed(Layout::paged(2 * BLOCKS, BLOCK)).unwrap();
        let data = pattern::bytes(1, 2 * BLOCKS * BLOCK);
        pool.lease_all().unwrap().write(0, &data).unwrap();
        let pool = owner.register(&pool).unwrap();
        let export = pool.export(access).unwrap();
        Self {
            reader,
            owner,
            pool,
            export,
        }
    }

    /// An endpoint, and blocks of which no two are neighbours.
    fn open(&self, path: Path) -> (Endpoint, RemoteBlocks) {
        let connect = self.reader.connect_to(&self.owner.address().unwrap());
        let endpoint = connect.timeout(PATIENCE).wait().unwrap();
        let import = endpoint.import(self.export.descriptor());
        let remote = import.path(path).wait().unwrap();
        let ids: Vec<_> = (0..BLOCKS as u32).map(|index| index * 2).collect();
        (endpoint, remote.blocks(&ids).unwrap())
    }

    /// Has UCX refuse the reader's next request but `skip`.
    fn inject(&self, skip: usize, status: ucs_status_t) {
        let fault = Some((skip, Status(status)));
        self.reader.lock().worker().unwrap().fault.set(fault);
    }

    fn finish(self) {
        self.reader.shutdown(PATIENCE).wait().unwrap();
        self.owner.shutdown(PATIENCE).wait().unwrap();
        assert!(self.reader.quarantined().is_empty());
    }
}

fn busy_worker() -> Worker {
    let context = Context::builder().devices([support::devices()]).build();
    context.unwrap().worker().busy_poll(true).build().unwrap()
}

#[test]
fn two_threads_that_each_lock_two_workers_do_not_deadlock() {
    let (first, second) = (busy_worker(), busy_worker());
    let threads = [(first.clone(), second.clone()), (second, first)].map(|(one, other)| {
        std::thread::spawn(move || {
            let (one, other) = (&one.handle.shared, &other.handle.shared);
            for _ in 0..200 {
                one.lock_with(other, |_, _| std::thread::yield_now());
            }
        })
    });
    eventually("both end", || threads.iter().all(|it| it.is_finished()));
}

/// The first, a middle and the last request of a transfer, and a native put's flush.
const FAILURES: [(Path, bool, usize); 10] = [
    (Path::Native, false, 0),
    (Path::Native, false, BLOCKS / 2),
    (Path::Native, false, BLOCKS - 1),
    (Path::Native, true, 0),
    (Path::Native, true, BLOCKS / 2),
    (Path::Native, true, BLOCKS - 1),
    (Path::Native, true, BLOCKS),
    (Path::Served, true, 0),
    (Path::Served, true, 2),
    (Path::Served, true, 4),
];

mod lifetime {
    use super::*;

    #[test]
    fn a_get_of_one_request_keeps_a_registration_that_is_dropped_under_it() {
        let rig = Rig::new(Access::Read);
        let (endpoint, blocks) = rig.open(Path::Native);
        let pool = Pool::new(Layout::paged(1, BLOCK)).unwrap();
        let local = rig.reader.register(&pool).unwrap();
        let mapped = std::sync::Arc::downgrade(&local.inner.mapped);
        let stopped = rig.owner.lock();
        let get = endpoint.get(local.lease_all().unwrap(), blocks.key.blocks(&[0]).unwrap());
        drop(local);
        // An RDMA card would complete it by itself.
        assert!(mapped.strong_count() > 0 || support::on_verbs());
        drop(stopped);
        pattern::check(1, &get.timeout(PATIENCE).wait().unwrap().to_vec());
        eventually("it is unregistered", || mapped.strong_count() == 0);
        rig.finish();
    }

    #[test]
    fn an_allocation_that_fails_before_or_within_a_batch_resolves_it_once() {
        let rig = Rig::new(Access::ReadWrite);
        let pool = Pool::new(Layout::paged(BLOCKS, BLOCK)).unwrap();
        let local = rig.reader.register(&pool).unwrap();
        for (path, put, skip) in FAILURES {
            let (endpoint, blocks) = rig.open(path);
            let transfer = |lease| match put {
                true => endpoint.put(lease, blocks.clone()),
                false => endpoint.get(lease, blocks.clone()),
            };
            // While the owner is stopped, what was posted before the failure stays in flight.
            let stopped = rig.owner.lock();
            rig.inject(skip, UCS_ERR_NO_MEMORY);
            let mut failure = transfer(local.lease_all().unwrap()).wait().unwrap_err();
            let kind = failure.kind();
            assert_eq!(kind, ErrorKind::OutOfMemory, "{path} {put} {skip}");
            // An RDMA card would complete them by itself.
            if (1..BLOCKS).contains(&skip) && !support::on_verbs() {
                failure = failure
                    .try_buffer()
                    .expect_err("a fragment released the batch");
            }
            drop(stopped);
            drop(transfer(failure.buffer().wait().unwrap()).wait().unwrap());
            assert_eq!(local.free_blocks(), BLOCKS);
            endpoint.close().wait().unwrap();
        }
        rig.finish();
    }
}

#[test]
fn a_failed_element_reports_the_endpoints_error_and_never_cancelled() {
    let rig = Rig::new(Access::ReadWrite);
    for (path, put, skip) in FAILURES {
        let (endpoint, blocks) = rig.open(path);
        // An empty element on either side of every other.
        let mut links = vec![Vec::new()];
        (0..BLOCKS).for_each(|_| links.extend([vec![0; BLOCK], Vec::new()]));
        rig.inject(skip, UCS_ERR_CANCELED);
        let transfer = match put {
            true => endpoint.put(links, blocks),
            false => endpoint.get(links, blocks),
        };
        let failure = transfer.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost, "{path} {put} {skip}");
        assert_eq!(failure.to_string(), endpoint.lost().wait().to_string());
        assert_eq!(failure.buffer().wait().unwrap().len(), 2 * BLOCKS + 1);
    }
    rig.finish();
}

#[test]
fn the_owner_refuses_a_served_access_that_the_initiator_did_not_check() {
    use ErrorKind::{Forbidden, OutOfRange};

    let inside = Selection::slice(&Layout::paged(1, 8), 0..8).unwrap();
    let size = 2 * BLOCKS * BLOCK;
    let beyond = Selection::slice(&Layout::paged(2, size), size - 4..size + 4).unwrap();
    let other_region = Selection::slice(&Layout::paged(1, 8).with_regions(2), 8..16).unwrap();
    for (access, direction, selection, expected) in [
        (Access::Read, Direction::Put, &inside, Forbidden),
        (Access::Write, Direction::Get, &inside, Forbidden),
        (Access::Read, Direction::Get, &beyond, OutOfRange),
        (Access::Write, Direction::Put, &beyond, OutOfRange),
        (Access::Write, Direction::Put, &other_region, OutOfRange),
    ] {
        let rig = Rig::new(access);
        let (endpoint, blocks) = rig.open(Path::Served);
        let run = crate::engine::Run {
            connection: endpoint.connection,
            key: blocks.key.0.key.id,
            direction,
            buffer: into_raw(vec![0_u8; 8]),
            remote: selection,
        };
        // SAFETY: the served path gives the selection only to the owner, and the buffer is a vector.
        let transfer =
            unsafe { (endpoint.handle.shared).transfer(run, |it| Transfer::<Vec<u8>>::new(it)) };
        let failure = transfer.timeout(PATIENCE).wait().unwrap_err();
        assert_eq!(failure.kind(), expected);
        pattern::check(1, &rig.pool.lease_all().unwrap().to_vec());
        endpoint.flush().wait().unwrap();
        rig.finish();
    }
}

#[test]
fn a_descriptor_that_claims_more_than_was_exported_is_refused() {
    let rig = Rig::new(Access::Read);
    let (endpoint, _) = rig.open(Path::Direct);
    let (access, layout) = (Access::ReadWrite, Layout::paged(1 << 20, BLOCK));
    let (real, geometry) = (
        rig.export.descriptor(),
        memory::engine::Geometry::uniform(layout),
    );
    for claim in [
        Descriptor {
            access,
            ..real.clone()
        },
        Descriptor { geometry, ..*real },
    ] {
        let error = endpoint.import(&claim).wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
    }
    rig.finish();
}

#[test]
fn a_peer_that_was_given_no_descriptor_cannot_guess_one() {
    let rig = Rig::new(Access::Read);
    let (endpoint, _) = rig.open(Path::Served);
    // Another worker's first export, as the peer could make one to see.
    let export = Rig::new(Access::Read).export.descriptor().export;
    let guess = Descriptor {
        export,
        ..rig.export.descriptor().clone()
    };
    let refusal = endpoint.import(&guess).wait().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Stale);
    rig.finish();
}

#[test]
fn a_babbling_peer_loses_its_own_connection_and_no_other() {
    let rig = Rig::new(Access::Read);
    let ((babbler, _), (healthy, blocks)) = (rig.open(Path::Served), rig.open(Path::Served));
    let grant = Control::Grant { key: 1, holder: 1 };
    let connection = babbler.connection;
    babbler.lock().send_control(connection, grant, &[0xff; 100]);
    let error = babbler.lost().timeout(PATIENCE).wait();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    healthy.get(vec![0; blocks.len()], blocks).wait().unwrap();
    eventually("the owner has let go", || rig.export.holders() == 0);
    rig.finish();
}

#[test]
fn a_later_releases_optional_message_is_ignored() {
    let rig = Rig::new(Access::Read);
    let (endpoint, blocks) = rig.open(Path::Served);
    let mut state = endpoint.lock();
    state.send_control(endpoint.connection, Control::Optional(&[128, 1]), &[2; 100]);
    drop(state);
    endpoint.get(vec![0; blocks.len()], blocks).wait().unwrap();
    rig.finish();
}

#[test]
fn a_later_greeting_ends_its_connection_and_says_to_upgrade() {
    let rig = Rig::new(Access::Read);
    let listener = rig.owner.listen(support::any_port()).unwrap();
    let connect = rig.reader.connect(listener.local_addr());
    let accept = listener.accept().wait().unwrap().accept();
    let (later, earlier) = (connect.wait().unwrap(), accept.wait().unwrap());
    let mut state = later.lock();
    state.send_control(later.connection, Control::Hello, b"XFGDUHLO\x03\0\0\0\0\0");
    drop(state);
    let error = earlier.lost().timeout(PATIENCE).wait();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("upgrade"), "{error}");
}

#[test]
fn a_stored_address_of_the_first_protocol_is_refused_and_names_both_versions() {
    let rig = Rig::new(Access::Read);
    let current = rig.owner.address().unwrap();
    let first = memory::engine::wire::Format {
        tag: *b"UADR",
        version: 1,
        name: "",
        limit: 0,
    };
    let stored = first.seal(|writer| _ = writer.u64(current.worker).bytes(current.as_raw()));
    let address = Address::from_bytes(&stored).unwrap();
    let error = rig.reader.connect_to(&address).wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let text = error.to_string();
    assert!(text.contains("version 1"), "{text}");
    assert!(text.contains("version 2"), "{text}");
}

#[test]
fn workers_connect_by_address_whichever_has_made_more_endpoints() {
    for reader_is_ahead in [true, false] {
        if !reader_is_ahead && support::on_verbs() {
            return support::skip("over RDMA, the side that is behind must connect again");
        }
        let rig = Rig::new(Access::Read);
        let (ahead, behind) = match reader_is_ahead {
            true => (&rig.reader, &rig.owner),
            false => (&rig.owner, &rig.reader),
        };
        // Endpoints that never greet, as when the network was down.
        let address = behind.address().unwrap();
        for _ in 0..6 {
            // SAFETY: the address is whole.
            let endpoint = unsafe { ahead.connect_to_raw(address.as_raw()) };
            endpoint.wait().unwrap().close().wait().unwrap();
        }
        ahead.lock().dialled.insert(address.worker, 6);
        let (endpoint, blocks) = rig.open(Path::Served);
        let get = endpoint.get(vec![0; blocks.len()], blocks);
        get.timeout(PATIENCE).wait().unwrap();
        assert_eq!(endpoint.lock().connections[endpoint.connection].sequence, 6);
        rig.finish();
    }
}

#[test]
fn a_flush_does_not_overtake_a_control_message_that_is_yet_to_be_posted() {
    let rig = Rig::new(Access::Read);
    let (endpoint, _) = rig.open(Path::Served);
    let mut state = rig.reader.lock();
    // As during progress, when nothing can be posted.
    let native = state.native.take();
    state.send_control(endpoint.connection, Control::Pong, &[]);
    state.native = native;
    // The fault falls on whichever is posted first, and a lost control message ends the connection.
    let fault = Some((0, Status(UCS_ERR_NO_MEMORY)));
    state.native.as_ref().unwrap().fault.set(fault);
    let flush = state.flush(endpoint.connection);
    drop(state);
    assert!(Completion::new(flush).wait().is_err());
    assert!(endpoint.error().is_some());
}

#[test]
fn a_busy_polling_future_that_takes_no_turn_leaves_progress_to_the_driver() {
    let worker = busy_worker();
    let turns = worker.lock().busy_turns;
    let receive = worker.tag_receive(1, vec![0; 8]);
    receive.cancel();
    assert_eq!(receive.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(worker.lock().busy_turns, turns);
}
