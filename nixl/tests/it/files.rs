//! Files that change, and the queues of the file backends. NIXL's GDS plugins run on a simulated
//! cuFile.

use std::env;
use std::fs::{self, File};
use std::process::Command;
use std::time::SystemTime;

use nixl::{Agent, Backend, ErrorKind, Layout, Pool, Storage, StorageSource, Wait};
use support::{PATIENCE, TempDir, eventually, pattern};

use crate::rig::*;

/// Runs `body` in a process in which NIXL's GDS plugins load.
fn with_cufile(body: fn()) {
    let folder = TempDir::new();
    let source = folder.path().join("cufile.c");
    fs::write(&source, include_str!("../cufile.c")).unwrap();
    for library in ["libcufile.so.0", "libcudart.so.12"] {
        let built = Command::new("cc")
            .args(["-shared", "-fPIC", "-Wl,--default-symver"])
            .arg(format!("-Wl,-soname,{library}"))
            .arg(&source)
            .arg("-o")
            .arg(folder.path().join(library))
            .status();
        assert!(built.unwrap().success());
    }
    let stall = folder.path().join("stall");
    let env = [
        ("LD_LIBRARY_PATH", folder.path().to_str().unwrap()),
        ("CUFILE_STALL", stall.to_str().unwrap()),
    ];
    support::isolated(&env, body);
}

/// Runs `meanwhile` while the GDS transfer that `start` makes is blocked inside cuFile.
fn while_stalled<T>(start: impl FnOnce() -> T, meanwhile: impl FnOnce()) -> T {
    let stall = env::var("CUFILE_STALL").unwrap();
    File::create(&stall).unwrap();
    let transfer = start();
    eventually("the backend blocks", || {
        fs::metadata(&stall).unwrap().len() == 1
    });
    meanwhile();
    fs::remove_file(&stall).unwrap();
    transfer
}

fn build(plugin: &str, parameters: &[(&str, &str)]) -> nixl::Result<Agent> {
    let set = |backend: Backend, &(key, value): &(&str, &str)| backend.parameter(key, value);
    let backend = parameters.iter().fold(Backend::new(plugin), set);
    Agent::builder("files").backend(backend).build()
}

/// A file of pattern 1, registered to read and write, and a second handle to it.
fn stored(agent: &Agent, len: usize) -> (Storage, File) {
    let folder = TempDir::new();
    let path = folder.path().join("file");
    fs::write(&path, pattern::bytes(1, len)).unwrap();
    let file = File::options().read(true).write(true).open(path).unwrap();
    let source = StorageSource::file(file.try_clone().unwrap(), len);
    (agent.register_storage(source).unwrap(), file)
}

#[test]
fn gds_transfers_wait_for_a_free_batch() {
    with_cufile(|| {
        for parameters in [&[][..], &[("batch_pool_size", "1")]] {
            let agent = build("GDS", parameters).unwrap();
            let (storage, _file) = stored(&agent, 4096);
            let start = |_| Vec::from_iter((0..50).map(|_| storage.read(vec![0; 4096], 0..4096)));
            for read in agent.with_raw(start).unwrap() {
                pattern::check(1, &read.timeout(PATIENCE).wait().unwrap());
            }
        }
    });
}

/// With two batches in a request, NIXL gives the first back to its pool on every poll.
#[test]
fn a_gds_request_is_one_batch() {
    with_cufile(|| {
        let small = [("batch_limit", "7"), ("max_request_size", "200")];
        for parameters in [&[][..], &small[..1], &small] {
            let agent = build("GDS", parameters).unwrap();
            let (storage, _file) = stored(&agent, 300 * 512);
            let pool = Pool::new(Layout::paged(600, 512)).unwrap();
            let _registration = agent.register(&pool).unwrap();
            let ids = Vec::from_iter((0..300).map(|index| 2 * index));
            let mut lease = pool.lease(&ids).unwrap();
            lease.write(0, &pattern::bytes(2, storage.len())).unwrap();
            let all = 0..storage.len();
            lease = storage.write(lease, all.clone()).wait().unwrap();
            lease.fill(0);
            pattern::check(2, &storage.read(lease, all).wait().unwrap().to_vec());
        }
    });
}

