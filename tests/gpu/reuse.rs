//! A pool at the address of one that was freed. UCX caches registrations by address, and hears of
//! `cuMemFree` only through a module that needs the CUDA runtime library.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::mpsc::{RecvTimeoutError, channel};

use memory::cuda::cudarc::driver::{CudaContext, result};
use memory::{Device, Exposed, Layout, Location, Pool, Wait};
use support::{Env, PATIENCE, TempDir, pattern};

use crate::harness::{download, filled, is_simulated, on_gpu};
use crate::pair::Engine;
use crate::paths::UCX;

const BLOCK: usize = 1 << 20;
const LAYOUT: Layout = Layout::paged(2, BLOCK);
const GENERATIONS: [u64; 2] = [1, 2];

/// Runs `body` on a UCX that lacks that module, as NIXL's wheel and conda-forge's UCX in effect do.
fn without_cuda_hooks(env: Env, body: fn()) {
    fn mirror(from: &Path, to: &Path) {
        fs::create_dir(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            let name = entry.file_name().into_string().unwrap();
            if name.starts_with("libuc") && !name.starts_with("libucm_cuda") {
                symlink(entry.path(), to.join(name)).unwrap();
            }
        }
    }
    let (prefix, library) = (TempDir::new(), ucx::library().unwrap().path());
    let (from, to) = (library.parent().unwrap(), prefix.path().join("lib"));
    mirror(from, &to);
    mirror(&from.join("ucx"), &to.join("ucx"));
    let prefix = ("UCX_PREFIX", prefix.path().to_str().unwrap());
    on_gpu(&[env, &[prefix]].concat(), body);
}

/// Calls `body` with a new pool for each generation, and frees its memory as a framework would.
fn with_successive_pools(mut body: impl FnMut(u64, &Pool<Exposed, Device>)) {
    let context = CudaContext::new(0).unwrap();
    let [first, second] = GENERATIONS.map(|generation| {
        context.bind_to_thread().unwrap();
        let (owner, dropped) = channel::<()>();
        // SAFETY: the memory is filled before it is read.
        let address = unsafe { result::malloc_sync(2 * BLOCK) }.unwrap();
        let start = ptr::with_exposed_provenance_mut(address as usize);
        let region = NonNull::slice_from_raw_parts(NonNull::new(start).unwrap(), 2 * BLOCK);
        // SAFETY: nothing else knows the memory, and it is freed only after `owner` has gone.
        let pool = unsafe { Pool::from_raw_parts(LAYOUT, Location::Cuda(0), &[region], owner) };
        body(generation, &pool.unwrap());
        let end = dropped.recv_timeout(PATIENCE);
        assert_eq!(end, Err(RecvTimeoutError::Disconnected));
        // SAFETY: the pool has let go of it.
        unsafe { result::free_sync(address) }.unwrap();
        address
    });
    assert!(first == second || !is_simulated());
}

fn transfers_reach_the_new_pools_on_both_sides() {
    let mut owner = support::peer("owner", &[], |parent| {
        let engine = Engine::new();
        with_successive_pools(|generation, pool| {
            filled(pool.lease_all().unwrap(), generation);
            let (contact, revoke) = engine.export(pool);
            contact.iter().for_each(|part| parent.send(part));
            parent.expect("written");
            let block = download(pool.share(&[1]).unwrap(), BLOCK);
            pattern::check(generation, &block);
            revoke.wait().unwrap();
        });
    });
    let engine = Engine::new();
    with_successive_pools(|generation, pool| {
        let _local = engine.register(pool).unwrap();
        let link = engine.connect(&[owner.recv(), owner.recv()]).unwrap();
        let lease = filled(pool.lease(&[0]).unwrap(), 0);
        drop(link.read(lease, &[0]).wait().unwrap());
        pattern::check(generation, &download(pool.share(&[0]).unwrap(), BLOCK));
        link.write(pool.share(&[0]).unwrap(), &[1]).wait().unwrap();
        owner.send("written");
    });
    owner.join();
}

#[test]
fn nixl_reads_and_writes_the_new_pool() {
    without_cuda_hooks(
        &[("ENGINE", "nixl")],
        transfers_reach_the_new_pools_on_both_sides,
    );
}

#[test]
fn nixl_pulls_into_the_new_pool() {
    without_cuda_hooks(
        &[("ENGINE", "nixl-pull")],
        transfers_reach_the_new_pools_on_both_sides,
    );
}

#[test]
fn ucx_gets_and_puts_the_new_pool() {
    for path in ["direct", "native"] {
        without_cuda_hooks(
            &[UCX, ("WANTED", path)],
            transfers_reach_the_new_pools_on_both_sides,
        );
    }
}

/// UCX registers such a lease by itself, and the receiver fetches it.
#[test]
fn a_message_is_sent_from_the_new_pool_though_neither_was_registered() {
    without_cuda_hooks(&[], || {
        let worker = ucx::Context::new().unwrap().worker().build().unwrap();
        let mut sender = support::peer("sender", &[], |parent| {
            let worker = ucx::Context::new().unwrap().worker().build().unwrap();
            let address = ucx::Address::from_bytes(&parent.recv()).unwrap();
            let endpoint = worker.connect_to(&address).wait().unwrap();
            with_successive_pools(|generation, pool| {
                let lease = filled(pool.lease(&[0]).unwrap(), generation);
                endpoint.tag_send(7, lease).wait().unwrap();
            });
            parent.expect("received");
        });
        sender.send(worker.address().unwrap().to_bytes());
        with_successive_pools(|generation, pool| {
            let receive = worker.tag_receive(7, pool.lease(&[1]).unwrap());
            let lease = receive.timeout(PATIENCE).wait().unwrap().into_buffer();
            pattern::check(generation, &download(lease, BLOCK));
        });
        sender.send("received");
        sender.join();
    });
}
