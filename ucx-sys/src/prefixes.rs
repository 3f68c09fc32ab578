//! Has UCX before 1.17 take a transport's setting by its full name, as its later releases do.
//!
//! It knows `TCP_MAX_IOV` only from the environment, since it leaves out the prefix of a transport's
//! table when a program sets a value. It does use that of a table within another.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::OnceLock;

use crate::bindings::{UCS_ERR_NO_ELEM, ucs_status_t};
use crate::object::{self, Object, file_holding};
use crate::sockets::redirect;

/// A `ucs_config_field_t` of those releases.
type Field = [*const c_void; 10];
const NAME: usize = 0;
const READER: usize = 4;
const ARGUMENT: usize = 9;

struct Parser {
    set: unsafe extern "C" fn(*mut c_void, *const Field, *const c_char, *const c_char) -> i8,
    read_table: unsafe extern "C" fn(),
}

static PARSER: OnceLock<Parser> = OnceLock::new();

/// `ucp` is of a release before 1.17.
pub(crate) fn mend(ucp: &Object) -> Option<()> {
    // SAFETY: those releases declare `set` and the replaced function with these types, and the other
    // addresses are not called.
    unsafe {
        let parser = Parser {
            set: ucp.function(c"ucs_config_parser_set_value").ok()?,
            read_table: ucp.function(c"ucs_config_sscanf_table").ok()?,
        };
        PARSER.set(parser).ok()?;
        let file = file_holding(ucp.function(c"ucp_config_modify").ok()?)?;
        let ucp = object::loaded().into_iter().find(|it| it.file == file)?;
        redirect(&ucp, c"uct_config_modify", modify as *const ())
    }
}

unsafe extern "C" fn modify(
    config: *mut c_void,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    let parser = PARSER.wait();
    // SAFETY: these are UCX's own arguments. In those releases, the two words before a transport's
    // configuration are its table and its prefix. An empty field ends a table.
    unsafe {
        let [table, prefix] = config.cast::<[*const c_void; 2]>().sub(1).read();
        let mut outer: [Field; 2] = [[ptr::null(); 10]; 2];
        outer[0][NAME] = prefix;
        outer[0][READER] = parser.read_table as *const c_void;
        outer[0][ARGUMENT] = table;
        match (parser.set)(config, outer.as_ptr(), name, value) {
            UCS_ERR_NO_ELEM => (parser.set)(config, table.cast(), name, value),
            status => status,
        }
    }
}
