//! What holds for GPU memory on every path of both engines.

use std::time::{Duration, Instant};
use std::{panic, thread};

use fastrand::Rng;
use memory::{ErrorKind, Exposed, Layout, Pool, Wait, Window};
use support::{Env, PATIENCE, is_pending, pattern};

use crate::harness::{BusyStream, download, filled, gpu, is_simulated, judge, on_gpu, scattered};
use crate::pair::{Engine, Owner, is, original, use_the_gpu};

pub const DIRECT: Env = &[("ENGINE", "ucx"), ("WANTED", "direct")];
pub const NATIVE: Env = &[("ENGINE", "ucx"), ("WANTED", "native")];
pub const SERVED: Env = &[("ENGINE", "ucx"), ("WANTED", "served")];
pub const NIXL: Env = &[("ENGINE", "nixl")];
pub const NIXL_PULL: Env = &[("ENGINE", "nixl-pull")];
/// Reads that `nixl` makes through the host.
pub const STAGED: Env = &[("ENGINE", "nixl"), ("UCX_TLS", "tcp,cuda_copy")];
pub const EVERY_PATH: [Env; 5] = [DIRECT, NATIVE, SERVED, NIXL, NIXL_PULL];

/// Parts of an odd size, so that hardly any two are aligned alike.
pub const LAYOUT: Layout = Layout::paged(256, 5003).with_parts(2).with_regions(3);

pub fn on_each(paths: &[Env], more: Env, body: fn()) {
    paths
        .iter()
        .for_each(|path| on_gpu(&[path, more].concat(), body));
}

#[test]
fn scattered_blocks_and_windows_are_read_and_written() {
    on_each(&EVERY_PATH, &[], || {
        let (owner, engine, random) = (
            Owner::start(LAYOUT, &[]),
            Engine::new(),
            &mut Rng::with_seed(1),
        );
        let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
        let (_local, link) = (
            engine.register(&pool).unwrap(),
            engine.connect(&owner.contact).unwrap(),
        );
        let [here, there] = [(); 2].map(|()| scattered(random, 256, 200));
        let (expected, len) = (
            original(&LAYOUT, there.iter().copied()),
            200 * LAYOUT.block_bytes(),
        );

        let lease = link
            .read(pool.lease(&here).unwrap(), &there)
            .wait()
            .unwrap();
        assert!(download(lease, len) == expected);

        let mut lease = pool.lease(&here).unwrap();
        lease
            .set_window(Window::all().bytes(1..1 + 20 * 3 * 4 * 100))
            .unwrap();
        let window = Window::all().parts(1..4).runs(7..107, 1000, 4);
        let lease = link
            .read_within(lease, &there[..20], window, PATIENCE)
            .wait()
            .unwrap();
        let runs = expected
            .chunks(LAYOUT.block_bytes())
            .take(20)
            .flat_map(|block| {
                let parts = block.chunks(5003).skip(1).take(3);
                parts.flat_map(|part| part.chunks(1000).take(4).map(|run| &run[7..107]))
            });
        assert!(download(lease, 24_000) == runs.collect::<Vec<_>>().concat());

        link.write(filled(pool.lease(&here).unwrap(), 2), &there)
            .wait()
            .unwrap();
        pattern::check(2, &owner.blocks(&there));
        owner.finish();
    });
}

#[test]
fn host_memory_on_one_side_meets_gpu_memory_on_the_other() {
    on_each(&[DIRECT, SERVED, NIXL_PULL], &[], || {
        let (engine, ids) = (
            Engine::new(),
            &scattered(&mut Rng::with_seed(2), 256, 100)[..],
        );
        let (expected, len) = (
            original(&LAYOUT, ids.iter().copied()),
            100 * LAYOUT.block_bytes(),
        );

        let owner = Owner::start(LAYOUT, &[("POOL", "host")]);
        let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
        let (_local, link) = (
            engine.register(&pool).unwrap(),
            engine.connect(&owner.contact).unwrap(),
        );
        assert!(
            download(
                link.read(pool.lease(ids).unwrap(), ids).wait().unwrap(),
                len
            ) == expected
        );
        link.write(filled(pool.lease(ids).unwrap(), 3), ids)
            .wait()
            .unwrap();
        pattern::check(3, &owner.blocks(ids));

        for pool in [Pool::exposed(LAYOUT), gpu().pinned_pool(LAYOUT)] {
            let (owner, pool) = (Owner::start(LAYOUT, &[]), pool.unwrap());
            let (_local, link) = (
                engine.register(&pool).unwrap(),
                engine.connect(&owner.contact).unwrap(),
            );
            assert!(
                link.read(pool.lease(ids).unwrap(), ids)
                    .wait()
                    .unwrap()
                    .to_vec()
                    == expected
            );
            link.write(pattern::bytes(4, len), ids).wait().unwrap();
            pattern::check(4, &owner.blocks(ids));
        }
    });
}

