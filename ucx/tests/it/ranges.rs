//! Range lists, tensor sets and memory that users already have.

use bytes::{Bytes, BytesMut};
use support::{Channel, PATIENCE, pattern};
use ucx::*;

use crate::common::*;

const TENSORS: usize = 2000;

/// Mixed sizes, with some empty and a few large.
fn tensor_bytes(index: usize) -> usize {
    match index % 500 {
        7 => 0,
        9 => 600_000 + index,
        _ => 1 + index * 37 % 3000,
    }
}

fn tensors(fill: impl Fn(usize, usize) -> Vec<u8>) -> Vec<Vec<u8>> {
    (0..TENSORS).map(|at| fill(at, tensor_bytes(at))).collect()
}

fn weights(seed: u64) -> Vec<Vec<u8>> {
    tensors(|at, len| pattern::bytes(seed + at as u64, len))
}

fn limit_descriptors() {
    let limit = libc::rlimit {
        rlim_cur: 1024,
        rlim_max: 1024,
    };
    // SAFETY: the pointer is to a live value.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
}

/// Exports `pool` to one peer until the parent speaks, and then takes its memory back.
fn serve<T: 'static>(parent: &Channel, pool: Pool<Exposed>, access: Access) -> T {
    limit_descriptors();
    let worker = worker();
    let export = worker.register(&pool).unwrap().export(access).unwrap();
    let listener = worker.listen(any_port()).unwrap();
    let contact = Contact {
        socket: listener.local_addr(),
        address: worker.address().unwrap(),
        descriptor: export.descriptor().clone(),
    };
    contact.send(|bytes| parent.send(bytes));
    let _endpoint = listener.accept().wait().unwrap().accept().wait().unwrap();
    parent.recv();
    export.revoke().timeout(PATIENCE).wait().unwrap();
    drop(export);
    pool.reclaim().wait().unwrap()
}

#[test]
fn two_thousand_tensors_are_one_export_and_one_transfer_each_way() {
    for path in TCP_PATHS {
        let mut owner = support::peer("tensors", &[], |parent| {
            let pool = Pool::from_tensors(weights(1)).unwrap();
            let written: Vec<Vec<u8>> = serve(&parent, pool, Access::ReadWrite);
            assert!(written == weights(5000));
        });
        let (contact, worker) = (Contact::receive(|| owner.recv()), worker());
        let (endpoint, key) = contact.open(&worker, Link::Socket, path);
        let size = |id| contact.descriptor.block_range(id).unwrap().len();
        let empty = (0..key.layout().blocks() as u32).map(|id| vec![0; size(id)]);
        let local: Pool = Pool::from_tensors(empty.collect()).unwrap();
        let registration = worker.register(&local).unwrap();

        let mut list = RangeList::new();
        for id in (0..TENSORS as u32).rev() {
            let (here, there) = (local.block_range(id), key.block_range(id));
            list.push((0, here.unwrap()), (&key, there.unwrap()));
        }
        let get = endpoint.get_ranges(vec![local.lease_all().unwrap()], &list);
        let mut lease = get.timeout(PATIENCE).wait().unwrap().remove(0);
        assert!(lease.to_vec() == weights(1).concat());

        lease.write(0, &weights(5000).concat()).unwrap();
        let ids: Vec<_> = (0..TENSORS as u32).collect();
        let put = endpoint.put(lease, key.blocks(&ids).unwrap());
        drop((put.timeout(PATIENCE).wait().unwrap(), registration));
        assert!(local.reclaim::<Vec<Vec<u8>>>().wait().unwrap() == weights(5000));
        owner.send("done");
        owner.join();
    }
}

