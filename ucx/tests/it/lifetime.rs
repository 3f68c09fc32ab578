//! Memory is freed when the transport has finished with it: never earlier, and not much later.

use std::io::{Read, Write};
use std::mem;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use support::{PATIENCE, Probe, eventually, pattern};
use ucx::*;

use crate::common::*;

#[test]
fn a_dropped_read_is_unmapped_only_after_its_last_byte() {
    let mut owner = Owner::start(LARGE);
    for (link, path) in cases(&PATHS) {
        let worker = builder().drain_timeout(PATIENCE).build().unwrap();
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        let (pool, freed) = Freed::pool::<Private>(LARGE_BYTES);
        let local = worker.register(&pool).unwrap();
        owner.process.freeze();
        drop(endpoint.get(
            local.lease_all().unwrap(),
            remote.slice(0..LARGE_BYTES).unwrap(),
        ));
        drop((local, pool, remote, endpoint, worker));
        owner.process.resume();
        // These are the contents at the moment of the free.
        pattern::check(SEED, &freed.contents());
    }
    owner.finish();
}

#[test]
fn a_dropped_write_arrives_whole_before_its_source_is_freed() {
    let owner = Owner::start(&[]);
    for (seed, (link, path)) in (2..).zip(cases(&PATHS)) {
        let worker = builder().drain_timeout(PATIENCE).build().unwrap();
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        let (pool, freed) = Freed::pool::<Private>(256 * BLOCK);
        let mut lease = worker.register(&pool).unwrap().lease_all().unwrap();
        lease.write(0, &pattern::bytes(seed, 256 * BLOCK)).unwrap();
        drop(endpoint.put(lease, remote.slice(0..256 * BLOCK).unwrap()));
        drop((pool, remote, endpoint, worker));
        assert!(freed.contents() == owner.ask("bytes"));
    }
    owner.finish();
}

#[test]
fn a_read_that_does_not_drain_is_quarantined_until_it_settles() {
    for resume in [true, false] {
        let mut owner = Owner::start(&[]);
        let worker = builder()
            .drain_timeout(BRIEF)
            .quarantine_limit(BLOCK)
            .build()
            .unwrap();
        let (endpoint, remote) = owner
            .contact
            .open(&worker, Link::Socket, stalling_paths()[0]);
        let (pool, freed) = Freed::pool::<Private>(4 * BLOCK);
        let lease = worker.register(&pool).unwrap().lease_all().unwrap();
        owner.process.freeze();
        drop((
            endpoint.get(lease, remote.slice(0..4 * BLOCK).unwrap()),
            pool,
        ));
        eventually("it is quarantined", || {
            worker.quarantined().bytes() == 4 * BLOCK
        });
        assert!(!freed.has_happened());
        assert_eq!(
            kind(endpoint.send(7, vec![0]).wait()),
            ErrorKind::LimitReached
        );
        if resume {
            owner.process.resume();
            pattern::check(SEED, &freed.contents());
            endpoint.send(7, vec![0]).wait().unwrap();
        } else {
            owner.process.kill();
            freed.contents();
        }
        assert!(worker.quarantined().is_empty());
    }
}

#[test]
fn a_timeout_gives_the_error_at_once_and_the_buffer_when_it_has_settled() {
    let (mut owner, worker) = (Owner::start(&[]), worker());
    // A served get settles at once.
    let puts = stalling_paths().iter().map(|&path| (path, true));
    let get = Some((Path::Native, false)).filter(|_| !support::on_verbs());
    for (path, put) in get.into_iter().chain(puts) {
        let (endpoint, remote) = owner.contact.open(&worker, Link::Socket, path);
        let (buffer, range) = (
            pattern::bytes(SEED, 8 << 20),
            remote.slice(0..8 << 20).unwrap(),
        );
        owner.process.freeze();
        let transfer = if put {
            endpoint.put(buffer, range)
        } else {
            endpoint.get(buffer, range)
        };
        let failure = transfer.timeout(BRIEF).wait().unwrap_err();
        assert_eq!(
            (failure.kind(), worker.quarantined().operations()),
            (ErrorKind::TimedOut, 1)
        );
        let failure = failure
            .try_buffer()
            .expect_err("the buffer came back early");
        owner.process.resume();
        pattern::check(SEED, &failure.buffer().wait().unwrap());
        assert!(worker.quarantined().is_empty() && endpoint.error().is_none());
    }
    owner.finish();
}