#[test]
fn a_transfer_waits_for_its_leases_event_and_can_time_out_meanwhile() {
    on_each(&[&EVERY_PATH[..], &[STAGED]].concat(), &[], || {
        let layout = Layout::paged(8, 4096);
        let (owner, engine) = (Owner::start(layout, &[]), Engine::new());
        let pool = gpu().pool::<Exposed>(layout).unwrap();
        let (_local, link) = (
            engine.register(&pool).unwrap(),
            engine.connect(&owner.contact).unwrap(),
        );
        link.read(pool.lease(&[7]).unwrap(), &[7]).wait().unwrap();

        let busy = BusyStream::new();
        let event = busy.fill(pool.as_raw().next().unwrap().as_ptr().cast(), 3 * 4096, 9);
        let [source, target, late] = [0, 1, 2].map(|id| {
            let mut lease = pool.lease(&[id]).unwrap();
            lease.wait_for(&event).unwrap();
            lease
        });
        let (mut write, mut read) = (link.write(source, &[4]), link.read(target, &[5]));
        let late = link.read_within(late, &[6], Window::all(), Duration::from_millis(50));
        let failure = late.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::TimedOut);
        let late = failure.buffer().wait().unwrap();
        link.read(pool.lease(&[7]).unwrap(), &[7]).wait().unwrap();
        assert!(is_pending(&mut write) && is_pending(&mut read));

        busy.finish();
        write.wait().unwrap();
        assert_eq!(owner.blocks(&[4]), [9; 4096]);
        pattern::check(5, &download(read.wait().unwrap(), 4096));
        assert_eq!(download(late, 4096), [9; 4096]);
    });
}

/// The owner's pool is 2 GiB, and `END` says whether it frees that or is killed.
fn memory_comes_back() {
    let layout = Layout::paged(if is_simulated() { 1 << 13 } else { 1 << 16 }, 32 << 10);
    let (engine, pool) = (
        Engine::new(),
        gpu().pool::<Exposed>(Layout::paged(64, 32 << 10)).unwrap(),
    );
    let _local = engine.register(&pool).unwrap();
    let ids: Vec<_> = (0..64).map(|id| id * 2).collect();
    let read = |owner: &Owner| {
        let link = engine.connect(&owner.contact).unwrap();
        let lease = link.read(pool.lease_all().unwrap(), &ids).wait().unwrap();
        assert!(download(lease, 2 << 20) == original(&layout, ids.iter().copied()));
        link
    };
    let mut owner = Owner::start(layout, &[("SPARSE", "1")]);
    let link = read(&owner);
    // Measured from here, so that the owner's context counts neither for nor against.
    let expected = gpu().free_bytes().unwrap() + layout.region_bytes();

    match is("END", "kill") {
        true => _ = owner.process.kill(),
        false => owner.free(),
    }
    let failure = link
        .read(pool.lease_all().unwrap(), &ids)
        .wait()
        .unwrap_err();
    assert!(
        matches!(failure.kind(), ErrorKind::PeerLost | ErrorKind::Stale),
        "{failure}"
    );
    drop(failure.buffer().wait());
    // The direct path needs no more than the end of the key's access.
    let _link = is("WANTED", "direct").then_some(link);
    let missing = || expected.saturating_sub(gpu().free_bytes().unwrap()) >> 20;
    let deadline = Instant::now() + PATIENCE / 3;
    while missing() > 64 && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    let (end, missing) = (
        if is("END", "kill") {
            "its death"
        } else {
            "revocation"
        },
        missing(),
    );
    let target = format!("owner's memory not back after {end}, at most 64");
    judge(&target, &format!("{missing} MiB"), missing <= 64);
    read(&Owner::start(layout, &[("SPARSE", "1")]));
}

