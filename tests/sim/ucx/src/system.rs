//! Stands in for the parts of `ucx_sys` that ask the system.

use std::ffi::c_int;
use std::ops::Deref;
use std::path::Path;
use std::sync::LazyLock;
use std::{fmt, ptr};

use real::{
    Functions, LoadError, RdmaUnusable, Version, ucp_config_t, ucp_context_h, ucp_params_t,
    ucs_status_t,
};

/// The table of simulated functions.
pub struct Library(Functions);

/// A simulated worker has no ports.
#[derive(Debug)]
pub struct LocalPorts;

/// The simulated library takes no signals.
#[derive(Debug, Default)]
pub struct SignalGuard;

/// The simulated library.
pub fn load() -> Result<&'static Library, LoadError> {
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| Library(crate::api::table()));
    Ok(&LIBRARY)
}

/// There is no registration cache to tell.
pub fn report_unmapped(_start: usize, _len: usize) {}

/// No stray bytes reach a simulated listener.
pub fn screened<T>(create: impl FnOnce() -> T) -> T {
    create()
}

impl Library {
    /// A file that does not exist, so that no symbol is found behind the table's back.
    pub fn path(&self) -> &Path {
        Path::new("/dev/null/libucp.so.0")
    }

    /// The release whose behaviour is simulated.
    pub fn version(&self) -> Version {
        Version::new(1, 22, 0)
    }

    /// There are no files.
    pub fn ucx_variable(&self, _name: &str) -> Option<String> {
        None
    }

    /// Nothing is logged.
    pub fn ucx_complaints<T>(&self, call: impl FnOnce() -> T) -> (T, Vec<String>) {
        (call(), Vec::new())
    }

    /// None.
    pub fn rdma_devices(&self) -> Result<Vec<String>, RdmaUnusable> {
        Ok(Vec::new())
    }

    /// # Safety
    /// The pointers are valid.
    pub unsafe fn ucp_init(
        &self,
        params: *const ucp_params_t,
        config: *const ucp_config_t,
        context: *mut ucp_context_h,
    ) -> ucs_status_t {
        // SAFETY: the caller's promise.
        unsafe { (self.ucp_init_version)(1, 22, params, config, context) }
    }
}

impl Deref for Library {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.0
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Library(simulated)")
    }
}

impl LocalPorts {
    /// Calls `create`.
    pub fn of<T>(create: impl FnOnce() -> T) -> (T, Self) {
        (create(), Self)
    }

    /// Does nothing.
    pub fn open(&mut self) {}

    /// None.
    pub fn addresses(&self) -> Vec<std::net::SocketAddr> {
        Vec::new()
    }
}

impl SignalGuard {
    /// Does nothing.
    pub fn new() -> Self {
        Self
    }
}

/// Nothing is pinned, so the machine's limit on locked memory must not decide a seed.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrlimit(
    resource: libc::__rlimit_resource_t,
    limit: *mut libc::rlimit,
) -> c_int {
    // SAFETY: the caller passes room for the limit.
    unsafe {
        let result = libc::prlimit(0, resource, ptr::null(), limit);
        if resource == libc::RLIMIT_MEMLOCK {
            (*limit).rlim_cur = libc::RLIM_INFINITY;
        }
        result
    }
}
