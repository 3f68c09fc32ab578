//! What the driver says about the GPUs, without making a context on any.

use std::ffi::CStr;

use super::driver::{COMPUTE_MAJOR, COMPUTE_MINOR, Driver, driver};
use crate::error::{Error, ErrorKind, Result};

/// One GPU that this process can see.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    ordinal: u32,
    name: String,
    memory_bytes: usize,
    compute_capability: (u32, u32),
    pub(super) device: i32,
    pub(super) uuid: [u8; 16],
}

/// The GPUs that this process can see.
///
/// With no driver this is a `LibraryMissing` error, and with no GPU or in a build without the
/// `cuda` feature an `Unsupported` one.
#[doc(alias = "cuDeviceGetCount")]
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let driver = driver()?;
    (0..count(driver)?)
        .map(|ordinal| DeviceInfo::query(driver, ordinal))
        .collect()
}

/// The latest CUDA release that the driver supports, as major and minor. It fails as
/// [`devices`] does.
#[doc(alias = "cuDriverGetVersion")]
pub fn driver_version() -> Result<(u32, u32)> {
    driver()?.version()
}

impl DeviceInfo {
    /// The number to give [`Gpu::new`](super::Gpu::new).
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of its memory.
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Its compute capability, as major and minor. The copy kernel needs 6.0.
    pub fn compute_capability(&self) -> (u32, u32) {
        self.compute_capability
    }

    pub(super) fn query(driver: &Driver, ordinal: u32) -> Result<Self> {
        let count = count(driver)?;
        if ordinal >= count {
            let text = format!("there is no GPU {ordinal}: this process can see {count}");
            return Err(Error::new(ErrorKind::NotFound, text));
        }
        let check = |status| driver.check(status, "query a GPU");
        let (mut device, mut major, mut minor, mut memory_bytes) = (0, 0, 0, 0);
        let (mut name, mut uuid) = ([0u8; 256], [0; 16]);
        // SAFETY: each pointer is to a live value of the size that the driver writes.
        unsafe {
            check((driver.cuDeviceGet)(&mut device, ordinal as i32))?;
            let text = name.as_mut_ptr().cast();
            check((driver.cuDeviceGetName)(text, 255, device))?;
            check((driver.cuDeviceGetUuid_v2)(&mut uuid, device))?;
            check((driver.cuDeviceTotalMem_v2)(&mut memory_bytes, device))?;
            for (value, attribute) in [(&mut major, COMPUTE_MAJOR), (&mut minor, COMPUTE_MINOR)] {
                check((driver.cuDeviceGetAttribute)(value, attribute, device))?;
            }
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(Self {
            ordinal,
            name: name.to_string_lossy().into_owned(),
            memory_bytes,
            compute_capability: (major as u32, minor as u32),
            device,
            uuid,
        })
    }
}

fn count(driver: &Driver) -> Result<u32> {
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    let status = unsafe { (driver.cuDeviceGetCount)(&mut count) };
    driver.check(status, "count the GPUs")?;
    Ok(count as u32)
}
