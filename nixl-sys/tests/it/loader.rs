//! A process loads NIXL once, so each case has a process of its own.

use std::ffi::CString;
use std::path::Path;
use std::{env, fs, ptr};

use nixl_sys::*;
use support::{TempDir, isolated, native, old_nixl};

use crate::common::{self, copies_of, shared_object, signal_handlers};

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Why the only place tried was passed over.
fn only_rejection() -> Rejection {
    let error = load().unwrap_err();
    let attempts: Vec<_> = error.attempts().collect();
    assert_eq!(attempts.len(), 1, "{error}");
    attempts[0].1.clone()
}

fn assert_unsuitable(because: &str) {
    let why = only_rejection();
    assert!(
        matches!(&why, Rejection::Unsuitable(text) if text.contains(because)),
        "{why:?}"
    );
}

fn fake_nixl(is_stub: bool) -> TempDir {
    let prefix = TempDir::new();
    let source = format!(
        "_Bool nixl_capi_is_stub(void) {{ return {}; }}",
        u8::from(is_stub)
    );
    shared_object(&prefix.path().join("lib/libnixl_capi.so"), &source);
    prefix
}

fn make_a_ucx_backend() {
    let (mut agent, mut params, mut backend) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: each handle is used between its creation and its destruction.
    unsafe {
        assert_eq!(
            nixl_capi_create_agent(c"test".as_ptr(), &mut agent),
            NIXL_CAPI_SUCCESS
        );
        assert_eq!(nixl_capi_create_params(&mut params), NIXL_CAPI_SUCCESS);
        let status = nixl_capi_create_backend(agent, c"UCX".as_ptr(), params, &mut backend);
        assert_eq!(status, NIXL_CAPI_SUCCESS);
        nixl_capi_destroy_backend(backend);
        nixl_capi_destroy_params(params);
        nixl_capi_destroy_agent(agent);
    }
}

#[test]
fn a_process_with_the_systems_verbs_exits_cleanly_with_infiniband_on() {
    isolated(&[("NIXL_PREFIX", text(&native("nixl")))], || {
        make_a_ucx_backend();
        assert_eq!(copies_of("libuct_ib."), 1);
        assert_eq!(copies_of("libuct_ib_mlx5."), 1);
        // The fault needs the system's verbs libraries, which CI installs.
        if env::var_os("CI").is_some() {
            assert_eq!(copies_of("libibverbs"), 2);
            assert_eq!(copies_of("libnl-route-3"), 2);
        }
    });
}

#[test]
fn a_backend_from_the_free_functions_leaves_signal_handlers_and_environment_alone() {
    isolated(&[("UCX_HANDLE_ERRORS", "bt")], || {
        common::handle_sighup();
        let before = (signal_handlers(), env::vars_os().collect::<Vec<_>>());
        make_a_ucx_backend();
        assert_eq!((signal_handlers(), env::vars_os().collect()), before);
    });
}

#[test]
fn symbols_stay_out_of_the_global_scope() {
    isolated(&[], || {
        make_a_ucx_backend();
        for name in [c"nixl_capi_create_agent", c"ucp_init_version"] {
            // SAFETY: the name is a C string.
            assert!(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.is_null());
        }
    });
}

#[test]
fn nixls_own_ucx_may_be_in_the_global_scope() {
    let files = fs::read_dir(native("nixl/nixl_cu12.libs")).unwrap();
    let mut files = files.map(|entry| entry.unwrap().path());
    let own = files.find(|file| text(file).contains("/libucp-")).unwrap();
    let prefix = native("nixl");
    let env = [("UCP", text(&own)), ("NIXL_PREFIX", text(&prefix))];
    isolated(&env, || {
        let file = CString::new(env::var("UCP").unwrap()).unwrap();
        // SAFETY: the name is a C string, and the library is UCX.
        let ucp = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        assert!(!ucp.is_null());
        make_a_ucx_backend();
    });
}

#[test]
fn a_prefix_is_the_only_place_searched() {
    let (empty, environment) = (TempDir::new(), common::virtual_environment(&native("nixl")));
    let env = [
        ("NIXL_PREFIX", text(empty.path())),
        ("VIRTUAL_ENV", text(environment.path())),
    ];
    isolated(&env, || assert_eq!(only_rejection(), Rejection::Absent));
}

