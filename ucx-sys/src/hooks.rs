//! Keeps every copy of UCX in the process informed of unmapped memory.
//!
//! A copy patches `munmap` and its kin as it loads, over the patches of the copy before it, and
//! passes nothing on. The earlier copy's registration cache would then take new memory at a reused
//! address for the old, and an RDMA adapter would read and write the old pages. So each copy gets a
//! handler that tells the one before it.
//!
//! Both sys crates compile this file. If both link the same two copies, an event comes twice.

use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

use crate::object::{Loaded, ucs_copies};

const VM_UNMAPPED: c_int = 1 << 17;
const NO_INSTALL: c_int = 1 << 24;

/// What `ucm_event_t` holds for `VM_UNMAPPED`.
#[repr(C)]
struct Unmapped {
    start: *mut c_void,
    len: usize,
}

type Report = unsafe extern "C" fn(*mut c_void, usize);
type Handler = unsafe extern "C" fn(c_int, *const Unmapped, *mut c_void);

/// The functions of one copy's `ucm/api/ucm.h`.
struct Events {
    set_handler: unsafe extern "C" fn(c_int, c_int, Handler, *mut c_void) -> i8,
    set_external: unsafe extern "C" fn(c_int),
    report: Report,
}

/// Links the copies that have been loaded since the last call to those before them.
pub(crate) fn chain() {
    static LINKED: Mutex<usize> = Mutex::new(1);
    let loaded = ucs_copies();
    if loaded.len() < 2 {
        return;
    }
    // Opening waits for a copy that another thread is still loading.
    let mut copies: Vec<_> = loaded.iter().filter_map(Events::of).collect();
    // Two may be bound to one `libucm`, which would then tell itself without end.
    let mut seen = HashSet::new();
    copies.retain(|copy| seen.insert(copy.report as usize));
    let mut linked = LINKED.lock().unwrap_or_else(PoisonError::into_inner);
    for later in (*linked..copies.len()).rev() {
        copies[later].tell(&copies[later - 1]);
    }
    if *linked < copies.len() {
        // Whatever was unmapped between the loading and now has gone unreported.
        // SAFETY: the range is only compared. Registrations in use last until they are released.
        unsafe { (copies[copies.len() - 1].report)(ptr::null_mut(), isize::MAX as usize) };
        *linked = copies.len();
    }
}

/// Makes every copy of UCX in the process forget what it has cached about these addresses.
///
/// Call it before GPU memory is freed. UCX hears of that only through a module that needs the CUDA
/// runtime library, and otherwise gives peers the old memory's keys for new memory at its address.
#[doc(alias = "ucm_vm_munmap")]
pub fn report_unmapped(start: usize, len: usize) {
    for copy in ucs_copies().iter().filter_map(Events::of) {
        // SAFETY: the range is only compared. Registrations in use last until they are released.
        unsafe { (copy.report)(ptr::without_provenance_mut(start), len) };
    }
}

impl Events {
    fn of(ucs: &Loaded) -> Option<Self> {
        let ucs = ucs.pin()?;
        // SAFETY: every supported release declares the functions so.
        unsafe {
            Some(Self {
                set_handler: ucs.function(c"ucm_set_event_handler").ok()?,
                set_external: ucs.function(c"ucm_set_external_event").ok()?,
                report: ucs.function(c"ucm_vm_munmap").ok()?,
            })
        }
    }

    fn tell(&self, earlier: &Self) {
        let report = earlier.report as *mut c_void;
        // SAFETY: `pass_on` gets the argument that it expects, and no copy is ever unloaded.
        unsafe {
            // This tries the patches out. Only if they work may the earlier copy rely on them, in
            // place of finding its own broken and going without a cache.
            if (self.set_handler)(VM_UNMAPPED, 0, pass_on, report) == 0 {
                (earlier.set_external)(VM_UNMAPPED);
            } else {
                (self.set_handler)(VM_UNMAPPED | NO_INSTALL, 0, pass_on, report);
            }
        }
    }
}

unsafe extern "C" fn pass_on(_: c_int, event: *const Unmapped, report: *mut c_void) {
    // SAFETY: the handler was set for this event alone, with a `Report` as its argument.
    unsafe { mem::transmute::<*mut c_void, Report>(report)((*event).start, (*event).len) }
}
