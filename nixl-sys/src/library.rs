//! Loads NIXL.

use std::ffi::c_void;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use crate::bindings::Functions;
use crate::object::{self, Object, file_holding};
use crate::providers;
use crate::rdma::{self, RdmaUnusable};
use crate::search::{LoadError, Rejection, Version, Wanted};

/// The oldest NIXL that [`load`] accepts.
pub const MIN_VERSION: Version = Version::new(1, 0, 1);

static NIXL: Wanted = Wanted {
    name: "NIXL",
    file: "libnixl_capi.so",
    variable: "NIXL_PREFIX",
    wheel_folders: &[".nixl_cu12.mesonpy.libs", ".nixl_cu13.mesonpy.libs"],
    install: "pip install --no-deps nixl-cu12",
};

/// Finds and loads NIXL on the first call. Later calls give the same result.
///
/// If `NIXL_PREFIX` is set, only that is searched. Otherwise a NIXL that the process has already
/// loaded is used, as in Python once it has imported the wheel. Failing that, the order is the active
/// Python environment, the place where the build found NIXL, and the system's search path. The
/// library is never unloaded, its symbols stay out of the global scope, and signal handlers are as
/// they were.
///
/// # Errors
///
/// There is no NIXL in those places, or the first that loads is older than [`MIN_VERSION`], is
/// NVIDIA's stub, is not the one that the process has already loaded, or is a wheel's in a program
/// that links another UCX.
pub fn load() -> Result<&'static Library, LoadError> {
    loaded().map_err(Clone::clone)
}

#[inline]
pub(crate) fn loaded() -> Result<&'static Library, &'static LoadError> {
    static LIBRARY: LazyLock<Result<Library, LoadError>> =
        LazyLock::new(|| NIXL.search(already_loaded(), Library::open));
    LIBRARY.as_ref()
}

/// What a free function gives when the library, or the function in it, is missing.
pub(crate) mod unavailable {
    use crate::bindings::{NIXL_CAPI_ERROR_INVALID_STATE, nixl_capi_status_t};

    pub(crate) fn status() -> nixl_capi_status_t {
        NIXL_CAPI_ERROR_INVALID_STATE
    }

    /// Callers of NVIDIA's crate ask `nixl_capi_is_stub` whether there is a NIXL.
    pub(crate) fn yes() -> bool {
        true
    }
}

/// The loaded NIXL. It dereferences to [`Functions`], which has a field for each C function.
pub struct Library {
    pub(crate) functions: Functions,
    pub(crate) path: PathBuf,
    version: Option<Version>,
}

impl Library {
    /// The version that the wheel's metadata or the pkg-config file beside the library states.
    /// NIXL's C API cannot tell, so with neither this is `None`.
    pub fn version(&self) -> Option<Version> {
        self.version
    }

    /// The host's RDMA devices that NIXL's UCX can open, whatever its settings allow. There are
    /// none until a UCX backend has been made.
    ///
    /// # Errors
    ///
    /// The host has some, and that UCX can open none.
    pub fn rdma_devices(&self) -> Result<Vec<String>, RdmaUnusable> {
        let install = "use a NIXL built for this host's rdma-core; beyond mlx5, the wheel takes \
                       only providers named *-rdmav34.so";
        (self.ucx()).map_or(Ok(Vec::new()), |plugin| rdma::usable(plugin, install))
    }

    /// The plugin that is bound to NIXL's UCX, once an agent has loaded it.
    pub(crate) fn ucx(&self) -> Option<&Object> {
        static PLUGIN: OnceLock<Object> = OnceLock::new();
        PLUGIN.get().or_else(|| {
            let mut loaded = object::loaded().into_iter();
            let plugin = loaded.find(|each| each.is_named("libplugin_UCX."))?.pin()?;
            Some(PLUGIN.get_or_init(|| plugin))
        })
    }