#[test]
fn a_cancelled_served_read_gives_its_buffer_back_and_never_writes_it_again() {
    let (mut owner, worker) = (Owner::start(&[]), worker());
    let (endpoint, remote) = owner.contact.open(&worker, Link::Socket, Path::Served);
    let range = remote.slice(0..1 << 20).unwrap();
    owner.process.freeze();
    let get = endpoint.get(vec![0; 1 << 20], range.clone());
    get.cancel();
    let failure = get.wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Cancelled);
    let buffer = failure.try_buffer().unwrap();
    // This takes the first one's place in the table, and must not take its data.
    let next = endpoint.get(vec![0; 8], remote.slice(8..16).unwrap());
    owner.process.resume();
    assert_eq!(next.wait().unwrap(), pattern::bytes(SEED, 16)[8..]);
    endpoint.get(vec![0; 1 << 20], range).wait().unwrap();
    assert!(buffer.iter().all(|&byte| byte == 0));
}

#[test]
fn a_forgotten_future_holds_up_neither_close_nor_shutdown() {
    // The forgotten buffers leak by design, so a leak checker must not see this process.
    support::isolated(&[("ASAN_OPTIONS", "detect_leaks=0")], || {
        let owner = Owner::start(&[]);
        for (link, path) in cases(&PATHS) {
            let worker = worker();
            let (endpoint, remote) = owner.contact.open(&worker, link, path);
            mem::forget(endpoint.get(vec![0; 4 << 20], remote.slice(0..4 << 20).unwrap()));
            mem::forget((endpoint.receive(7), worker.receive(7), endpoint.lost()));
            endpoint.close().wait().unwrap();
            worker.shutdown(PATIENCE).wait().unwrap();
        }
    });
}

#[test]
fn handles_can_be_dropped_in_any_order_mid_transfer() {
    let owner = Owner::start(&[]);
    let mut random = fastrand::Rng::with_seed(7);
    for (link, path) in (0..6).flat_map(|_| cases(&PATHS)) {
        let context = context();
        let worker = context.worker().drain_timeout(PATIENCE).build().unwrap();
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        let (pool, freed) = Freed::pool::<Private>(64 * BLOCK);
        let local = worker.register(&pool).unwrap();
        let get = endpoint.get(
            local.lease_all().unwrap(),
            remote.slice(0..64 * BLOCK).unwrap(),
        );
        let mut handles: [Box<dyn Send>; 8] = [
            Box::new(endpoint.lost()),
            Box::new(context),
            Box::new(worker),
            Box::new(endpoint),
            Box::new(remote),
            Box::new(pool),
            Box::new(local),
            Box::new(get),
        ];
        random.shuffle(&mut handles);
        drop(handles);
        pattern::check(SEED, &freed.contents());
    }
    owner.finish();
}

#[test]
fn a_transfer_outlives_the_runtime_that_drove_it() {
    let mut owner = Owner::start(&[]);
    for path in TCP_PATHS {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let (endpoint, remote) = runtime.block_on(async {
            let endpoint = worker().connect(owner.contact.socket).await.unwrap();
            let remote = endpoint
                .import(&owner.contact.descriptor)
                .path(path)
                .await
                .unwrap();
            (endpoint, remote)
        });
        owner.process.freeze();
        let get = endpoint.get(vec![0; 8 << 20], remote.slice(0..8 << 20).unwrap());
        drop(runtime);
        owner.process.resume();
        pattern::check(SEED, &get.wait().unwrap());
    }
    owner.finish();
}

#[test]
fn shutdown_keeps_its_deadline_with_a_frozen_peer_and_frees_nothing_early() {
    for link in LINKS {
        let (mut owner, worker) = (Owner::start(&[]), worker());
        let (endpoint, remote) = owner.contact.open(&worker, link, stalling_paths()[0]);
        owner.process.freeze();
        let get = endpoint.get(vec![0; 1 << 20], remote.slice(0..1 << 20).unwrap());
        let error = worker.shutdown(BRIEF).timeout(PATIENCE).wait().unwrap_err();
        assert!(error.to_string().contains("drain in time"), "{error}");
        let failure = get.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Cancelled);
        owner.process.kill();
        assert!(failure.buffer().wait().is_some());
    }
}

