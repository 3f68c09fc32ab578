//! Lets another process on this host map a device pool, for exactly as long as it uses it.
//!
//! UCX's own mappings outlive their keys, so these go straight to the driver. It counts the times
//! that one context opens a handle, and unmaps at the last close.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use super::context::{Context, Owned};
use super::driver::{IPC_LAZY_PEER_ACCESS, IpcHandle, RANGE_SIZE, RANGE_START};
use super::extent::{Addressable, Addressing, Extent, addresses};
use super::gpu::Gpu;
use super::info::devices;
use crate::error::{Error, ErrorKind, Result};
use crate::marker::Location;
use crate::raw::cleanup::{Deferred, defer};
use crate::raw::geometry::Geometry;
use crate::raw::raw_pool::RawPool;
use crate::raw::selection::Selection;
use crate::raw::sync::lock;
use crate::raw::wire::{Reader, Writer, boot_id, random_id};

const SHARE: &str = "share GPU memory, which must come from cuMemAlloc or cudaMalloc";

/// The pools that this process shares, by token. CUDA refuses to open a process's own handle.
static SHARED: Mutex<BTreeMap<u64, RawPool>> = Mutex::new(BTreeMap::new());

/// A device pool that peers can map, kept alive until this is dropped.
#[derive(Debug)]
pub struct DeviceShare(DeviceHandle);

/// What another process needs to map a device pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceHandle {
    host: u64,
    token: u64,
    uuid: [u8; 16],
    /// For each region, its allocation and its offset in that.
    regions: Arc<[(IpcHandle, u64)]>,
}

/// A peer's device pool, mapped for this process's GPUs until it is dropped. Dropping it does not
/// block: the cleanup thread unmaps.
pub struct DeviceMapping {
    geometry: Geometry,
    views: Deferred<Vec<View>>,
}

struct View {
    gpu: Gpu,
    regions: Box<[u64]>,
    _opened: Vec<Owned<u64>>,
    _own_pool: Option<RawPool>,
}

impl DeviceShare {
    /// Fails for memory that CUDA cannot share this way: managed, stream-ordered or mapped with
    /// `cuMemMap`.
    #[doc(alias = "cuIpcGetMemHandle")]
    pub fn new(pool: &RawPool) -> Result<Self> {
        let Location::Cuda(ordinal) = pool.location() else {
            return Err(unsupported("it is not on a GPU"));
        };
        let context = Gpu::new(ordinal)?.0.context;
        let regions = pool
            .regions()
            .iter()
            .map(|region| export(context, region.start.addr().get() as u64, region.len))
            .collect::<Result<_>>()?;
        let token = random_id();
        lock(&SHARED).insert(token, pool.clone());
        Ok(Self(DeviceHandle {
            host: host_id(),
            token,
            uuid: context.uuid,
            regions,
        }))
    }

    /// What a peer needs to map the pool.
    pub fn handle(&self) -> &DeviceHandle {
        &self.0
    }
}

impl Drop for DeviceShare {
    fn drop(&mut self) {
        let pool = lock(&SHARED).remove(&self.0.token);
        drop(pool);
    }
}

impl DeviceHandle {
    /// Writes the host's id and the share's token as `u64`, the GPU's 16-byte UUID and a `u32`
    /// count of regions, then for each region CUDA's 64-byte handle and a `u64` offset.
    pub fn encode(&self, writer: &mut Writer<'_>) {
        writer.u64(self.host).u64(self.token);
        writer.raw(&self.uuid).u32(self.regions.len() as u32);
        for (handle, offset) in self.regions.iter() {
            writer.raw(&handle.0).u64(*offset);
        }
    }

