//! The block manager and the weight loader of docs/porting-nixl.md. Both versions of each are compiled,
//! and ours are run.

use std::fs::{self, File};
use std::ops::Range;
use std::ptr::NonNull;

use bytes::Bytes;
use nixl::cuda::Gpu;
use nixl::*;
use support::{PATIENCE, TempDir, pattern};

use crate::harness::{download, filled, gpu, on_gpu};

const LAYERS: usize = 3;
const PART: usize = 4096;
const BLOCK: usize = LAYERS * PART;
const BLOCKS: usize = 8;
const SLOTS: usize = 32;
const LIMIT: std::time::Duration = PATIENCE;

/// Stands for a framework's tensors on the GPU.
pub struct Tensors(Vec<Pool<Private, Device>>);

impl Tensors {
    fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let tensor = |len| gpu().pool(Layout::paged(1, len)).unwrap();
        Self(sizes.into_iter().map(tensor).collect())
    }

    fn regions(&self) -> Vec<NonNull<[u8]>> {
        self.0.iter().flat_map(Pool::as_raw).collect()
    }
}

#[rustfmt::skip]
#[allow(dead_code, unsafe_op_in_unsafe_fn)]
mod by_hand {
use std::ptr::{null, null_mut};
use std::ffi::c_char;

use nixl::cuda::cudarc::driver::sys::{CUresult, cuMemcpyDtoH_v2, cuMemcpyHtoD_v2};
use nixl_sys::*;

use super::{BLOCK, BLOCKS, PART, SLOTS};

// By hand, for both examples. A span is an address, a length and a device number.
type Span = (usize, usize, u64);

unsafe fn register(agent: nixl_capi_agent_t, kind: nixl_capi_mem_type_t, spans: &[Span]) -> bool {
    let mut list = null_mut();
    nixl_capi_create_reg_dlist(kind, &mut list);
    for &(at, len, device) in spans { nixl_capi_reg_dlist_add_desc(list, at, len, device, null(), 0); }
    let status = nixl_capi_register_mem(agent, list, null_mut());
    nixl_capi_destroy_reg_dlist(list);
    status == NIXL_CAPI_SUCCESS
}

// It has no deadline, and after a failure NIXL may still write the memory.
unsafe fn transfer(agent: nixl_capi_agent_t, op: nixl_capi_xfer_op_t, peer: *const c_char,
    sides: [(nixl_capi_mem_type_t, &[Span]); 2]) -> bool {
    let [local, remote] = sides.map(|(kind, spans)| {
        let mut list = null_mut();
        nixl_capi_create_xfer_dlist(kind, &mut list);
        for &(at, len, device) in spans { nixl_capi_xfer_dlist_add_desc(list, at, len, device); }
        list
    });
    let mut request = null_mut();
    let mut status = nixl_capi_create_xfer_req(agent, op, local, remote, peer, &mut request, null_mut());
    if status == NIXL_CAPI_SUCCESS {
        status = nixl_capi_post_xfer_req(agent, request, null_mut());
        while status == NIXL_CAPI_IN_PROG { status = nixl_capi_get_xfer_status(agent, request); }
        nixl_capi_release_xfer_req(agent, request);
        nixl_capi_destroy_xfer_req(request);
    }
    nixl_capi_destroy_xfer_dlist(local);
    nixl_capi_destroy_xfer_dlist(remote);
    status == NIXL_CAPI_SUCCESS
}

// By hand. The caller makes the agent and the pinned memory, and keeps track of which blocks are in use.
struct Tiers { agent: nixl_capi_agent_t, name: *const c_char, layers: Vec<u64>, host: usize, file: u64 }

impl Tiers {
    unsafe fn register(&self) -> bool {
        register(self.agent, NIXL_CAPI_MEM_DRAM, &[(self.host, BLOCKS * BLOCK, 0)])
            && register(self.agent, NIXL_CAPI_MEM_FILE, &[(0, SLOTS * BLOCK, self.file)])
    }

