//! Range lists, tensor sets and memory that users already have.

use std::fs::{self, File};

use bytes::Bytes;
use nixl::*;
use support::{Channel, ObjectStore, PATIENCE, TempDir, eventually, pattern};

use crate::rig::*;
use crate::verbs::mapped;

const TENSORS: u32 = 2000;

/// Mixed sizes, with some empty and a few large.
fn weights(seed: u64) -> Vec<Vec<u8>> {
    let len = |index: usize| match index % 500 {
        7 => 0,
        9 => 1_200_000 + index,
        _ => 1 + index * 37 % 3000,
    };
    let tensor = |index: u32| pattern::bytes(seed + u64::from(index), len(index as usize));
    (0..TENSORS).map(tensor).collect()
}

/// Exports `pool` until a notification comes, and then takes its memory back.
fn serve<T: 'static>(parent: &Channel, pool: Pool<Exposed>, access: Access) -> T {
    let agent = builder("owner", CMA).build().unwrap();
    let export = agent.register(&pool).unwrap().export(access).unwrap();
    parent.send(agent.metadata().unwrap().to_bytes());
    parent.send(export.descriptor().to_bytes());
    agent.notifications().receive().wait().unwrap();
    drop(export);
    pool.reclaim().wait().unwrap()
}

fn import(agent: &Agent, owner: &support::Peer) -> (Peer, RemoteKey) {
    let metadata = Metadata::from_bytes(&owner.recv()).unwrap();
    let peer = agent.connect(&metadata).timeout(PATIENCE).wait().unwrap();
    let import = peer.import(&Descriptor::from_bytes(&owner.recv()).unwrap());
    (peer, import.timeout(PATIENCE).wait().unwrap())
}

fn start(
    way: Way,
    peer: &Peer,
    leases: Vec<Lease<Exposed>>,
    list: &RangeList<RemoteKey>,
) -> RangeTransfer<Lease<Exposed>> {
    match way {
        Way::Read => peer.read_ranges(leases, list),
        Way::Write => peer.write_ranges(leases, list),
        Way::Pull => peer.pull_ranges(leases, list),
    }
    .timeout(PATIENCE)
}

#[test]
fn two_thousand_tensors_are_one_export_and_one_transfer_each_way() {
    support::isolated(&[], || {
        support::limit(libc::RLIMIT_NOFILE, 1024);
        for tls in [CMA, transport()] {
            let mut owner = support::peer("tensors", &[("UCX_TLS", tls)], |parent| {
                let pool = Pool::from_tensors(weights(1)).unwrap();
                let written: Vec<Vec<u8>> = serve(&parent, pool, Access::ReadWrite);
                assert!(written == weights(5000));
            });
            let agent = builder("loader", tls).build().unwrap();
            let (peer, key) = import(&agent, &owner);
            let size = |id| key.block_range(id).unwrap().len();
            let empty = (0..TENSORS).map(|id| vec![0; size(id)]);
            let local: Pool<Exposed> = Pool::from_tensors(empty.collect()).unwrap();
            let registration = agent.register(&local).unwrap();

            let mut list = RangeList::new();
            for id in (0..TENSORS).map(|index| index * 7 % TENSORS) {
                let (here, there) = (local.block_range(id), key.block_range(id));
                list.push((0, here.unwrap()), (&key, there.unwrap()));
            }
            let mut leases = vec![local.lease_all().unwrap()];
            for way in [Way::Read, Way::Pull] {
                leases[0].fill(0);
                leases = start(way, &peer, leases, &list).wait().unwrap();
                assert!(leases[0].to_vec() == weights(1).concat());
            }
            leases[0].write(0, &weights(5000).concat()).unwrap();
            let write = peer.prepare_write_ranges(leases, &list).unwrap().post();
            drop((write.notify("").wait().unwrap(), registration));
            assert!(local.reclaim::<Vec<Vec<u8>>>().wait().unwrap() == weights(5000));
            owner.join();
        }
    });
}

/// Tensors of a read-only map that repeat, nest and overlap.
fn tied(folder: &TempDir) -> Vec<Bytes> {
    let file = mapped(folder, &pattern::bytes(4, 5 << 20));
    let ranges = [0..5 << 20, 10..20, 10..20, 0..70_000, 60_000..300_000];
    ranges.map(|range| file.slice(range)).into()
}

