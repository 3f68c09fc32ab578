//! Sends UCX's log to `tracing`, under the target `ucx::native`.
//!
//! UCX logs with its own locks and ours held, and a subscriber may call a worker. So the lines are
//! queued, and emitted by the next thread that leaves a worker's lock or a builder.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_uint};
use std::io::{self, Write};
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, Once};
use std::{env, mem};

use memory::engine::lock;
use ucx_sys::*;

/// The most lines that wait. UCX prints any more itself.
const BACKLOG: usize = 1 << 16;

static LINES: Mutex<Vec<Line>> = Mutex::new(Vec::new());
static PENDING: AtomicBool = AtomicBool::new(false);

struct Line {
    level: ucs_log_level_t,
    file: String,
    line: c_uint,
    text: String,
}

/// Emits what UCX has logged when it is dropped, which must be with no lock held.
pub(crate) struct FlushOnDrop;

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        flush();
    }
}

#[inline(always)]
pub(crate) fn is_pending() -> bool {
    PENDING.load(Relaxed)
}

/// Emits the queued lines. Call it with no lock held.
pub(crate) fn flush() {
    thread_local!(static FLUSHING: Cell<bool> = const { Cell::new(false) });
    // A subscriber that calls a worker comes back here.
    if FLUSHING.replace(true) {
        return;
    }
    for line in take_lines() {
        // A subscriber is user code, and its panic has been reported.
        let _ = catch_unwind(|| line.emit());
    }
    FLUSHING.set(false);
}

fn take_lines() -> Vec<Line> {
    let mut lines = lock(&LINES);
    PENDING.store(false, Relaxed);
    mem::take(&mut lines)
}

impl Line {
    fn emit(self) {
        let file = self.file.rsplit('/').next();
        macro_rules! emit {
            ($level:ident) => {
                tracing::$level!(target: "ucx::native", file, line = self.line, "{}", self.text)
            };
        }
        match self.level {
            UCS_LOG_LEVEL_ERROR => emit!(error),
            UCS_LOG_LEVEL_WARN => emit!(warn),
            UCS_LOG_LEVEL_DIAG | UCS_LOG_LEVEL_INFO => emit!(info),
            UCS_LOG_LEVEL_DEBUG => emit!(debug),
            _ => emit!(trace),
        }
    }
}

pub(super) fn install(ucx: &Library) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handler has the declared type and lives as long as the process.
        unsafe { (ucx.ucs_log_push_handler)(Some(forward)) };
        // UCX would take this variable of ours for a misspelt setting.
        if env::var_os("UCX_PREFIX").is_some() && ucx.ucx_variable("WARN_UNUSED_ENV_VARS").is_none()
        {
            let name = c"WARN_UNUSED_ENV_VARS";
            // SAFETY: both are C strings, and no context exists yet to read the option.
            unsafe { (ucx.ucs_global_opts_set_value)(name.as_ptr(), c"n".as_ptr()) };
        }
    });
}

thread_local!(static MUTED: Cell<bool> = const { Cell::new(false) });

/// Makes a call that is expected to fail at times, and drops what UCX logs on this thread meanwhile.
pub(super) fn muted<T>(call: impl FnOnce() -> T) -> T {
    MUTED.set(true);
    let result = call();
    MUTED.set(false);
    result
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
    if level == UCS_LOG_LEVEL_FATAL {
        for Line { text, .. } in take_lines() {
            let _ = writeln!(io::stderr(), "UCX: {text}");
        }
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    if level >= UCS_LOG_LEVEL_LAST || asked_for || lock(&LINES).len() >= BACKLOG {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    if MUTED.get() {
        return UCS_LOG_FUNC_RC_STOP;
    }
    let mut text = [0; 1024];
    // SAFETY: UCX passes a file name and a format with its arguments, and `text` ends in a NUL.
    let (file, text) = unsafe {
        vsnprintf(text.as_mut_ptr(), text.len() - 1, format, arguments);
        (CStr::from_ptr(file), CStr::from_ptr(text.as_ptr()))
    };
    let [file, text] = [file, text].map(|each| each.to_string_lossy().into_owned());
    let mut lines = lock(&LINES);
    lines.push(Line {
        level,
        file,
        line,
        text,
    });
    PENDING.store(true, Relaxed);
    UCS_LOG_FUNC_RC_STOP
}
