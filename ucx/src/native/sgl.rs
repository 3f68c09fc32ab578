//! The put of a scatter-gather list, which is new in UCX 1.22.

use std::ffi::c_void;
use std::{mem, ptr};

use ucx_sys::*;

use super::endpoint::Endpoint;
use super::memory::Rkey;
use super::request::{Local, Posted};
use super::worker::Worker;

/// The arrays of one list, which UCX reads until its request ends.
#[derive(Default)]
pub(crate) struct List {
    starts: Vec<*mut c_void>,
    lengths: Vec<usize>,
    handles: Vec<ucp_mem_h>,
    addresses: Vec<u64>,
    keys: Vec<ucp_rkey_h>,
}

// SAFETY: it holds addresses and handles; using them is unsafe on any thread.
unsafe impl Send for List {}

impl List {
    pub fn clear(&mut self) {
        self.starts.clear();
        self.lengths.clear();
        self.handles.clear();
        self.addresses.clear();
        self.keys.clear();
    }

    /// `local` is contiguous and registered.
    pub fn push(&mut self, local: Local, key: &Rkey, address: u64) {
        self.starts.push(local.start);
        self.lengths.push(local.count);
        self.handles.push(local.handle);
        self.addresses.push(address);
        self.keys.push(key.raw);
    }
}

/// Whether `rc_mlx5` takes lists, which it does only with a vendor's plugin. UCP cannot be asked,
/// and answers a list that no transport takes by failing the whole endpoint.
pub(crate) fn mlx5_takes_lists(ucx: &Library) -> bool {
    if ucx.version().minor < 22 {
        return false;
    }
    // SAFETY: this loads nothing, and the function takes no argument and returns a size.
    unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        let module = libc::dlopen(c"libuct_ib_mlx5.so.0".as_ptr(), flags);
        if module.is_null() {
            return false;
        }
        let name = c"uct_ib_mlx5_ext_max_put_sgl_zcopy_count";
        let most: Option<unsafe extern "C" fn() -> usize> =
            mem::transmute(libc::dlsym(module, name.as_ptr()));
        most.is_some_and(|most| most() > 0)
    }
}

impl Worker {
    /// # Safety
    /// This UCX is 1.22 or later. The list is not empty, its keys cover its ranges, and it stays as
    /// it is, with all that it names, until the request ends.
    pub unsafe fn put_list(&self, endpoint: &Endpoint, token: u64, list: &List) -> Posted {
        let local = ucp_dt_local_sgl_t {
            field_mask: (UCP_DT_LOCAL_SGL_FIELD_BUFFERS
                | UCP_DT_LOCAL_SGL_FIELD_LENGTHS
                | UCP_DT_LOCAL_SGL_FIELD_MEMHS)
                .into(),
            buffers: list.starts.as_ptr(),
            lengths: list.lengths.as_ptr(),
            memhs: list.handles.as_ptr(),
            ..Default::default()
        };
        let remote = ucp_dt_remote_sgl_t {
            field_mask: (UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS
                | UCP_DT_REMOTE_SGL_FIELD_LENGTHS
                | UCP_DT_REMOTE_SGL_FIELD_RKEYS)
                .into(),
            remote_addrs: list.addresses.as_ptr(),
            lengths: list.lengths.as_ptr(),
            rkeys: list.keys.as_ptr(),
        };
        let (mut param, count) = (self.param(None, 0), list.lengths.len());
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE
            | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE
            | UCP_OP_ATTR_FIELD_REMOTE
            | UCP_OP_ATTR_FIELD_REMOTE_COUNT;
        param.datatype = UCP_DATATYPE_SGL.into();
        param.remote_datatype = UCP_DATATYPE_SGL.into();
        param.remote = ptr::from_ref(&remote).cast();
        param.remote_count = count;
        let (local, put) = (ptr::from_ref(&local).cast(), self.ucx.ucp_put_nbx);
        // SAFETY: the caller's promise. UCX copies the two descriptors, and wants no address or key.
        self.post(Some(endpoint), token, || unsafe {
            put(
                endpoint.raw,
                local,
                count,
                u64::MAX,
                ptr::null_mut(),
                &param,
            )
        })
    }
}