#[test]
fn read_only_tensors_that_overlap_are_served() {
    let mut owner = support::peer("read-only", &[], |parent| {
        let pool = Pool::from_tensors(tied(&TempDir::new())).unwrap();
        serve::<Vec<Bytes>>(&parent, pool, Access::Read);
    });
    let (agent, tensors) = (builder("a", CMA).build().unwrap(), tied(&TempDir::new()));
    let (peer, key) = import(&agent, &owner);
    let expected = [&tensors[0][30..], &tensors[1..].concat()].concat();
    let blocks = key.slice(30..30 + expected.len()).unwrap();
    let pool = Pool::exposed(Layout::paged(1, expected.len())).unwrap();
    let local = agent.register(&pool).unwrap();
    for way in [Way::Read, Way::Pull] {
        let transfer = way.start(&peer, local.lease_all().unwrap(), blocks.clone());
        let mut lease = transfer.timeout(PATIENCE).wait().unwrap();
        assert!(lease.to_vec() == expected);
        lease.fill(0);
    }
    // SAFETY: the owner is the test's own process.
    let unguarded = unsafe { key.allow_emulated_reads() }.slice(30..30 + expected.len());
    let prepared = peer.prepare_read(local.lease_all().unwrap(), unguarded.unwrap());
    let read = prepared.unwrap().post().notify("").timeout(PATIENCE);
    assert!(read.wait().unwrap().buffer().to_vec() == expected);
    owner.join();
}

#[test]
fn read_only_pools_that_overlap_are_written_from() {
    let tensors = tied(&TempDir::new());
    let expected = tensors.concat();
    let [owner, agent] = ["owner", "writer"].map(|name| builder(name, CMA).build().unwrap());
    let target = Pool::exposed(Layout::paged(1, expected.len())).unwrap();
    let export = owner.register(&target).unwrap().export(Access::Write);
    let peer = agent.connect(&owner.metadata().unwrap()).wait().unwrap();
    let key = peer.import(export.as_ref().unwrap().descriptor());
    let key = key.wait().unwrap();
    let check = || {
        let mut lease = target.lease_all().unwrap();
        assert!(lease.to_vec() == expected);
        lease.fill(0);
    };

    let pools = [(); 2].map(|()| Pool::<Exposed>::from_tensors(tensors.clone()).unwrap());
    let [first, second] = pools.each_ref().map(|pool| agent.register(pool).unwrap());
    assert_eq!(kind(first.export(Access::Write)), ErrorKind::Forbidden);
    let mut list = RangeList::new();
    for bytes in [30..expected.len(), 0..30] {
        list.push((0, bytes.clone()), (&key, bytes));
    }
    let prepared = peer.prepare_write_ranges(vec![second.share_all().unwrap()], &list);
    let write = peer.write_ranges(vec![first.share_all().unwrap()], &list);
    write.timeout(PATIENCE).wait().unwrap();
    check();

    let [pool, _] = pools;
    drop(first);
    pool.reclaim::<Vec<Bytes>>().wait().unwrap();
    prepared.unwrap().post().timeout(PATIENCE).wait().unwrap();
    check();
}

