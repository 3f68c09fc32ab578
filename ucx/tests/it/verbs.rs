//! What differs on an RDMA adapter. The tests that need none run over TCP too.

use std::os::fd::AsRawFd;
use std::process::Command;
use std::{fs, ptr, slice};

use bytes::Bytes;
use support::{Channel, Env, PATIENCE, TempDir, pattern};
use ucx::*;

use crate::common::*;

/// More than one step of a transfer, and aligned to nothing.
const LEN: usize = (2 << 20) + 77;

static CONSTANT: [u8; 100_000] = [7; 100_000];

/// A read-only map of a file with the pattern of `seed`.
fn file_map(seed: u64) -> Bytes {
    let folder = TempDir::new();
    let path = folder.path().join("weights");
    fs::write(&path, pattern::bytes(seed, LEN)).unwrap();
    let file = fs::File::open(path).unwrap();
    // SAFETY: nothing changes the file, and the map is never removed.
    Bytes::from_static(unsafe {
        let (access, file) = (libc::PROT_READ, file.as_raw_fd());
        let start = libc::mmap(ptr::null_mut(), LEN, access, libc::MAP_SHARED, file, 0);
        assert_ne!(start, libc::MAP_FAILED);
        slice::from_raw_parts(start.cast(), LEN)
    })
}

/// Each is one buffer, of one link or several.
fn read_only_buffers() -> Vec<Vec<Bytes>> {
    let constant = |len| Bytes::from_static(&CONSTANT[..len]);
    let mut buffers =
        Vec::from_iter([8, 256, 1000, 20_000, 100_000].map(|len| vec![constant(len)]));
    buffers.push(vec![file_map(2)]);
    let heap = Bytes::from(pattern::bytes(3, 70_000));
    buffers.push(vec![
        heap,
        Bytes::new(),
        constant(9000),
        file_map(4).slice(5..300_000),
    ]);
    buffers
}

#[test]
fn read_only_memory_is_put_on_every_path() {
    let server = Server::new(worker(), Layout::paged(128, BLOCK));
    for path in PATHS {
        let (endpoint, remote) = server.contact.open(&worker(), Link::Socket, path);
        for links in read_only_buffers() {
            let bytes = links.concat();
            server.pool.lease_all().unwrap().fill(0);
            let target = remote.slice(3..3 + bytes.len()).unwrap();
            endpoint
                .put(links, target)
                .timeout(PATIENCE)
                .wait()
                .unwrap();
            assert!(server.bytes()[3..][..bytes.len()] == bytes, "{path:?}");
        }
    }
}

#[test]
fn read_only_memory_is_sent_as_either_kind_of_message() {
    let [ours, theirs] = [worker(), worker()];
    let (near, far) = pair(&ours, &theirs);
    for links in read_only_buffers() {
        let bytes = links.concat();
        let sends = (near.send(2, links.clone()), near.tag_send(2, links));
        assert!(far.receive(2).timeout(PATIENCE).wait().unwrap().data() == bytes);
        let tagged = far.tag_receive_vec(2).timeout(PATIENCE).wait().unwrap();
        assert!(tagged.into_buffer() == bytes);
        sends.0.wait().unwrap();
        sends.1.wait().unwrap();
    }
}

#[test]
fn buffers_past_the_limit_on_locked_memory_are_moved_and_pools_refused() {
    if !support::needs_verbs() {
        return;
    }
    support::isolated(&[], || {
        support::limit_locked_memory(1 << 30);
        let (owner, worker) = (Owner::start(&[]), worker());
        let (endpoint, remote) = owner.contact.open(&worker, Link::Socket, Path::Native);
        support::limit_locked_memory(128 << 20);
        let ids = Vec::from_iter((0..80).map(|index| 3 * index));
        let blocks = remote.blocks(&ids).unwrap();
        let data = pattern::bytes(5, blocks.len());
        let data = endpoint.put(data, blocks.clone()).wait().unwrap();
        assert!(endpoint.get(vec![0; data.len()], blocks).wait().unwrap() == data);

        let pool = Pool::new(Layout::paged(1, BLOCK)).unwrap();
        let error = worker.register(&pool).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitReached);
        assert!(error.to_string().contains("ulimit -l"), "{error}");
        owner.finish();
    });
}