    fn open(path: &Path) -> Result<Self, Rejection> {
        // The dynamic linker would bind this installation's C API to that one's C++ library.
        if let Some(other) = already_loaded()
            && path.parent().and_then(|folder| folder.canonicalize().ok()) != Some(other.clone())
        {
            let version = version_in(&other).map_or(String::new(), |it| format!(" {it}"));
            return Err(Rejection::Unsuitable(format!(
                "this process has already loaded NIXL{version} from {}, and can hold only one",
                other.display()
            )));
        }
        let object = Object::open(path, libc::RTLD_NOW).map_err(Rejection::Unloadable)?;
        let lacks = |missing| NIXL.lacks(missing, MIN_VERSION);

        // SAFETY: every NIXL declares the function so.
        let is_stub: unsafe extern "C" fn() -> bool =
            unsafe { object.function(c"nixl_capi_is_stub") }.map_err(lacks)?;
        // SAFETY: it has no preconditions.
        if unsafe { is_stub() } {
            return Err(Rejection::Unsuitable(
                "it is NVIDIA's stub, whose functions abort".to_owned(),
            ));
        }
        let path = file_holding(is_stub as *const c_void).unwrap_or_else(|| path.into());
        let version = path.parent().and_then(version_in);
        if let Some(version) = version.filter(|&version| version < MIN_VERSION) {
            return Err(Rejection::Unsuitable(format!(
                "it is NIXL {version}; {MIN_VERSION} or later is needed"
            )));
        }
        let functions = Functions::resolve(&object).map_err(lacks)?;
        let bundled = path.parent().and_then(wheel);
        let bundled = bundled.map(|(site, wheel)| site.join(format!("{wheel}.libs")));
        if let Some(other) = bundled.as_deref().and_then(foreign_ucx) {
            return Err(Rejection::Unsuitable(format!(
                "this program links or preloads {}, to which NIXL would bind in place of its own UCX",
                other.display()
            )));
        }
        isolate_system_libnl();
        crate::home::mend();
        if let Some(bundled) = bundled {
            providers::load(&bundled);
        }
        Ok(Self {
            functions,
            path,
            version,
        })
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.version {
            Some(version) => write!(f, "NIXL {version} ({})", self.path.display()),
            None => write!(f, "the NIXL in {}", self.path.display()),
        }
    }
}

/// Prevents a segmentation fault at exit where the system has RDMA libraries.
///
/// The wheel bundles a renamed libnl, yet its UCX also loads the system's verbs providers, and
/// with them the system's libnl. Loaded that way, the second libnl binds to the first one's
/// symbols and shares its lists, and their destructors unregister the same entries twice. Loaded
/// beforehand, it binds to itself. No verbs symbol is bound differently, so InfiniBand stays on.
fn isolate_system_libnl() {
    // A system without libnl has no second copy to keep apart.
    let _ = Object::open(Path::new("libnl-route-3.so.200"), libc::RTLD_NOW);
}

/// A UCX in the global scope that is not the one `bundled` in a wheel. The wheel renames its files and
/// not their symbols, so the dynamic linker would mix the two. Every other part of UCX needs `libucs`.
fn foreign_ucx(bundled: &Path) -> Option<PathBuf> {
    // `RTLD_DEFAULT` would also search what only this code's own library links.
    // SAFETY: the program's handle is always valid, and the name is a C string.
    let global = unsafe {
        let program = libc::dlopen(std::ptr::null(), libc::RTLD_LAZY);
        libc::dlsym(program, c"ucs_status_string".as_ptr())
    };
    let file = file_holding(global)?;
    (file.parent()?.canonicalize().ok() != bundled.canonicalize().ok()).then_some(file)
}

/// The folder of the NIXL that the process has loaded. Python's bindings load it without its C API.
fn already_loaded() -> Option<PathBuf> {
    let mut loaded = object::loaded().into_iter();
    let core = loaded.find(|each| each.is_named("libnixl.so"))?;
    core.file.parent()?.canonicalize().ok()
}

fn version_in(folder: &Path) -> Option<Version> {
    wheel_version(folder).or_else(|| pkg_config_version(folder))
}

/// The folder that holds `.nixl_cu12.mesonpy.libs`, and `nixl_cu12`.
fn wheel(folder: &Path) -> Option<(&Path, &str)> {
    let name = folder.file_name()?.to_str()?.strip_prefix('.')?;
    Some((folder.parent()?, name.strip_suffix(".mesonpy.libs")?))
}

/// `.nixl_cu12.mesonpy.libs` has `nixl_cu12-1.5.1.dist-info` beside it.
fn wheel_version(folder: &Path) -> Option<Version> {
    let (site, wheel) = wheel(folder)?;
    fs::read_dir(site).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name();
        parse(name.to_str()?.strip_prefix(wheel)?.strip_prefix('-')?)
    })
}

fn pkg_config_version(folder: &Path) -> Option<Version> {
    let text = fs::read_to_string(folder.join("pkgconfig/nixl.pc")).ok()?;
    text.lines()
        .find_map(|line| parse(line.strip_prefix("Version:")?.trim()))
}

fn parse(text: &str) -> Option<Version> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next()?.parse().ok();
    Some(Version::new(next()?, next()?, next()?))
}
