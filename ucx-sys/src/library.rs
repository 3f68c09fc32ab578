//! Loads UCX.

use std::ffi::c_void;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::bindings::{
    Functions, UCP_API_MAJOR, UCP_API_MINOR, ucp_config_t, ucp_context_h, ucp_init_version,
    ucp_params_t, ucs_status_t,
};
use crate::object::{Object, file_holding};
use crate::rdma::{self, RdmaUnusable};
use crate::search::{LoadError, Rejection, Version, Wanted};

/// The oldest UCX that [`load`] accepts.
pub const MIN_VERSION: Version = Version::new(1, 13, 0);

// The wheel has three separate copies of each library. Its modules need the `.so.0` ones.
static UCX: Wanted = Wanted {
    name: "UCX",
    file: "libucp.so.0",
    variable: "UCX_PREFIX",
    wheel_folders: &["libucx/lib"],
    install: "pip install --no-deps libucx-cu12",
};

/// Finds and loads UCX on the first call. Later calls give the same result.
///
/// If `UCX_PREFIX` is set, only that is searched. Otherwise the order is the active Python
/// environment, the place where the build found UCX, and the system's search path. The library is
/// never unloaded, its symbols stay out of the global scope, and signal handlers are as they were.
///
/// # Errors
///
/// There is no UCX in those places, or the first that loads is older than [`MIN_VERSION`].
pub fn load() -> Result<&'static Library, LoadError> {
    loaded().map_err(Clone::clone)
}

#[inline]
pub(crate) fn loaded() -> Result<&'static Library, &'static LoadError> {
    static LIBRARY: LazyLock<Result<Library, LoadError>> =
        LazyLock::new(|| UCX.search(None, Library::open));
    LIBRARY.as_ref()
}

/// What a free function gives when the library, or the function in it, is missing.
pub(crate) mod unavailable {
    use crate::bindings::{UCS_ERR_UNSUPPORTED, ucs_status_ptr_t, ucs_status_t};

    pub(crate) fn status() -> ucs_status_t {
        UCS_ERR_UNSUPPORTED
    }

    pub(crate) fn status_pointer() -> ucs_status_ptr_t {
        std::ptr::without_provenance_mut(status() as usize)
    }
}

/// The header's inline `ucp_init`: see [`Library::ucp_init`].
///
/// # Safety
///
/// The pointers are valid, though `config` may be null.
pub unsafe extern "C" fn ucp_init(
    params: *const ucp_params_t,
    config: *const ucp_config_t,
    context: *mut ucp_context_h,
) -> ucs_status_t {
    let minor = loaded().map_or(UCP_API_MINOR, Library::api_minor);
    // SAFETY: the caller vouches for the pointers.
    unsafe { ucp_init_version(UCP_API_MAJOR, minor, params, config, context) }
}

/// The loaded UCX. It dereferences to [`Functions`], which has a field for each C function.
pub struct Library {
    pub(crate) functions: Functions,
    object: Object,
    pub(crate) path: PathBuf,
    version: Version,
}

impl Library {
    /// The version of the loaded library, which may differ from that of the headers.
    #[doc(alias = "ucp_get_version")]
    pub fn version(&self) -> Version {
        self.version
    }

    /// The host's RDMA devices that this UCX can open, whatever its settings allow. Ask after
    /// `ucp_init`, which loads its modules.
    ///
    /// # Errors
    ///
    /// The host has some, and this UCX can open none.
    pub fn rdma_devices(&self) -> Result<Vec<String>, RdmaUnusable> {
        let install = "point UCX_PREFIX at a UCX that has verbs, such as conda-forge's or the \
                       distribution's; the wheel has none";
        rdma::usable(&self.object, install)
    }

    /// The header's inline `ucp_init`. It asks for no newer an API than the library has, which
    /// would make UCX warn.
    ///
    /// # Safety
    ///
    /// As for `ucp_init`: the pointers are valid, though `config` may be null.
    pub unsafe fn ucp_init(
        &self,
        params: *const ucp_params_t,
        config: *const ucp_config_t,
        context: *mut ucp_context_h,
    ) -> ucs_status_t {
        let minor = self.api_minor();
        // SAFETY: the caller vouches for the pointers.
        unsafe { (self.ucp_init_version)(UCP_API_MAJOR, minor, params, config, context) }
    }

    pub(crate) fn ucx(&self) -> Option<&Object> {
        Some(&self.object)
    }

    fn api_minor(&self) -> u32 {
        UCP_API_MINOR.min(self.version.minor)
    }

    fn open(path: &Path) -> Result<Self, Rejection> {
        load_siblings(path);
        let object = Object::open(path, libc::RTLD_NOW).map_err(Rejection::Unloadable)?;
        let lacks = |missing| UCX.lacks(missing, MIN_VERSION);
        let version = object.ucx_version().map_err(lacks)?;
        if version < MIN_VERSION || version.major != UCP_API_MAJOR {
            return Err(Rejection::Unsuitable(format!(
                "it is UCX {version}; {MIN_VERSION} or a later 1.x is needed"
            )));
        }
        let functions = Functions::resolve(&object).map_err(lacks)?;
        let path =
            file_holding(functions.ucp_get_version as *const c_void).unwrap_or_else(|| path.into());
        // If the process already had a libucs, the dynamic linker has bound this libucp to that.
        let folder = |file: &Path| file.parent()?.canonicalize().ok();
        if let Some(ucs) = file_holding(functions.ucs_status_string as *const c_void)
            && folder(&ucs) != folder(&path)
        {
            return Err(Rejection::Unsuitable(format!(
                "it was bound to {}, which belongs to another installation",
                ucs.display()
            )));
        }
        crate::wireup::mend(&object);
        if version.minor < 17 {
            crate::prefixes::mend(&object);
        }
        Ok(Self {
            functions,
            object,
            path,
            version,
        })
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UCX {} ({})", self.version, self.path.display())
    }
}

/// A distribution's libucp has no run path. Loading its siblings first keeps the dynamic linker
/// from missing them, or from pairing it with another installation's.
fn load_siblings(path: &Path) {
    for name in ["libucm.so.0", "libucs.so.0", "libuct.so.0"] {
        let sibling = path.with_file_name(name);
        if sibling.is_absolute() {
            // Lazily, as libucm calls into libucs, which comes after it. If a sibling is missing
            // or broken, loading libucp says so.
            let _ = Object::open(&sibling, libc::RTLD_LAZY);
        }
    }
}
