//! A peer's GPU memory, mapped here through CUDA IPC.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memory::cuda::Gpu;
use memory::cuda::engine::{DeviceMapping, Extent};
use memory::engine::{Deferred, Selection, defer};
use memory::{Location, Result};

use super::revocation::AccessToken;

pub(super) struct GpuMapping {
    mapping: DeviceMapping,
    /// The cleanup thread unmaps, and drops this afterwards: CUDA leaves it undefined what happens
    /// if the owner frees its memory first.
    _token: Deferred<Arc<AccessToken>>,
    warned: AtomicBool,
}

impl GpuMapping {
    pub fn new(mapping: DeviceMapping, access: &Arc<AccessToken>) -> Self {
        let _token = Deferred::new(access.clone());
        Self {
            mapping,
            _token,
            warned: AtomicBool::new(false),
        }
    }

    /// If not, the transfer is served although its key says direct, so the first such is logged.
    pub fn reaches(&self, local: Location) -> bool {
        let Err(error) = self.mapping.gpu_for(local) else {
            return true;
        };
        if !self.warned.swap(true, Ordering::Relaxed) {
            // The caller holds the worker's lock.
            defer(move || tracing::warn!(%error, "GPU memory will be copied through the host"));
        }
        false
    }

    pub fn extent(&self, local: Location, remote: &Selection) -> Result<(Gpu, Extent)> {
        let extent = self.mapping.extent(local, remote, 0..remote.len())?;
        Ok((self.mapping.gpu_for(local)?.clone(), extent))
    }
}
