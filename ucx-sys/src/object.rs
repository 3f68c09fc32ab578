//! Shared objects, which stay loaded for the life of the process.
//!
//! Both sys crates compile this file.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::slice;

use libloading::os::unix::Library;

/// A loaded object. Dropping it does not unload it.
pub(crate) struct Object(ManuallyDrop<Library>);

/// The name of a function that an object lacks.
pub(crate) struct MissingSymbol(pub(crate) &'static CStr);

impl Object {
    /// Loads `path`, keeping its symbols out of the global scope: UCX and NIXL's own copy of UCX
    /// export the same names. `binding` is `RTLD_NOW` or `RTLD_LAZY`. The error is the dynamic
    /// linker's message.
    pub(crate) fn open(path: &Path, binding: c_int) -> Result<Self, String> {
        // SAFETY: loading runs the object's constructors. Callers name parts of UCX and NIXL, in
        // places that the user chose or that the system trusts.
        unsafe { Library::open(Some(path), binding | libc::RTLD_LOCAL | libc::RTLD_NODELETE) }
            .map(|library| Self(ManuallyDrop::new(library)))
            .map_err(|error| error.to_string())
    }

    /// Looks a function up in the object and its dependencies.
    ///
    /// # Safety
    ///
    /// `F` is the function's pointer type.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &'static CStr) -> Result<F, MissingSymbol> {
        // SAFETY: the caller vouches for the type, and the object is never unloaded.
        unsafe { self.0.get::<F>(name.to_bytes_with_nul()) }
            .map(|symbol| *symbol)
            .map_err(|_| MissingSymbol(name))
    }
}

/// The file of the loaded object that holds `address`.
pub(crate) fn file_holding(address: *const c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: dladdr takes any address, and leaves in `info` null or a C string that lives as long
    // as the object.
    unsafe {
        libc::dladdr(address, info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        (!name.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).into())
    }
}

/// An object that the process has loaded.
pub(crate) struct Loaded {
    pub(crate) file: PathBuf,
    /// What the dynamic linker has added to the addresses in the file.
    pub(crate) base: usize,
    pub(crate) segments: Vec<libc::Elf64_Phdr>,
}

impl Loaded {
    /// Whether the file's name starts with `prefix`.
    pub(crate) fn is_named(&self, prefix: &str) -> bool {
        let name = self.file.file_name().unwrap_or_default();
        name.as_bytes().starts_with(prefix.as_bytes())
    }

    /// Keeps it loaded, and waits if another thread is still loading it.
    pub(crate) fn pin(&self) -> Option<Object> {
        Object::open(&self.file, libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()
    }
}

/// Every loaded object, in the order of loading.
pub(crate) fn loaded() -> Vec<Loaded> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: `info` describes an object for this call, and the argument is the vector below.
        unsafe {
            let info = &*info;
            (*all.cast::<Vec<Loaded>>()).push(Loaded {
                file: OsStr::from_bytes(CStr::from_ptr(info.dlpi_name).to_bytes()).into(),
                base: info.dlpi_addr as usize,
                segments: slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()).to_vec(),
            });
        }
        0
    }
    let mut all = Vec::new();
    // SAFETY: the callback has the declared type, and the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all
}
