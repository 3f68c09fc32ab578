//! What UCX must be told, in both crates, to move GPU memory well.

use super::driver::is_installed;
use crate::error::{Error, ErrorKind, Result};
use crate::raw::config::{allows, is_off};

/// How long UCX keeps a peer's GPU memory mapped after it has copied through CUDA IPC. While it is
/// mapped, that memory cannot go back to the GPU, even if its owner has freed it or died.
///
/// This is about `nixl` and the native path of `ucx`. The direct path has a mapping of its own,
/// which always goes with the key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "UCX_CUDA_IPC_CACHE")]
pub enum MappingLifetime {
    /// For as long as UCX likes, which in NIXL is the life of the process. This is the fastest.
    #[default]
    Cached,
    /// While transfers use it, and in any case no longer than the connection. A transfer that finds
    /// it unmapped pays to map it again, and unmapping can make the driver wait for the GPU.
    Transfer,
}

impl MappingLifetime {
    /// Refuses a value of UCX's `CUDA_IPC_CACHE`, set some other way, that would override this.
    #[doc(hidden)]
    pub fn check(self, cache: Option<&str>) -> Result<()> {
        if self == Self::Transfer && !cache.is_none_or(is_off) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "MappingLifetime::Transfer contradicts the setting of UCX_CUDA_IPC_CACHE: unset that",
            ));
        }
        Ok(())
    }
}

/// The UCX settings for GPU memory, or none on a machine where UCX cannot load its CUDA module.
/// `tls` is the value of UCX's `TLS`: it warns of a setting that no transport has taken.
pub fn ucx_defaults(
    lifetime: MappingLifetime,
    tls: Option<&str>,
) -> Vec<(&'static str, &'static str)> {
    let cuda_ipc = allows_cuda_ipc(tls);
    let cache = cuda_ipc && lifetime == MappingLifetime::Transfer;
    let settings = [
        // The cache learns of GPU memory from hooks that need the CUDA runtime library. Without
        // that, as in NIXL's wheel, it takes all memory for the host's.
        (true, ("MEMTYPE_CACHE", "n")),
        // Without NVLink, UCX turns these gets off and copies through the host at 0.4 GB/s.
        (cuda_ipc, ("CUDA_IPC_ENABLE_GET_ZCOPY", "on")),
        (cache, ("CUDA_IPC_CACHE", "n")),
    ];
    let wanted = settings
        .into_iter()
        .filter(|&(wanted, _)| wanted && is_installed());
    wanted.map(|(_, setting)| setting).collect()
}

/// Whether this value of UCX's `TLS` admits CUDA IPC.
pub fn allows_cuda_ipc(tls: Option<&str>) -> bool {
    allows(tls, &["cuda", "cuda_ipc"])
}