#[test]
fn ranges_move_between_several_pools_whole_and_by_index() {
    for tls in [CMA, transport()] {
        let [owner, agent] = ["owner", "client"].map(|name| builder(name, tls).build().unwrap());
        let layered = Layout::paged(16, 3000).with_parts(2).with_regions(3);
        let pools = |agent: &Agent| {
            [layered, Layout::paged(3, 1 << 20)]
                .map(|layout| agent.register(&Pool::exposed(layout).unwrap()).unwrap())
        };
        let (there, here) = (pools(&owner), pools(&agent));
        let sources = [1, 2].map(|seed| {
            let mut lease = there[seed - 1].lease_all().unwrap();
            let bytes = pattern::bytes(seed as u64, lease.len());
            lease.write(0, &bytes).map(|()| bytes).unwrap()
        });
        let exports = there
            .each_ref()
            .map(|it| it.export(Access::ReadWrite).unwrap());
        let peer = agent.connect(&owner.metadata().unwrap()).wait().unwrap();
        let keys = exports
            .each_ref()
            .map(|it| peer.import(it.descriptor()).wait().unwrap());

        let pairs = [
            (1, 10..200_010, 0, 4001),
            (0, 10_000..30_000, 1, 1),
            (0, 1..2, 0, 77),
            (1, 3..3, 1, 9),
            (1, 1 << 20..3 << 20, 1, 1 << 20),
        ];
        let mut list = RangeList::new();
        for (lease, bytes, key, start) in pairs.clone() {
            let remote = start..start + bytes.len();
            list.push((lease, bytes), (&keys[key], remote));
        }
        let check = |leases: &mut [Lease<Exposed>], indices: &[usize]| {
            let mut expected = [0, 1].map(|index| vec![0; leases[index].len()]);
            for (lease, bytes, key, start) in indices.iter().map(|&at| pairs[at].clone()) {
                expected[lease][bytes.clone()]
                    .copy_from_slice(&sources[key][start..][..bytes.len()]);
            }
            assert!(leases.iter().map(Lease::to_vec).eq(expected));
            leases.iter_mut().for_each(|lease| lease.fill(0));
        };
        let all = [0, 1, 2, 3, 4];
        let mut leases = vec![
            here[0].lease(&[9, 2]).unwrap(),
            here[1].lease_all().unwrap(),
        ];
        for way in [Way::Read, Way::Pull] {
            leases = start(way, &peer, leases, &list).wait().unwrap();
            check(&mut leases, &all);
        }
        let mut prepared = peer.prepare_read_ranges(leases, &list).unwrap();
        for indices in [&[2, 1][..], &[], &[4]] {
            prepared = prepared.post_indices(indices).notify("").wait().unwrap();
            check(prepared.leases_mut(), indices);
            owner.notifications().receive().wait().unwrap();
            prepared = prepared.post().wait().unwrap();
            check(prepared.leases_mut(), &all);
        }

        let mut leases = prepared.into_leases();
        leases.iter_mut().for_each(|lease| lease.fill(5));
        let leases = start(Way::Write, &peer, leases, &list).wait().unwrap();
        let mut expected = sources.clone();
        for (_, bytes, key, start) in pairs.clone() {
            expected[key][start..][..bytes.len()].fill(5);
        }
        assert!(there.each_ref().map(|it| it.lease_all().unwrap().to_vec()) == expected);

        // The plan must not reach blocks that have gone to somebody else.
        let mut prepared = peer.prepare_read_ranges(leases, &list).unwrap();
        let other = here[0].lease(&[0, 1]).unwrap();
        let taken = std::mem::replace(&mut prepared.leases_mut()[0], other);
        assert_eq!(kind(prepared.post().wait()), ErrorKind::Mismatch);
        assert!(taken.to_vec().iter().all(|&byte| byte == 5));
    }
}

#[test]
fn a_bad_range_is_named_before_any_byte_moves() {
    let (
        owner,
        Client {
            agent,
            local,
            peer,
            remote: key,
        },
    ) = pair(CMA, 2);
    let stranger = owner.client(builder("stranger", CMA));
    let import = |index: usize| peer.import(&owner.descriptors[index]).wait().unwrap();
    let (twin, read_only, revoked, foreign) = (import(0), import(1), import(2), &stranger.remote);
    assert_eq!(owner.ask("revoke 2"), b"Ok(())");
    let unregistered = Pool::exposed(Layout::paged(1, 64)).unwrap();

    use {ErrorKind::*, Way::*};
    let end = 2 * BLOCK;
    for (way, here, there, expected) in [
        (Write, (2, 8..16), (&key, 8..16), OutOfRange),
        (Write, (0, end - 1..end + 7), (&key, 8..16), OutOfRange),
        (Pull, (0, 8..16), (&key, end - 7..end + 1), OutOfRange),
        (Read, (0, 8..16), (&key, 8..17), Mismatch),
        (Read, (0, 7..15), (&key, 8..16), InvalidInput),
        (Write, (0, 8..16), (&twin, 7..15), InvalidInput),
        (Write, (0, 8..16), (&read_only, 8..16), Forbidden),
        (Write, (0, 8..16), (foreign, 8..16), Stale),
        (Write, (0, 8..16), (&revoked, 8..16), Stale),
        (Write, (1, 8..16), (&key, 8..16), InvalidInput),
        (Pull, (1, 8..16), (&key, 8..16), InvalidInput),
    ] {
        let mut list = RangeList::new();
        list.push((0, 0..8), (&key, 0..8));
        list.push((0, 32..40), (&key, 32..40));
        list.push(here, there);
        let list = list.select(&[0, 2]).unwrap();
        let mut leases = vec![
            local.lease_all().unwrap(),
            unregistered.lease_all().unwrap(),
        ];
        for prepares in [false, true] {
            let failure = match (prepares, way) {
                (false, _) => start(way, &peer, leases, &list)
                    .notify("")
                    .wait()
                    .unwrap_err(),
                (true, Write) => peer.prepare_write_ranges(leases, &list).unwrap_err(),
                (true, _) => peer.prepare_read_ranges(leases, &list).unwrap_err(),
            };
            assert_eq!(failure.kind(), expected, "{failure}");
            assert!(failure.to_string().contains("range 2: "), "{failure}");
            leases = failure.try_buffer().unwrap();
            assert!(leases[0].to_vec() == [0; 2 * BLOCK]);
        }
    }

    let twice = key.blocks(&[1, 1]).unwrap();
    let write = peer.write(vec![0; 2 * BLOCK], twice.clone());
    assert_eq!(kind(write.wait()), InvalidInput);
    let prepared = peer.prepare_write(local.lease_all().unwrap(), twice.clone());
    assert_eq!(kind(prepared), InvalidInput);
    assert!(peer.read(vec![0; 2 * BLOCK], twice).wait().unwrap() == contents([1, 1]));
    peer.notify("first").wait().unwrap();
    assert_eq!(owner.ask("notification"), b"first");
    assert!(owner.ask("block 0") == contents([0]) && agent.quarantined().bytes() == 0);
}