    unsafe fn offload(&self, blocks: &[usize], staging: &[usize], slots: &[usize]) -> bool {
        self.parts(blocks, staging).all(|(device, host)| cuMemcpyDtoH_v2(host as _, device, PART) == CUresult::CUDA_SUCCESS)
            && self.disk(NIXL_CAPI_XFER_OP_WRITE, staging, slots)
    }

    unsafe fn onboard(&self, slots: &[usize], staging: &[usize], blocks: &[usize]) -> bool {
        self.disk(NIXL_CAPI_XFER_OP_READ, staging, slots)
            && self.parts(blocks, staging).all(|(device, host)| cuMemcpyHtoD_v2(device, host as _, PART) == CUresult::CUDA_SUCCESS)
    }

    fn parts(&self, blocks: &[usize], staging: &[usize]) -> impl Iterator<Item = (u64, usize)> {
        blocks.iter().zip(staging).flat_map(move |(block, at)| self.layers.iter().enumerate()
            .map(move |(layer, start)| (start + (block * PART) as u64, self.host + at * BLOCK + layer * PART)))
    }

    unsafe fn disk(&self, op: nixl_capi_xfer_op_t, staging: &[usize], slots: &[usize]) -> bool {
        let host = Vec::from_iter(staging.iter().map(|at| (self.host + at * BLOCK, BLOCK, 0)));
        let file = Vec::from_iter(slots.iter().map(|slot| (slot * BLOCK, BLOCK, self.file)));
        transfer(self.agent, op, self.name, [(NIXL_CAPI_MEM_DRAM, &host), (NIXL_CAPI_MEM_FILE, &file)])
    }
}

// By hand. The server sends each tensor's span beside its metadata, and never learns when it may unmap the file.
unsafe fn serve(agent: nixl_capi_agent_t, file: &'static [u8]) -> Option<Vec<u8>> {
    let (mut data, mut len) = (null_mut(), 0);
    if !register(agent, NIXL_CAPI_MEM_DRAM, &[(file.as_ptr() as usize, file.len(), 0)])
        || nixl_capi_get_local_md(agent, &mut data, &mut len) != NIXL_CAPI_SUCCESS { return None; }
    let metadata = std::slice::from_raw_parts(data.cast::<u8>(), len).to_vec();
    libc::free(data);
    Some(metadata)
}

unsafe fn load(agent: nixl_capi_agent_t, metadata: &[u8], weights: &[Span], model: &[Span]) -> bool {
    let mut server = null_mut();
    let loaded = register(agent, NIXL_CAPI_MEM_VRAM, model)
        && nixl_capi_load_remote_md(agent, metadata.as_ptr().cast(), metadata.len(), &mut server) == NIXL_CAPI_SUCCESS
        && transfer(agent, NIXL_CAPI_XFER_OP_READ, server, [(NIXL_CAPI_MEM_VRAM, model), (NIXL_CAPI_MEM_DRAM, weights)]);
    libc::free(server.cast());
    loaded
}
}

#[rustfmt::skip]
mod ours {
use super::*;

// nixl
pub struct Tiers { agent: Agent, gpu: Gpu, pub device: Pool<Private, Device>, host: Registration, disk: Storage }

impl Tiers {
    pub fn new(layers: Tensors, file: File) -> Result<Self> {
        let (agent, gpu) = (Agent::builder("tiers").backend(Backend::new("POSIX")).build()?, Gpu::new(0)?);
        let layout = Layout::paged(BLOCKS, PART).with_regions(LAYERS);
        // SAFETY: the tensors live as long as `layers`, and kernels write only blocks that are leased to them.
        let device = unsafe { Pool::from_raw_parts(layout, Location::Cuda(0), &layers.regions(), layers) }?;
        let host = agent.register(&gpu.pinned_pool(Layout::paged(BLOCKS, BLOCK))?)?;
        let disk = agent.register_storage(StorageSource::file(file, SLOTS * BLOCK))?;
        Ok(Self { agent, gpu, device, host, disk })
    }

    pub async fn offload(&self, blocks: &[u32], slots: &[usize]) -> Result<()> {
        let (_, staged) = self.gpu.copy(self.device.share(blocks)?, self.host.reserve(blocks.len()).await?).await?;
        self.agent.write_ranges(vec![staged], &self.list(slots)).timeout(LIMIT).await?;
        Ok(())
    }

