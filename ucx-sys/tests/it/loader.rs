//! A process loads UCX once, so each case has a process of its own.

use std::ffi::{CStr, c_char, c_uint};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs, ptr};

use support::{TempDir, isolated, native};
use ucx_sys::*;

use crate::common::{self, copies_of, shared_object, signal_handlers};

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Why the only place tried was passed over.
fn only_rejection() -> Rejection {
    let error = load().unwrap_err();
    let attempts: Vec<_> = error.attempts().collect();
    assert_eq!(attempts.len(), 1, "{error}");
    assert!(error.to_string().contains(text(attempts[0].0)), "{error}");
    attempts[0].1.clone()
}

fn assert_unsuitable(because: &str) {
    let why = only_rejection();
    assert!(
        matches!(&why, Rejection::Unsuitable(text) if text.contains(because)),
        "{why:?}"
    );
}

fn fake_ucx(prefix: &Path, minor: u32) {
    let source =
        format!("void ucp_get_version(int *a, int *b, int *c) {{ *a = 1; *b = {minor}; *c = 1; }}");
    shared_object(&prefix.join("lib/libucp.so.0"), &source);
}

#[test]
fn a_context_finds_the_modules_of_one_installation() {
    isolated(&[], || {
        let ucx = load().unwrap();
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES.into(),
            features: UCP_FEATURE_RMA.into(),
            ..Default::default()
        };
        let mut context = ptr::null_mut();
        // SAFETY: the pointers are valid, and the context is not used after its cleanup.
        unsafe {
            assert_eq!(ucx.ucp_init(&params, ptr::null(), &mut context), UCS_OK);
            (ucx.ucp_cleanup)(context);
        }
        for name in ["libucp.", "libuct.", "libucs.", "libucm.", "libuct_cma."] {
            assert_eq!(copies_of(name), 1, "{name}");
        }
    });
}

#[test]
fn newer_functions_are_there_when_the_version_has_them() {
    let ucx = load().unwrap();
    assert_eq!(
        ucx.ucp_memh_pack.is_some(),
        ucx.version() >= Version::new(1, 14, 0)
    );
}

#[test]
fn symbols_stay_out_of_the_global_scope() {
    load().unwrap();
    for name in [c"ucp_init_version", c"ucs_status_string"] {
        // SAFETY: the name is a C string.
        assert!(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.is_null());
    }
}

#[test]
fn loading_leaves_signal_handlers_and_environment_alone() {
    // This makes any version take the signals that 1.13 takes by default.
    isolated(&[("UCX_HANDLE_ERRORS", "bt")], || {
        common::handle_sighup();
        let before = (signal_handlers(), env::vars_os().collect::<Vec<_>>());
        load().unwrap();
        assert_eq!((signal_handlers(), env::vars_os().collect()), before);
    });
}

#[test]
fn a_guard_keeps_a_handler_that_the_program_installs() {
    isolated(&[], || {
        let guard = SignalGuard::new();
        common::handle_sighup();
        let ours = signal_handlers();
        drop(guard);
        assert_eq!(signal_handlers(), ours);
    });
}

#[test]
fn a_log_handler_can_render_its_arguments() {
    static LINE: Mutex<String> = Mutex::new(String::new());
    unsafe extern "C" fn handler(
        _: *const c_char,
        _: c_uint,
        _: *const c_char,
        _: ucs_log_level_t,
        _: *const ucs_log_component_config_t,
        format: *const c_char,
        ap: va_list,
    ) -> ucs_log_func_rc_t {
        let mut line = [0_u8; 64];
        // SAFETY: UCX passes a format with its arguments, and the size is the buffer's.
        unsafe { vsnprintf(line.as_mut_ptr().cast(), line.len(), format, ap) };
        *LINE.lock().unwrap() = CStr::from_bytes_until_nul(&line)
            .unwrap()
            .to_string_lossy()
            .into();
        UCS_LOG_FUNC_RC_STOP
    }
    isolated(&[], || {
        let ucx = load().unwrap();
        let (name, mut config) = (c"test".as_ptr(), ucs_log_component_config_t::default());
        // SAFETY: the arguments fit the format, and the pointers outlive the calls.
        unsafe {
            (ucx.ucs_log_push_handler)(Some(handler));
            ucs_log_dispatch(
                name,
                1,
                name,
                UCS_LOG_LEVEL_WARN,
                &mut config,
                c"%s %d".as_ptr(),
                name,
                7,
            );
        }
        assert_eq!(*LINE.lock().unwrap(), "test 7");
    });
}

#[test]
fn a_prefix_is_the_only_place_searched() {
    let (empty, environment) = (TempDir::new(), common::virtual_environment(&native("ucx")));
    let env = [
        ("UCX_PREFIX", text(empty.path())),
        ("VIRTUAL_ENV", text(environment.path())),
    ];
    isolated(&env, || assert_eq!(only_rejection(), Rejection::Absent));
}

#[test]
fn a_virtual_environment_comes_before_the_place_of_the_build() {
    let environment = common::virtual_environment(&native("ucx"));
    isolated(
        &[
            ("UCX_PREFIX", ""),
            ("VIRTUAL_ENV", text(environment.path())),
        ],
        || {
            assert!(
                load()
                    .unwrap()
                    .path()
                    .starts_with(env::var("VIRTUAL_ENV").unwrap())
            );
        },
    );
}

#[test]
fn a_broken_file_is_passed_over_for_the_next_place() {
    let (broken, environment) = (TempDir::new(), TempDir::new());
    fs::create_dir_all(broken.path().join("libucx/lib")).unwrap();
    fs::write(
        broken.path().join("libucx/lib/libucp.so.0"),
        "not a library",
    )
    .unwrap();
    fake_ucx(environment.path(), 12);
    let first = common::virtual_environment(broken.path());
    let env = [
        ("UCX_PREFIX", ""),
        ("VIRTUAL_ENV", text(first.path())),
        ("CONDA_PREFIX", text(environment.path())),
    ];
    isolated(&env, || {
        let error = load().unwrap_err();
        let reasons: Vec<_> = error.attempts().map(|(_, why)| why).collect();
        assert!(
            matches!(
                reasons[..],
                [Rejection::Unloadable(_), Rejection::Unsuitable(_)]
            ),
            "{error}"
        );
    });
}

#[test]
fn an_old_library_is_refused_by_its_version() {
    let prefix = TempDir::new();
    fake_ucx(prefix.path(), 12);
    isolated(&[("UCX_PREFIX", text(prefix.path()))], || {
        assert_unsuitable("it is UCX 1.12.1")
    });
}

#[test]
fn a_library_that_lacks_a_function_is_refused() {
    let prefix = TempDir::new();
    fake_ucx(prefix.path(), 22);
    isolated(&[("UCX_PREFIX", text(prefix.path()))], || {
        assert_unsuitable("it lacks ")
    });
}

#[test]
fn parts_of_two_installations_are_refused() {
    let (wheel, other) = (native("ucx/libucx"), TempDir::new());
    for name in ["libucs.so.0", "libucm.so.0"] {
        fs::copy(wheel.join("lib").join(name), other.path().join(name)).unwrap();
    }
    isolated(
        &[("UCX_PREFIX", text(&wheel)), ("OTHER", text(other.path()))],
        || {
            let ucs = PathBuf::from(env::var("OTHER").unwrap()).join("libucs.so.0");
            // SAFETY: this is a copy of the real library, and it stays loaded.
            std::mem::forget(unsafe { libloading::Library::new(ucs) }.unwrap());
            assert_unsuitable("another installation");
            support::provokes_row("which belongs to another installation", load().unwrap_err());
        },
    );
}