/// A list with a run for each of the pool's blocks, which take turns at `keys`.
fn one_run_each(
    client: &Client,
    keys: &[&RemoteKey],
) -> (Vec<Lease<Exposed>>, RangeList<RemoteKey>) {
    let (blocks, mut list) = (client.local.layout().blocks(), RangeList::new());
    for (index, &key) in (0..blocks).zip(keys.iter().cycle()) {
        list.push((index, 0..BLOCK), (key, index * BLOCK..(index + 1) * BLOCK));
    }
    let leases = (0..blocks as u32).map(|id| client.local.lease(&[id]).unwrap());
    (leases.collect(), list)
}

#[test]
fn a_dropped_list_notifies_once_every_run_has_arrived() {
    let [owner, agent] =
        ["owner", "client"].map(|name| builder(name, transport()).build().unwrap());
    let (target, local) = (exposed(&owner, LARGE), exposed(&agent, LARGE));
    let export = target.export(Access::Write).unwrap();
    let peer = agent.connect(&owner.metadata().unwrap()).wait().unwrap();
    let remote = peer.import(export.descriptor()).wait().unwrap();
    let client = Client {
        agent,
        local,
        peer,
        remote,
    };
    client.local.lease_all().unwrap().fill(3);
    let (leases, list) = one_run_each(&client, &[&client.remote]);
    drop(client.peer.write_ranges(leases, &list).notify("all"));
    let mut notifications = owner.notifications();
    assert_eq!(notifications.receive().wait().unwrap().data(), b"all");
    let last_first = Vec::from_iter((0..LARGE as u32).rev());
    assert!(target.lease(&last_first).unwrap().to_vec() == vec![3; LARGE * BLOCK]);
    eventually("the blocks are free", || {
        client.local.free_blocks() == LARGE
    });
    client.peer.notify("next").wait().unwrap();
    assert_eq!(notifications.receive().wait().unwrap().data(), b"next");
}

#[test]
fn one_run_that_fails_fails_the_list_and_sends_no_notification() {
    let (owner, client) = pair(CMA, 3);
    let doomed = client.peer.import(&owner.descriptors[1]).wait().unwrap();
    let (leases, list) = one_run_each(&client, &[&client.remote, &doomed]);
    // The agent takes the list before it hears of the revocation.
    let pull = client.agent.with_raw(|_| {
        owner.ask("start-revoking 1");
        client.peer.pull_ranges(leases, &list).notify("never")
    });
    let failure = pull.unwrap().timeout(PATIENCE).wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Stale);
    assert_eq!(failure.buffer().wait().unwrap().len(), 3);
    client.peer.notify("first").wait().unwrap();
    assert_eq!(owner.ask("notification"), b"first");
}

