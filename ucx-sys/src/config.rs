//! Asks a copy of UCX what its configuration files set, and why it will not start.
//!
//! Both sys crates compile this file, each for its own copy.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::Once;

use crate::library::Library;

/// Values of `ucs_log_level_t` and of `ucs_log_func_rc_t`.
const WARNING: c_uint = 2;
const CONTINUE: c_uint = 1;
const MAX_COMPLAINTS: usize = 8;

thread_local!(static COMPLAINTS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) });

/// A `ucs_config_field_t` with no default, and the empty one that ends a table. The size of a field
/// differs between releases, but not its start.
#[repr(C)]
struct Table {
    name: *const c_char,
    default_doc_and_offset: [usize; 3],
    read: unsafe extern "C" fn(*const c_char, *mut Option<String>, *const c_void) -> c_int,
    write_and_clone: [usize; 2],
    release: extern "C" fn(*mut c_void, *const c_void),
    rest: [usize; 24],
}

/// `ucs_config_parser_fill_opts`, before 1.15 and since.
type FillFromTable =
    unsafe extern "C" fn(*mut Option<String>, &Table, *const c_char, *const c_char, c_int) -> i8;
type FillFromEntry =
    unsafe extern "C" fn(*mut Option<String>, *mut *const Table, *const c_char, c_int) -> i8;

type LogHandler = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    c_uint,
    *const c_void,
    *const c_char,
    *mut c_void,
) -> c_uint;

unsafe extern "C" {
    fn vsnprintf(text: *mut c_char, size: usize, format: *const c_char, list: *mut c_void)
    -> c_int;
}

impl Library {
    /// The text that UCX finds for `UCX_{name}`, in the environment or in any `ucx.conf`.
    #[doc(hidden)]
    pub fn ucx_variable(&self, name: &'static str) -> Option<String> {
        let (ucx, name) = (self.ucx()?, CString::new(name).ok()?);
        let table = Table {
            name: name.as_ptr(),
            default_doc_and_offset: [0; 3],
            read,
            write_and_clone: [0; 2],
            release,
            rest: [0; 24],
        };
        let (fill, prefix, mut text) = (c"ucs_config_parser_fill_opts", c"UCX_".as_ptr(), None);
        // SAFETY: these are the function's types in those releases. It only calls `release` and
        // `read`, and sets a flag in the entry, whose third word is the table.
        unsafe {
            if ucx.ucx_version().ok()?.minor < 15 {
                let fill: FillFromTable = ucx.function(fill).ok()?;
                fill(&mut text, &table, prefix, ptr::null(), 0);
            } else {
                let (fill, mut entry) =
                    (ucx.function::<FillFromEntry>(fill).ok()?, [ptr::null(); 8]);
                entry[2] = &raw const table;
                fill(&mut text, entry.as_mut_ptr(), prefix, 0);
            }
        }
        text
    }

    /// Runs `call`, and returns the first errors and warnings that UCX logs on this thread meanwhile.
    /// They still go to its log.
    #[doc(hidden)]
    pub fn ucx_complaints<T>(&self, call: impl FnOnce() -> T) -> (T, Vec<String>) {
        if let Some(ucx) = self.ucx() {
            static PUSHED: Once = Once::new();
            // SAFETY: every release declares the function so, and the handler is never unloaded.
            PUSHED.call_once(|| unsafe {
                let push =
                    ucx.function::<unsafe extern "C" fn(LogHandler)>(c"ucs_log_push_handler");
                _ = push.map(|push| push(note));
            });
        }
        _ = COMPLAINTS.try_with(|it| it.replace(Some(Vec::new())));
        let result = call();
        let complaints = COMPLAINTS.try_with(RefCell::take).ok().flatten();
        (result, complaints.unwrap_or_default())
    }
}

unsafe extern "C" fn read(text: *const c_char, to: *mut Option<String>, _: *const c_void) -> c_int {
    // SAFETY: UCX passes a C string, and the variable that `ucx_variable` gave it.
    unsafe { *to = Some(CStr::from_ptr(text).to_string_lossy().into_owned()) };
    1
}

extern "C" fn release(_: *mut c_void, _: *const c_void) {}

unsafe extern "C" fn note(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: c_uint,
    _component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_uint {
    if level > WARNING {
        return CONTINUE;
    }
    _ = COMPLAINTS.try_with(|complaints| {
        let Some(complaints) = &mut *complaints.borrow_mut() else {
            return;
        };
        let mut text = [0; 512];
        // SAFETY: UCX passes each handler the format's arguments afresh, and `text` ends in a NUL.
        let text = unsafe {
            vsnprintf(text.as_mut_ptr(), text.len() - 1, format, arguments);
            CStr::from_ptr(text.as_ptr()).to_string_lossy()
        };
        let line = text.lines().next().unwrap_or_default().trim().to_owned();
        if complaints.len() < MAX_COMPLAINTS && !complaints.contains(&line) {
            complaints.push(line);
        }
    });
    CONTINUE
}