/// A goodbye must not be lost with its sender's queue pair.
#[test]
fn connections_by_address_close_without_a_timeout() {
    // With a second lane on TCP, as a host has by default, and without.
    let both = format!("{},lo", support::devices());
    for devices in [support::devices(), both] {
        let worker = || {
            let mut context = Context::builder().devices([&devices]);
            if support::on_verbs() {
                // Or UCX would find the queue pair gone, and end the wait by itself.
                context = (context.set("RC_RETRY_COUNT", "7")).set("KEEPALIVE_INTERVAL", "60s");
            }
            let context = context.build().unwrap();
            let builder = context.worker().heartbeat(PATIENCE, PATIENCE * 2);
            builder.drain_timeout(PATIENCE).build().unwrap()
        };
        let [ours, theirs] = [worker(), worker()];
        for round in 0..12 {
            let near = ours.connect_to(&theirs.address().unwrap()).wait().unwrap();
            near.send(2, vec![round]).wait().unwrap();
            let far = theirs.receive(2).wait().unwrap().sender().unwrap();
            let close = near.close();
            if round % 2 == 0 {
                far.close().timeout(PATIENCE / 12).wait().unwrap();
            }
            close.timeout(PATIENCE / 12).wait().unwrap();
        }
    }
}

#[test]
fn ud_is_not_taken_for_rdma() {
    if !support::needs_verbs() {
        return;
    }
    support::isolated(&[("UCX_TLS", "ud")], || {
        let server = Server::new(worker(), Layout::paged(4, BLOCK));
        let endpoint = server.contact.connect(&worker(), Link::Address);
        let remote = endpoint.import(&server.contact.descriptor).wait().unwrap();
        assert_eq!(remote.path(), Path::Served);
        let all = remote.slice(0..4 * BLOCK).unwrap();
        pattern::check(SEED, &endpoint.get(vec![0; all.len()], all).wait().unwrap());
    });
}

/// This process's RC queue pairs that a peer can write through.
fn working_queue_pairs() -> usize {
    let filter = "resource show qp type RC";
    let output = Command::new("rdma")
        .args(filter.split(' '))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    // Its `pid` is that of the thread which made it.
    let is_ours = |line: &str| {
        let thread = line
            .split(" pid ")
            .nth(1)
            .and_then(|rest| rest.split(' ').next());
        thread.is_some_and(|id| fs::exists(format!("/proc/self/task/{id}")).unwrap())
    };
    let works = |line: &&str| line.contains(" state RTS ") && is_ours(line);
    text.lines().filter(works).count()
}

fn hold(parent: Channel) {
    let contact = Contact::receive(|| parent.recv());
    let (endpoint, _key) = contact.open(&worker(), Link::Socket, Path::Native);
    endpoint.send(2, vec![0]).wait().unwrap();
    parent.recv();
}

#[test]
fn no_revocation_succeeds_while_a_full_send_queue_keeps_its_queue_pair_working() {
    // Without flow control, sends to a frozen peer stay in the queue once its receives have run out.
    const SMALL_QUEUES: Env = &[
        ("UCX_RC_FC_ENABLE", "n"),
        ("UCX_RC_RX_QUEUE_LEN", "128"),
        ("UCX_RC_TX_QUEUE_LEN", "64"),
    ];
    if !support::needs_verbs() {
        return;
    }
    support::isolated(SMALL_QUEUES, || {
        let worker = builder().drain_timeout(BRIEF).build().unwrap();
        let server = Server::new(worker, Layout::paged(4, BLOCK));
        let mut holder = support::peer("holder", &[], hold);
        server.contact.send(|bytes| holder.send(bytes));
        let greeting = server.worker.receive(2).timeout(PATIENCE).wait();
        let endpoint = greeting.unwrap().sender().unwrap();
        holder.freeze();
        (0..1000).for_each(|_| drop(endpoint.send(2, vec![0; 8])));
        assert_eq!(kind(endpoint.close().wait()), ErrorKind::TimedOut);

        let early = server.export.revoke().timeout(BRIEF * 20).wait();
        assert_eq!(working_queue_pairs(), 1, "the send queue was not full");
        assert_eq!(kind(early), ErrorKind::TimedOut);
        holder.kill();
        server.export.revoke().timeout(PATIENCE).wait().unwrap();
        assert_eq!(working_queue_pairs(), 0);
    });
}
