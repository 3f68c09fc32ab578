//! Memory from CUDA's other allocators, which CUDA IPC does not share.

use std::env;
use std::mem::zeroed;
use std::ptr::{self, NonNull};

use memory::cuda::cudarc::driver::{CudaContext, result, sys};
use memory::{Device, Exposed, Layout, Location, Pool, Wait};
use support::{PATIENCE, eventually, pattern};

use crate::engines::{LAYOUT, NIXL};
use crate::harness::{BusyStream, download, filled, gpu, on_gpu};
use crate::pair::{Engine, Link, Owner, original};
use crate::paths::UCX;

const IDS: [u32; 4] = [255, 0, 209, 31];
const LEN: usize = IDS.len() * LAYOUT.block_bytes();

/// A pool whose regions are `cudarc`'s stream-ordered slices, parts of one `vmm` mapping as
/// PyTorch's expandable segments are, or `separate` allocations of `cuMemAlloc`.
pub fn pool(kind: &str, layout: Layout) -> Pool<Exposed, Device> {
    let (context, len) = (CudaContext::new(0).unwrap(), layout.region_bytes());
    let regions = 0..layout.regions();
    let regions: Vec<_> = match kind {
        "cudarc" => {
            let stream = context.new_stream().unwrap();
            let slices = regions.map(|_| stream.alloc_zeros::<u8>(len).unwrap());
            return gpu().pool_from_slices(layout, slices.collect()).unwrap();
        }
        "vmm" => {
            let start = map_granules(len * layout.regions());
            regions
                .map(|at| region(start + (at * len) as u64, len))
                .collect()
        }
        _ => regions.map(|_| region(allocate(len), len)).collect(),
    };
    // SAFETY: nothing else knows the memory, which is never freed.
    unsafe { Pool::from_raw_parts(layout, Location::Cuda(0), &regions, context) }.unwrap()
}

pub fn allocate(len: usize) -> u64 {
    // SAFETY: the tests fill the memory before they read it.
    unsafe { result::malloc_sync(len) }.unwrap()
}

pub fn region(address: u64, len: usize) -> NonNull<[u8]> {
    let start = ptr::with_exposed_provenance_mut(address as usize);
    NonNull::slice_from_raw_parts(NonNull::new(start).unwrap(), len)
}

/// One range of addresses, with an allocation of its own behind each granule.
fn map_granules(len: usize) -> u64 {
    let check = |status: sys::CUresult| status.result().unwrap();
    let (mut granule, mut start, mut handle) = (0, 0, 0);
    // SAFETY: zero is a value of every field, and names GPU 0. The pointers are to live values, and
    // the mappings lie in the reservation.
    unsafe {
        let (mut kind, mut access): (sys::CUmemAllocationProp, sys::CUmemAccessDesc) = zeroed();
        kind.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        kind.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        access.location = kind.location;
        access.flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        check(sys::cuMemGetAllocationGranularity(
            &mut granule,
            &kind,
            least,
        ));
        let len = len.next_multiple_of(granule);
        check(sys::cuMemAddressReserve(&mut start, len, 0, 0, 0));
        for offset in (0..len as u64).step_by(granule) {
            check(sys::cuMemCreate(&mut handle, granule, &kind, 0));
            check(sys::cuMemMap(start + offset, granule, 0, handle, 0));
        }
        check(sys::cuMemSetAccess(start, len, &access, 1));
    }
    start
}

fn on_each_kind(engine: support::Env, body: fn()) {
    for kind in ["cudarc", "vmm"] {
        on_gpu(&[engine, &[("KIND", kind)]].concat(), body);
    }
}

fn kind() -> String {
    env::var("KIND").unwrap()
}

