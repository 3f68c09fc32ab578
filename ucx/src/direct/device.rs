//! A peer's GPU memory, mapped here through CUDA IPC.

use std::sync::Arc;

use memory::cuda::Gpu;
use memory::cuda::engine::{DeviceMapping, Extent};
use memory::engine::{Deferred, Selection};
use memory::{Location, Result};

use super::gate::Pass;

pub(super) struct GpuMapping {
    mapping: DeviceMapping,
    /// The cleanup thread unmaps, and drops this afterwards: CUDA leaves it undefined what happens
    /// if the owner frees its memory first.
    _pass: Deferred<Arc<Pass>>,
}

impl GpuMapping {
    pub fn new(mapping: DeviceMapping, pass: &Arc<Pass>) -> Self {
        let _pass = Deferred::new(pass.clone());
        Self { mapping, _pass }
    }

    pub fn reaches(&self, local: Location) -> bool {
        self.mapping.gpu_for(local).is_ok()
    }

    pub fn extent(&self, local: Location, remote: &Selection) -> Result<(Gpu, Extent)> {
        let extent = self.mapping.extent(local, remote, 0..remote.len())?;
        Ok((self.mapping.gpu_for(local)?.clone(), extent))
    }
}
