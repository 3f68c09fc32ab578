//! Plugins, files, objects, queries and views.

use std::fs::{self, File};
use std::path::Path;
use std::ptr;

use nixl::{Agent, Backend, ErrorKind, Layout, MemoryKind, Pool, StorageSource, Wait};
use support::{ObjectStore, PATIENCE, TempDir, eventually, pattern};

use crate::rig::*;

fn posix() -> Agent {
    builder("files", CMA)
        .backend(Backend::new("POSIX"))
        .build()
        .unwrap()
}

fn create(path: &Path) -> File {
    File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .open(path)
        .unwrap()
}

#[test]
fn plugins_and_backends_describe_themselves() {
    let agent = builder("a", transport())
        .backend(Backend::new("POSIX"))
        .backend(Backend::new("UCX"))
        .build()
        .unwrap();
    let plugins = agent.plugins().unwrap();
    assert!(
        ["UCX", "POSIX", "OBJ"]
            .iter()
            .all(|name| plugins.iter().any(|plugin| plugin == name))
    );
    let ucx = agent.plugin("UCX").unwrap();
    assert_eq!(ucx.memory_kinds(), [MemoryKind::Dram, MemoryKind::Vram]);
    assert_eq!(
        (
            &*ucx.parameters()["num_workers"],
            &*ucx.parameters()["ucx_error_handling_mode"]
        ),
        ("1", "peer")
    );
    assert_eq!(kind(agent.plugin("NO_SUCH")), ErrorKind::NotFound);
    let [files, network] = agent.backends() else {
        panic!("{:?}", agent.backends())
    };
    assert!(files.name() == "POSIX" && files.memory_kinds().contains(&MemoryKind::File));
    assert!(
        network.parameters()["engine_config"]
            .split(',')
            .any(|setting| setting == format!("TLS={}", transport()))
    );
    assert!(agent.backends_as_raw()[0].is_null());
    let (lib, raw) = (nixl::sys::load().unwrap(), agent.backends_as_raw()[1]);
    let (mut kinds, mut params, mut second) = (ptr::null_mut(), ptr::null_mut(), u32::MAX);
    // SAFETY: the backend is the agent's, and both lists live from the first call to the last.
    let asked = agent.with_raw(|agent| unsafe {
        (lib.nixl_capi_get_backend_params)(agent, raw, &mut kinds, &mut params);
        (lib.nixl_capi_mem_list_get)(kinds, 1, &mut second);
        (lib.nixl_capi_destroy_mem_list)(kinds);
        (lib.nixl_capi_destroy_params)(params);
    });
    assert_eq!(
        (asked.is_ok(), second),
        (true, nixl::sys::NIXL_CAPI_MEM_VRAM)
    );
    assert!(nixl::library().unwrap().path().ends_with("libnixl_capi.so"));
    assert_eq!(kind(posix().metadata()), ErrorKind::Unsupported);
}

#[test]
fn a_pool_goes_to_a_file_and_comes_back_identical() {
    let (agent, folder) = (posix(), TempDir::new());
    let (path, layout) = (
        folder.path().join("pool"),
        Layout::paged(700, 4099).with_parts(2).with_regions(2),
    );
    let size = 700 * layout.block_bytes();
    let [source, target] = [(); 2].map(|()| agent.register(&Pool::new(layout).unwrap()).unwrap());
    let mut lease = source.lease_all().unwrap();
    lease.write(0, &pattern::bytes(1, size)).unwrap();
    let storage = agent
        .register_storage(StorageSource::file(create(&path), size))
        .unwrap();
    assert_eq!(
        (storage.backend(), storage.memory_kind(), storage.len()),
        ("POSIX", MemoryKind::File, size)
    );
    storage
        .write(lease, 0..size)
        .timeout(PATIENCE)
        .wait()
        .unwrap();
    pattern::check(1, &fs::read(&path).unwrap());

    let storage = agent
        .register_storage(StorageSource::file(File::open(&path).unwrap(), size))
        .unwrap();
    let lease = storage
        .read(target.lease_all().unwrap(), 0..size)
        .wait()
        .unwrap();
    pattern::check(1, &lease.to_vec());
    assert_eq!(
        kind(storage.write(lease, 0..size).wait()),
        ErrorKind::Forbidden
    );
    assert_eq!(
        kind(storage.read(vec![0; 2], size - 1..size + 1).wait()),
        ErrorKind::OutOfRange
    );

    let answer = agent
        .query(MemoryKind::File, path.to_str().unwrap())
        .unwrap()
        .unwrap();
    assert_eq!(answer["size"], size.to_string());
    assert_eq!(
        agent
            .query(
                MemoryKind::File,
                folder.path().join("none").to_str().unwrap()
            )
            .unwrap(),
        None
    );
    let name = path.to_str().unwrap();
    let answers = agent.query_many(MemoryKind::File, ["", name]).wait();
    assert_eq!(answers.unwrap(), [None, Some(answer)]);
    let cut_short = agent.query(MemoryKind::File, format!("{name}\0.other"));
    assert_eq!(kind(cut_short), ErrorKind::InvalidInput);
}