/// Reads blocks of the owner's into `pool`, after a kernel there, and writes them anew.
fn round_trip(link: &Link, owner: &Owner, pool: &Pool<Exposed, Device>) {
    let (busy, mut lease) = (BusyStream::new(), pool.lease(&IDS).unwrap());
    let start = pool.as_raw().next().unwrap().as_ptr().cast();
    lease.wait_for(&busy.fill(start, 4096, 9)).unwrap();
    let read = link.read(lease, &IDS);
    busy.finish();
    assert!(download(read.wait().unwrap(), LEN) == original(&LAYOUT, IDS));
    link.write(filled(pool.lease(&IDS).unwrap(), 1), &IDS)
        .wait()
        .unwrap();
    pattern::check(1, &owner.blocks(&IDS));
}

#[test]
fn ucx_serves_such_a_pool_and_moves_its_leases_with_no_emulation() {
    // With this UCX fails what it would emulate in the owner's process.
    on_each_kind(&[UCX, ("UCX_PROTO_EMULATION_ENABLE", "n")], || {
        let (engine, [pool, unregistered]) =
            (Engine::new(), [(); 2].map(|()| pool(&kind(), LAYOUT)));
        let _local = engine.register(&pool).unwrap();
        for (env, path) in [
            (&[("POOL", &*kind())][..], "served"),
            (&[], "direct"),
            (&[("HIDDEN", "1")], "native"),
        ] {
            let owner = Owner::start(LAYOUT, env);
            let link = engine.connect(&owner.contact).unwrap();
            assert_eq!(link.path(), path);
            let read = link.read(unregistered.lease(&IDS).unwrap(), &IDS);
            assert!(download(read.wait().unwrap(), LEN) == original(&LAYOUT, IDS));
            round_trip(&link, &owner, &pool);
        }
    });
}

#[test]
fn nixl_moves_such_memory_on_either_side_and_says_how() {
    on_each_kind(NIXL, || {
        let (engine, pool) = (Engine::new(), pool(&kind(), LAYOUT));
        let Engine::Nixl(agent) = &engine else {
            unreachable!()
        };
        let local = agent.register(&pool).unwrap();
        for env in [&[("POOL", &*kind())][..], &[]] {
            let owner = Owner::start(LAYOUT, env);
            let link = engine.connect(&owner.contact).unwrap();
            let Link::Nixl(peer, key) = &link else {
                unreachable!()
            };
            assert_eq!(key.is_one_sided(), env.is_empty());
            // UCX copies to and from a mapping with any local memory but the stream-ordered.
            let is_mapped = key.transport_with(&local) == nixl::Transport::CudaIpc;
            assert_eq!(is_mapped, env.is_empty() && kind() == "vmm");

            round_trip(&link, &owner, &pool);
            let pull = peer.pull(
                pool.lease(&[1, 2, 3, 4]).unwrap(),
                key.blocks(&IDS).unwrap(),
            );
            pattern::check(1, &download(pull.timeout(PATIENCE).wait().unwrap(), LEN));
        }
    });
}

/// UCX emulates such a write, and its target answers each fragment.
#[test]
fn a_nixl_writer_that_dies_in_the_middle_leaves_the_owner_of_such_a_pool_running() {
    on_gpu(NIXL, || {
        let mut owner = Owner::start(LAYOUT, &[("POOL", "cudarc")]);
        let mut writer = support::peer("writer", &[], |parent| {
            let (engine, pool) = (Engine::new(), gpu().pool::<Exposed>(LAYOUT).unwrap());
            let _local = engine.register(&pool).unwrap();
            let link = engine.connect(&[parent.recv(), parent.recv()]).unwrap();
            let lease = link.write(pool.lease(&IDS).unwrap(), &IDS).wait().unwrap();
            parent.send("connected");
            parent.expect("write");
            let _write = link.write(lease, &IDS);
            parent.recv();
        });
        owner.contact.iter().for_each(|part| writer.send(part));
        writer.expect("connected");
        owner.process.freeze();
        writer.send("write");
        eventually("the write to arrive", || {
            owner.process.probe().unread_bytes() > 50_000
        });
        writer.kill();
        owner.process.resume();
        owner.free();
        owner.finish();
    });
}