    pub async fn onboard(&self, slots: &[usize], blocks: &[u32]) -> Result<()> {
        let staged = vec![self.host.reserve(slots.len()).await?];
        let mut staged = self.agent.read_ranges(staged, &self.list(slots)).timeout(LIMIT).await?;
        self.gpu.copy(staged.remove(0), self.device.lease(blocks)?).await?;
        Ok(())
    }

    fn list(&self, slots: &[usize]) -> RangeList<Storage> {
        let (mut list, bytes) = (RangeList::new(), |at: usize| at * BLOCK..(at + 1) * BLOCK);
        slots.iter().enumerate().for_each(|(at, &slot)| list.push((0, bytes(at)), (&self.disk, bytes(slot))));
        list
    }
}

// nixl. `file` may be `Bytes::from_owner` of a read-only map, and tied tensors name the same range.
pub fn serve(agent: &Agent, file: Bytes, tensors: &[Range<usize>]) -> Result<Export> {
    let tensors = tensors.iter().map(|bytes| file.slice(bytes.clone())).collect();
    agent.register(&Pool::from_tensors(tensors)?)?.export(Access::Read)
}

pub async fn load(agent: &Agent, server: &Metadata, weights: &Descriptor, model: Tensors) -> Result<Tensors> {
    // SAFETY: the tensors live as long as `model`, and nothing uses them until it comes back.
    let pool = unsafe { Pool::<Exposed, Device>::from_raw_parts(None, Location::Cuda(0), &model.regions(), model) }?;
    let (registration, peer) = (agent.register(&pool)?, agent.connect(server).timeout(LIMIT).await?);
    let (remote, mut list) = (peer.import(weights).timeout(LIMIT).await?, RangeList::new());
    for id in 0..pool.layout().blocks() as u32 {
        list.push((0, pool.block_range(id)?), (&remote, remote.block_range(id)?));
    }
    peer.pull_ranges(vec![pool.lease_all()?], &list).timeout(LIMIT).await?;
    drop(registration);
    Ok(pool.reclaim().await?)
}
}

#[test]
fn the_block_manager_offloads_to_disk_and_onboards() {
    on_gpu(&[], || {
        let folder = TempDir::new();
        let path = folder.path().join("slots");
        let layers = Tensors::new([BLOCKS * PART; LAYERS]);
        let tiers = ours::Tiers::new(layers, File::create_new(&path).unwrap()).unwrap();
        drop(filled(tiers.device.lease(&[5, 1]).unwrap(), 1));
        tiers.offload(&[5, 1], &[30, 2]).wait().unwrap();
        let stored = fs::read(path).unwrap();
        pattern::check(
            1,
            &[30, 2]
                .map(|slot| &stored[slot * BLOCK..][..BLOCK])
                .concat(),
        );
        tiers.onboard(&[2, 30], &[0, 7]).wait().unwrap();
        pattern::check(
            1,
            &download(tiers.device.lease(&[7, 0]).unwrap(), 2 * BLOCK),
        );
    });
}

#[test]
fn the_weight_loader_fills_a_model_with_tied_tensors() {
    on_gpu(&[], || {
        let build = |name| {
            Agent::builder(name)
                .set("NET_DEVICES", support::devices())
                .build()
        };
        let [server, loader] = ["server", "loader"].map(|name| build(name).unwrap());
        let file = Bytes::from(pattern::bytes(2, 400_000));
        let tensors = [0..300_000, 300_000..300_016, 0..300_000, 300_016..400_000];
        let export = ours::serve(&server, file.clone(), &tensors).unwrap();
        let model = Tensors::new(tensors.iter().map(Range::len));
        let metadata = server.metadata().unwrap();
        let model = ours::load(&loader, &metadata, export.descriptor(), model);
        for (tensor, bytes) in model.wait().unwrap().0.iter().zip(tensors) {
            assert!(download(tensor.lease_all().unwrap(), bytes.len()) == file[bytes]);
        }
    });
}