#[test]
fn a_file_stays_open_until_its_dropped_transfer_has_ended() {
    let (agent, folder) = (posix(), TempDir::new());
    let (path, size) = (folder.path().join("file"), 20 << 20);
    let storage = agent
        .register_storage(StorageSource::file(create(&path), size))
        .unwrap();
    let descriptor = format!("/proc/self/fd/{}", storage.as_raw());
    drop((
        storage.write(pattern::bytes(3, size), 0..size),
        storage,
        agent,
    ));
    eventually("the file is closed", || {
        fs::read_link(&descriptor).ok().as_ref() != Some(&path)
    });
    pattern::check(3, &fs::read(&path).unwrap());
}

#[test]
fn a_short_read_is_an_error_and_the_buffer_comes_back() {
    let (agent, folder) = (posix(), TempDir::new());
    let file = create(&folder.path().join("file"));
    let storage = agent
        .register_storage(StorageSource::file(file.try_clone().unwrap(), 3 * BLOCK))
        .unwrap();
    file.set_len(BLOCK as u64 + 1).unwrap();
    let failure = storage
        .read(vec![vec![0; BLOCK]; 3], 0..3 * BLOCK)
        .wait()
        .map(drop)
        .unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::OutOfRange);
    failure.try_buffer().unwrap();
    assert_eq!(storage.read(vec![1; 4], 0..4).wait().unwrap(), [0; 4]);
}

#[test]
fn storage_that_cannot_work_is_refused() {
    let (agent, folder) = (posix(), TempDir::new());
    let path = folder.path().join("file");
    let refusal = |source| kind(agent.register_storage(source));
    assert_eq!(
        refusal(StorageSource::file(create(&path), 0)),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        refusal(StorageSource::file(File::open(&path).unwrap(), 1)),
        ErrorKind::OutOfRange
    );
    assert_eq!(
        refusal(StorageSource::file(
            File::options().append(true).open(&path).unwrap(),
            1
        )),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        refusal(StorageSource::file(File::open(folder.path()).unwrap(), 1)),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        refusal(StorageSource::file(create(&folder.path().join("other")), 1).backend("GDS")),
        ErrorKind::Unsupported
    );
    assert_eq!(
        refusal(StorageSource::block_device(11, 4096)),
        ErrorKind::Unsupported
    );
    assert_eq!(
        refusal(StorageSource::object("key", 1)),
        ErrorKind::Unsupported
    );
}

