//! Takes the place of NIXL's error handler on the endpoints of its thread pool.
//!
//! NIXL does not say when one of those has failed. And if it knows of that while it loads a key, it
//! destroys all the peer's keys, under the threads that use them. So it is told only at the end.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

const FIELD_ERR_HANDLER: u64 = 1 << 2;

type Handler = unsafe extern "C" fn(*mut c_void, *mut c_void, i8);

/// The start of a `ucp_ep_params_t`.
#[repr(C)]
struct Parameters {
    field_mask: u64,
    address: *const c_void,
    error_mode: c_int,
    handler: Option<Handler>,
    argument: *mut c_void,
}

#[derive(Debug)]
pub(crate) struct ErrorWatch {
    id: usize,
    /// NIXL's own.
    handler: Handler,
    argument: *mut c_void,
}

impl ErrorWatch {
    /// # Safety
    ///
    /// `parameters` is a `ucp_ep_params_t` that may be changed.
    pub(crate) unsafe fn install(parameters: *mut c_void) -> Option<Self> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let (parameters, id) = (
            parameters.cast::<Parameters>(),
            NEXT_ID.fetch_add(1, Relaxed),
        );
        // SAFETY: the caller's promise, and the mask says that the handler is set.
        unsafe {
            if (*parameters).field_mask & FIELD_ERR_HANDLER == 0 {
                return None;
            }
            let handler = mem::replace((*parameters).handler.as_mut()?, on_error);
            let argument =
                (&raw mut (*parameters).argument).replace(ptr::without_provenance_mut(id));
            statuses().insert(id, 0);
            Some(Self {
                id,
                handler,
                argument,
            })
        }
    }

    pub(crate) fn failure(&self) -> Option<i8> {
        statuses()
            .get(&self.id)
            .copied()
            .filter(|&status| status != 0)
    }

    /// # Safety
    ///
    /// `endpoint` is the watched one, and NIXL still has it.
    pub(crate) unsafe fn pass_on(self, endpoint: *mut c_void) {
        if let Some(status) = self.failure() {
            // SAFETY: this is the call that UCX would have made.
            unsafe { (self.handler)(self.argument, endpoint, status) }
        }
    }
}

impl Drop for ErrorWatch {
    fn drop(&mut self) {
        statuses().remove(&self.id);
    }
}

/// The handler finds its watch by number, since it may be called after that has been dropped.
fn statuses() -> MutexGuard<'static, BTreeMap<usize, i8>> {
    static STATUSES: Mutex<BTreeMap<usize, i8>> = Mutex::new(BTreeMap::new());
    STATUSES.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn on_error(id: *mut c_void, _: *mut c_void, status: i8) {
    statuses().entry(id.addr()).and_modify(|it| *it = status);
}
