//! GPU memory on an RDMA link that cannot reach it, as none can reach the simulated GPU's.

use memory::{ErrorKind, Exposed, Layout, Wait};

use crate::harness::{download, gpu, on_simulator};
use crate::pair::{Engine, Owner, original};
use crate::paths::UCX;

const LAYOUT: Layout = Layout::paged(4, 64 << 10);
/// The second makes UCX fail what it would otherwise emulate in the owner's process.
const RDMA_ONLY: [(&str, &str); 3] = [
    ("UCX_TLS", "rc,cuda_copy"),
    ("UCX_PROTO_EMULATION_ENABLE", "n"),
    UCX,
];

/// Reads a block into a GPU lease, and writes it back to another. Returns the key's path.
fn round_trip(owner_env: support::Env) -> String {
    let (owner, engine) = (Owner::start(LAYOUT, owner_env), Engine::new());
    let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
    let _local = engine.register(&pool).unwrap();
    let link = engine.connect(&owner.contact).unwrap();
    let lease = link.read(pool.lease(&[1]).unwrap(), &[2]).wait().unwrap();
    let lease = link.write(lease, &[0]).wait().unwrap();
    assert!(download(lease, LAYOUT.block_bytes()) == original(&LAYOUT, [2]));
    assert!(owner.blocks(&[0]) == original(&LAYOUT, [2]));
    link.path()
}

#[test]
fn a_pool_that_the_owners_adapter_cannot_reach_is_served() {
    if support::needs_verbs() {
        on_simulator(&RDMA_ONLY, || assert_eq!(round_trip(&[]), "served"));
    }
}

#[test]
fn a_lease_that_this_adapter_cannot_reach_is_served_though_the_key_is_native() {
    if support::needs_verbs() {
        on_simulator(&RDMA_ONLY, || {
            assert_eq!(round_trip(&[("POOL", "host")]), "native");
        });
    }
}

#[test]
fn a_forced_native_path_refuses_such_a_lease() {
    if support::needs_verbs() {
        on_simulator(&[RDMA_ONLY[0], UCX, ("WANTED", "native")], || {
            let owner = Owner::start(LAYOUT, &[("POOL", "host")]);
            let engine = Engine::Ucx(ucx::Context::new().unwrap().worker().build().unwrap());
            let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
            let _local = engine.register(&pool).unwrap();
            let link = engine.connect(&owner.contact).unwrap();
            let read = link.read(pool.lease(&[1]).unwrap(), &[2]).wait();
            assert_eq!(read.unwrap_err().kind(), ErrorKind::Unsupported);
        });
    }
}
