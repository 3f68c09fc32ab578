//! Which path GPU memory takes, and that the engines say so.

use memory::cuda::MappingLifetime;
use memory::{ErrorKind, Exposed, Layout, Wait};
use support::{Env, eventually, pattern};

use crate::engines::LAYOUT;
use crate::harness::{download, filled, gpu, is_simulated, on_gpu, simulator};
use crate::pair::{Engine, Link, Owner, is, original};

pub const UCX: (&str, &str) = ("ENGINE", "ucx");

/// Reads some blocks, by the path `EXPECTED`.
fn reads_by_the_expected_path() {
    let (owner, engine) = (Owner::start(LAYOUT, &[]), Engine::new());
    let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
    let (_local, link) = (
        engine.register(&pool).unwrap(),
        engine.connect(&owner.contact).unwrap(),
    );
    assert_eq!(link.path(), std::env::var("EXPECTED").unwrap());

    let counts = || [c"simulator_launches", c"simulator_bytes_over_bus"].map(simulator);
    let before = is_simulated().then(counts);
    let lease = link
        .read(pool.lease(&[9, 2, 70]).unwrap(), &[200, 0, 31])
        .wait()
        .unwrap();
    if let Some(before) = before {
        let ([launches, over_bus], len) = (
            [0, 1].map(|index| counts()[index] - before[index]),
            lease.len(),
        );
        let is_staged = is("ENGINE", "nixl") && launches > 0;
        assert_eq!(
            is_staged || over_bus >= len as u64,
            is("EXPECTED", "tcp"),
            "{over_bus} bytes crossed the bus"
        );
        assert!(!is("EXPECTED", "direct") || launches == 1);
    }
    assert!(download(lease, 3 * LAYOUT.block_bytes()) == original(&LAYOUT, [200, 0, 31]));
}

pub fn expect(run: fn(Env, fn()), env: Env, path: &str) {
    run(
        &[env, &[("EXPECTED", path)]].concat(),
        reads_by_the_expected_path,
    );
}

#[test]
fn by_default_ucx_launches_one_kernel_and_neither_engine_copies_through_the_host() {
    expect(on_gpu, &[UCX], "direct");
    expect(on_gpu, &[UCX, ("UCX_TLS", "tcp,cuda")], "direct");
    expect(on_gpu, &[UCX, ("WANTED", "native")], "native");
    expect(on_gpu, &[("ENGINE", "nixl")], "cuda_ipc");
}

#[test]
fn a_worker_serves_the_gpu_pool_that_another_exported() {
    on_gpu(&[("UCX_TLS", "tcp,cuda_copy")], || {
        let worker = |context: &ucx::Context| context.worker().build().unwrap();
        let context = ucx::Context::new().unwrap();
        let [exporter, serving] = [&context; 2].map(worker);
        let pool = gpu().pool::<Exposed>(Layout::paged(1, 1 << 20)).unwrap();
        drop(filled(pool.lease_all().unwrap(), 1));
        let registration = exporter.register(&pool).unwrap();
        let export = registration.export(ucx::Access::ReadWrite).unwrap();
        exporter.shutdown(support::PATIENCE).wait().unwrap();

        let client = worker(&ucx::Context::new().unwrap());
        let connect = client.connect_to(&serving.address().unwrap());
        let endpoint = connect.wait().unwrap();
        let import = endpoint.import(export.descriptor()).path(ucx::Path::Served);
        let all = import.wait().unwrap().slice(0..1 << 20).unwrap();
        let get = endpoint.get(vec![0; all.len()], all.clone());
        pattern::check(1, &get.wait().unwrap());
        let put = endpoint.put(pattern::bytes(2, all.len()), all);
        let len = put.wait().unwrap().len();
        pattern::check(2, &download(pool.lease_all().unwrap(), len));
    });
}

#[test]
fn without_cuda_ipc_ucx_serves() {
    expect(on_gpu, &[UCX, ("UCX_TLS", "tcp,cuda_copy")], "served");
}

