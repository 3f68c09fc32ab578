//! What a worker knows about memory that it has imported.

use std::sync::Arc;

use memory::cuda::engine::DeviceMapping;
use memory::{Error, Location, Result};

use super::slab::Id;
use crate::direct::Direct;
use crate::native::Rkey;
use crate::wire::Grant;

pub(crate) struct Key {
    pub life: proto::Key<Error>,
    pub connection: Id,
    /// The owner's name for it, once granted. A plain peer has none.
    pub holder: Option<u64>,
    /// The owner's answer, until a path is chosen.
    pub grant: Option<Grant>,
    pub route: Route,
    /// Where the owner has the memory.
    pub location: Location,
    /// Each region's address and key. Empty unless the native path may be used.
    pub native: Vec<(u64, Rkey)>,
    pub direct: Option<Arc<Direct>>,
    pub gpu_map: GpuMap,
    /// The native path is CUDA IPC, and UCX would emulate it for a buffer on the host.
    pub between_gpus: bool,
    /// The native path is RDMA, through this set of this side's memory domains. UCX would emulate
    /// it for a GPU lease that none of them has registered.
    pub rdma: Option<u64>,
    /// The native path was asked for, and what UCX would emulate is refused.
    pub refuses_emulation: bool,
    /// It is on the native path, which takes a buffer on the host as it is.
    pub is_native_for_host: bool,
    pub owned: bool,
}

/// A key's mapping of GPU memory, until a path is chosen.
#[derive(Default)]
pub(crate) enum GpuMap {
    #[default]
    None,
    Opening,
    Opened(Result<DeviceMapping>),
}

/// The path of a key's transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Direct,
    Native,
    Served,
}

impl Key {
    pub fn new(connection: Id) -> Self {
        Self {
            life: proto::Key::default(),
            connection,
            holder: None,
            grant: None,
            route: Route::Native,
            location: Location::Host,
            native: Vec::new(),
            direct: None,
            gpu_map: GpuMap::None,
            between_gpus: false,
            rdma: None,
            refuses_emulation: false,
            is_native_for_host: true,
            owned: true,
        }
    }
}