#[test]
fn a_gds_queue_that_holds_nothing_is_refused() {
    with_cufile(|| {
        for key in ["batch_pool_size", "batch_limit", "max_request_size"] {
            for value in ["0", "many"] {
                let error = build("GDS", &[(key, value)]).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidInput);
                assert!(error.to_string().contains(key), "{error}");
            }
        }
    });
}

/// Linux AIO also blocks in the call, on a buffered file whose server has stopped.
#[test]
fn a_backend_that_blocks_stalls_neither_peers_nor_a_shutdown() {
    with_cufile(|| {
        let owner = Owner::start(support::transport(), 1);
        let both = builder("files", support::transport())
            .backend(Backend::new("GDS"))
            .backend(Backend::new("UCX"));
        let client = owner.client(both);
        let (storage, _file) = stored(&client.agent, BLOCK);
        let start = || storage.read(client.local.lease_all().unwrap(), 0..BLOCK);
        let read = while_stalled(start, || {
            let remote = client.peer.read(vec![0; BLOCK], client.all());
            assert!(remote.timeout(PATIENCE).wait().unwrap() == contents([0]));
            assert_eq!(
                kind(client.agent.shutdown(BRIEF).wait()),
                ErrorKind::TimedOut
            );
        });
        // The backend may finish the read before it hears of the shutdown.
        let lease = read
            .wait()
            .map_or_else(|failure| failure.buffer().wait(), Some);
        assert!(lease.is_some());
    });
}

/// Runs `check` on an agent of each file backend and queue.
fn on_each_backend(check: impl Fn(&Agent)) {
    check(&build("POSIX", &[]).unwrap());
    match build("POSIX", &[("use_uring", "true")]) {
        Ok(agent) => check(&agent),
        Err(error) => support::skip(&format!("the kernel gives no io_uring: {error}")),
    }
    check(&build("GDS", &[]).unwrap());
    check(&build("GDS_MT", &[]).unwrap());
}

#[test]
fn a_read_past_the_end_of_a_shrunken_file_fails_and_later_reads_work() {
    with_cufile(|| {
        on_each_backend(|agent| {
            let (storage, file) = stored(agent, 300 * 512);
            file.set_len(storage.len() as u64 - 1).unwrap();
            let read = storage.read(vec![vec![0; 512]; 300], 0..storage.len());
            let failure = read.wait().map(drop).unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::OutOfRange, "{agent:?}");
            assert!(failure.buffer().wait().is_some());
            pattern::check(1, &storage.read(vec![0; 512], 0..512).wait().unwrap());
        });
    });
}

/// The write would leave a hole, which later reads would take for data.
#[test]
fn a_write_to_a_shrunken_file_is_refused() {
    let agent = build("POSIX", &[]).unwrap();
    let (storage, file) = stored(&agent, 2 * BLOCK);
    file.set_len(0).unwrap();
    let write = storage.write(vec![7; BLOCK], BLOCK..2 * BLOCK);
    assert_eq!(kind(write.wait().map(drop)), ErrorKind::OutOfRange);
    let read = storage.read(vec![0; BLOCK], 0..BLOCK);
    assert_eq!(kind(read.wait().map(drop)), ErrorKind::OutOfRange);
}

/// Its requests could each have found another version.
#[test]
fn a_read_during_which_a_read_only_file_is_rewritten_is_stale() {
    with_cufile(|| {
        let (agent, folder) = (build("GDS", &[]).unwrap(), TempDir::new());
        let path = folder.path().join("file");
        fs::write(&path, pattern::bytes(1, BLOCK)).unwrap();
        let file = File::open(&path).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let storage = agent
            .register_storage(StorageSource::file(file, BLOCK))
            .unwrap();
        let start = || storage.read(vec![0; BLOCK], 0..BLOCK);
        let read = while_stalled(start, || {
            fs::write(&path, pattern::bytes(2, BLOCK)).unwrap()
        });
        assert_eq!(kind(read.wait().map(drop)), ErrorKind::Stale);
        pattern::check(2, &start().wait().unwrap());
    });
}

/// After one failure that queue fails every request, and still runs it.
#[test]
fn the_posix_aio_queue_is_refused() {
    for value in ["true", "Yes", "1"] {
        let refused = build("POSIX", &[("use_posix_aio", value)]);
        assert_eq!(kind(refused), ErrorKind::Unsupported);
    }
    build("POSIX", &[("use_posix_aio", "false")]).unwrap();
}
