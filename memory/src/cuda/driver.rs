//! Loads NVIDIA's driver and names the functions that this crate calls.
//!
//! cudarc's own loader panics over a missing library or symbol, and its status type is an enum
//! that a newer driver's codes do not fit. So the functions are looked up here, all at once, and
//! a test compares each declaration and constant with cudarc's.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::LazyLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::error::{Error, ErrorKind, NativeStatus, Result};

/// The kernel's PTX is of this release.
const OLDEST_MAJOR: u32 = 12;

static LIBRARY: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(|| {
    // SAFETY: loading runs the initialisers of NVIDIA's driver, which is never unloaded.
    unsafe { Library::open(Some("libcuda.so.1"), RTLD_NOW | RTLD_LOCAL) }
});

/// A context, stream, event, module or function of the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Handle(pub *mut c_void);

// SAFETY: the driver's objects may be used from any thread, and it does its own locking.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(super) struct IpcHandle(pub [u8; 64]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Status(pub u32);

macro_rules! declare {
    (
        $(const $constant:ident = $value:literal as $theirs:expr;)*
        $(fn $name:ident($($argument:ident: $type:ty),*);)*
    ) => {
        $(pub(super) const $constant: u32 = $value;)*

        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $(pub $name: unsafe extern "C" fn($($type),*) -> Status,)*
        }

        impl Driver {
            fn resolve(library: &'static Library) -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: the driver's function of this name has this signature.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .map_err(|_| too_old(concat!("it lacks ", stringify!($name))))?,
                )*})
            }
        }

        #[cfg(all(test, feature = "cuda"))]
        #[test]
        #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
        fn declarations_agree_with_cudarc() {
            use cudarc::driver::sys::*;
            $(assert_eq!($constant, $theirs as u32, stringify!($constant));)*
            // SAFETY: never called. It compiles if the arguments agree in number and size.
            $(let _ = |$($argument: $type),*| unsafe { $name($(std::mem::transmute($argument)),*) };)*
        }
    };
}

declare! {
    const OUT_OF_MEMORY = 2 as CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    const STUB_LIBRARY = 34 as CUresult::CUDA_ERROR_STUB_LIBRARY;
    const NO_DEVICE = 100 as CUresult::CUDA_ERROR_NO_DEVICE;
    const NOT_READY = 600 as CUresult::CUDA_ERROR_NOT_READY;
    const NOT_SUPPORTED = 801 as CUresult::CUDA_ERROR_NOT_SUPPORTED;
    const CAPTURE_UNSUPPORTED = 900 as CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    const COMPUTE_MAJOR = 75 as CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    const COMPUTE_MINOR = 76 as CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
    const RANGE_START = 11 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR;
    const RANGE_SIZE = 12 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE;
    const CAPTURE_RELAXED = 2 as CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    const STREAM_NON_BLOCKING = 1 as CUstream_flags::CU_STREAM_NON_BLOCKING;
    const HOST_ALLOC_MAPPED = 2 as CU_MEMHOSTALLOC_DEVICEMAP;
    const REGISTER_PORTABLE = 1 as CU_MEMHOSTREGISTER_PORTABLE;
    const REGISTER_MAPPED = 2 as CU_MEMHOSTREGISTER_DEVICEMAP;
    const IPC_LAZY_PEER_ACCESS = 1 as CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;

    fn cuInit(flags: u32);
    fn cuDriverGetVersion(version: *mut i32);
    fn cuGetErrorName(status: Status, name: *mut *const c_char);
    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGet(device: *mut i32, ordinal: i32);
    fn cuDeviceGetName(name: *mut c_char, len: i32, device: i32);
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32);
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: i32);
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxPopCurrent_v2(context: *mut Handle);
    fn cuCtxSynchronize();
    fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(address: *mut u64, len: usize);
    fn cuMemFree_v2(address: u64);
    fn cuMemGetAddressRange_v2(base: *mut u64, len: *mut usize, address: u64);
    fn cuPointerGetAttributes(count: u32, names: *mut u32, values: *mut *mut c_void, address: u64);
    fn cuMemHostAlloc(start: *mut *mut c_void, len: usize, flags: u32);
    fn cuMemFreeHost(start: *mut c_void);
    fn cuMemHostRegister_v2(start: *mut c_void, len: usize, flags: u32);
    fn cuMemHostUnregister(start: *mut c_void);
    fn cuMemHostGetDevicePointer_v2(address: *mut u64, start: *mut c_void, flags: u32);
    fn cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: Handle);
    fn cuMemcpyHtoDAsync_v2(target: u64, source: *const c_void, len: usize, stream: Handle);
    fn cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64);
    fn cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: u32);
    fn cuIpcCloseMemHandle(address: u64);
    fn cuStreamCreateWithPriority(stream: *mut Handle, flags: u32, priority: i32);
    fn cuStreamQuery(stream: Handle);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuEventQuery(event: Handle);
    fn cuModuleLoadData(module: *mut Handle, image: *const c_void);
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared_bytes: u32, stream: Handle, arguments: *mut *mut c_void,
        extra: *mut *mut c_void
    );
}

