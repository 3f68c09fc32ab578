//! Shared objects, which stay loaded for the life of the process.
//!
//! Both sys crates compile this file.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;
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

    fn segment(&self, kind: u32) -> Option<Range<usize>> {
        let found = self.segments.iter().find(|each| each.p_type == kind)?;
        let start = self.base + found.p_vaddr as usize;
        Some(start..start + found.p_memsz as usize)
    }

    /// Where the dynamic section has the value of `tag`. This pins the object.
    pub(crate) fn dynamic_entry(&self, tag: u64) -> Option<*mut u64> {
        self.pin()?;
        let section = self.segment(libc::PT_DYNAMIC)?;
        let entries = section.step_by(size_of::<[u64; 2]>());
        let mut entries = entries.map(std::ptr::with_exposed_provenance_mut::<u64>);
        // SAFETY: the section is an array of tags with their values, and stays loaded.
        let entry = entries.find(|entry| unsafe { entry.read() } == tag)?;
        Some(entry.wrapping_add(1))
    }

    /// Changes a word that the dynamic linker may have made read-only.
    ///
    /// # Safety
    /// The object is pinned, the word is in a writable segment of it, and `value` suits it.
    pub(crate) unsafe fn overwrite(&self, word: *mut u64, value: u64) -> Option<()> {
        // SAFETY: the caller's promise. Only whole pages of the RELRO range are read-only.
        unsafe {
            if word.read_volatile() == value {
                return Some(());
            }
            let page_size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let floor = |address: usize| address / page_size * page_size;
            let page = word.map_addr(floor).cast::<c_void>();
            let is_protected = (self.segment(libc::PT_GNU_RELRO))
                .is_some_and(|relro| (floor(relro.start)..floor(relro.end)).contains(&page.addr()));
            let protect = |access| !is_protected || libc::mprotect(page, page_size, access) == 0;
            exclusively(&mut || {
                protect(libc::PROT_READ | libc::PROT_WRITE).then(|| {
                    word.write_volatile(value);
                    protect(libc::PROT_READ);
                })
            })
        }
    }

    /// Keeps it loaded, and waits if another thread is still loading it.
    pub(crate) fn pin(&self) -> Option<Object> {
        Object::open(&self.file, libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()
    }
}

/// Runs `action` under the dynamic linker's lock, which is the only one that both sys crates share.
fn exclusively(mut action: &mut dyn FnMut() -> Option<()>) -> Option<()> {
    unsafe extern "C" fn run(_: *mut libc::dl_phdr_info, _: usize, action: *mut c_void) -> c_int {
        // SAFETY: the argument is the reference below. Any result but 0 ends the iteration.
        let action = unsafe { &mut *action.cast::<&mut dyn FnMut() -> Option<()>>() };
        action().map_or(-1, |()| 1)
    }
    // SAFETY: the callback has the declared type, and the reference outlives the call.
    (unsafe { libc::dl_iterate_phdr(Some(run), (&raw mut action).cast()) } == 1).then_some(())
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

/// Each copy of UCX's `libucs`, in the order of loading. A wheel adds a hash to the name.
pub(crate) fn ucs_copies() -> Vec<Loaded> {
    let is_ucs = |each: &Loaded| each.is_named("libucs.") || each.is_named("libucs-");
    loaded().into_iter().filter(is_ucs).collect()
}