#[test]
fn a_stopped_list_keeps_its_leases_until_every_run_has_settled() {
    for (way, cancels) in [(Way::stalling(), false), (Way::Pull, true)] {
        let (mut owner, client) = pair(transport(), 3);
        let (leases, mut list) = one_run_each(&client, &[&client.remote]);
        // This run settles without the owner.
        let other = client.peer.import(&owner.descriptors[1]).wait().unwrap();
        list.push((0, 0..0), (&other, 0..0));
        owner.process.freeze();
        let transfer = start(way, &client.peer, leases, &list);
        catch_up(&client.agent);
        let (transfer, expected) = match cancels {
            true => ((transfer.cancel(), transfer).1, ErrorKind::Cancelled),
            false => (transfer.timeout(BRIEF), ErrorKind::TimedOut),
        };
        let failure = transfer.wait().unwrap_err();
        assert_eq!(failure.kind(), expected);
        let failure = failure.try_buffer().unwrap_err();
        assert_eq!(client.agent.quarantined().bytes(), 3 * BLOCK);
        if cancels {
            owner.process.resume();
            assert_eq!(failure.buffer().wait().unwrap().len(), 3);
            assert_eq!(client.local.free_blocks(), 3);
        } else {
            drop(failure);
            assert_eq!(client.local.free_blocks(), 0);
            owner.process.resume();
            eventually("the blocks are free", || client.local.free_blocks() == 3);
        }
    }
}

#[test]
fn a_hundred_thousand_ranges_are_pulled_and_staged() {
    const RANGES: usize = 100_000;
    let (owner, client) = pair(if support::on_verbs() { "ud" } else { TCP }, 16);
    let key = client.peer.import(&owner.descriptors[1]).wait().unwrap();
    let (source, mut expected) = (contents(0..16), vec![0; 16 * BLOCK]);
    let mut list = RangeList::new();
    for index in 0..RANGES {
        let (here, there, len) = (index * 5, index * 7 % RANGES * 5, 1 + index % 3);
        list.push((0, here..here + len), (&key, there..there + len));
        expected[here..][..len].copy_from_slice(&source[there..][..len]);
    }
    for way in [Way::Read, Way::Pull] {
        let leases = vec![client.local.lease_all().unwrap()];
        let transfer = start(way, &client.peer, leases, &list);
        let mut lease = transfer.timeout(4 * PATIENCE).wait().unwrap().remove(0);
        assert!(lease.to_vec() == expected);
        lease.fill(0);
    }
}

#[test]
fn floats_pieces_and_a_header_with_a_lease_are_buffers() {
    for tls in [CMA, transport()] {
        let (owner, Client { local, peer, .. }) = pair(tls, 3);
        let key = peer.import(&owner.descriptors[0]).wait().unwrap();
        let halves = [0..BLOCK / 2, BLOCK / 2..BLOCK].map(|bytes| {
            let window = Window::all().runs(bytes, 0, 1);
            let source = key.blocks(&[1, 2]).unwrap().window(window.clone());
            peer.pull(local.piece(&[2, 0], window).unwrap(), source.unwrap())
        });
        halves.into_iter().for_each(|it| drop(it.wait().unwrap()));
        let lease = local.lease(&[2, 0]).unwrap();
        let expected = [&1.5_f32.to_ne_bytes()[..], &contents([1, 2])].concat();
        let remote = key.slice(1..1 + expected.len()).unwrap();
        let write = peer.write((vec![1.5_f32], lease), remote.clone());
        let mut buffer = write.wait().unwrap();
        assert!(owner.ask("block 0")[1..] == expected[..BLOCK - 1]);
        buffer.0[0] = 0.0;
        buffer.1.fill(0);
        let (header, lease) = peer.read(buffer, remote).wait().unwrap();
        assert!(header == [1.5] && lease.to_vec() == contents([1, 2]));
        let floats = peer.read(vec![0.0_f32], key.slice(1..5).unwrap());
        assert_eq!(floats.wait().unwrap(), [1.5]);
    }
}

