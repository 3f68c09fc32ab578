//! What UCX must be told, in both crates, to move GPU memory well.

use std::sync::OnceLock;

use super::driver::is_installed;
use crate::error::{Error, ErrorKind, Result};
use crate::raw::config::{allows, is_off};

/// How long UCX keeps a peer's GPU memory mapped after it has copied through CUDA IPC. While it is
/// mapped, that memory cannot go back to the GPU, even if its owner has freed it or died.
///
/// This is about `nixl` and the native path of `ucx`. The direct path has a mapping of its own,
/// which always goes with the key.
///
/// Where a CUDA driver is installed, a process has one lifetime for all its agents, and for its
/// contexts of any UCX after 1.22.0. The first sets it, and building one that asks for the other is
/// `InvalidInput`.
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

/// The UCX settings for GPU memory, or none on a machine where UCX cannot load its CUDA module.
/// `setting` gives those that were made some other way.
///
/// After 1.22.0, UCX keeps its first context's lifetime for the whole process, and a context that
/// asks for the other silently has no CUDA IPC. So with `is_per_process`, no `lifetime` means the
/// first one's, and the other is refused.
pub fn ucx_defaults(
    lifetime: Option<MappingLifetime>,
    is_per_process: bool,
    setting: impl Fn(&str) -> Option<String>,
) -> Result<Vec<(&'static str, &'static str)>> {
    static FIRST: OnceLock<MappingLifetime> = OnceLock::new();
    let set = setting("CUDA_IPC_CACHE").map(|cache| match is_off(&cache) {
        true => MappingLifetime::Transfer,
        false => MappingLifetime::Cached,
    });
    if (lifetime, set)
        == (
            Some(MappingLifetime::Transfer),
            Some(MappingLifetime::Cached),
        )
    {
        let text =
            "MappingLifetime::Transfer contradicts the setting of UCX_CUDA_IPC_CACHE: unset that";
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    if !is_installed() {
        return Ok(Vec::new());
    }
    let wanted = set.or(lifetime);
    let mut lifetime = wanted.unwrap_or_default();
    if is_per_process {
        lifetime = *FIRST.get_or_init(|| lifetime);
    }
    if let Some(wanted) = wanted.filter(|&wanted| wanted != lifetime) {
        let text = format!(
            "UCX has one mapping lifetime for a process, and this one's is {lifetime:?}: ask for {wanted:?} in its first agent or context"
        );
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    // UCX warns of a setting that no transport has taken. The process's lifetime is taken anyway.
    let cuda_ipc = allows_cuda_ipc(setting("TLS").as_deref());
    let uncached = (cuda_ipc || is_per_process) && lifetime == MappingLifetime::Transfer;
    let settings = [
        // The cache learns of GPU memory from hooks that need the CUDA runtime library. Without
        // that, as in NIXL's wheel, it takes all memory for the host's.
        Some(("MEMTYPE_CACHE", "n")),
        // Without NVLink, UCX turns these gets off and copies through the host at 0.4 GB/s.
        cuda_ipc.then_some(("CUDA_IPC_ENABLE_GET_ZCOPY", "on")),
        uncached.then_some(("CUDA_IPC_CACHE", "n")),
    ];
    Ok(settings.into_iter().flatten().collect())
}

/// Whether this value of UCX's `TLS` admits CUDA IPC.
pub fn allows_cuda_ipc(tls: Option<&str>) -> bool {
    allows(tls, "cuda_ipc")
}