#[test]
fn read_only_memory_is_exported_to_read() {
    static TIED: [u8; 70_000] = [7; 70_000];
    for path in [Path::Direct, Path::Served] {
        let mut owner = support::peer("read-only", &[], |parent| {
            let tied = Bytes::from_static(&TIED);
            let tensors = vec![tied.clone(), Bytes::from_static(b"bias"), tied];
            let pool = Pool::from_tensors(tensors).unwrap();
            let refused = worker().register(&pool).unwrap().export(Access::ReadWrite);
            assert_eq!(kind(refused), ErrorKind::Forbidden);
            serve::<Vec<Bytes>>(&parent, pool, Access::Read);
        });
        let (contact, worker) = (Contact::receive(|| owner.recv()), worker());
        let endpoint = contact.connect(&worker, Link::Socket);
        let keys = [
            endpoint.import(&contact.descriptor),
            endpoint.import(&contact.descriptor).path(path),
        ];
        for key in keys.map(|import| import.wait().unwrap()) {
            let get = endpoint.get(vec![0; 140_004], key.blocks(&[1, 2, 0]).unwrap());
            let bytes = get.timeout(PATIENCE).wait().unwrap();
            assert!(bytes == [&b"bias"[..], &TIED, &TIED].concat());
        }
        owner.send("done");
        owner.join();
    }
}

#[test]
fn adopted_memory_is_read_with_no_help_from_its_owner_until_that_dies() {
    let mut owner = support::peer("adopted", &[], |parent| {
        serve::<Vec<Vec<u8>>>(
            &parent,
            Pool::from_tensors(weights(1)).unwrap(),
            Access::Read,
        );
    });
    let (contact, worker) = (Contact::receive(|| owner.recv()), worker());
    let (endpoint, key) = contact.open(&worker, Link::Socket, Path::Direct);
    let expected = weights(1).concat();
    let get = |bytes: std::ops::Range<usize>| {
        endpoint
            .get(vec![0; bytes.len()], key.slice(bytes).unwrap())
            .wait()
    };
    owner.freeze();
    assert!(get(0..expected.len()).unwrap() == expected);
    assert_eq!(get(5..90).unwrap(), expected[5..90]);
    assert_eq!(kind(endpoint.map(&key)), ErrorKind::Unsupported);
    owner.kill();
    assert_eq!(kind(get(5..90)), ErrorKind::PeerLost);
}

#[test]
fn a_lease_of_read_only_memory_is_put_and_sent() {
    static WEIGHTS: [u8; 3 * BLOCK] = [9; 3 * BLOCK];
    let (owner, worker) = (Owner::start(&[]), worker());
    let pool: Pool = Pool::from_tensors(vec![Bytes::from_static(&WEIGHTS)]).unwrap();
    let pool = worker.register(&pool).unwrap();
    for (at, path) in PATHS.into_iter().enumerate() {
        let (endpoint, key) = owner.contact.open(&worker, Link::Socket, path);
        let target = key.slice(at * WEIGHTS.len()..(at + 1) * WEIGHTS.len());
        let put = endpoint.put(pool.share_all().unwrap(), target.unwrap());
        let lease = put.timeout(PATIENCE).wait().unwrap();
        endpoint.send(ECHO, lease).timeout(PATIENCE).wait().unwrap();
        assert!(worker.receive(ECHO).wait().unwrap().into_vec() == WEIGHTS);
    }
    assert!(owner.ask("bytes")[..9 * BLOCK] == WEIGHTS.repeat(3));
    owner.finish();
}

