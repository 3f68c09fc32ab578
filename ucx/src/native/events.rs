//! Holds up UCX's event thread, which runs whatever locks of ours are held.
//!
//! UCX has no call for that, so the thread gets an event whose handler waits.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{mem, ptr};

use memory::engine::lock;

const MODE_THREAD: c_int = 1;
const READABLE: u8 = 1;
const PATIENCE: Duration = Duration::from_secs(1);

type Handler = unsafe extern "C" fn(c_int, u8, *mut c_void);
type SetHandler = unsafe extern "C" fn(c_int, c_int, u8, Handler, *mut c_void, *mut c_void) -> i8;
type RemoveHandler = unsafe extern "C" fn(c_int, c_int) -> i8;

/// The event thread does nothing until this is dropped.
pub(crate) struct Pause {
    handshake: Arc<Handshake>,
    event: OwnedFd,
    remove: RemoveHandler,
}

#[derive(Default)]
struct Handshake {
    stage: Mutex<Stage>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Called,
    Waiting,
    Dismissed,
}

impl Pause {
    /// `None` if the thread cannot be reached now.
    pub fn new() -> Option<Self> {
        let (set, remove) = functions()?;
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(1, libc::EFD_CLOEXEC) };
        // SAFETY: the descriptor is new.
        let event = (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd) })?;
        let handshake = Arc::<Handshake>::default();
        let argument = Arc::as_ptr(&handshake).cast_mut().cast();
        // SAFETY: the pause keeps the descriptor and the handshake until it has removed the handler.
        if unsafe { set(MODE_THREAD, fd, READABLE, wait, argument, ptr::null_mut()) } != 0 {
            return None;
        }
        let pause = Self {
            handshake,
            event,
            remove,
        };
        let Handshake { stage, changed } = &*pause.handshake;
        let waited =
            changed.wait_timeout_while(lock(stage), PATIENCE, |stage| *stage == Stage::Called);
        let stage = *waited.unwrap_or_else(PoisonError::into_inner).0;
        (stage == Stage::Waiting).then_some(pause)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        *lock(&self.handshake.stage) = Stage::Dismissed;
        self.handshake.changed.notify_all();
        // SAFETY: the handler was set on this descriptor. The flag waits for it to return.
        unsafe { (self.remove)(self.event.as_raw_fd(), 1) };
    }
}

unsafe extern "C" fn wait(event: c_int, _: u8, handshake: *mut c_void) {
    // SAFETY: the pause is alive. Its descriptor is readable once, so this is called once.
    let Handshake { stage, changed } = unsafe {
        libc::eventfd_read(event, &mut 0);
        &*handshake.cast()
    };
    let mut stage = lock(stage);
    if *stage == Stage::Called {
        *stage = Stage::Waiting;
        changed.notify_all();
    }
    drop(changed.wait_while(stage, |stage| *stage == Stage::Waiting));
}

fn functions() -> Option<(SetHandler, RemoveHandler)> {
    static FUNCTIONS: OnceLock<Option<(SetHandler, RemoveHandler)>> = OnceLock::new();
    *FUNCTIONS.get_or_init(|| {
        let path = CString::new(ucx_sys::load().ok()?.path().as_os_str().as_bytes()).ok()?;
        // SAFETY: the library is loaded, and every supported release declares the functions so.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let library = ptr::NonNull::new(library)?.as_ptr();
            let symbol = |name: &CStr| libc::dlsym(library, name.as_ptr());
            let set = symbol(c"ucs_async_set_event_handler");
            let remove = symbol(c"ucs_async_remove_handler");
            mem::transmute::<*mut c_void, Option<SetHandler>>(set)
                .zip(mem::transmute::<*mut c_void, Option<RemoveHandler>>(remove))
        }
    })
}
