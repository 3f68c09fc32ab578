//! What holds while a copy is on the GPU. Only the simulated one can be stopped in the middle.

use std::pin::pin;
use std::thread;
use std::time::Duration;

use memory::cuda::cudarc::driver::CudaContext;
use memory::{Access, ErrorKind, Exposed, Layout, Private, Wait, Window};
use support::{Env, PATIENCE, Peer, eventually, is_pending, pattern};

use crate::engines::{DIRECT, NATIVE, NIXL, SERVED, STAGED};
use crate::harness::{download, filled, gpu, on_simulator, simulator};
use crate::pair::{Engine, Owner, hide_shared_memory, is};
use crate::paths::UCX;

const LAYOUT: Layout = Layout::paged(8, 4096);
/// Otherwise any free waits for the stalled copy, and hides a guard that is missing.
const NO_WAIT: Env = &[("SIMULATOR_NO_WAIT", "1")];

/// Runs `start` with the GPU stopped, and returns once it has queued work there.
fn stalled<T>(start: impl FnOnce() -> T) -> T {
    simulator(c"simulator_pause");
    let started = start();
    eventually("the copy to reach the GPU", || {
        simulator(c"simulator_stalled") > 0
    });
    started
}

#[test]
fn when_the_owner_dies_the_buffer_returns_only_after_the_gpu_has_let_go() {
    for path in [DIRECT, SERVED, NATIVE, NIXL, STAGED] {
        on_simulator(&[path, NO_WAIT].concat(), || {
            let (mut owner, engine) = (Owner::start(LAYOUT, &[]), Engine::new());
            let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
            let (_local, link) = (
                engine.register(&pool).unwrap(),
                engine.connect(&owner.contact).unwrap(),
            );
            let read = stalled(|| link.read(pool.lease(&[0, 2, 4]).unwrap(), &[5, 3, 1]));
            owner.process.kill();
            assert_eq!(read.wait().unwrap_err().kind(), ErrorKind::PeerLost);
            drop(link);

            engine.catch_up(&pool);
            assert_eq!(pool.free_blocks(), 5);
            simulator(c"simulator_resume");
            eventually("the blocks to return", || pool.free_blocks() == 8);
        });
    }
}

/// A `nixl` connect ends with a flush, and UCX's CUDA IPC flushes the copies of all peers at once.
#[test]
fn a_dead_owners_stalled_copy_holds_up_no_connect_of_ucx_and_no_deadline_of_nixl() {
    for path in [DIRECT, NATIVE, NIXL] {
        on_simulator(path, || {
            let [mut dead, other] = [(); 2].map(|()| Owner::start(LAYOUT, &[]));
            let (engine, pool) = (Engine::new(), gpu().pool::<Exposed>(LAYOUT).unwrap());
            let _local = engine.register(&pool).unwrap();
            let link = engine.connect(&dead.contact).unwrap();
            let read = stalled(|| link.read(pool.lease(&[0]).unwrap(), &[5]));
            dead.process.kill();
            assert_eq!(read.wait().unwrap_err().kind(), ErrorKind::PeerLost);
            drop(link);
            engine.catch_up(&pool);

            if let Engine::Nixl(agent) = &engine {
                let connect =
                    agent.connect(&nixl::Metadata::from_bytes(&other.contact[0]).unwrap());
                let error = connect
                    .timeout(Duration::from_millis(200))
                    .wait()
                    .unwrap_err();
                assert_eq!(error.kind(), ErrorKind::TimedOut);
                simulator(c"simulator_resume");
            }
            let link = engine.connect(&other.contact).unwrap();
            let read = link.read(pool.lease(&[1]).unwrap(), &[3]);
            simulator(c"simulator_resume");
            pattern::check(3, &download(read.wait().unwrap(), 4096));
        });
    }
}

#[test]
fn a_copy_that_nixl_has_given_up_on_keeps_its_buffer() {
    on_simulator(&[NIXL, NO_WAIT].concat(), || {
        let layout = LAYOUT.with_regions(2);
        let mut owner = Owner::start(layout, &[("POOL", "separate")]);
        let (engine, pool) = (Engine::new(), gpu().pool::<Exposed>(layout).unwrap());
        let _local = engine.register(&pool).unwrap();
        let link = engine.connect(&owner.contact).unwrap();

        // This maps the first region, and holds up the probe that follows it.
        let first = Window::all().parts(0..1);
        let piece = pool.piece(&[0], first.clone()).unwrap();
        let _earlier = stalled(|| link.read_within(piece, &[5], first, PATIENCE));
        engine.catch_up(&pool);
        // NIXL queues the first region's copy, fails at the second, and forgets the request.
        simulator(c"simulator_refuse_ipc");
        let read = link.read(pool.lease(&[1]).unwrap(), &[3]);
        owner.process.kill();
        engine.catch_up(&pool);
        simulator(c"simulator_step");
        let mut buffer = pin!(read.wait().unwrap_err().buffer());

        engine.catch_up(&pool);
        assert!(is_pending(&mut buffer));
        simulator(c"simulator_resume");
        assert!(buffer.wait().is_some());
    });
}

#[test]
fn a_shutdown_past_its_deadline_keeps_the_buffer_of_a_stalled_copy() {
    for path in [NATIVE, NIXL] {
        on_simulator(&[path, NO_WAIT].concat(), || {
            let (mut owner, engine) = (Owner::start(LAYOUT, &[]), Engine::new());
            let [pool, other] = [(); 2].map(|()| gpu().pool::<Exposed>(LAYOUT).unwrap());
            let local = engine.register(&pool).unwrap();
            let link = engine.connect(&owner.contact).unwrap();
            let read = stalled(|| link.read(pool.lease(&[0]).unwrap(), &[5]));
            // While its owner lives, `ucx` would not even close the endpoint.
            owner.process.kill();
            assert_eq!(read.wait().unwrap_err().kind(), ErrorKind::PeerLost);
            assert_eq!(engine.shut_down().unwrap_err().kind(), ErrorKind::TimedOut);
            drop((link, local, engine));

            let engine = Engine::new();
            let _other = engine.register(&other).unwrap();
            engine.catch_up(&other);
            assert_eq!(pool.free_blocks(), 7);
            simulator(c"simulator_resume");
            eventually("the block to return", || pool.free_blocks() == 8);
        });
    }
}