#[test]
fn ranges_of_any_size_move_between_several_pools_on_each_side() {
    let (client, server) = (worker(), Server::new(worker(), layered()));
    let second = Pool::exposed(Layout::paged(3, 1 << 20)).unwrap();
    let second = server.worker.register(&second).unwrap();
    let export = second.export(Access::ReadWrite).unwrap();
    let source = server.bytes();
    for path in PATHS {
        let (endpoint, layers) = server.contact.open(&client, Link::Socket, path);
        let import = endpoint.import(export.descriptor()).path(path);
        let flat = import.wait().unwrap();
        second.lease_all().unwrap().fill(5);
        let pools = [layered(), Layout::paged(4, 1 << 20)].map(|it| Pool::new(it).unwrap());
        let leases = vec![
            pools[0].lease(&[9, 2]).unwrap(),
            pools[1].lease_all().unwrap(),
        ];

        let mut list = RangeList::new();
        list.push((1, 10..1_000_010), (&layers, 4001..1_004_001));
        list.push((0, 20_000..40_000), (&flat, 1..20_001));
        list.push((0, 1..2), (&layers, 77..78));
        list.push((1, 3..3), (&flat, 9..9));
        list.push((1, 2 << 20..4 << 20), (&flat, 1 << 20..3 << 20));
        let mut expected = [vec![0; leases[0].len()], vec![0; 4 << 20]];
        expected[0][1] = source[77];
        let some = list.select(&[2, 3]).unwrap();
        let leases = endpoint.get_ranges(leases, &some).wait().unwrap();
        assert!(leases.iter().map(Lease::to_vec).eq(expected.clone()));

        expected[1][10..1_000_010].copy_from_slice(&source[4001..1_004_001]);
        expected[0][20_000..40_000].fill(5);
        expected[1][2 << 20..].fill(5);
        let leases = endpoint.get_ranges(leases, &list).wait().unwrap();
        assert!(leases.iter().map(Lease::to_vec).eq(expected));

        second.lease_all().unwrap().fill(0);
        endpoint.put_ranges(leases, &list).wait().unwrap();
        let mut expected = vec![5; 3 << 20];
        expected[0] = 0;
        expected[20_001..1 << 20].fill(0);
        assert!(second.lease_all().unwrap().to_vec() == expected);
        assert!(server.bytes() == source);
    }
}

#[test]
fn a_bad_range_is_named_before_any_byte_moves() {
    let (client, server) = (worker(), Server::new(worker(), Layout::paged(8, 64)));
    let (endpoint, key) = server.contact.open(&client, Link::Socket, Path::Direct);
    let (_other, foreign) = server.contact.open(&client, Link::Socket, Path::Direct);
    let exports = [Access::ReadWrite, Access::Read, Access::ReadWrite];
    let exports = exports.map(|access| server.pool.export(access).unwrap());
    let import = |export: &Export| endpoint.import(export.descriptor()).wait().unwrap();
    let [twin, read_only, revoked] = exports.each_ref().map(import);
    exports[2].revoke().timeout(PATIENCE).wait().unwrap();

    let (pool, before) = (Pool::new(Layout::paged(1, 64)).unwrap(), server.bytes());
    for (is_put, local, remote, expected) in [
        (true, (1, 8..16), (&key, 8..16), ErrorKind::OutOfRange),
        (true, (0, 60..68), (&key, 8..16), ErrorKind::OutOfRange),
        (false, (0, 8..16), (&key, 505..513), ErrorKind::OutOfRange),
        (false, (0, 8..16), (&key, 8..17), ErrorKind::Mismatch),
        (false, (0, 7..15), (&key, 8..16), ErrorKind::InvalidInput),
        (true, (0, 8..16), (&key, 7..15), ErrorKind::InvalidInput),
        (true, (0, 8..16), (&twin, 7..15), ErrorKind::InvalidInput),
        (true, (0, 8..16), (&read_only, 8..16), ErrorKind::Forbidden),
        (true, (0, 8..16), (&foreign, 8..16), ErrorKind::Stale),
        (false, (0, 8..16), (&revoked, 8..16), ErrorKind::Stale),
    ] {
        let mut list = RangeList::new();
        list.push((0, 0..8), (&key, 0..8));
        list.push((0, 32..40), (&key, 32..40));
        list.push(local, remote);
        let (leases, list) = (
            vec![pool.lease_all().unwrap()],
            list.select(&[2, 0]).unwrap(),
        );
        let failure = match is_put {
            true => endpoint.put_ranges(leases, &list).wait().unwrap_err(),
            false => endpoint.get_ranges(leases, &list).wait().unwrap_err(),
        };
        assert_eq!(failure.kind(), expected, "{failure}");
        assert!(failure.to_string().starts_with("range 2: "), "{failure}");
        assert_eq!(failure.try_buffer().unwrap()[0].to_vec(), [0; 64]);
    }

    let twice = endpoint.put(vec![0; 192], key.blocks(&[5, 1, 5]).unwrap());
    let failure = twice.wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::InvalidInput);
    assert!(failure.to_string().contains("[0, 2]"), "{failure}");
    endpoint.flush().wait().unwrap();
    assert!(server.bytes() == before);
}

