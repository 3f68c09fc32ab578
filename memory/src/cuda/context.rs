//! A GPU's primary context, and the streams made in it.

use std::marker::PhantomData;

use super::driver::{CAPTURE_RELAXED, Driver, Handle, STREAM_NON_BLOCKING, Status, driver};
use super::info::DeviceInfo;
use crate::error::{ErrorKind, Result};
use crate::raw::exit::{self, DriverCallGuard};

/// The primary context of a GPU, which the CUDA runtime, cudarc, UCX and NIXL use too. It is
/// never released.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub driver: &'static Driver,
    pub ordinal: u32,
    pub uuid: [u8; 16],
    pub handle: Handle,
}

/// Keeps a GPU's context current on this thread, and restores the earlier one when dropped.
pub struct Bound {
    driver: &'static Driver,
    capture_mode: u32,
    _call: DriverCallGuard,
    on_one_thread: PhantomData<*const ()>,
}

/// An object of the driver's, with the function that releases it on drop.
pub(super) struct Owned<T: Copy> {
    pub context: Context,
    pub raw: T,
    release: unsafe extern "C" fn(T) -> Status,
}

// SAFETY: these are handles and addresses, which the driver accepts on any thread.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above, and nothing changes through a shared reference.
unsafe impl<T: Copy> Sync for Owned<T> {}

/// A stream that waits for no other, and whose kernels go ahead of the application's. The driver
/// lets its work end before it destroys it.
pub(super) type Stream = Owned<Handle>;

impl Context {
    pub fn retain(ordinal: u32) -> Result<Self> {
        let driver = driver()?;
        let info = DeviceInfo::query(driver, ordinal)?;
        let mut handle = Handle::default();
        // SAFETY: the device is the driver's, and the pointer is to a live handle.
        let status = unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut handle, info.device) };
        driver.check(status, "open the GPU's context")?;
        exit::watch();
        Ok(Self {
            driver,
            ordinal,
            uuid: info.uuid,
            handle,
        })
    }

    pub fn bind(&self) -> Result<Bound> {
        let (driver, _call) = (self.driver, DriverCallGuard::begin()?);
        // SAFETY: the context is retained for good.
        let status = unsafe { (driver.cuCtxPushCurrent_v2)(self.handle) };
        driver.check(status, "use the GPU's context")?;
        // In the default mode a query on this thread would fail, and would spoil the graph, while
        // any other thread captures one.
        let mut capture_mode = CAPTURE_RELAXED;
        // SAFETY: the pointer is to a valid mode.
        let _ = unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut capture_mode) };
        Ok(Bound {
            driver,
            capture_mode,
            _call,
            on_one_thread: PhantomData,
        })
    }

    /// Makes one call to the driver, to do `what`, with this context current.
    pub fn call(&self, what: &str, call: impl FnOnce(&Driver) -> Status) -> Result<()> {
        let _bound = self.bind()?;
        self.driver.check(call(self.driver), what)
    }

    /// Like [`call`](Self::call), for a call that makes an object.
    ///
    /// # Safety
    /// `release` undoes `create`, and the result is dropped only after the object's last use.
    pub unsafe fn create<T: Copy + Default>(
        self,
        what: &str,
        release: unsafe extern "C" fn(T) -> Status,
        create: impl FnOnce(&Driver, &mut T) -> Status,
    ) -> Result<Owned<T>> {
        let mut raw = T::default();
        self.call(what, |driver| create(driver, &mut raw))?;
        Ok(Owned {
            context: self,
            raw,
            release,
        })
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        let mut popped = Handle::default();
        // SAFETY: this undoes `bind` on the thread that called it.
        unsafe {
            let _ = (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            let _ = (self.driver.cuCtxPopCurrent_v2)(&mut popped);
        }
    }
}

crate::impl_debug!(Bound);

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: the pointers are to live integers.
        context.call("read the GPU's stream priorities", |driver| unsafe {
            (driver.cuCtxGetStreamPriorityRange)(&mut least, &mut greatest)
        })?;
        let destroy = context.driver.cuStreamDestroy_v2;
        // SAFETY: the pointer is to a live handle.
        unsafe {
            context.create("create a CUDA stream", destroy, |driver, stream| {
                (driver.cuStreamCreateWithPriority)(stream, STREAM_NON_BLOCKING, greatest)
            })
        }
    }

    /// Whether all its work has ended. An error means that the context has failed, which ends
    /// its work too.
    pub fn is_idle(&self) -> Result<bool> {
        let (driver, _bound) = (self.context.driver, self.context.bind()?);
        // SAFETY: the stream is live.
        let status = unsafe { (driver.cuStreamQuery)(self.raw) };
        driver.finished(status, "finish a copy on the GPU")
    }

    /// Blocks until all its work has ended.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.context.call("wait for the GPU", |driver| unsafe {
            (driver.cuStreamSynchronize)(self.raw)
        })
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `create`.
        let release = |_: &Driver| unsafe { (self.release)(self.raw) };
        if let Err(error) = self.context.call("release memory or a stream", release)
            && error.kind() != ErrorKind::Closed
        {
            tracing::warn!(gpu = self.context.ordinal, "{error}");
        }
    }
}