#[test]
fn a_peers_memory_is_unmapped_with_its_last_key_or_its_endpoint() {
    support::isolated(&[], || {
        let mapped = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            maps.contains("memfd:xferguard")
        };
        for ending in ["key", "endpoint", "revocation", "death"] {
            let mut owner = Owner::start(&[]);
            let (endpoint, remote) = owner.contact.open(&worker(), Link::Socket, Path::Direct);
            let mut blocks = Some(remote.blocks(&[0]).unwrap());
            drop(endpoint.get(vec![0; 8 << 20], remote.slice(0..8 << 20).unwrap()));
            drop(remote);
            assert!(mapped());
            let mut endpoint = Some(endpoint);
            match ending {
                "key" => drop(blocks.take()),
                "endpoint" => drop(endpoint.take()),
                "revocation" => drop(owner.ask("revoke")),
                _ => drop(owner.process.kill()),
            }
            eventually(ending, || !mapped());
        }
    });
}

#[test]
fn exported_memory_is_freed_only_when_its_holder_has_let_go() {
    let (client, server) = (worker(), worker());
    let (endpoint, _accepted) = pair(&client, &server);
    for path in TCP_PATHS {
        let (pool, freed) = Freed::pool::<Exposed>(1024 * BLOCK);
        let export = server
            .register(&pool)
            .unwrap()
            .export(Access::Write)
            .unwrap();
        let remote = endpoint
            .import(export.descriptor())
            .path(path)
            .wait()
            .unwrap();
        let put = endpoint.put(
            pattern::bytes(2, 1024 * BLOCK),
            remote.slice(0..1024 * BLOCK).unwrap(),
        );
        drop((export, pool));
        let contents = freed.contents();
        match put.wait() {
            Ok(_) => pattern::check(2, &contents),
            Err(failure) => assert_eq!((failure.kind(), path), (ErrorKind::Stale, Path::Served)),
        }
    }
}

#[test]
fn memory_whose_keys_went_to_a_plain_peer_stays_reserved() {
    let worker = worker();
    let pool = worker
        .register(&Pool::exposed(Layout::paged(4, BLOCK)).unwrap())
        .unwrap();
    let export = pool.export(Access::ReadWrite).unwrap();
    let regions = export.raw_regions().unwrap();
    let (address, layout) = (worker.address().unwrap(), *pool.layout());
    export.revoke().wait().unwrap();
    drop((export, pool));
    catch_up(&worker);
    assert!(support::is_mapped(regions[0].address() as usize));
    // SAFETY: the address is whole.
    let endpoint = unsafe { builder().build().unwrap().connect_to_raw(address.as_raw()) }
        .wait()
        .unwrap();
    // SAFETY: the key is the peer's, and the range is still mapped.
    let stale = unsafe { endpoint.import_raw(layout, Access::Write, &regions) }.unwrap();
    endpoint
        .put(vec![1; 64], stale.slice(0..64).unwrap())
        .wait()
        .unwrap();
    endpoint.close().wait().unwrap();
}

#[test]
fn a_worker_leaves_no_thread_or_descriptor_behind() {
    support::isolated(&[], || {
        let owner = Owner::start(&[]);
        let round = || {
            for (link, path) in cases(&PATHS) {
                let (endpoint, remote) = owner.contact.open(&worker(), link, path);
                endpoint
                    .get(vec![0; 1 << 20], remote.slice(0..1 << 20).unwrap())
                    .wait()
                    .unwrap();
            }
        };
        // UCX keeps a thread and some descriptors while it has any worker.
        let (first, probe) = (worker(), Probe::this());
        // And librdmacm keeps a device open from its first connection on.
        let _connected = support::on_verbs().then(|| owner.contact.connect(&first, Link::Socket));
        let (threads, descriptors) = (probe.at_rest().threads(), probe.descriptors());
        round();
        eventually("all is released", || {
            probe.threads() <= threads && probe.descriptors() <= descriptors
        });
    });
}

#[test]
fn a_request_that_arrives_after_its_listener_was_dropped_is_rejected() {
    support::in_network_namespace(PERTURB, || {
        let (client, server) = (worker(), worker());
        let listener = server.listen(any_port()).unwrap();
        let (address, relay) = (
            listener.local_addr(),
            TcpListener::bind(any_port()).unwrap(),
        );
        let _connect = client.connect(relay.local_addr().unwrap());
        let (mut request, mut from_client) = ([0; 4096], relay.accept().unwrap().0);
        let len = from_client.read(&mut request).unwrap();

        let mut late = TcpStream::connect(address).unwrap();
        late.write_all(&request[..len / 2]).unwrap();
        eventually("UCX has read the first half", || {
            Probe::this().unread_bytes() == 0
        });
        drop(listener);
        catch_up(&server);
        late.write_all(&request[len / 2..len]).unwrap();
        late.set_read_timeout(Some(PATIENCE)).unwrap();
        assert!(late.read(&mut request).unwrap() > 0, "no rejection came");
        drop(late);
        eventually("the port is free", || TcpListener::bind(address).is_ok());
        server.shutdown(PATIENCE).wait().unwrap();
    });
}

