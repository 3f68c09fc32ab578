//! What a worker knows about memory that it has imported.

use std::fmt;
use std::sync::Arc;

use memory::cuda::engine::DeviceMapping;
use memory::{Error, Result};

use super::slab::Id;
use crate::direct::Direct;
use crate::native::Rkey;
use crate::wire::Grant;

#[derive(Default)]
pub(crate) struct Key {
    pub life: proto::Key<Error>,
    pub connection: Id,
    /// The owner's name for it, once granted. A plain peer has none.
    pub holder: Option<u64>,
    /// The owner's answer, until a path is chosen.
    pub grant: Option<Grant>,
    /// `None` until it has been chosen.
    pub path: Option<Path>,
    /// The owner has the memory on a GPU.
    pub on_gpu: bool,
    /// Each region's address and key. Empty unless the native path may be used.
    pub native: Vec<(u64, Rkey)>,
    pub direct: Option<Arc<Direct>>,
    pub gpu_map: GpuMap,
    /// The native path is CUDA IPC, through this set of this side's memory domains. UCX would emulate
    /// it for host memory, and for stream-ordered memory that none of them has registered.
    pub between_gpus: Option<u64>,
    /// The native path is RDMA, through this set of this side's memory domains. UCX would emulate
    /// it for a GPU lease that none of them has registered.
    pub rdma: Option<u64>,
    /// The native path was asked for, and what UCX would emulate is refused.
    pub refuses_emulation: bool,
    /// It is on the native path, which takes a buffer on the host as it is.
    pub is_native_for_host: bool,
    /// Its last handle has gone.
    pub is_disowned: bool,
}

/// A key's mapping of GPU memory, until a path is chosen.
#[derive(Default)]
pub(crate) enum GpuMap {
    #[default]
    None,
    Opening,
    Opened(Result<DeviceMapping>),
}

/// How a key's transfers move their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The peer's memory is mapped here and copied, which needs nothing from the peer.
    Direct,
    /// UCX's put and get. Without RDMA hardware UCX emulates them: the owner then checks nothing,
    /// and aborts if the initiator dies at the wrong moment.
    Native,
    /// Active messages that the owner checks and answers.
    Served,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Native => "native",
            Self::Served => "served",
        })
    }
}