#[test]
fn an_object_is_written_queried_and_read_back() {
    support::in_network_namespace(&[], || {
        let set = |backend: Backend, (key, value)| backend.parameter(key, value);
        let parameters = ObjectStore::start().parameters();
        let backend = parameters.fold(Backend::new("OBJ"), set);
        let agent = builder("objects", CMA).backend(backend).build().unwrap();
        let (size, storage) = (
            3 * BLOCK,
            agent
                .register_storage(StorageSource::object("cache", 3 * BLOCK))
                .unwrap(),
        );
        assert_eq!(agent.query(MemoryKind::Object, "cache").unwrap(), None);
        let missing = storage
            .read(vec![0; size], 0..size)
            .wait()
            .map(drop)
            .unwrap_err();
        assert_eq!(
            (missing.kind(), missing.try_buffer().is_ok()),
            (ErrorKind::Native, true)
        );
        assert_eq!(
            kind(storage.write(vec![0; 1], 1..2).wait()),
            ErrorKind::InvalidInput
        );

        let bytes = storage
            .write(pattern::bytes(4, size), 0..size)
            .timeout(PATIENCE)
            .wait()
            .unwrap();
        assert!(agent.query(MemoryKind::Object, "cache").unwrap().is_some());
        assert!(
            storage
                .read(vec![vec![0; BLOCK]; 2], BLOCK..size)
                .wait()
                .unwrap()
                .concat()
                == bytes[BLOCK..]
        );
        agent.shutdown(PATIENCE).wait().unwrap();
    });
}

/// A view lives in GPU memory.
#[test]
fn a_view_that_the_backend_cannot_make_is_an_error_and_holds_nothing() {
    if Path::new("/dev/nvidiactl").exists() {
        return support::skip("with a GPU the view may succeed");
    }
    let (owner, client) = pair(CMA, 1);
    let (pool, freed) = witnessed(1);
    let refusal = match has_nixl_1_5() {
        true => ErrorKind::Native,
        false => ErrorKind::Unsupported,
    };
    assert_eq!(kind(client.agent.register(&pool).unwrap().view()), refusal);
    assert_eq!(kind(client.agent.view([&client.remote])), refusal);
    assert_eq!(kind(client.agent.view([])), ErrorKind::InvalidInput);
    drop(pool);
    freed.recv_timeout(PATIENCE).unwrap();
    assert_eq!(owner.ask("revoke 0"), b"Ok(())");
    assert_eq!(kind(client.agent.view([&client.remote])), ErrorKind::Stale);
}

/// A pool and a file of 4,096 small blocks, and a lease in which no two are neighbours.
fn scattered(agent: &Agent, folder: &TempDir) -> (impl Sized, nixl::Storage, nixl::Lease) {
    let pool = Pool::new(Layout::paged(8192, 512)).unwrap();
    let ids = Vec::from_iter((0..4096).map(|index| 2 * index));
    let file = StorageSource::file(create(&folder.path().join("file")), 4096 * 512);
    (
        agent.register(&pool).unwrap(),
        agent.register_storage(file).unwrap(),
        pool.lease(&ids).unwrap(),
    )
}

/// The backend's queue points to each request, whether or not that has been released.
#[test]
fn a_shutdown_waits_for_the_file_requests_in_flight_and_returns_their_buffers() {
    let (agent, folder) = (posix(), TempDir::new());
    let (_local, storage, lease) = scattered(&agent, &folder);
    let shared = lease.into_shared();
    let started = agent.with_raw(|_| {
        let writes = [(); 3].map(|()| storage.write(shared.clone(), 0..storage.len()));
        (writes, agent.shutdown(std::time::Duration::ZERO))
    });
    let (writes, shutdown) = started.unwrap();
    assert_eq!(kind(shutdown.wait()), ErrorKind::TimedOut);
    for write in writes {
        let failure = write.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Cancelled);
        assert!(failure.buffer().wait().is_some());
    }
}

#[test]
fn transfers_wait_for_room_in_the_backends_queue() {
    let with_queue = |size| {
        let backend = Backend::new("POSIX").parameter("ios_pool_size", size);
        builder("files", CMA).backend(backend).build()
    };
    assert_eq!(kind(with_queue("255")), ErrorKind::InvalidInput);
    let (agent, folder) = (with_queue("300").unwrap(), TempDir::new());
    let (_local, storage, mut lease) = scattered(&agent, &folder);
    lease.write(0, &pattern::bytes(1, storage.len())).unwrap();
    let shared = lease.into_shared();
    for write in [(); 3].map(|()| storage.write(shared.clone(), 0..storage.len())) {
        write.timeout(PATIENCE).wait().unwrap();
    }
    pattern::check(1, &fs::read(folder.path().join("file")).unwrap());
}