#[test]
fn a_wheel_in_a_virtual_environment_is_found_with_its_version() {
    let environment = common::virtual_environment(&native("nixl"));
    isolated(
        &[
            ("NIXL_PREFIX", ""),
            ("VIRTUAL_ENV", text(environment.path())),
        ],
        || {
            let nixl = load().unwrap();
            assert!(nixl.path().starts_with(env::var("VIRTUAL_ENV").unwrap()));
            assert_eq!(nixl.version(), Some(Version::new(1, 5, 1)));
        },
    );
}

#[test]
fn a_library_that_lacks_a_function_of_the_oldest_nixl_is_refused() {
    let prefix = fake_nixl(false);
    isolated(&[("NIXL_PREFIX", text(prefix.path()))], || {
        assert_unsuitable("1.0.1 or later")
    });
}

#[test]
fn a_stub_is_refused() {
    let prefix = fake_nixl(true);
    isolated(&[("NIXL_PREFIX", text(prefix.path()))], || {
        assert_unsuitable("stub");
        support::provokes_row(
            "it is NVIDIA's stub, whose functions abort",
            load().unwrap_err(),
        );
    });
}

#[test]
fn with_no_nixl_a_free_function_gives_an_error_and_says_why() {
    let empty = TempDir::new();
    let mut child = support::peer("caller", &[("NIXL_PREFIX", text(empty.path()))], |_| {
        // SAFETY: the pointer is valid.
        unsafe {
            assert!(nixl_capi_is_stub());
            let status = nixl_capi_create_params(&mut ptr::null_mut());
            assert_eq!(status, NIXL_CAPI_ERROR_INVALID_STATE);
        }
    });
    let cause = child.wait_for_line("cannot call nixl_capi_create_params: cannot load NIXL");
    assert!(cause.contains(text(empty.path())), "{cause}");
    child.join();
}

#[test]
fn a_library_that_states_too_old_a_version_is_refused() {
    let prefix = fake_nixl(false);
    let folder = prefix.path().join("lib/pkgconfig");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("nixl.pc"), "Version: 0.10.1\n").unwrap();
    isolated(&[("NIXL_PREFIX", text(prefix.path()))], || {
        assert_unsuitable("it is NIXL 0.10.1; 1.0.1 or later");
        support::provokes_row("or later is needed", load().unwrap_err());
    });
}

#[test]
fn an_earlier_nixl_loads_without_the_functions_of_1_5() {
    let Some(old) = old_nixl() else { return };
    isolated(&[("NIXL_PREFIX", text(&old))], || {
        assert!(load().unwrap().nixl_capi_create_remote_dlist.is_none());
        // SAFETY: the pointer is valid.
        let status =
            unsafe { nixl_capi_create_remote_dlist(NIXL_CAPI_MEM_DRAM, &mut ptr::null_mut()) };
        assert_eq!(status, NIXL_CAPI_ERROR_INVALID_STATE);
        make_a_ucx_backend();
    });
}

fn beside(core: &Path, prefix: &str, body: fn()) {
    isolated(&[("CORE", text(core)), ("NIXL_PREFIX", prefix)], body);
}

/// Loads the C++ library without the C API, as importing the wheel in Python does.
fn load_the_core() {
    let file = CString::new(env::var("CORE").unwrap()).unwrap();
    // SAFETY: the name is a C string, and the library is NIXL or a test's empty one.
    assert!(!unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW) }.is_null());
}

const CORE: &str = ".nixl_cu12.mesonpy.libs/libnixl.so";

#[test]
fn a_nixl_that_the_process_has_loaded_is_the_one_used() {
    let Some(old) = old_nixl() else { return };
    for prefix in ["", text(&old)] {
        beside(&old.join(CORE), prefix, || {
            load_the_core();
            assert!(load().unwrap().version().unwrap() < Version::new(1, 5, 0));
            make_a_ucx_backend();
            assert_eq!(copies_of("libnixl.so"), 1);
        });
    }
}

#[test]
fn a_prefix_that_names_another_nixl_than_the_loaded_one_is_a_clash() {
    let Some(old) = old_nixl() else { return };
    beside(&old.join(CORE), text(&native("nixl")), || {
        load_the_core();
        assert_unsuitable("already loaded NIXL 1.3.2 from");
        support::provokes_row("this process has already loaded", load().unwrap_err());
        assert_eq!(copies_of("libnixl_capi"), 0);
    });
}

#[test]
fn a_loaded_nixl_with_no_c_api_is_a_clash() {
    let folder = TempDir::new();
    let core = folder.path().join("libnixl.so");
    shared_object(&core, "int nothing;");
    beside(&core, "", || {
        load_the_core();
        assert_unsuitable("already loaded NIXL from there, and it has no libnixl_capi.so");
    });
}