#[test]
fn when_the_direct_path_cannot_open_but_cuda_ipc_works_ucx_falls_back_to_native() {
    on_gpu(&[UCX], || {
        let (owner, engine) = (Owner::start(LAYOUT, &[("HIDDEN", "1")]), Engine::new());
        let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
        let (_local, link) = (
            engine.register(&pool).unwrap(),
            engine.connect(&owner.contact).unwrap(),
        );
        assert_eq!(link.path(), "native");
        let (len, expected) = (LAYOUT.block_bytes(), original(&LAYOUT, [5]));
        assert!(
            download(
                link.read(pool.lease(&[1]).unwrap(), &[5]).wait().unwrap(),
                len
            ) == expected
        );
        let Link::Ucx(endpoint, key) = &link else {
            unreachable!()
        };
        assert!(
            endpoint
                .get(vec![0; len], key.blocks(&[5]).unwrap())
                .wait()
                .unwrap()
                == expected
        );
    });
}

#[test]
fn dropping_the_last_key_unmaps_while_the_connection_lives() {
    on_gpu(&[UCX], || {
        let (layout, engine) = (Layout::paged(8192, 32 << 10), Engine::new());
        let owner = Owner::start(layout, &[("SPARSE", "1")]);
        let Link::Ucx(endpoint, key) = engine.connect(&owner.contact).unwrap() else {
            unreachable!()
        };
        let second = endpoint
            .import(&ucx::Descriptor::from_bytes(&owner.contact[1]).unwrap())
            .wait()
            .unwrap();
        drop(key);
        let get = endpoint.get(vec![0; 32 << 10], second.blocks(&[77]).unwrap());
        drop(second);
        pattern::check(77, &get.wait().unwrap());

        let before = gpu().free_bytes().unwrap();
        owner.free();
        eventually("the memory to return", || {
            gpu().free_bytes().unwrap() > before + (192 << 20)
        });
    });
}

#[test]
fn two_workers_of_one_process_take_the_direct_path() {
    on_gpu(&[UCX], || {
        let [from, to] = [(); 2].map(|()| gpu().pool::<Exposed>(LAYOUT).unwrap());
        filled(from.lease(&[3, 1]).unwrap(), 6);
        let (owner, reader) = (Engine::new(), Engine::new());
        let (contact, revoke) = owner.export(&from);
        // The destination is not even registered.
        let link = reader.connect(&contact).unwrap();
        assert_eq!(link.path(), "direct");
        let lease = link
            .read(to.lease(&[0, 9]).unwrap(), &[3, 1])
            .wait()
            .unwrap();
        pattern::check(6, &download(lease, 2 * LAYOUT.block_bytes()));
        revoke.wait().unwrap();
    });
}

#[test]
fn a_context_without_cuda_refuses_gpu_memory() {
    on_gpu(&[UCX, ("UCX_TLS", "tcp")], || {
        let (owner, engine) = (Owner::start(LAYOUT, &[("POOL", "host")]), Engine::new());
        let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
        assert_eq!(
            engine.register(&pool).unwrap_err().kind(),
            ErrorKind::Unsupported
        );
        let link = engine.connect(&owner.contact).unwrap();
        let failure = link
            .read(pool.lease(&[0]).unwrap(), &[0])
            .wait()
            .unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn a_mapping_lifetime_that_the_environment_would_override_is_refused() {
    support::isolated(&[("UCX_CUDA_IPC_CACHE", "y")], || {
        let context = ucx::Context::builder()
            .mapping_lifetime(MappingLifetime::Transfer)
            .build();
        let agent = nixl::Agent::builder("a")
            .mapping_lifetime(MappingLifetime::Transfer)
            .build();
        for error in [context.unwrap_err(), agent.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
        }
    });
}

#[test]
fn a_process_has_one_mapping_lifetime_and_every_agent_in_it_has_cuda_ipc() {
    use MappingLifetime::{Cached, Transfer};
    for first in ["cached", "transfer"] {
        on_gpu(
            &[
                ("FIRST", first),
                ("ENGINE", "nixl"),
                ("EXPECTED", "cuda_ipc"),
            ],
            || {
                let (first, other) = match is("FIRST", "cached") {
                    true => (Cached, Transfer),
                    false => (Transfer, Cached),
                };
                let build = |name, lifetime| {
                    nixl::Agent::builder(name)
                        .mapping_lifetime(lifetime)
                        .build()
                };
                drop(build("first", first).unwrap());
                let error = build("other", other).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
                // This one asks for neither.
                reads_by_the_expected_path();
            },
        );
    }
}