/// A process that has been killed in the middle of a write of block 3. Its files have closed, and
/// its copy runs when it is resumed.
fn dying_writer(contact: &[Vec<u8>; 2]) -> Peer {
    let writer = support::peer("writer", &[], |parent| {
        let (engine, pool) = (Engine::new(), gpu().pool::<Exposed>(LAYOUT).unwrap());
        let _local = engine.register(&pool).unwrap();
        let link = engine.connect(&[parent.recv(), parent.recv()]).unwrap();
        let lease = filled(pool.lease(&[0]).unwrap(), 7);
        let _write = stalled(|| link.write(lease, &[3]));
        engine.catch_up(&pool);
        simulator(c"simulator_die");
    });
    contact.iter().for_each(|part| writer.send(part));
    eventually("the writer to be dying", || writer.probe().is_stopped());
    writer
}

#[test]
fn a_killed_writers_copy_lands_before_the_revocation_ends() {
    for path in [DIRECT, NATIVE, NIXL, &[NIXL[0], ("UCX_TLS", "tcp,cuda")]] {
        on_simulator(path, || {
            let (engine, pool) = (Engine::new(), gpu().pool::<Exposed>(LAYOUT).unwrap());
            let _local = engine.register(&pool).unwrap();
            let (contact, mut revoke) = engine.export(&pool);
            let mut writer = dying_writer(&contact);
            for _ in 0..3 {
                assert!(is_pending(&mut revoke));
                engine.catch_up(&pool);
            }
            writer.resume();
            revoke.wait().unwrap();
            pattern::check(7, &download(pool.lease(&[3]).unwrap(), 4096));
        });
    }
}

#[test]
fn a_revocation_fails_if_a_killed_writers_process_cannot_be_seen() {
    on_simulator(&[UCX], || {
        let (engine, pool) = (Engine::new(), gpu().pool::<Exposed>(LAYOUT).unwrap());
        let (contact, revoke) = engine.export(&pool);
        hide_shared_memory();
        let _writer = dying_writer(&contact);
        assert_eq!(revoke.wait().unwrap_err().kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn a_kernel_that_overlaps_a_revocation_is_stale_and_delays_it() {
    on_simulator(&[("ENGINE", "ucx")], || {
        let (owner, engine) = (Owner::start(LAYOUT, &[]), Engine::new());
        let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
        let link = engine.connect(&owner.contact).unwrap();
        let read = stalled(|| link.read(pool.lease(&[0]).unwrap(), &[5]));
        owner.process.send("free");
        eventually("the revocation", || {
            link.read(pool.lease(&[]).unwrap(), &[]).wait().is_err()
        });

        // The owner answers this after any release of the key, and then does all that it can.
        let refused = engine.connect(&owner.contact).err().unwrap();
        assert_eq!(refused.kind(), ErrorKind::Stale);
        owner.process.probe().at_rest();
        assert!(owner.process.recv_timeout(Duration::ZERO).is_err());
        simulator(c"simulator_resume");
        assert_eq!(read.wait().unwrap_err().kind(), ErrorKind::Stale);
        owner.process.expect("freed");
    });
}

#[test]
fn a_revocation_waits_for_a_served_write_that_is_on_its_way_to_the_gpu() {
    on_simulator(&[], || {
        let [owner, writer] =
            [(); 2].map(|()| ucx::Context::new().unwrap().worker().build().unwrap());
        let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
        let export = owner
            .register(&pool)
            .unwrap()
            .export(Access::Write)
            .unwrap();
        let endpoint = writer.connect_to(&owner.address().unwrap()).wait().unwrap();
        let key = endpoint
            .import(export.descriptor())
            .path(ucx::Path::Served)
            .wait()
            .unwrap();
        let _put = stalled(|| endpoint.put(pattern::bytes(1, 4096), key.blocks(&[3]).unwrap()));

        let mut revoked = pin!(export.revoke());
        // The writer has heard of it by the first answer, and the owner of the writer by the second.
        for _ in 0..2 {
            let refused = endpoint.import(export.descriptor()).wait().unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::Stale);
        }
        assert!(is_pending(&mut revoked));
        simulator(c"simulator_resume");
        revoked.wait().unwrap();
        pattern::check(1, &download(pool.lease(&[3]).unwrap(), 4096));
    });
}

#[test]
fn exit_waits_for_a_free_that_is_inside_the_driver() {
    for kind in ["own", "cudarc"] {
        on_simulator(&[("POOL", kind)], || {
            let busy = gpu().pool::<Private>(LAYOUT).unwrap();
            let freed = if is("POOL", "cudarc") {
                let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
                let slice = stream.alloc_zeros::<u8>(LAYOUT.region_bytes()).unwrap();
                gpu().pool_from_slices(LAYOUT, vec![slice]).unwrap()
            } else {
                gpu().pool::<Private>(LAYOUT).unwrap()
            };
            drop(stalled(|| {
                gpu().copy(vec![0; 4096], busy.lease(&[0]).unwrap())
            }));
            drop(freed);
            eventually("the free to begin", || simulator(c"simulator_frees") > 0);
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(100));
                simulator(c"simulator_resume");
            });
        });
    }
}