/// Kills the sender of a rendezvous into `pool`, after calling `meanwhile`. Start the owner before
/// registering, because a fork empties UCX's registration cache.
fn cut_off<T>(
    mut owner: Owner,
    worker: &Worker,
    pool: &Pool,
    meanwhile: impl Fn() -> T,
) -> (Failure<Lease>, T) {
    let endpoint = owner.contact.connect(worker, Link::Socket);
    endpoint.send(ECHO, vec![0; 256 * BLOCK]).wait().unwrap();
    let announced = endpoint.receive_into(ECHO, vec![0]).wait();
    assert_eq!(kind(announced), ErrorKind::OutOfRange);
    owner.process.freeze();
    let receive = endpoint.receive_into(ECHO, pool.lease_all().unwrap());
    let result = meanwhile();
    owner.process.kill();
    (receive.wait().unwrap_err(), result)
}

#[test]
fn a_rendezvous_on_another_workers_registration_settles_when_its_peer_dies() {
    support::isolated(&[], || {
        let (owner, context) = (Owner::start(&[("BLOCKS", "4")]), context());
        let [worker, other] = [(); 2].map(|()| context.worker().build().unwrap());
        let pool = Pool::new(Layout::paged(256, BLOCK)).unwrap();
        let _registration = other.register(&pool).unwrap();
        drop(cut_off(owner, &worker, &pool, || ()));
        eventually("the lease is back", || pool.free_blocks() == 256);
        worker.shutdown(PATIENCE).wait().unwrap();
    });
}

#[test]
fn a_worker_outlives_a_failed_rendezvous_that_waits_for_a_later_registration() {
    support::isolated(PERTURB, || {
        let (owner, worker) = (Owner::start(&[("BLOCKS", "4")]), worker());
        let pool = Pool::new(Layout::paged(256, BLOCK)).unwrap();
        // This stays in the cache, and the request and the next registration share it.
        drop(worker.register(&pool).unwrap());
        let (failure, registration) = cut_off(owner, &worker, &pool, || worker.register(&pool));
        let _ = worker.shutdown(Duration::ZERO).wait();
        // UCX completes the request now, on its worker.
        drop(registration.unwrap());
        assert!(failure.buffer().wait().is_some());
        eventually("the worker has gone", || worker.describe().is_err());
    });
}

#[test]
fn a_worker_that_must_be_leaked_keeps_the_vector_that_a_message_was_arriving_in() {
    const LEN: usize = 256 << 20;
    let debian = support::native("ucx-debian/usr");
    let env = [("UCX_PREFIX", debian.to_str().unwrap()), ("UCX_TLS", "tcp")];
    support::on_loopback(&env, || {
        let worker = worker();
        let mut sender = support::peer("sender", &[], |parent| {
            // SAFETY: it is a whole address, of a worker with the same settings.
            let endpoint = unsafe { crate::common::worker().connect_to_raw(&parent.recv()) };
            let endpoint = endpoint.wait().unwrap();
            let _sends = [LEN, 1].map(|len| endpoint.send(len.min(2) as u16, vec![0; len]));
            parent.recv();
        });
        sender.send(worker.address().unwrap().as_raw());
        worker.receive(1).timeout(PATIENCE).wait().unwrap();
        sender.freeze();
        let has_landing = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let mut writable = maps.lines().filter(|line| line.contains(" rw-p "));
            writable.any(|line| {
                let mut ends = line
                    .split(['-', ' '])
                    .map(|end| usize::from_str_radix(end, 16));
                let start = ends.next().unwrap().unwrap();
                (LEN..2 * LEN).contains(&(ends.next().unwrap().unwrap() - start))
            })
        };
        let receive = worker.receive(2);
        assert!(has_landing());
        assert_eq!(kind(worker.shutdown(BRIEF).wait()), ErrorKind::TimedOut);
        assert_eq!(kind(receive.wait()), ErrorKind::Closed);
        eventually("the worker has gone", || {
            // SAFETY: only `as_raw` is called under the lock.
            worker.as_raw(&unsafe { worker.lock_raw() }).is_err()
        });
        assert!(has_landing());
    });
}
