//! What each crate's [`Library`] has in the same form, and the capture of what UCX prints.
//!
//! Both sys crates compile this file.

use std::ffi::CStr;
use std::ops::Deref;
use std::path::Path;
use std::{fmt, ptr};

use crate::bindings::Functions;
use crate::library::Library;

impl Library {
    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Deref for Library {
    type Target = Functions;

    #[inline]
    fn deref(&self) -> &Functions {
        &self.functions
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Library")
            .field("path", &self.path)
            .field("version", &self.version())
            .finish_non_exhaustive()
    }
}

/// What `print` writes to a C stream.
#[doc(hidden)]
pub fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let (mut text, mut len) = (ptr::null_mut(), 0);
    // SAFETY: both variables outlive the stream, and closing it leaves a C string to be freed.
    unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut len);
        if !stream.is_null() {
            print(stream);
            libc::fclose(stream);
        }
        let owned = (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        libc::free(text.cast());
        owned.unwrap_or_default()
    }
}
