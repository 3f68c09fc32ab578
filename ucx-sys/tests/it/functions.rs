//! The free functions, called as through an `extern "C"` block.

use std::ffi::CStr;
use std::os::unix::process::ExitStatusExt;
use std::ptr;

use support::{TempDir, isolated};
use ucx_sys::*;

#[test]
fn the_first_call_loads_ucx() {
    isolated(&[], || {
        let get: unsafe extern "C" fn(*mut u32, *mut u32, *mut u32) = ucp_get_version;
        let mut version = Version::new(0, 0, 0);
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES.into(),
            features: UCP_FEATURE_RMA.into(),
            ..Default::default()
        };
        let (mut context, mut worker) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are valid, and each handle is used before its destruction.
        unsafe {
            get(&mut version.major, &mut version.minor, &mut version.patch);
            assert_eq!(ucp_init(&params, ptr::null(), &mut context), UCS_OK);
            let status = ucp_worker_create(context, &Default::default(), &mut worker);
            assert_eq!(CStr::from_ptr(ucs_status_string(status)), c"Success");
            ucp_worker_destroy(worker);
            ucp_cleanup(context);
        }
        assert_eq!(version, load().unwrap().version());
    });
}

#[test]
fn a_function_that_this_ucx_lacks_is_unsupported() {
    let mut attributes = ucp_datatype_attr_t {
        field_mask: UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE.into(),
        ..Default::default()
    };
    // SAFETY: the pointer is valid.
    let status = unsafe { ucp_dt_query(ucp_dt_make_contig(24), &mut attributes) };
    match load().unwrap().ucp_dt_query {
        Some(_) => assert_eq!((status, attributes.packed_size), (UCS_OK, 24)),
        None => assert_eq!(status, UCS_ERR_UNSUPPORTED),
    }
}

#[test]
fn with_no_ucx_a_status_is_an_error_and_any_other_call_aborts_with_the_cause() {
    let empty = TempDir::new();
    let env = [("UCX_PREFIX", empty.path().to_str().unwrap())];
    let mut child = support::peer("caller", &env, |_| {
        // SAFETY: with no library, nothing reads the arguments.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            let status = ucp_init(ptr::null(), ptr::null(), ptr::null_mut());
            assert_eq!(status, UCS_ERR_UNSUPPORTED);
            let request = ucp_worker_flush_nbx(ptr::null_mut(), ptr::null());
            assert_eq!(UCS_PTR_STATUS(request), UCS_ERR_UNSUPPORTED);
            ucp_get_version_string();
        }
    });
    let cause = child.wait_for_line("cannot call ucp_get_version_string: cannot load UCX");
    assert!(cause.contains(env[0].1), "{cause}");
    assert_eq!(child.wait().signal(), Some(libc::SIGABRT));
}
