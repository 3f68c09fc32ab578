use std::sync::{Arc, Mutex};

use super::allocation::{Pinned, allocate_zeroed, device_region};
use super::context::{Bound, Context};
use super::copy_engine::{CopyEngine, CopyJob};
use super::extent::{Addressable, Addressing, Extent};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::marker::{Device, Location, Visibility};
use crate::pool::{Pool, pool_from_raw};
use crate::raw::raw_pool::RawPool;
use crate::raw::sync::lock;

/// What `cuMemAlloc` aligns to, and so what code that is given a region may expect.
const REGION_ALIGN: usize = 256;

static OPEN: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());

/// One GPU, used through its primary context, which PyTorch and cudarc use too.
///
/// Clones are handles to the same GPU. Opening it and making pools are set-up, and block the
/// caller. Copies, transfers and drops never wait for the GPU on the caller's thread, and every
/// call leaves that thread's current context as it was.
#[derive(Clone)]
pub struct Gpu(pub(super) Arc<CopyEngine>);

impl Gpu {
    /// Opens the GPU with this ordinal. The first call for it compiles the copy kernel and starts
    /// a thread; those, 8 MiB of device memory and 12 MiB of pinned memory last as long as the
    /// process.
    ///
    /// It fails as [`devices`](super::devices) does, and with `NotFound` for an unknown ordinal.
    #[doc(alias = "cuDevicePrimaryCtxRetain")]
    pub fn new(ordinal: u32) -> Result<Self> {
        // A lock of its own, so that opening one GPU never delays the users of another.
        static OPENING: Mutex<()> = Mutex::new(());
        let is_it = |gpu: &&Self| gpu.ordinal() == ordinal;
        let find = || lock(&OPEN).iter().find(is_it).cloned();
        if let Some(gpu) = find() {
            return Ok(gpu);
        }
        let _opening = lock(&OPENING);
        if let Some(gpu) = find() {
            return Ok(gpu);
        }
        let gpu = Self(CopyEngine::start(Context::retain(ordinal)?)?);
        lock(&OPEN).push(gpu.clone());
        Ok(gpu)
    }

    /// The number that CUDA knows it by in this process.
    pub fn ordinal(&self) -> u32 {
        self.0.context.ordinal
    }

    /// The device memory that no process uses.
    #[doc(alias = "cuMemGetInfo")]
    pub fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        let context = self.0.context;
        // SAFETY: the pointers are to live integers.
        context.call("read the GPU's free memory", |driver| unsafe {
            (driver.cuMemGetInfo_v2)(&mut free, &mut total)
        })?;
        Ok(free)
    }

    /// Allocates a zeroed pool on the GPU. A peer on this host can map an exposed one for the
    /// direct path.
    #[doc(alias = "cuMemAlloc")]
    pub fn pool<V: Visibility>(&self, layout: Layout) -> Result<Pool<V, Device>> {
        layout.check_usable()?;
        let pitch = layout.region_bytes().next_multiple_of(REGION_ALIGN);
        let memory = allocate_zeroed(self.0.context, pitch * layout.regions())?;
        let regions = (0..layout.regions())
            .map(|region| device_region(memory.raw + (region * pitch) as u64, pitch))
            .collect::<Result<Vec<_>>>()?;
        // SAFETY: the regions are disjoint parts of an allocation that nothing else knows.
        unsafe { Pool::from_raw_parts(layout, Location::Cuda(self.ordinal()), &regions, memory) }
    }

    /// Allocates a zeroed host pool and page-locks it, so that this GPU copies to and from it
    /// with no staging. In all else it is like [`Pool::new`]'s or [`Pool::exposed`]'s.
    #[doc(alias = "cuMemHostRegister")]
    pub fn pinned_pool<V: Visibility>(&self, layout: Layout) -> Result<Pool<V>> {
        let pool = RawPool::allocate(layout, V::EXPOSED)?;
        // SAFETY: the pool is one mapping, and drops its pin before that.
        pool.set_pin(Box::new(unsafe {
            Pinned::register(self.0.context, pool.regions())?
        }));
        // SAFETY: a new host pool, made as `V` asks.
        Ok(unsafe { pool_from_raw(pool) })
    }

    /// The GPUs that this process has opened.
    pub(super) fn opened() -> Vec<Self> {
        lock(&OPEN).clone()
    }
}

crate::impl_debug!(Gpu, |it| ordinal = it.ordinal());

/// Makes the GPU's context current on this thread, as UCX and NIXL need for device memory.
pub fn bind(gpu: &Gpu) -> Result<Bound> {
    gpu.0.context.bind()
}

/// Starts a copy on `gpu`. Unless this fails, `done` is called once, on the GPU's thread, when the
/// copy has ended; after success its bytes are visible to the host and to every stream.
///
/// # Safety
/// Until `done` is called, the source can be read, the target can be written, and no Rust
/// reference into the target is live.
pub unsafe fn start_copy(
    gpu: &Gpu,
    source: Extent,
    target: Extent,
    done: impl FnOnce(Result<()>) + Send + 'static,
) -> Result<()> {
    if source.len() != target.len() {
        let text = format!("cannot copy {} bytes into {}", source.len(), target.len());
        return Err(Error::new(ErrorKind::Mismatch, text));
    }
    for side in [&source, &target] {
        if let Addressing::Kernel(Addressable { gpu: owner, .. }) = side.0
            && owner != gpu.ordinal()
        {
            let text = format!("GPU {} cannot copy memory of GPU {owner}", gpu.ordinal());
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
    }
    let job = CopyJob {
        source,
        target,
        done: Box::new(done),
    };
    // SAFETY: the checks above, and the caller's promise.
    unsafe { gpu.0.submit(job) }
}
