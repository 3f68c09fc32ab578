//! What holds while a copy is on the GPU. Only the simulated one can be stopped in the middle.

use std::pin::pin;
use std::thread;
use std::time::Duration;

use memory::cuda::cudarc::driver::CudaContext;
use memory::{Access, ErrorKind, Exposed, Layout, Private, Wait};
use support::{eventually, is_pending, pattern};

use crate::harness::{download, gpu, on_simulator, simulator};
use crate::pair::{Engine, Owner, is};

const LAYOUT: Layout = Layout::paged(8, 4096);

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
    for path in [
        &[("ENGINE", "ucx"), ("WANTED", "direct")][..],
        &[("ENGINE", "ucx"), ("WANTED", "served")],
        &[("ENGINE", "ucx"), ("WANTED", "native")],
        &[("ENGINE", "nixl")],
    ] {
        on_simulator(path, || {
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
