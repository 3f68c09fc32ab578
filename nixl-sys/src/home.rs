//! Hides from NIXL a `HOME` that the process may not search.
//!
//! NIXL looks there for `.nixl.cfg`, and makes no agent if it cannot tell whether there is one.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use crate::object;
use crate::sockets::redirect;

pub(crate) fn mend() {
    for part in object::loaded().iter().filter(|it| it.is_named("libnixl")) {
        // SAFETY: the replacement has the function's type.
        unsafe { redirect(part, c"getenv", getenv as *const ()) };
    }
}

unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: NIXL passes a C string, and the result is null or another.
    unsafe {
        let value = libc::getenv(name);
        if value.is_null() || CStr::from_ptr(name) != c"HOME" {
            return value;
        }
        let home = Path::new(OsStr::from_bytes(CStr::from_ptr(value).to_bytes()));
        (home.join(".nixl.cfg").try_exists()).map_or(ptr::null_mut(), |_| value)
    }
}