/// The driver, initialised. The first call's outcome is every call's.
pub(super) fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(load);
    if !cfg!(feature = "cuda") {
        let text = "this build has no GPU support: build it with the `cuda` feature";
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    DRIVER.as_ref().map_err(Error::clone)
}

/// Whether the driver's library can be loaded, in any build. This does not start CUDA.
pub(super) fn is_installed() -> bool {
    LIBRARY.is_ok()
}

impl Driver {
    /// Turns a failure to do `what` into an error.
    pub fn check(&self, status: Status, what: &str) -> Result<()> {
        match status.0 {
            0 => Ok(()),
            _ => Err(self.error(status, what)),
        }
    }

    #[cold]
    pub fn error(&self, status: Status, what: &str) -> Error {
        let kind = match status.0 {
            OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            STUB_LIBRARY => ErrorKind::LibraryMissing,
            NO_DEVICE | NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::Native,
        };
        let mut name = ptr::null();
        // SAFETY: the driver writes a static string, or null for a code that it does not know.
        let name = unsafe {
            let _ = (self.cuGetErrorName)(status, &mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
        };
        let name = name.unwrap_or_else(|| format!("CUDA error {}", status.0).into());
        Error::new(kind, format!("cannot {what}: {name}")).with_status(NativeStatus::Cuda(status.0))
    }

    /// Whether a queried stream or event has finished.
    pub fn finished(&self, status: Status, what: &str) -> Result<bool> {
        if status.0 == NOT_READY {
            return Ok(false);
        }
        self.check(status, what).map(|()| true)
    }

    /// The CUDA release that the driver supports, as major and minor.
    pub fn version(&self) -> Result<(u32, u32)> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        let status = unsafe { (self.cuDriverGetVersion)(&mut version) };
        self.check(status, "read the CUDA driver's version")?;
        Ok((version as u32 / 1000, version as u32 % 1000 / 10))
    }
}

fn load() -> Result<Driver> {
    let driver = Driver::resolve(LIBRARY.as_ref().map_err(|why| {
        let text = format!(
            "cannot load the CUDA driver ({why}): install NVIDIA's driver, or give the container a GPU"
        );
        Error::new(ErrorKind::LibraryMissing, text)
    })?)?;
    let (major, minor) = driver.version()?;
    if major < OLDEST_MAJOR {
        return Err(too_old(&format!("it is for CUDA {major}.{minor}")));
    }
    // SAFETY: the flags must be 0.
    let status = unsafe { (driver.cuInit)(0) };
    let what = "start CUDA (check nvidia-smi and CUDA_VISIBLE_DEVICES)";
    driver.check(status, what)?;
    Ok(driver)
}

fn too_old(why: &str) -> Error {
    let text = format!("the CUDA driver is too old, as {why}: install one for CUDA 12.0 or later");
    Error::new(ErrorKind::LibraryMissing, text)
}