    /// Reads what [`encode`](Self::encode) wrote for a pool of this layout.
    pub fn decode(geometry: &Geometry, reader: &mut Reader<'_>) -> Result<Self> {
        let (host, token, uuid) = (reader.u64()?, reader.u64()?, reader.array()?);
        if reader.u32()? as usize != geometry.regions() {
            return Err(reader.malformed("its GPU handles do not match its regions"));
        }
        let regions = (0..geometry.regions())
            .map(|_| Ok((IpcHandle(reader.array()?), reader.u64()?)))
            .collect::<Result<_>>()?;
        Ok(Self {
            host,
            token,
            uuid,
            regions,
        })
    }
}

impl DeviceMapping {
    /// Maps the pool for each GPU that this process has opened and that can reach it, or if it
    /// has opened none, for the pool's own. Mapping can wait for the GPU, so it happens on the
    /// cleanup thread, after any unmapping that came before, and `done` is called there.
    #[doc(alias = "cuIpcOpenMemHandle")]
    pub fn open(
        handle: &DeviceHandle,
        geometry: &Geometry,
        done: impl FnOnce(Result<Self>) + Send + 'static,
    ) {
        let (handle, geometry) = (handle.clone(), geometry.clone());
        defer(move || {
            done(views(&handle, &geometry).map(|views| Self {
                geometry,
                views: Deferred::new(views),
            }))
        });
    }

    /// The GPU that copies between this pool and a buffer at `location`.
    pub fn gpu_for(&self, location: Location) -> Result<&Gpu> {
        self.view(location).map(|view| &view.gpu)
    }

    /// The bytes `range` of a selection of the pool, as [`gpu_for`](Self::gpu_for) sees them.
    ///
    /// # Panics
    /// If the selection is of another layout, or `range` is not within it.
    pub fn extent(
        &self,
        location: Location,
        selection: &Selection,
        range: Range<usize>,
    ) -> Result<Extent> {
        assert_eq!(self.geometry.layout(), selection.layout());
        let View { gpu, regions, .. } = self.view(location)?;
        let blocks = Addressable::blocks(gpu.ordinal(), false, regions.clone(), selection, range);
        Ok(Extent(Addressing::Kernel(blocks)))
    }

    fn view(&self, location: Location) -> Result<&View> {
        let serves = |view: &&View| match location {
            Location::Cuda(ordinal) => view.gpu.ordinal() == ordinal,
            Location::Host => true,
        };
        self.views.iter().find(serves).ok_or_else(|| {
            let text = format!(
                "the peer's pool is not mapped for {location:?}: open that GPU before the import, or import on another path"
            );
            Error::new(ErrorKind::Unsupported, text)
        })
    }
}

crate::impl_debug!(DeviceMapping, |it| layout = it.geometry);

impl View {
    fn map(gpu: Gpu, handle: &DeviceHandle, geometry: &Geometry) -> Result<Self> {
        let context = gpu.0.context;
        // A framework's tensors lie in a few allocations, in any order.
        let (mut opened, mut ranges) = (Vec::new(), BTreeMap::new());
        let mut regions = Vec::new();
        for (index, &(allocation, offset)) in handle.regions.iter().enumerate() {
            let (start, room) = match ranges.entry(allocation.0) {
                Entry::Occupied(range) => *range.get(),
                Entry::Vacant(range) => {
                    let mapping = open(context, allocation)?;
                    let start = mapping.raw;
                    opened.push(mapping);
                    *range.insert((start, room_after(context, start)))
                }
            };
            let end = offset.saturating_add(geometry.region_bytes(index) as u64);
            if end > room.unwrap_or(u64::MAX - start) {
                let text = "the peer's GPU allocation is smaller than its descriptor says";
                return Err(Error::new(ErrorKind::Malformed, text));
            }
            regions.push(start + offset);
        }
        Ok(Self {
            gpu,
            regions: regions.into(),
            _opened: opened,
            _own_pool: None,
        })
    }

    fn of_own(pool: RawPool, geometry: &Geometry) -> Result<Self> {
        match pool.location() {
            Location::Cuda(ordinal) if pool.geometry() == geometry => Ok(Self {
                gpu: Gpu::new(ordinal)?,
                regions: addresses(&pool),
                _opened: Vec::new(),
                _own_pool: Some(pool),
            }),
            _ => Err(unsupported("it is not the pool that its descriptor says")),
        }
    }
}

