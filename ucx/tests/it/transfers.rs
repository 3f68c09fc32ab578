//! Gets and puts give the same bytes on every path.

use bytes::Bytes;
use support::{PATIENCE, pattern};
use ucx::*;

use crate::common::*;

fn shuffled(count: u32, take: usize, seed: u64) -> Vec<u32> {
    let mut ids: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut ids);
    ids.truncate(take);
    ids
}

#[test]
fn scattered_blocks_are_read_on_every_path() {
    let (owner, worker) = (Owner::start(&[]), worker());
    let expected = pattern::bytes(SEED, 256 * BLOCK);
    let local = worker
        .register(&Pool::new(Layout::paged(256, BLOCK)).unwrap())
        .unwrap();
    for (link, path) in cases(&PATHS) {
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        assert_eq!(remote.path(), path);
        for count in [1, 3, 200] {
            let source = shuffled(256, count, 1);
            let mut lease = local.lease(&shuffled(256, count, 2)).unwrap();
            lease.fill(0);
            let lease = endpoint
                .get(lease, remote.blocks(&source).unwrap())
                .wait()
                .unwrap();
            for (index, id) in source.into_iter().enumerate() {
                assert!(lease.block(index).unwrap() == &expected[id as usize * BLOCK..][..BLOCK]);
            }
        }
    }
    owner.finish();
}

#[test]
fn a_finished_put_has_arrived_on_every_path() {
    let (owner, worker) = (Owner::start(&[]), worker());
    let mut expected = pattern::bytes(SEED, 256 * BLOCK);
    let local = worker
        .register(&Pool::new(Layout::paged(256, BLOCK)).unwrap())
        .unwrap();
    for (seed, (link, path)) in (10..).zip(cases(&PATHS)) {
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        let (target, data) = (shuffled(256, 200, seed), pattern::bytes(seed, 200 * BLOCK));
        let mut lease = local.lease(&shuffled(256, 200, 3)).unwrap();
        lease.write(0, &data).unwrap();
        endpoint
            .put(lease.into_shared(), remote.blocks(&target).unwrap())
            .wait()
            .unwrap();
        for (block, id) in data.chunks(BLOCK).zip(target) {
            expected[id as usize * BLOCK..][..BLOCK].copy_from_slice(block);
        }
        assert!(owner.ask("bytes") == expected);
    }
    owner.finish();
}

#[test]
fn plain_buffers_of_any_size_make_the_round_trip() {
    let (owner, worker) = (Owner::start(&[]), worker());
    for (link, path) in cases(&PATHS) {
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        for len in [0, 1, 8 << 10, 65_361, 65_537, (5 << 20) + 3] {
            let (range, data) = (
                remote.slice(5..5 + len).unwrap(),
                pattern::bytes(fastrand::u64(..), len),
            );
            endpoint
                .put(Bytes::from(data.clone()), range.clone())
                .wait()
                .unwrap();
            assert!(endpoint.get(vec![0; len], range.clone()).wait().unwrap() == data);
            let links = vec![vec![0; len / 3], vec![], vec![0; len - len / 3]];
            assert!(endpoint.get(links, range).wait().unwrap().concat() == data);
        }
    }
    owner.finish();
}

#[test]
fn windows_over_several_regions_move_only_their_bytes() {
    let (owner, worker) = (Owner::start(&[("LAYERED", "1")]), worker());
    let window = Window::all().parts(1..5).runs(8..40, 128, 30);
    let ids = shuffled(64, 40, 4);
    let model = Pool::new(layered()).unwrap();
    model
        .lease_all()
        .unwrap()
        .write(0, &owner.ask("bytes"))
        .unwrap();
    for (seed, (link, path)) in (20..).zip(cases(&PATHS)) {
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        let blocks = remote.blocks(&ids).unwrap().window(window.clone()).unwrap();
        let mut view = model.lease(&ids).unwrap();
        view.set_window(window.clone()).unwrap();
        assert!(
            endpoint
                .get(vec![0; view.len()], blocks.clone())
                .wait()
                .unwrap()
                == view.to_vec()
        );
        view.write(0, &pattern::bytes(seed, view.len())).unwrap();
        drop(endpoint.put(view, blocks).wait().unwrap());
        assert!(owner.ask("bytes") == model.lease_all().unwrap().to_vec());
    }
    owner.finish();
}

#[test]
fn the_automatic_path_is_direct_unless_either_side_excludes_shared_memory() {
    let network = transport();
    let over_network = match support::on_verbs() {
        true => Path::Native,
        false => Path::Served,
    };
    for (theirs, ours, expected) in [
        ("all", "all", Path::Direct),
        ("all", network, over_network),
        (network, "all", over_network),
    ] {
        let owner = Owner::start(&[("UCX_TLS", theirs)]);
        let context = context_builder().transports([ours]).build().unwrap();
        let worker = context.worker().build().unwrap();
        let endpoint = owner.contact.connect(&worker, Link::Socket);
        let on_network = |each: &Transport| {
            each.name().starts_with(network) && each.device() == support::devices()
        };
        assert!(endpoint.transports().iter().any(on_network));
        let remote = endpoint.import(&owner.contact.descriptor).wait().unwrap();
        assert_eq!(remote.path(), expected);
    }
}

