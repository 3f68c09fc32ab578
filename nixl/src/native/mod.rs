//! The only layer that calls NIXL.
//!
//! The engine's lock serialises every call but a [`Query`], and no thread of NIXL's drives the first
//! UCX worker, so its callbacks run only inside a call of ours.

mod agent;
mod lists;
mod request;

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::{env, ptr};

use memory::NativeStatus::Nixl;
use memory::engine::config::{environment, is_harmless};
use memory::{Error, ErrorKind, Result};
use nixl_sys as sys;

pub(crate) use agent::{Agent, Handles, Query};
pub(crate) use lists::{Answer, Desc, List, NotifMap, Options};
pub(crate) use request::{Direction, Request, Status, View};
pub(crate) use sys::{Endpoint, PoolEndpoint, PoolFlush, WorkerFlush};

pub(crate) type Lib = &'static sys::Library;

pub(crate) fn load() -> Result<Lib> {
    memory::engine::before_device_free(sys::report_unmapped);
    sys::load().map_err(|error| Error::new(ErrorKind::LibraryMissing, error.to_string()))
}

/// Calls a C function that returns a status, and names it in the error. A `?` follows the name of
/// one that NIXL lacks before 1.5.
macro_rules! call {
    ($lib:ident.$function:ident?($($argument:expr),* $(,)?)) => {
        match $lib.$function {
            Some(function) => $crate::native::check(function($($argument),*), stringify!($function)),
            None => Err($crate::native::too_old($lib, stringify!($function))),
        }
    };
    ($lib:ident.$function:ident($($argument:expr),* $(,)?)) => {
        $crate::native::check(($lib.$function)($($argument),*), stringify!($function))
    };
}

/// Calls a C function whose last parameter receives its result.
macro_rules! fetch {
    ($lib:ident.$function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = Default::default();
        $crate::native::check(($lib.$function)($($argument,)* &mut result), stringify!($function))
            .map(|()| result)
    }};
}

use {call, fetch};

#[inline]
fn check(status: sys::nixl_capi_status_t, function: &str) -> Result<()> {
    if status == sys::NIXL_CAPI_SUCCESS {
        Ok(())
    } else {
        Err(failure(status, function))
    }
}

#[cold]
fn failure(status: sys::nixl_capi_status_t, function: &str) -> Error {
    let (kind, cause) = match status {
        sys::NIXL_CAPI_ERROR_INVALID_PARAM => (ErrorKind::InvalidInput, "an invalid parameter"),
        sys::NIXL_CAPI_ERROR_NOT_FOUND => (ErrorKind::NotFound, "no such agent, memory or backend"),
        sys::NIXL_CAPI_ERROR_NO_TELEMETRY => (ErrorKind::Unsupported, "that telemetry is off"),
        _ => (ErrorKind::Native, "a backend error; its log has the cause"),
    };
    Error::new(kind, format!("{function} reported {cause}")).with_status(Nixl(status))
}

/// Names NIXL's own settings, if it has any, in an error that they can cause. Its C API drops the
/// exception that says which it could not use.
pub(crate) fn blame(error: Error) -> Error {
    let variables = environment("NIXL_");
    let named = variables.iter().filter(|(name, _)| !is_harmless(name));
    let mut settings = Vec::from_iter(named.map(|(name, value)| format!("NIXL_{name}={value}")));
    if !variables.contains_key("CONFIG_FILE") {
        let own = env::var_os("HOME").map(|home| PathBuf::from(home).join(".nixl.cfg"));
        let mut files = own.into_iter().chain(["/etc/nixl.cfg".into()]);
        let file = files.find(|file| file.exists());
        settings.extend(file.map(|file| format!("the file {}", file.display())));
    }
    match (settings.join(", "), error.status()) {
        (settings, _) if settings.is_empty() => error,
        (settings, None) => error.context(format_args!("with {settings}")),
        (settings, Some(status)) => {
            let text = format!("NIXL does not start with {settings}, and gives no cause");
            Error::new(ErrorKind::InvalidInput, text).with_status(status)
        }
    }
}

#[cold]
fn too_old(lib: Lib, function: &str) -> Error {
    let message = format!("{lib} lacks {function}: this needs NIXL 1.5 or later");
    Error::new(ErrorKind::Unsupported, message)
}

pub(crate) fn c_string(text: &str) -> Result<CString> {
    CString::new(text)
        .map_err(|_| Error::new(ErrorKind::InvalidInput, format!("{text:?} has a NUL byte")))
}

/// # Safety
///
/// `text` points to a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

fn raw(options: Option<&Options>) -> sys::nixl_capi_opt_args_t {
    options.map_or(ptr::null_mut(), |options| options.raw)
}
