//! Sends UCX's log to `tracing`, under the target `ucx::native`.

use std::env;
use std::ffi::{CStr, c_char, c_uint};
use std::panic::catch_unwind;
use std::sync::Once;

use ucx_sys::*;

pub(super) fn install(ucx: &Library) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handler has the declared type and lives as long as the process.
        unsafe { (ucx.ucs_log_push_handler)(Some(forward)) };
        // UCX would take this variable of ours for a misspelt setting.
        let is_set = |name| env::var_os(name).is_some();
        if is_set("UCX_PREFIX") && !is_set("UCX_WARN_UNUSED_ENV_VARS") {
            let name = c"WARN_UNUSED_ENV_VARS";
            // SAFETY: both are C strings, and no context exists yet to read the option.
            unsafe { (ucx.ucs_global_opts_set_value)(name.as_ptr(), c"n".as_ptr()) };
        }
    });
}

unsafe extern "C" fn forward(
    file: *const c_char,
    line: c_uint,
    _function: *const c_char,
    level: ucs_log_level_t,
    _component: *const ucs_log_component_config_t,
    format: *const c_char,
    arguments: va_list,
) -> ucs_log_func_rc_t {
    // UCX keeps what precedes an abort, and what `UCX_LOG_LEVEL` or `UCX_PROTO_INFO` asked a program
    // with no subscriber to print.
    let asked_for = level > UCS_LOG_LEVEL_WARN && !tracing::dispatcher::has_been_set();
    if level == UCS_LOG_LEVEL_FATAL || level >= UCS_LOG_LEVEL_LAST || asked_for {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    let mut text = [0; 1024];
    // SAFETY: UCX passes a file name and a format with its arguments, and `text` ends in a NUL.
    let (file, text) = unsafe {
        vsnprintf(text.as_mut_ptr(), text.len() - 1, format, arguments);
        (CStr::from_ptr(file), CStr::from_ptr(text.as_ptr()))
    };
    // A subscriber is user code, and must not unwind into C.
    let _ = catch_unwind(|| {
        let (file, text) = (file.to_string_lossy(), text.to_string_lossy());
        let file = file.rsplit('/').next();
        macro_rules! emit {
            ($level:ident) => {
                tracing::$level!(target: "ucx::native", file, line, "{text}")
            };
        }
        match level {
            UCS_LOG_LEVEL_ERROR => emit!(error),
            UCS_LOG_LEVEL_WARN => emit!(warn),
            UCS_LOG_LEVEL_DIAG | UCS_LOG_LEVEL_INFO => emit!(info),
            UCS_LOG_LEVEL_DEBUG => emit!(debug),
            _ => emit!(trace),
        }
    });
    UCS_LOG_FUNC_RC_STOP
}