#[test]
fn a_failed_list_keeps_its_leases_until_every_run_has_settled() {
    let (mut owner, worker) = (Owner::start(LARGE), worker());
    let (endpoint, key) = owner.contact.open(&worker, Link::Socket, Path::Served);
    let pool = Pool::new(Layout::paged(4, BLOCK)).unwrap();
    let mut list = RangeList::new();
    list.push((0, 0..BLOCK), (&key, 0..BLOCK));
    list.push((1, 0..BLOCK), (&key, BLOCK..2 * BLOCK));
    let leases = |ids: [u32; 2]| Vec::from(ids.map(|id| pool.lease(&[id]).unwrap()));

    owner.process.freeze();
    let put = endpoint.put_ranges(leases([0, 1]), &list).timeout(BRIEF);
    drop(endpoint.put_ranges(leases([2, 3]), &list));
    let failure = put.wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::TimedOut);
    let failure = failure.try_buffer().unwrap_err();
    assert_eq!(pool.free_blocks(), 0);

    owner.process.resume();
    assert_eq!(failure.buffer().wait().unwrap().len(), 2);
    support::eventually("the blocks are free", || pool.free_blocks() == 4);
    endpoint.flush().timeout(PATIENCE).wait().unwrap();
    owner.finish();
}

#[test]
fn each_layer_of_a_block_is_in_flight_at_once() {
    let (mut owner, worker) = (Owner::start(&[("LAYERED", "1")]), worker());
    let (endpoint, key) = owner.contact.open(&worker, Link::Socket, Path::Served);
    let pool = Pool::new(layered()).unwrap();
    owner.process.freeze();
    let gets = [0..2, 2..4, 4..6].map(|parts| {
        let window = Window::all().parts(parts);
        let source = key.blocks(&[0]).unwrap().window(window.clone()).unwrap();
        endpoint.get(pool.piece(&[3], window).unwrap(), source)
    });
    owner.process.resume();
    gets.into_iter().for_each(|get| drop(get.wait().unwrap()));
    let block = pool.lease(&[3]).unwrap().to_vec();
    assert!(block == owner.ask("bytes")[..block.len()]);
    owner.finish();
}

#[test]
fn floats_and_a_header_with_a_lease_are_buffers() {
    let (owner, worker) = (Owner::start(&[]), worker());
    let pool = Pool::new(Layout::paged(3, BLOCK)).unwrap();
    let mut lease = pool.lease(&[2, 0]).unwrap();
    lease.write(0, &pattern::bytes(3, 2 * BLOCK)).unwrap();
    let expected = [&1.5_f32.to_ne_bytes()[..], &lease.to_vec()].concat();
    let mut buffer = (vec![1.5_f32], lease);
    for path in PATHS {
        let (endpoint, key) = owner.contact.open(&worker, Link::Socket, path);
        let remote = key.slice(1..1 + expected.len()).unwrap();
        buffer = endpoint.put(buffer, remote.clone()).wait().unwrap();
        let get = endpoint.get(BytesMut::zeroed(expected.len()), remote.clone());
        assert!(get.wait().unwrap() == expected);
        buffer.0[0] = 0.0;
        buffer.1.fill(0);
        buffer = endpoint.get(buffer, remote).wait().unwrap();
        buffer = endpoint.send(ECHO, buffer).wait().unwrap();
        assert!(worker.receive(ECHO).wait().unwrap().into_vec() == expected);
    }
    owner.finish();
}
