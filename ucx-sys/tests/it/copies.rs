//! This UCX beside the copy that NIXL brings.

use std::ffi::{CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{fs, mem, ptr};

use support::{isolated, native};
use ucx_sys::{SignalGuard, load};

const VM_UNMAPPED: c_int = 1 << 17;

/// Hears of unmapped memory as a registration cache does.
#[derive(Default)]
struct Cache {
    page: AtomicUsize,
    invalidated: AtomicBool,
}

unsafe extern "C" fn invalidate(_: c_int, event: *const [usize; 2], cache: *const Cache) {
    // SAFETY: the event is a start and a length, and the cache is never freed.
    let ([start, len], cache) = unsafe { (*event, &*cache) };
    let covered = (start..start + len).contains(&cache.page.load(SeqCst));
    cache.invalidated.fetch_or(covered, SeqCst);
}

impl Cache {
    fn new(library: &Path) -> &'static Self {
        type Handler = unsafe extern "C" fn(c_int, *const [usize; 2], *const Cache);
        type SetHandler = unsafe extern "C" fn(c_int, c_int, Handler, *const Cache) -> i8;
        let cache: &Self = Box::leak(Box::default());
        // SAFETY: this is the function's declaration in `ucm.h`.
        unsafe {
            let set = libc::dlsym(open(library), c"ucm_set_event_handler".as_ptr());
            let set = mem::transmute::<*mut c_void, Option<SetHandler>>(set).unwrap();
            assert_eq!(set(VM_UNMAPPED, 1000, invalidate, cache), 0);
        }
        cache
    }

    fn hears_of_an_unmapping(&self) -> bool {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the page is new, and nothing uses it.
        unsafe {
            let page = libc::mmap(ptr::null_mut(), 4096, libc::PROT_READ, flags, -1, 0);
            self.page.store(page.addr(), SeqCst);
            self.invalidated.store(false, SeqCst);
            assert_eq!(libc::munmap(page, 4096), 0);
        }
        self.invalidated.load(SeqCst)
    }
}

fn open(library: &Path) -> *mut c_void {
    let path = CString::new(library.as_os_str().as_bytes()).unwrap();
    // SAFETY: it is a copy of UCX.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
    assert!(!handle.is_null(), "cannot load {}", library.display());
    handle
}

fn load_ours() -> PathBuf {
    load().unwrap().path().into()
}

fn load_nixls() -> PathBuf {
    let files = fs::read_dir(native("nixl/nixl_cu12.libs")).unwrap();
    let mut files = files.map(|entry| entry.unwrap().path());
    let is_ucp = |file: &PathBuf| file.file_name().unwrap().as_bytes().starts_with(b"libucp-");
    let (library, _guard) = (files.find(is_ucp).unwrap(), SignalGuard::new());
    open(&library);
    library
}

fn check(first: fn() -> PathBuf, second: fn() -> PathBuf) {
    let first = first();
    let early = Cache::new(&first);
    assert!(early.hears_of_an_unmapping());
    let second = second();
    assert!(early.hears_of_an_unmapping());
    assert!(Cache::new(&first).hears_of_an_unmapping());
    assert!(Cache::new(&second).hears_of_an_unmapping());
}

#[test]
fn both_copies_hear_of_unmapped_memory_whichever_loads_first() {
    isolated(&[], || check(load_ours, load_nixls));
    isolated(&[], || check(load_nixls, load_ours));
}
