//! What one launch needs while it runs: a stream, a table and a staging buffer.

use std::ffi::{CStr, c_void};
use std::ptr;

use super::allocation::{Pinned, allocate};
use super::context::{Context, Owned, Stream};
use super::driver::Handle;
use super::extent::{Addressable, Addressing, Extent};
use super::plan::{BLOCK_THREADS, CopyPlan, LaunchTable, TABLE_BYTES};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::raw::copy::Copier;
use crate::raw::selection::Selection;

const PTX: &str = concat!(include_str!("kernel.ptx"), "\0");
const ENTRY: &CStr = c"xferguard_copy";
/// What one launch moves to or from pageable memory.
const STAGING_BYTES: usize = 2 << 20;

pub(super) struct LaunchSlot {
    context: Context,
    kernel: Handle,
    stream: Stream,
    host_table: Pinned,
    device_table: Owned<u64>,
    staging: Pinned,
    /// The bytes that the launch leaves in `staging` for a pageable target.
    staged: usize,
}

/// Has the driver compile the kernel. Its module stays loaded for good.
pub(super) fn load_kernel(context: Context) -> Result<Handle> {
    let (mut module, mut kernel) = (Handle::default(), Handle::default());
    // SAFETY: the image is PTX text that ends in a zero byte.
    context.call("compile the copy kernel", |driver| unsafe {
        (driver.cuModuleLoadData)(&mut module, PTX.as_ptr().cast())
    })?;
    // SAFETY: the module is loaded, and the name is a C string.
    context.call("find the copy kernel", |driver| unsafe {
        (driver.cuModuleGetFunction)(&mut kernel, module, ENTRY.as_ptr())
    })?;
    Ok(kernel)
}

impl LaunchSlot {
    pub fn new(context: Context, kernel: Handle) -> Result<Self> {
        let host_table = Pinned::allocate(context, TABLE_BYTES)?;
        // SAFETY: the allocation has this size. A slice will be made of it, so it is initialised.
        unsafe { host_table.start().write_bytes(0, TABLE_BYTES) };
        Ok(Self {
            context,
            kernel,
            stream: Stream::new(context)?,
            host_table,
            device_table: allocate(context, TABLE_BYTES)?,
            staging: Pinned::allocate(context, STAGING_BYTES)?,
            staged: 0,
        })
    }

    /// Starts copying as many of the remaining bytes as one launch can. Even after an error,
    /// [`poll`](Self::poll) must see the stream end before the slot is used again.
    ///
    /// # Safety
    /// The slot is idle. The extents are of one size, not 0, and on this GPU or the host. They
    /// stay valid until `poll` has seen the end.
    pub unsafe fn launch(&mut self, source: &mut Extent, target: &mut Extent) -> Result<()> {
        self.staged = 0;
        match (&mut source.0, &mut target.0) {
            (Addressing::Kernel(source), Addressing::Kernel(target)) => {
                let len = source.next_launch().min(target.next_launch());
                // SAFETY: the caller's promise.
                unsafe { self.run(source, target, len) }
            }
            (Addressing::Pageable(source), Addressing::Kernel(target)) => {
                let len = target.next_launch().min(STAGING_BYTES);
                // SAFETY: the caller vouches for the source, and the staging buffer holds `len`.
                source.take(len, |offset, start, len| unsafe {
                    Copier::cached().copy(self.staging.start().add(offset), start, len)
                });
                // SAFETY: the caller's promise.
                unsafe { self.run(&mut self.staging_blocks()?, target, len) }
            }
            (Addressing::Kernel(source), Addressing::Pageable(_)) => {
                let len = source.next_launch().min(STAGING_BYTES);
                // SAFETY: the caller's promise.
                unsafe { self.run(source, &mut self.staging_blocks()?, len)? };
                self.staged = len;
                Ok(())
            }
            (Addressing::Pageable(_), Addressing::Pageable(_)) => Err(Error::new(
                ErrorKind::InvalidInput,
                "neither side of the copy is memory that the GPU can address",
            )),
        }
    }

    /// Whether the launch has ended, with its bytes in `target`. An error also ends it.
    ///
    /// # Safety
    /// `target` is the one given to `launch`.
    pub unsafe fn poll(&mut self, target: &mut Extent) -> Result<bool> {
        if !self.stream.is_idle()? {
            return Ok(false);
        }
        if let Addressing::Pageable(target) = &mut target.0 {
            // SAFETY: `launch`'s caller vouched for the target, and the kernel has ended.
            target.take(self.staged, |offset, start, len| unsafe {
                Copier::cached().copy(start, self.staging.start().add(offset), len)
            });
        }
        Ok(true)
    }

    fn staging_blocks(&self) -> Result<Addressable> {
        let all = Selection::all(&Layout::paged(1, STAGING_BYTES))?;
        let (gpu, regions) = (self.context.ordinal, [self.staging.address].into());
        Ok(Addressable::blocks(gpu, true, regions, &all, 0..all.len()))
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn run(
        &mut self,
        source: &mut Addressable,
        target: &mut Addressable,
        len: usize,
    ) -> Result<()> {
        let mut table = LaunchTable {
            // SAFETY: the table is initialised, and the idle stream does not read it.
            bytes: unsafe { std::slice::from_raw_parts_mut(self.host_table.start(), TABLE_BYTES) },
            used: 0,
            address: self.device_table.raw,
        };
        let (mut plan, grid) = CopyPlan::take(source, target, len, &mut table);
        let (used, address, stream) = (table.used, table.address, self.stream.raw);
        let (driver, _bound) = (self.context.driver, self.context.bind()?);

        // SAFETY: both tables hold `used` bytes, and the slot keeps them until the stream ends.
        let status = unsafe {
            (driver.cuMemcpyHtoDAsync_v2)(address, self.host_table.start().cast(), used, stream)
        };
        driver.check(status, "send block ids to the GPU")?;
        let mut arguments = [(&raw mut plan).cast::<c_void>()];
        // SAFETY: the driver copies the argument before it returns. The plan stays inside the
        // two selections, which were checked against their layouts and which the caller keeps.
        let status = unsafe {
            (driver.cuLaunchKernel)(
                self.kernel,
                grid,
                1,
                1,
                BLOCK_THREADS,
                1,
                1,
                0,
                stream,
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            )
        };
        driver.check(status, "launch the copy kernel")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ptx_was_made_from_this_source_and_takes_this_plan() {
        let checksum = crc32fast::hash(include_bytes!("kernel.cu"));
        assert!(
            PTX.contains(&format!("CRC-32 {checksum:08x}")),
            "run scripts/update-kernel.py"
        );
        let entry = ENTRY.to_str().unwrap();
        assert!(PTX.contains(&format!(".visible .entry {entry}(")));
        assert!(PTX.contains(&format!(".b8 {entry}_param_0[{}]", size_of::<CopyPlan>())));
        assert!(PTX.contains(&format!(".maxntid {BLOCK_THREADS}, 1, 1")));
    }
}
