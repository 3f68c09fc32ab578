//! Puts of scatter-gather lists. No transport here takes them, so the endpoint is made to look as
//! if it did, and a stand-in for `ucp_put_nbx` turns each list into real puts.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory::{Access, ErrorKind, Layout, Pool, Wait};
use support::pattern;
use ucx_sys::*;

use super::{BLOCK, BLOCKS, Rig};
use crate::{Endpoint, Path, RemoteBlocks};

static ELEMENTS: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" fn put_each(
    endpoint: ucp_ep_h,
    local: *const c_void,
    count: usize,
    address: u64,
    key: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let ucx = load().unwrap();
    // SAFETY: these are the arguments of a put of a list, whose buffers outlive the flush after it.
    unsafe {
        assert_eq!((address, key), (u64::MAX, ptr::null_mut()));
        assert_eq!((*param).remote_count, count);
        let local = &*local.cast::<ucp_dt_local_sgl_t>();
        let remote = &*(*param).remote.cast::<ucp_dt_remote_sgl_t>();
        for index in 0..count {
            assert!(!local.memhs.add(index).read().is_null());
            let (start, len) = (*local.buffers.add(index), *local.lengths.add(index));
            let (address, key) = (*remote.remote_addrs.add(index), *remote.rkeys.add(index));
            let request =
                (ucx.ucp_put_nbx)(endpoint, start, len, address, key, &Default::default());
            if UCS_PTR_IS_PTR(request) {
                (ucx.ucp_request_free)(request);
            }
        }
    }
    ELEMENTS.fetch_add(count, SeqCst);
    ptr::null_mut()
}

/// The loaded library, with [`put_each`] as its put.
fn stand_in() -> &'static Library {
    let real = load().unwrap();
    let offset = ptr::from_ref(&real.ucp_put_nbx).addr() - ptr::from_ref(real).addr();
    // SAFETY: the copy is never dropped, and the field at that offset has the function's type.
    unsafe {
        let copy = Box::into_raw(Box::new(ptr::read(real)));
        copy.byte_add(offset)
            .cast::<*const ()>()
            .write(put_each as *const ());
        &*copy
    }
}

fn open_as(rig: &Rig, transport: &str) -> (Endpoint, RemoteBlocks) {
    let (endpoint, blocks) = rig.open(Path::Native);
    let mut state = rig.reader.lock();
    state.settings.put_lists = true;
    state.connections[endpoint.connection].lanes =
        crate::engine::Lanes::new(vec![(transport.into(), "lo".into())]);
    drop(state);
    (endpoint, blocks)
}

fn lease(rig: &Rig) -> memory::Lease {
    let pool = Pool::new(Layout::paged(BLOCKS, BLOCK)).unwrap();
    let mut lease = pool.lease_all().unwrap();
    lease.write(0, &pattern::bytes(2, BLOCKS * BLOCK)).unwrap();
    // The worker keeps the registration for the rest of the test.
    let shared = &rig.reader.handle.shared;
    shared.register(memory::engine::raw_pool(&pool)).unwrap();
    lease
}

#[test]
fn a_scattered_put_is_one_list_and_a_get_never_is() {
    let rig = Rig::new(Access::ReadWrite);
    let (endpoint, blocks) = open_as(&rig, "rc_mlx5");
    rig.reader.lock().native.as_mut().unwrap().ucx = stand_in();
    let mut lease = endpoint.put(lease(&rig), blocks.clone()).wait().unwrap();
    lease.fill(0);
    pattern::check(2, &endpoint.get(lease, blocks).wait().unwrap().to_vec());
    assert_eq!(ELEMENTS.load(SeqCst), BLOCKS);
}

#[test]
fn other_transports_get_no_list() {
    let rig = Rig::new(Access::ReadWrite);
    let (endpoint, blocks) = open_as(&rig, "tcp");
    endpoint.put(lease(&rig), blocks.clone()).wait().unwrap();
    let get = endpoint.get(vec![0; BLOCKS * BLOCK], blocks);
    pattern::check(2, &get.wait().unwrap());
}

/// The real UCX finds the list well formed, has no transport for it, and calls it `CANCELED`.
#[test]
fn a_failed_list_reports_the_endpoints_error() {
    let rig = Rig::new(Access::ReadWrite);
    let (endpoint, blocks) = open_as(&rig, "rc_mlx5");
    let failure = endpoint.put(lease(&rig), blocks).wait().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::PeerLost);
    assert_eq!(failure.to_string(), endpoint.error().unwrap().to_string());
    assert!(failure.buffer().wait().is_some());
}