#[test]
fn a_flush_waits_for_earlier_puts_on_every_path() {
    let (owner, worker) = (Owner::start(&[]), worker());
    for (seed, (link, path)) in (30..).zip(cases(&PATHS)) {
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        let data = pattern::bytes(seed, 256 * BLOCK);
        let put = endpoint.put(data.clone(), remote.slice(0..data.len()).unwrap());
        endpoint.flush().wait().unwrap();
        put.cancel();
        assert!(put.wait().is_ok(), "it had not finished");
        assert!(owner.ask("bytes") == data);
    }
    owner.finish();
}

#[test]
fn bad_transfers_are_refused_with_their_buffer() {
    let (server, worker) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    let (endpoint, remote) = server.contact.open(&worker, Link::Socket, Path::Native);
    assert_eq!(kind(remote.blocks(&[4])), ErrorKind::OutOfRange);
    assert_eq!(kind(remote.slice(1..4 * BLOCK + 1)), ErrorKind::OutOfRange);
    let failure = endpoint
        .get(vec![7; 9], remote.slice(0..8).unwrap())
        .wait()
        .unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Mismatch);
    assert_eq!(failure.try_buffer().unwrap(), [7; 9]);
    let other = server
        .contact
        .connect(&builder().build().unwrap(), Link::Socket);
    assert_eq!(
        kind(other.get(vec![0; 8], remote.slice(0..8).unwrap()).wait()),
        ErrorKind::Stale
    );
}

/// The pool claims to be on a GPU and cannot be read at all, so any access by host code crashes.
#[test]
fn device_memory_is_never_touched_by_host_code() {
    let (server, worker) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    let region = std::ptr::NonNull::slice_from_raw_parts(std::ptr::NonNull::dangling(), BLOCK);
    // SAFETY: nothing may dereference a device pool, and none of these transfers is admitted.
    let pool = unsafe {
        Pool::<Private, Device>::from_raw_parts(
            Layout::paged(1, BLOCK),
            Location::Cuda(0),
            &[region],
            (),
        )
    };
    let pool = pool.unwrap();
    for path in [Path::Direct, Path::Served] {
        let (endpoint, remote) = server.contact.open(&worker, Link::Socket, path);
        let (lease, blocks) = (|| pool.lease_all().unwrap(), remote.blocks(&[0]).unwrap());
        for transfer in [Endpoint::get, Endpoint::put] {
            let refusal = kind(transfer(&endpoint, lease(), blocks.clone()).wait());
            // The second is with the `cuda` feature and no driver.
            assert!(matches!(
                refusal,
                ErrorKind::Unsupported | ErrorKind::LibraryMissing
            ));
        }
    }
}

#[test]
fn every_kind_of_driver_runs_concurrent_transfers_and_messages() {
    let owner = Owner::start(&[]);
    let expected = Bytes::from(pattern::bytes(SEED, 256 * BLOCK));
    let single = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let multi = tokio::runtime::Runtime::new().unwrap();
    let modes = [(false, false), (true, false), (false, true), (true, true)];
    for (runtime, (own_thread, busy_poll)) in [&single, &multi]
        .into_iter()
        .flat_map(|each| modes.map(|mode| (each, mode)))
    {
        runtime.block_on(async {
            let worker = builder()
                .own_thread(own_thread)
                .busy_poll(busy_poll)
                .build()
                .unwrap();
            let endpoint = worker.connect(owner.contact.socket).await.unwrap();
            let mut tasks = tokio::task::JoinSet::new();
            for path in PATHS {
                let remote = endpoint
                    .import(&owner.contact.descriptor)
                    .path(path)
                    .await
                    .unwrap();
                for range in (0..8).map(|index| index << 20..(index << 20) + (1 << (13 + index))) {
                    let get =
                        endpoint.get(vec![0; range.len()], remote.slice(range.clone()).unwrap());
                    let expected = expected.slice(range);
                    tasks.spawn(async move {
                        assert!(get.timeout(PATIENCE).await.unwrap() == expected)
                    });
                }
            }
            endpoint.send(ECHO, vec![5; 8]).await.unwrap();
            assert_eq!(endpoint.receive(ECHO).await.unwrap().data(), [5; 8]);
            tasks.join_all().await;
            assert_eq!(
                kind(endpoint.receive(ECHO).timeout(BRIEF / 10).await),
                ErrorKind::TimedOut
            );
            worker.shutdown(PATIENCE).await.unwrap();
        });
    }
    owner.finish();
}