fn open(context: Context, handle: IpcHandle) -> Result<Owned<u64>> {
    let close = context.driver.cuIpcCloseMemHandle;
    // SAFETY: the driver checks the handle, and a mapping is dropped after its last copy.
    unsafe {
        context.create("map the peer's GPU memory", close, |driver, address| {
            (driver.cuIpcOpenMemHandle_v2)(address, handle, IPC_LAZY_PEER_ACCESS)
        })
    }
}

fn views(handle: &DeviceHandle, geometry: &Geometry) -> Result<Vec<View>> {
    if handle.host != host_id() {
        return Err(unsupported("it is on another host"));
    }
    let own = lock(&SHARED).get(&handle.token).cloned();
    if let Some(pool) = own {
        return Ok(vec![View::of_own(pool, geometry)?]);
    }
    let mut gpus = Gpu::opened();
    if gpus.is_empty() {
        let owners = devices()?.into_iter().find(|gpu| gpu.uuid == handle.uuid);
        let owners = owners.ok_or_else(|| unsupported("this process cannot see its GPU"))?;
        gpus.push(Gpu::new(owners.ordinal())?);
    }
    // The first view serves host buffers, and the pool's own GPU is nearest to it.
    gpus.sort_by_key(|gpu| gpu.0.context.uuid != handle.uuid);
    let (mut views, mut first_error) = (Vec::new(), None);
    for gpu in gpus {
        match View::map(gpu, handle, geometry) {
            Ok(view) => views.push(view),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    match first_error {
        Some(error) if views.is_empty() => Err(error),
        _ => Ok(views),
    }
}

fn export(context: Context, address: u64, len: usize) -> Result<(IpcHandle, u64)> {
    let allocation = allocation_around(context, address)?;
    if address + len as u64 > allocation.end {
        return Err(unsupported(
            "a region spans several allocations, as one from cuMemMap may",
        ));
    }
    let mut handle = IpcHandle([0; 64]);
    // SAFETY: the pointer is to a live handle, and the address is an allocation's first.
    context.call(SHARE, |driver| unsafe {
        (driver.cuIpcGetMemHandle)(&mut handle, allocation.start)
    })?;
    Ok((handle, address - allocation.start))
}

fn allocation_around(context: Context, address: u64) -> Result<Range<u64>> {
    let (mut base, mut len) = (0, 0);
    // SAFETY: the pointers are to live integers.
    context.call(SHARE, |driver| unsafe {
        (driver.cuMemGetAddressRange_v2)(&mut base, &mut len, address)
    })?;
    Ok(base..base + len as u64)
}

/// The bytes from `address` to the end of an imported mapping. CUDA does not promise to tell, and
/// the owner has checked its regions anyway.
fn room_after(context: Context, address: u64) -> Option<u64> {
    let (mut start, mut len) = (0_u64, 0_usize);
    let mut names = [RANGE_START, RANGE_SIZE];
    let mut values = [(&raw mut start).cast(), (&raw mut len).cast()];
    // SAFETY: each value is a live integer of its attribute's type.
    let asked = context.call("find a mapping", |driver| unsafe {
        (driver.cuPointerGetAttributes)(2, names.as_mut_ptr(), values.as_mut_ptr(), address)
    });
    let range = start..start + len as u64;
    (asked.is_ok() && range.contains(&address)).then(|| range.end - address)
}

/// Names this boot of this host. A handle from elsewhere could name unrelated memory here.
fn host_id() -> u64 {
    static ID: LazyLock<u64> =
        LazyLock::new(|| boot_id().map_or_else(random_id, |id| id as u64 ^ (id >> 64) as u64));
    *ID
}

fn unsupported(why: &str) -> Error {
    let text = format!("the pool cannot be mapped by CUDA IPC: {why}");
    Error::new(ErrorKind::Unsupported, text)
}