#[test]
fn a_freed_pool_returns_to_the_gpu_while_the_reader_runs_on() {
    on_each(
        &[DIRECT],
        &[("SIMULATOR_STRICT_FREE", "1")],
        memory_comes_back,
    );
    on_each(&[SERVED], &[], memory_comes_back);
    on_each(
        &[NATIVE, NIXL, NIXL_PULL],
        &[("LIFETIME", "transfer")],
        memory_comes_back,
    );
}

#[test]
fn a_killed_owners_pool_returns_to_the_gpu_while_the_reader_runs_on() {
    on_each(&[DIRECT], &[("END", "kill")], memory_comes_back);
    on_each(
        &[NATIVE, NIXL],
        &[("END", "kill"), ("LIFETIME", "transfer")],
        memory_comes_back,
    );
}

const LARGE: Layout = Layout::paged(1024, 8 << 10);

/// Reads and rewrites the owner's blocks until that fails, and checks every read that succeeds.
fn transfer_until_failure(contact: &[Vec<u8>; 2], mut started: impl FnMut()) -> ErrorKind {
    let (engine, pool) = (Engine::new(), gpu().pool::<Exposed>(LARGE).unwrap());
    let (_local, link) = (
        engine.register(&pool).unwrap(),
        engine.connect(contact).unwrap(),
    );
    let ids = scattered(&mut Rng::with_seed(3), 1024, 512);
    let expected = original(&LARGE, ids.iter().copied());
    let mut lease = link.read(pool.lease(&ids).unwrap(), &ids).wait().unwrap();
    for round in 0..1_000_000 {
        let transfer = if round % 2 == 0 {
            link.read(lease, &ids)
        } else {
            link.write(lease, &ids)
        };
        started();
        match transfer.wait() {
            Ok(back) => lease = back,
            Err(failure) => {
                let (kind, lease) = (failure.kind(), failure.buffer().wait().unwrap());
                // Every transfer moved the same bytes, so even part of one leaves them whole.
                assert!(download(lease, expected.len()) == expected);
                return kind;
            }
        }
    }
    panic!("no transfer failed");
}

/// Runs `body`, which kills a peer and goes on to use the GPU.
fn survives(killed: &str, body: fn()) {
    let usable = panic::catch_unwind(body).is_ok();
    let target = format!("survivor's context after the {killed} is killed");
    judge(&target, if usable { "usable" } else { "unproved" }, usable);
}

#[test]
fn killing_the_owner_mid_transfer_leaves_the_readers_context_usable() {
    on_each(&EVERY_PATH, &[], || {
        survives("owner", || {
            let mut owner = Owner::start(LARGE, &[]);
            let (contact, mut countdown) = (owner.contact.clone(), fastrand::i32(1..5));
            let kind = transfer_until_failure(&contact, || {
                countdown -= 1;
                if countdown == 0 {
                    owner.process.kill();
                }
            });
            assert_eq!(kind, ErrorKind::PeerLost);
            use_the_gpu();
        })
    });
}

#[test]
fn killing_the_reader_mid_transfer_leaves_the_owners_context_usable() {
    on_each(&EVERY_PATH, &[], || {
        survives("reader", || {
            let owner = Owner::start(LARGE, &[]);
            let mut reader = support::peer("reader", &[], |parent| {
                transfer_until_failure(&[parent.recv(), parent.recv()], || parent.send("started"));
            });
            owner.contact.iter().for_each(|part| reader.send(part));
            (0..fastrand::u32(1..5)).for_each(|_| reader.expect("started"));
            reader.kill();

            assert!(owner.blocks(&[0, 1023]) == original(&LARGE, [0, 1023]));
            owner.free();
            owner.finish();
        })
    });
}
