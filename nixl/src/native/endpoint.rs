//! The UCX endpoint behind a loaded peer, which alone knows the transports that reach that peer.
//!
//! NIXL does not give the endpoint out. So the UCX plugin's reference to `ucp_ep_create` is pointed
//! at a function that passes the call on and notes its result. Nothing else in the process changes.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, slice};

type Create = unsafe extern "C" fn(*mut c_void, *const c_void, *mut *mut c_void) -> i8;
type PrintInfo = unsafe extern "C" fn(*mut c_void, *mut libc::FILE);

/// The functions of the UCX that the plugin is bound to.
static UCX: OnceLock<(Create, PrintInfo)> = OnceLock::new();

thread_local! {
    static CREATED: Cell<Option<NonNull<c_void>>> = const { Cell::new(None) };
}

/// A `ucp_ep_h` that NIXL owns.
pub(crate) struct Endpoint(NonNull<c_void>);

// SAFETY: it is used only beside its agent, which one thread has at a time.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// Runs `load`, and returns the endpoint that NIXL made meanwhile, if that can be seen.
    pub(super) fn created_by<T>(load: impl FnOnce() -> T) -> (T, Option<Self>) {
        CREATED.set(None);
        let loaded = load();
        (loaded, CREATED.take().map(Self))
    }

    /// UCX's description of the endpoint, which has a line for each lane.
    ///
    /// # Safety
    ///
    /// The caller has the agent to itself, the peer is still loaded, and its endpoint has not failed.
    #[doc(alias = "ucp_ep_print_info")]
    pub(crate) unsafe fn describe(&self) -> Option<String> {
        let (_, print_info) = UCX.get()?;
        let (mut text, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the caller vouches for the endpoint. Closing the stream leaves `len` bytes from
        // `malloc` in `text`.
        unsafe {
            let stream = NonNull::new(libc::open_memstream(&mut text, &mut len))?.as_ptr();
            print_info(self.0.as_ptr(), stream);
            libc::fclose(stream);
            let bytes = slice::from_raw_parts(NonNull::new(text)?.as_ptr().cast(), len);
            let description = String::from_utf8_lossy(bytes).into_owned();
            libc::free(text.cast());
            Some(description)
        }
    }
}

/// Starts to note the endpoints of the UCX plugin, which has been loaded.
pub(super) fn observe() {
    static DONE: OnceLock<Option<()>> = OnceLock::new();
    DONE.get_or_init(|| Plugin::find()?.redirect());
}

unsafe extern "C" fn create_and_note(
    worker: *mut c_void,
    parameters: *const c_void,
    endpoint: *mut *mut c_void,
) -> i8 {
    let (create, _) = UCX.wait();
    // SAFETY: these are the plugin's own arguments, and on success UCX has filled `endpoint`.
    unsafe {
        let status = create(worker, parameters, endpoint);
        if status == 0 {
            CREATED.set(NonNull::new(*endpoint));
        }
        status
    }
}

/// Where the plugin is in memory.
struct Plugin {
    file: *const c_char,
    /// The segments that hold the addresses of the functions that it calls.
    data: Vec<Range<usize>>,
    /// The part of those that the dynamic linker has made read-only.
    sealed: Range<usize>,
}

impl Plugin {
    fn find() -> Option<Self> {
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            found: *mut c_void,
        ) -> c_int {
            // SAFETY: the name and the headers are a loaded object's, and the argument is the
            // variable below.
            let (info, name, headers, found) = unsafe {
                let info = &*info;
                (
                    info,
                    CStr::from_ptr(info.dlpi_name),
                    slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
                    &mut *found.cast::<Option<Plugin>>(),
                )
            };
            if !name.to_bytes().ends_with(b"/libplugin_UCX.so") {
                return 0;
            }
            let ranges = |kind, flags| {
                let chosen = headers
                    .iter()
                    .filter(move |header| header.p_type == kind && header.p_flags & flags == flags);
                chosen.map(|header| {
                    let start = (info.dlpi_addr + header.p_vaddr) as usize;
                    start..start + header.p_filesz as usize
                })
            };
            *found = Some(Plugin {
                file: info.dlpi_name,
                data: ranges(libc::PT_LOAD, libc::PF_W).collect(),
                sealed: ranges(libc::PT_GNU_RELRO, 0).next().unwrap_or_default(),
            });
            1
        }
        let mut found = None::<Self>;
        // SAFETY: the callback has the declared type, and the variable outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
        found
    }

    /// NIXL opens a plugin with `RTLD_NOW`, so the reference already holds the function's address.
    fn redirect(&self) -> Option<()> {
        let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: an agent has the plugin loaded, and from here on it stays so. Every UCX declares
        // the two functions with these types.
        let (create, page) = unsafe {
            let plugin = NonNull::new(libc::dlopen(self.file, flags))?.as_ptr();
            let function = |name: &CStr| NonNull::new(libc::dlsym(plugin, name.as_ptr()));
            let create = function(c"ucp_ep_create")?;
            let print_info = function(c"ucp_ep_print_info")?;
            _ = UCX.set((
                mem::transmute::<NonNull<c_void>, Create>(create),
                mem::transmute::<NonNull<c_void>, PrintInfo>(print_info),
            ));
            (
                create.addr().get(),
                libc::sysconf(libc::_SC_PAGESIZE) as usize,
            )
        };
        let word = size_of::<usize>();
        let words = self.data.iter().flat_map(|segment| {
            (segment.start.next_multiple_of(word)..=segment.end - word).step_by(word)
        });
        // SAFETY: each address is an aligned word of the plugin's, which is never unloaded.
        let at =
            |address| unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(address)) };
        for address in words.filter(|&address| at(address).load(Relaxed) == create) {
            let start = address - address % page;
            // The linker seals whole pages only.
            let is_sealed = self.sealed.contains(&address) && start + page <= self.sealed.end;
            // SAFETY: the page is the plugin's data, and stays readable.
            let protect = |access| unsafe {
                !is_sealed
                    || libc::mprotect(ptr::with_exposed_provenance_mut(start), page, access) == 0
            };
            protect(libc::PROT_READ | libc::PROT_WRITE).then_some(())?;
            at(address).store(create_and_note as Create as usize, Relaxed);
            protect(libc::PROT_READ);
        }
        Some(())
    }
}