#[test]
fn blocks_go_to_scattered_slots_of_files_and_back() {
    let build = || {
        let both = builder("tiers", CMA).backend(Backend::new("UCX"));
        both.backend(Backend::new("POSIX")).build().unwrap()
    };
    let (agent, folder) = (build(), TempDir::new());
    let open = |agent: &Agent, name| {
        let mut options = File::options();
        let options = options.read(true).write(true).create(true).truncate(false);
        let file = options.open(folder.path().join(name)).unwrap();
        let source = StorageSource::file(file, 600 * 512);
        agent.register_storage(source).unwrap()
    };
    let files = [open(&agent, "even"), open(&agent, "odd")];
    let layout = Layout::paged(1200, 256).with_regions(2);
    let pool = agent.register(&Pool::new(layout).unwrap()).unwrap();
    let (bytes, slot) = (pattern::bytes(1, 1200 * 512), |block| block / 2 * 7 % 600);
    let mut leases = vec![pool.lease_all().unwrap()];
    leases[0].write(0, &bytes).unwrap();
    let (mut list, range) = (RangeList::new(), |at: usize| at * 512..(at + 1) * 512);
    for block in 0..1200 {
        list.push((0, range(block)), (&files[block % 2], range(slot(block))));
    }
    leases = agent.write_ranges(leases, &list).wait().unwrap();
    let stored = ["even", "odd"].map(|name| fs::read(folder.path().join(name)).unwrap());
    assert!((0..1200).all(|block| stored[block % 2][range(slot(block))] == bytes[range(block)]));
    leases[0].fill(0);
    leases = agent.read_ranges(leases, &list).wait().unwrap();
    assert!(leases[0].to_vec() == bytes);

    leases[0].fill(0);
    for (storage, expected) in [
        (open(&agent, "even"), ErrorKind::InvalidInput),
        (open(&build(), "other"), ErrorKind::Stale),
    ] {
        let mut list = list.clone();
        list.push((0, 0..1), (&storage, 700..701));
        let failure = agent.write_ranges(leases, &list).wait().unwrap_err();
        assert_eq!(failure.kind(), expected);
        assert!(failure.to_string().contains("range 1200: "), "{failure}");
        leases = failure.try_buffer().unwrap();
    }
    assert!(fs::read(folder.path().join("even")).unwrap() == stored[0]);

    // The range that has gone is not the list's last.
    let odd = File::options().write(true).open(folder.path().join("odd"));
    odd.unwrap().set_len(599 * 512).unwrap();
    let failure = agent.read_ranges(leases, &list).wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::OutOfRange);
    assert_eq!(failure.buffer().wait().unwrap().len(), 1);
}

#[test]
fn blocks_go_to_objects_and_ranges_of_those_come_back() {
    support::in_network_namespace(&[], || {
        let store = ObjectStore::start();
        let set = |backend: Backend, (key, value)| backend.parameter(key, value);
        let backend = store.parameters().fold(Backend::new("OBJ"), set);
        let builder = Agent::builder("objects").backend(backend.parameter("num_threads", "2"));
        let agent = builder.build().unwrap();
        let object = |key| agent.register_storage(StorageSource::object(key, BLOCK));
        let objects = ["a", "b", "a"].map(|key| object(key).unwrap());
        let pool = exposed(&agent, 2);
        let mut leases = vec![pool.lease(&[1, 0]).unwrap()];
        leases[0].write(0, &contents([7, 8])).unwrap();

        let mut list = RangeList::new();
        list.push((0, 0..BLOCK), (&objects[0], 0..BLOCK));
        list.push((0, BLOCK..2 * BLOCK), (&objects[1], 0..BLOCK));
        list.push((0, 0..BLOCK), (&objects[2], 0..BLOCK));
        list.push((0, 0..8), (&objects[1], BLOCK - 8..BLOCK));
        list.push((0, 8..BLOCK), (&objects[1], 0..BLOCK - 8));
        for refused in [&[0, 2][..], &[0, 3], &[0, 3, 4]] {
            let write = agent.write_ranges(leases, &list.select(refused).unwrap());
            let failure = write.wait().unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::InvalidInput);
            leases = failure.try_buffer().unwrap();
        }
        assert_eq!(store.requests(), 0);
        let write = agent.write_ranges(leases, &list.select(&[0, 1]).unwrap());
        leases = write.wait().unwrap();
        let (a, b) = (contents([7]), contents([8]));
        assert!(store.get("a").unwrap() == a && store.get("b").unwrap() == b);

        let mut list = RangeList::new();
        list.push((0, 0..100), (&objects[1], 9000..9100));
        list.push((0, 100..150), (&objects[1], 20..70));
        list.push((0, 150..200), (&objects[0], 5..55));
        leases = agent.read_ranges(leases, &list).wait().unwrap();
        assert!(leases[0].to_vec()[..200] == [&b[9000..9100], &b[20..70], &a[5..55]].concat());
        store.put("b", b[..9099].to_vec());
        let short = agent.read_ranges(leases, &list).wait();
        assert_eq!(kind(short), ErrorKind::OutOfRange);
    });
}
