//! NIXL through its C API, with nothing of ours in between: the benchmark's peer.

use std::ffi::{CString, c_char};
use std::{ptr, slice};

use memory::cuda::engine::{Bound, bind};
use memory::{Device, Exposed, Pool};
use nixl_sys::*;

use crate::harness::gpu;

/// An agent with one device pool. It is never destroyed.
pub struct PlainAgent {
    lib: &'static Library,
    agent: nixl_capi_agent_t,
    notifications: nixl_capi_notif_map_t,
    peer: *mut c_char,
    pub base: usize,
    _context: Bound,
}

/// A request that has been made and not yet posted.
pub struct Request<'a>(&'a PlainAgent, nixl_capi_xfer_req_t);

macro_rules! call {
    ($lib:expr, $function:ident($($argument:expr),*)) => {{
        // SAFETY: every handle is live, and every pointer is to a live value of the right type.
        let status = unsafe { ($lib.$function)($($argument),*) };
        assert!(status >= NIXL_CAPI_SUCCESS, "{}: {status}", stringify!($function));
        status
    }};
}

impl PlainAgent {
    /// The pool must outlive the agent's transfers.
    pub fn new(name: &str, pool: &Pool<Exposed, Device>) -> Self {
        let (lib, name, _context) = (
            load().unwrap(),
            CString::new(name).unwrap(),
            bind(&gpu()).unwrap(),
        );
        let config = nixl_capi_agent_config_t {
            num_workers: 1,
            ..Default::default()
        };
        let (mut agent, mut kinds, mut parameters) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let (mut backend, mut list, mut notifications) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let (ucx, region) = (c"UCX".as_ptr(), pool.as_raw().next().unwrap());
        let base = region.addr().get();
        call!(
            lib,
            nixl_capi_create_configured_agent(name.as_ptr(), &config, &mut agent)
        );
        call!(
            lib,
            nixl_capi_get_plugin_params(agent, ucx, &mut kinds, &mut parameters)
        );
        call!(
            lib,
            nixl_capi_create_backend(agent, ucx, parameters, &mut backend)
        );
        call!(
            lib,
            nixl_capi_create_reg_dlist(NIXL_CAPI_MEM_VRAM, &mut list)
        );
        call!(
            lib,
            nixl_capi_reg_dlist_add_desc(list, base, region.len(), 0, ptr::null(), 0)
        );
        call!(lib, nixl_capi_register_mem(agent, list, ptr::null_mut()));
        call!(lib, nixl_capi_create_notif_map(&mut notifications));
        Self {
            lib,
            agent,
            notifications,
            peer: ptr::null_mut(),
            base,
            _context,
        }
    }

    pub fn metadata(&self) -> Vec<u8> {
        let (mut bytes, mut len) = (ptr::null_mut(), 0);
        call!(
            self.lib,
            nixl_capi_get_local_md(self.agent, &mut bytes, &mut len)
        );
        // SAFETY: NIXL has just returned this many bytes.
        unsafe { slice::from_raw_parts(bytes.cast(), len) }.to_vec()
    }

    pub fn connect(&mut self, metadata: &[u8]) {
        let (bytes, len) = (metadata.as_ptr().cast(), metadata.len());
        call!(
            self.lib,
            nixl_capi_load_remote_md(self.agent, bytes, len, &mut self.peer)
        );
    }

    pub fn progress(&self) {
        call!(
            self.lib,
            nixl_capi_get_notifs(self.agent, self.notifications, ptr::null_mut())
        );
    }

    /// Each side is a pool's address and its block ids, this agent's first.
    pub fn request(&self, write: bool, sides: [(usize, &[u32]); 2], block: usize) -> Request<'_> {
        let [local, remote] = sides.map(|(base, ids)| {
            let mut list = ptr::null_mut();
            call!(
                self.lib,
                nixl_capi_create_xfer_dlist(NIXL_CAPI_MEM_VRAM, &mut list)
            );
            for &id in ids {
                call!(
                    self.lib,
                    nixl_capi_xfer_dlist_add_desc(list, base + id as usize * block, block, 0)
                );
            }
            list
        });
        let operation = if write {
            NIXL_CAPI_XFER_OP_WRITE
        } else {
            NIXL_CAPI_XFER_OP_READ
        };
        let (agent, mut request, options) = (self.agent, ptr::null_mut(), ptr::null_mut());
        call!(
            self.lib,
            nixl_capi_create_xfer_req(
                agent,
                operation,
                local,
                remote,
                self.peer,
                &mut request,
                options
            )
        );
        Request(self, request)
    }
}

impl Request<'_> {
    /// Posts it and polls until it has ended.
    pub fn run(&self) {
        let Self(PlainAgent { lib, agent, .. }, request) = self;
        let (started, options) = (std::time::Instant::now(), ptr::null_mut());
        let mut status = call!(lib, nixl_capi_post_xfer_req(*agent, *request, options));
        while status != NIXL_CAPI_SUCCESS {
            assert!(
                started.elapsed() < support::PATIENCE,
                "the transfer did not end"
            );
            status = call!(lib, nixl_capi_get_xfer_status(*agent, *request));
        }
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        call!(self.0.lib, nixl_capi_release_xfer_req(self.0.agent, self.1));
    }
}
